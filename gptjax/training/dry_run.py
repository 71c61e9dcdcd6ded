"""What a run would need, from shapes alone."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gptjax.config import Config
from gptjax.data.prepare import Recipe, Tokens
from gptjax.data.sources import names_hub_dataset
from gptjax.errors import LESS_MEMORY, UserError, require
from gptjax.sharding import shaped
from gptjax.tokenizer import load_tokenizer
from gptjax.training.cost import flops_per_token, peak_flops
from gptjax.training.job import Hardware, Job
from gptjax.training.stages import STAGES, Data, MakeObjective
from gptjax.training.start import starting_point

LIKELY_MFU = 0.4
MAX_VIRTUAL_DEVICES = 4096

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    parameters: int
    state_bytes: int
    """Of the weights and the optimiser's state, on each device."""
    working_bytes: int
    """What the compiled step needs there besides."""
    tokens: int
    flops: int
    lines: list[str]
    """All of it in words."""


def dry_run(config: Config, make_objective: MakeObjective | None = None) -> Plan:
    """Compiles the step, and makes no run. A mesh larger than this machine gets virtual devices."""
    require(config.architecture != "ngram", "An n-gram model is counted, and has no step to plan.")
    config, devices = _with_devices(config)
    config, base = starting_point(config)
    hardware = Hardware.of(config, devices)
    tokens = _tokens_at_hand(config)
    with hardware.in_use():
        job = Job(config, base, hardware, tokens or _stand_in(config), make_objective)
        log.info("Compiling the step")
        frozen = job.objective.start_shapes, jax.eval_shape(job.objective.inner.frozen)
        memory: Any = job.lower(frozen).compile().memory_analysis()

    config, lines = job.config, job.describe(tokens)
    state = sum(
        x.dtype.itemsize * int(np.prod(x.sharding.shard_shape(x.shape)))
        for x in jax.tree.leaves(
            (job.shapes, shaped(job.objective.start_shapes, hardware.layout.mesh))
        )
    )
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    total = held + memory.temp_size_in_bytes
    count = config.train.last_step * config.train.batch_size * config.window
    flops = count * (
        flops_per_token(config) if config.architecture == "gpt" else 6 * job.parameters
    )
    epochs = "" if tokens else "; the epochs are known once `gptjax prepare` has run"
    if not tokens and (budget := config.data.max_tokens):
        epochs = f", {count / budget:.2f} epochs of data.max_tokens"
    if config.train.objective == "pretrain":
        lines += f"Tokens: {count:,}{epochs}", f"FLOPs: {flops:.3g}, or {flops / count:.3g} a token"
    if peak := peak_flops(config, devices[0], hardware.dtype):
        hours = flops / (LIKELY_MFU * peak * hardware.layout.mesh.size) / 3600
        lines[-1] += f"; {hours:,.1f} hours at an MFU of {LIKELY_MFU:.0%}"
    lines.append(
        f"Memory per device: {_size(total)}, of which {_size(state)} is weights and optimiser state"
    )
    if total > (limit := (devices[0].memory_stats() or {}).get("bytes_limit", total)):
        lines.append(f"That is more than the device's {_size(limit)}. {LESS_MEMORY}.")
    return Plan(job.parameters, state, total - state, count, flops, lines)


def _with_devices(config: Config) -> tuple[Config, list[jax.Device]]:
    mesh, train = config.mesh, config.train
    wanted = (mesh.data or 1) * mesh.fsdp * mesh.tensor
    if wanted <= MAX_VIRTUAL_DEVICES and jax.config.values["jax_num_cpu_devices"] < wanted > 1:
        with contextlib.suppress(RuntimeError):  # Once JAX has started, the number is fixed.
            jax.config.update("jax_num_cpu_devices", wanted)
    devices = jax.local_devices(backend=None if jax.local_device_count() >= wanted else "cpu")
    if devices[0].platform != "cpu" or wanted == 1:
        return config, devices
    log.info(
        "Virtual CPU devices stand in for accelerators, so the working memory is a guide only."
    )
    train = dataclasses.replace(
        train,
        precision="bfloat16" if train.precision == "auto" else train.precision,
        micro_batch_size=train.micro_batch_size or train.batch_size,
        # With no loop to hold it back, the CPU's compiler fetches all the blocks' weights at once.
        scan_layers=train.scan_layers is not False,
    )
    return dataclasses.replace(config, train=train), devices


def _tokens_at_hand(config: Config) -> Data | None:
    """Local text is prepared, as training would. A Hub dataset is not fetched just for a plan."""
    path = config.data.path
    if config.train.objective != "pretrain":
        return STAGES[config.train.objective].prepare(config)
    if not (config.tokenizer.reused and config.train.steps) or (
        path and not names_hub_dataset(path)
    ):
        return Recipe(config.data, config.tokenizer).tokens()
    with contextlib.suppress(UserError):
        if (recipe := Recipe(config.data, config.tokenizer)).is_done:
            return recipe.tokens()
    return None


def _stand_in(config: Config) -> Tokens:
    tokenizer = load_tokenizer(config.tokenizer.reused or "")
    return Tokens(Path(), tokenizer, np.zeros(config.window + 1, np.uint16), [], 1, "")


def _size(count: int) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
