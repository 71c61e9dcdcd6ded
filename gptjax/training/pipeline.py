"""From a config to a trained run: devices, tokens, model, directory, and then the loop."""

import dataclasses
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from gptjax.attention import best_kernel, usable_kernel
from gptjax.compiling import keep_compiled_programs
from gptjax.config import Config
from gptjax.data.prepare import Tokens, prepare
from gptjax.errors import require
from gptjax.model import GPT, GPTConfig
from gptjax.objectives import Objective
from gptjax.objectives.pretrain import Pretrain
from gptjax.precision import compute_dtype, product_precision
from gptjax.runs.claim import claim_run
from gptjax.runs.directory import Manifest
from gptjax.training.layout import Layout
from gptjax.training.loop import fit
from gptjax.training.start import starting_point

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Outcome:
    path: Path
    step: int
    """The latest step on disk."""
    metrics: dict[str, float]
    """The last line of metrics.jsonl."""
    signal: int | None
    """The signal that stopped training early, if one did."""


def train(
    config: Config,
    name: str = "run",
    make_objective: Callable[[GPT, Tokens, Config], Objective] = Pretrain,
) -> Outcome:
    """Start, resume or extend a run. Without `config.out`, a new one is called runs/`name`."""
    keep_compiled_programs()
    config, base = starting_point(config)
    layout = Layout.of(config)
    dtype = np.dtype(compute_dtype(config.train.precision, layout.device, training=True))
    kernel = usable_kernel(
        best_kernel(layout.device), dtype, config.window, config.model.head_width
    )
    log.info(
        f"Devices: {layout.mesh.size} x {layout.device.device_kind}, {dtype}, {kernel} attention"
    )
    if jax.default_backend() == "cpu" and shutil.which("nvidia-smi"):
        log.warning('JAX is not using an NVIDIA GPU. If there is one: pip install "jax[cuda13]"')

    tokens = prepare(config.data, config.tokenizer)
    if not base:
        config = _with_vocabulary(config, tokens.tokenizer.vocab_size)
    objective = make_objective(GPT(config.model, dtype, kernel), tokens, config)
    manifest = Manifest(config, tokens.fingerprint, type(objective).__name__)
    with claim_run(manifest, name, tokens.run_files()) as run, jax.set_mesh(layout.mesh):
        _describe(config, tokens, objective, layout)
        log.info(f"Run: {run.path}")
        signal = None
        if run.latest_step() < config.train.steps:
            # The model asks for true float32 products itself, but Muon does not.
            with jax.default_matmul_precision(product_precision(dtype)):
                signal = fit(objective, config, layout, run, base)
        else:
            log.info("This run is finished. A larger --train.steps extends it.")
        return Outcome(run.path, run.latest_step(), [{}, *run.read_metrics()][-1], signal)


def _with_vocabulary(config: Config, size: int) -> Config:
    require(
        config.model.vocab_size in (size, GPTConfig.vocab_size),
        f"model.vocab_size comes from the tokenizer, which has {size:,} ids. "
        "Set --tokenizer.vocab_size instead.",
    )
    return dataclasses.replace(config, model=dataclasses.replace(config.model, vocab_size=size))


def _describe(config: Config, tokens: Tokens, objective: Objective, layout: Layout) -> None:
    model, train = config.model, config.train
    shapes = jax.eval_shape(lambda: objective.init(jax.random.key(0)))
    parameters = sum(x.size for x in jax.tree.leaves(shapes))
    seen = train.steps * train.batch_size * config.window
    parts = f" in {layout.micro_batches} micro-batches" if layout.micro_batches > 1 else ""
    log.info(
        f"Model: {parameters:,} parameters, {model.n_layer} layers of width {model.n_embd}, "
        f"vocabulary {model.vocab_size:,}"
    )
    log.info(
        f"Data: {len(tokens.train):,} tokens to train on, {tokens.val_bytes:,} bytes to validate"
    )
    log.info(
        f"Plan: {train.steps:,} steps of {train.batch_size} x {config.window} tokens{parts}, "
        f"{seen / len(tokens.train):.2f} epochs"
    )
