"""How `gptjax prepare` scales, beside its tokenizer alone; and how long resuming takes.

    python benchmarks/preparing.py --text=novels.jsonl.gz

The corpora are that text's paragraphs, drawn at random. For Linux.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contest import heading, row

from gptjax.config import DataConfig
from gptjax.data.sources import find_source
from gptjax.tokenizer import load_tokenizer

MB = 10**6
TOKENIZERS = {"new": "--tokenizer.merges=4096", "GPT-2's": "--tokenizer.path=openai-community/gpt2"}
# The form of the file, its size in MB, and the tokenizer.
CASES = [
    ("documents", 100, "GPT-2's"),
    ("documents", 1000, "GPT-2's"),
    ("documents", 100, "new"),
    ("documents", 1000, "new"),
    ("sentences", 100, "new"),
    ("one line", 200, "new"),
    ("one record", 200, "new"),
]
# The peak of a child counts the memory of the process that forked it, so a small one does that.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def texts(paragraphs: list[str], form: str, size: int) -> list[str]:
    """About `size` bytes."""
    found, draw = [], random.choices
    while size > 0:
        text = "\n".join(draw(paragraphs, k=12))
        found.append(f"{size} {text[:80]}" if form == "sentences" else text)
        size -= len(found[-1].encode())
    return found


def write(folder: Path, paragraphs: list[str], form: str, megabytes: int) -> Path:
    path = folder / ("corpus.txt" if form == "one line" else "corpus.jsonl")
    with path.open("w", encoding="utf-8") as file:
        if form.startswith("one"):
            line = " ".join(texts(paragraphs, form, megabytes * MB)).replace("\n", " ")
            file.write(line if form == "one line" else json.dumps({"text": line}))
            return path
        for _ in range(megabytes // 10):
            for text in texts(paragraphs, form, 10 * MB):
                file.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")
    return path


def command(folder: Path, *arguments: str) -> tuple[float, list[str]]:
    """Its seconds, and its output with its peak memory as the last line."""
    began, cache = time.perf_counter(), {"GPTJAX_CACHE": str(folder / "cache")}
    line = [sys.executable, "-c", MEASURE, sys.executable, "-m", "gptjax", *arguments]
    output = subprocess.check_output(line, env=os.environ | cache, text=True)
    return time.perf_counter() - began, output.splitlines()


def tokenizer_speed(folder: str, sample: list[str]) -> float:
    """Bytes a second on all cores, with the text in memory, at the best size of batch."""
    tokenizer, speeds = load_tokenizer(folder), []
    size = sum(len(text.encode()) for text in sample)
    for batches in 2, 8, 32:
        began = time.perf_counter()
        for first in range(batches):
            tokenizer.encode_batch(sample[first::batches])
        speeds.append(size / (time.perf_counter() - began))
    return max(speeds)


def prepare(folder: Path, paragraphs: list[str], form: str, megabytes: int, name: str) -> None:
    path = write(folder, paragraphs, form, megabytes)
    flags = f"--data.path={path}", "--data.val_fraction=0.001", TOKENIZERS[name]
    seconds, (*_, where, peak) = command(folder, "prepare", *flags)
    alone = tokenizer_speed(where.split(maxsplit=1)[1], texts(paragraphs, form, 30 * MB)) / MB
    speed = megabytes / seconds
    figures = f"{seconds:.0f} {int(peak) / 1e9:.2f} {speed:.1f} {alone:.1f} {speed / alone:.0%}"
    row(f"{megabytes:,} MB, {form}", name, *figures.split())
    shutil.rmtree(folder / "cache")


def resume(folder: Path, text: str, step: int) -> None:
    """A run of ten steps is relabelled, and its log lengthened, as if it had taken `step`."""
    run = folder / f"run{step}"
    flags = ["train", f"--data.path={text}", "--train.log_every=1", "--data.val_bytes=4096"]
    command(folder, *flags, f"--out={run}", "--train.steps=10")
    (run / "checkpoints/10").rename(run / f"checkpoints/{step}")
    settings = json.loads((run / "config.json").read_text())
    settings["train"]["steps"] = step + 1
    (run / "config.json").write_text(json.dumps(settings))
    first, *_, last = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    with (run / "metrics.jsonl").open("w") as log:
        for at in range(1, step + 1):
            log.write(json.dumps((first if at % 250 and at < step else last) | {"step": at}) + "\n")
    times = []
    for _ in range(3):
        copy = shutil.copytree(run, folder / "copy")
        times.append(command(folder, *flags, f"--out={copy}", f"--train.steps={step + 1}")[0])
        shutil.rmtree(copy)
    row(f"{step:,}", f"{min(times):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True)
    parser.add_argument("--most", type=int, default=1000, help="leave out corpora of more MB")
    options = parser.parse_args()
    documents = find_source(options.text).documents(DataConfig())
    lines = (line for document in documents for line in b"".join(document).decode().split("\n"))
    paragraphs = [line for line in lines if line.strip()]
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        columns = "Seconds", "Peak GB", "MB/s", "Tokenizer alone, MB/s", "Share"
        heading("Preparing", "Corpus", "Tokenizer", *columns)
        for form, megabytes, name in CASES:
            if megabytes <= options.most:
                prepare(Path(scratch), paragraphs, form, megabytes, name)
        heading("Resuming for one last step", "From step", "Seconds")
        for step in 10, 1_000_000:
            resume(Path(scratch), options.text, step)


if __name__ == "__main__":
    main()
