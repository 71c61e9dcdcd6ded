"""Laying requests of any lengths out in a few rectangular batches, with little work wasted.

Several requests share a row, and those with one context share its tokens: see `data.rows`.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gptjax.data.rows import write_row

SHORTEST_ROW = 256
ROW_MULTIPLE = 128

Ids = Sequence[int] | np.ndarray


class Request(NamedTuple):
    """Asks for p(continuation | context). Neither is empty."""

    context: Ids
    continuation: Ids


class Tree(NamedTuple):
    size: int
    context: Ids
    branches: list[tuple[int, Ids]]
    """The number of each request, and its continuation."""


class Batch(NamedTuple):
    tokens: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    sources: np.ndarray
    """For each token to score, the slot that predicts it, counted through all the rows."""
    targets: np.ndarray
    owners: np.ndarray
    """The number of the request that each belongs to."""


def sliding_windows(start: Ids, document: Ids, length: int, stride: int) -> Iterator[Request]:
    """Each token once. A window reads `length` tokens, and scores those that no earlier one did."""
    ids = np.concatenate([start, document])
    begin, scored = 0, len(start)
    while scored < len(ids):
        end = min(begin + length + 1, len(ids))
        yield Request(ids[begin:scored], ids[scored:end])
        begin, scored = begin + stride, end


def pack(
    requests: Sequence[Request], length: int, tokens: int, devices: int, shares: bool = True
) -> Iterator[Batch]:
    """Batches of about `tokens` slots for each device, in rows of at most `length`."""
    trees = sorted(_trees(requests, length, shares), key=_size)
    last_width = 0
    while trees:
        width = min(length, max(SHORTEST_ROW, -(-trees[-1].size // ROW_MULTIPLE) * ROW_MULTIPLE))
        rows: list[list[Tree]] = [[] for _ in range(max(1, tokens // width) * devices)]
        for row in rows:
            room = width
            while fitting := bisect.bisect_right(trees, room, key=_size):
                row.append(trees.pop(fitting - 1))  # The largest that fits.
                room -= row[-1].size
        if width != last_width:  # A new shape is compiled anyway, so it needs no empty rows.
            del rows[-(-sum(map(bool, rows)) // devices) * devices :]
        last_width = width
        yield _lay_out(rows, width, shares)


def _size(tree: Tree) -> int:
    return tree.size


def _trees(requests: Sequence[Request], length: int, shares: bool) -> Iterator[Tree]:
    """Neighbouring requests with one context, as many as fit a row. Too long a context is cut."""
    tree = None
    for number, (context, continuation) in enumerate(requests):
        added = len(continuation) - 1  # The last token is predicted, but never read.
        context = context[added - length :]
        if (
            shares
            and tree
            and tree.size + added <= length
            and np.array_equal(tree.context, context)
        ):
            tree.branches.append((number, continuation))
            tree = tree._replace(size=tree.size + added)
            continue
        if tree:
            yield tree
        tree = Tree(len(context) + added, context, [(number, continuation)])
    if tree:
        yield tree


def _lay_out(rows: list[list[Tree]], width: int, shares: bool) -> Batch:
    tokens, positions, ends = np.zeros((3, len(rows), width), np.int32)
    scored: list[Any] = []
    for row, trees in enumerate(rows):
        requests = [(n, tree.context, answer) for tree in trees for n, answer in tree.branches]
        # The last token is predicted, but never read.
        texts = [np.concatenate(request[1:]).astype(np.int32)[:-1] for request in requests]
        paths = write_row(texts, tokens[row], positions[row], ends[row], shares)
        for (number, context, answer), path in zip(requests, paths, strict=True):
            scored.append([row * width + path[len(context) - 1 :], answer, [number] * len(answer)])
    return Batch(tokens, positions, ends, *np.concatenate(scored, axis=1).astype(np.int32))
