import json
import shutil
import signal
import statistics
from pathlib import Path

import pytest
from helpers import metrics, story, write

import gptjax
from gptjax.cli import main
from gptjax.config import load_config
from gptjax.errors import UserError
from gptjax.sweeps.grid import cells
from gptjax.sweeps.law import Law
from gptjax.sweeps.running import Result, Runner
from gptjax.training.monitor import Monitor


@pytest.fixture
def small(corpus):
    shutil.copy(corpus, "story.txt")
    source = "from helpers import small_config\nconfig = small_config('story.txt', log_every=3)"
    return write("small.py", source)


def swept(capsys, *flags):
    capsys.readouterr()
    assert main(["sweep", *flags, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_sweep_goes_on_after_ctrl_c_and_skips_what_is_finished(small, capsys, monkeypatch):
    flags, finished, calls = [f"--config={small}", "--seed", "0,1"], Monitor.finished, []

    def counted(self, call, stats):
        calls.append(call.steps)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return finished(self, call, stats)

    monkeypatch.setattr(Monitor, "finished", counted)
    assert main(["sweep", *flags]) == 130
    (row,) = swept(capsys, *flags)["rows"]
    assert calls == [range(3), range(3, 6)] * 2
    scores = [metrics(run)[-1]["val_bpb"] for run in row["runs"]]
    assert row["mean"] == pytest.approx(sum(scores) / 2) and len({*scores}) == 2
    assert row["spread"] == pytest.approx(statistics.stdev(scores))
    assert row["tokens"] == 6 * 8 * 32 and row["seconds"] > 0
    vocab = gptjax.load(row["runs"][0]).tokenizer.vocab_size
    assert row["parameters"] == 32 * (vocab + 32 + 12 * 32 + 3)
    assert Path("runs/sweep/sweep.png").read_bytes().startswith(b"\x89PNG")

    # Another grid finds the runs that it shares, and outlives one that diverges.
    flags = f"--config={small}", "--optim.lr=3e38,0.01"
    wild, old = swept(capsys, *flags)["rows"]
    assert wild["mean"] is None and old["runs"] == row["runs"][:1]
    calls.clear()
    assert swept(capsys, *flags, "--tune=optim.lr")["rows"] == [old] and not calls

    # A run that was extended by hand no longer stands for its row.
    assert main(["train", flags[0], "--seed=1", f"--out={row['runs'][1]}", "--train.steps=9"]) == 0
    assert main(["sweep", flags[0], "--seed=1"]) == 2 and "9 there" in capsys.readouterr().err
    write("story.txt", story(1500, seed=1))
    assert main(["sweep", *flags]) == 2 and "has changed" in capsys.readouterr().err


def test_seconds_decide_the_steps_once(small, monkeypatch):
    monkeypatch.setattr("gptjax.sweeps.running.PROBE_SECONDS", 0.05)
    grid = {"config": small, "architecture": ["ngram", "nplm"], "seed": [0, 1]}
    first = gptjax.sweep(grid, seconds=0.05)
    (speed,) = json.loads(Path("runs/sweep/sweep.json").read_text())["steps_per_second"].values()
    counted, trained = first.rows
    assert [len(row.runs) for row in first.rows] == [1, 2]
    assert trained.runs[1].metrics["step"] == pytest.approx(0.05 * speed + 0.5, abs=0.5)
    assert counted.runs[0].epochs == 1
    assert gptjax.sweep(grid, seconds=0.05) == first


def test_settings_that_do_not_reach_a_model_make_no_more_runs_of_it():
    grid = {"config": ["ngram", "lstm", "tiny"], "optim.lr": [0.01, 0.02], "ngram.order": [2, 3, 4]}
    grid[("model.n_embd", "model.n_head")] = [(60, 3), (64, 4)]
    found = cells(grid)
    assert [cell.config.architecture for cell in found] == ["ngram"] * 3 + ["lstm"] * 4 + [
        "gpt"
    ] * 4
    assert found[0].labels == {"config": "ngram", "ngram.order": 2}
    assert found[-1].title == "config=tiny optim.lr=0.02 model.n_embd=64 model.n_head=4"
    assert len({cell.file_name for cell in found}) == 11
    assert cells({"architecture": "lstm", "model.n_embd": 51})[0].config.model.n_embd == 51


@pytest.fixture
def by_law(monkeypatch):
    """Runs that are not trained, but have the losses of a known law, worse at a rate of 0.1."""
    law = Law(1.2, 60, 300, 0.4, 0.45)

    def result(cell):
        config = cell.config
        n, d = 36 * config.model.n_embd**2, 2048 * config.train.steps
        loss = law.loss(n, d) + (config.optim.lr == 0.1) * n / 1e6
        return Result(cell, Path(cell.file_name), {"val_bpb": loss}, n, d, 1.0, d / 1e7, "text")

    monkeypatch.setattr(Runner, "run", lambda self, cells: [*map(result, cells)])
    monkeypatch.setattr("gptjax.sweeps.law.RESAMPLES", 10)
    Path("runs/sweep").mkdir(parents=True)
    return law


def test_the_law_is_fitted_to_the_tuned_rows_of_few_epochs(by_law, capsys, caplog):
    flags = ["--model.n-embd=32,64,128", "--train.steps=100,400,1600,99999"]
    flags += "--optim.lr=0.1,0.01,0.001", "--tune=optim.lr", "--budget=1e15"
    (law,) = swept(capsys, *flags)["laws"]
    assert [law["alpha"][0], law["beta"][0]] == pytest.approx([0.4, 0.45], abs=1e-3)
    assert law["best_parameters"][0] == pytest.approx(by_law.best_size(1e15), rel=1e-2)
    assert Path("runs/sweep/scaling.png").exists()
    assert main(["sweep", *flags]) == 0
    printed = capsys.readouterr()
    assert "L(N, D) = 1.200 + 60 / N^0.400 + 300 / D^0.450" in printed.out
    assert "leaves out 3 rows of over 4 epochs" in printed.err


def test_it_says_when_there_is_no_law(by_law):
    summary = gptjax.sweep({"model.n_embd": [32, 64], "train.steps": [100, 400, 1600]})
    assert "cannot support a scaling law. It takes 3 model sizes" in str(summary)
    assert [path.name for path in summary.plots] == ["sweep.png"]
    grid = {("model.n_embd", "optim.lr"): [(32, 0.01), (64, 0.02)], "train.steps": [100, 400]}
    assert "add --tune=optim.lr" in str(gptjax.sweep(grid))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give the settings"),
        ("--optim.lrr=1,2", "Did you mean optim.lr?"),
        ("--optim.lr=0.1,fast", "must be a number, not 'fast'"),
        ("--optim.lr=0.1, 0.2", "without spaces"),
        ("--optim.lr", "needs a value"),
        ("--seed=1 --seed=2", "given twice"),
        ("--model.n_embd=64,65", "does not divide"),
        ("--model.n_layer:model.n_embd=2:64,4", "needs 2 values"),
        ("--train.log_every=1,2", "does not change a result"),
        ("--lora.alpha=1,2", "no effect"),
        ("--seed=0,1 --tune=optim.lr", "give it several values"),
        ("--data.path=a,b --tune=data.path", "changes what is scored"),
        ("--data.path=story.txt,absent.txt", "absent.txt"),
        ("--architecture=lstm,absent.py:Mine", "no file absent.py"),
        ("--train.steps:seed=5:0 --seconds=5", "either seconds"),
        ("--seed=0,1 --out=.", "something other than a sweep"),
        (f"--seed={','.join(map(str, range(5001)))}", "at most 5,000"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_before_any_training(small, flags, message, capsys):
    assert main(["sweep", *flags.split(), *[f"--config={small}"] * bool(flags)]) == 2
    assert message in capsys.readouterr().err and not Path("runs").exists()


def test_a_trained_model_brings_its_preset_and_its_size(trained_run):
    assert cells({"init": trained_run})[0].config.optim == load_config("finetune").optim
    with pytest.raises(UserError, match="n_layer cannot change"):
        cells({"init": trained_run, "model.n_layer": [1, 2]})
