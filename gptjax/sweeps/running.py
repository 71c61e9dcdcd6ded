"""Training each run of a grid that is not finished."""

import functools
import json
import logging
import math
import signal
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import filelock
import jax
import numpy as np

from gptjax.compiling import keep_compiled_programs
from gptjax.config import ARCHITECTURES, Config
from gptjax.data.build import VALIDATION_FILE
from gptjax.data.prepare import Tokens, prepare
from gptjax.data.readers import fingerprint
from gptjax.errors import NotFiniteError, UserError, require
from gptjax.files import read_json, write_atomically
from gptjax.runs import metrics
from gptjax.runs.checkpoints import stored_shapes
from gptjax.runs.directory import Run
from gptjax.sweeps.grid import Cell, identity
from gptjax.training.job import count_parameters
from gptjax.training.pace import steps_per_second
from gptjax.training.pipeline import train
from gptjax.training.start import first_lesson, starting_point

NOTES_FILE, DIVERGED_FILE = "sweep.json", "diverged"
PROBE_SECONDS = 4

log = logging.getLogger(__name__)


class Result(NamedTuple):
    cell: Cell
    path: Path
    metrics: dict[str, float]
    """Of the last step. Empty if the run diverged."""
    parameters: int | None = None
    tokens: int | None = None
    seconds: float | None = None
    """Spent on steps, without compiling, validating and saving."""
    epochs: float | None = None
    fingerprint: str = ""
    """Of its tokens."""
    scored_on: str = ""
    """A digest of its validation text."""


class Start(NamedTuple):
    """What a run begins from, besides its settings."""

    text: Tokens | None
    """None for a stage of tuning."""
    inputs: str
    """Changes with the starting weights, and with the code of a user's module."""


class Runner:
    def __init__(self, out: Path, seconds: float | None) -> None:
        """With `seconds`, each run gets as many steps as take that long."""
        self._out, self._seconds = out, seconds
        self._speeds: dict[str, float] = {}

    def run(self, cells: list[Cell]) -> list[Result]:
        out, notes = self._out, self._out / NOTES_FILE
        is_free = not out.exists() or all(path.name.startswith(".") for path in out.iterdir())
        require(is_free or notes.exists(), f"{out} holds something other than a sweep.")
        keep_compiled_programs()
        # First, since a mistake in the last run should not wait for all the others.
        prepare_once = functools.cache(prepare)
        starts = [_start(cell.config, prepare_once) for cell in cells]
        out.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(out / ".lock", blocking=False).acquire()
        except filelock.Timeout as error:
            raise UserError(f"Another sweep is running in {out}. Pick another --out.") from error
        with lock:
            self._speeds = read_json(notes).get("steps_per_second", {}) if notes.exists() else {}
            self._save_notes()
            numbers = (f"{number} of {len(cells)}" for number in range(1, len(cells) + 1))
            return [*map(self._result, cells, starts, numbers, strict=True)]

    def _result(self, cell: Cell, start: Start, number: str) -> Result:
        if self._seconds and cell.config.architecture != "ngram":
            cell = Cell(self._timed(cell, start, self._seconds), cell.labels)
        key = identity(cell.config, inputs=start.inputs)
        # Under whatever name it got from a grid that varied other things.
        run = Run(min(self._out.glob(f"*-{key}"), default=self._out / f"{cell.file_name}-{key}"))
        diverged = run.path / DIVERGED_FILE
        if not diverged.exists() and not _is_finished(run, cell.config, start.text):
            log.info(f"\nRun {number}: {cell.title}")
            try:
                _train(cell.config.changed({"out": run.path}))
            except NotFiniteError:
                diverged.touch()
        if diverged.exists():
            log.warning(f"{cell.title} diverged. To try it again, delete {run.path}.")
            return Result(cell, run.path, {})
        return _measured(cell, run, start.text)

    def _timed(self, cell: Cell, start: Start, seconds: float) -> Config:
        """The speed is measured once and kept, so that the same command makes the same runs."""
        key = identity(cell.config, "seed", "optim.lr", "train.steps", inputs=start.inputs)
        if key not in self._speeds:
            require(
                start.text and not cell.config.init,
                "Only training on text, from the start, can be given --seconds.",
            )
            assert start.text
            log.info(f"\nTiming {cell.title}")
            endless = cell.config.changed({"train.steps": 10**9})
            self._speeds[key] = steps_per_second(endless, start.text, PROBE_SECONDS)
            self._save_notes()
        return cell.config.changed({"train.steps": math.ceil(seconds * self._speeds[key])})

    def _save_notes(self) -> None:
        notes = json.dumps({"steps_per_second": self._speeds}, indent=2)
        write_atomically(self._out / NOTES_FILE, notes.encode())


def _start(config: Config, prepare: Callable[..., Tokens]) -> Start:
    if first_lesson(config):
        return Start(None, "")
    config, base = starting_point(config)
    inputs = base.version if base else ""
    if config.architecture not in ARCHITECTURES:
        inputs = fingerprint(Path(config.architecture.rpartition(":")[0]).expanduser())
    is_text = config.train.objective == "pretrain"
    return Start(prepare(config.data, config.tokenizer) if is_text else None, inputs)


def _is_finished(run: Run, config: Config, text: Tokens | None) -> bool:
    """Where that cannot be told from here, training tells."""
    steps = 1 if config.architecture == "ngram" else config.train.steps
    if not text or run.latest_step() != steps:
        return False
    return run.read_manifest().fingerprint == text.fingerprint


def _train(config: Config) -> None:
    try:
        if stopped := train(config).signal:
            log.warning("The same command goes on from here.")
            raise KeyboardInterrupt if stopped == signal.SIGINT else SystemExit(128 + stopped)
    finally:
        jax.clear_caches()  # Or every run's programs would stay in memory.


def _measured(cell: Cell, run: Run, text: Tokens | None) -> Result:
    config, last = run.read_manifest().config, run.last_metrics()
    parameters = count_parameters(stored_shapes(run, run.latest_step()))
    scored_on = fingerprint(run.path / VALIDATION_FILE)
    if not text:
        return Result(cell, run.path, last, parameters, scored_on=scored_on)
    per_step = config.train.batch_size * config.window
    if config.architecture == "ngram":
        tokens, seconds = len(text.train), last["seconds"]
    else:
        lines = [line for line in metrics.sample(run.metrics_path) if "tokens_per_s" in line]
        steps, speeds = np.array([(line["step"], line["tokens_per_s"]) for line in lines]).T
        tokens = config.train.last_step * per_step
        seconds = float((np.diff(steps, prepend=0) * per_step / speeds).sum())
    sizes = parameters, tokens, seconds, tokens / len(text.train)
    return Result(cell, run.path, last, *sizes, text.fingerprint, scored_on)
