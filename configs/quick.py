"""One narrow block on Tiny Shakespeare, in about ten seconds: to see that all is well."""

from dataclasses import replace

from gptjax.config import load_config

tiny = load_config("tiny")
config = replace(
    tiny,
    data=load_config("shakespeare").data,
    model=replace(tiny.model, n_layer=1, n_embd=96, n_hidden=192),
    train=replace(tiny.train, steps=38),
    optim=replace(tiny.optim, lr=0.025, beta1=0.7),
)
