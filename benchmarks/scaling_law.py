"""Fit a law to a sweep, and test it on the run that it recommends for four times the compute.

python benchmarks/scaling_law.py --text=novels.jsonl.gz
"""

import argparse
import logging
import sys
import time

import gptjax
from gptjax.architectures import build_model
from gptjax.config import load_config
from gptjax.runs.directory import Run
from gptjax.sweeps.grid import Grid
from gptjax.training.job import count_parameters

WIDTHS, STEPS = (32, 48, 72, 112), (200, 400, 800, 1600)
SHAPE = "model.n_embd", "model.n_hidden"


def shape(width: int) -> tuple[int, int]:
    return width, width * 11 // 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True)
    parser.add_argument("--out", default="runs/scaling")
    flags, began = parser.parse_args(), time.perf_counter()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("gptjax").setLevel(logging.INFO)
    fixed: Grid = {"data.path": flags.text, "train.eval_every": 10_000, "train.save_every": 10_000}
    summary = gptjax.sweep({**fixed, SHAPE: [*map(shape, WIDTHS)], "train.steps": STEPS}, flags.out)
    print(f"{summary}\n\nThe sweep took {(time.perf_counter() - began) / 60:.1f} minutes.")
    if not (fit := summary.scalings[0].fit):
        sys.exit(1)

    trained, budget = Run(summary.rows[0].runs[0].path).read_manifest(), summary.scalings[0].budget
    tiny = load_config("tiny").changed({"model.vocab_size": trained.config.model.vocab_size})

    def size(width: int) -> int:
        model = build_model(tiny.changed(dict(zip(SHAPE, shape(width), strict=True))))
        return count_parameters(model.parameter_shapes())

    width = min(range(32, 400, 8), key=lambda width: abs(size(width) - fit.law.best_size(budget)))
    per_step = tiny.train.batch_size * tiny.window
    steps = round(budget / 6 / size(width) / per_step)
    point = size(width), steps * per_step
    predicted, (low, high) = fit.law.loss(*point), fit.interval(lambda law: law.loss(*point))
    print(f"Width {width}: {point[0]:,} parameters, {point[1]:,} tokens.")
    print(f"Predicted {predicted:.4f} ({low:.4f} to {high:.4f}).", flush=True)
    test = gptjax.sweep({**fixed, SHAPE: [shape(width)], "train.steps": steps}, f"{flags.out}-test")
    print(f"Measured {test.rows[0].mean:.4f}: off by {predicted / test.rows[0].mean - 1:+.1%}.")


if __name__ == "__main__":
    main()
