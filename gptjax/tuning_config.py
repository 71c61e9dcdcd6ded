"""The settings of LoRA, DPO and GRPO. `gptjax.config` gathers them with the rest."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from gptjax.errors import require, require_positive, require_types

RewardFunction = Callable[[str, dict[str, Any]], float]
"""Scores the model's answer, given the record that the prompt came from."""


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    """Train a small addition to each matrix of the blocks, and leave the model itself frozen."""

    rank: int = 0
    """Of each addition. 0: no LoRA, so every weight is trained."""
    alpha: float = 32.0
    """Each addition is multiplied by alpha / rank."""

    def __post_init__(self) -> None:
        require_types(self, "lora")
        require_positive(self, "lora", "alpha")
        require(self.rank >= 0, f"lora.rank must be 0 or more, not {self.rank}.")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclasses.dataclass(frozen=True)
class DpoConfig:
    """For train.objective=dpo."""

    beta: float = 0.1
    """Higher keeps the model nearer to the one that it started from."""

    def __post_init__(self) -> None:
        require_types(self, "dpo")
        require_positive(self, "dpo", "beta")


@dataclasses.dataclass(frozen=True)
class GrpoConfig:
    """For train.objective=grpo."""

    reward: RewardFunction | None = None
    """A function (answer, record) -> number, set in a config file."""
    reward_model: str | None = None
    """Or a model that --config=reward trained, or one that transformers saved."""
    group_size: int = 8
    """Answers to each prompt. train.batch_size counts the answers in a step."""
    max_new_tokens: int = 64
    """The longest answer."""
    temperature: float = 1.0
    """At which answers are drawn."""
    updates: int = 1
    """Optimiser updates on each step's answers."""
    clip: float = 0.2
    """A token's probability gains nothing by moving more than this share within a step."""
    kl: float | None = None
    """Weight of the divergence from the starting model. None: 0.04, or 0.5 with a reward model."""

    def __post_init__(self) -> None:
        require_types(self, "grpo")
        require_positive(self, "grpo", "max_new_tokens", "temperature", "updates", "clip")
        require(0 <= self.kl_weight < math.inf, f"grpo.kl must be 0 or more, not {self.kl}.")
        require(
            self.group_size > 1,
            f"grpo.group_size must be 2 or more, not {self.group_size}: answers are compared.",
        )
        require(
            not (self.reward and self.reward_model),
            "Set either grpo.reward or grpo.reward_model, not both.",
        )

    @property
    def kl_weight(self) -> float:
        # A reward model is right only near the answers that it has seen.
        return (0.5 if self.reward_model else 0.04) if self.kl is None else self.kl
