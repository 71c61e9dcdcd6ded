"""From lists of values to a config for each combination."""

import dataclasses
import hashlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gptjax.config import ARCHITECTURES, Config, load_config, require_setting
from gptjax.errors import UserError, require
from gptjax.runs.claim import MAY_CHANGE
from gptjax.training.start import refuse_what_init_decides, unused_settings

MAX_COMBINATIONS = 5000
BLOCK = "n_head n_kv_head head_dim n_hidden position rotary mlp attention_bias qk_norm".split()
NOT_READ = {name: tuple(f"model.{setting}" for setting in BLOCK) for name in ARCHITECTURES[1:]}
NOT_READ["nplm"] += "model.n_layer", "model.norm", "model.bias", "model.tied_head"
NOT_READ["ngram"] = *NOT_READ["nplm"], "model.n_embd", "model.dropout", "model.init_std"
NOT_READ["ngram"] += "seed", "optim.", "train.steps", "train.batch_size", "train.mask_documents"

Grid = Mapping[str | tuple[str, ...], Any]
"""For a setting, a value or a list. For a tuple of settings that go together, a list of tuples."""


@dataclasses.dataclass(frozen=True)
class Cell:
    config: Config
    labels: dict[str, Any]
    """Its values of what the grid varies, where they reach it."""

    @property
    def title(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.labels.items()) or "the only run"

    @property
    def file_name(self) -> str:
        words = (f"{key.rpartition('.')[2]}={Path(str(x)).name}" for key, x in self.labels.items())
        readable = re.sub(r"[^\w=.,-]", "_", ",".join(words)).encode()[:150].decode(errors="ignore")
        return readable or "run"


def identity(config: Config, *ignored: str, inputs: str = "") -> str:
    """Of what decides a run's result. Defaults are left out, since later versions add some."""
    ignored, defaults = (*MAY_CHANGE, *_unused(config), *ignored), Config().flat()
    settings = [
        (key, value)
        for key, value in sorted(config.flat().items())
        if value != defaults[key] and not key.startswith(ignored)
    ]
    return hashlib.sha256(f"{settings}{inputs}".encode()).hexdigest()[:10]


def cells(grid: Grid) -> list[Cell]:
    """Those that differ only in what does not reach them, such as an n-gram's rate, are one."""
    axes = [_axis(keys, values) for keys, values in grid.items()]
    keys = settings_of(grid)
    if "config" not in keys:
        axes.append([{"config": "finetune" if "init" in keys else "tiny"}])
    for key in keys:
        require(keys.count(key) == 1, f"{key} is given twice.")
        if key != "config":
            require_setting(key)
        require(not key.startswith(("out", "cluster.")), f"A sweep's runs cannot set {key}.")
    count = math.prod(map(len, axes))
    require(
        count <= MAX_COMBINATIONS,
        f"That makes {count:,} combinations, and a sweep has at most {MAX_COMBINATIONS:,}.",
    )
    varied = [key for axis in axes for key in axis[0] if any(x[key] != axis[0][key] for x in axis)]
    for key in varied:
        require(not key.startswith(MAY_CHANGE), f"{key} does not change a result. Give one value.")
    names = dict.fromkeys(
        choice["config"] for axis in axes for choice in axis if "config" in choice
    )
    presets = {name: load_config(name) for name in names}
    found: dict[str, Cell] = {}
    for combination in itertools.product(*axes):
        values = {key: value for choice in combination for key, value in choice.items()}
        cell = _cell(presets[values["config"]], values, varied)
        found.setdefault(identity(cell.config), cell)
    for key in {*varied} - {key for cell in found.values() for key in cell.labels}:
        raise UserError(f"{key} has no effect on any of these runs. Leave it out.")
    return [*found.values()]


def settings_of(grid: Grid) -> list[str]:
    return [key for keys in grid for key in ([keys] if isinstance(keys, str) else keys)]


def _axis(keys: str | tuple[str, ...], values: Any) -> list[dict[str, Any]]:
    is_list = isinstance(values, Sequence) and not isinstance(values, str)
    listed = values if is_list else [values]
    require(listed, f"{keys} has no values.")
    if isinstance(keys, str):
        return [{keys: value} for value in listed]
    for row in listed:
        is_whole = isinstance(row, tuple | list) and len(row) == len(keys)
        require(is_whole, f"{' and '.join(keys)} need {len(keys)} values at a time, not {row}.")
    return [dict(zip(keys, row, strict=True)) for row in listed]


def _cell(preset: Config, values: dict[str, Any], varied: list[str]) -> Cell:
    changes = {key: value for key, value in values.items() if key != "config"}
    kinds = {
        k: x for k, x in changes.items() if k in ("architecture", "train.objective", "lora.rank")
    }
    unused = _unused(preset.changed(kinds))
    changes = {k: x for k, x in changes.items() if not k.startswith(unused)}
    if "model.n_head" in unused:  # So that any width passes the checks on heads.
        changes |= {"model.n_head": 1, "model.n_kv_head": None, "model.positions": "learned"}
    config = preset.changed(changes | {"cluster.processes": 1})
    if config.init:
        refuse_what_init_decides(config, {*changes})
    settled = config.flat() | {"config": str(values["config"])}
    return Cell(config, {key: settled[key] for key in varied if not key.startswith(unused)})


def _unused(config: Config) -> tuple[str, ...]:
    return (*unused_settings(config), *NOT_READ.get(config.architecture, ()))
