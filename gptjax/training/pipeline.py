"""From a config to a trained run: processes, devices, data, directory, and then the loop."""

import contextlib
import dataclasses
import hashlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
import jax

from gptjax import hosts
from gptjax.compiling import keep_compiled_programs
from gptjax.config import Config
from gptjax.errors import require
from gptjax.files import cache_folder
from gptjax.reporting import plot_loss
from gptjax.runs.claim import claim_run
from gptjax.runs.directory import Manifest, Run
from gptjax.training.job import Hardware, Job
from gptjax.training.loop import fit
from gptjax.training.stages import STAGES, Data, MakeObjective
from gptjax.training.start import first_lesson, starting_point
from gptjax.training.tally import tally
from gptjax.training.trackers import require_installed

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Outcome:
    path: Path | str
    """A string for an object store."""
    step: int
    """The latest step on disk."""
    metrics: dict[str, float]
    """The last line of metrics.jsonl."""
    signal: int | None
    """The signal that stopped training early, if one did."""


def train(
    config: Config, name: str = "run", make_objective: MakeObjective | None = None
) -> Outcome:
    """Start, resume or extend a run. Without `config.out`, a new one is called runs/`name`."""
    require_installed(config.log)
    hosts.join(*dataclasses.astuple(config.cluster))
    # GPUs tune their kernels together. A process that found its program cached would not take part.
    if not (hosts.are_several() and jax.default_backend() == "gpu"):
        keep_compiled_programs()
    _require_same_settings(config)
    if lesson := first_lesson(config):
        if (outcome := _train_in_cache(lesson)).signal:
            return outcome
        config = dataclasses.replace(config, init=str(outcome.path))
    config, base = hosts.together(lambda: starting_point(config))
    hardware = Hardware.of(config, jax.devices())
    if jax.default_backend() == "cpu" and shutil.which("nvidia-smi"):
        log.warning('JAX is not using an NVIDIA GPU. If there is one: pip install "jax[cuda13]"')

    data = STAGES[config.train.objective].prepare(config)
    require(
        len(set(hosts.gather(data.fingerprint))) == 1,
        f"The text in {config.data.path} is not the same on all the hosts.",
    )
    job = Job(config, base, hardware, data, make_objective)
    objective, version = type(job.objective.inner).__name__, base.version if base else None
    manifest = Manifest(job.config, data.fingerprint, objective, init_version=version)
    with _shared_run(manifest, name, data) as run, hardware.in_use():
        is_counted = config.architecture == "ngram"
        lines = [f"Data: {data.summary}"] if is_counted else job.describe(data)
        log.info("\n".join([*lines, f"Run: {run.name}"]))
        signal = (tally if is_counted else fit)(job, run)
        hosts.from_lead(lambda: _leave_plot(run))
        hosts.from_lead(run.publish)
        step, metrics = hosts.from_lead(lambda: (run.latest_step(), run.last_metrics()))
        return Outcome(run.name if run.store else run.path, step, metrics, signal)


def _leave_plot(run: Run) -> None:
    try:
        plot_loss(run)
    except OSError as error:  # The checkpoint is safe, so the run has not failed.
        log.warning(f"The loss plot was not written: {error}")


def _train_in_cache(lesson: Config) -> Outcome:
    log.info("First, a small model to start from. It learns only the form of an answer.")
    inputs = lesson.seed, lesson.model, lesson.train, lesson.optim
    digest = hashlib.sha256(f"{inputs} {STAGES['sft'].prepare(lesson).fingerprint}".encode())
    out = str(cache_folder("lessons") / digest.hexdigest()[:24])
    with filelock.FileLock(f"{out}.{jax.process_index()}.lock"):  # Another command may want it.
        return train(dataclasses.replace(lesson, out=out))


def _require_same_settings(config: Config) -> None:
    """Processes that disagree would wait for each other for ever, or learn nonsense."""
    ours = {k: repr(v) for k, v in config.flat().items() if not k.startswith(("cluster.", "data."))}
    first, *others = hosts.gather(ours)
    for key, value in first.items():
        for process, theirs in enumerate(others, 1):
            require(
                theirs[key] == value,
                f"{key} is {value} in process 0 but {theirs[key]} in process {process}. "
                "Start them all with the same command.",
            )


@contextlib.contextmanager
def _shared_run(manifest: Manifest, name: str, data: Data) -> Iterator[Run]:
    """The lead claims the directory, and the others use the one that it found."""
    with contextlib.ExitStack() as stack:
        claim = claim_run(manifest, name, data.run_files())
        claimed = hosts.together(lambda: stack.enter_context(claim) if hosts.is_lead() else None)
        place = hosts.gather(claimed and claimed.name)[0]
        run = hosts.together(lambda: claimed or Run.at(str(place)))
        require(
            all(hosts.gather(run.config_path.exists())),
            f"Not every host can see {place}. Put --out on a shared disk, or in gs://.",
        )
        yield run
