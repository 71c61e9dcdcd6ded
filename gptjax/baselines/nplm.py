"""The neural probabilistic language model of Bengio, Ducharme, Vincent and Jauvin (2003).

    x = the feature vectors C(w) of the last few tokens, side by side
    logits = b + U tanh(d + H x)

The paper's optional direct connections from x to the logits are left out.
"""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from gptjax.baselines.settings import NplmConfig
from gptjax.matrices import Embedding
from gptjax.model import PerToken, Stream
from gptjax.products import look_up
from gptjax.sequence_model import BEFORE_THE_TEXT, Past, SequenceModel, Window


class Nplm(SequenceModel):
    settings: NplmConfig = NplmConfig()

    @nn.compact
    def read(self, tokens: PerToken, past: Past) -> Stream:
        config, settings = self.config, self.settings
        table = Embedding((config.vocab_size, settings.features), config.init_std, name="features")

        window = past(Window(settings.window), tokens)
        features = jnp.where(window[..., None] == BEFORE_THE_TEXT, 0, look_up(table(), window))
        x = self.dropout(features.reshape(*tokens.shape, -1))
        hidden = self.dropout(jnp.tanh(self.linear("layer", x, config.n_embd, bias=True)))
        # A unit that is always 1, whose column of U is b.
        return jnp.concatenate([hidden, jnp.ones_like(hidden[..., :1])], axis=-1)

    @property
    def width(self) -> int:
        return self.config.n_embd + 1

    def unembedding(self) -> Any:
        return self.head()
