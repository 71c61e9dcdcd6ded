"""Copying a source's documents into a scratch file, with an index beside it."""

import hashlib
import itertools
import logging
import math
import struct
from collections.abc import Iterator, Sequence

from gptjax.data.corpus import Corpus
from gptjax.data.journal import Journal
from gptjax.data.readers import Document
from gptjax.data.sources import Part
from gptjax.errors import require
from gptjax.progress import Bar

ENTRY = struct.Struct("<3q")  # The fields of `corpus.Index`.
BYTES_BETWEEN_REPORTS = 2**18

log = logging.getLogger(__name__)


def spool(
    name: str,
    parts: Sequence[Part],
    journal: Journal,
    role: str = "text",
    max_documents: int | None = None,
    max_bytes: float = math.inf,
) -> Corpus:
    """Blank documents are left out. What `journal` holds under `role` is not copied again."""
    text, index = journal.open(role), journal.open(f"{role}.index")
    first, skip, blanks = journal.notes.get(role, (0, 0, 0))
    end = reported = text.tell()
    count = index.tell() // ENTRY.size
    with Bar(len(parts), transient=True) as bar:
        for part, number, document in _numbered(parts, first, skip):
            start, digest, is_blank = end, hashlib.sha256(), True
            for block in document:
                digest.update(block)  # Of all of it, so that a cut copy is still known as one.
                if end >= max_bytes:
                    continue
                end += text.write(block)
                is_blank = is_blank and not block.decode().strip()
                if end - reported > BYTES_BETWEEN_REPORTS:
                    bar.report(part, f"files, {end / 1e6:,.0f} MB read")
                    reported = end
            if is_blank:
                blanks += 1
            else:
                index.write(ENTRY.pack(start, end - start, int.from_bytes(digest.digest()[:7])))
                count += 1
            if count == max_documents or end >= max_bytes:
                break
            if reported > start and journal.is_due:
                journal.note(role, (part, number, blanks))
    journal.note(role, (len(parts), 0, blanks))
    require(count, f"There is no text in {name}.")
    if blanks:
        log.warning(f"Skipped {blanks:,} empty documents in {name}.")
    return Corpus.of(text, index)


def _numbered(parts: Sequence[Part], first: int, skip: int) -> Iterator[tuple[int, int, Document]]:
    """Each document with its part, and how many of that part's are done once it is."""
    for part in range(first, len(parts)):
        for number, document in itertools.islice(enumerate(parts[part](), 1), skip, None):
            yield part, number, document
        skip = 0
