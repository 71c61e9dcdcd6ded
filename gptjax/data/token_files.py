"""The .bin files of nanoGPT and llm.c, which hold text that is already tokenised."""

import dataclasses
import glob
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gptjax.config import DataConfig
from gptjax.data.readers import fingerprint
from gptjax.errors import UserError, require
from gptjax.tokenizer import Tokenizer

# llm.c's header is 256 int32s: one of these numbers, a version, and the count of tokens.
LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
LLMC_HEADER_BYTES = 1024
BLOCK_TOKENS = 2**22
PASSAGE_TOKENS = 1024
LLMC_QUESTIONS = 20240522  # The mark of its HellaSwag file, which is no text.
# Of the pairs of ids, the right tokenizer gives over 99% again, and GPT-2's for SmolLM2's 91%.
LEAST_KEPT = 0.97

log = logging.getLogger(__name__)


def id_type(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")


@dataclasses.dataclass(frozen=True)
class Span:
    """A stretch of one file's tokens."""

    path: Path
    dtype: np.dtype
    offset: int
    length: int

    @classmethod
    def of(cls, path: Path, tokenizer: Tokenizer) -> Span:
        size, header = path.stat().st_size, np.fromfile(path, "<i4", 3).tolist()
        if len(header) == 3 and header[0] in LLMC_TYPES:
            span = cls(path, np.dtype(LLMC_TYPES[header[0]]), LLMC_HEADER_BYTES, header[2])
        else:  # nanoGPT's have no header.
            span = cls(path, id_type(tokenizer), 0, size // id_type(tokenizer).itemsize)
        is_whole = size == span.offset + span.length * span.dtype.itemsize
        require(is_whole and span.length, f"{path} is cut short, or is not a file of tokens.")
        return span

    def part(self, start: int, stop: int) -> Span:
        offset, length = self.offset + start * self.dtype.itemsize, min(stop, self.length) - start
        return Span(self.path, self.dtype, offset, max(0, length))

    def read(self, tokenizer: Tokenizer) -> np.ndarray:
        ids = np.fromfile(self.path, self.dtype, self.length, offset=self.offset)
        require(
            ids.max(initial=0) < tokenizer.vocab_size,
            f"{self.path} holds id {ids.max(initial=0):,}, outside the vocabulary of "
            f"{tokenizer.vocab_size:,}. Set --tokenizer.path to the tokenizer that made it.",
        )
        return ids


@dataclasses.dataclass(frozen=True)
class TokenFiles:
    train: list[Span]
    val: list[Span]
    tokenizer: Tokenizer

    @classmethod
    def find(cls, data: DataConfig, tokenizer: Tokenizer | None) -> TokenFiles | None:
        """None if `data` names text."""
        paths = _bin_files(data.path, tokenizer is not None)
        if not paths:
            return None
        if tokenizer is None:
            raise UserError(
                f"{data.path} holds tokens, not text. Name the tokenizer that made them, such as "
                "--tokenizer.path=openai-community/gpt2."
            )
        held_out = [path for path in paths if _is_named(path, "val", "valid", "validation")]
        named = [path for path in paths if _is_named(path, "train")]
        trained = named or [p for p in paths if p not in held_out and not _is_named(p, "test")]
        if data.val_path:
            held_out = _bin_files(data.val_path, True)
            require(held_out, f"data.val_path={data.val_path} must name .bin files too.")
        trained = [path for path in trained if not any(map(path.samefile, held_out))]
        require(trained, f"All the tokens in {data.path} are for validation or testing.")
        if unused := sorted({*paths} - {*trained, *held_out}):
            log.warning(f"Left out {len(unused)} files by their names, such as {unused[0].name}.")
        train = [Span.of(path, tokenizer) for path in trained]
        val = [Span.of(path, tokenizer) for path in held_out]
        if not val:
            total = sum(span.length for span in train)
            cut = int(total * (1 - data.val_fraction))
            train, val = _stretch(train, 0, cut), _stretch(train, cut, total)
        return cls(train, val, tokenizer)

    def identity(self) -> list[str]:
        return [
            f"{role} {fingerprint(span.path)}"
            for role, spans in {"train": self.train, "val": self.val}.items()
            for span in spans
        ]

    def blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """The training tokens between two places."""
        for span in _stretch(self.train, start, stop):
            for at in range(0, span.length, BLOCK_TOKENS):
                yield span.part(at, at + BLOCK_TOKENS).read(self.tokenizer)

    def validation_text(self, limit: int) -> list[str]:
        """Passages from all over, decoded. Bits per byte needs text, and so does a moved run."""
        texts: list[str] = []
        total, size = sum(span.length for span in self.val), 0
        length = min(PASSAGE_TOKENS, -(-limit // 8))
        starts = np.random.default_rng(0).permutation(-(-total // length)) * length
        for start in map(int, starts):
            spans = _stretch(self.val, start, start + length)
            for text in (text for span in spans for text, _ in self._documents(span)):
                if (size := size + len(text.encode())) > limit:
                    return texts
                texts.append(text)
        return texts

    def check_tokenizer(self) -> None:
        """Ids of another tokenizer decode to nonsense, which does not encode to them again."""
        for span in self.train[:1] + self.val[:1]:
            pairs = kept = 0
            for text, ids in self._documents(span.part(0, 4 * PASSAGE_TOKENS)):
                again = set(itertools.pairwise(self.tokenizer.encode(text)))
                pairs += len(ids) - 1
                kept += sum(pair in again for pair in itertools.pairwise(ids))
            require(
                kept >= LEAST_KEPT * pairs - 10,
                f"{span.path} was not made by this tokenizer, which reads it as nonsense. Set "
                "--tokenizer.path to the one that made it, or train on the text itself.",
            )

    def _documents(self, span: Span) -> Iterator[tuple[str, list[int]]]:
        ids = span.read(self.tokenizer).tolist()
        borders = {self.tokenizer.eot_id, *self.tokenizer.prefix_ids}
        for is_border, group in itertools.groupby(ids, borders.__contains__):
            document = list(group)
            text = self.tokenizer.decode(document).strip("\ufffd")  # A cut character.
            if text.strip() and not is_border:
                yield text, document


def _stretch(spans: list[Span], start: int, stop: int) -> list[Span]:
    """Of the spans laid end to end."""
    firsts = itertools.accumulate((span.length for span in spans), initial=0)
    parts = (s.part(max(0, start - at), stop - at) for s, at in zip(spans, firsts, strict=False))
    return [part for part in parts if part.length]


def _bin_files(name: str, has_tokenizer: bool) -> list[Path]:
    path = Path(name).expanduser()
    if name and path.is_dir():  # Beside the tokens lie the scripts and the text that made them.
        files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
        found = [file for file in files if file.suffix == ".bin"]
        is_meant = has_tokenizer and any(_is_named(file, "train") for file in found)
        files = found if is_meant else files
    else:
        files = (
            [path] if path.is_file() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        )
    if any(file.suffix != ".bin" or not file.is_file() for file in files):
        return []
    return [file for file in files if np.fromfile(file, "<i4", 1).tolist() != [LLMC_QUESTIONS]]


def _is_named(path: Path, *words: str) -> bool:
    return not set(words).isdisjoint(re.findall("[a-z]+", path.stem.lower()))
