"""The accelerator path, as far as a CPU can check it. test_gpu.py has the rest."""

import functools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, needs_cpu, needs_eight_devices

from gptjax import attention
from gptjax.attention import attend, best_kernel, usable_kernel
from gptjax.config import load_config
from gptjax.mesh import ROWS, make_mesh
from gptjax.model import GPT
from gptjax.objectives import cross_entropy
from gptjax.objectives.pretrain import Pretrain, TokenBatch
from gptjax.precision import compute_dtype
from gptjax.training.optimizer import make_optimizer
from gptjax.training.step import Inputs, Stepper


def device(platform, version="", capability=None):
    client = SimpleNamespace(platform_version=version)
    return SimpleNamespace(platform=platform, client=client, compute_capability=capability)


@pytest.mark.parametrize(
    ("hardware", "kernel", "dtype"),
    [
        (device("cpu"), "plain", "float32"),
        (device("tpu"), "splash", "bfloat16"),
        (device("gpu", "PJRT C API\ncuda 13000", "9.0"), "cudnn", "bfloat16"),
        (device("gpu", "cuda 13000", "12.0"), "cudnn", "bfloat16"),
        (device("gpu", "cuda 12030", "7.5"), "plain", "float32"),
        (device("gpu", "rocm 60342", "gfx942"), "plain", "float32"),
    ],
)
def test_kernel_and_precision_follow_the_device(hardware, kernel, dtype):
    assert (best_kernel(hardware), compute_dtype("auto", hardware)) == (kernel, dtype)


@pytest.mark.parametrize(
    ("flags", "dtype"), [("avx2 avx512f", "float32"), ("fma avx512_bf16 sha_ni", "bfloat16")]
)
def test_a_cpu_trains_in_bfloat16_only_if_it_has_the_units(flags, dtype, monkeypatch, tmp_path):
    monkeypatch.setattr("gptjax.precision.CPU_DESCRIPTION", tmp_path / "cpuinfo")
    assert compute_dtype("auto", device("cpu"), training=True) == "float32"
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: {flags}\n")
    assert compute_dtype("auto", device("cpu"), training=True) == dtype
    assert compute_dtype("auto", device("cpu")) == "float32"


@pytest.mark.parametrize(
    ("kernel", "dtype", "length", "dim", "reason"),
    [
        ("cudnn", jnp.float32, 128, 64, "float32"),
        ("cudnn", jnp.bfloat16, 128, 20, "heads of width 20"),
        ("splash", jnp.bfloat16, 100, 64, "sequences of 100 tokens"),
    ],
)
def test_a_kernel_that_cannot_serve_gives_way_and_says_so_once(
    kernel, dtype, length, dim, reason, caplog
):
    usable_kernel.cache_clear()
    q = jax.random.normal(jax.random.key(0), (1, 2, length, dim), dtype)
    expected = jax.jit(attend)(q, q, q)
    for _ in range(2):
        assert np.array_equal(jax.jit(functools.partial(attend, kernel=kernel))(q, q, q), expected)
    assert len(caplog.messages) == 1 and reason in caplog.text


@needs_eight_devices
@pytest.mark.parametrize(("length", "kv_heads", "segmented"), [(128, 4, False), (384, 2, True)])
def test_splash_equals_plain_on_a_sharded_batch(length, kv_heads, segmented, monkeypatch):
    interpreted = functools.partial(attention.splash_attention, interpret=True)
    monkeypatch.setattr(attention, "splash_attention", interpreted)
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, h, length, 64)) for h in (4, kv_heads, kv_heads))
    segments = np.int32(np.arange(length) // [[100], [170]]) if segmented else None

    def output_and_gradients(kernel, dtype, *qkv):
        function = functools.partial(attend, kernel=kernel, segments=segments)
        out, backward = jax.vjp(function, *(x.astype(jnp.bfloat16).astype(dtype) for x in qkv))
        return out, backward(jnp.asarray(q, dtype))

    run = jax.jit(output_and_gradients, static_argnums=(0, 1))
    expected = run("plain", jnp.float32, q, k, v)
    with jax.set_mesh(make_mesh(jax.devices()[:2])):
        assert "pallas_call" in str(run.trace("splash", jnp.bfloat16, q, k, v).jaxpr)
        actual = run("splash", jnp.bfloat16, *jax.device_put((q, k, v), ROWS))
    assert_trees_close(actual, expected, 0.1)
    assert np.abs(np.float32(actual[0]) - expected[0]).mean() < 0.002


def lower_gpt2_step(kernel, platform, monkeypatch):
    """The gpt2 preset's whole step on 8 devices, as text, without making a single array."""
    monkeypatch.setattr(cross_entropy, "CPU_CHUNK_LOGITS", cross_entropy.ACCELERATOR_CHUNK_LOGITS)
    config = load_config("gpt2")
    tokens = SimpleNamespace(train=range(10**6))
    objective = Pretrain(GPT(config.model, jnp.bfloat16, kernel), tokens, config)
    stepper = Stepper(objective, make_optimizer(config.optim), 0)
    with jax.set_mesh(make_mesh(jax.devices())):
        rows = functools.partial(
            jax.ShapeDtypeStruct, (1, 4, 128, 1024), sharding=jax.P(None, None, "data")
        )
        batch = TokenBatch(rows(jnp.int32), rows(jnp.int32), rows(jnp.float32))
        inputs = Inputs(batch, np.ones(1, "f4"), np.ones(1, "i4"))
        traced = jax.jit(stepper.steps).trace(jax.eval_shape(stepper.init), None, inputs, 1)
        return traced.lower(lowering_platforms=(platform,)).as_text()


def assert_nothing_huge(text):
    """Neither one device's logits, nor one device's attention scores, ever exist in full."""
    sizes = {np.prod([*map(int, s.split("x"))]) for s in re.findall(r"tensor<([\dx]+)xf32>", text)}
    assert 4096 * 50304 in sizes  # A chunk of logits, padded.
    assert max(sizes) < 16 * 1024 * 50257
    assert not re.search(r"x12x(256|1024)x1024xf32", text)


@needs_eight_devices
def test_the_whole_step_lowers_for_tpu(monkeypatch):
    text = lower_gpt2_step("splash", "tpu", monkeypatch)
    assert "tpu_custom_call" in text
    assert_nothing_huge(text)


@needs_cpu
def test_the_whole_step_lowers_for_cuda(monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91500)
    text = lower_gpt2_step("cudnn", "cuda", monkeypatch)
    assert "__cudnn$fmhaSoftmax" in text and "__cudnn$fmhaSoftmaxBackward" in text
    assert_nothing_huge(text)
