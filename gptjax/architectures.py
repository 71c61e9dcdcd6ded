"""From `Config.architecture` to a Linen module."""

from pathlib import Path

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
