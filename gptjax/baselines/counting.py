"""Counting n-grams by sorting, and finding them again by bisection."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gptjax.baselines.settings import NgramConfig

ROOT = 0  # The empty sequence.


class Trie(NamedTuple):
    """A node for each sequence that occurs, the shortest first, and a last one for all others.

    A node's children are the sequences with one more token in front, in the order of that token.
    """

    oldest: Any
    """The token in front."""
    first_child: Any
    """Its children end where the next node's begin."""
    log_share: Any
    log_backoff: Any

    def child(self, node: Array, token: Array, vocab_size: int) -> Array:
        node, token = jnp.broadcast_arrays(node, token)

        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = (low + high) // 2
            is_later = (low < high) & (oldest[middle] < token)
            return jnp.where(is_later, middle + 1, low), jnp.where(is_later, high, middle)

        oldest, start, end = self.oldest, self.first_child[node], self.first_child[node + 1]
        found, _ = jax.lax.fori_loop(0, vocab_size.bit_length(), halve, (start, end))
        return jnp.where((found < end) & (oldest[found] == token), found, len(oldest) - 1)


class Level(NamedTuple):
    """The sequences of one length. The last two fields are places in the level before."""

    occurrences: np.ndarray
    oldest: np.ndarray
    without_oldest: np.ndarray
    without_newest: np.ndarray


def count(tokens: np.ndarray, vocab_size: int, settings: NgramConfig) -> Trie:
    """`tokens` are read as a ring, as in training: the last document ends at the first's start."""
    levels = [*_levels(tokens, vocab_size, settings.order)]
    children = [np.bincount(level.without_oldest).astype(np.int32) for level in levels]
    log_shares, log_backoffs = [], []
    for length, level in enumerate(levels, 1):
        counts, histories = level.occurrences, level.without_newest
        if settings.smoothing == "add_one":
            totals = np.bincount(histories, counts) + vocab_size
            shares, backoffs = counts / totals[histories], vocab_size / totals
        else:
            if length < settings.order:  # Not how often it occurs, but after how many tokens.
                counts = children[length]
            discount = settings.discount or _estimated_discount(counts)
            totals = np.bincount(histories, counts)
            shares = (counts - discount) / totals[histories]
            backoffs = discount * np.bincount(histories) / totals
        log_shares.append(np.log(shares, dtype=np.float32))
        log_backoffs.append(np.log(backoffs, dtype=np.float32))

    childless = np.zeros(len(levels[-1].oldest) + 1, np.int32)  # The longest, and the unseen.
    return Trie(
        oldest=_joined([[0], *(level.oldest for level in levels), [0]], np.int32),
        first_child=_joined([[ROOT + 1], *children, childless], np.int32).cumsum(dtype=np.int32),
        log_share=_joined([[0], *log_shares, [-np.inf]], np.float32),
        log_backoff=_joined([*log_backoffs, childless], np.float32),
    )


def _levels(tokens: np.ndarray, vocab_size: int, order: int) -> Iterator[Level]:
    # Which sequence of the last level ends at each token.
    shorter = np.zeros(len(tokens), np.int32)
    for back in range(order):
        keys = shorter.astype(np.int64) * vocab_size + np.roll(tokens, back)
        keys, longer, occurrences = np.unique(keys, return_inverse=True, return_counts=True)
        without_newest = np.empty(len(keys), np.int32)
        without_newest[longer] = np.roll(shorter, 1)
        shorter = longer.astype(np.int32)
        columns = occurrences, keys % vocab_size, keys // vocab_size, without_newest
        yield Level._make(column.astype(np.int32) for column in columns)


def _estimated_discount(counts: np.ndarray) -> float:
    """Ney's estimate. It is kept from 0, where what was never seen would be impossible."""
    once, twice = int((counts == 1).sum()), int((counts == 2).sum())
    return float(np.clip(once / max(1, once + 2 * twice), 0.1, 0.99))


def _joined(parts: list[Any], dtype: Any) -> np.ndarray:
    return np.concatenate([np.asarray(part, dtype) for part in parts])
