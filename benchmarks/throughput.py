"""Races in tokens per second: training steps, and decoding."""

import json
import random
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp_race
import tokenizers
from contest import Arena, Heat, Result, heading, row

SHAPE_KEYS = "vocab_size", "n_positions", "n_layer", "n_head", "n_embd"
# Each has its sizes, a batch, and the steps in one timed stretch.
CPU_SHAPES = {
    "4 x 128": ((65, 64, 4, 4, 128), 12, 60),
    "6 x 384": ((65, 256, 6, 6, 384), 16, 2),
    "GPT-2": ((50257, 1024, 12, 12, 768), 1, 2),
}
GPU_SHAPES = {"GPT-2": ((50257, 1024, 12, 12, 768), 32, 20)}
STRETCHES = 3

MODELS: dict[str, dict[str, Any]] = {
    "GPT-2": {"model_type": "gpt2", "vocab_size": 50257},
    "SmolLM2-135M": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
}
PROMPT, NEW_TOKENS = " ".join(map(str, range(100, 116))), 128
BYTES = {"float32": 4, "bfloat16": 2, "int8": 1}
COLUMNS = "Tokens/s", "To the peer in float32", "To its best", "Of the ceiling", "Peak GB"


def train(arena: Arena) -> None:
    heading("Training", "Shape, context, batch", "Contestant", *COLUMNS)
    dtypes = _dtypes(arena)
    for name, (sizes, batch, steps) in (CPU_SHAPES if arena.on_cpu else GPU_SHAPES).items():
        vocab, context, layers, heads, width = sizes
        folder = _write_tokenizer(arena.new_folder(), vocab)
        words = random.Random(0).choices(range(1, vocab), k=200_000)
        (folder / "text.txt").write_text(" ".join(map(str, words)))
        flags = (
            f"--config=gpt2 --data.subset=None --data.val_bytes=500 --model.context={context} "
            f"--model.n_layer={layers} --model.n_head={heads} --model.n_embd={width} "
            f"--train.batch_size={batch} --train.micro_batch_size=None "
            f"--train.steps={steps * STRETCHES} --train.log_every={steps}"
        ).split()
        flags += [f"--data.path={folder / 'text.txt'}", f"--tokenizer.path={folder}"]
        shape = dict(zip(SHAPE_KEYS, sizes, strict=True))
        results = {}
        for dtype in dtypes:
            for jax, python in arena.pythons.items():
                precision, out = f"--train.precision={dtype}", str(arena.new_folder())
                result = arena.ours(python, "train", flags=[*flags, precision], out=out)
                results[f"gptjax, {jax}, {dtype}"] = result
            for mode in _peer_modes(arena, dtype):
                results[f"transformers, {mode}"] = arena.peer(
                    "train", shape=shape, batch=batch, steps=steps, stretches=STRETCHES, mode=mode
                )
        # Of one token, forwards and back: the blocks' matrices, causal attention, and the head.
        flops = 6 * width * (12 * layers * width + layers * context + vocab)
        limits = {dtype: arena.ceiling[f"FLOP/s in {dtype}"] / flops for dtype in dtypes}
        _report(f"{name}, {context:,}, {batch}", results, limits)


def decode(arena: Arena, llama_cpp: Path | None) -> None:
    # Contestants that compile together slow each other down.
    heading("Decoding", "Model, batch", "Contestant", *COLUMNS, *["Compiling, s"] * arena.on_cpu)
    cases = []
    for name, settings in MODELS.items():
        folder = _write_tokenizer(arena.new_folder(), settings["vocab_size"])
        if made := arena.peer("random_model", folder=str(folder), settings=settings):
            cases += [(name, folder, made["parameters"], batch) for batch in (1, 16)]
    heats = [_decoders(arena, folder, batch) for _, folder, _, batch in cases]
    for (name, folder, weights, batch), results in zip(cases, arena.results(heats), strict=True):
        if llama_cpp and (name, batch) == ("GPT-2", 1):
            results |= llama_cpp_race.decode(arena, llama_cpp, folder, NEW_TOKENS)
        # A step can be no quicker than reading the weights, or than multiplying by them.
        products = max(v for key, v in arena.ceiling.items() if "FLOP" in key) / (2 * weights)
        limits = {
            dtype: min(batch * arena.ceiling["B/s"] / (size * weights), products)
            for dtype, size in BYTES.items()
        }
        _report(f"{name}, {batch}", results, limits, compiling=arena.on_cpu)


def _decoders(arena: Arena, folder: Path, batch: int) -> Heat:
    job = {"folder": str(folder), "prompt": PROMPT, "batch": batch, "tokens": NEW_TOKENS}
    # Without units for it, bfloat16 can still pay in one row, by halving what is read.
    dtypes = _dtypes(arena) + ["bfloat16"] * (batch == 1 and not arena.has_bfloat16)
    return {
        f"gptjax, {jax}, {mode}": partial(arena.ours, python, "decode", **job, mode=mode)
        for jax, python in arena.pythons.items()
        for mode in [*_dtypes(arena), "int8"]
    } | {
        f"transformers, {mode}": partial(arena.peer, "decode", **job, mode=mode)
        for dtype in dtypes
        for mode in _peer_modes(arena, dtype)
    }


def _dtypes(arena: Arena) -> list[str]:
    if not arena.has_bfloat16:
        return ["float32"]
    return ["float32", "bfloat16"] if arena.on_cpu else ["bfloat16"]


def _peer_modes(arena: Arena, dtype: str) -> list[str]:
    return [f"eager, {dtype}"] + [f"compiled, {dtype}"] * (not arena.eager)


def _write_tokenizer(folder: Path, size: int) -> Path:
    """Each id is spelt as its number, so that a text's words can be counted as tokens."""
    ids = {"<|endoftext|>": 0} | {str(i): i for i in range(1, size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "1"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    return folder


def _report(
    title: str, results: dict[str, Result], limits: dict[str, float], compiling: bool = False
) -> None:
    peers = {name: r["rate"] for name, r in results.items() if r and "transformers" in name}
    in_float32 = [rate for name, rate in peers.items() if "float32" in name]
    for name, result in results.items():
        if not result:
            row(title, name, "not timed")
            continue
        rate, dtype = result["rate"], name.split()[-1]
        rivals = in_float32 if dtype == "float32" else [], [*peers.values()]
        row(
            title,
            name,
            f"{rate:,.0f}",
            *(
                f"{rate / max(rates):.2f}" if rates and name not in peers else ""
                for rates in rivals
            ),
            f"{rate / limits[dtype]:.0%}",
            f"{result['memory'] / 1e9:.1f}" if "memory" in result else "",
            *(
                [f"{max(0, result['compiling']):.0f}"]
                if compiling and "compiling" in result
                else []
            ),
        )
