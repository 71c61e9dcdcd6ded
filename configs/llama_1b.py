"""The shape of Llama 3.2 1B with SmolLM2's tokenizer, on 20 billion tokens of FineWeb-Edu.

For several accelerators: add --mesh.fsdp. The rate is a usual one, and is not tuned.
"""

from dataclasses import replace

from gptjax.config import DataConfig, TokenizerConfig, load_config
from gptjax.model import GPTConfig

gpt2 = load_config("gpt2")
config = replace(
    gpt2,
    data=DataConfig(
        path="HuggingFaceFW/fineweb-edu",
        subset="sample-100BT",
        max_tokens=20_000_000_000,
        val_fraction=0.001,
        val_bytes=10_000_000,
    ),
    tokenizer=TokenizerConfig(path="HuggingFaceTB/SmolLM2-135M"),
    model=GPTConfig(
        context=2048,
        n_layer=16,
        n_head=32,
        n_kv_head=8,
        n_embd=2048,
        n_hidden=8192,
        norm="rms",
        positions="rotary",
        position_base=500_000.0,
        mlp="gated",
        bias=False,
    ),
    # 1,048,576 tokens a step.
    train=replace(gpt2.train, steps=19_073, batch_size=512, micro_batch_size=4, remat=True),
    optim=replace(gpt2.optim, lr=4e-4),
)
