"""Files that only grow, and notes of how far the work had got, so that it can go on from there."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import IO, Any

from gptjax.files import read_json, write_atomically

SECONDS_BETWEEN_NOTES = 2.0
NOTES_FILE = "progress.json"


class Journal(contextlib.ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        path = folder / NOTES_FILE
        self.notes: dict[str, Any] = read_json(path) if path.exists() else {}
        self._files: dict[str, IO[bytes]] = {}
        self._noted_at = time.monotonic()
        lengths = self.notes.get("lengths", {}).items()
        if any(not (folder / n).exists() or (folder / n).stat().st_size < at for n, at in lengths):
            self.notes = {}  # Someone made room on the disk.

    def open(self, name: str) -> IO[bytes]:
        """The file as it was at the last note, ready to be added to."""
        (self.folder / name).touch()
        file = self._files[name] = self.enter_context((self.folder / name).open("r+b"))
        file.seek(file.truncate(self.notes.setdefault("lengths", {}).get(name, 0)))
        return file

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._noted_at >= SECONDS_BETWEEN_NOTES

    def start_over(self, key: str, value: Any) -> None:
        """Forget everything but this note."""
        self.notes, self._files = {}, {}
        self.note(key, value)

    def sync(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())

    def note(self, key: str, value: Any) -> None:
        """Written only once all that it speaks of is on the disk."""
        self.sync()
        for name, file in self._files.items():
            self.notes["lengths"][name] = os.fstat(file.fileno()).st_size
        self.notes[key] = value
        write_atomically(self.folder / NOTES_FILE, json.dumps(self.notes).encode())
        self._noted_at = time.monotonic()
