"""An LSTM, on the text and tokenizer of `tiny`."""

from dataclasses import replace

from gptjax.config import load_config
from gptjax.model import GPTConfig

tiny = load_config("tiny")
config = replace(
    tiny,
    architecture="lstm",
    # With one head, which nothing reads, any width will do.
    model=GPTConfig(context=128, n_layer=1, n_embd=192, n_head=1, tied_head=False, init_std=0.05),
    train=replace(tiny.train, steps=600),
    optim=replace(tiny.optim, kind="adamw", lr=0.012, weight_decay=0.1),
)
