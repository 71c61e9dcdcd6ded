"""Watching a run: metrics.jsonl, the progress bar, and gradients that stop being finite."""

import logging
import math
import time

import jax

from gptjax import hosts
from gptjax.errors import NotFiniteError
from gptjax.progress import Bar, clock
from gptjax.runs.directory import Run
from gptjax.training.cost import flops_per_token, peak_flops
from gptjax.training.feed import Call
from gptjax.training.job import Job
from gptjax.training.step import Stats
from gptjax.training.trackers import Trackers

MAX_SKIPPED_IN_A_ROW = 10

log = logging.getLogger(__name__)


class Monitor:
    def __init__(
        self, job: Job, run: Run, start: int, skipped: int, bar: Bar, trackers: Trackers
    ) -> None:
        self._run, self._config, self._skipped = run, job.config, skipped
        peak = peak_flops(job.config, job.layout.device, job.dtype)
        self._most_tokens_per_s = peak and peak * job.layout.mesh.size / flops_per_token(job.config)
        self._logged_step = start
        self._clock = time.perf_counter()
        self._seconds = 0.0  # Spent on steps since the last logged one.
        self._tokens = 0
        self._bar, self._trackers = bar, trackers

    def finished(self, call: Call, stats: Stats) -> dict[str, float]:
        """Wait for a call's steps, and return what is to be logged of them."""
        step, stats = call.steps.stop, jax.device_get(stats)
        self._tokens += call.tokens
        self._seconds += time.perf_counter() - self._clock
        self.restart_clock()
        self._check_finite(step, stats)

        train = self._config.train
        steps_per_s = (step - self._logged_step) / self._seconds
        tokens_per_s = self._tokens / self._seconds
        left = clock((train.last_step - step) / steps_per_s)
        mfu = tokens_per_s / self._most_tokens_per_s if self._most_tokens_per_s else None
        speed = f"{tokens_per_s:,.0f} tokens/s" + (f"  MFU {mfu:.1%}" if mfu else "")
        figures = "".join(f"{name} {value:.3f}  " for name, value in call.metrics.items())
        status = f"loss {stats.loss:.3f}  {figures}{speed}  {left} left"
        self._bar.show(step, status)
        if step % train.log_every and step != train.last_step:
            return {}
        if not self._bar.is_drawn:
            log.info(f"step {step}/{train.last_step}  {status}")
        self._logged_step, self._seconds, self._tokens = step, 0.0, 0
        return {
            "loss": float(stats.loss),
            "grad_norm": float(stats.grad_norm),
            "lr": call.learning_rate,
            **call.metrics,
            "tokens_per_s": round(tokens_per_s, 1),
        } | ({"mfu": mfu} if mfu else {})

    def write(self, step: int, metrics: dict[str, float]) -> None:
        if "val_loss" in metrics:
            scores = (f"{k} {v:.4f}" for k, v in metrics.items() if k.startswith("val_"))
            log.info(f"step {step}/{self._config.train.last_step}  {'  '.join(scores)}")
        finite = {k: v for k, v in metrics.items() if math.isfinite(v)}  # JSON has no NaN.
        if finite and hosts.is_lead():
            self._run.append_metrics({"step": step, **finite})
            self._trackers.write(step, finite)

    def restart_clock(self) -> None:
        """Keep what just happened, such as validation, out of the speed."""
        self._clock = time.perf_counter()

    def _check_finite(self, step: int, stats: Stats) -> None:
        if stats.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise NotFiniteError(
                f"Stopped at step {step:,}: the last {stats.skipped_in_a_row} gradients were NaN "
                "or infinite, and none was applied. Try a lower --optim.lr, with a new --out."
            )
        if new := int(stats.skipped) - self._skipped:
            log.warning(f"Skipped {new} of the steps up to {step:,}: NaN or infinite gradients.")
        self._skipped = int(stats.skipped)
