"""gptjax train"""

import json
import math
import os
import re
import shlex
import sys
from pathlib import Path

from gptjax import hosts
from gptjax.cli.flags import parse_config
from gptjax.config import ARCHITECTURES, Config
from gptjax.data import chats
from gptjax.data.build import VALIDATION_FILE
from gptjax.language_model import LanguageModel, load
from gptjax.training.dry_run import dry_run
from gptjax.training.pipeline import train

SAMPLE_TOKENS = 128


def main(flags: list[str], program: str) -> int:
    description = (
        "Train a GPT. Running the same command again resumes it.\n\n"
        "--dry_run compiles the step, prints what the run would need, and stops."
    )
    settings = [flag for flag in flags if not re.fullmatch("--dry[_-]run(=True)?", flag)]
    config, name = parse_config(settings, program.format("train"), description)
    if settings != flags:
        print(*dry_run(config).lines, sep="\n")
        return 0
    outcome = train(config, name)
    if not hosts.is_lead():
        return 128 + outcome.signal if outcome.signal else 0
    path = outcome.path
    is_below = isinstance(path, Path) and Path.cwd() in path.parents
    shown = shlex.quote(os.path.relpath(path) if is_below else str(path))
    if outcome.signal:
        again = f"{program.format('train')} {shlex.join(flags)}".strip()
        print(f"Saved step {outcome.step:,} in {shown}. To resume:\n  {again}", file=sys.stderr)
        return 128 + outcome.signal

    print(f"{_last_validation(outcome.metrics)}, at step {outcome.step:,}", flush=True)
    objective = config.train.objective
    if objective == "reward":
        flags = ["--config=grpo", f"--grpo.reward_model={shown}", "--init=MODEL --data.path=FILE"]
        print(f"To tune a model on its scores:\n  {program.format('train')}", *flags)
        return 0
    own = None if config.architecture in ARCHITECTURES else config.architecture
    if config.mesh.fsdp * config.mesh.tensor == 1 and not hosts.are_several():  # It fits a device.
        print(f"\n{_sample(load(path, config.train.precision, architecture=own), config)}\n")
    command = program.format("sample") if objective == "pretrain" else "gptjax chat"
    module = f" --architecture={shlex.quote(own)}" if own else ""
    print(f"For more:\n  {command} --model={shown}{module}")
    return 0


def _last_validation(metrics: dict[str, float]) -> str:
    if "val_bpb" not in metrics:
        found = {name[4:]: value for name, value in metrics.items() if name.startswith("val_")}
        return "Validation " + ", ".join(f"{name} {value:.4f}" for name, value in found.items())
    loss, bits = metrics["val_loss"], metrics["val_bpb"]
    return (
        f"Validation loss {loss:.4f} nats per token, {bits:.4f} bits per byte "
        f"({bits * math.log(2):.4f} nats per byte)"
    )


def _sample(lm: LanguageModel, config: Config) -> str:
    length = min(SAMPLE_TOKENS, lm.model.config.context)
    if config.train.objective == "pretrain":
        return lm.generate("", max_new_tokens=length, seed=config.seed)
    assert lm.source
    with (lm.source.folder / VALIDATION_FILE).open("rb") as lines:
        chat = chats.prompt(json.loads(lines.readline()))
    chat = chat[: 1 + [message["role"] for message in chat].index("user")]
    return f"> {chat[-1]['content']}\n{lm.chat(chat, max_new_tokens=length, temperature=0)}"
