"""The races must keep running. Their speeds are not tested."""

import itertools
import json
import os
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


CONTESTANT = """
import time, contest

def work(warm_up):
    def generate():
        began = time.time()
        time.sleep(0.05 if calls else warm_up)
        calls.append((began, time.time()))

    calls = []
    open(f"{warm_up}.began", "w").close()
    while len([*contest.Path().glob("*.began")]) < 3:
        time.sleep(0.01)
    return contest.decoding_speed(generate, 1, 1) | {"calls": calls}

contest.serve([work], lambda: None)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_contestants_warm_up_together_and_are_timed_alone():
    paths = {"PYTHONPATH": str(Path(__file__).parent.parent / "benchmarks"), "RACE_TRACK": "."}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", CONTESTANT, "work", json.dumps({"warm_up": seconds})],
            env=os.environ | paths,
            stdout=subprocess.PIPE,
        )
        for seconds in (0.1, 0.11, 0.3)
    ]
    calls = [json.loads(process.communicate(timeout=60)[0])["calls"] for process in processes]
    timed = sorted(span for own in calls for span in own[1:])
    assert max(own[0][1] for own in calls) <= timed[0][0]
    assert all(before[1] <= after[0] for before, after in itertools.pairwise(timed))
