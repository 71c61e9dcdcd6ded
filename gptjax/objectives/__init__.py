"""What a model is trained to do. The training loop knows only this interface."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh

Params = Any
Batch = Any
"""A pytree of arrays whose first axis is the row."""


class Objective(Protocol):
    """One that sets `uses_reference = True` is given the weights of `--init` as `frozen`."""

    def init(self, key: jax.Array) -> Params:
        """The parameters to train. Runs under `jit`."""
        ...

    def frozen(self) -> Params:
        """Arrays that the loss reads but training leaves alone, or None."""
        ...

    def batch(self, step: int) -> Batch:
        """`train.batch_size` rows that depend only on the step, so that a resume is exact.

        With several processes it may give just those of `gptjax.mesh.own_rows`.
        """
        ...

    def loss(
        self, params: Params, frozen: Params, batch: Batch, dropout_key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """A sum of losses and how many there are. The loop divides, once it has all the rows."""
        ...

    def validate(self, params: Params, frozen: Params, mesh: Mesh) -> dict[str, float]:
        """What to report of the held-out data. Must hold `val_loss`, by which steps are ranked."""
        ...


class Experience(NamedTuple):
    batch: Batch
    """At most `train.batch_size` rows. The loop adds rows of zeros, which must not count."""
    tokens: int
    """For the speed that is reported."""
    metrics: dict[str, float]


@runtime_checkable
class Explores(Protocol):
    """An objective whose batches come from the model as it is now. `batch` gives only shapes."""

    @property
    def updates(self) -> int:
        """How many times the optimiser steps on each batch."""
        ...

    def explore(self, step: int, params: Params, frozen: Params, mesh: Mesh) -> Experience:
        """The same in every process, and again after a resume."""
        ...


def new_weights(model: nn.Module, key: jax.Array) -> Params:
    # No weight depends on the kernel, which might not serve a single token.
    return model.clone(kernel="plain").init(key, jnp.zeros((1, 1), jnp.int32))["params"]
