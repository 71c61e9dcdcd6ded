"""The fault drill: kill training, fill its disk, damage its checkpoint, and run the command again.

    python benchmarks/drill.py --kills=50

Every time, the weights, the optimiser's state and the log must end bit for bit as they do in an
undisturbed run. For Linux, on the CPU.
"""

import argparse
import collections
import itertools
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

STEPS, SAVE_EVERY = 60, 10
FLAGS = [
    *("--data.path=corpus", "--data.val_bytes=8000", "--tokenizer.merges=200", "--out=run"),
    *("--model.n_layer=2", "--model.n_embd=64", "--model.n_hidden=128", "--model.context=64"),
    *("--model.dropout=0.1", f"--train.steps={STEPS}", f"--train.save_every={SAVE_EVERY}"),
    *("--train.log_every=5", "--train.eval_every=25"),
]
# What is on the disk only while that work is under way.
SIGNS = {
    "preparing": "cache/tokens/*/text",
    "saving": "run/checkpoints/*.orbax-checkpoint-tmp*",
    "deleting": "run/checkpoints/*.deleted",
    "stepping": "run/config.json",
}


class Drill:
    def __init__(self, folder: Path, seed: int) -> None:
        self.folder, self.random = folder, random.Random(seed)
        (folder / "corpus").mkdir()
        # Enough text that preparing leaves notes of its progress along the way.
        for copy, file in itertools.product(
            range(4), Path(sysconfig.get_path("stdlib")).glob("*.py")
        ):
            (folder / "corpus" / f"{copy}{file.name}").write_bytes(b"%d" % copy + file.read_bytes())
        self.seconds: dict[str, float] = {}
        self.finish()  # Fills the compilation cache, which would skew the times.
        self.expected = self.outcome()
        self.reset(tokens=True)
        process = self.start()
        prepared = self.wait_for("preparing", process)
        began = self.wait_for("stepping", process)
        self.wait_for("saving", process, STEPS // SAVE_EVERY)
        self.seconds = {"preparing": began - prepared, "stepping": time.monotonic() - began}
        self.seconds |= {"saving": 0.1, "deleting": 0.0005}
        process.wait()

    def start(self, largest_file: int = resource.RLIM_INFINITY) -> subprocess.Popen[bytes]:
        environment = {"GPTJAX_CACHE": "cache", "JAX_PLATFORMS": "cpu"}
        with (self.folder / "log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "gptjax", "train", *FLAGS],
                cwd=self.folder,
                env=os.environ | environment,
                stdout=log,
                stderr=log,
            )
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (largest_file, largest_file))
        return process

    def finish(self, status: int = 0, saying: str = "", **limits: int) -> None:
        found, log = self.start(**limits).wait(), (self.folder / "log").read_text()
        if found != status or saying not in log or "Traceback" in log:
            sys.exit(f"Expected status {status} and {saying!r}, but got {found}:\n{log}")

    def reset(self, tokens: bool) -> None:
        for name in ["run", *["cache/tokens"] * tokens]:
            shutil.rmtree(self.folder / name, ignore_errors=True)

    def wait_for(self, work: str, process: subprocess.Popen[bytes], times: int = 1) -> float:
        seen: set[Path] = set()
        while len(seen) < times and process.poll() is None:
            seen.update(self.signs(work))
            time.sleep(0 if work == "deleting" else 0.002)
        return time.monotonic()

    def signs(self, work: str) -> list[Path]:
        try:
            return [*self.folder.glob(SIGNS[work])]
        except FileNotFoundError:  # It was renamed while being listed.
            return []

    def kill_while(self, work: str) -> None:
        """Tries again until what is left on the disk shows that the kill hit that work."""
        for _ in range(30):
            self.reset(tokens=work == "preparing")
            process = self.start()
            repeats = STEPS // SAVE_EVERY - 2 if work in ("saving", "deleting") else 1
            self.wait_for(work, process, self.random.randint(1, repeats))
            time.sleep(self.random.uniform(0, self.seconds[work]))
            process.kill()
            if process.wait() < 0 and next(filter(self.signs, SIGNS), None) == work:
                return
        sys.exit(f"No kill landed while {work}.")

    def fill_the_disk(self) -> None:
        """A limit on the size of files makes writes fail as a full disk does."""
        self.reset(tokens=True)
        self.finish(2, "Cannot write the tokens", largest_file=10**7)
        process = self.start()
        self.wait_for("saving", process, 2)
        process.terminate()
        process.wait()
        self.finish(2, "Cannot save step", largest_file=10**5)

    def damage(self, change: Callable[[bytes], bytes]) -> None:
        files = (self.folder / f"run/checkpoints/{STEPS}").rglob("d/*")
        file = max(files, key=lambda file: file.stat().st_size)
        file.write_bytes(change(file.read_bytes()))

    def outcome(self) -> Any:
        path = self.folder / f"run/checkpoints/{STEPS}"
        shapes = ocp.checkpointables_metadata(path).metadata
        state = ocp.load_checkpointables(
            path, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        )
        lines = map(json.loads, (self.folder / "run/metrics.jsonl").read_text().splitlines())
        return (
            [np.asarray(x).tobytes() for x in jax.tree.leaves(state)],
            [line | {"tokens_per_s": None} for line in lines],
            [sign for work in ("preparing", "saving", "deleting") for sign in self.signs(work)],
        )

    def recover(self, fault: str, saying: str = "") -> None:
        self.finish(saying=saying)
        if self.outcome() != self.expected:
            sys.exit(f"{fault}: the run ended differently.\n{(self.folder / 'log').read_text()}")
        log = (self.folder / "log").read_text().splitlines()
        notices = (line for line in log if line.startswith(("Going on", "Resuming", "This run")))
        print(f"{fault}: the same. {next(notices, '')}", flush=True)


def flip_a_bit(content: bytes) -> bytes:
    middle = len(content) // 3
    return content[:middle] + bytes([content[middle] ^ 4]) + content[middle + 1 :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        drill = Drill(Path(scratch).resolve(), options.seed)
        kills = [*itertools.islice(itertools.cycle(SIGNS), options.kills)]
        for number, work in enumerate(kills, 1):
            drill.kill_while(work)
            drill.recover(f"Kill {number}, while {work}")
        drill.fill_the_disk()
        drill.recover("A full disk, while preparing and while saving")
        for name, change in {"A flipped bit": flip_a_bit, "A cut file": lambda x: x[:999]}.items():
            drill.damage(change)
            drill.recover(f"{name} in the newest checkpoint", saying="Falling back to step")
    counts = ", ".join(f"{n} while {work}" for work, n in collections.Counter(kills).items())
    print(f"Every run ended bit for bit the same. Kills: {counts}.")


if __name__ == "__main__":
    main()
