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

CPU_CHUNK_TOKENS = 128
ACCELERATOR_CHUNK_TOKENS = 2048
VOCAB_MULTIPLE = 128  # Tensor cores are far slower on ragged widths.
TOKENS = PartitionSpec(BATCH_AXES, TENSOR)


def log_probs(
    hidden: Float[Array, "batch time width"],
    unembedding: Float[Array, "vocab width"],
    targets: Int[Array, "batch time"],
    is_scored: Bool[Array, "batch time"],
    dtype: DTypeLike,
) -> Float[Array, "batch time"]:
    """0 where a target is not scored."""
    most = CPU_CHUNK_TOKENS if jax.default_backend() == "cpu" else ACCELERATOR_CHUNK_TOKENS

    def on_device(hidden: Array, unembedding: Array, targets: Array, is_scored: Array) -> Array:
        size = min(most, targets.size)
        scored_first = jnp.argsort(~is_scored.ravel())
        order = jnp.pad(scored_first, (0, -targets.size % size)).reshape(-1, size)
        x, chunks = hidden.reshape(targets.size, -1)[order], -(-is_scored.sum() // size)
        values = _in_chunks(dtype, unembedding, x, targets.ravel()[order], chunks).ravel()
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


def _padded(unembedding: Array, dtype: DTypeLike) -> Array:
    spare = 0 if jax.default_backend() == "cpu" else -len(unembedding) % VOCAB_MULTIPLE
    return jnp.pad(unembedding.astype(dtype), [(0, spare), (0, 0)])


def predict(table: Array, vocab: int, x: Array, target: Array) -> tuple[Array, Array]:
    """The target's log probability, and its gradient with respect to the logits."""
    ids = jnp.arange(len(table))
    logits = jnp.where(ids < vocab, einsum("td,vd->tv", x, table, table.dtype), -jnp.inf)
    log_total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    log_p = jnp.take_along_axis(logits, target[:, None], axis=-1) - log_total
    # The gradient of log softmax is the true distribution less the predicted one.
    return log_p[:, 0], (ids == target[:, None]) - jnp.exp(logits - log_total)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_chunks(
    dtype: DTypeLike, unembedding: Array, x: Array, targets: Array, chunks: Array
) -> Array:
    # Under jit the unused slopes are never computed.
    return _forward(dtype, unembedding, x, targets, chunks)[0]


def _forward(
    dtype: DTypeLike, unembedding: Array, x: Array, targets: Array, chunks: Array
) -> tuple[Array, Any]:
    """While the logits exist, this also takes each value's slope along its own hidden state."""
    table = _padded(unembedding, dtype)

    def one_chunk(i: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        log_p, d_logits = predict(table, len(unembedding), x[i], targets[i])
        return found[0].at[i].set(log_p), found[1].at[i].set(
            einsum("tv,vd->td", d_logits, table, dtype)
        )

    values, slopes = jax.lax.fori_loop(
        0, chunks, one_chunk, (jnp.zeros(targets.shape), jnp.zeros(x.shape))
    )
    return values, (slopes, unembedding, x, targets, chunks)


def _backward(dtype: DTypeLike, saved: Any, weights: Array) -> tuple[Any, ...]:
    """The table's gradient needs the logits again. If the table is frozen, jit drops that loop."""
    slopes, unembedding, x, targets, chunks = saved
    table, vocab = _padded(unembedding, dtype), len(unembedding)

    def one_chunk(i: Array, d_table: Array) -> Array:
        _, d_logits = predict(table, vocab, x[i], targets[i])
        return d_table + einsum("tv,td->vd", d_logits, x[i] * weights[i, :, None], dtype)

    d_table = jax.lax.fori_loop(0, chunks, one_chunk, jnp.zeros(table.shape))
    d_x = slopes * weights[..., None]
    return d_table[:vocab].astype(unembedding.dtype), d_x.astype(x.dtype), None, None


_in_chunks.defvjp(_forward, _backward)
