"""The devices as a grid with three axes, and how arrays are kept split along them.

    data    each slice has the whole model, and takes its own rows of the batch
    fsdp    takes its own rows too, but keeps a part of each matrix and fetches the rest on use
    tensor  all take the same rows, and each works on its own heads and hidden units

Outside `jax.set_mesh`, nothing here changes a program.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

DATA, FSDP, TENSOR = AXES = "data", "fsdp", "tensor"
BATCH_AXES = DATA, FSDP
ROWS = PartitionSpec(BATCH_AXES)
HEADS = PartitionSpec(BATCH_AXES, TENSOR)
WHOLE = PartitionSpec()


def make_mesh(devices: Sequence[jax.Device], fsdp: int = 1, tensor: int = 1) -> Mesh:
    """`tensor` talks the most, so it gets the closest devices."""
    shape = len(devices) // (fsdp * tensor), fsdp, tensor
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if devices[0].platform == "tpu" and slices == 1:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:
        in_order = sorted(devices, key=lambda d: (getattr(d, "slice_index", 0), d.process_index))
        grid = np.reshape(np.array(in_order), shape)
    # Under Explicit axes, Linen's layers do not trace.
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def batch_shards(mesh: Mesh) -> int:
    return mesh.shape[DATA] * mesh.shape[FSDP]


def axes_of(entry: Any) -> tuple[Any, ...]:
    """One entry of a PartitionSpec."""
    return entry if isinstance(entry, tuple) else (entry,)


def fitted(spec: PartitionSpec, shape: Sequence[int], mesh: Mesh | AbstractMesh) -> PartitionSpec:
    """`spec` without the axes that `mesh` does not split along, or that do not divide `shape`."""
    sizes, entries = _open_axes(mesh), []
    for entry, length in zip(spec, shape, strict=False):
        kept: list[str] = []
        for axis in axes_of(entry):
            if axis in sizes and length % math.prod(sizes[name] for name in (*kept, axis)) == 0:
                kept.append(axis)
        entries.append(tuple(kept) or None)
    return PartitionSpec(*entries)


def constrain(x: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Tell XLA where a value lies, so that it need not guess."""
    mesh = jax.sharding.get_abstract_mesh()
    if not _open_axes(mesh) or not isinstance(x, jax.core.Tracer):
        return x
    return jax.lax.with_sharding_constraint(x, fitted(spec, x.shape, mesh))


def per_device(
    function: Callable[..., jax.Array], inputs: Sequence[PartitionSpec], output: PartitionSpec
) -> Callable[..., jax.Array]:
    """Run `function` on each device's own part of the inputs, and join the results.

    For code that XLA cannot split by itself: kernels, and loops over a sharded axis.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not _open_axes(mesh):
        return function
    # Axes of size 1 stay, or the backward pass would sum over them, in collectives of one device.
    *specs, out = (
        PartitionSpec(*(tuple(a for a in axes_of(e) if a in mesh.auto_axes) or None for e in spec))
        for spec in (*inputs, output)
    )
    return jax.shard_map(
        function,
        in_specs=tuple(specs),
        out_specs=out,
        axis_names=set(mesh.auto_axes),
        check_vma=False,
    )


def open_size(axis: str) -> int:
    """Into how many parts the program being traced can still split an array along `axis`."""
    return _open_axes(jax.sharding.get_abstract_mesh()).get(axis, 1)


def own_rows(count: int, mesh: Mesh | None = None) -> np.ndarray:
    """Which rows of a batch lie on this process's devices."""
    mesh = mesh or jax.sharding.get_mesh()
    rows = np.arange(count)
    if mesh.empty or not mesh.is_multi_process:
        return rows
    spans = NamedSharding(mesh, ROWS).addressable_devices_indices_map((count,)).values()
    return np.unique(np.concatenate([rows[span] for span in spans]))


def put(x: Any, sharding: NamedSharding) -> jax.Array:
    """Like `device_put`, but each process takes its parts without asking the others."""
    if sharding.is_fully_addressable or getattr(x, "sharding", None) == sharding:
        return jax.device_put(x, sharding)
    return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)


def _open_axes(mesh: Mesh | AbstractMesh) -> dict[str, int]:
    return {a: mesh.shape[a] for a in AXES if a in mesh.auto_axes and mesh.shape[a] > 1}
