"""gptjax report"""

import dataclasses

import tyro

from gptjax.cli.flags import parse
from gptjax.reporting import History, report


@dataclasses.dataclass(frozen=True)
class Flags:
    runs: tyro.conf.Positional[tuple[str, ...]] = ()
    """Run directories, finished or not. None: the newest under runs/."""
    out: str = "report.png"
    """A .png, .svg or .pdf file."""


def main(flags: list[str], program: str) -> int:
    description = "Plot loss, bits per byte, learning rate, gradient norm and speed."
    options = parse(Flags(), flags, program.format("report"), description)
    for history in report(options.runs, options.out):
        print(_summary(history))
    print(f"Wrote {options.out}.")
    return 0


def _summary(history: History) -> str:
    latest = {key: values[-1] for key, (_, values) in history.series.items()}
    shown = (f"{k} {v:.4f}" for k, v in latest.items() if k == "loss" or k.startswith("val_"))
    progress = f"step {latest.get('step', 0):,.0f}/{history.last_step:,}"
    return "  ".join([f"{history.name}:", progress, *shown])
