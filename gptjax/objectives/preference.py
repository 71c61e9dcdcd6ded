"""Learning from pairs. The chosen answer should have the higher reward:

    loss = -log sigmoid(reward(chosen) - reward(rejected))

A reward model has an output for the reward. In DPO it is how much likelier the answer has become.
"""

import abc
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from gptjax.data.rows import Rows
from gptjax.objectives import Params
from gptjax.objectives.packed import OnChats, mean
from gptjax.scoring.answers import SCORE, PerTarget, RowRunner, answer_log_probs, rewards


class Preference(OnChats, abc.ABC):
    @abc.abstractmethod
    def rewards(
        self, params: Params, frozen: Params, rows: Rows, dropout_key: jax.Array | None
    ) -> PerTarget:
        """An answer's reward is the sum over its targets."""

    def margins(
        self, params: Params, frozen: Params, rows: Rows, dropout_key: jax.Array | None = None
    ) -> jax.Array:
        """Of each pair in each row. The weights are 1 for chosen and -1 for rejected."""
        signed = self.rewards(params, frozen, rows, dropout_key) * rows.weights
        by_pair = functools.partial(jax.ops.segment_sum, num_segments=signed.shape[1])
        return jax.vmap(by_pair)(signed, rows.owners)

    def loss(
        self, params: Params, frozen: Params, batch: Rows, dropout_key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        losses = -jax.nn.log_sigmoid(self.margins(params, frozen, batch, dropout_key))
        is_pair = _is_pair(batch)
        return jnp.where(is_pair, losses, 0).sum(), is_pair.sum(dtype=jnp.float32)

    def validate(self, params: Params, frozen: Params, mesh: Mesh) -> dict[str, float]:
        margins = self._margins((params, frozen), self.val_rows, mesh)[_is_pair(self.val_rows)]
        return {
            "val_loss": mean(np.logaddexp(0, -margins)),
            "val_accuracy": mean((np.sign(margins) + 1) / 2),  # A tie counts as a guess.
            "val_margin": mean(margins),
        }

    @functools.cached_property
    def _margins(self) -> RowRunner:
        return RowRunner(lambda both, rows: self.margins(both[0], both[1], rows), self.rows_at_once)


class Reward(Preference):
    def init(self, key: jax.Array) -> Params:
        return super().init(key) | {SCORE: {"weight": jnp.zeros(self.model.config.n_embd)}}

    def rewards(
        self, params: Params, frozen: None, rows: Rows, dropout_key: jax.Array | None
    ) -> PerTarget:
        return rewards(self.model, params, rows, dropout_key)


class Dpo(Preference):
    uses_reference = True

    def rewards(
        self, params: Params, frozen: Params, rows: Rows, dropout_key: jax.Array | None
    ) -> PerTarget:
        """Without dropout, whose noise would pass for a change from the reference."""
        now, before = (answer_log_probs(self.model, weights, rows) for weights in (params, frozen))
        return self.config.dpo.beta * (now - before)


def _is_pair(rows: Rows) -> np.ndarray:
    pairs = ((rows.owners + 1) * rows.is_scored).max(axis=1, keepdims=True)
    return pairs > np.arange(rows.owners.shape[1])
