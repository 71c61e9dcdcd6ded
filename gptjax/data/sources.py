"""What `--data.path` names: files on disk, a web address, or a dataset on the Hugging Face Hub."""

import abc
import dataclasses
import functools
import glob
import hashlib
import http.client
import logging
import shutil
import tempfile
import urllib.parse
import urllib.request
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

lazy import datasets
lazy import huggingface_hub

from gptjax import hub
from gptjax.config import DataConfig
from gptjax.data import readers
from gptjax.data.tables import Table, Wanted, dataset_records, read_errors, texts
from gptjax.errors import UserError, first_line, require
from gptjax.files import cache_folder

log = logging.getLogger(__name__)


Part = Callable[[], Iterator[readers.Document]]
"""Reads one file of a source."""


class Source(abc.ABC):
    @abc.abstractmethod
    def identity(self) -> list[str]:
        """Changes whenever the content does."""

    @abc.abstractmethod
    def parts(self, config: DataConfig) -> list[Part]:
        """Reading can start at any of them."""

    @abc.abstractmethod
    def tables(self, config: DataConfig, field: Wanted) -> Iterator[Table]:
        """Whole records, in the formats that have them."""

    def documents(self, config: DataConfig) -> Iterator[readers.Document]:
        return (document for part in self.parts(config) for document in part())


@dataclasses.dataclass(frozen=True)
class Files(Source):
    files: list[readers.File]

    def identity(self) -> list[str]:
        return [readers.fingerprint(file) for file in self.files]

    def parts(self, config: DataConfig) -> list[Part]:
        return [functools.partial(readers.read_documents, file, config) for file in self.files]

    def tables(self, config: DataConfig, field: Wanted) -> Iterator[Table]:
        for file in self.files:
            require(readers.is_table(file), f"{file} has no fields. Use JSON, JSONL or Parquet.")
            yield str(file), readers.read_records(file, config.encoding, field)


@dataclasses.dataclass(frozen=True)
class HubDataset(Source):
    name: str
    commit: str

    @classmethod
    def find(cls, name: str) -> HubDataset:
        with hub.explained(name, "dataset"):
            # Offline, this gives the commit last seen, so that prepared tokens are found again.
            return cls(name, huggingface_hub.resolve_revision(name, repo_type="dataset").resolved)

    def identity(self) -> list[str]:
        return [self.name, self.commit]

    def parts(self, config: DataConfig) -> list[Part]:
        dataset = self._open(config)

        def read(shard: int) -> Iterator[readers.Document]:
            name = f"{self.name}, shard {shard}"
            records = dataset_records(name, lambda: dataset.shard(dataset.num_shards, shard))
            return texts(name, records, config.text_field)

        return [functools.partial(read, shard) for shard in range(dataset.num_shards)]

    def tables(self, config: DataConfig, field: Wanted) -> Iterator[Table]:
        dataset = self._open(config)
        yield self.name, dataset_records(self.name, lambda: dataset)

    def _open(self, config: DataConfig) -> Any:
        with read_errors(self.name):
            return datasets.load_dataset(
                self.name, config.subset, split=config.split, revision=self.commit, streaming=True
            )


def find_source(name: str) -> Source:
    require(name, "There is no text to train on. Pass --data.path=FILE.")
    if name.startswith(("http://", "https://")):
        return Files(_files_in([_download(name)], name))
    path = Path(name).expanduser()
    if path.exists():  # Before globbing, since e[1].txt is a fair name for a file.
        return Files(_files_in([path], name))
    if glob.has_magic(name):
        matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
        require(matches, f"No file matches {name}.")
        return Files(_files_in(matches, name))
    require(names_hub_dataset(name), f"There is no file or folder {name}.")
    return HubDataset.find(name)


def names_hub_dataset(name: str) -> bool:
    return "/" in name and hub.could_be_id(name) and not readers.is_data_file(Path(name))


def _files_in(paths: list[Path], name: str) -> list[readers.File]:
    # A recursive glob matches both a folder and the files in it.
    found = list({str(file): file for path in paths for file in _walk(path)}.values())
    files = [file for file in found if not readers.is_binary(file)]
    skipped = [file.name for file in found if readers.is_binary(file)]
    require(found, f"There are no files in {name}.")
    require(
        files,
        f"gptjax cannot read {', '.join(skipped[:3])}. "
        "Unpack or convert it to plain text, JSON, JSONL, CSV or Parquet.",
    )
    if skipped:
        log.warning(f"Skipped {len(skipped):,} files that are not text, such as {skipped[0]}.")
    return files


def _walk(path: readers.File) -> Iterator[readers.File]:
    """The files in a folder or zip archive, by name, without hidden ones or runs."""
    if isinstance(path, Path) and path.suffix.lower() == ".zip" and path.is_file():
        require(zipfile.is_zipfile(path), f"{path} is not a zip archive, or is cut short.")
        path = zipfile.Path(path)
    if not path.is_dir():
        require(path.is_file(), f"{path} is not a regular file. Save the text to one first.")
        yield path
        return
    children: list[readers.File] = [*path.iterdir()]
    for child in sorted(children, key=lambda child: child.name):
        if child.name.startswith((".", "__MACOSX", "__pycache__")) or _is_run(child):
            continue
        if _is_bad_link(child):
            log.warning(f"Skipped {child}: the link is broken, or leads back up.")
        else:
            yield from _walk(child)


def _is_run(path: readers.File) -> bool:
    """With --data.path=. the runs lie among the text."""
    return path.is_dir() and all((path / n).exists() for n in ("config.json", "metrics.jsonl"))


def _is_bad_link(path: readers.File) -> bool:
    if not (isinstance(path, Path) and path.is_symlink()):
        return False
    return not path.exists() or any(path.samefile(parent) for parent in path.absolute().parents)


def _download(address: str) -> Path:
    """Fetch a file once. Its name is kept, since that tells its format."""
    folder = cache_folder("downloads")
    name = Path(urllib.parse.urlsplit(address).path).name
    path = folder / f"{hashlib.sha256(address.encode()).hexdigest()[:16]}-{name}"
    if path.exists():
        return path
    log.info(f"Downloading {address}")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch) / "download"
        try:
            with urllib.request.urlopen(address, timeout=30) as reply, draft.open("wb") as file:
                if reply.headers.get_content_type() == "text/html":
                    raise ValueError("it is a web page, not the raw file")
                shutil.copyfileobj(reply, file)
                if reply.length:
                    raise ValueError("the connection closed early")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise UserError(
                f"Cannot download {address}: {first_line(error)}. "
                "Fetch the file yourself and pass it as --data.path."
            ) from error
        draft.replace(path)
    return path
