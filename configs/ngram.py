"""A 5-gram model with Kneser-Ney smoothing, on the text and tokenizer of `tiny`."""

from gptjax.config import load_config

config = load_config("tiny").changed({"architecture": "ngram"})
