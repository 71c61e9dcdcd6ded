"""A config made concrete: the devices, the model, the tokens, and the programs to run."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from gptjax.architectures import build_model
from gptjax.attention import Kernel, best_kernel, usable_kernel
from gptjax.config import Config
from gptjax.depth import Depth
from gptjax.errors import require
from gptjax.mesh import AXES
from gptjax.model import GPT, GPTConfig
from gptjax.objectives import Explores
from gptjax.precision import compute_dtype, product_precision
from gptjax.saved_model import SavedModel
from gptjax.sharding import shaped, shardings
from gptjax.training.feed import ExploringFeed, Feed, steps_per_call
from gptjax.training.frozen_start import FrozenStart
from gptjax.training.layout import Layout
from gptjax.training.optimizer import make_optimizer
from gptjax.training.stages import STAGES, Data, MakeObjective
from gptjax.training.step import State, Stepper

USUAL_EPOCHS = 3
FEW_STEPS = 20  # Below this, a base model may not even learn to end its answers.
MOST_UNROLLED_LAYERS = 48  # Up to here, the loop costs more in speed and memory than it saves.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Hardware:
    """Settled first, so that a mesh that cannot work is refused before any text is read."""

    layout: Layout
    dtype: np.dtype
    kernel: Kernel

    @classmethod
    def of(cls, config: Config, devices: Sequence[jax.Device]) -> Hardware:
        layout = Layout.of(config, devices)
        device, mesh = layout.device, layout.mesh
        dtype = np.dtype(compute_dtype(config.train.precision, device, training=True))
        segment_axes = (
            2 * config.train.mask_documents if config.train.objective == "pretrain" else 3
        )
        shape = config.window, config.model.head_width, segment_axes
        has_attention = config.architecture == "gpt"
        kernel = usable_kernel(best_kernel(device), dtype, *shape) if has_attention else "plain"
        grid = " x ".join(f"{axis} {mesh.shape[axis]}" for axis in AXES if mesh.shape[axis] > 1)
        processes = f" in {jax.process_count()} processes" if mesh.is_multi_process else ""
        log.info(
            f"Devices: {mesh.size} x {device.device_kind}{grid and f' ({grid})'}{processes}, "
            f"{dtype}{f', {kernel} attention' * has_attention}"
        )
        return cls(layout, dtype, kernel)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        # The model asks for true float32 products itself, but Muon does not.
        precision = jax.default_matmul_precision(product_precision(self.dtype))
        with jax.set_mesh(self.layout.mesh), precision:
            yield


class Job:
    """Makes no arrays of the model's size. Use it under `Hardware.in_use`."""

    def __init__(
        self,
        config: Config,
        base: SavedModel | None,
        hardware: Hardware,
        data: Data,
        make_objective: MakeObjective | None = None,
    ) -> None:
        self.config = config if base else _with_vocabulary(config, data.tokenizer.vocab_size)
        if not config.train.steps:
            steps = math.ceil(USUAL_EPOCHS / data.epochs_per_step(config))
            self.config = replace(self.config, train=replace(config.train, steps=steps))
            if steps < FEW_STEPS:
                log.warning(
                    f"{USUAL_EPOCHS} epochs of this data end at step {steps}, which may be too "
                    "soon to learn from it. Lower --train.batch_size, or set --train.steps."
                )
        self.base, self.layout, self.dtype = base, hardware.layout, hardware.dtype
        train, layers = config.train, config.model.n_layer
        scan = layers > MOST_UNROLLED_LAYERS if train.scan_layers is None else train.scan_layers
        model: Any = build_model(self.config, hardware.dtype)
        if isinstance(model, GPT):
            model = model.clone(kernel=hardware.kernel, depth=Depth(train.remat, scan))
        make_objective = make_objective or STAGES[train.objective].make_objective
        objective = make_objective(model, data, self.config)
        shapes = model.parameter_shapes() if base else None
        self.objective = FrozenStart(objective, config.lora, shapes)
        self.stepper = Stepper(self.objective, make_optimizer(config.optim), config.seed)

    @functools.cached_property
    def shapes(self) -> State:
        """With their shardings."""
        return shaped(jax.eval_shape(self.stepper.init), self.layout.mesh)

    @property
    def parameters(self) -> int:
        """The model's, whether or not they are trained."""
        return count_parameters(
            self.objective.model_shapes if self.config.lora.rank else self.shapes.params
        )

    def feed(self, schedule_start: int = 0) -> Feed:
        if isinstance(inner := self.objective.inner, Explores):
            return ExploringFeed(
                self.objective, self.config, self.layout, inner.updates, schedule_start
            )
        stack_size = steps_per_call(self.config, self.parameters, self.layout)
        return Feed(self.objective, self.config, self.layout, stack_size, schedule_start)

    def init(self, start: Any) -> State:
        """From those parts of `start` that are trained. Each device makes only its own share."""
        given = start and {name: x for name, x in start.items() if name in self.shapes.params}
        places = shardings(self.shapes, self.layout.mesh)
        donated = () if self.objective.start_shapes else 0
        return jax.jit(self.stepper.init, donate_argnums=donated, out_shardings=places)(given)

    def lower(self, frozen: Any) -> jax.stages.Lowered:
        """`Stepper.steps`. Of `frozen`, only the shapes are used."""
        mesh, feed = self.layout.mesh, self.feed()
        places = shardings(self.shapes, mesh), self.layout.replicated
        return jax.jit(self.stepper.steps, donate_argnums=0, out_shardings=places).lower(
            self.shapes, shaped(frozen, mesh), feed.inputs(range(1)), np.int32(1)
        )

    def describe(self, data: Data | None) -> list[str]:
        config, micro_batches = self.config, self.layout.micro_batches
        model, train = config.model, config.train
        shape = f"{model.n_layer} layers" if config.architecture == "gpt" else config.architecture
        parts = f" in {micro_batches} micro-batches" if micro_batches > 1 else ""
        lines = [
            f"Model: {self.parameters:,} parameters, {shape} of width "
            f"{model.n_embd}, vocabulary {model.vocab_size:,}",
            f"Plan: {train.steps:,} steps of {train.batch_size} x {config.window} tokens{parts}",
        ]
        if config.lora.rank:
            lines[0] += f"; LoRA trains {count_parameters(self.shapes.params):,}"
        if isinstance(self.objective.inner, Explores):
            lines[1] = f"Plan: {train.last_step:,} steps of {train.batch_size} answers"
        if data:
            epochs = train.last_step * data.epochs_per_step(config)
            lines[1:] = f"Data: {data.summary}", f"{lines[1]}, {epochs:.2f} epochs"
        return lines


def count_parameters(tree: Any) -> int:
    return sum(x.size for x in jax.tree.leaves(tree))


def _with_vocabulary(config: Config, size: int) -> Config:
    require(
        config.model.vocab_size in (size, GPTConfig.vocab_size),
        f"model.vocab_size comes from the tokenizer, which has {size:,} ids. "
        "Set --tokenizer.vocab_size instead.",
    )
    return replace(config, model=replace(config.model, vocab_size=size))
