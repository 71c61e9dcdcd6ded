"""Matrix products, where nearly all the time goes, and the forms that make them quick."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from gptjax.precision import product_precision

FEW_TOKENS = 64  # Up to here, a CPU spends longer reading a matrix than multiplying by it.
INT8_MAX = 127


class Rows(NamedTuple):
    """A matrix with each output's weights side by side, the order that is read fastest."""

    values: Float[Array, "out in"]


class Int8Rows(NamedTuple):
    """The same in a quarter of the memory: `row_scale * values * column_scale + mean_row`."""

    values: Int[Array, "out in"]
    row_scale: Float[Array, " out"]
    column_scale: Float[Array, " in"]
    mean_row: Float[Array, " in"]


Table = Float[Array, "out in"] | Int8Rows


def linear(x: Array, kernel: Float[Array, "in out"] | Rows | Int8Rows, dtype: DTypeLike) -> Array:
    """`x @ kernel`, with operands rounded to `dtype`."""
    # Narrow results save an accelerator's bandwidth, but a CPU would only have to convert them.
    result = jnp.float32 if jax.default_backend() == "cpu" else dtype
    if isinstance(kernel, Rows | Int8Rows):
        table = kernel.values if isinstance(kernel, Rows) else kernel
        return dot_rows(x, table, dtype).astype(result)
    # With tokens on one axis, XLA's CPU backend spares the backward pass a transposed copy.
    y = einsum("ti,io->to", x.reshape(-1, x.shape[-1]), kernel, dtype, result)
    return y.reshape(*x.shape[:-1], -1)


def dot_rows(x: Float[Array, "*batch in"], table: Table, dtype: DTypeLike) -> Array:
    """`x @ table.T`, in float32."""
    tokens, on_cpu = x.reshape(-1, x.shape[-1]), jax.default_backend() == "cpu"
    if isinstance(table, Int8Rows):
        scaled = tokens * table.column_scale
        y = _dot_int8(scaled, table.values) if on_cpu else dot_rows(scaled, table.values, dtype)
        y = y * table.row_scale + (tokens * table.mean_row).sum(axis=-1, keepdims=True)
    elif on_cpu and len(tokens) <= FEW_TOKENS and jnp.dtype(dtype) == jnp.float32:
        # The CPU's kernels rearrange their second operand first, so that should be the small one.
        # Without the barrier, XLA would swap them back.
        y = jax.lax.optimization_barrier(einsum("oi,ti->ot", table, tokens, dtype)).T
    else:
        y = einsum("ti,oi->to", tokens, table, dtype)
    return y.reshape(*x.shape[:-1], -1)


def _dot_int8(x: Float[Array, "token in"], values: Int[Array, "out in"]) -> Array:
    """A CPU is quick only if both operands are int8. One byte is too coarse for activations, which
    have outliers, so each is split into two: a whole number of steps, and the remainder."""
    step = jnp.maximum(jnp.abs(x).max(axis=-1, keepdims=True), 1e-30) / INT8_MAX
    whole = jnp.round(x / step)
    remainder = jnp.round((x / step - whole) * (2 * INT8_MAX))
    both = jnp.concatenate([whole, remainder]).astype(jnp.int8)
    y = jnp.einsum("ti,oi->to", both, values, preferred_element_type=jnp.int32)
    return step * (y[: len(x)] + y[len(x) :] / (2 * INT8_MAX))


def look_up(table: Table, ids: Array) -> Array:
    """Rows of `table` in float32. An id that is out of range gives NaN."""
    if isinstance(table, Int8Rows):
        scale = jnp.take(table.row_scale, ids)[..., None] * table.column_scale
        return look_up(table.values, ids) * scale + table.mean_row
    return jnp.take(table, ids, axis=0).astype(jnp.float32)


def slice_rows(table: Table, start: Array, size: int) -> Table:
    if isinstance(table, Int8Rows):
        values, scale = (jax.lax.dynamic_slice_in_dim(x, start, size) for x in table[:2])
        return table._replace(values=values, row_scale=scale)
    return jax.lax.dynamic_slice_in_dim(table, start, size)


def einsum(
    equation: str, a: Array, b: Array, dtype: DTypeLike, result: DTypeLike = jnp.float32
) -> Array:
    """A product of operands rounded to `dtype`, summed in float32."""
    widens = jnp.dtype(result) != jnp.dtype(dtype)
    product = _widening_einsum if widens and jax.default_backend() == "cpu" else _einsum
    return product(equation, result, a.astype(dtype), b.astype(dtype))


def _einsum(equation: str, result: DTypeLike, a: Array, b: Array) -> Array:
    precision = product_precision(a.dtype)
    return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=result)


def _rounded_gradients(
    equation: str, result: DTypeLike, operands: tuple[Array, Array], gradient: Array
) -> tuple[Array, Array]:
    """JAX would multiply by the float32 gradient, which leaves a CPU's bfloat16 units idle."""
    a, b = operands
    left, right, out = equation.replace("->", ",").split(",")
    gradient = gradient.astype(a.dtype)
    return (
        _einsum(f"{out},{right}->{left}", result, gradient, b).astype(a.dtype),
        _einsum(f"{left},{out}->{right}", result, a, gradient).astype(b.dtype),
    )


_widening_einsum = jax.custom_vjp(_einsum, nondiff_argnums=(0, 1))
_widening_einsum.defvjp(
    lambda equation, result, a, b: (_einsum(equation, result, a, b), (a, b)), _rounded_gradients
)
