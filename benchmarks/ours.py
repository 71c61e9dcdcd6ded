"""gptjax's side of each race, through the interfaces that users call."""

import json
import math
import statistics
import sys
from pathlib import Path

import jax
from contest import CORES, Result, decoding_speed, seconds_for, serve

import gptjax
from gptjax.cli import main


def machine() -> Result:
    from gptjax.precision import compute_dtype

    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    matrix, vector = jax.numpy.ones((2**15, 2**12)), jax.numpy.ones(2**12)
    seconds = min(seconds_for(lambda: (matrix @ vector).block_until_ready()) for _ in range(9))
    result = {"B/s": matrix.nbytes / seconds}

    def flops(dtype: str) -> float:
        # A GPU multiplies a constant matrix faster than a real one.
        a = jax.random.normal(jax.random.key(0), (2048 if on_cpu else 8192,) * 2, dtype)
        square = jax.jit(lambda a: jax.lax.dot(a, a, preferred_element_type="float32"))
        with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
            times = [seconds_for(lambda: square(a).block_until_ready()) for _ in range(9)]
        return 2 * len(a) ** 3 / min(times)

    return result | {
        **{f"FLOP/s in {dtype}": flops(dtype) for dtype in ("float32", "bfloat16")},
        "name": f"JAX {jax.__version__}",
        "device": f"{CORES} CPU cores" if on_cpu else device.device_kind,
        "on_cpu": on_cpu,
        "has_bfloat16": compute_dtype("auto", device, training=True) == "bfloat16",
    }


def train(flags: list[str], out: str) -> Result:
    """What train.py does. The speed is that of the best logged stretch of steps."""
    if status := main(["train", *flags, f"--out={out}", "--mesh.data=1"]):
        sys.exit(status)
    lines = [*map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())]
    rates = [line["tokens_per_s"] for line in lines if "tokens_per_s" in line]
    # An accelerator's results are read late, which can shift time from one stretch to the next.
    rate = max(rates) if jax.default_backend() == "cpu" else statistics.median(rates)
    return {"rate": rate, "nats_per_byte": lines[-1]["val_bpb"] * math.log(2)}


def decode(folder: str, prompt: str, batch: int, tokens: int, mode: str) -> Result:
    if mode == "int8":
        lm = gptjax.load(folder, "auto", quantize="int8")
    else:
        lm = gptjax.load(folder, "bfloat16" if mode == "bfloat16" else "float32")

    # They differ, since copies of one prompt would be read only once.
    prompts = [f"{row} {prompt.partition(' ')[2]}" for row in range(200, 200 + batch)]

    def generate() -> None:
        texts = lm.generate(prompts, max_new_tokens=tokens, temperature=0)
        assert all(len(text.split()) == tokens for text in texts), "A text ended early."

    return decoding_speed(generate, batch, tokens)


if __name__ == "__main__":
    serve(
        [machine, train, decode],
        lambda: (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
    )
