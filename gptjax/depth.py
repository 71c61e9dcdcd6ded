"""Two ways to afford many blocks: keep fewer activations, and compile one block for all."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array


@dataclasses.dataclass(frozen=True)
class Depth:
    """Neither setting changes the parameters or the logits."""

    remat: bool = False
    """Keep only each block's input, and work the rest out again in the backward pass."""
    scan: bool = False
    """Run the blocks as a loop. It compiles quickly, but copies the weights into one stack."""

    def run(self, blocks: Sequence[nn.Module], x: Array, *context: Any) -> Array:
        """`x` after each of the blocks in turn. They get `context` too, and no cache."""
        first = blocks[0]
        if self.scan and not first.is_initializing():
            return self._scanned(blocks, x, context)

        def call(block: nn.Module, x: Array) -> Array:
            return block(x, *context, None)[0]

        for block in blocks:
            x = (nn.remat(call) if self.remat else call)(block, x)
        return x

    def _scanned(self, blocks: Sequence[nn.Module], x: Array, context: Any) -> Array:
        template = blocks[0].clone(parent=None)

        def call(x: Array, layer: tuple[Any, Any]) -> tuple[Array, None]:
            variables, rngs = layer
            return template.apply(variables, x, *context, None, rngs=rngs)[0], None

        layers = [
            (
                {"params": block.variables["params"]},
                {"dropout": block.make_rng("dropout")} if block.has_rng("dropout") else {},
            )
            for block in blocks
        ]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
        # A loop's body is compiled apart, so XLA cannot undo the remat by reusing the forward pass.
        body = jax.checkpoint(call, prevent_cse=False) if self.remat else call
        return jax.lax.scan(body, x, stacked)[0]
