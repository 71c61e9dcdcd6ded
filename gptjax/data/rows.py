"""Several texts in one row, where each sees only itself and a shared beginning is stored once.

    tokens     Q  u  e  a  a  b  C  t  x  .     Queaa, Queb, Ctx, and padding
    positions  0  1  2  3  4  3  0  1  2  0
    ends       6  6  6  5  5  6  9  9  9  0     a token is seen from itself up to this slot

So a system prompt is read once for each row, and a prompt once for all its answers.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

LOOK_AHEAD = 24  # How many examples are tried for the room that is left in a row.


class Text(NamedTuple):
    ids: np.ndarray
    """As int32. The last is predicted, but never read."""
    scored: np.ndarray
    """The places of the tokens to predict."""
    weight: float = 1.0


Example = tuple[Text, ...]
"""Texts that must share a row."""


class Rows(NamedTuple):
    """Arrays of one shape, (row, width). A row of zeros is empty."""

    tokens: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    sources: np.ndarray
    """For each token to predict, the slot that predicts it. The rest are in this order too."""
    targets: np.ndarray
    is_scored: np.ndarray
    weights: np.ndarray
    owners: np.ndarray
    """The place of its example in the row."""


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    differs = a[: len(b)] != b[: len(a)]
    return int(differs.argmax()) if differs.any() else len(differs)


def write_row(
    texts: Sequence[np.ndarray],
    tokens: np.ndarray,
    positions: np.ndarray,
    ends: np.ndarray,
    shares: bool = True,
) -> list[np.ndarray]:
    """Fill the three arrays of one row, and give the slots of each text.

    Unless it `shares` beginnings, each text is written whole, for a model that takes no mask.
    """
    slots, used = {}, 0
    before = path = np.zeros(0, np.int32)
    # In this order, texts that begin alike are neighbours.
    for i in sorted(range(len(texts)), key=lambda i: texts[i].tobytes()):
        text, shared = texts[i], shared_length(texts[i], before) if shares else 0
        new = np.arange(used, used + len(text) - shared)
        tokens[new], positions[new] = text[shared:], np.arange(shared, len(text))
        before, path, used = text, np.concatenate([path[:shared], new]), used + len(new)
        slots[i], ends[path] = path, used
    return [slots[i] for i in range(len(texts))]


def lay_out(rows: Sequence[Sequence[Example]], width: int) -> Rows:
    types = {"is_scored": np.bool_, "weights": np.float32}
    out = Rows(*(np.zeros((len(rows), width), types.get(name, np.int32)) for name in Rows._fields))
    for row, examples in enumerate(rows):
        owned = [(owner, text) for owner, example in enumerate(examples) for text in example]
        paths = write_row([text.ids[:-1] for _, text in owned], *(x[row] for x in out[:3]))
        done = 0
        for (owner, text), path in zip(owned, paths, strict=True):
            span = row, slice(done, done := done + len(text.scored))
            out.sources[span], out.targets[span] = path[text.scored - 1], text.ids[text.scored]
            out.is_scored[span], out.weights[span], out.owners[span] = True, text.weight, owner
    return out


def slots_needed(example: Example, beside: Sequence[Text] = ()) -> int:
    """At most, in a row that already holds the texts `beside`."""
    needed, known = 0, [text.ids[:-1] for text in beside]
    for text in example:
        read = text.ids[:-1]
        needed += len(read) - max((shared_length(read, other) for other in known), default=0)
        known.append(read)
    return needed


def pack(examples: Sequence[Example], order: Iterable[int], width: int) -> list[list[int]]:
    """The numbers of each row's examples, nearly in `order`. Each must fit a row by itself."""
    upcoming, rows = iter(order), []
    waiting = list(itertools.islice(upcoming, LOOK_AHEAD))
    while waiting:
        row: list[int] = []
        slots, targets, tried = width, width, 0
        while tried < len(waiting):
            example = examples[waiting[tried]]
            beside = [examples[i][0] for i in {*row[:1], *row[-1:]}]
            scored = sum(len(text.scored) for text in example)
            if (needed := slots_needed(example, beside)) <= slots and scored <= targets:
                row.append(waiting.pop(tried))
                waiting += itertools.islice(upcoming, 1)
                slots, targets = slots - needed, targets - scored
            else:
                assert row, "An example is wider than a row."
                tried += 1
        rows.append(row)
    return rows
