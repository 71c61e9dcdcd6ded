"""GPT-2 1558M, on the data and for the steps of the gpt2 preset. For accelerators."""

from dataclasses import replace

from gptjax.config import load_config

gpt2 = load_config("gpt2")
config = replace(
    gpt2,
    model=replace(gpt2.model, n_layer=48, n_head=25, n_embd=1600),
    train=replace(gpt2.train, micro_batch_size=8, remat=True),
    optim=replace(gpt2.optim, lr=2e-4),
)
