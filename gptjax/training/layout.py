"""How a run uses the devices: which ones, and how each batch is divided among them."""

import dataclasses

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gptjax.config import Config
from gptjax.errors import nearest_divisor, require
from gptjax.mesh import BATCH_AXIS, WHOLE, make_mesh
from gptjax.objectives import Batch
from gptjax.training.step import Inputs

CPU_MICRO_BATCH_TOKENS = 1024  # More would spill out of the processor's cache.


@dataclasses.dataclass(frozen=True)
class Layout:
    mesh: Mesh
    micro_batches: int
    rows: int
    """In one micro-batch, over all the devices."""

    @classmethod
    def of(cls, config: Config) -> "Layout":
        available, batch = jax.local_devices(), config.train.batch_size
        devices = config.mesh.data or len(available)
        require(
            devices <= len(available),
            f"mesh.data={devices} asks for more devices than the {len(available)} that JAX sees.",
        )
        require(
            batch % devices == 0,
            f"train.batch_size={batch} does not divide over {devices} devices. "
            f"Try --train.batch_size={max(1, round(batch / devices)) * devices}.",
        )
        share = batch // devices
        micro = min(config.train.micro_batch_size or share, share)
        if not config.train.micro_batch_size and available[0].platform == "cpu":
            most = max(1, CPU_MICRO_BATCH_TOKENS // config.window)
            micro = max(rows for rows in range(1, min(most, share) + 1) if share % rows == 0)
        require(
            share % micro == 0,
            f"train.micro_batch_size={micro} does not divide the {share} sequences that each "
            f"device gets. Try --train.micro_batch_size={nearest_divisor(share, micro)}.",
        )
        return cls(make_mesh(available[:devices]), share // micro, micro * devices)

    @property
    def device(self) -> jax.Device:
        return self.mesh.devices.flat[0]

    @property
    def is_accelerated(self) -> bool:
        return self.device.platform != "cpu"

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, WHOLE)

    def split(self, batch: Batch) -> Batch:
        return jax.tree.map(lambda x: x.reshape(self.micro_batches, self.rows, *x.shape[1:]), batch)

    def place_steps(self, stack: Inputs) -> Inputs:
        by_row = NamedSharding(self.mesh, PartitionSpec(None, None, BATCH_AXIS))
        return jax.device_put(stack, Inputs(by_row, self.replicated, self.replicated))  # type: ignore[arg-type]
