"""gptjax train"""

import math
import os
import re
import shlex
import sys
from pathlib import Path

from gptjax import hosts
from gptjax.cli.flags import parse_config
from gptjax.language_model import load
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

    if "val_bpb" in outcome.metrics:
        loss, bits = outcome.metrics["val_loss"], outcome.metrics["val_bpb"]
        print(
            f"Validation loss {loss:.4f} nats per token, {bits:.4f} bits per byte "
            f"({bits * math.log(2):.4f} nats per byte), at step {outcome.step:,}",
            flush=True,
        )
    if config.mesh.fsdp * config.mesh.tensor == 1 and not hosts.are_several():  # It fits a device.
        model = load(path, config.train.precision)
        length = min(SAMPLE_TOKENS, model.model.config.context)
        print(f"\n{model.generate('', max_new_tokens=length, seed=config.seed)}\n")
    print(f"For more:\n  {program.format('sample')} --model={shown}")
    return 0
