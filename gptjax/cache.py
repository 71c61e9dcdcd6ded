"""The KV cache: keys and values of earlier tokens, in arrays allocated once.

A token's slot is its position. A query at position p reads slots 0 to p, so whatever lies beyond
(padding, a rejected guess) is never seen, and rows of different lengths need no bookkeeping.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int


class LayerCache(NamedTuple):
    keys: Float[Array, "batch kv_head slot dim"]
    values: Float[Array, "batch kv_head slot dim"]

    def write(
        self,
        keys: Float[Array, "batch kv_head time dim"],
        values: Float[Array, "batch kv_head time dim"],
        positions: Int[Array, "batch time"],
    ) -> LayerCache:
        """Store each token in the slot of its position, which must exist."""
        batch, heads, _, _ = keys.shape
        # A scatter, since XLA's CPU backend copies the whole cache to update a slice of one row.
        where = jnp.arange(batch)[:, None, None], jnp.arange(heads)[:, None], positions[:, None]
        return LayerCache(self.keys.at[where].set(keys), self.values.at[where].set(values))


# A pytree for each layer, so that XLA updates them in place. The GPT's is a `LayerCache`, and any
# other model's arrays have the same four axes.
Cache = tuple[Any, ...]


def empty_cache(layers: int, shape: tuple[int, int, int, int], dtype: DTypeLike) -> Cache:
    # Zeros, not `jnp.empty`: a masked NaN still poisons attention.
    return tuple(
        LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(layers)
    )


def slots_of(cache: Cache) -> int:
    return jax.tree.leaves(cache)[0].shape[2]


def resized(cache: Cache, slots: int) -> Cache:
    """Cut short, or filled out with zeros."""

    def resize(x: Array) -> Array:
        x = x[:, :, :slots]
        return jnp.pad(x, [(0, 0), (0, 0), (0, slots - x.shape[2]), (0, 0)])

    return jax.tree.map(resize, cache)
