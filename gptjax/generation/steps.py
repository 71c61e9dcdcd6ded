"""What the device runs: one pass over the prompts, then a few tokens at a time from the cache."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gptjax.architectures import Model
from gptjax.cache import Cache, slots_of
from gptjax.generation.sampling import Dials, next_token

Marks = Float[Array, "batch time 2"]
CHUNK = 16  # Tokens between visits to the host, where text is shown and endings are noticed.


class State(NamedTuple):
    cache: Cache
    token: Int[Array, " batch"]
    """The last of each text, which the model has yet to read."""
    position: Int[Array, " batch"]
    seen: Bool[Array, "batch vocab"]


class Drawn(NamedTuple):
    tokens: Int[Array, "batch time"]
    counts: Int[Array, " batch"]
    """How many tokens at the start of each row are part of its text."""
    hidden: Float[Array, "batch time width"]
    """What each was drawn from, for a caller that wants its probability."""


def empty_cache(model: Model, batch: int, slots: int) -> Cache:
    return model.empty_cache(batch, slots)


def prefill(model: Model, params: Any, tokens: Int[Array, "batch time"], copies: int) -> Cache:
    """Read prompts that are padded on the right, each for `copies` rows.

    Decoding overwrites the padding's slots.
    """
    _, cache = read_on(model, params, model.empty_cache(*tokens.shape), tokens, None)
    return jax.tree.map(lambda x: x.repeat(copies, axis=0), cache)


def read_on(
    model: Model,
    params: Any,
    cache: Cache,
    tokens: Int[Array, "batch time"],
    positions: Array | None,
    keeps_hidden: bool = False,
) -> tuple[Array | None, Cache | None]:
    """Without the hidden states, most of the last block need not run."""
    hidden, written = model.bind({"params": params}).hidden(tokens, positions, cache=cache)
    return hidden if keeps_hidden else None, written


def step(
    model: Model,
    params: Any,
    state: State,
    dials: Dials,
    marks: Marks,
    guesses: Int[Array, "batch guess"],
) -> tuple[State, Drawn]:
    """Draw one token, and one more for each of the `guesses` that turns out right.

    A token is drawn after every guess, with the random numbers that it would have had anyway. It
    counts only if all guesses before it were drawn too, so guessing never changes the text.
    """
    tokens = jnp.concatenate([state.token[:, None], guesses], axis=1)
    rows, ahead = jnp.arange(len(tokens)), jnp.arange(tokens.shape[1])
    ids = jnp.arange(state.seen.shape[1])
    last_slot = slots_of(state.cache) - 1  # Rows that have ended run on, and are ignored.
    positions = jnp.minimum(state.position[:, None] + ahead, last_slot)
    bound = model.bind({"params": params})
    hidden, cache = bound.hidden(tokens, positions, cache=state.cache)
    assert cache

    def draw(i: Array, logits: Array, marks: Array) -> tuple[Array, Array]:
        seen = state.seen | (jnp.where(ahead <= i, tokens, -1)[:, :, None] == ids).any(axis=1)
        return next_token(logits[:, : len(ids)], seen, dials, marks), seen

    drawn, seen = jax.vmap(draw, (0, 1, 1), out_axes=1)(ahead, bound.unembed(hidden), marks)
    right = jnp.cumprod(drawn[:, :-1] == guesses, axis=1).sum(axis=1)
    counts = right + 1
    after = State(cache, drawn[rows, right], state.position + counts, seen[rows, right])
    return after, Drawn(drawn, counts, hidden)


def decode(
    model: Model, params: Any, state: State, dials: Dials, marks: Marks, wanted: Array
) -> tuple[State, Drawn]:
    """Draw at least `wanted` tokens in every row, and at most CHUNK."""
    rows = len(state.token)
    no_guesses = jnp.zeros((rows, 0), jnp.int32)

    def one_token(i: Array, carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, tokens, hidden = carry
        state, drawn = step(model, params, state, dials, marks[:, i, None], no_guesses)
        return state, tokens.at[:, i].set(state.token), hidden.at[:, i].set(drawn.hidden[:, 0])

    # A GPU would report to the host after every round of a loop whose length is not fixed.
    count = wanted if jax.default_backend() == "cpu" else CHUNK
    blank = jnp.zeros((rows, CHUNK), jnp.int32), jnp.zeros((rows, CHUNK, model.width))
    state, tokens, hidden = jax.lax.fori_loop(0, count, one_token, (state, *blank))
    return state, Drawn(tokens, jnp.full(rows, count), hidden)
