"""Which rows of a sweep a scaling law is fitted to, and what it then says."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

from gptjax.errors import UserError, require
from gptjax.sweeps.law import CONFIDENCE, Fit, Law, fit_law
from gptjax.sweeps.table import Row, grouped, label, without

SCALES = """model.n_layer model.n_embd model.n_head model.n_kv_head model.n_hidden model.head_dim
nplm.features train.steps train.batch_size""".split()
MOST_EPOCHS = 4  # Past this, repeated tokens are worth much less than new ones.
USUAL_REACH = 4

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Scaling:
    """Of runs that differ only in size and tokens."""

    name: str
    budget: float
    """In FLOPs."""
    fit: Fit | None
    why_not: str = ""

    def estimates(self) -> dict[str, tuple[float, ...]]:
        """Each with the two ends of its interval."""
        fit, budget = self.fit, self.budget
        assert fit
        quantities: dict[str, Callable[[Law], float]] = {
            "alpha": lambda law: law.alpha,
            "beta": lambda law: law.beta,
            "best_parameters": lambda law: law.best_size(budget),
            "best_tokens": lambda law: law.best_tokens(budget),
            "best_loss": lambda law: law.best_loss(budget),
        }
        return {name: (of(fit.law), *fit.interval(of).tolist()) for name, of in quantities.items()}

    def as_dict(self) -> dict[str, Any]:
        if not self.fit:
            return {"name": self.name, "why_not": self.why_not}
        facts = {"name": self.name, "budget": self.budget, "misfit": self.fit.misfit}
        return facts | self.fit.law._asdict() | self.estimates()

    def __str__(self) -> str:
        where = f" for {self.name}" if self.name else ""
        if not self.fit:
            return f"The runs{where} cannot support a scaling law. {self.why_not}"
        (e, a, b, alpha, beta), (n, d, _) = self.fit.law, self.fit.points
        lines = [
            f"L(N, D) = {e:.3f} + {a:.4g} / N^{alpha:.3f} + {b:.4g} / D^{beta:.3f}{where}",
            f"It fits {len(n)} points to {self.fit.misfit:.2%}. With {CONFIDENCE:.0%} intervals, "
            f"and for {self.budget:.3g} FLOPs, {self.budget / (6 * n * d).max():.3g} times the "
            "largest run:",
        ]
        for name, values in self.estimates().items():
            value, low, high = (f"{x:,.{0 if values[0] > 100 else 3}f}" for x in values)
            lines.append(f"  {name:17}{value} ({low} to {high})")
        return "\n".join(lines)


def scalings_of(rows: list[Row], tuned: Sequence[str], budget: float | None) -> list[Scaling]:
    """One for each family of rows in which both the size and the tokens vary."""

    def family(row: Row) -> dict[str, Any]:
        return without(row.settings, [*SCALES, *tuned])

    rows = [row for row in rows if row.average("tokens")]
    families = [*filter(_varies_both, grouped(rows, family))]
    has_budgets = any("train.steps" in row.settings for row in rows)
    if not families and has_budgets and _varies_both(rows):
        keys = ",".join(dict.fromkeys(key for row in rows for key in family(row)))
        cure = f"The rows also differ in {keys}. If they still belong together, add --tune={keys}."
        return [Scaling("", 0, None, cure)]
    return [_scaling(label(rows, family(members[0])), members, budget) for members in families]


def _varies_both(rows: list[Row]) -> bool:
    return all(len({row.average(name) for row in rows}) > 1 for name in ("parameters", "tokens"))


def _scaling(name: str, rows: list[Row], budget: float | None) -> Scaling:
    sizes: Any = [[*map(row.average, ("parameters", "tokens", "epochs")), row.mean] for row in rows]
    points = [(n, d, loss) for n, d, epochs, loss in sizes if epochs <= MOST_EPOCHS]
    if left_out := len(rows) - len(points):
        log.warning(f"The law leaves out {left_out} rows of over {MOST_EPOCHS} epochs.")
    try:
        require(
            points and len({row.runs[0].fingerprint for row in rows}) == 1,
            f"It takes runs of at most {MOST_EPOCHS} epochs, all on the same tokens.",
        )
        fit = fit_law(*zip(*points, strict=True))
    except UserError as error:
        return Scaling(name, 0, None, str(error))
    budget = budget or USUAL_REACH * max(6 * n * d for n, d, _ in points)
    _, tokens, epochs, _ = sizes[0]
    if (needed := fit.law.best_tokens(budget) / tokens * epochs) > MOST_EPOCHS:
        log.warning(
            f"The budget's tokens are {needed:,.0f} epochs of this text. It needs more text."
        )
    return Scaling(name, budget, fit)
