"""A network of gated recurrent units, on the text and tokenizer of `tiny`."""

from gptjax.config import load_config

config = load_config("lstm").changed({"architecture": "gru"})
