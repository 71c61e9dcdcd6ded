"""Getting the next steps' inputs onto the devices while the present ones run."""

import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from gptjax.config import Config
from gptjax.objectives import Batch, Params
from gptjax.training.layout import Layout
from gptjax.training.optimizer import learning_rate
from gptjax.training.step import Inputs

# Ctrl-C waits for the call under way. Two cores do about 1.5e11 of these a second.
USUAL_FLOPS_PER_CALL = 5e11
MOST_FLOPS_FOR_TWO_STEPS = 1.6e12
MAX_STEPS_PER_CALL = 25


def steps_per_call(config: Config, parameters: int, layout: Layout) -> int:
    """On a CPU, XLA maps its scratch memory anew for each call, which can take a third of a
    step's time. Several steps in one call share that cost. Accelerators do not have it."""
    flops = 6 * parameters * config.train.batch_size * config.window
    fewest = 2 if 2 * flops <= MOST_FLOPS_FOR_TWO_STEPS else 1
    several = int(np.clip(USUAL_FLOPS_PER_CALL / flops, fewest, MAX_STEPS_PER_CALL))
    return 1 if layout.is_accelerated else several


Present = Callable[[], tuple[Params, Params]]
"""Gives the parameters as they are now, and the frozen arrays."""


class Call(NamedTuple):
    steps: range
    inputs: Inputs
    learning_rate: float
    """Of the last step."""
    updates: int
    tokens: int
    metrics: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Feed:
    objective: Any
    config: Config
    layout: Layout
    stack_size: int
    schedule_start: int
    """The step at which the learning rate last began to warm up."""

    def calls(self, start: int, present: Present) -> Iterator[Call]:
        """From the step `start` on. Each call's inputs are fetched during the one before."""
        per_step = self.config.train.batch_size * self.config.window
        with ThreadPoolExecutor(1, "gptjax-feed") as pool:
            steps = self.steps_from(start)
            ahead = None
            while steps:
                inputs = ahead.result() if ahead else self.inputs(steps)
                rate = self._rate(steps[-1])
                current = Call(steps, inputs, rate, len(steps), len(steps) * per_step, {})
                if steps := self.steps_from(steps.stop):
                    ahead = pool.submit(self.inputs, steps)
                yield current

    def steps_from(self, start: int) -> range:
        """As many steps as one call may take before the host has something to do."""
        train = self.config.train
        periods = train.log_every, train.eval_every, train.save_every
        due = [(start // period + 1) * period for period in periods]
        return range(start, min(start + self.stack_size, train.last_step, *due))

    def inputs(self, steps: range) -> Inputs:
        with jax.set_mesh(self.layout.mesh):  # It holds for one thread, and tells whose rows.
            return self._placed([self._of_step(step, self.objective.batch(step)) for step in steps])

    def _placed(self, stack: list[Inputs]) -> Inputs:
        stack += stack[-1:] * (self.stack_size - len(stack))  # One shape, so one compilation.
        return self.layout.place_steps(jax.tree.map(lambda *xs: np.stack(xs), *stack))

    def _rate(self, step: int) -> float:
        start, end = self.schedule_start, self.config.train.last_step
        return learning_rate(self.config.optim, step - start, end - start)

    def _of_step(self, step: int, batch: Batch) -> Inputs:
        (micro_batches, filled), rate = self._divided(batch), self._rate(step)
        return Inputs(micro_batches, np.float32(rate), np.int32(step), filled)  # type: ignore[arg-type]

    def _divided(self, batch: Batch) -> tuple[Batch, Any]:
        return self.layout.split(batch), None


class ExploringFeed(Feed):
    """For an objective that `Explores`. A call is one step: all the updates on one batch."""

    def calls(self, start: int, present: Present) -> Iterator[Call]:
        for step in range(start, self.config.train.last_step):
            batch, tokens, metrics = self.objective.explore(step, *present(), self.layout.mesh)
            inputs = self._placed([self._of_step(step, batch)])
            steps = range(step, step + 1)
            yield Call(steps, inputs, self._rate(step), self.stack_size, tokens, metrics)

    def _divided(self, batch: Batch) -> tuple[Batch, Any]:
        micro_batches, filled = self.layout.deal(batch)
        return micro_batches, np.int32(filled)
