"""From `Config.architecture` to a Linen module."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gptjax.baselines.ngram import Ngram
from gptjax.baselines.nplm import Nplm
from gptjax.baselines.recurrent import CELLS, Recurrent
from gptjax.config import Config, run_file
from gptjax.errors import require
from gptjax.model import GPT
from gptjax.sequence_model import SequenceModel

Model = GPT | SequenceModel


def build_model(config: Config, dtype: DTypeLike = jnp.float32) -> Model:
    """A name of the form FILE.py:CLASS runs that file, so it must come from the user."""
    match name := config.architecture:
        case "gpt":
            return GPT(config.model, dtype)
        case "ngram":
            return Ngram(config.model, dtype, settings=config.ngram)
        case "nplm":
            return Nplm(config.model, dtype, settings=config.nplm)
        case _ if name in CELLS:
            return Recurrent(config.model, dtype, cell=name)
    return _own_class(name)(config.model, dtype)


def require_one_way_reading(config: Config) -> None:
    """A module that saw ahead would get a splendid loss, and one that looked back by itself would
    be sampled without its history. Either reads a text otherwise than token by token."""
    length = min(8, config.model.context)
    model: Any = build_model(config.changed({"model.vocab_size": 2 * length}))
    tokens, key = jnp.arange(2 * length).reshape(2, length), jax.random.key(0)

    @jax.jit
    def both_ways() -> tuple[jax.Array, jax.Array]:
        def stirred(x: jax.Array) -> jax.Array:  # Weights that start as zeros would hide a path.
            return x + 0.02 * jax.random.normal(key, x.shape)

        variables = {"params": jax.tree.map(stirred, model.init(key, tokens)["params"])}

        def next_token(cache: Any, at: jax.Array) -> tuple[Any, jax.Array]:
            logits, cache = model.apply(variables, tokens[:, at, None], jnp.full((2, 1), at), cache)
            return cache, logits[:, 0]

        _, singly = jax.lax.scan(next_token, model.empty_cache(2, length), jnp.arange(length))
        return model.apply(variables, tokens), singly.swapaxes(0, 1)

    whole, singly = jax.device_get(both_ways())
    require(
        not abs(whole - singly).max() > 1e-3 * abs(whole).max(),
        f"{type(model).__name__} reads a whole text otherwise than one token at a time. "
        "Information may pass from one token to another only through `past`.",
    )


def _own_class(name: str) -> type[SequenceModel]:
    file, _, class_name = name.rpartition(":")
    require((path := Path(file).expanduser()).is_file(), f"There is no file {file}.")
    found = run_file(path).get(class_name, object)
    require(
        isinstance(found, type) and issubclass(found, SequenceModel),
        f"{file} has no class {class_name} that extends gptjax.sequence_model.SequenceModel.",
    )
    require(found.read is not SequenceModel.read, f"{class_name} needs a method `read`.")
    require(
        found.unembed is SequenceModel.unembed,
        f"Training never calls {class_name}.unembed. Change `read` or `unembedding` instead.",
    )
    return found
