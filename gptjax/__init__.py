"""A GPT in JAX and Flax Linen: `train` one, `load` it, `evaluate` it, `export` it."""

# Lazy, so that `import gptjax.model` loads only JAX and Flax.
lazy from gptjax.evaluation.tasks import evaluate
lazy from gptjax.exporting import export
lazy from gptjax.inspection.page import inspect
lazy from gptjax.language_model import load
lazy from gptjax.reporting import report
lazy from gptjax.reward_model import load_reward
lazy from gptjax.sweeps.summary import sweep
lazy from gptjax.training.pipeline import train

__all__ = ["evaluate", "export", "inspect", "load", "load_reward", "report", "sweep", "train"]
__version__ = "0.6.0"
