"""`gptjax.sweep`: run a grid, and say what it shows."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gptjax.errors import UserError, require
from gptjax.store import is_address
from gptjax.sweeps.grid import Grid, cells
from gptjax.sweeps.law import CONFIDENCE, Fit, Law, fit_law
from gptjax.sweeps.plots import plot_laws, plot_rows
from gptjax.sweeps.running import Runner
from gptjax.sweeps.table import Row, as_text, grouped, label, rows_of

TABLE_PLOT, LAW_PLOT = "sweep.png", "scaling.png"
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


@dataclasses.dataclass(frozen=True)
class Summary:
    metric: str
    rows: list[Row]
    scalings: list[Scaling]
    plots: list[Path]

    def __str__(self) -> str:
        return "\n\n".join([as_text(self.rows, self.metric), *map(str, self.scalings)])


def sweep(
    grid: Grid,
    out: str | Path = "runs/sweep",
    tune: Sequence[str] = (),
    seconds: float | None = None,
    budget: float | None = None,
) -> Summary:
    """Train every combination of the grid's values that `out` does not hold yet.

    The grid's keys are flags of `train`, such as "config", "seed" and "optim.lr". Of rows that
    differ only in the settings to `tune`, the best is kept. With `seconds`, each run gets the
    steps that take that long. `budget` is the FLOPs to find the best size for.
    """
    planned, tune = cells(grid), [tune] if isinstance(tune, str) else tune
    varied = {key for cell in planned for key in cell.labels}
    for key in tune:
        require(
            key in varied - {"seed"}, f"To tune {key}, give it several values. Seeds are averaged."
        )
        require(
            not key.startswith("data.") or key == "data.max_tokens",
            f"Scores on different texts do not compare, so {key} cannot be tuned.",
        )
    for name, value in (("seconds", seconds), ("budget", budget)):
        require(value is None or 0 < value < math.inf, f"{name} must be above 0, not {value}.")
    require(not (seconds and "train.steps" in grid), "Give either seconds or train.steps.")
    require(not is_address(out), "A sweep's --out must be on a disk.")
    folder = Path(out).expanduser().resolve()
    results = Runner(folder, seconds).run(planned)

    finished = [result.metrics for result in results if result.metrics]
    require(finished, "Every run diverged. Try a lower --optim.lr.")
    metric = "val_bpb" if all("val_bpb" in metrics for metrics in finished) else "val_loss"
    rows = rows_of(results, metric, tune)
    scalings = _scalings(rows, tune, budget) if not seconds else []
    if budget and not scalings:
        log.warning("There is no scaling law for the budget: vary a model's size and train.steps.")
    plots = [folder / TABLE_PLOT]
    plot_rows(rows, metric, plots[0])
    if fits := {each.name: (each.fit, each.budget) for each in scalings if each.fit}:
        plots.append(folder / LAW_PLOT)
        plot_laws(fits, metric, plots[1])
    return Summary(metric, rows, scalings, plots)


def _scalings(rows: list[Row], tuned: Sequence[str], budget: float | None) -> list[Scaling]:
    """A law for each family of rows in which both the size and the tokens vary."""

    def family(row: Row) -> dict[str, Any]:
        return {key: x for key, x in row.settings.items() if key not in (*SCALES, *tuned)}

    found = []
    for members in grouped([row for row in rows if row.average("tokens")], family):
        n, d = ({row.average(name) for row in members} for name in ("parameters", "tokens"))
        if len(n) == 1 or len(d) == 1:
            continue
        name, fresh = label(rows, family(members[0])), [*filter(_is_fresh, members)]
        if len(fresh) < len(members):
            left_out = len(members) - len(fresh)
            log.warning(f"The law leaves out {left_out} rows of over {MOST_EPOCHS} epochs.")
        points = [[row.average("parameters"), row.average("tokens"), row.mean] for row in fresh]
        try:
            require(
                len({row.runs[0].fingerprint for row in fresh}) == 1,
                f"It takes runs of at most {MOST_EPOCHS} epochs, all on the same tokens.",
            )
            fit = fit_law(*zip(*points, strict=True))
            largest = 6 * float((fit.points[0] * fit.points[1]).max())
            found.append(Scaling(name, budget or USUAL_REACH * largest, fit))
        except UserError as error:
            found.append(Scaling(name, budget or 0, None, str(error)))
    return found


def _is_fresh(row: Row) -> bool:
    return (row.average("epochs") or 0) <= MOST_EPOCHS
