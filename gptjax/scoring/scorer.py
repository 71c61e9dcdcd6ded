"""Running packed requests on all the devices."""

import collections
import functools
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Float, Int

from gptjax.architectures import Model
from gptjax.baselines.ngram import Ngram
from gptjax.errors import NOT_FINITE, NotFiniteError, require
from gptjax.mesh import ROWS, WHOLE, batch_shards, constrain, put
from gptjax.model import GPT
from gptjax.products import dot_rows, slice_rows
from gptjax.progress import Bar
from gptjax.scoring.answers import read
from gptjax.scoring.packing import Batch, Ids, Request, pack, sliding_windows

# Tokens in a device's batch, and ids in a block of the vocabulary.
CPU_SIZES = 1024, 512
ACCELERATOR_SIZES = 8192, 8192

log = logging.getLogger(__name__)


class Scores(NamedTuple):
    log_p: np.ndarray
    """Of each request's whole continuation, in nats."""
    is_greedy: np.ndarray
    """Whether every token of it was the model's first choice."""


class Scorer:
    def __init__(
        self, model: Model, params: Any, mesh: Mesh, length: int, quiet: bool = False
    ) -> None:
        """The model reads at most `length` tokens at once. `params` already lie on `mesh`."""
        self.length = length
        self._model = model.clone(kernel="plain")  # The fused kernels take no mask of our making.
        self._mesh, self._quiet = mesh, quiet
        self._params, self._shards = params, batch_shards(mesh)
        on_cpu = mesh.devices.flat[0].platform == "cpu"
        self._batch_tokens, self._block = CPU_SIZES if on_cpu else ACCELERATOR_SIZES

    def score(self, requests: Sequence[Request], wants_greedy: bool = True) -> Scores:
        lengths = [len(request.continuation) for request in requests]
        require(
            max(lengths, default=0) <= self.length,
            f"An answer of {max(lengths, default=0)} tokens exceeds the context of {self.length}.",
        )
        cut = sum(len(context) + len(answer) > self.length + 1 for context, answer in requests)
        if cut:
            log.warning(f"{cut:,} prompts lose their start, to fit {self.length} tokens.")
        log_p, misses, done = np.zeros(len(requests)), np.zeros(len(requests), int), 0
        running: collections.deque[tuple[np.ndarray, Any]] = collections.deque()
        shares = isinstance(self._model, GPT)
        batches = pack(requests, self.length, self._batch_tokens, self._shards, shares)
        with Bar(sum(lengths), visible=not self._quiet) as bar:
            while (batch := next(batches, None)) or running:
                if batch:
                    running.append((batch.owners, self._launch(batch, wants_greedy)))
                if len(running) > 1 or not batch:  # One batch runs while the next is laid out.
                    owners, result = running.popleft()
                    log_ps, is_best = (np.asarray(x)[: len(owners)] for x in result)
                    if not np.isfinite(log_ps).all():
                        raise NotFiniteError(NOT_FINITE)
                    np.add.at(log_p, owners, log_ps)
                    np.add.at(misses, owners, ~is_best)
                    done += len(owners)
                    bar.count(done, "tokens scored")
        return Scores(log_p, misses == 0)

    def documents(
        self, start: Ids, documents: Iterable[Ids], stride: int, size: int
    ) -> dict[str, float]:
        """Score every token of documents that hold `size` bytes in all."""
        windows = [w for d in documents for w in sliding_windows(start, d, self.length, stride)]
        nats = -float(self.score(windows, wants_greedy=False).log_p.sum())
        tokens = sum(len(window.continuation) for window in windows)
        return {"loss": nats / tokens, "bits_per_byte": nats / math.log(2) / size, "tokens": tokens}

    def _launch(self, batch: Batch, wants_greedy: bool) -> tuple[Array, Array]:
        # The head runs only where there is a token to score, in few sizes so as to compile little.
        multiple = -(-batch.tokens.size // (8 * self._shards)) * self._shards
        scored = [np.pad(x, (0, -len(x) % multiple)) for x in (batch.sources, batch.targets)]
        arrays = [put(x, NamedSharding(self._mesh, ROWS)) for x in [*batch[:3], *scored]]
        with jax.set_mesh(self._mesh):
            hidden = _hidden(self._model, self._params, *arrays[:3])
            if isinstance(self._model, Ngram):
                return _looked_up(self._model, wants_greedy, self._params, hidden, *arrays[3:])
            return _log_probabilities(self._model, self._block, self._params, hidden, *arrays[3:])


@functools.partial(jax.jit, static_argnums=0)
def _hidden(model: Model, params: Any, tokens: Array, positions: Array, ends: Array) -> Array:
    return read(model.bind({"params": params}), tokens, positions, ends)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _looked_up(
    model: Ngram, wants_greedy: bool, params: Any, hidden: Array, sources: Array, targets: Array
) -> tuple[Array, Array]:
    """One token's probability needs no other's, but the first choice needs them all."""
    x, bound = hidden.reshape(-1, hidden.shape[-1])[sources], model.bind({"params": params})
    is_best = jnp.zeros(len(x), bool)
    if wants_greedy:
        is_best = targets == jax.lax.map(lambda row: bound.unembed(row).argmax(), x, batch_size=16)
    return constrain(bound.log_p(x, targets), WHOLE), constrain(is_best, WHOLE)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _log_probabilities(
    model: Model,
    block: int,
    params: Any,
    hidden: Float[Array, "batch time width"],
    sources: Int[Array, " scored"],
    targets: Int[Array, " scored"],
) -> tuple[Float[Array, " scored"], Bool[Array, " scored"]]:
    """Goes through the vocabulary in blocks, so that the logits stay in the processor's cache."""
    x = hidden.reshape(-1, hidden.shape[-1])[sources]
    table = model.bind({"params": params}).unembedding()
    vocab = model.config.vocab_size
    size = min(block, vocab)

    def one_block(first: Array) -> tuple[Array, Array, Array]:
        start = jnp.minimum(first, vocab - size)  # The last block overlaps the one before.
        logits = dot_rows(x, slice_rows(table, start, size), model.dtype)
        logits = jnp.where(start + jnp.arange(size) >= first, logits, -jnp.inf)
        target = logits[jnp.arange(len(x)), jnp.clip(targets - start, 0, size - 1)]
        return jax.nn.logsumexp(logits, axis=-1), logits.max(axis=-1), target

    log_totals, bests, candidates = jax.lax.map(one_block, jnp.arange(0, vocab, size))
    target = candidates[targets // size, jnp.arange(len(x))]
    log_p, is_best = target - jax.nn.logsumexp(log_totals, axis=0), target == bests.max(axis=0)
    return constrain(log_p, WHOLE), constrain(is_best, WHOLE)  # Every process reads them.
