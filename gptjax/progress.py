"""A progress bar on a terminal, and an occasional plain line anywhere else."""

import logging
import sys
import time

from rich import progress
from rich.console import Console

SECONDS_BETWEEN_LINES = 10

log = logging.getLogger(__name__)


class Bar:
    def __init__(
        self, total: int, done: int = 0, visible: bool = True, transient: bool = False
    ) -> None:
        """A `transient` bar is wiped when its work is done."""
        self.is_drawn = visible and sys.stderr.isatty()
        self._visible, self._total, self._first = visible, total, done
        self._began = self._last_line = time.monotonic()
        self._bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=24),
            progress.TextColumn("{task.description}"),
            console=Console(stderr=True),
            redirect_stdout=False,
            transient=transient,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> Bar:
        if self.is_drawn:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_drawn:
            self._bar.stop()

    def show(self, done: int, status: str) -> None:
        self._bar.update(self._task, completed=done, description=status)

    def count(self, done: int, unit: str) -> None:
        """Show the time left, for work that has nothing else to report."""
        seconds = time.monotonic() - self._began
        left = seconds * (self._total - done) / max(1, done - self._first)
        self.report(done, f"{unit}  {clock(left)} left")

    def report(self, done: int, status: str) -> None:
        now = time.monotonic()
        self.show(done, status)
        if self._visible and not self.is_drawn and now - self._last_line > SECONDS_BETWEEN_LINES:
            log.info(f"{done:,}/{self._total:,} {status}")
            self._last_line = now


def clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"
