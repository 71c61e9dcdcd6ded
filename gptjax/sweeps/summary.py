"""`gptjax.sweep`: run a grid, and say what it shows."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path

from gptjax.errors import require
from gptjax.store import is_address
from gptjax.sweeps.grid import Grid, cells, settings_of
from gptjax.sweeps.plots import plot_laws, plot_rows
from gptjax.sweeps.running import Runner
from gptjax.sweeps.scaling import Scaling, scalings_of
from gptjax.sweeps.table import Row, as_text, rows_of

TABLE_PLOT, LAW_PLOT = "sweep.png", "scaling.png"
MEASURES = "data.path", "data.val_", "train.objective", "dpo.beta", "grpo.reward"

log = logging.getLogger(__name__)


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
            not key.startswith(MEASURES), f"{key} changes what is scored, so it cannot be tuned."
        )
    for name, value in (("seconds", seconds), ("budget", budget)):
        require(value is None or 0 < value < math.inf, f"{name} must be above 0, not {value}.")
    require(
        not (seconds and "train.steps" in settings_of(grid)), "Give either seconds or train.steps."
    )
    require(not is_address(out), "A sweep's --out must be on a disk.")
    folder = Path(out).expanduser().resolve()
    results = Runner(folder, seconds).run(planned)

    finished = [result.metrics for result in results if result.metrics]
    metric = "val_bpb" if all("val_bpb" in metrics for metrics in finished) else "val_loss"
    rows = rows_of(results, metric, tune)
    sound, plots = [row for row in rows if row.mean < math.inf], []
    if len({row.scored_on for row in sound}) > 1:
        log.warning("Only rows that are scored on the same text compare. The plot sets them apart.")
    scalings = [] if seconds else scalings_of(sound, tune, budget)
    if budget and not scalings:
        log.warning("There is no scaling law for the budget: vary a model's size and train.steps.")
    if sound:
        plots.append(folder / TABLE_PLOT)
        plot_rows(sound, metric, plots[-1])
    if fits := {each.name: (each.fit, each.budget) for each in scalings if each.fit}:
        plots.append(folder / LAW_PLOT)
        plot_laws(fits, metric, plots[-1])
    return Summary(metric, rows, scalings, plots)
