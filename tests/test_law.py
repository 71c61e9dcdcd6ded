import itertools

import numpy as np
import pytest

from gptjax.errors import UserError
from gptjax.sweeps.law import Law, fit_law

CHINCHILLA = Law(1.69, 406.4, 410.7, 0.34, 0.28)
N, D = np.array([*itertools.product(np.geomspace(1e7, 1e9, 4), np.geomspace(1e8, 1e10, 4))]).T


def losses(law, noise=0.0, seed=0):
    exact = law.E + law.A * N**-law.alpha + law.B * D**-law.beta
    return exact * (1 + noise * np.random.default_rng(seed).normal(size=len(N)))


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("gptjax.sweeps.law.RESAMPLES", 40)


@pytest.mark.parametrize(
    "law", [CHINCHILLA, Law(0.9, 3e4, 2e6, 0.6, 0.75), Law(0, 6, 9, 0.07, 0.1)]
)
def test_exact_losses_give_back_their_law(law):
    assert fit_law(N, D, losses(law)).law == pytest.approx(law, rel=5e-3, abs=5e-3)


def test_the_best_size_is_the_lowest_point_of_the_budget():
    sizes = np.geomspace(1e6, 1e12, 20_001)
    along = CHINCHILLA.loss(sizes, 1e21 / 6 / sizes)
    assert CHINCHILLA.best_size(1e21) == pytest.approx(sizes[along.argmin()], rel=1e-3)
    assert CHINCHILLA.best_loss(1e21) == pytest.approx(along.min())


def test_intervals_hold_the_truth_about_as_often_as_they_say():
    fits = [fit_law(N, D, losses(CHINCHILLA, 0.003, seed)) for seed in range(60, 100)]
    exponents = np.array([fit.law[3:] for fit in fits])
    assert np.abs(exponents - [0.34, 0.28]).max() < 0.05
    low, high = np.array([fit.interval(lambda law: law.best_size(1e21)) for fit in fits]).T
    best = CHINCHILLA.best_size(1e21)
    assert 29 <= ((low < best) & (best < high)).sum() < 40 and np.median(high / low) < 2


@pytest.mark.parametrize(
    ("kept", "loss", "message"),
    [
        (N < 1e8, losses(CHINCHILLA), "3 model sizes .* there are 2"),
        (D > 1e9, losses(CHINCHILLA), "3 token budgets"),
        (np.arange(16) % 3 == 0, losses(CHINCHILLA), "8 pairs"),
        (..., losses(CHINCHILLA, 0.05), "from the best law"),
        (..., losses(CHINCHILLA._replace(A=0), 0.002), "not fall with the number of parameters"),
        (..., losses(CHINCHILLA._replace(B=-20)), "number of tokens"),
        (..., losses(Law(1.69, 15, 25, 0.3, 0.3), 0.008), "any power of compute"),
        (..., losses(CHINCHILLA) * np.nan, "above 0"),
    ],
)
def test_points_that_cannot_tell_are_refused(kept, loss, message):
    with pytest.raises(UserError, match=message):
        fit_law(N[kept], D[kept], loss[kept])


def test_sizes_that_move_with_the_tokens_are_refused():
    sizes = np.geomspace(1e6, 1e9, 10)
    with pytest.raises(UserError, match="change together"):
        fit_law(sizes, 20 * sizes, CHINCHILLA.loss(sizes, 20 * sizes))
