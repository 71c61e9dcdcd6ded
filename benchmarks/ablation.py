"""Does the `fast` recipe reach the `gpt2` recipe's loss on half the tokens? Asked of small models.

    python benchmarks/ablation.py --tune=novels.jsonl.gz --confirm=three_kingdoms.txt

Both have the same number of parameters. Each side's rate is doubled or halved until both of its
neighbours are worse. The other text then gets those rates as they are.
"""

import argparse
import functools
import tempfile
from dataclasses import replace

import jax
from contest import heading, row

import gptjax
from gptjax.config import DataConfig, TokenizerConfig, load_config

FIRST_RATES = {"gpt2": 0.004, "fast": 0.008}
HIDDEN_WIDTHS = {"gpt2": 384, "fast": 272}  # Makes up for the positions and biases.


@functools.cache
def bits_per_byte(name: str, path: str, rate: float, steps: int) -> float:
    preset = load_config(name)
    steps = round(steps * preset.train.last_step / load_config("gpt2").train.last_step)
    shape = {"n_layer": 3, "n_embd": 96, "n_head": 3, "context": 128}
    with tempfile.TemporaryDirectory() as out:
        config = replace(
            preset,
            out=out,
            data=DataConfig(path, val_fraction=0.05, val_bytes=200_000),
            tokenizer=TokenizerConfig(merges=1024),
            model=replace(preset.model, **shape, n_hidden=HIDDEN_WIDTHS[name]),  # type: ignore[arg-type]
            train=replace(
                preset.train, steps=steps, batch_size=16, micro_batch_size=None, eval_every=steps
            ),
            optim=replace(preset.optim, lr=rate),
        )
        bits = gptjax.train(config).metrics["val_bpb"]
        size = sum(x.size for x in jax.tree.leaves(gptjax.load(out).params))
    tokens = steps * config.train.batch_size * config.window
    row(path.split("/")[-1], name, f"{size:,}", f"{tokens:,}", f"{rate:g}", f"{bits:.4f}")
    return bits


def tuned_rate(name: str, path: str, steps: int) -> float:
    rate, best = 0.0, FIRST_RATES[name]
    while rate != best:
        rate = best
        best = min((rate, rate / 2, rate * 2), key=lambda r: bits_per_byte(name, path, r, steps))
    return best


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", required=True, help="the text on which the rates are chosen")
    parser.add_argument("--confirm", required=True, help="another text")
    parser.add_argument("--steps", type=int, default=1000, help="of the gpt2 recipe")
    flags = parser.parse_args()
    heading("Ablation", "Text", "Recipe", "Parameters", "Tokens", "Rate", "Bits per byte")
    rates = {name: tuned_rate(name, flags.tune, flags.steps) for name in FIRST_RATES}
    for name, rate in rates.items():
        bits_per_byte(name, flags.confirm, rate, flags.steps)
