"""A model of your own, on gptjax's training loop, decoder and scorer.

python train.py --architecture=examples/leaky.py:Leaky --out=runs/leaky
python sample.py --architecture=examples/leaky.py:Leaky --model=runs/leaky
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from gptjax.sequence_model import Past, SequenceModel


class Average(nn.RNNCellBase):
    """A running mean, in which each input says how much it counts."""

    def __call__(self, mean: Array, x: Array) -> tuple[Array, Array]:
        value, gate = jnp.split(x, 2, axis=-1)
        mean += nn.sigmoid(gate) * (value - mean)
        return mean, mean

    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Array:
        return jnp.zeros((input_shape[0], input_shape[1] // 2))


class Leaky(SequenceModel):
    """A transformer with that mean in place of attention."""

    @nn.compact
    def read(self, tokens: Array, past: Past) -> Array:
        x, width = self.embed(tokens), self.config.n_embd
        for _ in range(self.config.n_layer):
            x += past(Average(), nn.Dense(2 * width)(nn.RMSNorm()(x)))
            x += nn.Dense(width)(nn.gelu(nn.Dense(2 * width)(nn.RMSNorm()(x))))
        return nn.RMSNorm()(x)
