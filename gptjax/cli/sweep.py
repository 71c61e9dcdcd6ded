"""gptjax sweep"""

import ast
import dataclasses
import json
import math
import os
import re
from typing import Any, get_args

import tyro

from gptjax.cli.flags import parse
from gptjax.config import Config
from gptjax.errors import require
from gptjax.sweeps.summary import Summary, sweep

DESCRIPTION = """Train a grid of runs, tabulate them, and fit a scaling law if they show one.

It takes the flags of train, each with a value or a list: --config=tiny,lstm --seed=0,1,2.
Join settings that go together with colons: --model.n_layer:model.n_embd=2:64,4:128.
Running the same command again goes on from where it stopped."""


@dataclasses.dataclass(frozen=True)
class Flags:
    out: str = "runs/sweep"
    """The folder for the runs and the plots."""
    tune: str = ""
    """Settings of which to keep only the best values, such as optim.lr,model.n_embd."""
    seconds: float | None = None
    """Give each run as many steps as take this long, in place of train.steps."""
    budget: float | None = None
    """The FLOPs to find the best model size for. None: four times the largest run's."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object."""


def main(flags: list[str], program: str) -> int:
    own, grid = _divided(flags)
    options = parse(Flags(), own, program.format("sweep"), DESCRIPTION)
    require(grid, "Give the settings to try, such as --optim.lr=0.003,0.01 --seed=0,1.")
    tune = [key.strip().replace("-", "_") for key in re.split("[,:]", options.tune) if key.strip()]
    summary = sweep(grid, options.out, tune, options.seconds, options.budget)
    if options.json:
        print(json.dumps(_as_json(summary), ensure_ascii=False))
    else:
        print(summary, *(f"Wrote {os.path.relpath(plot)}." for plot in summary.plots), sep="\n\n")
    return 0


def _divided(flags: list[str]) -> tuple[list[str], dict[Any, Any]]:
    """The command's own flags, and the grid that the others make."""
    names = {"help", *(field.name for field in dataclasses.fields(Flags))}
    own, grid, rest = [], {}, [*flags]
    while rest:
        name, has_value, text = (flag := rest.pop(0)).partition("=")
        if not name.startswith("--") or name[2:] in names:
            own.append(flag)
            continue
        require(has_value or (rest and not rest[0].startswith("--")), f"{name} needs a value.")
        keys = tuple(name[2:].replace("-", "_").split(":"))
        items = [
            x.strip().replace("\\,", ",")
            for x in re.split(r"(?<!\\),", text if has_value else rest.pop(0))
        ]
        require(all(items), f"{name} has an empty value. Write its list without spaces.")
        rows = [item.split(":") if len(keys) > 1 else [item] for item in items]
        require(
            all(len(row) == len(keys) for row in rows),
            f"Each item of {name} needs {len(keys)} values, joined with colons.",
        )
        values = [tuple(map(_typed, keys, row, strict=True)) for row in rows]
        key = keys if len(keys) > 1 else keys[0]
        require(key not in grid, f"{name} is given twice. List its values with commas.")
        grid[key] = values if len(keys) > 1 else [value for (value,) in values]
    return own, grid


def _typed(key: str, text: str) -> Any:
    """A number or a constant, unless the setting is a name or a path. The config checks it."""
    section, _, name = key.rpartition(".")
    owner = getattr(Config(), section, None) if section else Config()
    kind = getattr(type(owner), "__annotations__", {}).get(name, str)
    if kind is str or (str in get_args(kind) and text != "None"):
        return text
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError:
        return text


def _as_json(summary: Summary) -> dict[str, Any]:
    rows = [
        {
            "settings": row.settings,
            "runs": [str(run.path) for run in row.runs],
            **{name: row.average(name) for name in ("parameters", "tokens", "seconds")},
            "mean": row.mean if row.mean < math.inf else None,
            "spread": row.spread,
        }
        for row in summary.rows
    ]
    laws = [scaling.as_dict() for scaling in summary.scalings]
    return {"metric": summary.metric, "rows": rows, "laws": laws}
