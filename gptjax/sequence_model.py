"""What a Linen module that is not the GPT must have, to be trained, sampled and scored like it.

A subclass writes one method, `read`. Whatever it needs of earlier tokens it gets through `past`,
which runs a recurrent cell along the text.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gptjax.cache import Cache
from gptjax.errors import require
from gptjax.matrices import Embedding
from gptjax.model import Layer, Logits, PerToken, Stream
from gptjax.precision import product_precision
from gptjax.products import dot_rows, look_up

BEFORE_THE_TEXT = -1


class Past:
    """Runs cells along rows of tokens, each from its first state wherever the position is 0.

    The cache holds a cell's state after every token, in the slot of that token's position. So as
    with keys and values, the decoder can pad a prompt, take back a guess, or share a beginning.
    """

    def __init__(self, positions: PerToken, cache: Cache | None) -> None:
        self._positions, self._cache = positions, cache
        self.states: list[Any] = []
        """For each cell so far: its part of the cache, or without one, its states."""

    def __call__(self, cell: nn.RNNCellBase, inputs: Array) -> Array:
        """From inputs of shape (batch, time, ...), the cell's output at each."""
        positions, rows = self._positions, jnp.arange(len(inputs))
        first: Any = cell.initialize_carry(jax.random.key(0), inputs[:, 0].shape)
        stored = self._cache[len(self.states)] if self._cache else None

        def step(cell: nn.RNNCellBase, state: Any, x: Array, position: Array) -> tuple[Any, Any]:
            state = jax.tree.map(
                lambda new, old: jax.vmap(jnp.where)(position == 0, new, old), first, state
            )
            state, y = cell(state, x)
            return state, (state, y)

        def last_state(like: Array, slots: Array) -> Array:
            return slots[rows, 0, positions[:, 0] - 1].reshape(like.shape)

        def written(slots: Array, states: Array) -> Array:
            return slots.at[rows[:, None], 0, positions].set(states.reshape(*positions.shape, -1))

        keys: Any = {"params": False, "dropout": True}
        scan = nn.scan(step, variable_broadcast="params", split_rngs=keys, in_axes=1, out_axes=1)
        start = first if stored is None else jax.tree.map(last_state, first, stored)
        _, (states, outputs) = scan(cell, start, inputs, positions)
        self.states.append(states if stored is None else jax.tree.map(written, stored, states))
        return outputs


class Window(nn.RNNCellBase):
    """A cell that gives the last `size` ids, the newest first."""

    size: int

    def __call__(self, ids: Array, token: Array) -> tuple[Array, Array]:
        ids = jnp.concatenate([token[:, None].astype(ids.dtype), ids[:, :-1]], axis=1)
        return ids, ids

    @nn.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Array:
        return jnp.full((*input_shape, self.size), BEFORE_THE_TEXT)


class SequenceModel(Layer):
    """The logits are `read(tokens) @ unembedding().T`."""

    def read(self, tokens: PerToken, past: Past) -> Stream:
        """A vector of `width` for each token, from which to predict the next."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        return self.config.n_embd

    def setup(self) -> None:
        config = self.config  # A table that is never used gets no weights.
        self.token_embedding = Embedding((config.vocab_size, config.n_embd), config.init_std)
        self.head = Embedding((config.vocab_size, self.width), config.init_std)

    def embed(self, tokens: PerToken) -> Stream:
        return look_up(self.token_embedding(), tokens)

    def unembedding(self) -> Any:
        return (self.token_embedding if self.config.tied_head else self.head)()

    def unembed(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch vocab"]:
        return dot_rows(x, self.unembedding(), self.dtype)

    def __call__(
        self, tokens: PerToken, positions: PerToken | None = None, cache: Cache | None = None
    ) -> Logits | tuple[Logits, Cache]:
        x, cache = self.hidden(tokens, positions, cache=cache)
        return self.unembed(x) if cache is None else (self.unembed(x), cache)

    def hidden(
        self,
        tokens: PerToken,
        positions: PerToken | None = None,
        segments: Any = None,
        cache: Cache | None = None,
    ) -> tuple[Stream, Cache | None]:
        """As the GPT's. The positions show where a text begins, so `segments` adds nothing."""
        if positions is None:
            positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        past = Past(jnp.asarray(positions), cache)
        # Flax's own layers do not ask an accelerator for true float32 products.
        with jax.default_matmul_precision(product_precision(self.dtype)):
            x = self.read(jnp.asarray(tokens), past)
        require(
            x.shape == (*tokens.shape, self.width),
            f"{type(self).__name__}.read must give the shape (batch, time, width), which is "
            f"{(*tokens.shape, self.width)}, not {x.shape}.",
        )
        return x.astype(jnp.float32), cache and (tuple(past.states) or cache)

    @nn.nowrap
    def parameter_shapes(self) -> Any:
        return jax.eval_shape(lambda: self.init(jax.random.key(0), _one_token())["params"])

    @nn.nowrap
    def empty_cache(self, batch: int, slots: int) -> Cache:
        def states(model: SequenceModel) -> list[Any]:
            model.read(_one_token(), past := Past(_one_token(), None))
            return past.states or [_one_token()]  # The decoder counts slots even with no cell.

        def slots_for(state: Array) -> Array:
            return jnp.zeros((batch, 1, slots, math.prod(state.shape)), state.dtype)

        shapes = jax.eval_shape(lambda: self.init_with_output(jax.random.key(0), method=states)[0])
        return tuple(jax.tree.map(slots_for, shapes))


def _one_token() -> PerToken:
    return jnp.zeros((1, 1), jnp.int32)
