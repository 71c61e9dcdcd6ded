"""Causal attention: the plain formula, and two fused kernels that compute the same thing."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int
lazy from jax.experimental.pallas.ops.tpu import splash_attention as splash

from gptjax.mesh import HEADS, ROWS, per_device
from gptjax.precision import is_ampere
from gptjax.products import einsum

Kernel = Literal["plain", "tapped", "cudnn", "splash"]
"""tapped: plain, with all the weights in one array that can be captured or replaced."""
Tap = Callable[[str, Array], Array]
Queries = Float[Array, "batch head time dim"]
Keys = Float[Array, "batch kv_head key dim"]
PerToken = Int[Array, "batch time"]
Segments = PerToken | Bool[Array, "batch time time"]

SMALLEST_BAND = 128
MOST_BANDS = 4  # More would save little, and each is compiled separately.

log = logging.getLogger(__name__)


def attend(
    q: Queries,
    k: Keys,
    v: Keys,
    *,
    kernel: Kernel = "plain",
    tap: Tap | None = None,
    segments: Segments | None = None,
    slots: PerToken | None = None,
) -> Queries:
    """Each query averages the values of its own token and earlier ones in its segment.

    Query i belongs to key i, or, when the keys come from a cache, to key `slots[:, i]`.
    """
    _, _, length, dim = q.shape
    segment_axes = 0 if segments is None else segments.ndim
    kernel = usable_kernel(kernel, q.dtype, length, dim, segment_axes, slots is not None)
    if kernel == "cudnn":
        return per_device(cudnn_attention, [HEADS] * 3, HEADS)(q, k, v)
    if kernel == "splash":
        return per_device(splash_attention, [HEADS, HEADS, HEADS, ROWS], HEADS)(q, k, v, segments)
    tap = tap if kernel == "tapped" else None
    if slots is not None:
        return plain_attention(q, k, v, jnp.arange(k.shape[2]) <= slots[:, :, None], tap)
    visible = jnp.tri(length, dtype=bool)[None]
    if segments is not None:
        visible &= segments if segment_axes == 3 else segments[:, :, None] == segments[:, None, :]
    if tap:
        return plain_attention(q, k, v, visible, tap)
    # Each band of queries leaves out the keys after it, which it could not see anyway.
    band = max(SMALLEST_BAND, -(-length // MOST_BANDS))
    spans = [(slice(start, start + band), slice(start + band)) for start in range(0, length, band)]
    bands = [
        plain_attention(q[:, :, rows], k[:, :, keys], v[:, :, keys], visible[:, rows, keys])
        for rows, keys in spans
    ]
    return jnp.concatenate(bands, axis=2)


def plain_attention(
    q: Queries, k: Keys, v: Keys, visible: Bool[Array, "#batch time key"], tap: Tap | None = None
) -> Queries:
    batch, heads, time, dim = q.shape
    kv_heads = k.shape[1]
    # Heads that share keys are stacked along time, so that the keys are never copied.
    stacked = q.reshape(batch, kv_heads, -1, dim)
    visible = jnp.tile(visible, (1, heads // kv_heads, 1))[:, None]
    scores = einsum("bhqd,bhkd->bhqk", stacked, k, q.dtype) / math.sqrt(dim)
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    if tap:
        weights = tap("weights", weights.reshape(batch, heads, time, -1)).reshape(scores.shape)
    return einsum("bhqk,bhkd->bhqd", weights, v, q.dtype).astype(q.dtype).reshape(q.shape)


def cudnn_attention(q: Queries, k: Keys, v: Keys) -> Queries:
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    out = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    return out.swapaxes(1, 2)


def splash_attention(
    q: Queries, k: Keys, v: Keys, segments: PerToken | None, interpret: bool = False
) -> Queries:
    _, heads, length, dim = q.shape
    block = math.gcd(length, 512)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((length, length))] * heads),
        block_sizes=splash.BlockSizes(
            block, block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True
        ),
        interpret=interpret,
    )
    ids = None if segments is None else splash.SegmentIds(segments, segments)
    return jax.vmap(kernel)(q / math.sqrt(dim), k, v, ids)  # The kernel does not scale scores.


def best_kernel(device: jax.Device) -> Kernel:
    if device.platform == "tpu":
        return "splash"
    return "cudnn" if is_ampere(device) else "plain"


@functools.cache  # So that each reason is given once, not for every layer.
def usable_kernel(
    kernel: Kernel,
    dtype: DTypeLike,
    length: int,
    dim: int,
    segment_axes: int = 0,
    cached: bool = False,
) -> Kernel:
    """`kernel` if it can serve this call, and otherwise plain attention, with the reason logged."""
    obstacles = {
        "a KV cache": cached,
        "float32": dtype == jnp.float32,  # Neither kernel makes true float32 products.
        "a mask": segment_axes == 3,
        "segments": kernel == "cudnn" and segment_axes,
        f"heads of width {dim} (it needs a multiple of 8, up to 128)": (
            kernel == "cudnn" and (dim % 8 or dim > 128)
        ),
        f"sequences of {length} tokens (it needs a multiple of 128)": (
            kernel == "splash" and length % 128
        ),
    }
    obstacle = next((name for name, applies in obstacles.items() if applies), None)
    if kernel in ("plain", "tapped") or obstacle is None:
        return kernel
    log.warning(f"Using plain attention: the {kernel} kernel cannot serve {obstacle}.")
    return "plain"
