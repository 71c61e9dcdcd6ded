"""safetensors files to parameters and back, through one table of names for each layout."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from gptjax.errors import UserError, first_line, require
from gptjax.model import GPT, GPTConfig

# Their module, and ours. Where there are several of ours, theirs holds them side by side.
GPT2_NAMES = {
    "transformer.wte": "token_embedding",
    "transformer.wpe": "position_embedding",
    "transformer.h.#.ln_1": "block_#/attention_norm",
    "transformer.h.#.attn.c_attn": (
        "block_#/attention/query block_#/attention/key block_#/attention/value"
    ),
    "transformer.h.#.attn.c_proj": "block_#/attention/out",
    "transformer.h.#.ln_2": "block_#/mlp_norm",
    "transformer.h.#.mlp.c_fc": "block_#/mlp/up",
    "transformer.h.#.mlp.c_proj": "block_#/mlp/down",
    "transformer.ln_f": "final_norm",
    "lm_head": "head",
}
LLAMA_NAMES = {
    "model.embed_tokens": "token_embedding",
    "model.layers.#.input_layernorm": "block_#/attention_norm",
    "model.layers.#.self_attn.q_proj": "block_#/attention/query",
    "model.layers.#.self_attn.k_proj": "block_#/attention/key",
    "model.layers.#.self_attn.v_proj": "block_#/attention/value",
    "model.layers.#.self_attn.o_proj": "block_#/attention/out",
    "model.layers.#.self_attn.q_norm": "block_#/attention/query_norm",
    "model.layers.#.self_attn.k_norm": "block_#/attention/key_norm",
    "model.layers.#.post_attention_layernorm": "block_#/mlp_norm",
    "model.layers.#.mlp.gate_proj": "block_#/mlp/gate",
    "model.layers.#.mlp.up_proj": "block_#/mlp/up",
    "model.layers.#.mlp.down_proj": "block_#/mlp/down",
    "model.norm": "final_norm",
    "lm_head": "head",
}
LEAF_NAMES = {"embedding": "weight", "kernel": "weight", "scale": "weight", "bias": "bias"}
SCORE = "score.weight"
CONSTANTS = re.compile(
    r"\.attn\.(masked_)?bias$|\.inv_freq$"
)  # Older files store masks and angles.


class Tensor(NamedTuple):
    name: str
    paths: list[str]
    shape: tuple[int, ...]
    """Of each of our arrays."""
    is_transposed: bool


def tensors_of(config: GPTConfig) -> Iterator[Tensor]:
    shapes = flatten_dict(GPT(config).parameter_shapes(), sep="/")
    is_gpt2 = config.positions == "learned"
    for theirs, ours in (GPT2_NAMES if is_gpt2 else LLAMA_NAMES).items():
        for layer in map(str, range(config.n_layer if "#" in theirs else 1)):
            for leaf, their_leaf in LEAF_NAMES.items():
                paths = [f"{module}/{leaf}" for module in ours.replace("#", layer).split()]
                if paths[0] in shapes:
                    # GPT-2 stores matrices as (in, out), like Flax. The others use (out, in).
                    is_transposed = leaf == "kernel" and not is_gpt2
                    name = f"{theirs.replace('#', layer)}.{their_leaf}"
                    yield Tensor(name, paths, shapes[paths[0]].shape, is_transposed)


def read_weights(
    folder: Path,
    config: GPTConfig,
    place: Callable[[str, np.ndarray], Any],
    is_reward_model: bool = False,
) -> Any:
    """The parameters, each passed through `place` as it is read, so that none is held twice."""
    stored, tensors = _Stored(folder), list(tensors_of(config))
    params: dict[str, Any] = {}
    if is_reward_model:
        require(SCORE in stored.places, f"{folder} lacks {SCORE}.")
        score = stored.read(SCORE)
        require(
            score.shape == (1, config.n_embd),
            f"{SCORE} in {folder} has shape {score.shape}, but a reward model has one output.",
        )
        params["score/weight"] = place("score/weight", score[0])
        del stored.places[SCORE]
    _check_names(stored, tensors, config)
    for tensor in sorted(
        tensors, key=lambda tensor: -np.prod(tensor.shape)
    ):  # While there is room.
        array = stored.read(tensor.name)
        array = array.T if tensor.is_transposed else array
        expected = (*tensor.shape[:-1], tensor.shape[-1] * len(tensor.paths))
        require(
            array.shape == expected,
            f"{tensor.name} in {folder} has shape {array.shape}; config.json implies {expected}.",
        )
        parts = map(place, tensor.paths, np.split(array, len(tensor.paths), axis=-1), strict=True)
        params.update(zip(tensor.paths, jax.block_until_ready([*parts]), strict=True))
    return unflatten_dict(params, sep="/")


def write_weights(folder: Path, config: GPTConfig, params: Any) -> None:
    """`config` may have biases that `params` lack. They are written as zeros."""
    arrays, tensors = flatten_dict(jax.device_get(params), sep="/"), {}
    for tensor in tensors_of(config):
        parts = [arrays.get(path, np.zeros(tensor.shape, np.float32)) for path in tensor.paths]
        array = np.concatenate(parts, axis=-1)
        tensors[tensor.name] = np.ascontiguousarray(array.T if tensor.is_transposed else array)
    if "score/weight" in arrays:
        tensors[SCORE] = arrays["score/weight"][None]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _check_names(stored: _Stored, tensors: list[Tensor], config: GPTConfig) -> None:
    wanted, found = {_short(tensor.name) for tensor in tensors}, set(stored.places)
    if missing := sorted(wanted - found):
        raise UserError(f"{stored.folder} lacks {len(missing)} weights, such as {missing[0]}.")
    if config.tied_head and "lm_head.weight" in found:
        require(
            np.array_equal(stored.read("lm_head.weight"), stored.read(tensors[0].name)),
            f"{stored.folder} has a head of its own: set its tie_word_embeddings to false.",
        )
        found.remove("lm_head.weight")
    if extra := sorted(name for name in found - wanted if not CONSTANTS.search(name)):
        raise UserError(
            f"{stored.folder} has weights that gptjax has no use for, such as {extra[0]}."
        )


def _short(name: str) -> str:
    """A model saved without its head has no prefix."""
    return name.removeprefix("transformer.").removeprefix("model.")


class _Stored:
    """The tensors of one file, or of the shards that an index names."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        files, index = [folder / "model.safetensors"], folder / "model.safetensors.index.json"
        if not files[0].exists():
            require(
                index.exists(),
                f"{folder} has no model.safetensors. gptjax never opens pickled weights: convert "
                "them by loading and saving the model with transformers.",
            )
            try:
                shards = set(json.loads(index.read_bytes())["weight_map"].values())
            except (ValueError, KeyError) as error:
                raise UserError(f"{index} is damaged: {first_line(error)}") from error
            files = [folder / Path(shard).name for shard in sorted(shards)]
        self.places: dict[str, tuple[Any, str]] = {}
        for path in files:
            try:
                # Mapping the file would count it as memory, on top of the arrays.
                file = safetensors.safe_open(path, "numpy", backend="pread")
            except (safetensors.SafetensorError, OSError) as error:
                raise UserError(f"Cannot read {path}: {first_line(error)}") from error
            self.places |= {_short(name): (file, name) for name in file.keys()}  # noqa: SIM118

    def read(self, name: str) -> np.ndarray:
        file, name = self.places[_short(name)]
        dtype = file.get_slice(name).get_dtype()
        require(dtype in ("F64", "F32", "F16", "BF16"), f"{name} has the unsupported type {dtype}.")
        return file.get_tensor(name)
