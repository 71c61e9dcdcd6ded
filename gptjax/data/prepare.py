"""From sources to token files, once: the result is cached under a hash of what went into it."""

import dataclasses
import errno
import hashlib
import json
import logging
import shutil
from pathlib import Path

import filelock
import numpy as np

from gptjax import hosts
from gptjax.config import Config, DataConfig, TokenizerConfig
from gptjax.data import build
from gptjax.data.build import VALIDATION_FILE
from gptjax.data.journal import NOTES_FILE, Journal
from gptjax.data.sources import HubDataset, find_source
from gptjax.data.token_files import TokenFiles
from gptjax.errors import UserError, require
from gptjax.files import cache_folder, read_json
from gptjax.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Tokens:
    """A prepared corpus."""

    folder: Path
    tokenizer: Tokenizer
    train: np.ndarray
    """End-of-text stands before each document."""
    val: list[str]
    documents: int
    fingerprint: str
    """Equal for corpora that train and score a model alike, however they were named or saved."""

    @classmethod
    def open(cls, folder: Path) -> Tokens:
        meta, path = read_json(folder / "meta.json"), folder / "train.bin"
        dtype = np.dtype(meta["dtype"])
        is_whole = path.is_file() and path.stat().st_size == meta["tokens"] * dtype.itemsize
        require(is_whole, f"{path} is damaged. Delete {folder}, and it will be made again.")
        train, val = np.memmap(path, dtype, mode="r"), read_validation(folder)
        return cls(
            folder, load_tokenizer(folder), train, val, meta["documents"], meta["fingerprint"]
        )

    @property
    def val_bytes(self) -> int:
        return sum(len(text.encode()) for text in self.val)

    def run_files(self) -> dict[str, bytes]:
        """What a run needs in order to do without the corpus."""
        return self.tokenizer.files | {
            VALIDATION_FILE: (self.folder / VALIDATION_FILE).read_bytes()
        }

    @property
    def summary(self) -> str:
        return f"{len(self.train):,} tokens to train on, {self.val_bytes:,} bytes to validate"

    def epochs_per_step(self, config: Config) -> float:
        return config.train.batch_size * config.window / len(self.train)


def read_validation(folder: Path) -> list[str]:
    with (folder / VALIDATION_FILE).open("rb") as lines:
        return [json.loads(line)["text"] for line in lines]


def prepare(data: DataConfig, config: TokenizerConfig) -> Tokens:
    return Recipe(data, config).tokens()


def prepare_shared(data: DataConfig, config: TokenizerConfig) -> Tokens:
    """The lead prepares. Other processes find its work in a shared cache, or else do the same."""
    if not hosts.are_several():
        return prepare(data, config)
    recipe = hosts.together(lambda: Recipe(data, config))
    hosts.from_lead(lambda: recipe.tokens().fingerprint)
    if not all(hosts.gather(recipe.is_done)):
        log.warning("The hosts do not share GPTJAX_CACHE, so the others now prepare a copy.")
    return hosts.together(recipe.tokens)


class Recipe:
    """Finds the inputs and their folder in the cache. Only `tokens` does any work."""

    def __init__(self, data: DataConfig, config: TokenizerConfig) -> None:
        self._data, self._config = data, config
        self._tokenizer = load_tokenizer(config.reused) if config.reused else None
        self._token_files = TokenFiles.find(data, self._tokenizer)
        names = [] if self._token_files else [data.path, *filter(None, [data.val_path])]
        self._sources = [find_source(name) for name in names]
        settings = config.kind or "bpe", config.vocab_size, config.merges
        inputs = (
            build.FORMAT,
            [source.identity() for source in (*self._sources, self._token_files) if source],
            dataclasses.replace(data, path="", val_path=None),
            self._tokenizer.files if self._tokenizer else settings,
            *filter(None, [data.max_tokens]),
        )
        name = hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]
        self.folder = cache_folder("tokens") / name

    @property
    def is_done(self) -> bool:
        return (self.folder / "meta.json").exists()  # It is written last.

    @property
    def is_remote(self) -> bool:
        return any(isinstance(source, HubDataset) for source in self._sources)

    def tokens(self) -> Tokens:
        lock = filelock.FileLock(self.folder.with_suffix(".lock"))
        try:
            held = lock.acquire(timeout=5)
        except filelock.Timeout:
            log.info("Waiting for another command that is preparing the same tokens.")
            held = lock.acquire()
        with held:
            if not self.is_done:
                self._build()
            for pattern in ("text*", "held_out*", NOTES_FILE):
                for scratch in self.folder.glob(pattern):
                    scratch.unlink()
        return Tokens.open(self.folder)

    def _build(self) -> None:
        try:
            self.folder.mkdir(exist_ok=True)
            with Journal(self.folder) as journal:
                if journal.notes:
                    log.info("Going on with the tokens that an earlier command began.")
                if self._token_files:
                    build.from_tokens(journal, self._token_files, self._data)
                else:
                    choice = self._tokenizer or self._config
                    build.from_text(journal, self._sources, self._data, choice)
        except UserError:
            if not self.is_remote:  # A network comes back, but a mended file gets a new folder.
                shutil.rmtree(self.folder)
            raise
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise UserError(
                f"Cannot write the tokens in {self.folder}: {error.strerror}. Make room, and the "
                "same command goes on; or set GPTJAX_CACHE to a folder on a larger disk."
            ) from error
