"""Learn to score answers, from chosen and rejected ones: --init=MODEL --data.path=PAIRS."""

from dataclasses import replace

from gptjax.config import load_config

sft = load_config("sft")
config = replace(
    sft, train=replace(sft.train, objective="reward"), optim=replace(sft.optim, lr=1e-4)
)
