"""Instruction tuning: predict the assistant's turns, and the token that ends each."""

import functools
import math

import jax
from jax.sharding import Mesh

from gptjax.data.rows import Rows
from gptjax.objectives import Params
from gptjax.objectives.packed import OnChats, mean
from gptjax.scoring.answers import RowRunner, answer_log_probs


class Sft(OnChats):
    def loss(
        self, params: Params, frozen: None, batch: Rows, dropout_key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        log_p = answer_log_probs(self.model, params, batch, dropout_key)
        return -log_p.sum(), batch.weights.sum()

    def validate(self, params: Params, frozen: None, mesh: Mesh) -> dict[str, float]:
        rows = self.val_rows
        log_p = self._log_probs(params, rows, mesh)[rows.is_scored]
        size = len(self.examples.tokenizer.decode(rows.targets[rows.is_scored]).encode())
        loss = -mean(log_p)
        return {"val_loss": loss, "val_bpb": loss * len(log_p) / math.log(2) / max(1, size)}

    @functools.cached_property
    def _log_probs(self) -> RowRunner:
        return RowRunner(functools.partial(answer_log_probs, self.model), self.rows_at_once)
