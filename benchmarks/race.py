"""Time gptjax beside transformers on PyTorch, on whatever device is here, and print the ratios.

Needs no network and no data: weights and tokens are random. Install ".[bench]" first.

    python benchmarks/race.py
    python benchmarks/race.py decode --python=.venv-old/bin/python --python=.venv-new/bin/python
    python benchmarks/race.py presets --text=shakespeare.txt --seeds=3
"""

import argparse
import sys
import tempfile
from pathlib import Path

import commands
import throughput
from contest import Arena

GPU_MINUTES = 8.5


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("races", nargs="*", help="any of train, decode, sample, presets; by default all")
    add("--python", action="append", help="run gptjax under this one; repeat to compare JAXes")
    add("--llama_cpp", type=Path, help="the folder of llama-bench, if that is to race as well")
    add("--text", action="append", type=Path, default=[], help="a text for the presets to learn")
    add("--seeds", type=int, default=1, help="how often each preset runs")
    add("--eager", action="store_true", help="leave out torch.compile, which takes minutes")
    add("--minutes", type=float, help=f"skip whatever is left by then; on a GPU, {GPU_MINUTES}")
    flags = parser.parse_args()

    races = {
        "train": throughput.train,
        "decode": lambda arena: throughput.decode(arena, flags.llama_cpp),
        "sample": commands.sample,
        "presets": lambda arena: commands.presets(arena, flags.text, flags.seeds),
    }
    if unknown := set(flags.races) - set(races):
        parser.error(f"There is no race {unknown.pop()}. Try {', '.join(races)}.")
    with tempfile.TemporaryDirectory() as scratch:
        arena = Arena(Path(scratch), flags.python or [sys.executable], flags.eager)
        arena.minutes = flags.minutes or (None if arena.on_cpu else GPU_MINUTES)
        print(arena.description)
        for name in flags.races or races:
            races[name](arena)
    sys.exit(arena.has_failed)


if __name__ == "__main__":
    main()
