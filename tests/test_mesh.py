"""On eight virtual devices, every way to split the work gives what one device does."""

import collections
import dataclasses
import functools
import math
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from helpers import (
    GPT2_BLOCK,
    LLAMA_BLOCK,
    assert_trees_close,
    change,
    needs_eight_devices,
    random_params,
    random_tokens,
    small_config,
)

import gptjax
from gptjax.config import Config, MeshConfig, OptimConfig, TrainConfig
from gptjax.depth import Depth
from gptjax.devices import choose_mesh
from gptjax.errors import UserError
from gptjax.model import GPT
from gptjax.objectives.pretrain import Pretrain
from gptjax.runs import checkpoints
from gptjax.sharding import shardings
from gptjax.training.job import Hardware, Job

pytestmark = needs_eight_devices

# No weight has a side as long as a sequence, so the shapes tell weights from activations.
SIZES = {"vocab_size": 131, "n_embd": 64, "n_hidden": 160, "context": 23}
MODELS = {
    "muon": dataclasses.replace(LLAMA_BLOCK, **SIZES),
    "adamw": dataclasses.replace(GPT2_BLOCK, **SIZES, dropout=0.1, tied_head=False),
}
Result = collections.namedtuple("Result", "losses state text")


NOTHING_FROZEN = None, None


@functools.cache
def three_steps(mesh, kind="muon", **train):
    train = TrainConfig(**{"steps": 3, "batch_size": 16, "precision": "float32", **train})
    config = Config(
        model=MODELS[kind], train=train, optim=OptimConfig(kind, 1e-3), mesh=MeshConfig(*mesh)
    )
    stream = random_tokens(config.model, 1, 5000)[0]
    tokens = SimpleNamespace(train=stream, tokenizer=SimpleNamespace(vocab_size=131))
    job = Job(config, None, Hardware.of(config, jax.devices()), tokens, Pretrain)
    params = jax.device_put(
        random_params(config.model), shardings(job.shapes.params, job.layout.mesh)
    )
    with jax.set_mesh(job.layout.mesh):
        program, state, losses = job.lower(NOTHING_FROZEN).compile(), job.init(params), []
        for step in range(3):
            state, stats = program(
                state, NOTHING_FROZEN, job.feed().inputs(range(step, step + 1)), 1
            )
            losses.append(float(stats.loss))
    return Result(losses, state, program.as_text())


def collectives(text):
    """Each one's kind, the shape of each array that it moves, and the code it came from."""
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    return [
        (kind, [*map(int, filter(None, shape.split(",")))], rest)
        for shapes, kind, rest in re.findall(rf"= (.*?) ({kinds})(?:-start)?\((.*)", text)
        for shape in re.findall(r"\w\[([\d,]*)\]", shapes)
    ]


def moved(text, *kinds):
    return sum(math.prod(shape) for kind, shape, _ in collectives(text) if kind in kinds)


def size(tree):
    return sum(x.size for x in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("mesh", "kind", "train"),
    [
        ((2, 2, 2), "muon", {"micro_batch_size": 2, "remat": True, "scan_layers": True}),
        ((1, 8, 1), "adamw", {}),
        pytest.param((8, 1, 1), "muon", {"micro_batch_size": 1}, marks=pytest.mark.system),
        pytest.param((8, 1, 1), "adamw", {}, marks=pytest.mark.system),
        pytest.param((2, 2, 2), "adamw", {"remat": True}, marks=pytest.mark.system),
        pytest.param((1, 8, 1), "muon", {}, marks=pytest.mark.system),
        pytest.param((2, 2, 2), "muon", {}, marks=pytest.mark.system),
        pytest.param((1, 2, 4), "adamw", {}, marks=pytest.mark.system),
    ],
    ids=str,
)
def test_a_mesh_gives_the_losses_and_weights_of_one_device(mesh, kind, train):
    actual, expected = three_steps(mesh, kind, **train), three_steps((1, 1, 1), kind)
    assert actual.losses == pytest.approx(expected.losses, rel=1e-5)
    # A key's bias has no gradient but rounding, which Adam turns into whole steps.
    ours, theirs = (flatten_dict(result.state.params) for result in (actual, expected))
    for path in (path for path in theirs if path[-2:] != ("key", "bias")):
        assert_trees_close(ours[path], theirs[path], 5e-5)


@pytest.mark.parametrize("kind", [pytest.param("muon", marks=pytest.mark.system), "adamw"])
def test_under_fsdp_each_device_holds_an_eighth(kind):
    state, held = three_steps((1, 8, 1), kind).state, collections.Counter()
    for shard in (shard for x in jax.tree.leaves(state) for shard in x.addressable_shards):
        held[shard.device] += shard.data.size
    assert len(held) == 8 and max(held.values()) < 0.14 * size(state)


def test_fsdp_moves_each_weight_once_each_way_and_no_activation():
    _, state, text = three_steps((1, 8, 1), "adamw")
    weights = size(state.params)
    assert 0.9 * weights < moved(text, "all-gather") < 1.01 * weights
    assert moved(text, "all-reduce", "reduce-scatter") < 1.01 * weights
    assert moved(text, "all-to-all", "collective-permute") == 0
    positions = [23, 64]
    assert not [s for _, s, _ in collectives(text) if s != positions and {23, 46} & set(s)]


def test_copies_of_the_model_exchange_gradients_once_for_all_micro_batches():
    _, state, text = three_steps((8, 1, 1), "muon", micro_batch_size=1)
    assert {kind for kind, *_ in collectives(text)} == {"all-reduce"}
    assert moved(text, "all-reduce") == size(state.params) + 2  # And the loss and its count.
    # The one loop around them is that over steps.
    assert {source.count("while/body") for *_, source in collectives(text)} <= {0, 1}


@pytest.mark.parametrize("depth", [Depth(remat=True), Depth(True, True)], ids=str)
def test_remat_and_scan_change_neither_parameters_nor_gradients(depth):
    params, tokens = random_params(GPT2_BLOCK), random_tokens(GPT2_BLOCK, 2, 9)
    plain, deep = GPT(GPT2_BLOCK), GPT(GPT2_BLOCK, depth=depth)
    assert deep.parameter_shapes() == plain.parameter_shapes()
    gradient = jax.jit(
        jax.grad(lambda p, m: m.apply({"params": p}, tokens).std()), static_argnums=1
    )
    assert_trees_close(gradient(params, deep), gradient(params, plain), 1e-6)


@pytest.mark.system
def test_remat_saves_memory_and_scan_compiles_one_block():
    def lowered(layers, **depth):
        model = GPT(dataclasses.replace(GPT2_BLOCK, n_layer=layers), depth=Depth(**depth))
        loss = jax.grad(lambda p: model.apply({"params": p}, jnp.zeros((64, 32), int)).sum())
        return jax.jit(loss).lower(model.parameter_shapes())

    kept = [lowered(6, scan=True, remat=r).compile().memory_analysis() for r in (False, True)]
    assert kept[1].temp_size_in_bytes < kept[0].temp_size_in_bytes / 2
    assert len({lowered(n, scan=True).as_text().count("dot_general") for n in (2, 6)}) == 1


def test_each_scanned_block_has_its_own_dropout(monkeypatch):
    masks, bernoulli = [], jax.random.bernoulli

    def watched(*arguments):
        mask = bernoulli(*arguments)
        jax.debug.callback(lambda mask: masks.append(np.asarray(mask).tobytes()), mask)
        return mask

    monkeypatch.setattr(jax.random, "bernoulli", watched)
    model = GPT(dataclasses.replace(GPT2_BLOCK, dropout=0.5), depth=Depth(scan=True))
    variables, rngs = {"params": random_params(GPT2_BLOCK)}, {"dropout": jax.random.key(0)}
    jax.jit(model.apply)(variables, random_tokens(GPT2_BLOCK, 1, 8), rngs=rngs).block_until_ready()
    jax.effects_barrier()
    assert len(set(masks)) == 5


def test_state_is_restored_already_split_and_init_too(trained_run, corpus, monkeypatch):
    load, largest = checkpoints.ocp.load_checkpointables, []

    def watched(*arguments):
        parts = load(*arguments)
        matrices = [x for x in jax.tree.leaves(parts) if x.ndim == 2]
        largest.append(max(x.addressable_shards[0].data.size / x.size for x in matrices))
        return parts

    monkeypatch.setattr(checkpoints.ocp, "load_checkpointables", watched)
    shutil.copytree(trained_run, "run")
    config = change(small_config(corpus, "run", steps=150), "mesh", fsdp=4, tensor=2)
    gptjax.train(config)
    tuned = dataclasses.replace(change(config, "train", steps=1), out="tuned", init="run")
    gptjax.train(tuned)
    assert largest == [1 / 8, 1 / 8]
    before, after = (Path(run, "metrics.jsonl").read_text() for run in ("run", "tuned"))
    best = min(map(float, re.findall(r'"val_loss": ([\d.]+)', before)))
    assert float(re.search(r'"val_loss": ([\d.]+)', after)[1]) == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize("quantize", [None, pytest.param("int8", marks=pytest.mark.system)])
def test_sampling_and_evaluation_on_a_mesh_equal_one_device(trained_run, quantize):
    whole = gptjax.load(trained_run, quantize=quantize)
    split = gptjax.load(trained_run, quantize=quantize, mesh=MeshConfig(2, 2, 2))
    kernel = jax.tree.leaves(split.params["block_0"]["mlp"]["up"])[0]
    assert kernel.addressable_shards[0].data.size == kernel.size / 4
    for prompts in ["The cat", "The", "你好", "The owl sees"], [""]:
        options = {"max_new_tokens": 20, "seed": 1}
        assert split.generate(prompts, **options) == whole.generate(prompts, **options)
    tolerance = 1e-3 if quantize else 1e-5
    assert gptjax.evaluate(split) == pytest.approx(gptjax.evaluate(whole), rel=tolerance)


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        (MeshConfig(tensor=4), "2 key heads.*Try --mesh.tensor=2"),
        (MeshConfig(fsdp=7), "Try --mesh.fsdp=8"),
        (MeshConfig(2, 4, 2), "more devices than the 8"),
        (MeshConfig(fsdp=16), "more devices than the 8"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(mesh, message):
    with pytest.raises(UserError, match=message):
        choose_mesh(mesh, LLAMA_BLOCK, jax.devices())


def test_no_device_is_left_idle_by_accident():
    with pytest.raises(UserError, match="leaves 2 of 6 devices idle"):
        choose_mesh(MeshConfig(fsdp=4), LLAMA_BLOCK, jax.devices()[:6])
    assert choose_mesh(MeshConfig(1, 4), LLAMA_BLOCK, jax.devices()[:6]).size == 4
