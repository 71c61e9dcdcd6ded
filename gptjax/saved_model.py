"""What MODEL names: a run directory, a Hugging Face directory, or a model on the Hub."""

import dataclasses
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from gptjax import hub
from gptjax.errors import UserError, first_line, require
from gptjax.files import read_json
from gptjax.huggingface.settings import read_settings
from gptjax.huggingface.weights import read_weights
from gptjax.model import GPT, GPTConfig
from gptjax.runs.directory import Run, local_runs
from gptjax.sharding import shaped
from gptjax.store import is_address
from gptjax.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """Quick to make: the weights are neither read nor downloaded until they are asked for."""

    name: str
    """An absolute path, or a Hub id."""
    folder: Path
    config: GPTConfig
    tokenizer: Tokenizer
    run: Run | None = None
    step: int | None = None

    @classmethod
    def find(cls, model: str | Path | None, checkpoint: int | str = "best") -> "SavedModel":
        """By default, the newest run under runs/."""
        model = model or _newest_run().path
        stored = Run.at(model) if is_address(model) else None
        folder = stored.path if stored else hub.local_path(model)
        name = str(folder.resolve()) if folder == Path(model).expanduser() else str(model)
        require(
            (folder / "config.json").is_file(),
            f"{model} is not a run or a Hugging Face model: it has no config.json.",
        )
        settings, run, step = read_json(folder / "config.json"), None, None
        if "format" in settings and "model_type" not in settings:
            run = stored or Run(folder)
            config, step = run.read_manifest().config.model, _choose_step(run, str(checkpoint))
        else:
            require(checkpoint in ("best", "latest"), f"{model} is not a run, and has no steps.")
            require(
                (folder / "tokenizer.json").is_file(),
                f"{model} has no tokenizer.json. Saving its tokenizer with transformers makes one.",
            )
            try:
                config = read_settings(settings)
            except (ValueError, TypeError, KeyError) as error:
                raise UserError(f"In the config.json of {model}: {first_line(error)}") from error
        tokenizer = load_tokenizer(folder)
        require(
            tokenizer.vocab_size <= config.vocab_size,
            f"The tokenizer of {model} has {tokenizer.vocab_size:,} ids, but the model only "
            f"{config.vocab_size:,}.",
        )
        return cls(name, folder, config, tokenizer, run, step)

    def params(self, place: Callable[[str, Any], Any], mesh: Mesh) -> Any:
        """Each parameter is passed through `place`, with its path, as soon as it is read.

        It comes from the host, or already split over `mesh`.
        """
        if self.run is None or self.step is None:
            is_here = (self.folder / "model.safetensors").exists()
            folder = self.folder if is_here else hub.local_path(self.name, hub.WEIGHT_FILES)
            return read_weights(folder, self.config, place)
        from gptjax.runs.checkpoints import restore  # orbax is slow to import.

        targets = {"params": shaped(GPT(self.config).parameter_shapes(), mesh)}
        stored = flatten_dict(restore(self.run, self.step, targets).pop("params"), sep="/")
        return unflatten_dict({path: place(path, stored.pop(path)) for path in [*stored]}, sep="/")


def _newest_run() -> Run:
    runs = local_runs()
    require(runs, "There is no trained run under runs/. Train one first, or pass --model=RUN.")
    return runs[0]


def _choose_step(run: Run, wanted: str) -> int:
    steps = run.saved_steps()
    require(steps, f"{run.name} has no checkpoint yet.")
    best, latest = run.best_step(), steps[-1]
    choices = {"best": best or latest, "latest": latest} | {str(step): step for step in steps}
    require(wanted in choices, f"{run.name} has no checkpoint {wanted}: try {', '.join(choices)}.")
    step = choices[wanted]
    losses = run.val_losses()
    if step in losses and losses.get(0, math.inf) < losses[step]:
        log.warning(
            f"At step {step:,} the validation loss is {losses[step]:.4f}, worse than the "
            f"{losses[0]:.4f} of the model that the run started from. Try a lower --optim.lr."
        )
        best = None
    notes = ["the best by validation loss"] if step == best else []
    notes.append("the latest" if step == latest else f"the latest is {latest:,}")
    log.info(f"Using {run.name} at step {step:,} ({'; '.join(notes)}).")
    return step
