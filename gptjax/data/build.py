"""Filling a folder of the token cache. Every stage goes on from the journal's last note."""

import hashlib
import json
import logging
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gptjax.config import DataConfig, TokenizerConfig
from gptjax.data.corpus import Corpus
from gptjax.data.encoding import encode_pieces
from gptjax.data.journal import Journal
from gptjax.data.sources import Source
from gptjax.data.spool import spool
from gptjax.data.token_files import TokenFiles, id_type
from gptjax.errors import require
from gptjax.files import write_atomically
from gptjax.progress import Bar
from gptjax.tokenizer import Tokenizer, load_tokenizer, train_tokenizer

FORMAT = 1
VALIDATION_FILE = "validation.jsonl"
TOKENIZER_SAMPLE_BYTES = 20_000_000
BUDGET_SAMPLE_BYTES = 2**20
MOST_BYTES_PER_TOKEN = 6  # Of the tokenizers that gptjax trains, on prose.
ALL_HELD_OUT = "All the text is in data.val_path too, which leaves none to train on."

log = logging.getLogger(__name__)


class Block(NamedTuple):
    ids: np.ndarray
    place: int
    """Where in the input the next block starts."""
    work: int
    """How many of the input's bytes or tokens it stands for."""


def from_text(
    journal: Journal, sources: list[Source], data: DataConfig, choice: Tokenizer | TokenizerConfig
) -> None:
    log.info(f"Reading {data.path}")
    train, val = _read(journal, sources, data, choice)
    scored = val.sample(data.val_bytes)
    require(train.size or not data.val_path, ALL_HELD_OUT)
    require(
        train.size and scored,
        f"{data.path} has only {train.size + val.size:,} bytes of text, too few to split. "
        "A model needs some hundreds to run at all, and about a million to learn much."
        if train.documents + val.documents < 1000
        else f"data.val_fraction={data.val_fraction} leaves one side without text. Change it.",
    )
    log.info(f"Tokenising {train.size:,} bytes, with {val.size:,} more held out")
    tokenizer = choice if isinstance(choice, Tokenizer) else _trained(journal, train, choice)
    opening = [tokenizer.eot_id, *tokenizer.prefix_ids]

    def blocks(place: int) -> Iterator[Block]:
        for batch in encode_pieces(tokenizer, train.pieces(place)):
            ids: list[int] = []
            for piece, encoded in batch:
                ids += opening + encoded if piece.opens_document else encoded
            work = sum(piece.size for piece, _ in batch)
            yield Block(np.array(ids, id_type(tokenizer)), batch[-1][0].end, work)

    _write(journal, tokenizer, blocks(_place(journal)), train.size, "MB", scored, data)


def from_tokens(journal: Journal, files: TokenFiles, data: DataConfig) -> None:
    log.info(f"Reading the tokens in {data.path}")
    files.check_tokenizer()
    scored = files.validation_text(data.val_bytes)
    require(scored, f"{data.path} has too few tokens to validate on. Raise --data.val_fraction.")
    total = sum(span.length for span in files.train)

    def blocks(place: int) -> Iterator[Block]:
        for ids in files.blocks(place, total):
            place += len(ids)
            yield Block(ids, place, len(ids))

    _write(journal, files.tokenizer, blocks(_place(journal)), total, "million tokens", scored, data)


def _read(
    journal: Journal, sources: list[Source], data: DataConfig, choice: Tokenizer | TokenizerConfig
) -> tuple[Corpus, Corpus]:
    """Training and validation text. Under a budget: a guess at enough, and more if it was not."""

    def bytes_for_budget(texts: Iterable[str]) -> float:
        assert data.max_tokens
        if not isinstance(choice, Tokenizer):
            return data.max_tokens * MOST_BYTES_PER_TOKEN
        sample = list(texts)
        tokens = sum(map(len, choice.encode_batch(sample)))
        return data.max_tokens * len("".join(sample).encode()) / max(1, tokens)

    wanted = journal.notes.get("wanted", math.inf)
    if data.max_tokens and wanted == math.inf:
        share = 1 if data.val_path else 1 - data.val_fraction
        wanted = 1.1 * max(1, bytes_for_budget(_start_of(sources[0], data))) / share
    while True:
        corpus = spool(data.path, sources[0].parts(data), journal, max_bytes=wanted)
        if data.val_path:
            val = spool(data.val_path, sources[1].parts(data), journal, "held_out")
            train = _without(corpus, val)
        else:
            train, val = corpus.split(data.val_fraction)
        if journal.notes["lengths"]["text"] < wanted:  # There is no more.
            return train, val
        enough = train.size / max(1, bytes_for_budget(train.sample(BUDGET_SAMPLE_BYTES)))
        if enough >= 1.02:
            return train, val
        wanted = journal.notes["lengths"]["text"] * 1.15 / max(enough, 0.25)
        log.info("That is too little text for data.max_tokens. Reading more.")
        journal.start_over("wanted", wanted)


def _start_of(source: Source, data: DataConfig) -> Iterator[str]:
    size = 0
    for block in (block for document in source.documents(data) for block in document):
        yield block.decode()
        if (size := size + len(block)) > BUDGET_SAMPLE_BYTES:
            return


def _without(corpus: Corpus, val: Corpus) -> Corpus:
    train = corpus.without(val)
    if repeats := corpus.documents - train.documents:
        log.warning(f"Left out {repeats:,} documents of data.val_path.")
    if train.holds_parts_of(val):
        log.warning("Text of data.val_path is inside the training text too. Remove it there.")
    return train


def _trained(journal: Journal, train: Corpus, config: TokenizerConfig) -> Tokenizer:
    if "tokenizer" in journal.notes:
        return load_tokenizer(journal.folder)
    tokenizer = train_tokenizer(train.sample(TOKENIZER_SAMPLE_BYTES), config)
    for name, content in tokenizer.files.items():
        write_atomically(journal.folder / name, content)
    journal.note("tokenizer", True)
    return tokenizer


def _place(journal: Journal) -> int:
    return journal.notes.get("tokens", [0])[0]


def _write(
    journal: Journal,
    tokenizer: Tokenizer,
    blocks: Iterator[Block],
    total: int,
    millions: str,
    scored: list[str],
    data: DataConfig,
) -> None:
    file, dtype = journal.open("train.bin"), id_type(tokenizer)
    _, done, documents = journal.notes.get("tokens", (0, 0, 0))
    count = file.tell() // dtype.itemsize
    with Bar(-(-total // 10**6), done // 10**6, transient=True) as bar:
        for ids, place, work in blocks:
            ids = ids[: data.max_tokens and data.max_tokens - count]
            file.write(ids.astype(dtype, copy=False).tobytes())
            count, done = count + len(ids), done + work
            documents += int(np.count_nonzero(ids == tokenizer.eot_id))
            if count == data.max_tokens:
                break
            bar.count(done // 10**6, millions)
            if journal.is_due:
                journal.note("tokens", (place, done, documents))
    journal.sync()

    file.seek(0)
    digest = hashlib.sha256(b"".join(tokenizer.files.values()))
    hashlib.file_digest(file, lambda: digest)  # type: ignore[call-overload]
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in scored)
    meta = {
        "format": FORMAT,
        "dtype": dtype.str,
        "documents": max(1, documents),
        "tokens": count,
        "fingerprint": hashlib.sha256(digest.digest() + lines.encode()).hexdigest(),
    }
    files = {VALIDATION_FILE: lines.encode(), "meta.json": json.dumps(meta, indent=2).encode()}
    for name, content in (tokenizer.files | files).items():
        write_atomically(journal.folder / name, content)
