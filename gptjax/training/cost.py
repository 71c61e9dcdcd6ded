"""The arithmetic that training needs, and how much of it a device can do."""

import re

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gptjax.config import Config

# Dense bfloat16 TFLOP/s, by the makers' figures. The first match counts.
PEAK_TFLOPS = {
    r"\bA100\b": 312,
    r"\bH[12]00 NVL": 835,
    r"\bH100 PCIe": 756,
    r"\b(H100|H200|GH200)\b": 989,
    r"\bB200\b": 2250,
    r"TPU v4$": 275,
    r"TPU v5( lite|e)$": 197,
    r"TPU v5p?$": 459,
    r"TPU v6( lite|e)$": 918,
}


def flops_per_token(config: Config) -> int:
    """Forward and backward, as MFU is usually counted: all of attention's square, and no remat."""
    model = config.model
    heads = model.n_head * model.head_width
    attention = 2 * heads + 2 * model.kv_heads * model.head_width
    mlp = (3 if model.mlp == "gated" else 2) * model.mlp_width
    weights = model.n_embd * (model.n_layer * (attention + mlp) + model.vocab_size)
    passes = 2 if config.lora.rank else 3  # A frozen matrix needs no gradient.
    return 2 * passes * weights + 12 * model.n_layer * heads * config.window


def peak_flops(config: Config, device: jax.Device, dtype: DTypeLike) -> float | None:
    """Of one device, if it is known, and if `flops_per_token` holds for the run."""
    if (config.architecture, config.train.objective) != ("gpt", "pretrain"):
        return None
    known = (peak for name, peak in PEAK_TFLOPS.items() if re.search(name, device.device_kind))
    tflops = config.log.peak_tflops or (next(known, None) if dtype == jnp.bfloat16 else None)
    return tflops and tflops * 1e12
