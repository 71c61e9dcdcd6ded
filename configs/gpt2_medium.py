"""GPT-2 355M, on the data and for the steps of the gpt2 preset. For accelerators."""

from dataclasses import replace

from gptjax.config import load_config

gpt2 = load_config("gpt2")
config = replace(
    gpt2,
    model=replace(gpt2.model, n_layer=24, n_head=16, n_embd=1024),
    train=replace(gpt2.train, micro_batch_size=8),
    optim=replace(gpt2.optim, lr=3e-4),
)
