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

    def loss(
        self, params: Params, frozen: Params, batch: Rows, dropout_key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        margins, is_pair = _margins(self.rewards(params, frozen, batch, dropout_key), batch)
        losses = jnp.where(is_pair, -jax.nn.log_sigmoid(margins), 0)
        return losses.sum(), is_pair.sum(dtype=jnp.float32)

    def validate(self, params: Params, frozen: Params, mesh: Mesh) -> dict[str, float]:
        rows = self.val_rows
        rewards = self._rewards((params, frozen), rows, mesh)
        by_row, is_pair = jax.device_get(jax.jit(_margins)(rewards, rows))
        margins = by_row[is_pair]
        return {
            "val_loss": mean(np.logaddexp(0, -margins)),
            "val_accuracy": mean((np.sign(margins) + 1) / 2),  # A tie counts as a guess.
            "val_margin": mean(margins),
            "val_chosen": float(rewards[rows.weights > 0].sum()) / len(margins),
        }

    @functools.cached_property
    def _rewards(self) -> RowRunner:
        return RowRunner(
            lambda both, rows: self.rewards(both[0], both[1], rows, None), self.rows_at_once
        )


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


def _margins(rewards: PerTarget, rows: Rows) -> tuple[jax.Array, jax.Array]:
    """Of each place for a pair in each row, and whether there is a pair in that place."""
    by_pair = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=rewards.shape[1]))
    # The weights are 1 for the chosen answer and -1 for the rejected one.
    return by_pair(rewards * rows.weights, rows.owners), by_pair(abs(rows.weights), rows.owners) > 0
