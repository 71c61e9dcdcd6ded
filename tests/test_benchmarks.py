"""The races must keep running. Their speeds are not tested."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.peer
def test_both_sides_finish_a_small_race(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    import contest
    import throughput

    shapes = {"small": ((65, 16, 1, 2, 32), 4, 2)}
    model = {"model_type": "gpt2", "vocab_size": 5000, "n_layer": 1, "n_embd": 32, "n_head": 2}
    settings = {"CPU_SHAPES": shapes, "GPU_SHAPES": shapes, "MODELS": {"small": model}}
    for name, value in (settings | {"NEW_TOKENS": 4}).items():
        monkeypatch.setattr(throughput, name, value)
    arena = contest.Arena(tmp_path, [sys.executable], eager=True)
    throughput.train(arena)
    throughput.decode(arena, None)
    out, err = capsys.readouterr()
    assert not arena.has_failed, err
    rows = [line.split(" | ") for line in out.splitlines() if line.startswith("| small")]
    assert {row[1].split(",")[0] for row in rows} == {"gptjax", "transformers"}
    assert all(float(row[2].replace(",", "")) > 0 for row in rows)

    arena.minutes = 1e-9
    throughput.train(arena)
    assert "not timed" in capsys.readouterr().out


@pytest.mark.system
@pytest.mark.skipif(sys.platform != "linux", reason="the drill needs Linux")
def test_the_short_fault_drill():
    drill = Path(__file__).parent.parent / "benchmarks/drill.py"
    result = subprocess.run([sys.executable, drill, "--kills=4"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(": the same.") == 7


@pytest.mark.system
@pytest.mark.skipif(sys.platform != "linux", reason="the soak needs Linux")
def test_the_server_outlasts_a_thousand_mixed_requests(base):
    soak = Path(__file__).parent.parent / "benchmarks/soak.py"
    result = subprocess.run([sys.executable, soak, "--model", base], capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result
    assert "sound: 200" in result.stdout and "hang-up" in result.stdout
