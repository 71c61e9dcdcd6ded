"""The dry run, the count of FLOPs, MFU and the profiler."""

import dataclasses
import json
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from helpers import (
    LLAMA_BLOCK,
    byte_level_tokenizer,
    change,
    needs_eight_devices,
    saved_state,
    small_config,
    start,
)

import gptjax
from gptjax.config import Config, load_config
from gptjax.data.prepare import prepare
from gptjax.errors import UserError
from gptjax.model import GPT
from gptjax.training.cost import flops_per_token, peak_flops
from gptjax.training.dry_run import dry_run


@pytest.mark.parametrize(
    ("preset", "published"),
    [
        ("gpt2_medium", 354_823_168),
        ("gpt2_large", 774_030_080),
        ("gpt2_xl", 1_557_611_200),
        ("llama_1b", 1_235_814_400),  # With Llama 3's vocabulary.
    ],
)
def test_the_larger_presets_have_the_published_sizes(preset, published):
    model = load_config(preset).model
    model = dataclasses.replace(model, vocab_size=128_256) if "llama" in preset else model
    assert sum(x.size for x in jax.tree.leaves(GPT(model).parameter_shapes())) == published


def test_flops_are_those_that_xla_counts():
    model = GPT(dataclasses.replace(LLAMA_BLOCK, n_embd=512, context=128, vocab_size=1000))
    gradient = jax.grad(lambda p: (model.apply({"params": p}, jnp.zeros((1, 128), int)) ** 2).sum())
    counted = jax.jit(gradient).lower(model.parameter_shapes()).cost_analysis()["flops"]
    assert 128 * flops_per_token(Config(model=model.config)) == pytest.approx(counted, rel=0.01)


@pytest.mark.parametrize(
    ("kind", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA RTX A1000", None),
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("TPU v4 lite", None),
        ("cpu", None),
    ],
)
def test_a_devices_peak_is_found_by_its_name(kind, tflops):
    device = SimpleNamespace(device_kind=kind)
    assert peak_flops(Config(), device, jnp.bfloat16) == (tflops and tflops * 1e12)
    assert peak_flops(Config(), device, jnp.float32) is None


def test_mfu_is_logged_and_a_trace_is_written(corpus):
    config = change(small_config(corpus, "run", log_every=2), "log", peak_tflops=0.5, profile=True)
    line = gptjax.train(config).metrics
    flops = flops_per_token(gptjax.load("run").source.run.read_manifest().config)
    assert line["mfu"] == pytest.approx(line["tokens_per_s"] * flops / 0.5e12, rel=1e-3)
    assert b"jit_steps" in next(Path("run/profile").rglob("*.xplane.pb")).read_bytes()


def test_a_tracker_that_is_not_installed_is_named_before_any_work(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(UserError, match="pip install tensorboardX"):
        gptjax.train(change(Config(), "log", tensorboard=True))


@needs_eight_devices
def test_a_dry_run_foretells_a_real_one_and_makes_none(trained_run, corpus):
    config = small_config(corpus, "run", steps=150)
    plan, state = dry_run(config), saved_state(trained_run)
    assert plan.parameters == sum(x.size for x in jax.tree.leaves(state["params"]))
    assert plan.state_bytes == sum(x.nbytes for x in jax.tree.leaves(state))
    epochs = 150 * 8 * 32 / len(prepare(config.data, config.tokenizer).train)
    assert f"{epochs:.2f} epochs" in "".join(plan.lines) and plan.working_bytes > 0
    assert dry_run(change(config, "mesh", fsdp=8)).state_bytes < plan.state_bytes / 7
    assert not Path("run").exists()


@pytest.mark.system
def test_seven_billion_parameters_dry_run_on_64_virtual_devices():
    byte_level_tokenizer("tokenizer")
    shape = {"n_layer": 32, "n_embd": 4096, "n_kv_head": 32, "n_hidden": 11008, "context": 4096}
    flags = [f"--model.{name}={value}" for name, value in shape.items()]
    flags += ["--config=llama_1b", "--tokenizer.path=tokenizer", "--mesh.fsdp=64", "--dry-run"]
    status = start("train", *flags, log="log", HF_HUB_OFFLINE="1", JAX_PLATFORMS="cpu").wait(300)
    output = Path("log").read_text()
    assert status == 0 and "Devices: 64 x cpu" in output, output
    vocabulary = len(json.loads(Path("tokenizer/tokenizer.json").read_bytes())["model"]["vocab"])
    parameters = 6_738_415_616 - (2 * 32_000 - vocabulary) * 4096  # Llama 2 7B has two tables.
    assert f"{parameters:,} parameters" in output and "2.00 epochs" in output
    state = float(re.search(r"([\d.]+) GB is weights", output)[1]) * 1e9
    assert state == pytest.approx(3 * 4 * parameters / 64, rel=0.01)
