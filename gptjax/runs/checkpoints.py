"""Saving, pruning and opening checkpoints. The only file that knows orbax."""

import asyncio
import errno
import logging
import re
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

from gptjax import hosts
from gptjax.errors import UserError, first_line, is_out_of_memory
from gptjax.runs.directory import FROZEN, Run

Parts = dict[str, Any]
"""Pytrees by name. Each can be opened without the others."""

PASSING_FAULT = re.compile(
    "UNAVAILABLE|PERMISSION_DENIED|UNAUTHENTICATED|DEADLINE_EXCEEDED|ABORTED"
)

log = logging.getLogger(__name__)


class DamagedError(UserError):
    """The checkpoint itself is at fault, so trying again will not help."""


class Saver:
    """Writes one checkpoint at a time in the background. An old one goes only after that.

    All processes write their own shards. The lead alone deletes.
    """

    def __init__(self, run: Run, keep_latest: int, keep_for_good: Collection[int]) -> None:
        self._run = run
        self._keep_latest = keep_latest
        self._keep_for_good = keep_for_good
        self._writing: tuple[int | str, Future[None]] | None = None
        self._watcher = ThreadPoolExecutor(1, "gptjax-save")
        self._prune()  # In case a kill came between a save and its pruning.

    def __enter__(self) -> Saver:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind and hosts.are_several():  # A lost process would never finish its part.
            return
        with self._watcher:
            self.wait()

    def save(self, step: int | str, parts: Parts) -> None:
        """Returns once the arrays are copied, so the next step may overwrite them."""
        self.wait()
        hosts.from_lead(self._run.publish)
        metadata: Any = {"checksums": _checksums(parts)}
        try:
            path = self._run.checkpoint_path(step)
            response = ocp.save_checkpointables_async(path, parts, custom_metadata=metadata)
            self._writing = step, self._watcher.submit(response.result)
        except Exception as error:
            raise self._failure(step, error) from error

    def wait(self) -> None:
        """Returns once the last save is on disk, and raises if it failed."""
        if self._writing:
            (step, response), self._writing = self._writing, None
            try:
                response.result()
            except Exception as error:
                raise self._failure(step, error) from error
            self._prune()

    def check(self) -> None:
        """Raises if the save under way has failed, without waiting for it."""
        if self._writing and self._writing[1].done():
            self.wait()

    def _failure(self, step: int | str, error: Exception) -> UserError:
        self._require_ownership()  # A newer command clears away what this one was writing.
        latest = self._run.latest_step()
        what = f"step {step:,}" if isinstance(step, int) else f"the {step} weights"
        return UserError(
            f"Cannot save {what} in {self._run.name}: {first_line(error)}\n"
            f"Check that the disk has room. The same command then goes on from step {latest:,}."
        )

    def _require_ownership(self) -> None:
        if self._run.store and hosts.is_lead():
            self._run.store.require_ownership()

    def _prune(self) -> None:
        self._require_ownership()
        if hosts.is_lead():
            steps = self._run.saved_steps()
            keep = {*steps[-self._keep_latest :], *self._keep_for_good, self._run.best_step()}
            for step in set(steps) - keep:
                self._run.delete_checkpoint(step)


def restore(run: Run, step: int | str, targets: Parts) -> Parts:
    """Open the named parts with the shardings of `targets`, wherever they were saved from."""
    path, context = run.checkpoint_path(step), ocp.Context()
    is_shared = not all(x.sharding.is_fully_addressable for x in jax.tree.leaves(targets))
    if hosts.are_several():  # Or a process whose shard is damaged would leave the rest waiting.
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
        context.multiprocessing.barrier_sync_key_prefix = f"process{jax.process_index()}"

    def load() -> tuple[Parts, Any, str | None]:
        try:
            with context:
                metadata = ocp.checkpointables_metadata(path).custom_metadata
                return ocp.load_checkpointables(path, targets), metadata or {}, None
        except Exception as error:  # orbax and tensorstore raise many kinds.
            return {}, {}, _damage(error, path)

    parts, metadata, damage = hosts.together(load) if is_shared else load()
    damage = next(filter(None, hosts.gather(damage) if is_shared else [damage]), None)
    if not damage:
        saved, found = metadata.get("checksums", {}), _checksums(parts)
        changed = (name for name in found if saved.get(name, found[name]) != found[name])
        damage = next((f"the numbers in {name} are not those saved." for name in changed), None)
    if damage:
        others = ", ".join(str(other) for other in run.saved_steps() if other != step)
        cure = (
            f"The run also has: {others or 'none'}." if step != FROZEN else "Every step needs it."
        )
        raise DamagedError(f"Cannot open the checkpoint {path}: {damage}\n{cure}")
    return parts


def stored_shapes(run: Run, step: int) -> Any:
    """Of the parameters, as the checkpoint itself has them."""
    path = run.checkpoint_path(step)
    try:
        found = ocp.checkpointables_metadata(path).metadata["params"]
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), found)
    except Exception as error:
        raise DamagedError(f"Cannot open the checkpoint {path}: {_damage(error, path)}") from error


def _damage(error: BaseException, path: Any) -> str:
    """What is wrong with a checkpoint. Raises instead if the fault lies elsewhere.

    orbax wraps everything in one error of its own, even Ctrl-C.
    """
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    for cause in causes:
        if isinstance(cause, KeyboardInterrupt | asyncio.CancelledError):
            raise KeyboardInterrupt from error
        if is_out_of_memory(cause):
            raise cause
        is_system_error = isinstance(cause, OSError) and cause.errno not in (None, errno.ENOENT)
        if is_system_error or PASSING_FAULT.search(str(cause)):
            raise UserError(f"Cannot read {path} just now: {first_line(cause)}") from error
    return first_line(causes[-1])


def restore_latest(run: Run, steps: list[int], targets: Parts) -> tuple[int, Parts]:
    """The last of `steps` that opens. Later ones are set aside, but only once it has."""
    faults: dict[int, str] = {}
    for step in reversed(steps):
        try:
            parts = restore(run, step, targets)
        except DamagedError as error:
            faults[step] = str(error).splitlines()[0]
            continue
        for damaged, fault in faults.items():
            kept = hosts.from_lead(lambda damaged=damaged: run.set_aside(damaged))  # type: ignore[misc]
            log.warning(f"{fault}\nFalling back to step {step:,}. The damaged one is now {kept}.")
        return step, parts
    raise UserError(
        f"{faults[steps[-1]]}\nNo earlier one opens either, and none was touched. "
        "If they are beyond repair, start again with another --out."
    )


def _checksums(parts: Parts) -> dict[str, str]:
    """The sum of each part's bit patterns, which is the same on any mesh.

    tensorstore checks its index, but would hand over damaged numbers without a word.
    """
    own = dict.fromkeys(parts, 0)
    for name, part in parts.items():
        for shard in (shard for x in jax.tree.leaves(part) for shard in x.addressable_shards):
            if shard.replica_id == 0:
                values = np.asarray(shard.data)
                own[name] += int(values.view(f"u{values.itemsize}").sum(dtype=np.uint64))
    is_shared = not all(x.is_fully_addressable for x in jax.tree.leaves(parts))
    sums = hosts.gather(own) if is_shared else [own]
    return {name: f"{sum(each[name] for each in sums) % 2**64:x}" for name in parts}
