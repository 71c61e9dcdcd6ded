"""Several processes that train one model: finding each other, and agreeing on what happened.

In a process that is alone, each function does the obvious thing and nothing more.
"""

import itertools
import json
import logging
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

import jax
from jax._src import cloud_tpu_init, distributed  # The key-value store has no public name.

from gptjax.errors import UserError, first_line, require

SILENT_SECONDS = 60  # After this long without a process's heartbeat, the others end.

_rounds = itertools.count()
log = logging.getLogger(__name__)


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Call this before anything uses a device. Only a sign of a cluster leads to the network."""
    if jax.distributed.is_initialized() or processes == 1 or not (coordinator or is_in_cluster()):
        return
    # It would take SIGTERM for itself. `StopRequest` does its job, for Ctrl-C too.
    jax.config.update("jax_enable_preemption_service", False)
    is_private = coordinator and coordinator.startswith(("localhost:", "127.", "[::1]:"))
    if coordinator:
        log.info(f"Waiting for {processes} processes to meet at {coordinator}")
    is_main = threading.current_thread() is threading.main_thread()
    # The wait is not in Python, whose own handler for Ctrl-C would not run until it was over.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL) if is_main else None
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator if is_private else None,
            heartbeat_timeout_seconds=SILENT_SECONDS,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"Cannot join the other processes: {first_line(error)}\n"
            "To train alone, pass --cluster.processes=1."
        ) from error
    finally:
        if is_main:
            signal.signal(signal.SIGINT, handler)
    if not is_lead():
        logging.getLogger("gptjax").setLevel(logging.ERROR)


def is_in_cluster() -> bool:
    """By the environment and the hardware alone."""
    if "SLURM_STEP_NODELIST" in os.environ:  # Set by srun. A batch script is one process.
        return int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1) > 1
    if not cloud_tpu_init.running_in_cloud_tpu_vm:
        return False
    if workers := os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES"):
        return "," in workers
    return "TPU_SKIP_MDS_QUERY" not in os.environ  # A TPU VM learns its pod's size by asking.


def are_several() -> bool:
    return jax.distributed.is_initialized() and distributed.global_state.num_processes > 1


def is_lead() -> bool:
    """Whether this is the process that prepares, logs and tidies."""
    return not are_several() or jax.process_index() == 0


def gather[T](value: T) -> list[T]:
    """Each process's `value`, as JSON carries it. Unlike a device, this can wait for hours."""
    if not are_several():
        return [value]
    store: Any = distributed.global_state.client
    prefix = f"gptjax/{next(_rounds)}"
    store.key_value_set(f"{prefix}/{jax.process_index()}", json.dumps(value))

    def wait_for(process: int) -> T:
        while True:
            try:  # Briefly, so that Python can take signals.
                return json.loads(store.blocking_key_value_get(f"{prefix}/{process}", 2000))
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise

    return [wait_for(process) for process in range(jax.process_count())]


def together[T](work: Callable[[], T]) -> T:
    """Each process does `work`. If any meets a fault, all raise it, so none is left waiting."""
    try:
        result = work()
    except (UserError, OSError) as error:
        gather(str(error))
        raise
    for fault in gather(None):
        require(fault is None, str(fault))
    return result


def from_lead[T](work: Callable[[], T]) -> T:
    """The lead does `work`, and all get its result, which must suit JSON."""
    result: Any = together(lambda: work() if is_lead() else None)
    return gather(result)[0]
