"""Which axes of the mesh each parameter is split along."""

import re
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gptjax.mesh import BATCH_AXES, FSDP, TENSOR, WHOLE, axes_of, constrain, fitted

# The first pattern that matches the end of a path wins. An optimiser's state has the parameter's
# path at the end of its own, and so lies beside it.
TABLE = {
    # Each device makes its own heads or hidden units, and then its term of the sum over them.
    # So half a block needs one exchange along `tensor`.
    r"(query|key|value|up|gate)/kernel": P(FSDP, TENSOR),
    r"(query|key|value|up|gate)/bias": P(TENSOR),
    r"(out|down)/kernel": P(TENSOR, FSDP),
    # By width, since a vocabulary can have any size.
    r"embedding": P(None, (TENSOR, FSDP)),
    r"(bias|scale|lora_a|lora_b|score/weight)": WHOLE,
    r".*": P(FSDP),  # The parameters of someone's own module.
}


def spec_of(path: str) -> P:
    """For a path such as block_0/mlp/up/kernel."""
    return next(spec for end, spec in TABLE.items() if re.search(f"(^|/){end}$", path))


def sharding_of(path: str, shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, fitted(spec_of(path), shape, mesh))


def shardings(tree: Any, mesh: Mesh) -> Any:
    return jax.tree.map_with_path(lambda path, x: sharding_of(name(path), x.shape, mesh), tree)


def shaped(tree: Any, mesh: Mesh) -> Any:
    """The shapes of a tree's arrays, each with its place on `mesh`."""
    return jax.tree.map(
        lambda x, place: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place),
        tree,
        shardings(tree, mesh),
    )


def at_rest(tree: Any) -> Any:
    """Keep something that is shaped like the parameters, such as a gradient, split as they are."""
    return jax.tree.map_with_path(lambda path, x: constrain(x, spec_of(name(path))), tree)


def in_use(path: str, weights: jax.Array) -> jax.Array:
    """Fetch the parts along `fsdp`. Left to itself, XLA may move the activations instead."""
    return constrain(weights, P(*map(_tensor_only, spec_of(path))))


def output_of(path: str, y: jax.Array) -> jax.Array:
    """Keep what the kernel at `path` makes split by rows, and as the kernel's columns are."""
    columns = _tensor_only(spec_of(path)[-1])
    return constrain(y, P(BATCH_AXES, *[None] * (y.ndim - 2), columns))


def name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _tensor_only(entry: Any) -> str | None:
    return TENSOR if TENSOR in axes_of(entry) else None
