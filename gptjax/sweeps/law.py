"""The scaling law L(N, D) = E + A / N^alpha + B / D^beta, of Hoffmann et al. (2022).

N is the number of parameters and D of training tokens. Training costs about 6 N D FLOPs.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, stats

from gptjax.errors import require

EXPONENTS = 0.02, 2.0  # Published fits have 0.05 to 0.8.
FEWEST_VALUES, FEWEST_POINTS, SMALLEST_SPAN = 3, 8, 4
MOST_CORRELATION = 0.9
WORST_MISFIT = 0.02
WIDEST_SHARE = 0.4  # For the interval of the power of compute that the best size grows with.
RESAMPLES, CONFIDENCE = 300, 0.9


class Law(NamedTuple):
    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    @property
    def growth(self) -> float:
        """The best size goes as compute to this power."""
        return self.beta / (self.alpha + self.beta)

    def best_size(self, flops: Any) -> Any:
        """Where the slope of the loss along 6 N D = flops is zero."""
        ratio = self.alpha * self.A / (self.beta * self.B)
        return ratio ** (1 / (self.alpha + self.beta)) * (flops / 6) ** self.growth

    def best_tokens(self, flops: Any) -> Any:
        return flops / 6 / self.best_size(flops)

    def best_loss(self, flops: Any) -> Any:
        return self.loss(self.best_size(flops), self.best_tokens(flops))


@dataclasses.dataclass(frozen=True)
class Fit:
    law: Law
    misfit: float
    """The root mean square of the relative errors."""
    resampled: list[Law]
    points: np.ndarray
    """A row each of parameters, tokens and losses."""

    def interval(self, quantity: Callable[[Law], Any]) -> np.ndarray:
        """The lower and upper end. It allows for scatter, but not for the law's being wrong."""
        tail = (1 - CONFIDENCE) / 2
        return np.quantile([quantity(law) for law in self.resampled], [tail, 1 - tail], axis=0)


def fit_law(parameters: ArrayLike, tokens: ArrayLike, losses: ArrayLike) -> Fit:
    """Least squares on the relative errors. Raises, with the reason, if the points cannot tell."""
    require(
        np.ndim(losses) == 1 and np.shape(parameters) == np.shape(tokens) == np.shape(losses),
        "Give as many sizes and token counts as losses.",
    )
    n, d, loss = points = np.array([parameters, tokens, losses], float)
    require(np.isfinite(points).all() and (points > 0).all(), "Every number must be above 0.")
    _require_spread(n, d)
    law = _fitted(n, d, loss)
    errors = law.loss(n, d) / loss - 1
    misfit = float(np.sqrt(np.mean(errors**2)))
    require(
        misfit <= WORST_MISFIT,
        f"The losses lie {misfit:.1%} from the best law, on average. Tune optim.lr, or train for "
        "longer.",
    )
    for term, exponent, things in (
        (law.A / n**law.alpha, law.alpha, "parameters"),
        (law.B / d**law.beta, law.beta, "tokens"),
    ):
        require(
            np.ptp(term) / loss.mean() > max(3 * misfit, 1e-6),
            f"The loss does not fall with the number of {things} by more than it scatters.",
        )
        require(
            1.01 * EXPONENTS[0] < exponent < 0.99 * EXPONENTS[1],
            f"The loss does not fall as a power of the number of {things}.",
        )
    fit = Fit(law, misfit, _resampled(law, n, d, errors), points)
    low, high = fit.interval(lambda law: law.growth)
    require(
        high - low <= WIDEST_SHARE,
        f"The best size might grow as any power of compute from {low:.2f} to {high:.2f}. Add "
        "seeds, or widen the grid.",
    )
    return fit


def _require_spread(n: np.ndarray, d: np.ndarray) -> None:
    for values, things in ((n, "model sizes"), (d, "token budgets")):
        count, span = len({*values}), values.max(initial=1) / values.min(initial=np.inf)
        require(
            count >= FEWEST_VALUES and span >= SMALLEST_SPAN,
            f"It takes {FEWEST_VALUES} {things} that span a factor of {SMALLEST_SPAN}, and there "
            f"are {count} that span {span:.1f}.",
        )
    count = len({*zip(n, d, strict=True)})
    require(
        count >= FEWEST_POINTS,
        f"It takes {FEWEST_POINTS} pairs of size and budget, and there are {count}.",
    )
    require(
        abs(np.corrcoef(np.log(n), np.log(d))[0, 1]) <= MOST_CORRELATION,
        "Size and tokens change together, so their effects cannot be told apart.",
    )


def _fitted(n: np.ndarray, d: np.ndarray, loss: np.ndarray, near: Law | None = None) -> Law:
    """Given the exponents, the law is linear in E, A and B. So only they are searched for."""

    def with_exponents(alpha: float, beta: float) -> Law:
        terms = np.stack([np.ones_like(n), (n.min() / n) ** alpha, (d.min() / d) ** beta], axis=1)
        e, a, b = optimize.nnls(terms / loss[:, None], np.ones_like(loss))[0]
        a, b = max(a, 1e-12) * n.min() ** alpha, max(b, 1e-12) * d.min() ** beta
        return Law._make(map(float, (e, a, b, alpha, beta)))

    def errors(exponents: Any) -> np.ndarray:
        return with_exponents(*exponents).loss(n, d) / loss - 1

    starts = [near[3:]] if near else itertools.product(np.geomspace(0.03, 1.5, 12), repeat=2)
    start = min(starts, key=lambda exponents: np.square(errors(exponents)).sum())
    return with_exponents(*optimize.least_squares(errors, start, bounds=EXPONENTS, gtol=1e-12).x)


def _resampled(law: Law, n: np.ndarray, d: np.ndarray, errors: np.ndarray) -> list[Law]:
    """Fits to the law's own losses, with noise like that of the runs.

    So few errors tell its size only roughly, so each fit draws a size too, as in Student's t.
    """
    random, freedom = np.random.default_rng(0), len(errors) - len(law)
    variances = np.square(errors).sum() / stats.chi2.rvs(
        freedom, size=RESAMPLES, random_state=random
    )
    noises = np.sqrt(variances)[:, None] * random.normal(size=(RESAMPLES, len(errors)))
    return [_fitted(n, d, law.loss(n, d) * np.exp(noise), law) for noise in noises]
