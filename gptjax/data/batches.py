"""Shuffled epochs, of a token stream's windows or of anything else."""

import functools

import numpy as np

from gptjax.errors import require


def training_windows(stream: np.ndarray, context: int, seed: int, rows: np.ndarray) -> np.ndarray:
    """These rows of the whole run, of `context + 1` tokens. Nothing but the arguments decides them.

    Each epoch cuts the stream into windows from a new offset, wrapping round at its end, and
    visits every window once in a new order.
    """
    windows = len(stream) // context
    starts = []
    for row in map(int, rows):
        epoch, index = divmod(row, windows)
        starts.append(_epoch_starts(len(stream), context, seed, epoch)[index])
    indices = np.add.outer(starts, np.arange(context + 1)) % len(stream)
    return np.asarray(stream[indices], np.int64)


@functools.lru_cache(maxsize=2)
def _epoch_starts(length: int, context: int, seed: int, epoch: int) -> np.ndarray:
    random = np.random.default_rng([seed, epoch])
    return random.integers(length) + context * random.permutation(length // context)


def shuffled(count: int, seed: int, places: np.ndarray) -> list[int]:
    """Which of `count` things stand at these places of a run, each epoch in an order of its own."""
    return [int(_epoch_order(count, seed, int(at) // count)[at % count]) for at in places]


@functools.lru_cache(maxsize=2)
def _epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def checked_ids(ids: np.ndarray, vocab_size: int) -> np.ndarray:
    """A device would turn an id outside the vocabulary into NaN without a word."""
    require(
        ids.max() < vocab_size,
        f"The token files hold id {ids.max()}, outside the vocabulary of {vocab_size}.",
    )
    return ids.astype(np.int32)
