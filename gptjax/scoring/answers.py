"""What a model makes of packed rows: its answers' log probabilities, or a reward model's scores."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float

from gptjax.architectures import Model
from gptjax.data.rows import Rows
from gptjax.mesh import ROWS, WHOLE, batch_shards, constrain, put
from gptjax.model import GPT
from gptjax.scoring.log_probs import log_probs

PerTarget = Float[Array, "row target"]
SCORE = "score"
"""The parameters that a reward model has besides the GPT's."""


def read(model: Model, tokens: Any, positions: Any, ends: Any) -> Array:
    """The hidden states of packed rows, by a model that is bound to its parameters."""
    slots = jnp.arange(tokens.shape[1])
    visible = slots[:, None] < jnp.maximum(ends, slots + 1)[:, None]
    return model.hidden(tokens, positions, visible)[0]


def answer_log_probs(
    model: GPT,
    params: Any,
    rows: Rows,
    dropout_key: Array | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
) -> PerTarget:
    """Among the first `vocab_size` ids."""
    bound, x = _at_sources(model, params, rows, dropout_key)
    table = bound.unembedding()[:vocab_size]
    targets, is_scored = jnp.asarray(rows.targets), jnp.asarray(rows.is_scored)
    return log_probs(x / temperature, table, targets, is_scored, model.dtype)


def rewards(model: GPT, params: Any, rows: Rows, dropout_key: Array | None = None) -> PerTarget:
    _, x = _at_sources(model, params, rows, dropout_key)
    return jnp.where(rows.is_scored, (x * params[SCORE]["weight"]).sum(axis=-1), 0)


def _at_sources(model: GPT, params: Any, rows: Rows, key: Array | None) -> tuple[GPT, Array]:
    # The fused kernels take no mask of our making.
    rngs = {} if key is None else {"dropout": key}
    bound = model.clone(kernel="plain").bind({"params": params}, rngs=rngs)
    x = read(bound, rows.tokens, rows.positions, rows.ends)
    return bound, jnp.take_along_axis(x, jnp.asarray(rows.sources)[..., None], axis=1)


class RowRunner:
    """Runs `function(weights, rows)` on any number of rows, in batches of one shape."""

    def __init__(self, function: Callable[[Any, Rows], Array], rows_per_device: int) -> None:
        self._rows_per_device = rows_per_device
        self._program = jax.jit(lambda weights, rows: constrain(function(weights, rows), WHOLE))

    def __call__(self, weights: Any, rows: Rows, mesh: Mesh) -> np.ndarray:
        count, size = len(rows.tokens), self._rows_per_device * batch_shards(mesh)
        filled = jax.tree.map(lambda x: np.pad(x, [(0, -count % size), (0, 0)]), rows)

        def placed(first: int) -> Rows:
            by_row = NamedSharding(mesh, ROWS)
            return jax.tree.map(lambda x: put(x[first : first + size], by_row), filled)

        with jax.set_mesh(mesh):
            results = [self._program(weights, placed(first)) for first in range(0, count, size)]
        return np.concatenate(jax.device_get(results))[:count]
