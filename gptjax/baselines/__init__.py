"""The language models that came before the transformer."""
