"""GRPO's built-in task: name the largest of four numbers."""

import random
import re
from typing import Any

from gptjax.data.examples import Placed

PROBLEMS = 20_000


def problems(count: int = PROBLEMS, seed: int = 0) -> list[Placed]:
    """Each has a `guess` too: any of its numbers. That shows an answer's form, but not the rule."""
    draw, records = random.Random(seed), []
    for i in range(1, count + 1):
        numbers = draw.sample(range(10, 100), 4)
        prompt = "Which is largest: {}, {}, {} or {}?".format(*numbers)
        record = {"prompt": prompt, "largest": max(numbers), "guess": draw.choice(numbers)}
        records.append((f"the built-in task, problem {i}", record))
    return records


def guesses() -> list[Placed]:
    return [(place, record | {"completion": record["guess"]}) for place, record in problems()]


def names_the_largest(answer: str, record: dict[str, Any]) -> float:
    """The last number in the answer counts."""
    return float(re.findall(r"\d+", answer)[-1:] == [str(record["largest"])])
