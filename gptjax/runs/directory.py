"""What a run directory holds, apart from the insides of its checkpoints."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path
from typing import Any

from gptjax.config import Config
from gptjax.errors import UserError, first_line, require
from gptjax.files import write_atomically
from gptjax.runs import metrics
from gptjax.store import Store, is_address

FORMAT = 3
FROZEN = "frozen"  # Among the checkpoints: the starting weights, where training goes on using them.
RUNS = Path("runs")
COMMIT_FILE = "commit_success.txt"  # The last that orbax writes of a checkpoint.


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The content of config.json."""

    config: Config
    fingerprint: str
    """Of the tokens that the run trains and validates on."""
    objective: str
    extended_at: tuple[int, ...] = ()
    """The steps from which the run went on with a larger `train.steps`."""
    init_version: str | None = None
    """Of the weights that it started from."""


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    """For a run in a store, the local copy of its small files."""
    store: Store | None = None

    @classmethod
    def at(cls, place: str | Path) -> Run:
        if is_address(place):
            store = Store(str(place))
            return cls(store.mirror, store)
        return cls(Path(place).expanduser().resolve())

    @property
    def name(self) -> str:
        return self.store.address if self.store else str(self.path)

    @property
    def config_path(self) -> Path:
        return self.path / "config.json"

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints_path(self) -> Path:
        return (self.store.root if self.store else self.path.resolve()) / "checkpoints"

    def read_manifest(self) -> Manifest:
        require(self.config_path.is_file(), f"{self.name} is not a run: it has no config.json.")
        try:
            values = json.loads(self.config_path.read_bytes())
            require("format" in values, "gptjax did not write it")
            require(values.pop("format") <= FORMAT, "it needs a newer gptjax")
            facts = values.pop("fingerprint"), values.pop("objective")
            extended_at = tuple(values.pop("extended_at"))
            init_version = values.pop("init_version", None)
            return Manifest(Config.from_dict(values), *facts, extended_at, init_version)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"Cannot read {self.name}/config.json: {first_line(error)}") from error

    def write_manifest(self, manifest: Manifest) -> None:
        # Without what stops being true when the directory moves.
        facts = {name: value for name, value in vars(manifest).items() if name != "config"}
        config = manifest.config.as_dict()
        del config["out"], config["cluster"]
        text = json.dumps({"format": FORMAT, **config, **facts}, indent=2)
        write_atomically(self.config_path, text.encode() + b"\n")

    def publish(self) -> None:
        """Bring the store, if there is one, up to date with the small files."""
        if self.store:
            self.store.publish()

    def append_metrics(self, line: metrics.Line) -> None:
        try:
            metrics.append(self.metrics_path, line)
        except OSError as error:
            raise UserError(
                f"Cannot write {self.metrics_path}: {error.strerror}.\nCheck that the disk has "
                f"room. The same command then goes on from step {self.latest_step():,}."
            ) from error

    def last_metrics(self) -> metrics.Line:
        return next((line for line, _ in metrics.newest_first(self.metrics_path)), {})

    def validations(self) -> dict[int, metrics.Line]:
        lines = metrics.newest_first(self.metrics_path, "val_loss")
        return {line["step"]: line for line, _ in lines}

    def rewind(self, step: int) -> None:
        """Forget what happened after `step`. An extension from later on starts there instead."""
        metrics.rewind(self.metrics_path, step)
        manifest = self.read_manifest()
        last = manifest.config.train.last_step
        points = {min(at, step) for at in manifest.extended_at if at <= step or at < last}
        if points != set(manifest.extended_at):
            self.write_manifest(dataclasses.replace(manifest, extended_at=tuple(sorted(points))))

    def checkpoint_path(self, step: int | str) -> Path:
        return self.checkpoints_path / str(step)

    def saved_steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._checkpoints() if self._is_whole(path))

    def latest_step(self) -> int:
        return max(self.saved_steps(), default=0)

    def delete_checkpoint(self, step: int) -> None:
        """It first stops counting as whole, so a kill cannot leave part of one that does."""
        path = self.checkpoint_path(step)
        if self.store:
            (path / COMMIT_FILE).unlink()
        self._remove(path if self.store else path.rename(path.with_suffix(".deleted")))

    def set_aside(self, step: int) -> str:
        """Keep a damaged checkpoint under a name that is never used or deleted."""
        path = self.checkpoint_path(step)
        names = (path.with_suffix(f".damaged{n or ''}") for n in itertools.count())
        kept = next(name for name in names if not name.exists())
        path.rename(kept)
        return str(kept)

    def remove_leftovers(self) -> None:
        """What a killed process was saving or deleting, or had frozen before saving a step."""
        for path in self._checkpoints():
            is_draft = ".orbax-checkpoint-tmp" in path.name or path.suffix == ".deleted"
            if is_draft or (path.name.isdecimal() and not self._is_whole(path)):
                self._remove(path)
        if not self.saved_steps() and self.checkpoint_path(FROZEN).exists():
            self._remove(self.checkpoint_path(FROZEN))

    def _checkpoints(self) -> list[Path]:
        return [*self.checkpoints_path.iterdir()] if self.checkpoints_path.exists() else []

    def _is_whole(self, path: Path) -> bool:
        """On a disk, only a whole checkpoint gets its number as its name. A store cannot rename."""
        return path.name.isdecimal() and (not self.store or (path / COMMIT_FILE).exists())

    def _remove(self, folder: Any) -> None:
        if self.store:
            folder.rmtree(missing_ok=True)
        else:
            shutil.rmtree(folder)

    def val_losses(self) -> dict[int, float]:
        return {step: line["val_loss"] for step, line in self.validations().items()}

    def best_step(self) -> int | None:
        """The saved step with the lowest validation loss, if any has been validated."""
        losses = self.val_losses()
        scored = [step for step in self.saved_steps() if step in losses]
        return min(scored, key=losses.__getitem__, default=None)


def local_runs() -> list[Run]:
    """The runs under runs/ that have a checkpoint, the most recently used first."""
    runs = [Run(path.parent) for path in RUNS.glob("*/config.json")]
    return sorted((run for run in runs if run.saved_steps()), key=_last_used, reverse=True)


def _last_used(run: Run) -> int:
    return max(path.stat().st_mtime_ns for path in (run.config_path, run.checkpoints_path))
