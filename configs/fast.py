"""A model of GPT-2's size, on half as many tokens of FineWeb. For accelerators.

benchmarks/ablation.py tests these changes on a small model. The rate is not tuned at this size.
"""

from dataclasses import replace

from gptjax.config import load_config

gpt2 = load_config("gpt2")
config = replace(
    gpt2,
    model=replace(
        gpt2.model,
        n_hidden=2048,  # With the gate, as many weights as GPT-2's MLP.
        norm="rms",
        positions="rotary",
        mlp="gated",
        bias=False,
        qk_norm=True,
    ),
    train=replace(gpt2.train, steps=gpt2.train.last_step // 2),
    optim=replace(
        gpt2.optim,
        kind="muon",
        lr=2e-3,
        warmup=0.02,
        schedule="linear",
        cooldown=0.7,
        final_lr_ratio=0.0,
    ),
)
