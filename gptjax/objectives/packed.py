"""What the objectives that learn from chats have in common."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from gptjax.config import Config
from gptjax.data.batches import shuffled
from gptjax.data.examples import Examples
from gptjax.data.rows import Example, Rows, lay_out, pack
from gptjax.mesh import own_rows
from gptjax.model import GPT
from gptjax.objectives import Params, new_weights

VALIDATION_TOKENS = 1024  # On each device at once.


@dataclasses.dataclass(frozen=True)
class OnChats:
    model: GPT
    examples: Examples
    config: Config

    def init(self, key: jax.Array) -> Params:
        return new_weights(self.model, key)

    def frozen(self) -> None:
        return None

    def batch(self, step: int) -> Rows:
        """The rows are packed once, and come in a new order in each epoch."""
        size, rows, train = self.config.train.batch_size, self.examples.rows, self.examples.train
        chosen = shuffled(len(rows), self.config.seed, step * size + own_rows(size))
        return lay_out([[train[i] for i in rows[row]] for row in chosen], self.config.window)

    @functools.cached_property
    def val_rows(self) -> Rows:
        return self.packed(self.examples.val)

    @property
    def rows_at_once(self) -> int:
        return self.config.train.micro_batch_size or max(1, VALIDATION_TOKENS // self.config.window)

    def packed(self, examples: Sequence[Example]) -> Rows:
        rows = pack(examples, range(len(examples)), self.config.window)
        return lay_out([[examples[i] for i in row] for row in rows], self.config.window)


def mean(values: np.ndarray) -> float:
    return float(np.mean(values, dtype=np.float64))
