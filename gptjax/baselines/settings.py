"""What the baselines need to know besides `GPTConfig`'s width, depth and context."""

import dataclasses
from typing import Literal

from gptjax.errors import require, require_positive, require_types


@dataclasses.dataclass(frozen=True)
class NgramConfig:
    """For --config=ngram."""

    order: int = 5
    """Tokens in the longest sequence that is counted: the one to predict, and those before it."""
    smoothing: Literal["kneser_ney", "add_one"] = "kneser_ney"
    """How sequences that were never seen get a probability."""
    discount: float | None = None
    """What Kneser-Ney takes from each count. None: estimated for each order."""

    def __post_init__(self) -> None:
        require_types(self, "ngram")
        require_positive(self, "ngram", "order")
        require(
            self.discount is None or 0 < self.discount < 1,
            f"ngram.discount must be above 0 and below 1, not {self.discount}.",
        )


@dataclasses.dataclass(frozen=True)
class NplmConfig:
    """For --config=nplm. The hidden layer has model.n_embd units."""

    window: int = 5
    """How many tokens it predicts the next one from."""
    features: int = 64
    """The width of each token's vector."""

    def __post_init__(self) -> None:
        require_types(self, "nplm")
        require_positive(self, "nplm", "window", "features")
