"""A sweep's table as a plot, and its scaling laws."""

from pathlib import Path
from typing import Any

import numpy as np
lazy from matplotlib import ticker

from gptjax.figures import figure_at
from gptjax.sweeps.law import CONFIDENCE, Fit
from gptjax.sweeps.table import Row, grouped, label, shown, without

MOST_ROWS = 40
MOST_PANELS = 8
TEXT = "data.path"
METRICS = {"val_bpb": "Validation bits per byte", "val_loss": "Validation loss"}


def plot_rows(rows: list[Row], metric: str, path: Path) -> None:
    """A panel for each text, with its best rows from the top down."""
    ranked = sorted(rows, key=lambda row: row.mean)
    panels = [p[:MOST_ROWS] for p in grouped(ranked, lambda row: row.scored_on)][:MOST_PANELS]
    heights = [1 + 0.28 * len(panel) for panel in panels]
    with figure_at(path, (9, sum(heights))) as figure:
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for axes, panel in zip(grid, panels, strict=True):
            means, places = [row.mean for row in panel], range(len(panel))
            axes.errorbar(
                means, places, xerr=[row.spread or 0 for row in panel], fmt="o", capsize=3
            )
            for place, row in enumerate(panel):
                end = row.mean + (row.spread or 0), place
                axes.annotate(
                    f"{row.mean:.3f}", end, (7, 0), textcoords="offset points", va="center"
                )
            axes.set_yticks(places, [label(rows, without(row.settings, [TEXT])) for row in panel])
            text = shown(panel[0].runs[0].cell.config.data.path)
            axes.set(title=text, xlabel=METRICS[metric], ylim=(len(panel) - 0.5, -0.5))
            axes.margins(x=0.12)
            axes.grid()


def plot_laws(fits: dict[str, tuple[Fit, float]], metric: str, path: Path) -> None:
    """Each fit has a name and a budget, and gets a row of three panels."""
    with figure_at(path, (13, 3.9 * len(fits))) as figure:
        grid = figure.subplots(len(fits), 3, squeeze=False)
        for (by_tokens, by_compute, sizes), (name, (fit, budget)) in zip(
            grid, fits.items(), strict=True
        ):
            n, d, _ = fit.points
            compute = np.geomspace(min(budget, 6 * (n * d).min()), max(budget, 6 * (n * d).max()))
            _draw_sizes(by_tokens, by_compute, fit)
            _draw_band(by_compute, fit, compute, lambda law, flops: law.best_loss(flops), budget)
            _draw_band(sizes, fit, compute, lambda law, flops: law.best_size(flops), budget)
            by_tokens.set(title=f"{name} Runs and the fitted law".strip(), xlabel="tokens")
            by_tokens.set(ylabel=METRICS[metric])
            by_compute.set(title="The best loss for a budget", xlabel="FLOPs")
            sizes.set(title=f"The best size, with its {CONFIDENCE:.0%} interval", xlabel="FLOPs")
            sizes.set(yscale="log")
            for axes in (by_tokens, by_compute, sizes):
                axes.set_xscale("log")
                axes.grid()
            _number(by_tokens.xaxis, by_compute.xaxis, sizes.xaxis, sizes.yaxis)


def _draw_sizes(by_tokens: Any, by_compute: Any, fit: Fit) -> None:
    n, d, losses = fit.points
    tokens, short = np.geomspace(d.min(), d.max()), ticker.EngFormatter(sep="", places=0)
    for i, size in enumerate(np.unique(n)):
        own, curve = n == size, fit.law.loss(size, tokens)
        for axes, scale in ((by_tokens, 1), (by_compute, 6 * size)):
            axes.plot(scale * tokens, curve, color=f"C{i}", lw=1.2)
            name = short(size) if size < 1e6 else f"{size / 1e6:,.1f}M"
            axes.plot(scale * d[own], losses[own], "o", color=f"C{i}", ms=5, label=name)
    by_tokens.legend(title="parameters")


def _draw_band(axes: Any, fit: Fit, compute: np.ndarray, quantity: Any, budget: float) -> None:
    axes.plot(compute, quantity(fit.law, compute), "k--", lw=1.2)
    axes.fill_between(compute, *fit.interval(lambda law: quantity(law, compute)), color="0.88")
    axes.plot(budget, quantity(fit.law, budget), "k*", ms=11)


def _number(*scales: Any) -> None:
    """matplotlib writes powers of ten as TeX, which is switched off for the sake of names."""
    for scale in scales:
        low, high = scale.get_view_interval()
        scale.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high / low < 200 else (1,)))
        scale.set_major_formatter(ticker.EngFormatter(sep=""))
        scale.set_minor_formatter(ticker.NullFormatter())
