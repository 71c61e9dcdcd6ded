"""A 5-gram model with Kneser-Ney smoothing, on the text and tokenizer of `tiny`."""

from dataclasses import replace

from gptjax.config import load_config

config = replace(load_config("tiny"), architecture="ngram")
