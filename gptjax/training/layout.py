"""How a run uses the devices: which ones, and how each batch is divided among them."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gptjax.config import Config
from gptjax.devices import choose_mesh
from gptjax.errors import nearest_divisor, require
from gptjax.mesh import BATCH_AXES, WHOLE, batch_shards, own_rows, put
from gptjax.objectives import Batch
from gptjax.training.step import Inputs

CPU_MICRO_BATCH_TOKENS = 1024  # More would spill out of the processor's cache.
CPU_RECURRENT_TOKENS = 4096  # A cell's products have a row for each sequence, not for each token.


@dataclasses.dataclass(frozen=True)
class Layout:
    mesh: Mesh
    micro_batches: int
    rows: int
    """In one micro-batch, on one device."""

    @classmethod
    def of(cls, config: Config, devices: Sequence[jax.Device]) -> Layout:
        mesh = choose_mesh(config.mesh, config.model, devices)
        batch, shards = config.train.batch_size, batch_shards(mesh)
        require(
            batch % shards == 0,
            f"train.batch_size={batch} does not divide over {shards} devices. "
            f"Try --train.batch_size={max(1, round(batch / shards)) * shards}.",
        )
        share = batch // shards
        micro = min(config.train.micro_batch_size or share, share)
        if not config.train.micro_batch_size and devices[0].platform == "cpu":
            is_parallel = config.architecture in ("gpt", "nplm")
            tokens = CPU_MICRO_BATCH_TOKENS if is_parallel else CPU_RECURRENT_TOKENS
            most = max(1, tokens // config.window)
            micro = max(rows for rows in range(1, min(most, share) + 1) if share % rows == 0)
        require(
            share % micro == 0,
            f"train.micro_batch_size={micro} does not divide the {share} sequences that each "
            f"device gets. Try --train.micro_batch_size={nearest_divisor(share, micro)}.",
        )
        return cls(mesh, share // micro, micro)

    @property
    def device(self) -> jax.Device:
        return self.mesh.devices.flat[0]

    @property
    def is_accelerated(self) -> bool:
        return self.device.platform != "cpu"

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, WHOLE)

    @functools.cached_property
    def _own_rows(self) -> np.ndarray:
        return own_rows(batch_shards(self.mesh) * self.micro_batches * self.rows, self.mesh)

    def split(self, batch: Batch) -> Batch:
        """This process's rows as (micro-batch, row, ...). Each device divides its own share."""

        def split(x: np.ndarray) -> np.ndarray:
            x = x if len(x) == len(self._own_rows) else x[self._own_rows]
            by_device = x.reshape(-1, self.micro_batches, self.rows, *x.shape[1:])
            return by_device.swapaxes(0, 1).reshape(self.micro_batches, -1, *x.shape[1:])

        return jax.tree.map(split, batch)

    def deal(self, batch: Batch) -> tuple[Batch, int]:
        """Like `split`, for any number of rows. They fill the fewest micro-batches: how many?"""
        size, count = batch_shards(self.mesh) * self.rows, len(jax.tree.leaves(batch)[0])

        def deal(x: np.ndarray) -> np.ndarray:
            x = np.pad(x, [(0, self.micro_batches * size - count)] + [(0, 0)] * (x.ndim - 1))
            return x.reshape(self.micro_batches, size, *x.shape[1:])[:, own_rows(size, self.mesh)]

        return jax.tree.map(deal, batch), -(-count // size)

    def place_steps(self, stack: Inputs) -> Inputs:
        by_row = NamedSharding(self.mesh, PartitionSpec(None, None, BATCH_AXES))
        rows = batch_shards(self.mesh) * self.rows

        def place(x: np.ndarray) -> jax.Array:
            shape = (*x.shape[:2], rows, *x.shape[3:])
            return jax.make_array_from_process_local_data(by_row, x, shape)

        scalars = jax.tree.map(lambda x: put(x, self.replicated), stack[1:])
        return Inputs(jax.tree.map(place, stack.micro_batches), *scalars)
