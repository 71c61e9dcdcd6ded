"""Opening a file, compressed or not, and reading its documents as its name suggests."""

import bz2
import contextlib
import gzip
import hashlib
import io
import itertools
import json
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

lazy import pyarrow.parquet

from gptjax.config import DataConfig
from gptjax.data.tables import (
    BLOCK_CHARACTERS,
    RECORD_READERS,
    Record,
    Wanted,
    dataset_records,
    texts,
)
from gptjax.errors import UserError, first_line
from gptjax.files import cache_folder, write_atomically
from gptjax.tokenizer import END_OF_TEXT

File = Path | zipfile.Path
Document = Iterable[bytes]
"""UTF-8 in parts, so that a huge text need not fit in memory. Use it up before taking the next."""

PARQUET_BATCH_ROWS = 128
REMEMBERED_BYTES = 2**26  # Larger files are hashed once, not by every command.
# The marker comes first, and what must precede it after, so that the search can skip ahead.
SEPARATOR = re.compile(r"{0}(?<=\n{0})[^\S\n]*(?:\n|\Z)".format(re.escape(END_OF_TEXT)))
# zipfile raises RuntimeError for a password, or a method of compression that it lacks.
READ_ERRORS = OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile
NAME_THE_ENCODING = "Set --data.encoding: often gb18030 for Chinese, or cp1252 for Western text."
BINARY_SUFFIXES = set(
    ".7z .arrow .bin .bmp .db .doc .docx .epub .exe .gif .ico .jpeg .jpg .mobi .mp3 .mp4 .npy .ods "
    ".odt .pdf .png .ppt .pptx .pyc .rar .rtf .safetensors .so .sqlite .tar .tgz .wav .webp .xls "
    ".xlsx .zip".split()
)


def _open_zstandard(file: Any) -> Any:
    return pyarrow.input_stream(file, compression="zstd")


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


def read_documents(file: File, config: DataConfig) -> Iterator[Document]:
    if is_table(file):
        records = read_records(file, config.encoding, config.text_field)
        return texts(str(file), records, config.text_field)
    runs = itertools.groupby(_separated(file, config.encoding), bool)
    return (map(str.encode, run) for is_text, run in runs if is_text)


def _separated(file: File, encoding: str | None) -> Iterator[str]:
    """A text file in blocks, with an empty one for each line that separates documents."""
    with _as_text(file, encoding, NAME_THE_ENCODING) as text:
        block, last = text.read(1).removeprefix("\ufeff"), "\n"
        # A block ends with a line, unless that line is far too long to be a separator.
        while block := block + text.read(BLOCK_CHARACTERS) + text.readline(BLOCK_CHARACTERS):
            first, *others = SEPARATOR.split(last + block)
            yield from filter(None, [first[1:]])
            for other in others:
                yield from ("", other)
            block, last = "", block[-1]


def read_records(file: File, encoding: str | None, field: Wanted) -> Iterator[Record]:
    if _format(file) in RECORD_READERS:
        return RECORD_READERS[_format(file)](str(file), read_lines(file, encoding), field)
    return dataset_records(str(file), lambda: _parquet_rows(file))


def read_lines(file: File, encoding: str | None, cure: str = NAME_THE_ENCODING) -> Iterator[str]:
    """The lines of a file, ending in \\n whichever system saved it."""
    with _as_text(file, encoding, cure) as text:
        yield text.readline().removeprefix("\ufeff")
        yield from text


@contextlib.contextmanager
def _as_text(file: File, encoding: str | None, cure: str) -> Iterator[io.TextIOWrapper]:
    with _opened(file) as raw, io.BufferedReader(_decompressed(file, raw)) as content:
        encoding = encoding or json.detect_encoding(content.peek(4))  # Reads a byte-order mark.
        try:
            with io.TextIOWrapper(content, encoding) as text:
                yield text
        except UnicodeError as error:
            raise UserError(f"{file} is not {encoding} text. {cure}") from error


def fingerprint(file: File) -> str:
    """The content, and what the name says of how to read it."""
    memo = None
    if isinstance(file, Path) and (stat := file.stat()).st_size > REMEMBERED_BYTES:
        # The system sets the change time at every write, and no program can set it back.
        seen = file.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        memo = cache_folder("digests") / hashlib.sha256(repr(seen).encode()).hexdigest()
    if memo and memo.exists():
        digest = memo.read_text()
    else:
        with _opened(file) as raw:
            digest = hashlib.file_digest(raw, "sha256").hexdigest()
        if memo:
            write_atomically(memo, digest.encode())
    return digest + _format(file) + file.suffix


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    try:
        with file.open("rb") as raw:
            yield raw
    except READ_ERRORS as error:
        raise UserError(f"Cannot read {file}: {first_line(error)}") from error


def _decompressed(file: File, raw: Any) -> Any:
    return DECOMPRESSORS.get(file.suffix.lower(), lambda raw: raw)(raw)


def _parquet_rows(file: File) -> Iterator[Any]:
    with _opened(file) as raw, tempfile.TemporaryFile() as copy:
        # pandas names a file .parquet.gzip when only its insides are compressed.
        is_bare = raw.peek(4).startswith(b"PAR1")
        if not (is_bare and isinstance(file, Path)):  # Parquet is read by seeking.
            shutil.copyfileobj(raw if is_bare else _decompressed(file, raw), copy)
            raw = copy
        # By default a whole row group is read at once, and that can be the whole file.
        table = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
        for batch in table.iter_batches(PARQUET_BATCH_ROWS):
            yield from batch.to_pylist()


def is_table(file: File) -> bool:
    return _format(file) in (".parquet", ".pq", *RECORD_READERS)


def is_binary(file: File) -> bool:
    return _format(file) in BINARY_SUFFIXES


def is_data_file(file: File) -> bool:
    return is_table(file) or _format(file) in (".txt", ".md", ".zip", ".bin")


def _format(file: File) -> str:
    name = Path(file.name.lower())
    return Path(name.stem).suffix if name.suffix in DECOMPRESSORS else name.suffix
