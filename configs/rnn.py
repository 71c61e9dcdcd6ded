"""Elman's recurrent network, on the text and tokenizer of `tiny`."""

from gptjax.config import load_config

config = load_config("lstm").changed(
    {"architecture": "rnn", "optim.kind": "muon", "train.batch_size": 32}
)
