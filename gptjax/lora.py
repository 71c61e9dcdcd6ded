"""LoRA: each matrix W of the blocks acts as W + scale * A @ B, and only A and B are trained."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

Params = Any


def new_adapters(shapes: Params, rank: int, key: jax.Array) -> Params:
    """B starts at zero, so the model starts as it was."""
    kernels = {path[:-1]: x.shape for path, x in flatten_dict(shapes).items() if "kernel" in path}
    # One draw for all compiles far sooner, as long as XLA does not copy it into each slice.
    draws = jax.random.uniform(key, (sum(n for n, _ in kernels.values()), rank), minval=-1)
    draws = jax.lax.optimization_barrier(draws)
    adapters, start = {}, 0
    for path, (inputs, outputs) in kernels.items():
        adapters[*path, "lora_a"] = draws[start : start + inputs] / math.sqrt(inputs)
        adapters[*path, "lora_b"] = jnp.zeros((rank, outputs))
        start += inputs
    return unflatten_dict(adapters)


def attached(base: Params, adapters: Params, scale: float) -> Params:
    """Each A and B beside its kernel, where `Linear` finds them."""
    flat = {k: x * scale if k[-1] == "lora_b" else x for k, x in flatten_dict(adapters).items()}
    return unflatten_dict(flatten_dict(base) | flat)


@jax.jit
def merged(kernel: jax.Array, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    return kernel + scale * jnp.matmul(a, b, precision="highest")
