"""TensorBoard, Weights & Biases and the profiler. Only the lead process writes to them."""

import contextlib
import hashlib
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import jax
lazy import wandb
lazy from tensorboardX import SummaryWriter

from gptjax import hosts
from gptjax.config import Config, LogConfig
from gptjax.errors import UserError, first_line, require
from gptjax.runs.directory import Run

PROFILED_STEPS = 3

log = logging.getLogger(__name__)


def require_installed(config: LogConfig) -> None:
    for name, module in {"tensorboard": "tensorboardX", "wandb": "wandb"}.items():
        require(
            not getattr(config, name) or importlib.util.find_spec(module),
            f"--log.{name} needs {module}: pip install {module}",
        )


class Trackers(contextlib.ExitStack):
    def __init__(self, config: Config, run: Run, start: int) -> None:
        super().__init__()
        self._writers: list[Callable[[int, dict[str, float]], None]] = []
        self._run, self._steps, self._start = run, config.train.last_step, start
        self._wants_trace = config.log.profile and hosts.is_lead()
        self._trace, self._traced_from = self.enter_context(contextlib.ExitStack()), None
        if config.log.tensorboard and hosts.is_lead():
            self._open_tensorboard()
        if config.log.wandb and hosts.is_lead():
            self._open_wandb(config)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        for writer in self._writers:
            writer(step, metrics)

    def before(self, steps: range, state: Any) -> None:
        """Trace a few steps, but not the first call, which warms up, unless it is the only one."""
        if self._traced_from is not None and steps.start >= self._traced_from + PROFILED_STEPS:
            jax.block_until_ready(state)
            self._trace.close()
            self._traced_from = None
        if self._wants_trace and (steps.start > self._start or steps.stop == self._steps):
            self._trace.enter_context(jax.profiler.trace(self._run.path / "profile"))
            self._wants_trace, self._traced_from = False, steps.start  # type: ignore[assignment]
            log.info(f"Profiling from step {steps.start:,} into {self._run.name}/profile")

    def _open_tensorboard(self) -> None:
        # Hides what a killed command logged after its last checkpoint.
        writer = SummaryWriter(str(self._run.path / "tensorboard"), purge_step=self._start + 1)
        self.callback(writer.close)

        def write(step: int, metrics: dict[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        self._writers.append(write)

    def _open_wandb(self, config: Config) -> None:
        identity = self._run.name, self._run.read_manifest().fingerprint, config.model, config.optim
        settings = {k: v for k, v in config.flat().items() if not k.startswith("cluster.")}
        try:
            remote = wandb.init(
                project=config.log.wandb,
                name=self._run.name.rpartition("/")[2],
                id=hashlib.sha256(repr((identity, config.seed)).encode()).hexdigest()[:16],
                resume="allow",
                config=settings,
                dir=self._run.path,
            )
        except wandb.Error as error:
            raise UserError(f"Weights & Biases: {first_line(error)}") from error
        self.push(lambda kind, *_: remote.finish(exit_code=int(kind is not None)))
        # Its own step may never go back, and ours does after a kill.
        remote.define_metric("*", step_metric="step")
        self._writers.append(lambda step, metrics: remote.log({"step": step, **metrics}))
