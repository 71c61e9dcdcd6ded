"""Runs gathered into rows: the mean and spread over seeds, and the best of what is tuned."""

import dataclasses
import logging
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from gptjax.errors import require
from gptjax.sweeps.running import Result

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Row:
    settings: dict[str, Any]
    runs: list[Result]
    """One for each seed."""
    mean: float
    """Infinite if any of them diverged."""
    spread: float | None
    """The standard deviation, given several seeds."""

    @classmethod
    def of(cls, runs: list[Result], metric: str) -> Row:
        values = [run.metrics.get(metric, math.inf) for run in runs]
        mean = sum(values) / len(values)
        spread = statistics.stdev(values) if len(values) > 1 and mean < math.inf else None
        return cls(without(runs[0].cell.labels, ["seed"]), runs, mean, spread)

    @property
    def scored_on(self) -> str:
        return self.runs[0].scored_on

    def average(self, name: str) -> float | None:
        values = [getattr(run, name) for run in self.runs]
        return None if None in values else statistics.mean(values)


def rows_of(results: list[Result], metric: str, tuned: Sequence[str]) -> list[Row]:
    seeds = grouped(results, lambda run: without(run.cell.labels, ["seed"]))
    rows, winners = [Row.of(runs, metric) for runs in seeds], []
    for rivals in grouped(rows, lambda row: without(row.settings, tuned)):
        require(
            len({row.scored_on for row in rivals if row.mean < math.inf}) < 2,
            f"These runs are scored on different texts, so {', '.join(tuned)} cannot be tuned.",
        )
        winners.append(best := min(rivals, key=lambda row: row.mean))
        for key in {*tuned} & {*best.settings}:
            tried, value = {row.settings[key] for row in rivals}, best.settings[key]
            is_number = all(type(x) in (int, float) for x in tried)
            if is_number and len(tried) > 2 and value in (min(tried), max(tried)):
                which = " ".join(map(shown, without(best.settings, tuned).values()))
                log.warning(f"{which or 'Note'}: the best {key}, {value}, is at the grid's edge.")
    return winners


def grouped[T](items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(repr(key(item)), []).append(item)
    return [*groups.values()]


def without(settings: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def shown(value: Any) -> str:
    """Of a path, the last part."""
    return Path(str(value)).name or str(value)


def as_text(rows: list[Row], metric: str) -> str:
    keys = [*dict.fromkeys(key for row in rows for key in row.settings)]
    lines = [[*keys, "seeds", "parameters", "tokens", "seconds", metric]]
    for row in rows:
        sizes = zip(map(row.average, ("parameters", "tokens", "seconds")), "001", strict=True)
        spread = "" if row.spread is None else f" ± {row.spread:.4f}"
        lines.append(
            [
                *(_name(rows, key, row.settings.get(key, "-")) for key in keys),
                str(len(row.runs)),
                *("-" if x is None else f"{x:,.{digits}f}" for x, digits in sizes),
                f"{row.mean:.4f}{spread}" if row.mean < math.inf else "diverged",
            ]
        )
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(" " * (width - cell_len(x)) + x for x, width in zip(line, widths, strict=True))
        for line in lines
    )


def label(rows: list[Row], settings: dict[str, Any]) -> str:
    return "  ".join(
        _name(rows, key, x) if isinstance(x, str) else f"{key.rpartition('.')[2]}={x}"
        for key, x in settings.items()
    )


def _name(rows: list[Row], key: str, value: Any) -> str:
    """Short, unless that would make two values look alike."""
    values = {row.settings[key] for row in rows if key in row.settings}
    return shown(value) if len({*map(shown, values)}) == len(values) else str(value)
