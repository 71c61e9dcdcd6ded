"""The server's speed beside sample.py's, through the openai client.

python benchmarks/serving.py --model=openai-community/gpt2
"""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import openai
from contest import HERE, heading, row

NEW_TOKENS, TEMPERATURE, SEED, ROUNDS = 128, 0.8, 0, 3
PLACES = """Rome Paris Cairo Lima Oslo Delhi Kyoto Quito
Perth Dublin Vienna Lagos Havana Prague Seoul Tunis"""
PROMPTS = [
    f"{place} is a very old city, and its long history begins with" for place in PLACES.split()
]


class Answer(NamedTuple):
    text: str
    tokens: int
    first_after: float


@contextlib.contextmanager
def server(model: str, *flags: str) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    """The command in a process of its own, and its port once it is ready."""
    command = [sys.executable, "-m", "gptjax", "serve", f"--model={model}", "--port=0", *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (ready := re.search(r"127.0.0.1:(\d+)", Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.05)
            yield process, int(ready[1])
        finally:
            process.terminate()
            print(Path(log.name).read_text(), file=sys.stderr)


def ask(client: openai.OpenAI, name: str, prompt: str, most: int = NEW_TOKENS) -> Answer:
    began, text, first_after, tokens = time.perf_counter(), "", 0.0, 0
    settings: Any = {"temperature": TEMPERATURE, "seed": SEED, "max_tokens": most, "stream": True}
    counted: Any = {"include_usage": True}
    for chunk in client.completions.create(
        model=name, prompt=prompt, stream_options=counted, **settings
    ):
        first_after = first_after or time.perf_counter() - began
        text += "".join(choice.text for choice in chunk.choices)
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    return Answer(text, tokens, first_after)


def sampled(model: str, prompts: list[str]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "prompts.txt").write_text("\n".join(prompts))
        flags = f"--max_new_tokens={NEW_TOKENS} --temperature={TEMPERATURE} --seed={SEED} --json"
        command = [sys.executable, str(HERE.parent / "sample.py"), f"--model={model}"]
        command += [f"--prompt_file={scratch}/prompts.txt", *flags.split()]
        return [json.loads(line) for line in subprocess.check_output(command).splitlines()]


def race(model: str, client: openai.OpenAI, prompts: list[str]) -> None:
    """By turns, so that a slow spell of the machine meets both."""
    name, served, alone, firsts = client.models.list().data[0].id, [], [], []
    for _ in range(ROUNDS):
        samples, began = sampled(model, prompts), time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as clients:
            answers = [*clients.map(lambda prompt: ask(client, name, prompt), prompts)]
        served.append(sum(answer.tokens for answer in answers) / (time.perf_counter() - began))
        alone.append(samples[0]["tokens_per_s"])
        firsts += [answer.first_after for answer in answers]
    same = sum(a.text == b["text"] for a, b in zip(answers, samples, strict=True))
    rate, base = statistics.median(served), statistics.median(alone)
    waits = f"{statistics.median(firsts):.2f} s; {max(firsts):.2f} s"
    row(str(len(prompts)), f"{rate:.0f}", f"{base:.0f}", f"{rate / base:.0%}", waits, str(same))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    warnings.filterwarnings("ignore", "deprecated$")  # The client says so of /v1/completions.
    model, began = parser.parse_args().model, time.perf_counter()
    with server(model) as (_, port):
        print(f"Ready after {time.perf_counter() - began:.0f} s.")
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        columns = "Server", "sample.py", "Share", "First token: median; worst", "Same texts"
        heading("Tokens per second", "Clients", *columns)
        for count in (1, 16):
            race(model, client, PROMPTS[:count])

        name = client.models.list().data[0].id
        long = [" ".join([prompt] * 64) for prompt in PROMPTS[:2]]
        waits = [f"{ask(client, name, text, 1).first_after:.2f} s" for text in (*long, long[1])]
        print("\nFirst token after a long prompt; another; that one again:", *waits)


if __name__ == "__main__":
    main()
