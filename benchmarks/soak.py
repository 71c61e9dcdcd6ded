"""Mixed requests to a server on loopback, with malformed ones and hang-ups among them.

It fails on a status that was not due, a slot that stays taken, or memory that grows. Linux only.

python benchmarks/soak.py --model=runs/tiny --requests=1000
"""

import argparse
import collections
import contextlib
import http.client
import json
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from serving import server

CLIENTS, STRETCHES, MOST_GROWTH = 24, 5, 0.05
WORDS = "the", "cat", "你好", "🙂", "<script>", "<|endoftext|>", "\n"
WRONG_VALUES: Any = -1, 1e99, "x", [[]], {"a": 1}, [None]
NUMBERS = "max_tokens", "temperature", "top_p", "n", "top_k", "stream", "presence_penalty"


def sound_request(draw: random.Random) -> tuple[str, dict[str, Any]]:
    text = " ".join(draw.choices(WORDS, k=draw.randint(1, 3)))
    body: dict[str, Any] = {
        "max_tokens": draw.randint(0, 16),
        "temperature": draw.choice([0, 0.7, 1.5]),
        "top_p": draw.choice([1, 0.9]),
        "n": draw.choice([1, 1, 1, 3]),
        "stream": draw.random() < 0.5,
        "stop": draw.choice([None, "e", [" t", "你"]]),
    }
    if draw.random() < 0.5:
        chat = {"messages": [{"role": "user", "content": text}], "logprobs": draw.random() < 0.3}
        return "/v1/chat/completions", body | chat
    extras = {"prompt": text, "echo": draw.random() < 0.3, "logprobs": draw.choice([None, None, 2])}
    return "/v1/completions", body | extras


def one_request(port: int, seed: int) -> str:
    """What kind it was, and what came of it."""
    draw = random.Random(seed)
    path, body = sound_request(draw)
    kinds = {"sound": 12, "wrong value": 2, "cut short": 1, "too long": 1, "hang-up": 4}
    (kind,) = draw.choices([*kinds], [*kinds.values()])
    if kind == "wrong value":
        body[draw.choice(NUMBERS)] = draw.choice(WRONG_VALUES)
    if kind == "too long":
        body["max_tokens"] = 10**6
    content = json.dumps(body).encode()
    content = content[: draw.randrange(len(content))] if kind == "cut short" else content
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as link:
        if kind == "hang-up":  # Within the body, in the queue, or within the answer.
            sent = draw.choice([len(content) // 2, len(content), len(content)])
            link.request("POST", path, content[:sent], {"Content-Length": str(len(content))})
            if sent == len(content) and body["stream"]:
                link.getresponse().readline()
            time.sleep(draw.random() * 0.02)
            return kind
        link.request("POST", path, content)
        response = link.getresponse()
        reply = response.read()
    is_whole = reply.endswith(b"[DONE]\n\n") if body["stream"] is True else b"usage" in reply
    is_right = is_whole if kind == "sound" else response.status == 400
    return f"{kind}: {response.status}" + ("" if is_right else f" WRONG {reply[-200:]!r}")


def is_idle(port: int) -> bool:
    time.sleep(0.1)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
        link.request("GET", "/health")
        return not any(json.load(link.getresponse()).values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--requests", type=int, default=1000)
    flags = parser.parse_args()
    outcomes: collections.Counter[str] = collections.Counter()
    megabytes, size = [], flags.requests // STRETCHES
    with server(flags.model) as (process, port), ThreadPoolExecutor(CLIENTS) as clients:
        for first in range(0, size * STRETCHES, size):
            outcomes.update(clients.map(one_request, [port] * size, range(first, first + size)))
            if not any(is_idle(port) for _ in range(100)):
                outcomes["WRONG: a slot is stuck"] += 1
            status = Path(f"/proc/{process.pid}/status").read_text()
            megabytes.append(int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) // 1024)
    print(*(f"{count:6,}  {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    print(f"MB after each {size:,} requests:", *megabytes)
    has_grown = megabytes[-1] > (1 + MOST_GROWTH) * max(megabytes[:2])
    return has_grown or any("WRONG" in outcome for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(int(main()))
