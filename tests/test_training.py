import dataclasses
import json
import math
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from helpers import (
    assert_trees_close,
    change,
    metrics,
    needs_cpu,
    needs_eight_devices,
    saved_state,
    small_config,
    story,
    train_until,
)

import gptjax
from gptjax.config import Config
from gptjax.errors import UserError
from gptjax.objectives.pretrain import Pretrain
from gptjax.runs.directory import Run


def test_a_run_learns_and_reports_what_numpy_finds(trained_run):
    lines, lm = metrics(trained_run), gptjax.load(trained_run, checkpoint="latest")
    assert [line["step"] for line in lines] == [20, 40, 50, 60, 80, 100, 120, 140, 150]
    assert lines[-1]["val_bpb"] < 0.4  # The grammar itself has 0.25 bits per byte.

    text = json.loads((trained_run / "validation.jsonl").read_bytes())["text"]
    ids, params, nats = [0, *lm.tokenizer.encode(text)], jax.device_get(lm.params), []
    for start in range(0, len(ids) - 1, 32):
        window = ids[start : start + 33]
        p = reference.softmax(reference.forward(lm.model.config, params, window[:-1]))
        nats += list(-np.log(p[range(len(p)), window[1:]]))
    assert lines[-1]["val_loss"] == pytest.approx(np.mean(nats), rel=1e-4)
    assert lines[-1]["val_bpb"] == pytest.approx(sum(nats) / math.log(2) / len(text.encode()), 1e-4)


@needs_cpu
@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_resumed_equals_uninterrupted(kind, corpus, monkeypatch):
    config = small_config(corpus, steps=20, log_every=7, micro_batch_size=4)
    config = change(change(config, "model", dropout=0.2), "optim", kind=kind)
    gptjax.train(dataclasses.replace(config, out="straight"))

    config = dataclasses.replace(config, out="stopped")
    outcome = train_until(7, config, monkeypatch)
    assert (outcome.step, outcome.signal) == (7, signal.SIGINT)
    with Path("stopped/metrics.jsonl").open("a") as file:  # As if a later attempt had been killed.
        file.write('{"step": 14, "loss": 9}\n{"step": 2')
    gptjax.train(change(config, "train", save_every=3))
    assert_trees_close(saved_state("stopped"), saved_state("straight"), 0)
    assert metrics("stopped") == metrics("straight")


@needs_eight_devices
@pytest.mark.system
def test_eight_devices_equal_one_and_checkpoints_move_between_them(corpus, monkeypatch, caplog):
    config = change(small_config(corpus, "one", log_every=1), "model", dropout=0.1)
    gptjax.train(config)
    config = dataclasses.replace(config, out="eight")
    train_until(3, change(config, "mesh", data=None), monkeypatch)
    assert "Devices: 8 x" in caplog.text
    gptjax.train(change(config, "mesh", data=2))
    assert_trees_close(gptjax.load("eight").params, gptjax.load("one").params, 1e-4)
    assert metrics("eight") == [pytest.approx(line, rel=1e-4) for line in metrics("one")]


def test_reading_results_late_changes_nothing(corpus, monkeypatch):
    """Accelerators take one step a call and run ahead of the host."""
    config = small_config(corpus, "cpu", steps=12, log_every=2, eval_every=5, save_every=7, keep=9)
    gptjax.train(config)
    monkeypatch.setattr("gptjax.training.layout.Layout.is_accelerated", True)
    gptjax.train(dataclasses.replace(config, out="ahead"))
    assert metrics("ahead") == [pytest.approx(line, rel=1e-4) for line in metrics("cpu")]
    assert Run(Path("ahead")).saved_steps() == [5, 7, 10, 12]


def test_more_steps_extend_a_run(trained_run, corpus, caplog):
    shutil.copytree(trained_run, "run")
    gptjax.train(small_config(corpus, "run", steps=160, eval_every=2, log_every=1, keep=1))
    assert "warms up again" in caplog.text
    rates = [line["lr"] for line in metrics("run") if line["step"] > 150]
    assert len(rates) == 10 and rates[0] == 0.01 and rates == sorted(rates, reverse=True)
    run = Run(Path("run"))
    assert set(run.saved_steps()) == {150, run.best_step(), 160}


def test_best_and_latest_both_survive(corpus, caplog):
    class Overfits(Pretrain):
        scores = iter([3.0, 1.0, 2.0, 4.0, 5.0, 6.0])

        def validate(self, *_):
            return {"val_loss": next(self.scores)}

    config = small_config(corpus, "run", eval_every=1, save_every=3, keep=1)
    gptjax.train(config, make_objective=Overfits)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["2", "6"]
    best, latest = gptjax.load("run"), gptjax.load("run", checkpoint="latest")
    assert "step 2 (the best by validation loss; the latest is 6)" in caplog.text
    assert_trees_close(latest.params, saved_state("run")["params"], 0)
    assert not np.array_equal(*(lm.params["final_norm"]["scale"] for lm in (best, latest)))


def test_gradients_that_stay_nan_stop_the_run(corpus, caplog):
    class Poisoned(Pretrain):
        def batch(self, step):
            batch = super().batch(step)
            return batch._replace(weights=batch.weights * (np.nan if step >= 4 else 1))

    with pytest.raises(UserError, match="Stopped at step 15: the last 11 gradients were NaN"):
        config = small_config(corpus, "run", steps=50, log_every=5, save_every=5)
        gptjax.train(config, make_objective=Poisoned)
    assert "Skipped 1 of the steps up to 5" in caplog.text
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(saved_state("run")))
    assert "NaN" not in Path("run/metrics.jsonl").read_text()


def test_a_short_corpus_says_how_much_is_needed():
    Path("short.txt").write_text(story(3))
    with pytest.raises(UserError, match="need at least 33"):
        gptjax.train(small_config("short.txt", "run"))
    assert not Path("run").exists()


@needs_eight_devices
@pytest.mark.parametrize(
    ("devices", "train", "message"),
    [
        (None, {"batch_size": 14}, "Try --train.batch_size=16"),
        (2, {"batch_size": 16, "micro_batch_size": 5}, "Try --train.micro_batch_size=4"),
        (9, {}, "more devices than the 8"),
    ],
)
def test_a_batch_that_does_not_divide_is_refused_before_any_work(devices, train, message):
    with pytest.raises(UserError, match=message):
        gptjax.train(change(change(Config(), "train", **train), "mesh", data=devices))
