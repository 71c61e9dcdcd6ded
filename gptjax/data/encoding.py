"""Turning a corpus's pieces into ids on all cores, a bounded batch at a time."""

import collections
import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from gptjax.data.corpus import Piece
from gptjax.tokenizer import Tokenizer

# Enough pieces for every core, but no more: a tokenizer takes hundreds of bytes for each token.
BATCH_BYTES = 2**20 if (os.cpu_count() or 1) <= 8 else 2**21
PIECE_OVERHEAD = 32  # So that a batch of tiny pieces is bounded too.
Encoded = list[tuple[Piece, list[int]]]


def encode_pieces(tokenizer: Tokenizer, pieces: Iterable[Piece]) -> Iterator[Encoded]:
    """Two batches are under way at once, so no core waits while Python reads and writes."""
    size = 0

    def batch_number(piece: Piece) -> int:
        nonlocal size
        size += piece.size + PIECE_OVERHEAD
        return size // BATCH_BYTES

    running: collections.deque[Future[Encoded]] = collections.deque()
    with ThreadPoolExecutor(2, "gptjax-encode") as pool:
        for _, batch in itertools.groupby(pieces, batch_number):
            running.append(pool.submit(_encode, tokenizer, list(batch)))
            if len(running) > 2:
                yield running.popleft().result()
        yield from (future.result() for future in running)


def _encode(tokenizer: Tokenizer, pieces: list[Piece]) -> Encoded:
    # Some tokenizers put a space before any text. Inside a document, a letter takes that instead.
    lead, *encoded = tokenizer.encode_batch(
        ["a", *(text if opens else "a" + text for text, opens, _, _ in pieces)]
    )
    for i, (text, opens, _, _) in enumerate(pieces):
        if not opens:
            ids = encoded[i]
            encoded[i] = ids[len(lead) :] if ids[: len(lead)] == lead else tokenizer.encode(text)
    return list(zip(pieces, encoded, strict=True))
