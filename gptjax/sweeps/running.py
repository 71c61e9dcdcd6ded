"""Training each run of a grid that is not finished."""

import json
import logging
import math
import signal
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import numpy as np

from gptjax.compiling import keep_compiled_programs
from gptjax.config import Config
from gptjax.data.prepare import Tokens, prepare
from gptjax.errors import NotFiniteError, UserError, require
from gptjax.files import read_json, write_atomically
from gptjax.runs import metrics
from gptjax.runs.checkpoints import stored_shapes
from gptjax.runs.directory import Run
from gptjax.sweeps.grid import Cell, identity
from gptjax.training.job import count_parameters
from gptjax.training.pace import steps_per_second
from gptjax.training.pipeline import train
from gptjax.training.start import starting_point

NOTES_FILE = "sweep.json"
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


class Runner:
    def __init__(self, out: Path, seconds: float | None) -> None:
        """With `seconds`, each run gets as many steps as take that long."""
        self._out, self._seconds = out, seconds
        self._notes: dict[str, Any] = {"steps_per_second": {}, "diverged": []}
        self._tokens: dict[Any, Tokens] = {}

    def run(self, cells: list[Cell]) -> list[Result]:
        out, notes = self._out, self._out / NOTES_FILE
        is_free = not out.exists() or all(path.name.startswith(".") for path in out.iterdir())
        require(is_free or notes.exists(), f"{out} holds something other than a sweep.")
        keep_compiled_programs()
        for cell in cells:  # A mistake in the last run should not wait for all the others.
            self._text(cell.config)
        out.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(out / ".lock", blocking=False).acquire()
        except filelock.Timeout as error:
            raise UserError(f"Another sweep is running in {out}. Pick another --out.") from error
        with lock:
            self._notes |= read_json(notes) if notes.exists() else {}
            self._save_notes()
            return [self._result(cell, f"{n} of {len(cells)}") for n, cell in enumerate(cells, 1)]

    def _text(self, config: Config) -> Tokens | None:
        config, _ = (
            starting_point(config) if config.train.objective == "pretrain" else (config, None)
        )
        key = config.data, config.tokenizer
        if config.train.objective == "pretrain" and key not in self._tokens:
            self._tokens[key] = prepare(*key)
        return self._tokens.get(key)

    def _result(self, cell: Cell, number: str) -> Result:
        text = self._text(cell.config)
        if self._seconds and cell.config.architecture != "ngram":
            cell = Cell(self._timed(cell, text, self._seconds), cell.labels)
        key = identity(cell.config)
        # Under whatever name it got from a grid that varied other things.
        run = Run(min(self._out.glob(f"*-{key}"), default=self._out / cell.folder))
        if key not in self._notes["diverged"] and not _is_finished(run, text):
            log.info(f"\nRun {number}: {cell.title}")
            try:
                if stopped := train(cell.config.changed({"out": run.path})).signal:
                    log.warning("The same command goes on from here.")
                    raise (
                        KeyboardInterrupt if stopped == signal.SIGINT else SystemExit(128 + stopped)
                    )
            except NotFiniteError:
                log.warning("It diverged: its numbers became NaN or infinite.")
                self._notes["diverged"].append(key)
                self._save_notes()
            jax.clear_caches()  # Or every run's programs would stay in memory.
        if key in self._notes["diverged"]:
            return Result(cell, run.path, {})
        return _measured(cell, run, text)

    def _timed(self, cell: Cell, text: Any, seconds: float) -> Config:
        """The speed is measured once and kept, so that the same command makes the same runs."""
        key = identity(cell.config, "seed", "optim.lr", "train.steps")
        speeds = self._notes["steps_per_second"]
        if key not in speeds:
            log.info(f"\nTiming {cell.title}")
            endless = cell.config.changed({"train.steps": 10**9})
            speeds[key] = steps_per_second(endless, text, PROBE_SECONDS)
            self._save_notes()
        return cell.config.changed({"train.steps": math.ceil(seconds * speeds[key])})

    def _save_notes(self) -> None:
        write_atomically(self._out / NOTES_FILE, json.dumps(self._notes, indent=2).encode())


def _is_finished(run: Run, text: Tokens | None) -> bool:
    """Where that cannot be told from here, training tells."""
    if not (text and run.saved_steps()):
        return False
    saved = run.read_manifest()
    return saved.fingerprint == text.fingerprint and run.latest_step() == saved.config.train.steps


def _measured(cell: Cell, run: Run, text: Tokens | None) -> Result:
    config, last = run.read_manifest().config, run.last_metrics()
    parameters = count_parameters(stored_shapes(run, run.latest_step()))
    if not text:
        return Result(cell, run.path, last, parameters)
    per_step = config.train.batch_size * config.window
    if config.architecture == "ngram":
        tokens, seconds = len(text.train), last["seconds"]
    else:
        lines = [line for line in metrics.sample(run.metrics_path) if "tokens_per_s" in line]
        steps, speeds = np.array([(line["step"], line["tokens_per_s"]) for line in lines]).T
        tokens = config.train.last_step * per_step
        seconds = float((np.diff(steps, prepend=0) * per_step / speeds).sum())
    epochs = tokens / len(text.train)
    return Result(cell, run.path, last, parameters, tokens, seconds, epochs, text.fingerprint)
