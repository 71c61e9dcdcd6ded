import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import change, metrics, small_config, write
from matplotlib.figure import Figure
from matplotlib.image import imread

import gptjax
from gptjax import reporting
from gptjax.cli import main
from gptjax.runs import metrics as log_file


@pytest.fixture
def drawn(monkeypatch):
    """The lines of each panel, by its title."""
    panels, save = {}, Figure.savefig

    def spy(figure, *arguments, **keywords):
        for axes in figure.axes:
            panels[axes.get_title("left")] = [line.get_xydata().tolist() for line in axes.lines]
        save(figure, *arguments, **keywords)

    monkeypatch.setattr(Figure, "savefig", spy)
    return panels


def points(run, key):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [[line["step"], line[key]] for line in lines if key in line]


def test_training_logs_its_rate_and_leaves_its_loss_plot(corpus, drawn, monkeypatch, caplog):
    monkeypatch.setattr("gptjax.training.pipeline.plot_loss", reporting.plot_loss)
    config = small_config(corpus, "run", log_every=1)
    config = change(config, "optim", warmup=0.3, cooldown=0.5, schedule="linear", final_lr_ratio=0)
    gptjax.train(config)
    assert [line["lr"] for line in metrics("run")] == [0.005, 0.01, 0.01, 0.01, 0.01, 0.005]
    assert [*drawn.values()] == [[points("run", "loss"), points("run", "val_loss")]]
    assert imread("run/loss.png").std() > 0

    Path("run/loss.png").unlink()
    Path("run/loss.png").mkdir()
    assert gptjax.train(config).step == 6 and "plot was not written" in caplog.text


def test_finished_and_running_runs_share_the_panels(trained_run, drawn, capsys):
    name = "runs/_a $b$ & c"
    shutil.copytree(trained_run, name, ignore=shutil.ignore_patterns("checkpoints"))
    lines = [
        '{"step": 5, "loss": 2.5, "val_reward": 1}',
        "\0\0",
        '{"step": "x"}',
        '{"step": 9, "lo',
    ]
    write(f"{name}/metrics.jsonl", "\n".join(lines))
    assert main(["report", str(trained_run), name, "--out=both.svg"]) == 0
    for key, title in reporting.PANELS.items():
        assert drawn[title][0] == points(trained_run, key) != []
    assert drawn[reporting.PANELS["loss"]][2:] == [[[5, 2.5]]]
    assert drawn["Validation reward"] == [[[5, 1]]]
    assert "_a $b$ & c" in [*ElementTree.parse("both.svg").getroot().itertext()]
    assert "_a $b$ & c:  step 5/150  loss 2.5000" in capsys.readouterr().out
    assert [history.name for history in gptjax.report(out="both.svg")] == ["_a $b$ & c"]


def test_a_long_log_is_thinned_but_keeps_its_end_and_its_spikes(trained_run, drawn, monkeypatch):
    Path("run").mkdir()
    shutil.copy(trained_run / "config.json", "run")
    lines = [{"step": i, "loss": 1, "grad_norm": 50 if i == 777 else 1} for i in range(1, 5001)]
    lines[1233]["val_loss"] = 2
    write("run/metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    gptjax.report("run", "long.pdf")
    norms = np.array(drawn["Gradient norm"][0])
    assert len(norms) == 1000 and norms.max(axis=0).tolist() == [5000, 50]
    monkeypatch.setattr(log_file, "MOST_SAMPLED", 10)
    steps = [line["step"] for line in log_file.sample(Path("run/metrics.jsonl"))]
    assert steps == sorted([1234, *range(500, 5001, 500)])


def test_mistakes_are_named(trained_run, capsys):
    Path("new").mkdir()
    shutil.copy(trained_run / "config.json", "new")
    write("photo.png", "mine")
    for flags, message in [
        ([], "no run under runs/"),
        (["nowhere"], "is not a run"),
        (["new"], "no step has been logged"),
        ([str(trained_run), "--out=a.jpg"], "must end in .png or"),
        ([str(trained_run), "--out=photo.png"], "gptjax did not write it"),
    ]:
        assert main(["report", *flags]) == 2
        assert message in capsys.readouterr().err
