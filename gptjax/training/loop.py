"""The training loop, for any objective."""

import collections
import logging
import math
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from gptjax.config import Config
from gptjax.objectives import Objective, Params
from gptjax.progress import Bar
from gptjax.runs.checkpoints import Parts, Saver, restore
from gptjax.runs.directory import Run
from gptjax.saved_model import SavedModel
from gptjax.training.feed import Feed, steps_per_call
from gptjax.training.layout import Layout
from gptjax.training.monitor import Monitor
from gptjax.training.optimizer import make_optimizer
from gptjax.training.signals import StopRequest
from gptjax.training.step import State, Stats, Stepper

log = logging.getLogger(__name__)


def fit(
    objective: Objective, config: Config, layout: Layout, run: Run, base: SavedModel | None
) -> int | None:
    """Train from the run's latest checkpoint, or else from `base`, or else from scratch.

    Returns the signal that cut training short, if one did.
    """
    train, start = config.train, run.latest_step()
    extended_at = run.read_manifest().extended_at
    stepper = Stepper(objective, make_optimizer(config.optim), config.seed)
    init = jax.jit(stepper.init, donate_argnums=0, out_shardings=layout.replicated)
    shapes = init.eval_shape(None)
    frozen = jax.device_put(objective.frozen(), layout.replicated)

    parameters = sum(x.size for x in jax.tree.leaves(shapes.params))
    stack_size = steps_per_call(config, parameters, layout)
    feed = Feed(objective, config, layout, stack_size, max(extended_at, default=0))
    traced = jax.jit(stepper.steps, donate_argnums=0, out_shardings=layout.replicated).lower(
        shapes, frozen, feed.inputs(feed.steps_from(start)), np.int32(1)
    )
    with ThreadPoolExecutor(1, "gptjax-compile") as pool:
        compiling = pool.submit(traced.compile)
        state = _restored(run, shapes, layout) if start else init(_weights_of(base, layout))
    take_steps = compiling.result()
    losses, best_step = run.val_losses(), run.best_step()
    best = losses[best_step] if best_step else math.inf

    # The host reads each result two calls late, so an accelerator always has work in hand.
    lag = 2 if layout.is_accelerated else 0
    running: collections.deque[tuple[int, Stats]] = collections.deque()
    with (
        StopRequest() as stop,
        Saver(run, train.keep, extended_at) as saver,
        Bar(train.steps, start) as bar,
    ):
        monitor = Monitor(run, config, start, int(state.skipped), bar)
        if base and start == 0:  # To show whether training improves on it.
            monitor.write(0, objective.validate(state.params, frozen, layout.mesh))
            monitor.restart_clock()
        for steps, inputs in feed.calls(start):
            state, stats = take_steps(state, frozen, inputs, np.int32(len(steps)))
            step, is_last = steps.stop, steps.stop == train.steps
            is_validated = is_last or step % train.eval_every == 0
            is_saved = is_last or step % train.save_every == 0
            running.append((step, stats))
            while len(running) > lag or (running and (is_validated or is_saved or stop.signal)):
                done, stats = running.popleft()
                metrics = monitor.finished(done, stats)
                if done == step and is_validated:
                    metrics |= objective.validate(state.params, frozen, layout.mesh)
                    is_saved |= metrics["val_loss"] < best
                    best = min(best, metrics["val_loss"])
                monitor.write(done, metrics)
            saver.check()
            if not running:
                stopping = stop.signal
                if is_saved or stopping:
                    saver.save(step, _to_parts(state))
                if stopping and not is_last:
                    return stopping
                monitor.restart_clock()
    return None


def _weights_of(base: SavedModel | None, layout: Layout) -> Params:
    return base and base.params(lambda _, x: jax.device_put(x.astype("f4"), layout.replicated))


def _restored(run: Run, shapes: State, layout: Layout) -> State:
    log.info(f"Resuming from step {run.latest_step():,}.")
    parts = restore(run, run.latest_step(), _to_parts(shapes), layout.replicated)
    return State(parts["params"], **parts["training"])


def _to_parts(state: State) -> Parts:
    """The weights go apart from the rest, so that sampling reads only them."""
    training = state._asdict()
    return {"params": training.pop("params"), "training": training}
