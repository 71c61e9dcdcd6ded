"""Teach a model to answer: --init=MODEL --data.path=CHATS. Add --lora.rank=16 to train adapters."""

from gptjax.config import Config, DataConfig, OptimConfig, TrainConfig
from gptjax.model import GPTConfig

config = Config(
    data=DataConfig(val_bytes=100_000),
    model=GPTConfig(context=512),
    train=TrainConfig(
        objective="sft", steps=None, batch_size=8, log_every=5, eval_every=50, save_every=50
    ),
    optim=OptimConfig(lr=2e-4, weight_decay=0.0, warmup=0.05, schedule="linear"),
)
