"""Objectives that keep the starting weights, frozen: under LoRA's adapters, or as a reference."""

import dataclasses
from typing import Any

import jax
from jax.sharding import Mesh

from gptjax import lora
from gptjax.config import LoraConfig
from gptjax.errors import require
from gptjax.objectives import Batch, Experience, Params


@dataclasses.dataclass(frozen=True)
class FrozenStart:
    """Wraps any objective, which goes on seeing whole weights.

    Its frozen arrays are a pair: the starting weights, and the objective's own. An objective that
    uses neither LoRA nor a reference has None for the first, and runs as it would unwrapped.
    """

    inner: Any
    config: LoraConfig
    model_shapes: Params

    @property
    def uses_reference(self) -> bool:
        return getattr(self.inner, "uses_reference", False)

    @property
    def start_shapes(self) -> Params:
        return self.model_shapes if self.config.rank or self.uses_reference else None

    def init(self, key: jax.Array) -> Params:
        """With LoRA: the adapters, and whatever the objective adds to the model."""
        params = self.inner.init(key)
        require(
            not self.model_shapes or all(name in params for name in self.model_shapes),
            "With --init, the GPT's parameters must be at the top of the objective's own.",
        )
        if not self.config.rank:
            return params
        added = {name: x for name, x in params.items() if name not in self.model_shapes}
        return added | {"lora": lora.new_adapters(self.model_shapes, self.config.rank, key)}

    def frozen(self) -> Params:
        """The loop puts the starting weights in place of their shapes."""
        return self.start_shapes, self.inner.frozen()

    def batch(self, step: int) -> Batch:
        return self.inner.batch(step)

    def loss(
        self, params: Params, frozen: Params, batch: Batch, dropout_key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return self.inner.loss(*self._whole(params, frozen), batch, dropout_key)

    def validate(self, params: Params, frozen: Params, mesh: Mesh) -> dict[str, float]:
        return self.inner.validate(*self._whole(params, frozen), mesh)

    def explore(self, step: int, params: Params, frozen: Params, mesh: Mesh) -> Experience:
        return self.inner.explore(step, *self._whole(params, frozen), mesh)

    def _whole(self, params: Params, frozen: Params) -> tuple[Params, Params]:
        start, own = frozen
        if self.config.rank:
            added = {name: x for name, x in params.items() if name != "lora"}
            params = lora.attached(start, params["lora"], self.config.scale) | added
        return params, start if self.uses_reference else own
