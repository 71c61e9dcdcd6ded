"""Documents in one scratch file, where they can be split, sampled and cut up.

All of that needs only byte ranges. These are on disk too, and are read a group at a time, so memory
holds neither the text nor a number for each document.
"""

import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import numpy as np

GROUP_DOCUMENTS = 2**19
DIGESTS = 2**56  # How many there can be.
PIECE_BYTES = 32_768
PASSAGE_BYTES = 4096
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# Places that no token spans: before a word's leading space, and between a letter and a stop.
SAFE_CUT = re.compile(r"(?<=\S)(?= )|(?<=[^\W\d_])(?=[\n，。])")

log = logging.getLogger(__name__)


class Index(NamedTuple):
    starts: np.ndarray
    sizes: np.ndarray
    digests: np.ndarray
    """Equal for documents with equal text."""

    def select(self, chosen: np.ndarray) -> Index:
        return Index(*(column[chosen] for column in self))


class Piece(NamedTuple):
    text: str
    opens_document: bool
    end: int
    """Its place in the scratch file."""
    size: int


@dataclasses.dataclass(frozen=True)
class Corpus:
    file: IO[bytes]
    groups: Callable[[], Iterator[Index]]

    @classmethod
    def of(cls, text: IO[bytes], index: IO[bytes]) -> Corpus:
        def groups() -> Iterator[Index]:
            size = 8 * len(Index._fields) * GROUP_DOCUMENTS
            for place in itertools.count(0, size):
                index.seek(place)
                if not (entries := index.read(size)):
                    return
                yield Index(*np.frombuffer(entries, "<i8").reshape(-1, len(Index._fields)).T)

        return cls(text, groups)

    @functools.cached_property
    def documents(self) -> int:
        return sum(len(group.sizes) for group in self.groups())

    @functools.cached_property
    def size(self) -> int:
        return sum(int(group.sizes.sum()) for group in self.groups())

    def where(self, is_kept: Callable[[Index], np.ndarray]) -> Corpus:
        return Corpus(self.file, lambda: (group.select(is_kept(group)) for group in self.groups()))

    def split(self, fraction: float) -> tuple[Corpus, Corpus]:
        """Training and validation text: the end of a single text, and otherwise whole documents.

        Copies of a document go together. Digests are in no order of the user's, so the lowest of
        them are a fair sample. Documents that alone exceed the share are passed over.
        """
        wanted = fraction * self.size
        if self.documents > GROUP_DOCUMENTS:  # Among so many, chance gives the share well enough.
            highest = fraction * DIGESTS
            return self._divide(lambda g: (g.digests < highest) & (g.sizes <= wanted), fraction)
        (index,) = self.groups()
        digests, copies = np.unique(index.digests, return_inverse=True)
        sizes = np.bincount(copies, index.sizes)
        small = np.flatnonzero(sizes <= max(wanted, sizes.min()))
        count = min(int(np.searchsorted(sizes[small].cumsum(), wanted)) + 1, len(digests) - 1)
        if sizes[small[:count]].sum() < wanted / 10:
            # A stray note beside a novel is no validation set. Take the least that will do.
            larger = np.flatnonzero(sizes > wanted)
            if len(larger) < 2:
                return self._split_longest(index, fraction)
            small, count = larger[[sizes[larger].argmin()]], 1
        held_out = np.isin(copies, small[:count])
        return self._divide(lambda _: held_out, fraction)

    def _divide(
        self, is_held_out: Callable[[Index], np.ndarray], fraction: float
    ) -> tuple[Corpus, Corpus]:
        val = self.where(is_held_out)
        if (share := val.size / self.size) > 3 * fraction:
            log.warning(
                f"Validation takes whole documents, here {share:.0%} of the text, with any copies. "
                "To train on more of it, join them into one file or pass --data.val_path."
            )
        return self.where(lambda group: ~is_held_out(group)), val

    def _split_longest(self, index: Index, fraction: float) -> tuple[Corpus, Corpus]:
        longest = index.select(index.sizes.argmax(0, keepdims=True))
        cut = int(longest.sizes[0] * (1 - fraction))
        self.file.seek(longest.starts[0] + cut)
        following = self.file.read(3)
        cut += len(following) - len(following.lstrip(CONTINUATION_BYTES))  # Keep a character whole.
        head = index._replace(sizes=np.where(index.digests == longest.digests, cut, index.sizes))
        tail = longest._replace(starts=longest.starts + cut, sizes=longest.sizes - cut)
        return Corpus(self.file, lambda: iter([head])), Corpus(self.file, lambda: iter([tail]))

    def holds_parts_of(self, other: Corpus) -> bool:
        """Whether most of a few long excerpts of `other` stand in this text too."""
        passages = other.sample(8 * PASSAGE_BYTES)
        excerpts = {text[-200:] for text in passages[:8] if len(text) >= 200}
        found = {part for piece in self.pieces() for part in excerpts if part in piece.text}
        return len(found) > len(excerpts) / 2

    def without(self, other: Corpus) -> Corpus:
        def is_new(group: Index) -> np.ndarray:
            repeats = (np.isin(group.digests, theirs.digests) for theirs in other.groups())
            return ~functools.reduce(np.logical_or, repeats)

        return self.where(is_new)

    def sample(self, limit: int) -> list[str]:
        """All the documents if they fit in `limit` bytes, or else passages from all over."""
        texts: list[str] = []
        passed, spent, length = 0, 0, min(PASSAGE_BYTES, limit)
        for group in self.groups():
            starts, sizes, _ = group
            passed += int(sizes.sum())
            if self.size > limit and len(sizes):
                starts, sizes = _passages(group, length, limit * passed // self.size - spent)
                spent += int(sizes.sum())
            texts += map(self._read, starts, sizes, strict=True)
        return [text for text in texts if text.strip()]

    def pieces(self, after: int = 0) -> Iterator[Piece]:
        """All the text in bounded pieces, or what follows the piece that ended at `after`."""
        for group in self.where(lambda group: group.starts + group.sizes > after).groups():
            for first, size in zip(group.starts.tolist(), group.sizes.tolist(), strict=True):
                start, end = max(first, after), first + size
                while end - start > PIECE_BYTES:
                    text = self._read(start, PIECE_BYTES)
                    if cut := SAFE_CUT.search(text, len(text) * 3 // 4):
                        text = text[: cut.start()]
                    length = len(text.encode())
                    yield Piece(text, start == first, start + length, length)
                    start += length
                yield Piece(self._read(start, end - start), start == first, end, end - start)

    def _read(self, start: int, size: int) -> str:
        self.file.seek(start)
        return self.file.read(size).decode(errors="ignore")  # Drops a cut character at either end.


def _passages(index: Index, length: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The starts and sizes of random stretches of up to `length` bytes, `limit` in all."""
    counts = -(-index.sizes // length)
    ends = counts.cumsum()
    passages = np.random.default_rng(0).permutation(int(ends[-1]))[:limit]
    documents = np.searchsorted(ends, passages, side="right")
    offsets = (passages - (ends - counts)[documents]) * length
    starts = index.starts[documents] + offsets
    sizes = np.minimum(index.sizes[documents] - offsets, length)
    fit = sizes.cumsum() <= limit
    order = np.argsort(starts[fit])
    return starts[fit][order], sizes[fit][order]
