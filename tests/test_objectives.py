"""Each tuning loss against the NumPy model, which reads one text at a time."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from chat_helpers import BASE, log_probs, objective_of, tuning
from helpers import assert_trees_close, change, random_params

from gptjax import lora
from gptjax.data.rows import lay_out
from gptjax.model import GPT
from gptjax.objectives.grpo import advantages
from gptjax.scoring import log_probs as chunked

KEY, OTHER = jax.random.key(0), random_params(BASE, seed=1)


def loss_on_validation(objective, params, frozen=None):
    rows = objective.val_rows
    assert rows.owners.max() > 0  # Some examples share a row.
    total, count = jax.jit(objective.loss)(params, frozen, rows, KEY)
    return float(total / count)


def test_log_probs_and_their_gradients_over_ragged_chunks_and_blocks(monkeypatch):
    monkeypatch.setattr(chunked, "CPU_SIZES", (4, 16))
    rng = np.random.default_rng(0)
    hidden, table = np.float32(rng.normal(size=(3, 7, 8)) * 9), np.float32(rng.normal(size=(41, 8)))
    targets, is_scored = rng.integers(41, size=(3, 7)), rng.random((3, 7)) < 0.6

    def plain(hidden, table):
        every = jax.nn.log_softmax(jnp.matmul(hidden, table.T, precision="highest"))
        return jnp.take_along_axis(every, targets[..., None], -1)[..., 0] * is_scored

    def ours(hidden, table):
        return chunked.log_probs(hidden, table, jnp.array(targets), is_scored, jnp.float32)

    def results(function):
        values, pull_back = jax.vjp(function, jnp.array(hidden), jnp.array(table))
        return values, pull_back(jnp.sin(targets))

    assert_trees_close(jax.jit(lambda: results(ours))(), results(plain), 1e-4)


def test_sft(base, pairs):
    objective, params, mesh = objective_of(tuning("sft", base, pairs))
    texts = [text for (text,) in objective.examples.val]
    expected = -np.mean(np.concatenate([log_probs(params, t.ids)[t.scored - 1] for t in texts]))
    assert loss_on_validation(objective, params) == pytest.approx(expected, abs=1e-5)
    assert objective.validate(params, None, mesh)["val_loss"] == pytest.approx(expected, abs=1e-5)


def test_an_epoch_has_each_chat_once_in_rows_of_one_shape(base, pairs):
    objective, _, _ = objective_of(tuning("sft", base, pairs, batch_size=1))
    count = len(objective.examples.rows)
    first, second = ([objective.batch(e * count + i) for i in range(count)] for e in (0, 1))
    wanted = sorted(i for (text,) in objective.examples.train for i in text.ids[text.scored])
    for epoch in (first, second):
        assert sorted(i for rows in epoch for i in rows.targets[rows.is_scored]) == wanted
    assert [rows.tokens.tolist() for rows in first] != [rows.tokens.tolist() for rows in second]
    assert {x.shape for rows in first for x in rows} == {(1, 96)}


def test_dpo_and_its_first_step_with_dropout_in_the_config(base, pairs):
    objective, params, mesh = objective_of(change(tuning("dpo", base, pairs), "model", dropout=0.3))
    margins = []
    for pair in objective.examples.val:
        gains = [(log_probs(OTHER, t.ids) - log_probs(params, t.ids)).sum() for t in pair]
        margins.append(0.1 * (gains[0] - gains[1]))
    expected = np.mean(np.log1p(np.exp(-np.array(margins))))
    assert loss_on_validation(objective, OTHER, params) == pytest.approx(expected, abs=1e-5)
    assert loss_on_validation(objective, params, params) == pytest.approx(math.log(2), abs=1e-6)
    scores = objective.validate(OTHER, params, mesh)
    assert scores["val_accuracy"] == np.mean(np.array(margins) > 0)


def test_reward(base, pairs):
    objective, params, _ = objective_of(tuning("reward", base, pairs))
    weight, template = np.float32(np.linspace(-1, 1, 32)), objective.examples.template
    # The NumPy model gives the score, if it is the only row of an untied head.
    theirs = jax.device_get(params) | {"head": {"embedding": weight[None]}}

    def score(chat):
        (ids,) = template.encode([template.render(chat)])
        return reference.forward(replace(BASE, tied_head=False), theirs, ids)[-1, 0]

    margins = np.array(
        [score(i.chats[0]) - score(i.chats[1]) for i in objective.examples.val_items]
    )
    actual = loss_on_validation(objective, params | {"score": {"weight": weight}})
    assert actual == pytest.approx(np.mean(np.log1p(np.exp(-margins))), abs=1e-5)


def test_advantages_are_relative_to_the_group_and_zero_if_it_is_level():
    found = advantages(np.array([[1, 0, 0.5], [101, 100, 100.5], [0.1, 0.1, 0.1]]))
    np.testing.assert_allclose(found[:2], [[1, -1, 0]] * 2, atol=1e-3)
    assert found[2].tolist() == [0, 0, 0]


@pytest.fixture(scope="module")
def explored(base, pairs):
    config = change(tuning("grpo", base, pairs, batch_size=8), "grpo", updates=2)
    objective, params, mesh = objective_of(change(config, "model", dropout=0.3))
    with jax.set_mesh(mesh):
        return objective, params, mesh, objective.explore(3, params, OTHER, mesh).batch


def by_numpy(objective, params, rows):
    """At the temperature of 0.6, and without the vocabulary's padding."""
    found, size = [], objective.examples.tokenizer.vocab_size
    for row, at in zip(*np.nonzero(rows.is_scored), strict=True):
        source = rows.sources[row, at]
        seen = [slot for slot in range(source + 1) if source < rows.ends[row, slot]]
        found.append(
            log_probs(params, [*rows.tokens[row, seen], rows.targets[row, at]], 0.6, size)[-1]
        )
    return np.array(found)


def test_grpo_starts_from_a_ratio_of_one_and_then_clips_it(explored):
    objective, params, _, batch = explored
    rows, loss = batch.rows, jax.jit(objective.loss)
    advantage, old = rows.weights[rows.is_scored], by_numpy(objective, params, rows)
    np.testing.assert_allclose(batch.when_drawn[rows.is_scored], old, atol=1e-4)
    assert advantage.any()
    moved = jax.tree.map(lambda a, b: a + 0.1 * b, jax.device_get(params), OTHER)
    for now in (params, moved):
        new = by_numpy(objective, now, rows)
        ratio, gap = np.exp(new - old), by_numpy(objective, OTHER, rows) - new
        gain = np.where(advantage > 0, ratio.clip(max=1.2), ratio.clip(min=0.8)) * advantage
        total, count = loss(now, None, batch, KEY)
        assert count == len(old)
        assert total == pytest.approx((0.05 * (np.exp(gap) - gap - 1) - gain).sum(), rel=1e-3)
    assert (ratio > 1.2).any() and (ratio < 0.8).any()


def test_rollouts_are_drawn_from_the_distribution_that_the_loss_scores(base, pairs):
    config = change(tuning("grpo", base, pairs, batch_size=1000), "grpo", max_new_tokens=1)
    objective, params, mesh = objective_of(config)
    prompt = objective.examples.train_items[0], objective.examples.train[0]
    rollouts = objective._rollouts.answer(params, [prompt] * 1000, (0,), mesh)
    ids, counts = np.unique([rollout.text.ids[-1] for rollout in rollouts], return_counts=True)
    rows = lay_out(
        [[(r.text,)] for r in rollouts if r.text.ids[-1] == ids[counts.argmax()]][:1], 96
    )
    p = np.exp(jax.jit(objective.log_probs)(params, rows)[0, 0])
    assert p > 0.03 and abs(counts.max() / 1000 - p) < 4 * math.sqrt(p * (1 - p) / 1000)


def test_adapters_start_as_nothing_and_then_equal_the_merged_matrix():
    params, tokens, apply = random_params(BASE), np.arange(9)[None], jax.jit(GPT(BASE).apply)
    adapters = jax.jit(lambda: lora.new_adapters(params, 2, KEY))()
    assert len(jax.tree.leaves(adapters)) == 2 * 7
    fresh = apply({"params": lora.attached(params, adapters, 3.0)}, tokens)
    np.testing.assert_allclose(fresh[0], reference.forward(BASE, params, tokens[0]), atol=1e-4)

    adapters = jax.tree.map(lambda x: x + 0.05, jax.device_get(adapters))
    # JAX reads NumPy's arrays in the background, so wait before they are changed below.
    logits = np.asarray(apply({"params": lora.attached(params, adapters, 3.0)}, tokens))
    for part, layers in adapters["block_0"].items():
        for name, pair in layers.items():
            params["block_0"][part][name]["kernel"] += 3 * pair["lora_a"] @ pair["lora_b"]
    np.testing.assert_allclose(logits[0], reference.forward(BASE, params, tokens[0]), atol=1e-4)
