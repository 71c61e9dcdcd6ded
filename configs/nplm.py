"""Bengio's feed-forward model, on the text and tokenizer of `tiny`."""

from gptjax.config import load_config

config = load_config("rnn").changed(
    {"architecture": "nplm", "nplm.window": 5, "nplm.features": 128, "train.steps": 800}
)
