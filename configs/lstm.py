"""An LSTM, on the text and tokenizer of `tiny`."""

from dataclasses import replace

from gptjax.config import load_config
from gptjax.model import GPTConfig

tiny = load_config("tiny")
config = replace(
    tiny,
    architecture="lstm",
    model=GPTConfig(context=128, n_layer=1, n_head=1, n_embd=256, init_std=0.05),
)
