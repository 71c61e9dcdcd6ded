"""Make chosen answers likelier than rejected ones: --init=SFT_RUN --data.path=PAIRS."""

from dataclasses import replace

from gptjax.config import DpoConfig, load_config

sft = load_config("sft")
config = replace(
    sft,
    train=replace(sft.train, objective="dpo"),
    optim=replace(sft.optim, lr=2e-5),
    dpo=DpoConfig(beta=0.5),
)
