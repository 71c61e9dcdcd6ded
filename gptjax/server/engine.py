"""The one thread that runs the model: it reads new prompts and decodes a chunk, by turns."""

import collections
import ctypes
import dataclasses
import functools
import logging
import platform
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from gptjax.errors import UserError, first_line, is_out_of_memory
from gptjax.generation.continuation import Continuation
from gptjax.generation.decoder import Memory
from gptjax.generation.open_batch import OpenBatch
from gptjax.generation.ranking import Ranking
from gptjax.generation.sampling import Options
from gptjax.generation.steps import CHUNK
from gptjax.language_model import LanguageModel
from gptjax.server.choice import Choice, Piece
from gptjax.server.refusal import Refusal

MAX_WAITING = 256
READ_TOKENS = 128
CHUNK_SECONDS = 0.1  # A newcomer waits for the chunk under way.
READING_SECONDS = 0.25  # The longest that answers pause for other requests' prompts.
SHUTTING_DOWN = 503, "The server is shutting down."

log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Order:
    """One request. It is delivered pieces until all its choices have ended, or one refusal."""

    choices: list[Choice]
    deliver: Callable[[Piece | Refusal], None]
    is_cancelled: bool = False


class Engine:
    def __init__(self, lm: LanguageModel, batch_size: int) -> None:
        self._lm, self._batch_size, self._params = lm, batch_size, lm.arranged_params
        self._batch = OpenBatch(lm.decoder, self._params, Continuation.finished(lm.tokenizer))
        self._rank = functools.partial(lm.decoder.ranked, self._params)
        self._read = functools.partial(lm.decoder.read, self._params, widest=READ_TOKENS)
        self._last_prompt = Memory()
        self._running: dict[Continuation, tuple[Order, Choice]] = {}
        self._waiting: collections.deque[tuple[Order, Choice]] = collections.deque()
        self._changed = threading.Condition()  # Guards `_waiting`, which other threads add to.
        self._is_stopped = False
        self._decoded_at, self._seconds_per_token = 0.0, CHUNK_SECONDS
        self._thread = threading.Thread(target=self._work, name="gptjax-engine", daemon=True)

    def start(self) -> None:
        """First compiles every size of batch for short texts, so that no client waits for those."""
        eot, context = self._lm.tokenizer.eot_id, self._lm.model.config.context
        collections.deque(self._read([eot] * min(READ_TOKENS, context - 1), Memory()))
        prompt = [eot] * min(2, context)
        for row in self._lm.continuations([prompt] * self._batch_size, Options(max_new_tokens=1)):
            collections.deque(self._read(prompt[:-1], self._last_prompt))
            self._batch.join(row, self._last_prompt.cache or ())
            if (len(self._batch) - 1).bit_count() <= 1:  # The first of each size.
                self._batch.advance(1)
        self._batch.clear()
        self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()
        self._thread.join()

    def submit(self, order: Order) -> None:
        with self._changed:
            if self._is_stopped:
                raise Refusal(*SHUTTING_DOWN)
            if len(self._waiting) + len(order.choices) > MAX_WAITING:
                message = f"The queue of {MAX_WAITING} answers is full. Try again soon."
                raise Refusal(429, message, code="rate_limit_exceeded")
            self._waiting.extend((order, choice) for choice in order.choices)
            self._changed.notify()

    def cancel(self, order: Order) -> None:
        """Its places in the queue are free at once, and those in the batch after this chunk."""
        with self._changed:
            order.is_cancelled = True
            self._waiting = collections.deque(x for x in self._waiting if x[0] is not order)

    def load(self) -> dict[str, int]:
        with self._changed:
            return {"running": len(self._running), "waiting": len(self._waiting)}

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._running or self._is_stopped)
                if self._is_stopped:
                    break
                newcomer = None
                if self._waiting and len(self._running) < self._batch_size:
                    newcomer = self._waiting.popleft()
                    self._running[newcomer[1].row] = newcomer
            try:
                if newcomer:
                    self._admit(*newcomer)
                else:
                    self._decode()
            except Exception as error:  # The cache may be lost, but the next request needs none.
                under_way = [*self._running.values(), *filter(None, [newcomer])]
                self._fail([order for order, _ in under_way], _explained(error))
            self._drop_ended()
            if not (self._running or self._waiting):
                _give_back_memory()
        orders = [order for order, _ in (*self._running.values(), *self._waiting)]
        self._fail(orders, Refusal(*SHUTTING_DOWN))

    def _admit(self, order: Order, choice: Choice) -> None:
        hidden, row, memory = [], choice.row, self._last_prompt
        for part in self._read(row.tokens[:-1], memory, choice.scores_prompt):
            if order.is_cancelled or self._is_stopped:
                return
            hidden += [] if part is None else [part]
            self._decode_if_due()
        self._tell(order, functools.partial(choice.begin, hidden, self._rank))
        if not row.finish_reason:
            self._batch.join(row, memory.cache or ())
        self._decode_if_due()

    def _decode_if_due(self) -> None:
        if time.perf_counter() > self._decoded_at + READING_SECONDS:
            self._decode()

    def _decode(self) -> None:
        self._drop_ended()
        if not self._batch:
            return
        began = time.perf_counter()
        is_anyone_new = any(row.generated == 0 for row in self._batch)
        usual = min(CHUNK, max(1, round(CHUNK_SECONDS / self._seconds_per_token)))
        drawn = self._batch.advance(1 if is_anyone_new else usual)
        rankings = self._rankings(drawn)
        for row, (tokens, _) in drawn.items():
            order, choice = self._running[row]
            self._tell(order, functools.partial(choice.add, tokens, rankings.get(row)))
        self._decoded_at = time.perf_counter()
        self._seconds_per_token = (self._decoded_at - began) / len(tokens)

    def _rankings(self, drawn: dict[Continuation, Any]) -> dict[Continuation, Ranking]:
        """For the rows that want probabilities, all together: each call reads the whole head."""
        if not (rows := [row for row in drawn if self._running[row][1].top is not None]):
            return {}
        tokens, hidden = (np.array(x) for x in zip(*map(drawn.get, rows), strict=True))
        ranking = self._rank(np.concatenate(hidden[:, : tokens.shape[1]]), tokens.ravel().tolist())
        by_row = zip(*(np.split(x, len(rows)) for x in ranking), strict=True)
        return dict(zip(rows, map(Ranking._make, by_row), strict=True))

    def _tell(self, order: Order, make_piece: Callable[[], Piece]) -> None:
        try:
            piece = make_piece()
        except UserError as error:  # One row's NaN does not reach its neighbours.
            self._last_prompt = Memory()  # Nor may it stay in a slot that the next prompt masks.
            return self._fail([order], _explained(error))
        if piece.text or piece.scored or piece.finish_reason:
            order.deliver(piece)

    def _fail(self, orders: list[Order], refusal: Refusal) -> None:
        for order in orders:
            if not order.is_cancelled:
                self.cancel(order)
                order.deliver(refusal)

    def _drop_ended(self) -> None:
        for row, (order, _) in [*self._running.items()]:
            if order.is_cancelled:
                row.abandon()
            if row.finish_reason:
                del self._running[row]
        if not self._batch:
            self._batch.clear()


def _give_back_memory() -> None:
    """Caches of many sizes leave holes in glibc's heap, which it would keep for ever."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _explained(error: Exception) -> Refusal:
    if is_out_of_memory(error):
        message = "The device ran out of memory. Serve with a lower --batch_size or --context."
        log.error(message)
        return Refusal(503, message)
    log.error(f"A request failed: {first_line(error)}")
    return Refusal(500, str(error) if isinstance(error, UserError) else "The model failed.")
