"""metrics.jsonl. A long run's has a million lines, so nothing here parses them all."""

import contextlib
import json
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Line = dict[str, Any]
MOST_SAMPLED = 100_000


def append(path: Path, line: Line) -> None:
    with path.open("a") as file:
        file.write(json.dumps(line) + "\n")


def newest_first(path: Path, having: str = "step") -> Iterator[tuple[Line, int]]:
    """The whole lines that have a key, each with the place where it ends."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        start = text.rfind(b"\n") + 1
        while (found := text.rfind(f'"{having}"'.encode(), 0, start)) >= 0:
            start, end = text.rfind(b"\n", 0, found) + 1, text.find(b"\n", found) + 1
            if (line := _parsed(text[start:end])) and having in line:
                yield line, end


def sample(path: Path) -> Iterator[Line]:
    """Every whole line; or of a very long log, the validations and an even share of the rest."""
    if not path.exists():
        return
    with path.open("rb") as file:
        count = sum(1 for _ in file)
        stride = max(1, -(-count // MOST_SAMPLED))
        file.seek(0)
        for later, text in zip(range(count - 1, -1, -1), file, strict=False):
            if (later % stride == 0 or b'"val_' in text) and (line := _parsed(text)):
                yield line


def _parsed(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except ValueError:  # A damaged log must not lock up a sound model.
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) else None


def rewind(path: Path, step: int) -> None:
    """Forget the lines after `step`, whose work is about to be done again."""
    with contextlib.closing(newest_first(path)) as lines:  # type: ignore[type-var]
        end = next((end for line, end in lines if line["step"] <= step), 0)
    path.touch()
    os.truncate(path, end)
