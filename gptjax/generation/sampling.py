"""Choosing the next token from logits."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from gptjax.errors import require, require_types

PerId = Float[Array, "batch vocab"]
MAX_GUESSES = 32
BLOCK = 256
BITS_UP_TO_ONE = 30  # No higher bit is set in a float32 between 0 and 1.
NO_TOKEN = -1  # What NaN logits give.


@dataclasses.dataclass(frozen=True)
class Options:
    """How to continue a prompt. The filters act in the order given here."""

    max_new_tokens: int = 256
    """Stop after this many tokens."""
    repetition_penalty: float = 1.0
    """Above 1, tokens that are already in the text become less likely."""
    temperature: float = 0.8
    """Lower is safer, higher is wilder. 0 always takes the likeliest token."""
    top_k: int = 0
    """Keep only this many of the likeliest tokens. 0: all."""
    top_p: float = 1.0
    """Keep the fewest tokens that together have this probability."""
    min_p: float = 0.0
    """Drop tokens less likely than this share of the likeliest."""
    stop: Sequence[str] = ()
    """End just before any of these strings."""
    seed: int | None = None
    """Makes the text repeatable. None: different each time."""
    speculate: int = 0
    """Guess this many tokens ahead from the text so far. Quicker on text that repeats; try 7."""

    def __post_init__(self) -> None:
        require_types(self, "")
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        require(all(self.stop), "A stop string cannot be empty.")
        for name in ("max_new_tokens", "temperature", "top_k", "seed"):
            value = getattr(self, name) or 0
            require(0 <= value < math.inf, f"{name} must be 0 or more, not {value}.")
        require(
            0 <= self.speculate <= MAX_GUESSES,
            f"speculate must be between 0 and {MAX_GUESSES}, not {self.speculate}.",
        )
        for name in ("top_p", "min_p"):
            value = getattr(self, name)
            require(0 <= value <= 1, f"{name} must be between 0 and 1, not {value}.")
        require(
            0.001 <= self.repetition_penalty <= 1000,
            f"repetition_penalty must be between 0.001 and 1000, not {self.repetition_penalty}.",
        )

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Options:
        """A keyword that is None has its default."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            require(name in names, f"There is no option {name}. There are {', '.join(names)}.")
        return cls(**{name: value for name, value in keywords.items() if value is not None})


class Dials(NamedTuple):
    """The sampling settings as arrays, so that new values need no new compilation."""

    repetition_penalty: Float[Array, "batch 1"]
    temperature: Float[Array, "batch 1"]
    top_k: Float[Array, "batch 1"]
    top_p: Float[Array, "batch 1"]
    min_p: Float[Array, "batch 1"]

    @classmethod
    def of(cls, rows: Sequence[Options]) -> Dials:
        columns = ([[getattr(options, name)] for options in rows] for name in cls._fields)
        return jax.device_put(cls._make(np.array(column, np.float32) for column in columns))


def next_token(
    logits: PerId, seen: Bool[Array, "batch vocab"], dials: Dials, marks: Float[Array, "batch 2"]
) -> Int[Array, " batch"]:
    """`marks` are random numbers between 0 and 1."""
    penalty = dials.repetition_penalty
    logits = jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
    is_greedy = dials.temperature == 0
    is_best = logits == logits.max(axis=-1, keepdims=True)
    p = jnp.where(is_greedy, is_best, probabilities(logits, dials))
    # A running total over the vocabulary is slow, so draw a block of ids and then one in it.
    blocks = jnp.pad(p, [(0, 0), (0, -p.shape[1] % BLOCK)]).reshape(len(p), -1, BLOCK)
    marks = jnp.where(is_greedy, 0, marks)
    block = _draw(blocks.sum(axis=-1), marks[:, :1])
    within = blocks[jnp.arange(len(p)), block]
    return jnp.where(within.sum(axis=-1) > 0, block * BLOCK + _draw(within, marks[:, 1:]), NO_TOKEN)


def _draw(weights: Float[Array, "batch choice"], mark: Float[Array, "batch 1"]) -> Array:
    """The first choice whose running total reaches the share `mark` of the whole."""
    totals = jnp.where(weights > 0, weights.cumsum(axis=-1), -1)
    return jnp.argmax(totals >= mark * totals.max(axis=-1, keepdims=True), axis=-1)


def probabilities(logits: PerId, dials: Dials) -> PerId:
    """After temperature and filters, up to a factor. The likeliest token always survives."""
    temperature = jnp.where(dials.temperature > 0, dials.temperature, 1)
    p = jnp.exp((logits - logits.max(axis=-1, keepdims=True)) / temperature)  # At most 1.
    p = _keep_likeliest(p, jnp.ones_like(p), dials.top_k, wanted=dials.top_k > 0)
    p = _keep_likeliest(p, p, dials.top_p * p.sum(axis=-1, keepdims=True), wanted=dials.top_p < 1)
    return jnp.where(p >= dials.min_p, p, 0)


def _keep_likeliest(p: PerId, weights: PerId, target: Array, wanted: Array) -> PerId:
    """Zero all but the likeliest tokens whose weights reach `target`. Ties stay together.

    Sorting a vocabulary is slow, so this searches for the cut-off, one digit at a time: floats that
    are not negative are in the same order as the integers with the same bits.
    """
    bits, on_cpu = jax.lax.bitcast_convert_type(p, jnp.int32), jax.default_backend() == "cpu"
    # An accelerator pays by the round, not by the number of cut-offs tried in it.
    digit_bits = 1 if on_cpu else 5

    def next_digit(i: Array, cutoff: Array) -> Array:
        higher = cutoff | jnp.arange(1, 2**digit_bits) << (BITS_UP_TO_ONE - (i + 1) * digit_bits)
        kept = jnp.where(bits[:, None] >= higher[..., None], weights[:, None], 0).sum(axis=-1)
        is_enough = wanted & (kept >= target) & (kept > 0)
        return jnp.where(is_enough, higher, cutoff).max(axis=-1, keepdims=True)

    def search(lowest: Array) -> Array:
        rounds = BITS_UP_TO_ONE // digit_bits
        return jax.lax.fori_loop(0, rounds, next_digit, lowest, unroll=not on_cpu)

    cutoff = jax.lax.cond(wanted.any(), search, lambda x: x, jnp.zeros(target.shape, jnp.int32))
    return jnp.where(bits >= cutoff, p, 0)
