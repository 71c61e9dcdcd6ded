"""LoRA's adapters as the two files that PEFT opens."""

import json
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from gptjax.config import LoraConfig
from gptjax.huggingface.weights import tensors_of
from gptjax.model import GPTConfig


def adapter_files(
    config: GPTConfig, lora: LoraConfig, trained: Any, base_name: str | None
) -> dict[str, bytes]:
    """`trained` is what a run's checkpoint holds."""
    trained = jax.device_get(trained)
    ours, theirs, ranks = flatten_dict(trained["lora"], sep="/"), {}, {}
    for tensor in tensors_of(config):
        modules = [path.removesuffix("/kernel") for path in tensor.paths]
        if f"{modules[0]}/lora_a" in ours:
            # GPT-2 has one matrix for queries, keys and values. Three adapters side by side are
            # one of three times the rank, whose B is block-diagonal.
            a = np.concatenate([ours[f"{module}/lora_a"] for module in modules], axis=1)
            b = jax.scipy.linalg.block_diag(*(ours[f"{module}/lora_b"] for module in modules))
            name = tensor.name.removesuffix(".weight")
            theirs[f"{name}.lora_A.weight"], theirs[f"{name}.lora_B.weight"] = a.T, b.T
            ranks[name.rpartition(".")[2]] = a.shape[1]
    if is_reward_model := "score" in trained:
        theirs["score.weight"] = trained["score"]["weight"][None]

    wider = {module: rank for module, rank in ranks.items() if rank != lora.rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if is_reward_model else "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "rank_pattern": wider,
        "alpha_pattern": {module: lora.scale * rank for module, rank in wider.items()},
        "target_modules": sorted(ranks),
        "modules_to_save": ["score"] if is_reward_model else None,
        "fan_in_fan_out": config.positions == "learned",
        "inference_mode": True,
    }
    tensors = {f"base_model.model.{k}": np.ascontiguousarray(x) for k, x in theirs.items()}
    return {
        "adapter_config.json": json.dumps(settings, indent=2).encode(),
        "adapter_model.safetensors": safetensors.numpy.save(tensors, metadata={"format": "pt"}),
    }
