"""The host's side of generation: which program to run next, and how large a cache it needs."""

import contextlib
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from gptjax.architectures import Model
from gptjax.cache import Cache, resized, slots_of
from gptjax.data.rows import shared_length
from gptjax.generation.continuation import Continuation
from gptjax.generation.ranking import Ranking, rank
from gptjax.generation.sampling import Dials, Options
from gptjax.generation.steps import CHUNK, State, decode, empty_cache, prefill, read_on, step
from gptjax.mesh import HEADS, WHOLE, constrain

SMALLEST_BUCKET = 32
FIRST_ROOM = 256  # Slots for new tokens at the start. A text that goes on longer gets more.

# A chat uses few shapes, so that it seldom waits for the compiler between turns.
FEWEST_CHAT_SLOTS = 512
CHAT_READ_TOKENS = 32
RANKED_TOKENS = 32


@dataclasses.dataclass
class Memory:
    """One row's cache, kept from one prompt to the next. What they begin with is not read again."""

    tokens: list[int] = dataclasses.field(default_factory=list)
    cache: Cache | None = None
    params: Any = None

    def take(self) -> Cache | None:
        """A program overwrites the cache that it is given, even if Ctrl-C then loses its result."""
        cache, self.cache = self.cache, None
        return cache


class Decoder:
    """Drives `steps`, compiling each once for every bucket of sizes."""

    def __init__(
        self, model: Model, vocab_size: int, mesh: Mesh | None = None, sheds: bool = False
    ) -> None:
        """Ids from `vocab_size` up, which a padded model may have, are never drawn.

        One that `sheds` rows that have ended compiles more, which pays over many batches.
        """
        self._sheds = sheds
        self._model, self._vocab_size, self._mesh = model, vocab_size, mesh
        self._programs: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._compile_seconds = 0.0

    def extend(
        self, params: Any, rows: list[Continuation], options: Options, memory: Memory | None = None
    ) -> Iterator[float]:
        """Add tokens to the rows until all have ended. After each call, yield the seconds spent.

        A row that fills the context waits for the others. Then each goes on from its last half
        context of tokens, so that no row's text depends on its neighbours.
        """
        window, seconds, began = self._model.config.context, 0.0, self._clock()
        if options.max_new_tokens == 0:
            yield seconds
        while not all(row.finish_reason for row in rows):
            for _ in self._fill_context(params, rows, options, window, memory):
                seconds += self._clock() - began
                yield seconds
                began = self._clock()
            window = max(1, self._model.config.context // 2)

    def _fill_context(
        self,
        params: Any,
        rows: list[Continuation],
        options: Options,
        window: int,
        memory: Memory | None,
    ) -> Iterator[None]:
        context, width = self._model.config.context, options.speculate
        dials = Dials.of([options] * len(rows))
        starts = [max(0, len(row.tokens) - window) for row in rows]
        state = self._start(params, rows, window, memory)
        slots = slots_of(state.cache) if memory else 0
        while True:
            # The last token drawn needs no slot, hence the 1.
            used = np.array([len(row.tokens) for row in rows]) - starts - 1
            left = np.minimum([row.tokens_left for row in rows], context - used)
            if not left.any():
                return
            if self._sheds and len(rows) >= 16 and np.count_nonzero(left) <= len(rows) // 4:
                kept = np.argsort(left == 0, stable=True)[: len(rows) // 4]
                state, dials = self.call(_only, state, kept), Dials.of([options] * len(kept))
                rows, starts = [rows[i] for i in kept], [starts[i] for i in kept]
                continue
            if memory:
                memory.take()
            furthest, goal = int(used[left > 0].max()), int((used + left)[left > 0].max())
            if slots < min(furthest + max(CHUNK, width + 1), goal):
                needed = min(goal, furthest + max(FIRST_ROOM, furthest))
                slots = self.bucket(needed, steps=1 if memory else 4)
                state = state._replace(cache=self.call(_resized, state.cache, slots=slots))
            guesses = [
                rows[i].guesser.guess(width) if width and n else [] for i, n in enumerate(left)
            ]
            marks = np.stack([row.marks(max(CHUNK, width + 1)) for row in rows])
            call: tuple[Any, ...]
            # Checking costs the same for every row, so it pays only if most of them gain.
            if 2 * sum(map(bool, guesses)) > np.count_nonzero(left) and furthest + width < slots:
                filled = np.array([guess or [0] * width for guess in guesses], np.int32)
                call = step, params, state, dials, marks[:, : width + 1], filled
            else:
                wanted = np.int32(1 if width else min(CHUNK, int(left.max())))
                call = decode, params, state, dials, marks[:, :CHUNK], wanted
            state, drawn = self.call(*call, donate="state")
            for row, most, tokens, count in zip(
                rows, left, *jax.device_get(drawn[:2]), strict=True
            ):
                row.add(tokens[: min(count, most)].tolist())
            if memory:  # A row that has ended may have run on over the last slot.
                memory.tokens = rows[0].tokens[starts[0] : -1][: slots - 1]
                memory.cache, memory.params = state.cache, params
            yield

    def _start(
        self, params: Any, rows: list[Continuation], window: int, memory: Memory | None
    ) -> State:
        texts = [row.tokens[-window:] for row in rows]
        positions = np.array([len(text) - 1 for text in texts], np.int32)
        tokens = np.zeros((len(rows), self.bucket(int(positions.max()))), np.int32)
        for i, text in enumerate(texts):
            tokens[i, : positions[i]] = text[:-1]
        if memory:
            for _ in self.read(params, texts[0][:-1], memory):
                pass
            cache = memory.take()
        elif positions.any():  # Several samples of each prompt need it read only once.
            copies = math.gcd(*(len([*same]) for _, same in itertools.groupby(texts)))
            cache = self.call(prefill, params, tokens[::copies], copies=copies)
        else:
            cache = self.call(empty_cache, batch=len(rows), slots=1)
        # Waited for, or its time would hide behind a compilation.
        return jax.block_until_ready(self.state(cache, rows, positions))

    def state(self, cache: Any, rows: list[Continuation], positions: Any) -> State:
        """Of rows whose last tokens stand at `positions`, and whose others are in `cache`."""
        seen = np.zeros((len(rows), self._vocab_size), bool)
        for i, row in enumerate(rows):
            seen[i, row.tokens] = True
        last = np.array([row.tokens[-1] for row in rows], np.int32)
        whole = self._mesh and NamedSharding(self._mesh, WHOLE)
        return State(cache, *jax.device_put((last, np.asarray(positions, np.int32), seen), whole))

    def read(
        self,
        params: Any,
        text: list[int],
        memory: Memory,
        keeps_hidden: bool = False,
        widest: int = CHAT_READ_TOKENS,
    ) -> Iterator[np.ndarray | None]:
        """Bring `memory` to hold `text`, a piece at a time. What it holds already is not read
        again, unless the caller `keeps_hidden`: then each piece's hidden states are yielded."""
        cache, slots = memory.take(), self.bucket(max(FEWEST_CHAT_SLOTS, len(text) + 1 + CHUNK))
        known = 0 if keeps_hidden else shared_length(np.array(text), np.array(memory.tokens))
        if cache is None or memory.params is not params:
            cache, known = self.call(empty_cache, batch=1, slots=slots), 0
        elif slots_of(cache) != slots:
            cache = self.call(_resized, cache, slots=slots)
        while known < len(text):
            width = min(widest if len(text) - known >= widest else CHAT_READ_TOKENS, slots)
            start, piece, known = known, text[known : known + width], known + width
            tokens = np.array([piece + [0] * (width - len(piece))], np.int32)
            positions = np.minimum(start + np.arange(width, dtype=np.int32), slots - 1)[None]
            hidden, cache = self.call(
                read_on, params, cache, tokens, positions, donate="cache", keeps_hidden=keeps_hidden
            )
            jax.block_until_ready(cache)  # The caller shares out time between the pieces.
            yield None if hidden is None else np.asarray(hidden)[0, : len(piece)]
        memory.tokens, memory.cache, memory.params = text, cache, params

    def ranked(self, params: Any, hidden: np.ndarray, targets: Sequence[int]) -> Ranking:
        """For any number of hidden states but none, with one program."""
        spare = -len(targets) % RANKED_TOKENS
        xs = np.pad(hidden, [(0, spare), (0, 0)]).reshape(-1, RANKED_TOKENS, hidden.shape[1])
        ids = np.pad(np.asarray(targets, np.int32), (0, spare)).reshape(len(xs), -1)
        parts = [
            self.call(rank, params, *part, vocab_size=self._vocab_size)
            for part in zip(xs, ids, strict=True)
        ]
        return jax.tree.map(lambda *each: np.concatenate(each)[: len(targets)], *parts)

    def bucket(self, length: int, steps: int = 1) -> int:
        """Round up to one of `steps` sizes between a power of two and the next."""
        unit = max(SMALLEST_BUCKET, (1 << (length - 1).bit_length()) // (2 * steps))
        return min(-(-max(length, 1) // unit) * unit, self._model.config.context)

    def call(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        donate: str | None = None,
        **static: int,
    ) -> Any:
        """Like `jit`, but with the compiler's time known, to keep it out of the speed."""
        leaves, structure = jax.tree.flatten(arguments)
        key = function, structure, *((x.shape, x.dtype) for x in leaves), *static.values()
        if key not in self._programs:
            began = time.perf_counter()
            bound = functools.partial(function, self._model, **static)
            with jax.set_mesh(self._mesh) if self._mesh else contextlib.nullcontext():
                program = jax.jit(_settled(bound), donate_argnames=donate)
                self._programs[key] = program.lower(*arguments).compile()
            self._compile_seconds += time.perf_counter() - began
        return self._programs[key](*arguments)

    def _clock(self) -> float:
        return time.perf_counter() - self._compile_seconds


def _settled(function: functools.partial[Any]) -> Callable[..., Any]:
    """On a mesh, each program leaves the cache split by rows and heads, and the rest whole."""

    @functools.wraps(function)
    def settled(*arguments: Any) -> Any:
        results = function(*arguments)
        return jax.tree.map(lambda x: constrain(x, HEADS if x.ndim == 4 else WHOLE), results)

    settled.__name__ = function.func.__name__
    return settled


def _only(_: Model, state: State, rows: jax.Array) -> State:
    return jax.tree.map(lambda x: x[rows], state)


def _resized(_: Model, cache: Any, slots: int) -> Any:
    """Each token reads every slot, so the cache is kept little larger than the text."""
    return resized(cache, slots)
