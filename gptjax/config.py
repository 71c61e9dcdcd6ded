"""Everything that defines a training run. Each field is also a flag, such as `--train.steps`."""

import collections
import dataclasses
import difflib
import math
import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from gptjax.baselines.settings import NgramConfig, NplmConfig
from gptjax.digests import describe_function
from gptjax.errors import UserError, last_line_in, require, require_positive, require_types
from gptjax.model import GPTConfig
from gptjax.positions import RotaryScaling
from gptjax.precision import Precision
from gptjax.tuning_config import DpoConfig, GrpoConfig, LoraConfig

ARCHITECTURES = "gpt", "ngram", "nplm", "rnn", "lstm", "gru"


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """The text to learn from."""

    path: str = ""
    """A file, folder, glob, web address or Hugging Face dataset id."""
    val_path: str | None = None
    """Validation text, in any of the same forms. None: hold some of the training text out."""
    val_fraction: float = 0.1
    """Share of the text to hold out."""
    val_bytes: int = 1_000_000
    """Score at most this much of the validation text, sampled from all over it."""
    text_field: str = "text"
    """The field or column that holds the text, in JSON, CSV, Parquet and Hub datasets."""
    encoding: str | None = None
    """Such as gb18030 or cp1252. None: UTF-8, or what a byte-order mark says."""
    subset: str | None = None
    """The subset of a Hub dataset that has several."""
    split: str = "train"
    """The split of a Hub dataset."""
    # Not in the repr, which names the folders of the token cache: `Recipe` adds it where it is set.
    max_tokens: int | None = dataclasses.field(default=None, repr=False)
    """Keep at most this many training tokens, and read little more than they need."""

    def __post_init__(self) -> None:
        require_types(self, "data")
        require_positive(self, "data", "val_bytes", "max_tokens")
        require(
            0 < self.val_fraction < 1,
            f"data.val_fraction must be above 0 and below 1, not {self.val_fraction}.",
        )
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"data.encoding={self.encoding} is unknown. Try utf-8, gb18030, big5 or cp1252."
            ) from None


@dataclasses.dataclass(frozen=True)
class TokenizerConfig:
    """How text becomes token ids."""

    kind: Literal["bpe", "char", None] = None
    """Train a tokenizer of this kind. None: reuse the one at `path`, or else train bpe."""
    path: str | None = None
    """Reuse the tokenizer of this run, Hugging Face directory or Hub model."""
    vocab_size: int | None = None
    """Number of token ids. None: the bytes, the corpus's characters, and `merges` more."""
    merges: int = 4096
    """How many longer pieces bpe learns when no vocab_size is given."""

    def __post_init__(self) -> None:
        require_types(self, "tokenizer")
        require_positive(self, "tokenizer", "vocab_size", "merges")
        require(
            not (self.reused and self.vocab_size),
            f"tokenizer.vocab_size cannot resize the tokenizer of {self.path}. "
            "Leave it out, or add --tokenizer.kind=bpe to train a new one.",
        )

    @property
    def reused(self) -> str | None:
        return None if self.kind else self.path


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """How long to train, and how often to report."""

    steps: int | None = 1000
    """Optimiser steps. Raise it to extend a run. None: enough for three epochs."""
    batch_size: int = 16
    """Sequences in each optimiser step, over all devices and micro-batches."""
    micro_batch_size: int | None = None
    """The most sequences that a device works on at once. Lower it to save memory."""
    window: int | None = None
    """Tokens in each sequence, if fewer than model.context."""
    mask_documents: bool = False
    """Let each token see only its own document, where a sequence spans several."""
    remat: bool = False
    """Work activations out again in the backward pass: far less memory, a third more arithmetic."""
    scan_layers: bool | None = None
    """Compile one block for all layers: sooner to start, slower to run. None: above 48 layers."""
    precision: Precision = "auto"
    """Type of the matrix products. auto: bfloat16 where the hardware has units for it."""
    log_every: int = 20
    """Steps between lines of metrics.jsonl."""
    eval_every: int = 250
    """Steps between validations."""
    save_every: int = 250
    """Steps between checkpoints. The best step so far and the last are saved as well."""
    keep: int = 2
    """How many of the latest checkpoints to keep, besides the best."""
    objective: Literal["pretrain", "sft", "reward", "dpo", "grpo"] = "pretrain"
    """What to learn: text, a chat's answers, a ranking of answers, to prefer some, or a reward."""

    def __post_init__(self) -> None:
        require_types(self, "train")
        require_positive(self, "train", "steps", "batch_size", "micro_batch_size", "window")
        require_positive(self, "train", "log_every", "eval_every", "save_every", "keep")

    @property
    def last_step(self) -> int:
        assert self.steps, "It is settled once the data has been read."
        return self.steps


@dataclasses.dataclass(frozen=True)
class OptimConfig:
    """The optimiser and its learning rate."""

    kind: Literal["adamw", "muon"] = "adamw"
    """muon trains the blocks' matrices with Muon and the rest with AdamW."""
    lr: float = 6e-4
    """Peak learning rate. Muon's updates are scaled to suit the same rates as AdamW's."""
    weight_decay: float = 0.1
    """Decay of matrices and embeddings. Norms and biases have none."""
    beta1: float = 0.9
    """Momentum, in both optimisers."""
    beta2: float = 0.95
    """Decay of AdamW's mean squared gradient."""
    clip: float = 1.0
    """The largest gradient norm. 0: no clipping."""
    warmup: float = 0.02
    """Share of the steps over which the rate rises to its peak."""
    cooldown: float = 1.0
    """Share of the steps after warm-up over which it falls. It stays level until then."""
    schedule: Literal["cosine", "linear"] = "cosine"
    """The shape of the fall."""
    final_lr_ratio: float = 0.1
    """Where the fall ends, as a share of the peak."""

    def __post_init__(self) -> None:
        require_types(self, "optim")
        require_positive(self, "optim", "lr")
        limits = {"weight_decay": math.inf, "clip": math.inf, "beta1": 1, "beta2": 1, "warmup": 1}
        for name, limit in limits.items():
            value = getattr(self, name)
            require(0 <= value < limit, f"optim.{name} must be in [0, {limit}), not {value}.")
        for name in ("cooldown", "final_lr_ratio"):
            value = getattr(self, name)
            require(0 <= value <= 1, f"optim.{name} must be in [0, 1], not {value}.")


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """How the devices share the work. The product of the three is the number in use."""

    data: int | None = None
    """Copies of the model, each with its own rows. None: as many as the devices allow."""
    fsdp: int = 1
    """Devices that split one copy's weights and optimiser state, each with its own rows."""
    tensor: int = 1
    """Devices that split the heads and hidden units, all with the same rows."""

    def __post_init__(self) -> None:
        require_types(self, "mesh")
        require_positive(self, "mesh", "data", "fsdp", "tensor")


@dataclasses.dataclass(frozen=True)
class ClusterConfig:
    """Several processes that train one model. Slurm and TPU pods need none of this."""

    coordinator: str | None = None
    """HOST:PORT, where process 0 listens."""
    processes: int | None = None
    """How many there are. 1: train alone, even under Slurm or on a TPU VM."""
    process_id: int | None = None
    """Which of them this is, from 0."""

    def __post_init__(self) -> None:
        require_types(self, "cluster")
        require_positive(self, "cluster", "processes")
        given = [value is not None for value in dataclasses.astuple(self)]
        require(
            all(given) or not any(given) or self.processes == 1,
            "Give all of --cluster.coordinator, --cluster.processes and --cluster.process_id.",
        )
        require(
            0 <= (self.process_id or 0) < (self.processes or 1),
            f"cluster.process_id={self.process_id} must be from 0 to cluster.processes less 1.",
        )
        require(
            self.coordinator is None or re.fullmatch(r"[^/]+:\d{1,5}", self.coordinator),
            f"cluster.coordinator must be HOST:PORT, such as node0:1234, not {self.coordinator}.",
        )


@dataclasses.dataclass(frozen=True)
class LogConfig:
    """Where figures go, besides metrics.jsonl."""

    tensorboard: bool = False
    """Also write them to the run's tensorboard folder."""
    wandb: str | None = None
    """Also send them to this project on Weights & Biases."""
    profile: bool = False
    """Write a profiler trace of a few steps to the run's profile folder."""
    peak_tflops: float | None = None
    """One device's peak, for MFU. None: known for common GPUs and TPUs in bfloat16."""

    def __post_init__(self) -> None:
        require_types(self, "log")
        require_positive(self, "log", "peak_tflops")


@dataclasses.dataclass(frozen=True)
class Config:
    out: str | None = None
    """The run directory, or gs://BUCKET/FOLDER. None: the matching run in runs/, or a new one."""
    seed: int = 0
    """Decides the initial weights, the order of the data, and dropout."""
    init: str | None = None
    """Start from this run, Hugging Face directory or Hub model, with its tokenizer."""
    data: DataConfig = DataConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: GPTConfig = GPTConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    mesh: MeshConfig = MeshConfig()
    cluster: ClusterConfig = ClusterConfig()
    log: LogConfig = LogConfig()
    lora: LoraConfig = LoraConfig()
    dpo: DpoConfig = DpoConfig()
    grpo: GrpoConfig = GrpoConfig()
    architecture: str = "gpt"
    """gpt; a baseline: ngram, nplm, rnn, lstm or gru; or a module of your own, as FILE.py:CLASS."""
    ngram: NgramConfig = NgramConfig()
    nplm: NplmConfig = NplmConfig()

    def __post_init__(self) -> None:
        require_types(self, "")
        require(0 <= self.seed < 2**32, f"seed must be in [0, 2**32), not {self.seed}.")
        require(
            self.architecture in ARCHITECTURES or re.fullmatch(r".+\.py:\w+", self.architecture),
            f"architecture is {self.architecture!r}; use one of {', '.join(ARCHITECTURES)}, "
            "or FILE.py:CLASS.",
        )

    @property
    def window(self) -> int:
        return min(self.train.window or self.model.context, self.model.context)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Config:
        """The inverse of `as_dict`, but a function stays its description."""
        if scaling := values["model"]["rotary_scaling"]:
            values["model"]["rotary_scaling"] = RotaryScaling(*scaling)
        types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(cls)}
        return cls(**{k: types[k](**v) if isinstance(v, dict) else v for k, v in values.items()})

    def as_dict(self) -> dict[str, Any]:
        """As JSON can hold it."""
        reward: Any = self.grpo.reward
        reward = describe_function(reward) if callable(reward) else reward
        grpo = dataclasses.replace(self.grpo, reward=reward)
        return dataclasses.asdict(dataclasses.replace(self, grpo=grpo))

    def changed(self, values: Mapping[str, Any]) -> Config:
        """With settings replaced, each under the name of its flag."""
        sections: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for key, value in values.items():
            section, _, name = require_setting(key).rpartition(".")
            sections[section][name] = value
        top = sections.pop("", {})
        parts = {
            name: dataclasses.replace(getattr(self, name), **x) for name, x in sections.items()
        }
        return dataclasses.replace(self, **top, **parts)

    def flat(self) -> dict[str, Any]:
        """Every setting under the name of its flag."""
        settings: dict[str, Any] = {}
        for name, value in self.as_dict().items():
            is_section = isinstance(value, dict)
            settings |= (
                {f"{name}.{k}": v for k, v in value.items()} if is_section else {name: value}
            )
        return settings


def require_setting(key: str) -> str:
    if key not in (known := Config().flat()):
        nearest = difflib.get_close_matches(key, [*known, "config"], 1, cutoff=0)[0]
        raise UserError(f"There is no setting {key}. Did you mean {nearest}?")
    return key


def presets() -> dict[str, Path]:
    """The config files that come with gptjax: inside the wheel, or beside a checkout's package."""
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def load_config(name: str | Path) -> Config:
    """Run a Python file, or the preset of that name, and return its `config`."""
    path = presets().get(str(name), Path(name).expanduser())
    require(path.is_file(), f"There is no config file {name}. Presets: {', '.join(presets())}.")
    config = run_file(path).get("config")
    if not isinstance(config, Config):
        raise UserError(f"{path} must set `config = Config(...)`, as the presets do.")
    return config


def run_file(path: Path) -> dict[str, Any]:
    """The names that a Python file of the user's defines."""
    try:
        return runpy.run_path(str(path))
    except Exception as error:
        line = last_line_in(str(path), error)
        place = f"{path}, line {line}" if line else path
        raise UserError(f"{place}: {type(error).__name__}: {error}") from error
