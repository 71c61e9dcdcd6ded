"""Plots of what runs have logged."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy from matplotlib import ticker
lazy from matplotlib.axes import Axes
lazy from matplotlib.lines import Line2D

from gptjax.errors import require
from gptjax.figures import figure_at
from gptjax.files import output_path
from gptjax.runs import metrics
from gptjax.runs.directory import RUNS, Run

SUFFIXES = ".png", ".svg", ".pdf"
LOSS_PLOT = "loss.png"
MAX_RUNS = 40
MOST_POINTS = 1000
PANELS = {
    "loss": "Loss (dots: validation)",
    "val_bpb": "Validation bits per byte",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_s": "Tokens per second",
}
TUNING_PANELS = {
    "val_accuracy": "Validation accuracy",
    "val_reward": "Validation reward",
    "val_kl": "Validation KL",
}


@dataclasses.dataclass(frozen=True)
class History:
    name: str
    last_step: int
    """Where the run is to end."""
    series: dict[str, np.ndarray]
    """For each metric, a row of steps and a row of values."""

    @classmethod
    def of(cls, run: Run, name: str) -> History:
        last_step = run.read_manifest().config.train.last_step
        points: dict[str, list[tuple[float, float]]] = {}
        for line in metrics.sample(run.metrics_path):
            for key, value in line.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    points.setdefault(key, []).append((line["step"], value))
        return cls(name, last_step, {key: np.array(found).T for key, found in points.items()})


def report(
    runs: str | Path | Sequence[str | Path] = (), out: str | Path = "report.png"
) -> list[History]:
    """Plot runs together, finished or not; by default the newest under runs/."""
    path = output_path(out, SUFFIXES)
    listed = [runs] if isinstance(runs, str | Path) else [*dict.fromkeys(runs)]
    require(len(listed) <= MAX_RUNS, f"One plot can tell at most {MAX_RUNS} runs apart.")
    found = [Run.at(place) for place in listed] or [_last_to_log()]
    names = [Path(run.name).name for run in found]
    names = names if len({*names}) == len(names) else [*map(str, listed)]
    histories = [History.of(run, name) for run, name in zip(found, names, strict=True)]
    logged = {key for history in histories for key in history.series}
    require(logged, f"{', '.join(names)}: no step has been logged yet. Try again in a while.")
    panels = PANELS | {key: title for key, title in TUNING_PANELS.items() if key in logged}
    _draw(histories, panels, path)
    return histories


def plot_loss(run: Run) -> None:
    history = History.of(run, Path(run.name).name)
    _draw([history], {"loss": PANELS["loss"]}, run.path / LOSS_PLOT)


def _last_to_log() -> Run:
    logs = [*RUNS.glob("*/metrics.jsonl")]
    require(logs, "There is no run under runs/. Train one first, or name one.")
    return Run(max(logs, key=lambda path: path.stat().st_mtime_ns).parent)


def _draw(histories: list[History], panels: dict[str, str], path: Path) -> None:
    columns, rows = (3, len(panels) // 3 + 1) if len(panels) > 1 else (1, 1)
    with figure_at(path, (12, 3.2 * rows) if columns > 1 else (7, 4.2), columns > 1) as figure:
        grid = figure.subplots(rows, columns, squeeze=False).ravel()
        dashes = "solid", "dashed", "dotted", "dashdot"
        looks = [{"color": f"C{i % 10}", "ls": dashes[i // 10]} for i in range(len(histories))]
        for axes, (key, title) in zip(grid, panels.items(), strict=False):
            axes.set_title(title)
            _draw_panel(axes, key, histories, looks)
        for axes in grid[len(panels) :]:
            axes.set_axis_off()
        grid[min(len(panels), len(grid) - 1)].legend(
            [Line2D([], [], **look) for look in looks],  # type: ignore[arg-type]
            [history.name for history in histories],
            loc="upper left" if len(panels) > 1 else "upper right",
            ncols=1 + len(histories) // 14,
        )


def _draw_panel(axes: Axes, key: str, histories: list[History], looks: list[Any]) -> None:
    for history, look in zip(histories, looks, strict=True):
        if key in history.series:
            steps, values = _thinned(history.series[key], np.max if key == "grad_norm" else np.mean)
            marker = "o" if key.startswith("val_") or len(steps) == 1 else None
            axes.plot(steps, values, lw=1.3, marker=marker, ms=4, **look)
        if key == "loss" and "val_loss" in history.series:
            validated = _thinned(history.series["val_loss"], np.mean)
            axes.plot(*validated, "o", ms=5, color=look["color"], mec="white", mew=0.6, zorder=3)
    if not axes.lines:
        axes.text(0.5, 0.5, "not logged", ha="center", color="grey", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    axes.grid()
    axes.set_xlabel("step")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5]))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    if key in ("lr", "grad_norm", "tokens_per_s"):
        axes.set_ylim(0, 1.08 * axes.dataLim.y1 or None)


def _thinned(series: np.ndarray, summary: Any) -> np.ndarray:
    """More points than pixels would be a blur."""
    if series.shape[1] <= MOST_POINTS:
        return series
    parts = np.array_split(series, MOST_POINTS, axis=1)
    return np.array([(steps[-1], summary(values)) for steps, values in parts]).T
