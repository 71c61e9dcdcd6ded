"""Pretraining: predict each token of the corpus from the ones before it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from gptjax.architectures import Model
from gptjax.config import Config
from gptjax.data.batches import checked_ids, training_windows
from gptjax.data.prepare import Tokens
from gptjax.errors import require
from gptjax.mesh import own_rows
from gptjax.objectives import Params, new_weights
from gptjax.objectives.cross_entropy import cross_entropy
from gptjax.scoring.scorer import Scorer


class TokenBatch(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    """1 where the target counts, and 0 where it does not."""


@dataclasses.dataclass(frozen=True)
class Pretrain:
    model: Model
    tokens: Tokens
    config: Config

    def __post_init__(self) -> None:
        have, context = len(self.tokens.train), self.config.window
        require(
            have > context,
            f"The training text has {have:,} tokens, and sequences of {context} need at least "
            f"{context + 1:,}. Add text, or lower --model.context.",
        )

    def init(self, key: jax.Array) -> Params:
        return new_weights(self.model, key)

    def frozen(self) -> None:
        return None

    def batch(self, step: int) -> TokenBatch:
        config = self.config
        rows = step * config.train.batch_size + own_rows(config.train.batch_size)
        windows = training_windows(self.tokens.train, config.window, config.seed, rows)
        ids = checked_ids(windows, config.model.vocab_size)
        return TokenBatch(ids[:, :-1], ids[:, 1:], np.ones_like(ids[:, 1:], np.float32))

    def loss(
        self, params: Params, frozen: None, batch: TokenBatch, dropout_key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        inputs, targets, weights = map(jnp.asarray, batch)
        model = self.model.bind({"params": params}, rngs={"dropout": dropout_key})
        positions = segments = None
        if self.config.train.mask_documents:
            positions, segments = _by_document(inputs == self.tokens.tokenizer.eot_id)
        hidden, _ = model.hidden(inputs, positions, segments)
        total = cross_entropy(hidden, model.unembedding(), targets, weights, model.dtype)
        return total, weights.sum()

    def validate(self, params: Params, frozen: None, mesh: Mesh) -> dict[str, float]:
        """The very figures that `gptjax eval` gives."""
        tokens, window = self.tokens, self.config.window
        documents = tokens.tokenizer.encode_batch(tokens.val)
        scores = Scorer(self.model, params, mesh, window, quiet=True).documents(
            tokens.tokenizer.as_prompt([]), documents, window, tokens.val_bytes
        )
        return {"val_loss": scores["loss"], "val_bpb": scores["bits_per_byte"]}


def _by_document(is_first: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Positions and segments under which each document reads as it would alone."""
    slots = jnp.arange(is_first.shape[1])
    return slots - jax.lax.cummax(slots * is_first, axis=1), is_first.cumsum(axis=1)
