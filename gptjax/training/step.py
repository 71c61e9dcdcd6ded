"""What the devices run: gradients over micro-batches, then one update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec

from gptjax.mesh import DATA, FSDP, TENSOR, WHOLE, open_size
from gptjax.objectives import Batch, Objective, Params
from gptjax.sharding import at_rest

Sums = tuple[tuple[Array, Array], Params]
"""Of the losses, of their count, and of their gradients."""


class State(NamedTuple):
    params: Params
    optimizer: optax.OptState
    skipped: Array
    """How many steps so far had a gradient that was not finite."""
    skipped_in_a_row: Array


class Inputs(NamedTuple):
    """All that a step takes from the host."""

    micro_batches: Batch
    """Arrays of shape (micro-batch, row, ...)."""
    learning_rate: Array
    number: Array
    filled: Array | None = None
    """How many of the micro-batches hold anything. None: all."""


class Stats(NamedTuple):
    loss: Array
    grad_norm: Array
    skipped: Array
    skipped_in_a_row: Array


class Stepper(NamedTuple):
    objective: Objective
    optimizer: optax.GradientTransformation
    seed: int

    def key(self, purpose: int) -> Array:
        return jax.random.fold_in(jax.random.key(self.seed), purpose)

    def init(self, given: Params = None) -> State:
        """`given` holds some of the top-level parts of the parameters, or all."""
        params = self.objective.init(self.key(0))
        params = params | given if given else params
        zero = jnp.zeros((), jnp.int32)
        return State(params, self.optimizer.init(params), zero, zero)

    def mean_loss_and_gradient(
        self,
        params: Params,
        frozen: Params,
        micro_batches: Batch,
        key: Array,
        filled: Array | None = None,
    ) -> tuple[Array, Params]:
        """Sums first and divides once, so it does not matter how the rows were split."""
        is_accumulated = len(jax.tree.leaves(micro_batches)[0]) > 1
        # Only for whole copies: XLA can abort on a shard_map that leaves some axes to it.
        has_copies = open_size(DATA) > 1 and open_size(FSDP) * open_size(TENSOR) == 1
        add_up = self._sums_per_replica if is_accumulated and has_copies else self._sums
        (total, count), gradient = add_up(params, frozen, micro_batches, key, filled)
        return optax.tree.scale(1 / jnp.where(count > 0, count, 1), (total, gradient))

    def _sums(
        self, params: Params, frozen: Params, micro_batches: Batch, key: Array, filled: Array | None
    ) -> Sums:
        differentiate = jax.value_and_grad(self.objective.loss, has_aux=True)

        def add(i: Array, sums: Sums) -> Sums:
            micro = jax.tree.map(lambda x: x[i], (micro_batches, keys))
            losses, gradient = optax.tree.add(sums, differentiate(params, frozen, *micro))
            return losses, at_rest(gradient)

        keys = jax.random.split(key, len(jax.tree.leaves(micro_batches)[0]))
        zeros = (jnp.zeros(()), jnp.zeros(())), at_rest(optax.tree.zeros_like(params))
        return jax.lax.fori_loop(0, len(keys) if filled is None else filled, add, zeros)

    def _sums_per_replica(
        self, params: Params, frozen: Params, micro_batches: Batch, key: Array, filled: Array | None
    ) -> Sums:
        """Copies of the model exchange their gradients once, not after every micro-batch."""

        def on_replica(
            params: Params, frozen: Params, rows: Batch, key: Array, filled: Any
        ) -> Sums:
            key = jax.random.fold_in(key, jax.lax.axis_index(DATA))
            return jax.lax.psum(self._sums(params, frozen, rows, key, filled), DATA)

        return jax.shard_map(
            on_replica,
            in_specs=(WHOLE, WHOLE, PartitionSpec(None, DATA), WHOLE, WHOLE),
            out_specs=WHOLE,
            check_vma=False,
        )(params, frozen, micro_batches, key, filled)

    def step(self, state: State, frozen: Params, inputs: Inputs) -> tuple[State, Stats]:
        key = jax.random.fold_in(self.key(1), inputs.number)
        loss, gradient = self.mean_loss_and_gradient(
            state.params, frozen, inputs.micro_batches, key, inputs.filled
        )
        direction, optimizer = self.optimizer.update(gradient, state.optimizer, state.params)
        params = optax.tree.add_scale(state.params, -inputs.learning_rate, direction)

        # One NaN would stay in the weights for ever. `where`, as a GPU's `cond` asks the host.
        grad_norm = optax.tree.norm(gradient)
        ok = jnp.isfinite(grad_norm) & jnp.isfinite(loss)
        params, optimizer = optax.tree.where(ok, (params, optimizer), state[:2])
        skips = state.skipped + ~ok, jnp.where(ok, 0, state.skipped_in_a_row + 1)
        return State(params, optimizer, *skips), Stats(loss, grad_norm, *skips)

    def steps(
        self, state: State, frozen: Params, stack: Inputs, count: Array
    ) -> tuple[State, Stats]:
        """Take the first `count` of a stack of steps, and give the last one's statistics."""

        def take(i: Array, carry: tuple[State, Stats]) -> tuple[State, Stats]:
            return self.step(carry[0], frozen, jax.tree.map(lambda x: x[i], stack))

        nothing_yet = Stats(jnp.zeros(()), jnp.zeros(()), state.skipped, state.skipped_in_a_row)
        # A loop that is known to run once is compiled away.
        return jax.lax.fori_loop(
            0, count if len(stack.number) > 1 else 1, take, (state, nothing_yet)
        )
