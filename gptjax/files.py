"""Small helpers for the files that gptjax keeps."""

import json
import os
from pathlib import Path
from typing import Any

from gptjax.errors import UserError, require

MAKER = "Made by gptjax"
"""In every page and plot, so that one can be told from a file of the user's own."""


def write_atomically(path: Path, content: bytes) -> None:
    """A crash leaves the old version or the new, never half of one."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error  # A write names no file.
    draft.replace(path)


def output_path(out: str | Path, suffixes: tuple[str, ...]) -> Path:
    """Where to write a page or a plot. It replaces an earlier one, but no other file."""
    path = Path(out).expanduser().resolve()
    require(path.suffix.lower() in suffixes, f"--out must end in {' or '.join(suffixes)}: {out}")
    require(
        not path.exists() or not (old := path.read_bytes()) or MAKER.encode() in old,
        f"{out} exists, and gptjax did not write it. Remove it, or pick another --out.",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def cache_folder(name: str) -> Path:
    """Where downloads and token files go. All of it can be made again."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = Path(os.environ.get("GPTJAX_CACHE") or caches / "gptjax").expanduser() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    require(isinstance(values, dict), f"{path} must hold a JSON object.")
    return values
