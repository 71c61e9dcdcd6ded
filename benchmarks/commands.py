"""Races in seconds, from the start of a command to its first text, or to a trained model."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from contest import HERE, Arena, heading, row

PEER_SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

class AtOnce(TextStreamer):  # The original waits for the end of a word.
    def put(self, ids):
        if ids.ndim == 1:
            print(tokenizer.decode(ids), end="", flush=True)

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
model.to("cuda" if torch.cuda.is_available() else "cpu").generate(
    **tokenizer("import", return_tensors="pt").to(model.device),
    max_new_tokens=100, do_sample=True, streamer=AtOnce(tokenizer),
)
"""


def sample(arena: Arena) -> None:
    heading("To the first text", "Script", "First call, s", "Later calls, s", "Times sooner")
    run, exported = arena.new_folder(), arena.new_folder()
    python = next(iter(arena.pythons.values()))
    if not (
        arena.ours(python, "train", flags=["--config=tiny", "--train.steps=20"], out=str(run))
        and arena.run([python, "-m", "gptjax", "export", f"--model={run}", f"--out={exported}"])
    ):
        return
    flags = f"--model={run}", "--prompt=import", "--max_new_tokens=100"
    scripts = {"transformers": [sys.executable, "-c", PEER_SCRIPT, str(exported)]} | {
        f"sample.py, {jax}": [python, str(HERE.parent / "sample.py"), *flags]
        for jax, python in arena.pythons.items()
    }
    environments = {name: arena.environment() for name in scripts}
    rounds = [
        {name: _to_first_text(script, environments[name]) for name, script in scripts.items()}
        for _ in range(4)
    ]
    later = {name: min(times[name] for times in rounds[1:]) for name in scripts}
    for name, seconds in later.items():
        ratio = later["transformers"] / seconds
        row(name, f"{rounds[0][name]:.1f}", f"{seconds:.1f}", f"{ratio:.2f}")


def _to_first_text(command: list[str], environment: dict[str, str]) -> float:
    began = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, **pipes) as process:  # type: ignore[call-overload]
        text = process.stdout.read(1)
        seconds = time.perf_counter() - began
        process.kill()
    if not text:
        sys.exit(f"No text came from {' '.join(command)}")
    return seconds


def presets(arena: Arena, texts: list[Path], seeds: int) -> None:
    """Whole processes with cold caches, against nanoGPT's CPU recipe run on the peer."""
    if texts:
        columns = "Nats per byte", "Seconds", "Times sooner", "Peak GB"
        heading("To a trained model", "Text", "Contestant", *columns)
    for text in texts:
        recipe = arena.peer("recipe", path=str(text))
        contestants = {"transformers, nanoGPT's recipe, float32": [recipe]}
        for preset in ("quick", "shakespeare"):
            flags = f"--config={preset}", f"--data.path={text}"
            for jax, python in arena.pythons.items():
                contestants[f"`{preset}`, {jax}"] = [
                    arena.ours(
                        python, "train", flags=[*flags, f"--seed={i}"], out=str(arena.new_folder())
                    )
                    for i in range(seeds)
                ]
        for name, runs in contestants.items():
            if not recipe or not all(runs):
                row(text.name, name, "not timed")
                continue
            nats, seconds, memory = (
                statistics.mean(run[key] for run in runs)
                for key in ("nats_per_byte", "seconds", "memory")
            )
            figures = (
                f"{nats:.3f} {seconds:.1f} {recipe['seconds'] / seconds:.2f} {memory / 1e9:.1f}"
            )
            row(text.name, name, *figures.split())
