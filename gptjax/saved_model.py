"""What MODEL names: a run directory, a Hugging Face directory, or a model on the Hub."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike

from gptjax import hub, lora
from gptjax.architectures import Model, build_model
from gptjax.config import ARCHITECTURES, Config
from gptjax.data.readers import fingerprint
from gptjax.errors import UserError, first_line, require
from gptjax.files import read_json
from gptjax.huggingface.settings import read_settings
from gptjax.huggingface.weights import read_weights
from gptjax.mesh import put
from gptjax.model import GPTConfig
from gptjax.runs.directory import FROZEN, Run, local_runs
from gptjax.scoring.answers import SCORE
from gptjax.sharding import shaped, sharding_of
from gptjax.store import is_address
from gptjax.tokenizer import Tokenizer, load_tokenizer
lazy from gptjax.runs.checkpoints import restore, stored_shapes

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
    is_reward_model: bool = False
    own_module: str | None = None
    """FILE.py:CLASS, as the user gave it. The run's word is not taken for what code to run."""

    @classmethod
    def find(cls, model: str | Path | None, checkpoint: int | str = "best") -> SavedModel:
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
            trained, step = run.read_manifest().config, _choose_step(run, str(checkpoint))
            config, is_reward_model = trained.model, trained.train.objective == "reward"
        else:
            require(checkpoint in ("best", "latest"), f"{model} is not a run, and has no steps.")
            require(
                (folder / "tokenizer.json").is_file(),
                f"{model} has no tokenizer.json. Saving its tokenizer with transformers makes one.",
            )
            is_reward_model = "ForSequenceClassification" in str(settings.get("architectures"))
            try:  # A reward model has no head for tokens.
                config = read_settings(
                    settings | {"tie_word_embeddings": True} if is_reward_model else settings
                )
            except (ValueError, TypeError, KeyError) as error:
                raise UserError(f"In the config.json of {model}: {first_line(error)}") from error
        tokenizer = load_tokenizer(folder)
        require(
            tokenizer.vocab_size <= config.vocab_size,
            f"The tokenizer of {model} has {tokenizer.vocab_size:,} ids, but the model only "
            f"{config.vocab_size:,}.",
        )
        return cls(name, folder, config, tokenizer, run, step, is_reward_model)

    @functools.cached_property
    def _settings(self) -> Config:
        return self.run.read_manifest().config if self.run else Config(model=self.config)

    def require_gpt(self, done: str) -> None:
        kind = self._settings.architecture
        require(kind == "gpt", f"Only a GPT can be {done}, and {self.name} holds the model {kind}.")

    def model(self, dtype: DTypeLike = "float32") -> Model:
        settings, kind = self._settings, self._settings.architecture
        if kind in ARCHITECTURES:
            require(not self.own_module, f"{self.name} is a {kind}: leave out --architecture.")
            return build_model(settings, dtype)
        class_name = kind.rpartition(":")[2]
        require(
            (self.own_module or "").endswith(f":{class_name}"),
            f"{self.name} was trained with the module {kind!r}. Name that code, if you trust it, "
            f"with --architecture=FILE.py:{class_name}.",
        )
        return build_model(dataclasses.replace(settings, architecture=str(self.own_module)), dtype)

    @functools.cached_property
    def version(self) -> str:
        """Tells these weights from others, wherever they have been moved to."""
        if self.run:  # Two runs never reach the very same loss.
            return f"step {self.step}, loss {self.run.val_losses().get(self.step or 0, self.name)}"
        if self.name != str(self.folder.resolve()):
            return self.folder.name  # The Hub's commit.
        return " ".join(map(fingerprint, sorted(self.folder.glob("model*.safetensors"))))

    def sharded_params(self, mesh: Mesh) -> Any:
        """In float32."""
        return self.params(
            lambda path, x: put(x.astype("f4"), sharding_of(path, x.shape, mesh)), mesh
        )

    def params(self, place: Callable[[str, Any], Any], mesh: Mesh) -> Any:
        """Each parameter is passed through `place`, with its path, as soon as it is read.

        It comes from the host, or already split over `mesh`. LoRA's adapters are merged in.
        """
        if self.run is None or self.step is None:
            is_here = (self.folder / "model.safetensors").exists()
            folder = self.folder if is_here else hub.local_path(self.name, hub.WEIGHT_FILES)
            return read_weights(folder, self.config, place, self.is_reward_model)
        trained, settings = self.trained(mesh), self._settings.lora
        adapters = flatten_dict(trained.pop("lora", {}), sep="/")
        stored = flatten_dict(self.frozen(mesh) | trained if adapters else trained, sep="/")
        del trained

        def whole(path: str) -> Any:
            module, x = path.removesuffix("/kernel"), stored.pop(path)
            pair = [adapters.get(f"{module}/{name}") for name in ("lora_a", "lora_b")]
            return x if pair[0] is None else lora.merged(x, *pair, settings.scale)

        return unflatten_dict({path: place(path, whole(path)) for path in [*stored]}, sep="/")

    def trained(self, mesh: Mesh) -> Any:
        """Of a run, the parameters that it trained."""
        assert self.run and self.step
        shapes, rank = self._shapes, self._settings.lora.rank
        if rank:
            adapters = jax.eval_shape(lambda: lora.new_adapters(shapes, rank, jax.random.key(0)))
            shapes = {"lora": adapters}
        if self.is_reward_model:
            shapes = shapes | {SCORE: {"weight": jax.ShapeDtypeStruct((self.config.n_embd,), "f4")}}
        return self._restore(self.step, shapes, mesh)

    def frozen(self, mesh: Mesh) -> Any:
        """Of a run with LoRA, the model under the adapters."""
        return self._restore(FROZEN, self._shapes, mesh)

    @functools.cached_property
    def _shapes(self) -> Any:
        if self.run and self.step and self._settings.architecture == "ngram":
            return stored_shapes(self.run, self.step)  # They depend on the text.
        return self.model().parameter_shapes()

    def _restore(self, checkpoint: int | str, shapes: Any, mesh: Mesh) -> Any:
        assert self.run
        return restore(self.run, checkpoint, {"params": shaped(shapes, mesh)}).pop("params")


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
