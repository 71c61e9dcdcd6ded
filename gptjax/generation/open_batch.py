"""A batch that rows join and leave between chunks, each with its own sampling settings."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gptjax.architectures import Model
from gptjax.cache import Cache, resized, slots_of
from gptjax.generation.continuation import Continuation
from gptjax.generation.decoder import Decoder
from gptjax.generation.sampling import Dials
from gptjax.generation.steps import CHUNK, decode, empty_cache

# Each size of the cache is a program to compile, during which every row waits.
FEWEST_SLOTS = 256


class OpenBatch:
    """Only the cache stays on the device between chunks. Its two sizes are powers of two."""

    def __init__(self, decoder: Decoder, params: Any, idle: Continuation) -> None:
        """`idle` has ended, and stands in the empty places."""
        self._decoder, self._params, self._idle = decoder, params, idle
        self._places: list[Continuation] = []
        self._cache: Cache = ()

    def __iter__(self) -> Iterator[Continuation]:
        return (row for row in self._places if not row.finish_reason)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def join(self, row: Continuation, read: Cache) -> None:
        """`read` holds all the row's tokens but the last. A row leaves by ending."""
        slots = self._slots_for([row])
        if not self._cache:
            self._places = [self._idle]
            self._cache = self._decoder.call(empty_cache, batch=1, slots=slots)
        self._regroup(max(len(self._places), len(self) + 1), max(slots, slots_of(self._cache)))
        place = next(i for i, other in enumerate(self._places) if other.finish_reason)
        self._places[place] = row
        self._cache = tuple(
            self._decoder.call(_with_row, layer, new, np.int32(place), donate="layer")
            for layer, new in zip(self._cache, read, strict=True)
        )

    def advance(self, count: int) -> dict[Continuation, tuple[list[int], np.ndarray]]:
        """Draw a chunk: each row's tokens, and the hidden states that they were drawn from."""
        going = [*self]
        self._regroup(len(going), self._slots_for(going))
        self._places = rows = [self._idle if row.finish_reason else row for row in self._places]
        state = self._decoder.state(self._cache, rows, [len(row.tokens) - 1 for row in rows])
        dials = Dials.of([row.options for row in rows])
        marks = np.stack([row.marks(CHUNK) for row in rows])
        wanted = np.int32(min(count, max(row.tokens_left for row in going)))
        state, drawn = self._decoder.call(
            decode, self._params, state, dials, marks, wanted, donate="state"
        )
        self._cache = state.cache
        return {
            row: (tokens[:count].tolist(), hidden)
            for row, tokens, count, hidden in zip(rows, *jax.device_get(drawn), strict=True)
            if row is not self._idle
        }

    def clear(self) -> None:
        self._places, self._cache = [], ()

    def _slots_for(self, rows: list[Continuation]) -> int:
        needs = (len(row.tokens) - 1 + min(CHUNK, row.tokens_left) for row in rows)
        return self._decoder.bucket(max(FEWEST_SLOTS, *needs))

    def _regroup(self, count: int, slots: int) -> None:
        """Every token costs each place and each slot, so keep no more than are needed."""
        size = 1 << (count - 1).bit_length()
        if (size, slots) == (len(self._places), slots_of(self._cache)):
            return
        has_ended = [bool(row.finish_reason) for row in self._places]
        order = np.argsort(has_ended, stable=True)[:size].astype(np.int32)
        self._places = [self._places[i] for i in order] + [self._idle] * (size - len(order))
        layers, self._cache = [*self._cache], ()
        while layers:  # One at a time, so that the cache is never held twice.
            layer = self._decoder.call(_regrouped, layers.pop(0), order, size=size, slots=slots)
            self._cache += (layer,)


def _with_row(_: Model, layer: Any, new: Any, place: jax.Array) -> Any:
    (new,) = resized((new,), slots_of((layer,)))
    return jax.tree.map(lambda x, row: x.at[place].set(row[0]), layer, new)


def _regrouped(_: Model, layer: Any, order: jax.Array, size: int, slots: int) -> Any:
    rows = jnp.pad(order, (0, size - len(order)))
    return resized((jax.tree.map(lambda x: x[rows], layer),), slots)[0]
