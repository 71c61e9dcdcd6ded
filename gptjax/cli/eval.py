"""gptjax eval"""

import dataclasses
import json
import re

import tyro

from gptjax.cli.flags import RunningFlags, parse
from gptjax.errors import UserError
from gptjax.evaluation.tasks import Evaluation
from gptjax.precision import Precision


@dataclasses.dataclass(frozen=True)
class Flags(Evaluation, RunningFlags):
    precision: Precision = "float32"
    """Type of the matrix products. auto: bfloat16 on TPUs and recent NVIDIA GPUs."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object."""


def main(flags: list[str], program: str) -> int:
    job = parse(Flags(), flags, program.format("eval"), "Score a model on text or questions.")
    try:
        results = job.run(job.load())
    except UserError as error:  # The readers name train's flags.
        raise UserError(re.sub(r"--data\.(?=\w)", "--", str(error))) from error
    if job.json:
        print(json.dumps(results))
        return 0
    for name, value in results.items():
        if not name.endswith("_stderr"):
            margin = f" ± {results[f'{name}_stderr']:.4f}" if f"{name}_stderr" in results else ""
            print(f"{name:15}{value:,{'d' if isinstance(value, int) else '.4f'}}{margin}")
    return 0
