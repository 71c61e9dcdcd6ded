"""The tiny model on Tiny Shakespeare, with the usual last 10% held out."""

from dataclasses import replace

from gptjax.config import DataConfig, load_config

ADDRESS = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)

tiny = load_config("tiny")
config = replace(
    tiny,
    data=DataConfig(path=ADDRESS, val_fraction=0.1),
    model=replace(tiny.model, context=256),
    train=replace(tiny.train, steps=570, batch_size=8, eval_every=1000, save_every=1000),
    optim=replace(tiny.optim, lr=0.005, weight_decay=0.35, beta2=0.99, clip=0.3),
)
