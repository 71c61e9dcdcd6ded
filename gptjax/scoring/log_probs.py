"""Each target's log probability from hidden states, with gradients, and never all the logits.

Unlike `cross_entropy`, this need not know in advance how much each target weighs. The head runs on
a chunk of targets at a time, and only on as many chunks as the targets fill.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from gptjax.mesh import BATCH_AXES, ROWS, TENSOR, WHOLE, constrain, open_size, per_device
from gptjax.products import einsum

# Targets in a chunk, and ids in a block of the vocabulary.
CPU_SIZES = 128, 1024
ACCELERATOR_SIZES = 2048, 16384
TOKENS = PartitionSpec(BATCH_AXES, TENSOR)


def log_probs(
    hidden: Float[Array, "batch time width"],
    unembedding: Float[Array, "vocab width"],
    targets: Int[Array, "batch time"],
    is_scored: Bool[Array, "batch time"],
    dtype: DTypeLike,
) -> Float[Array, "batch time"]:
    """0 where a target is not scored."""
    most, block = CPU_SIZES if jax.default_backend() == "cpu" else ACCELERATOR_SIZES
    block = min(block, len(unembedding))

    def on_device(hidden: Array, unembedding: Array, targets: Array, is_scored: Array) -> Array:
        size = min(most, targets.size)
        scored_first = jnp.argsort(~is_scored.ravel())
        order = jnp.pad(scored_first, (0, -targets.size % size)).reshape(-1, size)
        x, chunks = hidden.reshape(targets.size, -1)[order], -(-is_scored.sum() // size)
        values = _in_chunks(dtype, block, unembedding, x, targets.ravel()[order], chunks).ravel()
        return jnp.where(is_scored, values[jnp.argsort(scored_first)].reshape(targets.shape), 0)

    values = over_tokens(on_device, TOKENS, hidden, unembedding, targets, is_scored)
    return values[:, : targets.shape[1]]


def over_tokens(
    function: Callable[..., Array], result: PartitionSpec, hidden: Array, table: Array, *rest: Array
) -> Array:
    """Devices that share rows take a stretch of each, so that none repeats another's work."""
    hidden = constrain(hidden, ROWS)
    if spare := -hidden.shape[1] % open_size(TENSOR):
        hidden = jnp.pad(hidden, [(0, 0), (0, spare), (0, 0)])
        rest = tuple(jnp.pad(x, [(0, 0), (0, spare)]) for x in rest)
    return per_device(function, [TOKENS, WHOLE, *[TOKENS] * len(rest)], result)(
        hidden, table, *rest
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_chunks(
    dtype: DTypeLike, block: int, table: Array, x: Array, targets: Array, chunks: Array
) -> Array:
    # Under jit the unused slopes are never computed.
    return _forward(dtype, block, table, x, targets, chunks)[0]


def _logits(
    dtype: DTypeLike, block: int, table: Array, x: Array, number: Array
) -> tuple[Array, Array, Array]:
    """Of one block of the vocabulary, with its ids and its rows of the table."""
    start = jnp.minimum(number * block, len(table) - block)  # The last overlaps the one before.
    ids, rows = start + jnp.arange(block), jax.lax.dynamic_slice_in_dim(table, start, block)
    logits = jnp.where(ids >= number * block, einsum("td,vd->tv", x, rows, dtype), -jnp.inf)
    return logits, ids, rows


def _forward(
    dtype: DTypeLike, block: int, table: Array, x: Array, targets: Array, chunks: Array
) -> tuple[Array, Any]:
    """A value's slope along its hidden state is its target's row, less the row that is expected."""

    def one_chunk(i: Array, found: Any) -> Any:
        def one_block(number: Array, sums: Any) -> Any:
            # The sums are kept relative to the largest logit so far, as in flash attention.
            top, total, expected, target = sums
            logits, ids, rows = _logits(dtype, block, table, x[i], number)
            new_top = jnp.maximum(top, logits.max(axis=-1, keepdims=True))
            p, shrink = jnp.exp(logits - new_top), jnp.exp(top - new_top)
            at = jnp.clip(targets[i] - ids[0], 0, block - 1)
            return (
                new_top,
                total * shrink + p.sum(axis=-1, keepdims=True),
                expected * shrink + einsum("tv,vd->td", p, rows, dtype),
                jnp.where(targets[i] // block == number, logits[jnp.arange(len(at)), at], target),
            )

        zeros = jnp.zeros((x.shape[1], 1))
        start = zeros - jnp.inf, zeros, jnp.zeros(x.shape[1:]), zeros[:, 0]
        top, total, expected, target = jax.lax.fori_loop(
            0, -(-len(table) // block), one_block, start
        )
        results = target, (top + jnp.log(total))[:, 0], table[targets[i]] - expected / total
        return jax.tree.map(lambda all_chunks, new: all_chunks.at[i].set(new), found, results)

    nothing = jnp.zeros(targets.shape), jnp.zeros(targets.shape), jnp.zeros(x.shape)
    logits, log_totals, slopes = jax.lax.fori_loop(0, chunks, one_chunk, nothing)
    return logits - log_totals, (slopes, log_totals, table, x, targets, chunks)


def _backward(dtype: DTypeLike, block: int, saved: Any, weights: Array) -> tuple[Any, ...]:
    """The table's gradient needs the logits again. If the table is frozen, jit drops that loop."""
    slopes, log_totals, table, x, targets, chunks = saved
    weighted, blocks = x * weights[..., None], -(-len(table) // block)

    def one_block(step: Array, d_table: Array) -> Array:
        i, number = divmod(step, blocks)
        logits, ids, _ = _logits(dtype, block, table, x[i], number)
        p = jnp.exp(logits - log_totals[i, :, None])
        rows = jax.lax.dynamic_slice_in_dim(d_table, ids[0], block)
        rows -= einsum("tv,td->vd", p, weighted[i], dtype)
        return jax.lax.dynamic_update_slice_in_dim(d_table, rows, ids[0], 0)

    d_table = jnp.zeros(table.shape).at[targets].add(weighted)
    d_table = jax.lax.fori_loop(0, chunks * blocks, one_block, d_table)
    return d_table.astype(table.dtype), (slopes * weights[..., None]).astype(x.dtype), None, None


_in_chunks.defvjp(_forward, _backward)
