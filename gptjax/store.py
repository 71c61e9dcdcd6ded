"""A run in an object store. Its checkpoints go straight there, and its small files by way of a
local folder, since an object cannot be appended to."""

import atexit
import contextlib
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy import fsspec
lazy from etils import epath

from gptjax.errors import UserError, first_line, require

OWNER_FILE = ".owner"


def is_address(name: object) -> bool:
    return isinstance(name, str) and "://" in name


class Store:
    def __init__(self, address: str) -> None:
        require(
            address.startswith("gs://"),
            f"{address}: of object stores, orbax writes only to gs://. Mount others as a folder.",
        )
        # gcsfs would trust a listing for ever, and miss what tensorstore and other hosts write.
        fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
        self.address = address.rstrip("/")
        self.root: Any = epath.Path(self.address)
        self.mirror = Path(tempfile.mkdtemp(prefix="gptjax-"))
        atexit.register(shutil.rmtree, self.mirror, ignore_errors=True)
        self._token = uuid.uuid4().hex
        with self._explained():
            children = [*self.root.iterdir()] if self.root.exists() else []
            self.is_empty = all(child.name.startswith(".") for child in children)
            for child in children:
                if child.suffix in (".json", ".jsonl", ".model", ".jinja"):
                    (self.mirror / child.name).write_bytes(child.read_bytes())
        self._sent = self._versions()

    def take_over(self) -> None:
        """A store has no locks. The newest command gets the run, and an older one stops."""
        with self._explained():
            (self.root / OWNER_FILE).write_text(self._token)

    def require_ownership(self) -> None:
        with self._explained():
            require(
                (self.root / OWNER_FILE).read_text() == self._token,
                f"Another process has begun to train in {self.address}, so this one stops.",
            )

    def publish(self) -> None:
        """Send the files that have changed."""
        self.require_ownership()
        with self._explained():
            versions = self._versions()
            # The settings go first: they mark the folder as a run.
            for name in sorted(versions, key=lambda name: name != "config.json"):
                if self._sent.get(name) != versions[name]:
                    (self.root / name).write_bytes((self.mirror / name).read_bytes())
            for name in self._sent.keys() - versions.keys():
                (self.root / name).unlink()
        self._sent = versions

    def _versions(self) -> dict[str, tuple[int, int]]:
        files = (path for path in self.mirror.rglob("[!.]*") if path.is_file())
        stats = {path.relative_to(self.mirror).as_posix(): path.stat() for path in files}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except ImportError as error:
            raise UserError(f'{self.address} needs the gcs extra: pip install ".[gcs]"') from error
        except Exception as error:  # The clients' errors share no base class.
            raise UserError(
                f"Cannot use {self.address}: {first_line(error)}. "
                "Check that the bucket exists, and your credentials."
            ) from error
