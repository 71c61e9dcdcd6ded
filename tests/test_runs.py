"""Which directory a command uses, and that what is in it is safe."""

import asyncio
import dataclasses
import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import pytest
from helpers import (
    assert_trees_close,
    change,
    flip_a_bit,
    metrics,
    needs_cpu,
    saved_state,
    small_config,
)

import gptjax
from gptjax.errors import UserError
from gptjax.mesh import make_mesh
from gptjax.model import GPT
from gptjax.runs.checkpoints import Saver, restore, restore_latest
from gptjax.runs.claim import claim_run
from gptjax.runs.directory import Manifest, Run, local_runs
from gptjax.sharding import shaped

CONFIG = small_config("a.txt")


def claim(config=CONFIG, fingerprint="tokens", objective="Pretrain"):
    """Claim a run, leave a checkpoint in it, and return its name."""
    with claim_run(Manifest(config, fingerprint, objective), "tiny", {}) as run:
        run.checkpoint_path(1).mkdir(parents=True, exist_ok=True)
    return run.path.name


def test_without_out_the_matching_run_is_found_or_a_new_one_named():
    wider = change(CONFIG, "model", n_embd=64)
    assert [claim(), claim(wider), claim(), claim(wider)] == ["tiny", "tiny-2", "tiny", "tiny-2"]
    assert claim(fingerprint="other text") == "tiny-3"
    assert claim(change(CONFIG, "train", steps=3)) == "tiny-4"
    assert claim(change(CONFIG, "train", log_every=1, keep=5, micro_batch_size=2)) == "tiny"
    assert claim(change(CONFIG, "data", path="moved.txt")) == "tiny"
    assert local_runs()[0].path.name == "tiny"
    assert claim(objective="Mine") == "tiny-5"


def test_an_extension_can_be_taken_back_and_never_starts_in_the_future():
    def steps(count):
        with claim_run(Manifest(change(CONFIG, "train", steps=count), "t", "o"), "tiny", {}) as run:
            return run, run.read_manifest()

    run, _ = steps(6)
    for step in 3, 6:
        run.checkpoint_path(step).mkdir(parents=True)
    assert steps(1_000_000)[1].extended_at == (6,)
    assert steps(10)[1].extended_at == (6,) and steps(6)[0] == run
    steps(10)
    run.checkpoint_path(6).rmdir()
    assert steps(10)[1].extended_at == ()


@pytest.mark.parametrize(
    ("config", "fingerprint", "message"),
    [
        (change(CONFIG, "optim", lr=0.5), "tokens", "optim.lr is 0.01 there and 0.5 here"),
        (change(CONFIG, "train", steps=2), "tokens", "train.steps is 6 there and 2 here"),
        (CONFIG, "edited", "the text in data.path, or its tokenizer, has changed"),
        (change(CONFIG, "tokenizer", kind="char"), "chars", "tokenizer.kind is None there"),
    ],
)
def test_an_out_with_another_run_is_refused_and_untouched(config, fingerprint, message):
    claim(dataclasses.replace(CONFIG, out="run"))
    before = Path("run/config.json").read_bytes()
    with pytest.raises(UserError, match=message):
        claim(dataclasses.replace(config, out="run"), fingerprint)
    assert Path("run/config.json").read_bytes() == before


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("notes", "something other than a run"),
        ("notes/a.txt", "something other than a run"),
        ("notes/a.txt/run", "Cannot write to"),
        ("theirs", "gptjax did not write it"),
    ],
)
def test_an_out_that_is_not_ours_is_refused(out, message):
    for path in Path("notes/a.txt"), Path("theirs/config.json"):
        path.parent.mkdir()
        path.write_text("{}")
    with pytest.raises(UserError, match=message):
        claim(dataclasses.replace(CONFIG, out=out))


@pytest.mark.parametrize("out", ["run", None])
def test_a_second_training_in_one_directory_is_refused(out):
    config = dataclasses.replace(CONFIG, out=out)
    with claim_run(Manifest(config, "tokens", "Pretrain"), "tiny", {}):  # noqa: SIM117
        with pytest.raises(UserError, match="Another process is training"):
            claim(config)


def test_a_run_stands_alone(trained_run, monkeypatch):
    expected = gptjax.load(trained_run).generate("The", max_new_tokens=8, temperature=0)
    shutil.copytree(trained_run, "elsewhere [1]")
    monkeypatch.setenv("GPTJAX_CACHE", "empty")
    with Path("elsewhere [1]/metrics.jsonl").open("a") as file:
        file.write("a stray line\n")
    assert gptjax.load("elsewhere [1]").generate("The", max_new_tokens=8, temperature=0) == expected
    names = {path.name for path in trained_run.glob("[!.]*")}
    assert names == {
        *("config.json", "tokenizer.model", "validation.jsonl", "metrics.jsonl", "checkpoints")
    }


def test_a_newer_format_or_a_damaged_checkpoint_is_named(trained_run):
    run = Run(Path(shutil.copytree(trained_run, "run")))
    for file in run.checkpoint_path(150).rglob("d/*"):
        file.write_bytes(b"")
    with pytest.raises(UserError, match=r"Cannot open the checkpoint .*150"):
        gptjax.load("run", checkpoint=150)
    run.config_path.write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="needs a newer gptjax"):
        gptjax.load("run")


@needs_cpu
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(trained_run, corpus, caplog):
    run = Run(Path(shutil.copytree(trained_run, "run")))
    config = small_config(corpus, "run", steps=150, eval_every=50)
    before, _ = run.saved_steps()
    flip_a_bit(run.checkpoint_path(150))
    with pytest.raises(UserError, match=f"not those saved.\nThe run also has: {before}"):
        gptjax.load("run", checkpoint="latest")

    (run.checkpoint_path(before) / "training").rename("elsewhere")
    with pytest.raises(UserError, match="No earlier one opens either, and none was touched"):
        gptjax.train(config)
    assert run.saved_steps() == [before, 150] and metrics("run") == metrics(trained_run)

    Path("elsewhere").rename(run.checkpoint_path(before) / "training")
    gptjax.train(config)
    assert f"Falling back to step {before}." in caplog.text
    assert Path("run/checkpoints/150.damaged").is_dir()
    assert_trees_close(saved_state("run"), saved_state(trained_run), 0)
    assert metrics("run") == metrics(trained_run)


@pytest.mark.parametrize(
    ("cause", "raised"),
    [
        (asyncio.CancelledError(), KeyboardInterrupt),  # What Ctrl-C becomes inside orbax.
        (RuntimeError("RESOURCE_EXHAUSTED: Out of memory"), RuntimeError),
        (ValueError("UNAVAILABLE: the network is down"), UserError),
        (OSError(errno.ESTALE, "Stale file handle"), UserError),
    ],
)
def test_a_sound_checkpoint_is_not_taken_for_damaged(trained_run, cause, raised, monkeypatch):
    async def read():
        raise cause

    async def fail(*_, **__):
        return read()

    run = Run(Path(shutil.copytree(trained_run, "run")))
    shapes = GPT(run.read_manifest().config.model).parameter_shapes()
    targets = {"params": shaped(shapes, make_mesh(jax.devices()[:1]))}
    monkeypatch.setattr(ocp.handlers.PyTreeHandler, "load", fail)
    with pytest.raises(raised) as caught:
        restore_latest(run, run.saved_steps(), targets)
    assert str(cause) in str(caught.value) and "earlier" not in str(caught.value)


def test_a_long_log_is_not_parsed_to_resume(tmp_path, monkeypatch):
    run, loads, parsed = Run(tmp_path), json.loads, []
    run.write_manifest(
        Manifest(
            change(CONFIG, "train", steps=30_000), "tokens", "Pretrain", extended_at=(5, 19_995)
        )
    )
    lines = [{"step": i, "loss" if i % 1000 else "val_loss": 1 / i} for i in range(1, 20_001)]
    run.metrics_path.write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 2')
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(text) or loads(text))
    run.rewind(19_990)
    assert run.val_losses() == {i: 1 / i for i in range(1000, 20_000, 1000)}
    assert run.last_metrics() == lines[19_989] and len(parsed) < 50
    assert run.read_manifest().extended_at == (5, 19_990)


def test_a_background_save_holds_its_own_step_while_buffers_are_donated(tmp_path):
    run, x = Run(tmp_path), jnp.zeros(4_000_000)
    add_one = jax.jit(lambda x: x + 1, donate_argnums=0)
    with Saver(run, keep_latest=9, keep_for_good=()) as saver:
        for step in range(1, 30):
            x = add_one(x)
            if step % 9 == 0:
                saver.save(step, {"params": {"x": x}})
    for step in 9, 18, 27:
        assert np.all(restore(run, step, {"params": {"x": x}})["params"]["x"] == step)


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_failed_save_is_an_error_and_spares_the_last_good_one(tmp_path):
    code = """
import pathlib, resource, jax, numpy
from gptjax.runs.checkpoints import Run, Saver
x = jax.numpy.asarray(numpy.random.default_rng(0).random(100_000, "f4"))
with Saver(Run(pathlib.Path.cwd()), 1, ()) as saver:
    saver.save(1, {"params": {"x": x}})
    saver.wait()
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # Like a disk that is full.
    saver.save(2, {"params": {"x": x + 1}})
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode and "UserError: Cannot save step 2" in result.stderr
    run, x = Run(tmp_path), np.random.default_rng(0).random(100_000, "f4")
    assert run.saved_steps() == [1]
    assert np.array_equal(restore(run, 1, {"params": {"x": jnp.asarray(x)}})["params"]["x"], x)
    run.remove_leftovers()
    assert [path.name for path in run.checkpoints_path.iterdir()] == ["1"]
