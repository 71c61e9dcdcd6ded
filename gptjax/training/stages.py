"""For each `train.objective`: the data that it reads, and the class that learns from it."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from gptjax import hosts
from gptjax.config import Config
from gptjax.data import largest, readings
from gptjax.data.examples import Examples, prepare_examples
from gptjax.data.prepare import prepare_shared
from gptjax.errors import require
from gptjax.model import GPT
from gptjax.objectives import Objective
from gptjax.objectives.grpo import Grpo
from gptjax.objectives.preference import Dpo, Reward
from gptjax.objectives.pretrain import Pretrain
from gptjax.objectives.sft import Sft
from gptjax.reward_model import find_reward_model
from gptjax.tokenizer import Tokenizer

MakeObjective = Callable[[GPT, Any, Config], Objective]
"""Takes the model, the stage's `Data`, and the config."""


class Data(Protocol):
    """`Tokens` for pretraining, and `Examples` for the rest."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def fingerprint(self) -> str: ...

    def run_files(self) -> dict[str, bytes]: ...

    @property
    def summary(self) -> str: ...

    def epochs_per_step(self, config: Config) -> float: ...


class Stage(NamedTuple):
    prepare: Callable[[Config], Data]
    make_objective: MakeObjective


def _chats(config: Config) -> Examples:
    is_built_in = not (config.data.path or config.init)
    given = largest.guesses() if is_built_in else None
    return prepare_examples(config, readings.Chats(config.window), given)


def _pairs(config: Config) -> Examples:
    as_wholes = config.train.objective == "reward"
    return prepare_examples(config, readings.Pairs(config.window, as_wholes))


def _prompts(config: Config) -> Examples:
    grpo, batch = config.grpo, config.train.batch_size
    require(
        batch % grpo.group_size == 0,
        f"train.batch_size={batch} counts answers, so it must be a multiple of "
        f"grpo.group_size={grpo.group_size}.",
    )
    require(
        grpo.reward or grpo.reward_model,
        "GRPO needs a reward for these prompts. Pass --grpo.reward_model=RUN, or set grpo.reward "
        "to a function in a config file.",
    )
    judge = grpo.reward_model and find_reward_model(grpo.reward_model)
    reading = readings.Prompts(config.window, grpo.max_new_tokens)
    examples = prepare_examples(config, reading, None if config.data.path else largest.problems())
    if not judge:
        return examples
    both = hashlib.sha256(f"{examples.fingerprint} {judge.version}".encode())
    return dataclasses.replace(examples, fingerprint=both.hexdigest(), judge=judge)


def _on_each_host(prepare: Callable[[Config], Examples]) -> Callable[[Config], Data]:
    return lambda config: hosts.together(lambda: prepare(config))


STAGES = {
    "pretrain": Stage(lambda config: prepare_shared(config.data, config.tokenizer), Pretrain),
    "sft": Stage(_on_each_host(_chats), Sft),
    "reward": Stage(_on_each_host(_pairs), Reward),
    "dpo": Stage(_on_each_host(_pairs), Dpo),
    "grpo": Stage(_on_each_host(_prompts), Grpo),
}
