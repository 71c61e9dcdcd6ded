"""Cross-entropy from hidden states, without ever holding all the logits.

At GPT-2's size the logits of one micro-batch take gigabytes. Here they are made a chunk of tokens
at a time. Each chunk's gradient is taken at once, while its logits exist, so the backward pass
does not have to make them again.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from gptjax.mesh import AXES
from gptjax.products import einsum
from gptjax.scoring.log_probs import over_tokens

# Logits held at once: few enough for a CPU's cache, and enough to keep an accelerator busy.
CPU_CHUNK_LOGITS = 2**20
ACCELERATOR_CHUNK_LOGITS = 2**28
VOCAB_MULTIPLE = 128  # Tensor cores are far slower on ragged widths.


def cross_entropy(
    hidden: Float[Array, "batch time width"],
    unembedding: Float[Array, "vocab width"],
    targets: Int[Array, "batch time"],
    weights: Float[Array, "batch time"],
    dtype: DTypeLike,
    chunk_tokens: int | None = None,
) -> Float[Array, ""]:
    """The sum of `weights * -log p(targets)`, differentiable in `hidden` and `unembedding`."""
    if chunk_tokens is None:
        budget = CPU_CHUNK_LOGITS if jax.default_backend() == "cpu" else ACCELERATOR_CHUNK_LOGITS
        # Each chunk also reads the whole table, which should not outweigh its logits.
        chunk_tokens = max(2 * hidden.shape[-1], budget // len(unembedding))

    def on_device(hidden: Array, unembedding: Array, targets: Array, weights: Array) -> Array:
        chunks = [_in_chunks(x, chunk_tokens) for x in (hidden, targets, weights)]
        return _total(dtype, unembedding, *chunks)[None]

    return over_tokens(on_device, PartitionSpec(AXES), hidden, unembedding, targets, weights).sum()


def _in_chunks(x: Array, most: int) -> Array:
    """(batch, time, ...) as (chunk, token, ...), filled out with zeros, which weigh nothing."""
    x = x.reshape(-1, *x.shape[2:])
    count = 1 << ((len(x) - 1) // most).bit_length()  # A power of two divides the usual batches.
    x = jnp.pad(x, [(0, -len(x) % count)] + [(0, 0)] * (x.ndim - 1))
    return x.reshape(count, -1, *x.shape[1:])


def _total_and_gradients(
    dtype: DTypeLike, unembedding: Array, hidden: Array, targets: Array, weights: Array
) -> tuple[Array, tuple[Array, Array]]:
    vocab = len(unembedding)
    table = jnp.pad(unembedding.astype(dtype), [(0, -vocab % VOCAB_MULTIPLE), (0, 0)])
    ids = jnp.arange(len(table))

    def one_chunk(d_table: Array, chunk: tuple[Array, Array, Array]) -> tuple[Array, Any]:
        x, target, weight = chunk
        logits = jnp.where(ids < vocab, einsum("td,vd->tv", x, table, dtype), -jnp.inf)
        log_total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        loss = log_total - jnp.take_along_axis(logits, target[:, None], axis=-1)
        # The gradient of -log softmax is the predicted distribution less the true one.
        d_logits = (jnp.exp(logits - log_total) - (ids == target[:, None])) * weight[:, None]
        d_table += einsum("tv,td->vd", d_logits, x, dtype)
        return d_table, (jnp.sum(loss[:, 0] * weight), einsum("tv,vd->td", d_logits, table, dtype))

    zeros = jnp.zeros(table.shape, jnp.float32)
    d_table, per_chunk = jax.lax.scan(one_chunk, zeros, (hidden, targets, weights))
    losses, d_hidden = per_chunk
    return losses.sum(), (d_table[:vocab].astype(unembedding.dtype), d_hidden.astype(hidden.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _total(
    dtype: DTypeLike, unembedding: Array, hidden: Array, targets: Array, weights: Array
) -> Array:
    # Under jit the unused gradients are never computed.
    return _total_and_gradients(dtype, unembedding, hidden, targets, weights)[0]


def _scale_gradients(_: DTypeLike, gradients: tuple[Array, Array], scale: Array) -> tuple[Any, ...]:
    return *(scale.astype(gradient.dtype) * gradient for gradient in gradients), None, None


_total.defvjp(_total_and_gradients, _scale_gradients)
