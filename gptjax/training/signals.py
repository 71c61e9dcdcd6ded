"""Turning Ctrl-C and SIGTERM into a request to stop at the next safe point."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gptjax.mesh import AXES, put


class StopRequest:
    """While entered, notes the signal in place of dying. A second Ctrl-C ends things at once."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.signal: int | None = None
        self._time = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> StopRequest:
        if threading.current_thread() is threading.main_thread():  # Only it may handle signals.
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def ask(self) -> Callable[[], int]:
        """Whether any process has had a signal: call the result for its number, or 0.

        The question joins the devices' queue behind the step, so all get the same answer at the
        same step, and no host waits for it.
        """
        if not self._mesh.is_multi_process:
            return lambda: self.signal or 0
        own = np.full(self._mesh.size, self.signal or 0, np.int32)
        answer = jnp.max(put(own, NamedSharding(self._mesh, PartitionSpec(AXES))))
        return lambda: int(answer)

    def _handle(self, number: int, _frame: object) -> None:
        if self.signal is None:
            self.signal, self._time = number, time.monotonic()
        # Launchers pass on the Ctrl-C that the terminal also sent, so one press can arrive twice.
        elif number == signal.SIGINT and time.monotonic() - self._time > 1:
            raise KeyboardInterrupt
