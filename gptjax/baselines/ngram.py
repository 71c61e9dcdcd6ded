"""The n-gram model: how often each token followed the last few, smoothed.

    p(w | h) = share(h w) + backoff(h) * lower(w | h)

                 share(h w)                backoff(h)                  lower(w | h)
    add-one      c(h w) / (c(h) + V)       V / (c(h) + V)              1 / V
    Kneser-Ney   (c(h w) - D) / c(h)       D * followers(h) / c(h)     p(w | h without its oldest)

Below the empty history comes 1 / V. What was never seen has share 0 and backoff 1.
`counting.py` makes the tables.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gptjax.baselines.counting import ROOT, Trie
from gptjax.baselines.settings import NgramConfig
from gptjax.model import PerToken, Stream
from gptjax.sequence_model import BEFORE_THE_TEXT, Past, SequenceModel, Window

History = Float[Array, "*batch width"]
"""The last ids, the newest first. They stand where another model has its hidden state."""


class Ngram(SequenceModel):
    settings: NgramConfig = NgramConfig()

    @nn.compact
    def read(self, tokens: PerToken, past: Past) -> Stream:
        return past(Window(self.width), tokens)

    @property
    def width(self) -> int:
        return max(1, self.settings.order - 1)

    def log_p(self, history: History, token: Int[Array, " *batch"]) -> Float[Array, " *batch"]:
        trie, vocab = Trie(**self.variables["params"]), self.config.vocab_size
        uniform = -math.log(vocab)

        def mixed(gram: Array, context: Array, lower: Any) -> Array:
            return jnp.logaddexp(trie.log_share[gram], trie.log_backoff[context] + lower)

        def one_older(carry: tuple[Array, Array, Array], older: Array) -> tuple[Any, None]:
            log_p, gram, context = carry
            gram, context = trie.child(gram, older, vocab), trie.child(context, older, vocab)
            lower = log_p if self.settings.smoothing == "kneser_ney" else uniform
            log_p = jnp.where(older == BEFORE_THE_TEXT, log_p, mixed(gram, context, lower))
            return (log_p, gram, context), None

        empty = jnp.full(history.shape[:-1], ROOT)
        unigram = trie.child(empty, token, vocab)
        olders = jnp.moveaxis(history.astype(jnp.int32), -1, 0)[: self.settings.order - 1]
        start = mixed(unigram, empty, uniform), unigram, empty
        return jax.lax.scan(one_older, start, olders)[0][0]

    def unembed(self, x: History) -> Float[Array, "*batch vocab"]:
        return self.log_p(x[..., None, :], jnp.arange(self.config.vocab_size))
