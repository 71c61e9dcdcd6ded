"""Linen's Embed and Dense, for weights that may be in one of the forms of `products`."""

from typing import Any

import flax.linen as nn
import jax
from jax import Array
from jax.typing import DTypeLike

from gptjax.errors import require
from gptjax.products import Int8Rows, Rows, Table, linear
from gptjax.sharding import in_use, output_of


class Matrix(nn.Module):
    shape: tuple[int, int]
    std: float
    """Of the initial weights."""

    @nn.nowrap
    def weights(self, name: str, dtype: DTypeLike | None = None) -> Any:
        def draw() -> Array:
            return self.std * jax.random.normal(self.make_rng("params"), self.shape)

        weights = self.variable("params", name, draw).value
        if isinstance(weights, Rows | Int8Rows):
            shape = weights.values.shape[:: -1 if name == "kernel" else 1]
        else:
            shape = weights.shape
        require(shape == self.shape, f"{'/'.join(self.path)} has shape {shape}, not {self.shape}.")
        if isinstance(weights, Rows | Int8Rows):
            return weights
        # Rounded first, so that half as many bytes travel between devices.
        return in_use(f"{self.name}/{name}", weights.astype(dtype or weights.dtype))


class Embedding(Matrix):
    @nn.compact
    def __call__(self) -> Table:
        return self.weights("embedding")


class Linear(Matrix):
    @nn.compact
    def __call__(self, x: Array, bias: bool, dtype: DTypeLike) -> Array:
        y = linear(x, self.weights("kernel", dtype), dtype)
        if self.has_variable("params", "lora_a"):  # Put there by `gptjax.lora`.
            narrow = linear(x, self.get_variable("params", "lora_a"), dtype)
            y += linear(narrow, self.get_variable("params", "lora_b"), dtype)
        y = output_of(f"{self.name}/kernel", y)
        return y + self.param("bias", nn.zeros, self.shape[1:]).astype(y.dtype) if bias else y
