"""The training loop, for any objective."""

import collections
import logging
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from gptjax import hosts
from gptjax.mesh import put
from gptjax.objectives import Params
from gptjax.progress import Bar
from gptjax.runs.checkpoints import Parts, Saver, restore, restore_latest
from gptjax.runs.directory import FROZEN, Run
from gptjax.sharding import shaped, shardings
from gptjax.training.feed import Call
from gptjax.training.job import Job
from gptjax.training.monitor import Monitor
from gptjax.training.signals import StopRequest
from gptjax.training.step import State, Stats
from gptjax.training.trackers import Trackers

log = logging.getLogger(__name__)


def fit(job: Job, run: Run) -> int | None:
    """Train from the run's latest checkpoint, or else from the job's base, or else from scratch.

    Returns the signal that cut training short, if one did.
    """
    objective, train, mesh = job.objective, job.config.train, job.layout.mesh
    start, state, frozen, take_steps = _get_ready(job, run)
    extended_at, best = hosts.from_lead(lambda: _history(run, start))
    feed = job.feed(schedule_start=max(extended_at, default=0))

    # The host reads each result two calls late, so an accelerator always has work in hand.
    lag = 2 if job.layout.is_accelerated else 0
    running: collections.deque[tuple[Call, Stats, Any]] = collections.deque()
    with (
        hosts.together(lambda: Trackers(job.config, run, start)) as trackers,
        StopRequest(mesh) as stop,
        Saver(run, train.keep, extended_at) as saver,
        Bar(train.last_step, start, visible=hosts.is_lead() and start < train.last_step) as bar,
    ):
        monitor, stopping = Monitor(job, run, start, int(state.skipped), bar, trackers), 0
        if objective.start_shapes and start == 0:
            saver.save(FROZEN, {"params": frozen[0]})
        if job.base and start == 0:  # To show whether training improves on it.
            monitor.write(0, objective.validate(state.params, frozen, mesh))
            monitor.restart_clock()
        for call in feed.calls(start, lambda: (state.params, frozen)):  # noqa: B023
            trackers.before(call.steps, state)
            state, stats = take_steps(state, frozen, call.inputs, np.int32(call.updates))
            step, is_last = call.steps.stop, call.steps.stop == train.last_step
            is_validated = is_last or step % train.eval_every == 0
            is_saved = is_last or step % train.save_every == 0
            running.append((call, stats, stop.ask()))
            while len(running) > lag or (running and (is_validated or is_saved or stopping)):
                oldest, stats, answer = running.popleft()
                done, metrics = oldest.steps.stop, monitor.finished(oldest, stats)
                if done == step and is_validated:
                    metrics |= objective.validate(state.params, frozen, mesh)
                    is_saved |= metrics["val_loss"] < best
                    best = min(best, metrics["val_loss"])
                monitor.write(done, metrics)
                stopping = stopping or answer()
            saver.check()
            if not running:
                if is_saved or stopping:
                    saver.save(step, _to_parts(state))
                if stopping and not is_last:
                    return stopping
                monitor.restart_clock()
    return None


def _get_ready(job: Job, run: Run) -> tuple[int, State, Params, Any]:
    """The step to start from, its arrays, and the program, which compiles in the meantime."""
    mesh, (kept, own) = job.layout.mesh, job.objective.frozen()
    frozen = kept, jax.tree.map(put, own, shardings(own, mesh))
    saved, last = hosts.from_lead(run.saved_steps), job.config.train.last_step
    with ThreadPoolExecutor(1, "gptjax-compile") as pool:
        compiling = None if last in saved else pool.submit(job.lower(frozen).compile)
        if saved:  # Even a finished run is opened, since its last checkpoint may be damaged.
            start, parts = restore_latest(run, saved, _to_parts(job.shapes))
            state = State(parts["params"], **parts["training"])
            # The run's own copy: the model that it started from may have been trained further.
            weights = kept and restore(run, FROZEN, {"params": shaped(kept, mesh)})["params"]
        else:
            weights = job.base and job.base.sharded_params(mesh)
            start, state = 0, job.init(weights)
    frozen = kept and {name: weights[name] for name in kept}, frozen[1]
    if start == last:
        log.info("This run is finished. A larger --train.steps extends it.")
        return start, state, frozen, None
    if start:
        log.info(f"Resuming from step {start:,}.")
    return start, state, frozen, compiling.result() if compiling else job.lower(frozen).compile()


def _history(run: Run, start: int) -> tuple[tuple[int, ...], float]:
    """Where the run was extended, and its best loss so far."""
    run.rewind(start)
    best_step = run.best_step()
    return run.read_manifest().extended_at, run.val_losses()[best_step] if best_step else math.inf


def _to_parts(state: State) -> Parts:
    """The weights go apart from the rest, so that sampling reads only them."""
    training = state._asdict()
    return {"params": training.pop("params"), "training": training}
