"""Two real processes on loopback, with two virtual devices each."""

import signal
import time
from pathlib import Path

import pytest
from chat_helpers import tuning
from helpers import (
    assert_trees_close,
    flip_a_bit,
    free_port,
    metrics,
    saved_state,
    start,
    wait_until,
)

import gptjax
from gptjax import hosts
from gptjax.cli import main
from gptjax.runs.directory import Run

STEPS = 60
system = pytest.mark.system


@pytest.fixture(scope="module")
def flags(corpus):
    return [
        "train",
        *(f"--data.path={corpus}", "--tokenizer.merges=40", "--data.val_bytes=2000"),
        *("--model.n_layer=1", "--model.n_embd=32", "--model.n_hidden=64", "--model.context=32"),
        *(f"--train.steps={STEPS}", "--train.batch_size=8", "--train.precision=float32"),
        *("--train.log_every=2", "--train.save_every=10", "--optim.lr=0.002"),
    ]


@pytest.fixture(scope="module")
def alone(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone") / "run"
    assert main([*flags, f"--out={out}", "--mesh.data=1"]) == 0
    return out


@pytest.fixture
def pair(flags):
    """Starts both processes. `second` is added to the flags of process 1 alone."""
    started = []

    def launch(*more, second=(), environments=({}, {}), command=flags):
        place = f"--cluster.coordinator=127.0.0.1:{free_port()}", "--cluster.processes=2"
        for i, environment in enumerate(environments):
            own = [] if "SLURM_PROCID" in environment else [*place, f"--cluster.process_id={i}"]
            arguments = *command, "--out=run", *own, *more, *(second if i else ())
            environment = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"} | environment
            started.append(start(*arguments, log=f"{i}.log", **environment))
        return started[-2:]

    yield launch
    for process in started:
        process.kill()
        process.wait()


def statuses(processes):
    return [process.wait(180) for process in processes]


def log(process):
    return Path(f"{process}.log").read_text()


def assert_same_run(actual, expected):
    assert_trees_close(saved_state(actual)["params"], saved_state(expected)["params"], 2e-4)
    assert metrics(actual) == [pytest.approx(line, rel=2e-3) for line in metrics(expected)]


@system
def test_slurm_is_found_and_two_processes_match_one(pair, alone):
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "localhost", "SLURM_LOCALID": "0"}
    slurm |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    port = free_port()
    slurm |= {
        "JAX_COORDINATOR_PORT": f"{port}",
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    environments = [slurm | {"SLURM_PROCID": str(i)} for i in range(2)]
    processes = pair("--mesh.fsdp=2", "--train.micro_batch_size=1", environments=environments)
    assert statuses(processes) == [0, 0], log(0) + log(1)
    assert "4 x cpu (data 2 x fsdp 2) in 2 processes" in log(0)
    assert "Validation loss" in log(0) and "loss" not in log(1)
    assert_same_run("run", alone)
    texts = [gptjax.load(run).generate("The", temperature=0) for run in ("run", alone)]
    assert texts[0] == texts[1]


@system
def test_a_run_outlives_a_signal_a_kill_and_a_damaged_shard(pair, alone):
    run = Run(Path("run"))
    mesh = "--mesh.fsdp=2", "--mesh.tensor=2"
    own_cache = [{}, {"GPTJAX_CACHE": "another cache"}]
    processes = pair(*mesh, environments=own_cache)
    wait_until(lambda: "step 4/" in log(0))
    processes[1].send_signal(signal.SIGTERM)
    assert statuses(processes) == [143, 143], log(0) + log(1)
    assert "prepare a copy" in log(0)
    assert f"Saved step {run.latest_step()} " in log(0) and run.latest_step() < STEPS

    for victim, step in (1, 20), (0, 40):
        processes = pair(*mesh)
        wait_until(lambda step=step: run.latest_step() >= step)
        processes[victim].kill()
        began = time.monotonic()
        assert processes[1 - victim].wait(hosts.SILENT_SECONDS + 30) != 0
        print(f"Process {1 - victim} ended {time.monotonic() - began:.0f} s after the other.")

    *_, before, latest = run.saved_steps()
    flip_a_bit(run.checkpoint_path(latest), process=1)
    assert statuses(pair(*mesh)) == [0, 0], log(0) + log(1)
    assert f"Falling back to step {before}." in log(0)
    assert_same_run("run", alone)


@system
def test_a_mistake_stops_every_process_with_its_cause(pair):
    assert statuses(pair(second=["--optim.lr=0.5"])) == [2, 2]
    assert all("optim.lr is 0.002 in process 0 but 0.5 in process 1" in log(i) for i in (0, 1))
    Path("run").mkdir()
    Path("run/notes.txt").touch()
    assert statuses(pair()) == [2, 2]
    assert all("holds something other than a run" in log(i) for i in (0, 1))


@pytest.mark.parametrize(
    ("environment", "is_tpu", "expected"),
    [
        ({}, False, False),
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8"}, False, False),  # A batch script, without srun.
        ({"SLURM_STEP_NODELIST": "a", "SLURM_STEP_NUM_TASKS": "1"}, False, False),
        ({"SLURM_STEP_NODELIST": "a", "SLURM_STEP_NUM_TASKS": "8"}, False, True),
        ({"KUBERNETES_SERVICE_HOST": "a", "TPU_WORKER_HOSTNAMES": "a,b"}, False, False),
        ({}, True, True),
        ({"TPU_SKIP_MDS_QUERY": "1"}, True, False),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, True, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": "1"}, True, True),
    ],
)
def test_only_a_sign_of_a_cluster_leads_to_the_network(environment, is_tpu, expected, monkeypatch):
    calls = []
    monkeypatch.setattr("os.environ", environment)
    monkeypatch.setattr("jax._src.cloud_tpu_init.running_in_cloud_tpu_vm", is_tpu)
    monkeypatch.setattr("jax.distributed.initialize", lambda *args, **_: calls.append(args))
    hosts.join(None, 1, None)
    assert not calls
    hosts.join(None, None, None)
    assert bool(calls) == expected


@system
def test_two_processes_tune_as_one_does(pair, base, pairs):
    settings = tuning("grpo", base, pairs, batch_size=8, micro_batch_size=1).as_dict()
    Path("config.py").write_text(
        f"from gptjax.config import Config\nsettings = {settings}\n"
        "settings['grpo']['reward'] = lambda answer, record: len(answer)\n"
        "config = Config.from_dict(settings)\n"
    )
    command = ["train", "--config=config.py", "--lora.rank=2"]
    assert main([*command, "--out=alone"]) == 0
    processes = pair("--mesh.data=2", "--mesh.fsdp=2", command=command)
    assert statuses(processes) == [0, 0], log(0) + log(1)
    assert metrics("run") == [pytest.approx(line, rel=2e-3, abs=1e-4) for line in metrics("alone")]
    assert_trees_close(gptjax.load("run").params, gptjax.load("alone").params, 2e-3)
