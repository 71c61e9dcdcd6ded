"""A rnn, on the text and tokenizer of `tiny`."""

from dataclasses import replace

from gptjax.config import load_config

lstm = load_config("lstm")
config = replace(lstm, architecture="rnn")
