"""GRPO: answer each prompt several times, and make the answers that beat their group likelier.

    advantage = (reward - the group's mean) / the group's deviation
    ratio     = p(token) / p(token) when it was drawn
    loss      = -min(ratio * advantage, clip(ratio) * advantage) + kl * KL(model, reference)

The loss is a mean over all the tokens of a step.
"""

import functools
import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from gptjax.data.batches import shuffled
from gptjax.data.rows import Rows
from gptjax.objectives import Experience, Params
from gptjax.objectives.packed import OnChats, mean
from gptjax.objectives.rollouts import Rollout, Rollouts
from gptjax.scoring.answers import PerTarget, RowRunner, answer_log_probs

log = logging.getLogger(__name__)


class Answers(NamedTuple):
    rows: Rows
    """Their weights are the advantages."""
    when_drawn: np.ndarray | None
    """Log probabilities. None with one update, where they are the present ones."""
    in_reference: np.ndarray | None


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Each row is a group. One whose rewards are all equal teaches nothing."""
    is_varied = np.ptp(rewards, axis=1, keepdims=True) > 0
    deviation = np.where(is_varied, rewards.std(axis=1, ddof=1, keepdims=True), np.inf)
    return (rewards - rewards.mean(axis=1, keepdims=True)) / (deviation + 1e-4)


class Grpo(OnChats):
    @property
    def uses_reference(self) -> bool:
        return self.config.grpo.kl_weight > 0

    @property
    def updates(self) -> int:
        return self.config.grpo.updates

    def batch(self, step: int) -> Answers:  # type: ignore[override]
        rows = self.packed([])
        like = rows.weights
        return Answers(
            rows, like if self.updates > 1 else None, like if self.uses_reference else None
        )

    def explore(self, step: int, params: Params, frozen: Params, mesh: Mesh) -> Experience:
        config, examples, size = self.config, self.examples, self.config.grpo.group_size
        groups = config.train.batch_size // size
        chosen = shuffled(len(examples.train), config.seed, step * groups + np.arange(groups))
        prompts = [(examples.train_items[i], examples.train[i]) for i in np.repeat(chosen, size)]
        rollouts = self._rollouts.answer(params, prompts, (1, step), mesh)

        rewards = np.reshape([rollout.reward for rollout in rollouts], (groups, size))
        if config.grpo.reward_model:  # It has seen only whole answers, and might like a ramble.
            has_ended = np.reshape([rollout.has_ended for rollout in rollouts], rewards.shape)
            rewards = np.where(has_ended, rewards, rewards.min(axis=1, keepdims=True))
        weights = advantages(rewards)
        if step == 0 and not weights.any():
            log.warning(
                "In each group all the answers have the same reward, so there is nothing to learn "
                f"from yet. One answer was {rollouts[0].answer[:200]!r}."
            )
        pairs = zip(rollouts, weights.flat, strict=True)
        rows = self.packed([(rollout.text._replace(weight=weight),) for rollout, weight in pairs])
        batch = Answers(
            rows,
            self._run_log_probs(params, rows, mesh) if self.updates > 1 else None,
            self._run_log_probs(frozen, rows, mesh) if self.uses_reference else None,
        )
        return Experience(batch, int(rows.is_scored.sum()), _summary(rollouts))

    def log_probs(self, params: Params, rows: Rows) -> PerTarget:
        """Under the very distribution that the decoder draws from: no dropout, no padding ids."""
        temperature, vocab_size = self.config.grpo.temperature, self.examples.tokenizer.vocab_size
        return answer_log_probs(self.model, params, rows, None, temperature, vocab_size)

    def loss(
        self, params: Params, frozen: Params, batch: Answers, dropout_key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        rows, when_drawn, in_reference = batch
        grpo, log_p = self.config.grpo, self.log_probs(params, rows)
        ratio = jnp.exp(
            log_p - (jax.lax.stop_gradient(log_p) if when_drawn is None else when_drawn)
        )
        clipped = jnp.clip(ratio, 1 - grpo.clip, 1 + grpo.clip)
        losses = -jnp.minimum(ratio * rows.weights, clipped * rows.weights)
        if in_reference is not None:  # An estimate of the divergence that is never negative.
            losses += grpo.kl_weight * (jnp.expm1(in_reference - log_p) - (in_reference - log_p))
        return losses.sum(), jnp.sum(rows.is_scored, dtype=jnp.float32)

    def validate(self, params: Params, frozen: Params, mesh: Mesh) -> dict[str, float]:
        """One answer to each held-out prompt, with the same random numbers each time."""
        prompts = list(zip(self.examples.val_items, self.examples.val, strict=True))
        rollouts = self._rollouts.answer(params, prompts, (0,), mesh)
        metrics = {f"val_{name}": value for name, value in _summary(rollouts).items()}
        if self.uses_reference:
            rows = self.packed([(rollout.text,) for rollout in rollouts])
            now, before = (self._run_log_probs(weights, rows, mesh) for weights in (params, frozen))
            metrics["val_kl"] = float((now - before).sum()) / len(rollouts)
        return {"val_loss": -metrics["val_reward"], **metrics}

    @functools.cached_property
    def _rollouts(self) -> Rollouts:
        return Rollouts(self.model, self.examples, self.config)

    @functools.cached_property
    def _run_log_probs(self) -> RowRunner:
        return RowRunner(self.log_probs, self.rows_at_once)


def _summary(rollouts: list[Rollout]) -> dict[str, float]:
    figures = np.array([(r.reward, r.has_ended, len(r.text.scored)) for r in rollouts])
    return dict(zip(("reward", "ended", "answer_tokens"), map(mean, figures.T), strict=True))
