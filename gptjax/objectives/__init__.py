"""What a model is trained to do. The training loop knows only this interface."""

from typing import Any, Protocol

import jax
from jax.sharding import Mesh

Params = Any
Batch = Any
"""A pytree of arrays whose first axis is the row."""


class Objective(Protocol):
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
