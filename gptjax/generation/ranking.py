"""What a hidden state predicts: how likely one given token is, and which are the likeliest."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gptjax.architectures import Model

MOST_RANKED = 20


class Ranking(NamedTuple):
    """Log probabilities as the model gives them, before any temperature or filter."""

    log_p: Float[Array, " token"]
    rank: Int[Array, " token"]
    """1 if no token is likelier than the given one."""
    top_ids: Int[Array, "token top"]
    top_log_p: Float[Array, "token top"]


def rank(
    model: Model,
    params: Any,
    hidden: Float[Array, "token width"],
    targets: Int[Array, " token"],
    vocab_size: int,
) -> Ranking:
    logits = model.bind({"params": params}).unembed(hidden)[:, :vocab_size]
    log_total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    target = jnp.take_along_axis(logits, targets[:, None], axis=-1)
    top, ids = jax.lax.top_k(logits, min(MOST_RANKED, vocab_size))
    return Ranking((target - log_total)[:, 0], 1 + (logits > target).sum(-1), ids, top - log_total)
