"""Parameters rearranged for inference, which is as fast as they can be read from memory."""

import operator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gptjax.products import INT8_MAX, Int8Rows, Rows
from gptjax.sharding import name

Quantize = Literal["int8", None]


class Weights:
    """The parameters in two forms. The plain one takes memory only once someone asks for it."""

    def __init__(self, params: Any) -> None:
        self._params = params
        self._arranged: Any = None
        self._arranged_from: list[Any] = []

    def plain(self) -> Any:
        """As Linen has them, apart from any that are quantised. The caller may change them."""
        if any(isinstance(x, Rows) for x in jax.tree.leaves(self._params, _is_arranged)):
            with jax.ensure_compile_time_eval():  # The caller may be inside `jit`.
                self._params = jax.tree.map(
                    lambda x: x.values.T if isinstance(x, Rows) else x,
                    self._params,
                    is_leaf=_is_arranged,
                )
        return self._params

    def arranged(self) -> Any:
        leaves, before = jax.tree.leaves(self._params), self._arranged_from
        if len(leaves) != len(before) or not all(map(operator.is_, leaves, before, strict=True)):
            self._arranged_from, self._arranged = [], None  # Frees the old ones first.
            self._arranged = jax.tree.map_with_path(
                lambda path, x: arrange(name(path), x),
                self._params,
                is_leaf=_is_arranged,
            )
            self._arranged_from = leaves
        return self._arranged


def arrange(path: str, x: Any, quantize: Quantize = None) -> Any:
    """The quickest form of the parameter at `path`, such as block_0/mlp/up/kernel."""
    if _is_arranged(x):
        return x
    is_kernel = path.endswith("/kernel")
    if quantize and (is_kernel or path in ("token_embedding/embedding", "head/embedding")):
        return to_int8(x.T if is_kernel else x)
    return Rows(x.T) if is_kernel else x


@jax.jit
def to_int8(matrix: Float[Array, "out in"]) -> Int8Rows:
    """Columns are centred and scaled first, or a few large ones would set every row's step.

    GPT-2's head needs this: some of its columns are nearly constant, and meet huge activations.
    """
    mean_row = matrix.mean(axis=0, dtype=jnp.float32)
    matrix -= mean_row
    column_scale = _nonzero(jnp.sqrt(jnp.mean(matrix**2, axis=0)))
    matrix /= column_scale
    row_scale = _nonzero(jnp.abs(matrix).max(axis=1) / INT8_MAX)
    values = jnp.round(matrix / row_scale[:, None]).astype(jnp.int8)
    return Int8Rows(values, row_scale, column_scale, mean_row)


def _nonzero(scale: Array) -> Array:
    return jnp.where(scale == 0, 1e-30, scale)


def _is_arranged(x: Any) -> bool:
    return isinstance(x, Rows | Int8Rows)
