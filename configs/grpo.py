"""Learn from a reward. Alone, this teaches a small model to name the largest of four numbers.

For your own task, pass --init=MODEL --data.path=PROMPTS. The reward is then
--grpo.reward_model=RUN, or a function in a copy of this file:

    def is_right(answer: str, record: dict) -> float:
        return float(answer.strip() == str(record["solution"]))

    ... GrpoConfig(reward=is_right, ...)
"""

from gptjax.config import Config, DataConfig, GrpoConfig, OptimConfig, TrainConfig
from gptjax.model import GPTConfig

config = Config(
    data=DataConfig(val_bytes=10_000),
    model=GPTConfig(context=256),
    train=TrainConfig(
        objective="grpo",
        steps=100,
        batch_size=64,
        micro_batch_size=2,
        log_every=5,
        eval_every=25,
        save_every=25,
    ),
    optim=OptimConfig(lr=1e-4, weight_decay=0.0, warmup=0.05, schedule="linear"),
    grpo=GrpoConfig(group_size=8, max_new_tokens=64),
)
