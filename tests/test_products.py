import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import (
    GPT2_BLOCK,
    LLAMA_BLOCK,
    assert_trees_close,
    needs_cpu,
    random_params,
    random_tokens,
)

from gptjax.errors import UserError
from gptjax.model import GPT
from gptjax.products import Rows, dot_rows, einsum, linear, look_up, slice_rows
from gptjax.weights import Weights, arrange, to_int8


def normal(*shape, seed=0):
    return np.float32(np.random.default_rng(seed).normal(size=shape))


def unrounded(table):
    values, row_scale, column_scale, mean_row = map(np.float64, table)
    return row_scale[:, None] * values * column_scale + mean_row


@pytest.mark.parametrize("tokens", [1, 2, 70])
def test_every_form_of_a_matrix_gives_numpys_product(tokens):
    x, kernel = normal(1, tokens, 24), normal(24, 40, seed=1)
    for form in (kernel, Rows(kernel.T)):
        np.testing.assert_allclose(linear(x, form, jnp.float32), x @ kernel, atol=1e-5)
    table = to_int8(kernel.T)
    np.testing.assert_allclose(linear(x, table, jnp.float32), x @ unrounded(table).T, atol=2e-3)
    assert table.values.dtype == np.int8
    assert np.abs(unrounded(table) - kernel.T).max() < 0.02


def test_int8_survives_a_huge_activation_on_a_nearly_constant_column():
    """As in GPT-2's head. Plain rounding is off by about 1 here."""
    x, table = normal(5, 64), normal(300, 64, seed=1)
    x[:, 0], table[:, 0] = 200, 3 + 0.01 * table[:, 0]
    assert np.abs(dot_rows(x, to_int8(table), jnp.float32) - x @ table.T).mean() < 0.1


def test_int8_of_zeros_constants_and_nan():
    for table in (np.zeros((8, 16), "f4"), np.ones((8, 16), "f4")):
        for x in (np.zeros((1, 16), "f4"), normal(1, 16)):
            actual = dot_rows(x, to_int8(table), jnp.float32)
            np.testing.assert_allclose(actual, x @ table.T, atol=1e-5)
    table[3, 4] = np.nan  # A damaged model must not look sound.
    assert np.isnan(dot_rows(x, to_int8(table), jnp.float32)).any()


def test_rows_of_an_int8_table():
    table = to_int8(normal(30, 8))
    ids = np.array([[3, 29, 0]])
    np.testing.assert_allclose(look_up(table, ids), unrounded(table)[ids], atol=1e-6)
    assert np.array_equal(unrounded(slice_rows(table, 5, 7)), unrounded(table)[5:12])


@needs_cpu
def test_bfloat16_gradients_are_close_and_multiply_no_float32():
    a, b = normal(2, 3, 5, 8), normal(2, 3, 7, 8, seed=1)

    def gradient(product):
        return jax.jit(jax.grad(lambda a, b: jnp.sin(product(a, b)).sum(), (0, 1)))

    ours = gradient(lambda a, b: einsum("bhqd,bhkd->bhqk", a, b, jnp.bfloat16))
    plain = gradient(lambda a, b: jnp.matmul(a, b.swapaxes(2, 3), precision="highest"))
    assert_trees_close(ours(a, b), plain(a, b), 0.15)
    products = [line for line in ours.lower(a, b).as_text().splitlines() if "dot_general" in line]
    assert [line.count("xbf16>") for line in products] == [2, 2, 2]


@pytest.mark.parametrize("config", [GPT2_BLOCK, dataclasses.replace(LLAMA_BLOCK, tied_head=False)])
def test_an_int8_model_equals_numpy_on_the_rounded_weights(config):
    params, tokens = random_params(config), random_tokens(config, 1, 20)

    def quantised(path, x):
        return arrange("/".join(part.key for part in path), x, "int8")

    def rounded(path, x):
        if (table := quantised(path, x)) is x:
            return x
        return unrounded(table).T if path[-1].key == "kernel" else unrounded(table)

    small = jax.tree.map_with_path(quantised, params)
    logits = jax.jit(GPT(config).apply)({"params": small}, tokens)[0]
    expected = reference.forward(config, jax.tree.map_with_path(rounded, params), tokens[0])
    np.testing.assert_allclose(logits, expected, atol=5e-3)
    before, after = (sum(x.nbytes for x in jax.tree.leaves(tree)) for tree in (params, small))
    assert after < before / 2


@pytest.mark.parametrize("change", [{"context": 64}, {"vocab_size": 60}, {"n_hidden": 8}])
def test_parameters_of_another_shape_are_refused(change):
    model = GPT(dataclasses.replace(GPT2_BLOCK, **change))
    with pytest.raises(UserError, match="has shape"):
        jax.eval_shape(model.apply, {"params": random_params(GPT2_BLOCK)}, np.zeros((1, 2), "i4"))


def test_weights_are_rearranged_once_and_come_back_as_they_were():
    params = random_params(GPT2_BLOCK)
    weights = Weights(Weights(params).arranged())
    assert weights.arranged() is weights.arranged()
    assert_trees_close(weights.plain(), params, 0)
    assert weights.plain() is weights.plain()
