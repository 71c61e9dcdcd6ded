import dataclasses
import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from helpers import (
    GPT2_BLOCK,
    assert_trees_close,
    needs_eight_devices,
    random_params,
    random_tokens,
)

from gptjax.config import Config, OptimConfig, TrainConfig
from gptjax.mesh import make_mesh
from gptjax.model import GPT
from gptjax.objectives.cross_entropy import cross_entropy
from gptjax.objectives.pretrain import Pretrain, TokenBatch
from gptjax.training.optimizer import learning_rate, make_optimizer
from gptjax.training.step import Inputs, State, Stepper

CONFIG = dataclasses.replace(GPT2_BLOCK, context=100, n_layer=1)
PARAMS = random_params(CONFIG)


def stepper(dtype=jnp.float32, **optim):
    tokens = SimpleNamespace(train=range(1000))
    objective = Pretrain(GPT(CONFIG, dtype), tokens, Config(model=CONFIG))
    return Stepper(objective, make_optimizer(OptimConfig(**optim)), seed=0)


def uneven_batch(micro_batches):
    """Eight rows that have 10, 100 or no targets."""
    tokens = random_tokens(CONFIG, 8, 101)
    weights = np.float32(np.arange(100) < np.array([10, 100, 0, 0, 10, 10, 100, 10])[:, None])
    parts = tokens[:, :-1], tokens[:, 1:], weights
    return TokenBatch(*(x.reshape(micro_batches, -1, 100) for x in parts))


def loss_and_gradient(batch):
    return jax.jit(stepper().mean_loss_and_gradient)(PARAMS, None, batch, jax.random.key(0))


@pytest.fixture(scope="module")
def whole():
    return loss_and_gradient(uneven_batch(1))


@pytest.mark.parametrize("chunk_tokens", [1, 8, 1000])
def test_chunked_cross_entropy_equals_optax(chunk_tokens):
    rng = np.random.default_rng(0)
    hidden, table = (np.float32(rng.normal(size=shape)) for shape in [(3, 7, 16), (131, 16)])
    targets, weights = rng.integers(131, size=(3, 7)), np.float32(rng.random((3, 7)))

    def ours(hidden, table):
        return 0.5 * cross_entropy(hidden, table, targets, weights, jnp.float32, chunk_tokens)

    def plain(hidden, table):
        logits = jnp.matmul(hidden, table.T, precision="highest")
        return (
            0.5 * (optax.softmax_cross_entropy_with_integer_labels(logits, targets) * weights).sum()
        )

    actual, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, table) for f in (ours, plain)
    )
    assert_trees_close(actual, expected, 1e-4)
    assert_trees_close(jax.jit(ours)(hidden, table), expected[0], 1e-4)


def test_the_loss_never_holds_all_the_logits():
    shapes = [jax.ShapeDtypeStruct(s, jnp.float32) for s in [(64, 1024, 32), (50257, 32)]]
    targets, weights = np.zeros((64, 1024), np.int32), np.ones((64, 1024), np.float32)
    gradient = jax.grad(lambda h, w: cross_entropy(h, w, targets, weights, jnp.float32), (0, 1))
    scratch = jax.jit(gradient).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 64 * 1024 * 50257 * 4 / 4


def test_the_loss_is_the_mean_over_targets(whole):
    losses = []
    for inputs, targets, weights in zip(*(x[0] for x in uneven_batch(1)), strict=True):
        p = reference.softmax(reference.forward(CONFIG, PARAMS, inputs))
        losses += list(-np.log(p[np.arange(100), targets])[weights > 0])
    assert whole[0] == pytest.approx(np.mean(losses), abs=1e-5)


@pytest.mark.parametrize("micro_batches", [2, 8])
def test_accumulated_equals_whole(whole, micro_batches):
    assert_trees_close(loss_and_gradient(uneven_batch(micro_batches)), whole, 1e-5)


@needs_eight_devices
@pytest.mark.parametrize(("devices", "micro_batches"), [(8, 1), (2, 2)])
def test_sharded_equals_whole(whole, devices, micro_batches):
    with jax.set_mesh(make_mesh(jax.devices()[:devices])):
        actual = loss_and_gradient(jax.device_put(uneven_batch(micro_batches), jax.P(None, "data")))
    assert_trees_close(actual, whole, 1e-5)


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_a_nan_gradient_changes_nothing_and_state_stays_float32(kind):
    ours = stepper(jnp.bfloat16, kind=kind)
    step, zero = jax.jit(ours.step), np.int32(0)
    good = Inputs(uneven_batch(1), np.float32(0.01), zero)
    bad = good._replace(micro_batches=good[0]._replace(weights=good[0].weights * np.nan))
    first, _ = step(State(PARAMS, jax.jit(ours.optimizer.init)(PARAMS), zero, zero), None, good)
    second, stats = step(first, None, bad)
    assert_trees_close(second[:2], first[:2], 0)
    assert (stats.skipped, stats.skipped_in_a_row) == (1, 1)
    third, stats = step(second, None, good)
    assert (stats.skipped, stats.skipped_in_a_row) == (1, 0)
    assert not np.array_equal(*(s.params["final_norm"]["scale"] for s in (first, third)))
    assert {str(x.dtype) for x in jax.tree.leaves(third)} == {"float32", "int32"}


def test_adamw_clips_and_decays_only_matrices():
    config = OptimConfig(weight_decay=0.5, clip=2.0)
    optimizer, rng = make_optimizer(config), np.random.default_rng(0)
    params = {"kernel": np.float32(rng.normal(size=(3, 4))), "bias": np.ones(4, "f4")}
    state, m, v = optimizer.init(params), dict.fromkeys(params, 0), dict.fromkeys(params, 0)
    for t, size in enumerate([10, 0.1, 3], 1):
        gradient = {k: np.float32(size * rng.normal(size=p.shape)) for k, p in params.items()}
        direction, state = optimizer.update(gradient, state, params)
        shrink = min(1, 2 / math.sqrt(sum((g**2).sum() for g in gradient.values())))
        for k, g in gradient.items():
            m[k], v[k] = 0.9 * m[k] + 0.1 * g * shrink, 0.95 * v[k] + 0.05 * (g * shrink) ** 2
            adam = m[k] / (1 - 0.9**t) / np.sqrt(v[k] / (1 - 0.95**t))
            assert_trees_close(direction[k], adam + (k == "kernel") * 0.5 * params[k], 1e-4)


def test_muon_orthogonalises_block_matrices_and_leaves_embeddings_to_adam():
    optimizer = make_optimizer(OptimConfig(kind="muon", weight_decay=0.0))
    gradient = random_params(CONFIG, seed=1)
    direction, _ = jax.jit(lambda g: optimizer.update(g, optimizer.init(PARAMS), PARAMS))(gradient)
    for name in ("up", "down"):
        actual = direction["block_0"]["mlp"][name]["kernel"]
        u, _, vt = np.linalg.svd(gradient["block_0"]["mlp"][name]["kernel"], full_matrices=False)
        assert np.corrcoef(actual.ravel(), (u @ vt).ravel())[0, 1] > 0.97
        assert actual.std() == pytest.approx(0.2, rel=0.25)
    for table in ("token_embedding", "position_embedding"):
        signs = np.sign(gradient[table]["embedding"])
        assert np.median(np.abs(direction[table]["embedding"] - signs)) < 1e-3


def test_learning_rate_schedules():
    cosine = OptimConfig(lr=2.0, warmup=0.1, final_lr_ratio=0.1)
    expected = optax.warmup_cosine_decay_schedule(0, 2.0, 10, 100, end_value=0.2)
    rates = [learning_rate(cosine, step, 100) for step in range(100)]
    assert rates[:10] == pytest.approx(np.arange(1, 11) / 5)
    assert rates[10:] == pytest.approx(np.asarray(expected(np.arange(10, 100))), rel=1e-5)

    linear = OptimConfig(lr=1.0, warmup=0.2, cooldown=0.5, schedule="linear", final_lr_ratio=0.0)
    rates = [learning_rate(linear, step, 10) for step in range(10)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
    assert learning_rate(linear, 0, 1) == 1


def test_with_mask_documents_each_document_is_read_as_if_alone():
    tokens = SimpleNamespace(train=range(1000), tokenizer=SimpleNamespace(eot_id=0))
    config = Config(model=CONFIG, train=TrainConfig(mask_documents=True))
    ids = 1 + random_tokens(CONFIG, 1, 31) % 49
    ids[0, [7, 8, 20]] = 0
    batch = TokenBatch(ids[:, :-1], ids[:, 1:], np.ones((1, 30), "f4"))
    loss = jax.jit(Pretrain(GPT(CONFIG), tokens, config).loss)
    expected = 0
    for start, end in (0, 7), (7, 8), (8, 20), (20, 30):
        p = reference.softmax(reference.forward(CONFIG, PARAMS, ids[0, start:end]))
        expected -= np.log(p[range(end - start), ids[0, start + 1 : end + 1]]).sum()
    assert loss(PARAMS, None, batch, jax.random.key(0))[0] == pytest.approx(expected, rel=1e-5)
