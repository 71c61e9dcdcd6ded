"""A GPT in JAX and Flax Linen: `train` one, `load` it, `evaluate` it, `export` it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gptjax.evaluation.tasks import evaluate
    from gptjax.exporting import export
    from gptjax.inspection.page import inspect
    from gptjax.language_model import load
    from gptjax.reporting import report
    from gptjax.reward_model import load_reward
    from gptjax.sweeps.summary import sweep
    from gptjax.training.pipeline import train

__all__ = ["evaluate", "export", "inspect", "load", "load_reward", "report", "sweep", "train"]
__version__ = "0.6.0"

_HOMES = {
    "evaluate": "gptjax.evaluation.tasks",
    "export": "gptjax.exporting",
    "inspect": "gptjax.inspection.page",
    "load": "gptjax.language_model",
    "load_reward": "gptjax.reward_model",
    "report": "gptjax.reporting",
    "sweep": "gptjax.sweeps.summary",
    "train": "gptjax.training.pipeline",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `import gptjax.model` loads only JAX and Flax.
    if name not in _HOMES:
        raise AttributeError(f"module 'gptjax' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
