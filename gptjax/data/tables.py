"""Finding the text in tables: JSON, JSONL, CSV, and whatever the `datasets` library opens."""

import collections
import contextlib
import csv
import io
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gptjax.errors import UserError, first_line, require

Record = tuple[str, Any]
"""Where a row stands, for messages, and the row."""
Table = tuple[str, Iterator[Record]]
"""With its name."""
Wanted = str | tuple[str, ...]
"""The field that holds the text; or, to get whole records, fields of which each has one."""

MAX_JSON_CHARACTERS = 2**30  # A .json file is parsed whole.
BLOCK_CHARACTERS = 2**20
HEADER_SEARCH_LINES = 20
FIELD_SEARCH_RECORDS = 1000

log = logging.getLogger(__name__)


def _is_named(name: str, field: Wanted) -> bool:
    if isinstance(field, tuple):
        return name.strip().casefold() in field
    return name.strip().casefold() == field.strip().casefold()


def find_field(row: dict[str, Any], field: str) -> Any:
    if field in row:
        return row[field]
    return next((value for key, value in row.items() if _is_named(key, field)), None)


def _no_such_field(name: str, field: Wanted, names: Iterable[str]) -> UserError:
    listed = ", ".join(repr(name[:40]) for name in itertools.islice(names, 30))
    if isinstance(field, tuple):
        return UserError(f"{name} has none of the columns {', '.join(field)}, but: {listed}.")
    return UserError(f"{name} has no field {field!r}. Set --data.text_field to one of: {listed}.")


def texts(name: str, records: Iterator[Record], field: str) -> Iterator[Iterator[bytes]]:
    """The text of each record. Some may lack the field, as long as one near the top has it."""
    names: dict[str, None] = {}
    is_found = False
    for number, (place, text) in enumerate(records, 1):
        if isinstance(text, dict):
            if not is_found:
                names |= dict.fromkeys(text)
                is_found = any(_is_named(key, field) for key in text)
                if number >= FIELD_SEARCH_RECORDS and not is_found:
                    break
            text = find_field(text, field)
        if text is not None and not isinstance(text, str):
            raise UserError(f"{name}, {place}: expected text, but found a {type(text).__name__}.")
        yield _blocks(text or "", name, place)
    if names and not is_found:
        raise _no_such_field(name, field, names)


def _blocks(text: str, name: str, place: str) -> Iterator[bytes]:
    try:
        for start in range(0, len(text), BLOCK_CHARACTERS):
            yield text[start : start + BLOCK_CHARACTERS].encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise UserError(f"{name}, {place}: {half} is half of a character.") from error


class _Digits(str):
    """A number in JSON, as it was typed."""


def with_numbers(value: Any) -> Any:
    """A copy of a record, with JSON's numbers as numbers."""
    if isinstance(value, dict):
        return {key: with_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return [with_numbers(each) for each in value]
    return json.loads(value) if isinstance(value, _Digits) else value


# The NaN that pandas writes for a gap is no text.
_JSON = json.JSONDecoder(
    parse_int=_Digits, parse_float=_Digits, parse_constant=lambda _: None, strict=False
)
_NOT_BLANK = re.compile(r"\S")
_NEXT_ITEM = re.compile(r"[^\s,]")


def _json_values(
    name: str, text: str, line: int, value_start: re.Pattern[str] = _NOT_BLANK
) -> Iterator[Record]:
    """Each JSON value in `text`, which starts at `line`. Many a .json file is really JSONL."""
    start = end = 0
    while match := value_start.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = _JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at = min(error.pos, len(text) - 1)
            line += text.count("\n", start, at)
            near = text[max(start, at - 15) : at + 15]
            raise UserError(
                f"{name}, line {line}: not valid JSON near {near!r} ({error.msg})."
            ) from error
        except RecursionError as error:
            raise UserError(f"{name}, line {line}: the JSON is nested too deeply.") from error
        yield f"line {line}", value


def _jsonl_records(name: str, lines: Iterator[str], field: Wanted) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if number == 1 and line.startswith("["):  # A JSON array under the wrong name.
            yield from _json_records(name, itertools.chain([line], lines), field)
        else:
            yield from _json_values(name, line, number)


def _json_records(name: str, lines: Iterator[str], field: Wanted) -> Iterator[Record]:
    text = io.StringIO()
    for line in lines:
        text.write(line)
        if text.tell() > MAX_JSON_CHARACTERS:
            raise UserError(f"{name} is over 1 GiB, too large to parse whole. Save it as .jsonl.")
    values = list(_json_values(name, text.getvalue(), 1))
    items = values[0][1] if len(values) == 1 else None
    if isinstance(field, tuple) and isinstance(items, list):  # Read again, for each item's line.
        before, _, inside = text.getvalue().rstrip().partition("[")
        return _json_values(name, inside[:-1], 1 + before.count("\n"), _NEXT_ITEM)
    if isinstance(field, tuple) and isinstance(items, dict):
        items = None if any(_is_named(key, field) for key in items) else items
    if isinstance(items, dict):  # Perhaps {"text": [...]} or {"data": [...]}.
        column = find_field(items, field) if isinstance(field, str) else None
        lists = [value for value in items.values() if isinstance(value, list)]
        if column is not None:  # pandas writes a column as {"0": ..., "1": ...}.
            items = list(column.values()) if isinstance(column, dict) else column
        elif len(lists) == 1 and (len(items) == 1 or all(isinstance(x, dict) for x in lists[0])):
            items = lists[0]
    if isinstance(items, list):
        values = [(f"item {number}", item) for number, item in enumerate(items, 1)]
    return iter(values)


def _csv_header(name: str, top: list[str], field: Wanted) -> tuple[int, str, list[str]]:
    """The line that names the text's column, the separator under which it does, and its names."""
    candidates = [
        (index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for index, line in enumerate(top)
        for separator in ("\t,;|" if ".tsv" in name.lower() else ",;\t|")
    ]
    for index, separator, names in candidates:
        # A line as wide above it is the real header, and this is a row that happens to say "text".
        above = (cells for i, other, cells in candidates if i < index and other == separator)
        is_first = all(sum(map(bool, cells)) < max(2, len(names)) for cells in above)
        if is_first and any(_is_named(cell, field) for cell in names):
            return index, separator, names
    widest = max((names for *_, names in candidates[:4]), key=len)
    raise _no_such_field(name, field, widest)


def _csv_records(name: str, lines: Iterator[str], field: Wanted) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    whole = collections.deque(itertools.islice(lines, HEADER_SEARCH_LINES))
    top = [line[:BLOCK_CHARACTERS] for line in whole]
    if not "".join(top).strip():
        return
    index, separator, names = _csv_header(name, top, field)
    if "".join(top[:index]).strip():
        log.warning(f"{name}: took line {index + 1} as the header, and skipped what is above it.")
    columns = [i for i, cell in enumerate(names) if cell == field]
    columns = columns or [i for i, cell in enumerate(names) if _is_named(cell, field)]
    if isinstance(field, str):
        require(
            len(columns) == 1, f"{name} has {len(columns)} columns named {field!r}. Rename one."
        )
    else:
        titles = [cell.strip().casefold() for cell in names if cell.strip()]
        require(len({*titles}) == len(titles), f"{name} has two columns of one name. Rename one.")

    rows = csv.reader(
        itertools.islice(itertools.chain((whole.popleft() for _ in top), lines), index + 1, None),
        delimiter=separator,
        skipinitialspace=separator + " " in top[index],
        strict=True,
    )
    place, short = f"line {index + 2}", []
    quoting = "Put quotes around such text, and double the quotes inside it."
    try:
        for row in rows:
            if any(row[len(names) :]):
                raise UserError(
                    f"{name}, {place}: {len(row)} fields, but the header has {len(names)}. "
                    f"Does the text hold a {separator!r}? {quoting}"
                )
            text = row[columns[0]] if columns[0] < len(row) else ""
            cells = [text] if isinstance(field, str) else row
            if separator == "\t" and any(_swallowed_rows(cell, len(names)) for cell in cells):
                raise csv.Error("the rows below it would become part of its text")
            if text and len(row) < len(names):
                short.append(place)
            if row and row != names:  # Files joined end to end repeat their header.
                is_whole = isinstance(field, tuple)
                yield (
                    place,
                    dict(zip(names, row + [""] * len(names), strict=False)) if is_whole else text,
                )
            place = f"line {index + 2 + rows.line_num}"
    except csv.Error as error:
        raise UserError(f"{name}, {place}: a quote is stray ({error}). {quoting}") from error
    if short:
        log.warning(f"{name}: {len(short):,} rows lack some fields, the first at {short[0]}.")


def _swallowed_rows(text: str, fields: int) -> bool:
    """Many tools write TSV with no quoting, so that a quotation's opening mark is not one."""
    later_lines = text.split("\n")[1:]
    return bool(later_lines) and all(0 < x.count("\t") == fields - 1 for x in later_lines)


def dataset_records(name: str, load: Callable[[], Iterable[Any]]) -> Iterator[Record]:
    with read_errors(name):
        yield from ((f"row {number}", row) for number, row in enumerate(load(), 1))


@contextlib.contextmanager
def read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Arrow's, the network's and the library's own.
        raise UserError(f"Cannot read {name}: {first_line(error)}") from error


RECORD_READERS = {
    ".json": _json_records,
    ".jsonl": _jsonl_records,
    ".jsonlines": _jsonl_records,
    ".ndjson": _jsonl_records,
    ".csv": _csv_records,
    ".tsv": _csv_records,
}
