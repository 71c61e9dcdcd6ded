"""GPT-2 774M, on the data and for the steps of the gpt2 preset. For accelerators."""

from dataclasses import replace

from gptjax.config import load_config

gpt2 = load_config("gpt2")
config = replace(
    gpt2,
    model=replace(gpt2.model, n_layer=36, n_head=20, n_embd=1280),
    train=replace(gpt2.train, micro_batch_size=8, remat=True),
    optim=replace(gpt2.optim, lr=2.5e-4),
)
