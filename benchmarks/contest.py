"""Timing one contestant at a time, each in a process of its own, and printing tables."""

import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
Result = dict[str, Any]
Heat = dict[str, Callable[[], Result]]
"""The contestants of one race, by name."""


class Arena:
    def __init__(self, scratch: Path, pythons: list[str], eager: bool) -> None:
        self.scratch, self.eager, self.has_failed = scratch, eager, False
        self.minutes: float | None = None
        self._began = time.perf_counter()
        ours = [self.ours(python, "machine") for python in pythons]
        peer = self.peer("machine")
        if not peer or not all(ours):
            sys.exit('Both sides must be installed: pip install -e ".[bench]"')
        self.pythons = {m["name"]: python for m, python in zip(ours, pythons, strict=True)}
        self.on_cpu, self.has_bfloat16 = ours[0]["on_cpu"], ours[0]["has_bfloat16"]
        if peer["on_cpu"] != self.on_cpu:
            sys.exit("Only one of JAX and PyTorch has an accelerator, so a race would be unfair.")
        # The ceiling is the best that either side gets out of a large, plain product.
        self.ceiling = {key: max(m[key] for m in [*ours, peer]) for key in peer if "/s" in key}
        limits = (f"{value / 1e9:,.0f} G{key}" for key, value in self.ceiling.items())
        self.description = (
            f"{ours[0]['device']}; {', '.join(self.pythons)}; {peer['name']}\n"
            f"Ceiling: {', '.join(limits)}"
        )

    def ours(self, python: str, job: str, **settings: Any) -> Result:
        return self._work([python, str(HERE / "ours.py"), job, json.dumps(settings)])

    def peer(self, job: str, **settings: Any) -> Result:
        return self._work([sys.executable, str(HERE / "peer.py"), job, json.dumps(settings)])

    def results(self, heats: list[Heat]) -> Iterator[dict[str, Result]]:
        """Beside a GPU, compiling takes nearly all the time, so all contestants do it at once."""
        if self.on_cpu:
            return ({name: job() for name, job in heat.items()} for heat in heats)
        with ThreadPoolExecutor(max(1, sum(map(len, heats)))) as pool:
            begun = [{name: pool.submit(job) for name, job in heat.items()} for heat in heats]
        return ({name: job.result() for name, job in heat.items()} for heat in begun)

    def _work(self, command: list[str]) -> Result:
        began = time.perf_counter()
        output = self.run(command)
        seconds = time.perf_counter() - began
        return json.loads(output.splitlines()[-1]) | {"seconds": seconds} if output else {}

    def run(self, command: list[str]) -> str | None:
        """Its output; or None if it fails, or if time is up."""
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, env=self.environment(), timeout=self.left
            )
        except subprocess.TimeoutExpired:
            print(f"Out of time: {' '.join(command)}", file=sys.stderr)
            return None
        if done.returncode:
            print(f"Failed: {' '.join(command)}\n{done.stderr[-2000:]}", file=sys.stderr)
            self.has_failed = True
        return None if done.returncode else done.stdout

    @property
    def left(self) -> float | None:
        return self.minutes and max(0, self._began + 60 * self.minutes - time.perf_counter())

    def new_folder(self) -> Path:
        folder = self.scratch / str(time.time_ns())
        folder.mkdir()
        return folder

    def environment(self) -> dict[str, str]:
        """With an empty cache: no tokens, and nothing compiled."""
        paths = [str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        return os.environ | {
            "GPTJAX_CACHE": str(self.new_folder()),
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": os.pathsep.join(paths),
            "RACE_TRACK": str(self.scratch),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }


def heading(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def seconds_for(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def decoding_speed(generate: Callable[[], None], batch: int, tokens: int) -> Result:
    first = seconds_for(generate)
    _take_track(alone=True)
    best = min(seconds_for(generate) for _ in range(3))
    return {"rate": batch * tokens / best, "compiling": first - best}


def _take_track(alone: bool) -> None:
    """Contestants share a lock while they warm up, and hold it alone from then until they end."""
    import fcntl

    fcntl.flock(_track(), fcntl.LOCK_EX if alone else fcntl.LOCK_SH)


@functools.cache
def _track() -> int:
    return os.open(os.environ["RACE_TRACK"], os.O_RDONLY)


def serve(jobs: list[Callable[..., Result]], device_memory: Callable[[], int | None]) -> None:
    """A contestant's main: do the job that the arguments name, and print its result."""
    import resource

    _take_track(alone=False)
    result = {job.__name__: job for job in jobs}[sys.argv[1]](**json.loads(sys.argv[2]))
    unit = 1 if sys.platform == "darwin" else 1024
    memory = device_memory() or unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print("\n" + json.dumps(result | {"memory": memory}))
