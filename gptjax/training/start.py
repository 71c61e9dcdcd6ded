"""The model that training starts from, and what it changes in a config."""

import dataclasses
import logging

from gptjax.architectures import require_one_way_reading
from gptjax.config import (
    ARCHITECTURES,
    Config,
    DataConfig,
    OptimConfig,
    TokenizerConfig,
    TrainConfig,
)
from gptjax.data import largest
from gptjax.errors import require
from gptjax.model import GPTConfig
from gptjax.saved_model import SavedModel

log = logging.getLogger(__name__)


def starting_point(config: Config) -> tuple[Config, SavedModel | None]:
    """With `init`, the architecture and tokenizer are that model's.

    Of `config.model` only the dropout remains, and the context as the length of the sequences.
    """
    objective = config.train.objective
    if objective == "grpo" and not (
        config.data.path or config.grpo.reward or config.grpo.reward_model
    ):
        grpo = dataclasses.replace(config.grpo, reward=largest.names_the_largest)
        config = dataclasses.replace(config, grpo=grpo)
    _note_unused_settings(config)
    require(
        config.data.path or not config.data.val_path,
        "data.val_path needs a --data.path to train on.",
    )
    if config.architecture != "gpt":
        return _checked_baseline(config), None
    if not config.init:
        require(
            not first_lesson(config),
            "The built-in task has nothing to prepare or plan: training makes its own small model.",
        )
        require(not config.lora.rank, "LoRA adapts a trained model. Name one with --init=MODEL.")
        has_tokenizer = config.tokenizer.kind or config.tokenizer.path
        require(
            objective == "pretrain" or (objective == "sft" and has_tokenizer),
            f"The objective {objective} tunes a trained model. Name one with --init=MODEL.",
        )
        return config, None
    base = SavedModel.find(config.init)
    base.require_gpt("trained further")
    require(
        objective == "reward" or not base.is_reward_model,
        f"{config.init} is a reward model, which cannot write. Start from the one it was made of.",
    )
    log.info(f"The architecture and the tokenizer are those of {config.init}.")
    if not base.run and config.optim.lr > (1e-2 if config.lora.rank else 1e-3):
        log.warning(
            f"optim.lr={config.optim.lr} is high for a trained model. Try --config="
            f"{'finetune' if objective == 'pretrain' else objective}, with its own rate."
        )
    window = min(config.window, base.config.context)
    if window < config.window:
        log.warning(f"Sequences have {window} tokens, not {config.window}: that is its context.")
    return dataclasses.replace(
        config,
        init=base.name,
        tokenizer=TokenizerConfig(path=base.name),
        model=dataclasses.replace(base.config, dropout=config.model.dropout),
        train=dataclasses.replace(config.train, window=window),
    ), base


def refuse_what_init_decides(config: Config, names: set[str]) -> None:
    """A preset's architecture gives way to --init silently, but a flag should not."""
    if ignored := sorted(name for name in names if name.startswith("tokenizer.")):
        log.warning(f"--{ignored[0]} has no effect: --init brings its own tokenizer.")
    if fixed := {n for n in names if n.startswith("model.")} - {"model.context", "model.dropout"}:
        theirs = Config(model=SavedModel.find(config.init).config).flat()
        for name in sorted(fixed):
            require(
                config.flat()[name] == theirs[name],
                f"--{name} cannot change {config.init}, which has {theirs[name]}. Leave it out.",
            )


def _checked_baseline(config: Config) -> Config:
    name = config.architecture
    require(
        not (config.init or config.lora.rank) and config.train.objective == "pretrain",
        f"Only a GPT takes --init, LoRA or tuning. {name} is trained on text, from the start.",
    )
    if name not in ARCHITECTURES:
        require_one_way_reading(config)
    seen = {"ngram": ("order", config.ngram.order), "nplm": ("window", config.nplm.window)}
    if name in seen:
        setting, size = seen[name]
        require(
            2 * size <= config.window,  # Or a text would lose some whenever the window slides.
            f"{name}.{setting}={size} needs sequences of {2 * size} tokens. Raise --model.context.",
        )
    if name != "ngram":
        return config
    return dataclasses.replace(config, train=dataclasses.replace(config.train, steps=1))


def unused_settings(config: Config) -> dict[str, str]:
    """The settings that do not reach this run, each with the flag that it would need."""
    kinds = config.train.objective, config.architecture
    needs = {f"{n}.": f"--config={n}" for n in ("dpo", "grpo", "ngram", "nplm") if n not in kinds}
    needs |= {} if config.lora.rank else {"lora.": "--lora.rank"}
    return {k: flag for k in config.flat() for start, flag in needs.items() if k.startswith(start)}


def _note_unused_settings(config: Config) -> None:
    values, defaults = config.flat(), Config().flat()
    for key, flag in unused_settings(config).items():
        if values[key] != defaults[key]:
            log.warning(f"{key} has no effect without {flag}.")


def first_lesson(config: Config) -> Config | None:
    """For GRPO with neither model nor data: a run that makes a model to start from.

    It learns to answer the built-in task with one of the four numbers, but not with which.
    """
    if config.train.objective != "grpo" or config.init or config.data.path:
        return None
    lesson = Config(
        seed=config.seed,
        data=DataConfig(val_fraction=config.data.val_fraction, val_bytes=10_000),
        tokenizer=TokenizerConfig(kind="char"),
        model=GPTConfig(
            context=128,
            n_layer=3,
            n_head=4,
            n_embd=64,
            n_hidden=64,
            norm="rms",
            positions="rotary",
            mlp="gated",
            bias=False,
            qk_norm=True,
            init_std=0.08,  # From small weights, it is slow to learn to copy a number.
        ),
        train=TrainConfig(800, 16, log_every=100, eval_every=800, save_every=800, objective="sft"),
        optim=OptimConfig(kind="muon", lr=0.006, schedule="linear", final_lr_ratio=0.0),
    )
    return dataclasses.replace(lesson, cluster=config.cluster, mesh=config.mesh)
