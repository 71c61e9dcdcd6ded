"""Deciding which directory a training command uses, and whether it starts, resumes or extends."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator

import filelock

from gptjax.errors import UserError, require
from gptjax.files import write_atomically
from gptjax.runs.directory import RUNS, Manifest, Run, local_runs
from gptjax.tokenizer.formats import TEMPLATE_FILE

# These do not change what is learned.
MAY_CHANGE = (
    "out",
    "mesh.",
    "cluster.",
    "log.",
    "train.remat",
    "train.scan_layers",
    "train.micro_batch_size",
    "train.log_every",
    "train.eval_every",
    "train.save_every",
    "train.keep",
)
# These matter only through the tokens they lead to, so a corpus can be moved or saved anew.
MAKE_TOKENS = ("data.", "tokenizer.", "grpo.reward_model")

log = logging.getLogger(__name__)


@contextlib.contextmanager
def claim_run(wanted: Manifest, name: str, files: dict[str, bytes]) -> Iterator[Run]:
    """Lock the run's directory and bring it in line with `wanted`. A new run is given `files`."""
    out = wanted.config.out
    run = Run.at(out or (_matching_run(wanted) or _free_run(name, wanted)).path)
    require(
        _is_usable(run),
        f"{run.name} already holds something other than a run. Pick a new or empty --out.",
    )
    with _locked(run):
        is_begun = bool(run.saved_steps())
        manifest = _continued(run, wanted) if is_begun else wanted
        if run.store:
            run.store.take_over()
        run.remove_leftovers()  # First, since they may be what filled the disk.
        run.write_manifest(manifest)
        if not is_begun:  # Nothing was learned here yet, so nothing is lost by starting afresh.
            for stale in ("tokenizer.json", "tokenizer.model", TEMPLATE_FILE, "metrics.jsonl"):
                (run.path / stale).unlink(missing_ok=True)
            for file_name, content in files.items():
                write_atomically(run.path / file_name, content)
        run.publish()
        yield run


def differences(run: Run, saved: Manifest, wanted: Manifest) -> list[str]:
    """What keeps `wanted` from being a continuation of `saved`."""
    old, new = saved.config.flat(), wanted.config.flat()
    same_tokens = saved.fingerprint == wanted.fingerprint
    ignored = MAY_CHANGE + (MAKE_TOKENS if same_tokens else ("model.vocab_size",))
    if saved.init_version and saved.init_version == wanted.init_version:
        ignored += ("init",)
    # An extension that has saved nothing yet can be taken back.
    step = run.latest_step()
    if new["train.steps"] >= (step if step in saved.extended_at else old["train.steps"]):
        ignored += ("train.steps",)
    keys = [key for key in new if old[key] != new[key] and not key.startswith(ignored)]
    found = [f"{key} is {old[key]} there and {new[key]} here" for key in keys]
    if saved.objective != wanted.objective and "train.objective" not in keys:
        found.append(f"the objective is {saved.objective} there and {wanted.objective} here")
    if not same_tokens and not any(key.startswith(MAKE_TOKENS) for key in keys):
        judge = " or the reward model" if wanted.config.grpo.reward_model else ""
        found.append(f"the text in data.path, or its tokenizer{judge}, has changed")
    return found


def _continued(run: Run, wanted: Manifest) -> Manifest:
    saved, step = run.read_manifest(), run.latest_step()
    found = differences(run, saved, wanted)
    require(not found, f"{run.name} holds another run: {'; '.join(found)}. Pick another --out.")
    extended_at = tuple(at for at in saved.extended_at if at <= step)  # Checkpoints can be removed.
    if wanted.config.train.last_step not in (saved.config.train.last_step, step):
        extended_at = tuple(sorted({*extended_at, step}))
        log.warning(
            f"Extending the run to {wanted.config.train.last_step:,} steps. The checkpoint of step "
            f"{step:,} is kept for good, and the learning rate warms up again."
        )
    if saved.init_version not in (None, wanted.init_version):
        log.warning(
            f"{wanted.config.init} has changed since this run began, and the run goes on with what "
            "it was then. To start from what it is now, pick another --out."
        )
    return dataclasses.replace(wanted, extended_at=extended_at, init_version=saved.init_version)


def _manifest(run: Run) -> Manifest | None:
    try:
        return run.read_manifest()
    except UserError:
        return None


def _matching_run(wanted: Manifest) -> Run | None:
    steps = {
        run: saved.config.train.last_step
        for run in local_runs()
        if (saved := _manifest(run)) and not differences(run, saved, wanted)
    }
    return max(steps, key=steps.__getitem__, default=None)


def _free_run(name: str, wanted: Manifest) -> Run:
    """The first of runs/name, runs/name-2, ... that is unused, or that this very run began in."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    for run in (Run(RUNS / name) for name in names):
        saved = _manifest(run)
        found = differences(run, saved, wanted) if saved else []
        if not run.path.exists() or (saved and not found):
            break
        if found and run.saved_steps():
            log.info(f"{run.path} holds another run: {found[0]}.")
    return run


def _is_usable(run: Run) -> bool:
    if run.config_path.exists():
        run.read_manifest()  # Refuses a config.json that is not ours.
        return True
    if run.store:
        return run.store.is_empty
    is_empty = run.path.is_dir() and all(path.name.startswith(".") for path in run.path.iterdir())
    return is_empty or not run.path.exists()


@contextlib.contextmanager
def _locked(run: Run) -> Iterator[None]:
    """The operating system lets go of the lock when the process ends, however it ends."""
    lock = filelock.FileLock(run.path / ".lock", blocking=False)
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise UserError(
            f"Another process is training in {run.path}. Stop it, or pick another --out."
        ) from error
    except OSError as error:
        raise UserError(
            f"Cannot write to {run.path}: {error.strerror}. Pick another --out."
        ) from error
    try:
        yield
    finally:
        lock.release()
