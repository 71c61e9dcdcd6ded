"""An object store's emulator on loopback, TensorBoard's files, and Weights & Biases offline."""

import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from helpers import free_port, metrics, start, wait_until

from gptjax.cli import main

pytestmark = pytest.mark.system


@pytest.fixture
def flags(corpus):
    return [
        *("train", f"--data.path={corpus}", "--tokenizer.merges=40", "--optim.kind=adamw"),
        *("--model.n_layer=1", "--model.n_embd=32", "--model.context=32"),
        *("--train.log_every=5", "--train.save_every=10", "--train.steps=30"),
        *("--train.precision=float32", "--optim.lr=0.002"),
    ]


@pytest.fixture
def store(monkeypatch):
    """Every client, and every search for credentials, is pointed at the emulator."""
    port = free_port()
    host = f"127.0.0.1:{port}"
    settings = dict.fromkeys(
        ["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], f"http://{host}"
    )
    settings |= dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], host)
    settings |= {"NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "1", "FSSPEC_GCS_TOKEN": "anon"}
    settings |= {
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
    }
    settings |= {"GOOGLE_AUTH_TOKEN_FOR_TESTING": "none", "CLOUDSDK_CONFIG": str(Path.cwd())}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    code = f"""
import threading
from gcp_storage_emulator.server import create_server
create_server("127.0.0.1", {port}, in_memory=True, default_bucket="bucket").start()
print(flush=True)
threading.Event().wait()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        yield f"http://{host}/storage/v1/b/bucket/o"
        server.kill()


def fetch(address, method="GET"):
    with urllib.request.urlopen(urllib.request.Request(address, method=method)) as reply:
        return reply.read()


def finish(*arguments):
    status = start(*arguments, log="log").wait(180)
    return status, Path("log").read_text()


def test_a_run_lives_in_an_object_store(flags, store, pairs):
    def checkpoints():
        names = (item["name"].split("/") for item in json.loads(fetch(store))["items"])
        return {name[2] for name in names if name[1] == "checkpoints"}

    assert main([*flags, "--out=local", "--mesh.data=1"]) == 0
    cluster = f"--cluster.coordinator=127.0.0.1:{free_port()}", "--cluster.processes=2"
    command = *flags, "--out=gs://bucket/run", "--mesh.fsdp=2", *cluster
    pair = [start(*command, f"--cluster.process_id={i}", log=f"{i}.log") for i in (0, 1)]
    assert [process.wait(180) for process in pair] == [0, 0], Path("0.log").read_text()
    assert checkpoints() == {"20", "30"}

    fetch(f"{store}/run%2Fcheckpoints%2F30%2Fcommit_success.txt", "DELETE")  # As a kill would.
    status, output = finish(*flags, "--out=gs://bucket/run/")
    assert status == 0 and "Resuming from step 20" in output, output
    assert output.endswith("gptjax sample --model=gs://bucket/run\n")
    Path("copy").mkdir()
    Path("copy/metrics.jsonl").write_bytes(fetch(f"{store}/run%2Fmetrics.jsonl?alt=media"))
    assert metrics("copy") == [pytest.approx(line, rel=2e-3) for line in metrics("local")]
    scores = json.loads(finish("eval", "--model=gs://bucket/run", "--json")[1].splitlines()[-1])
    assert scores["loss"] == pytest.approx(metrics("copy")[-1]["val_loss"], rel=1e-4)

    tuned = "--init=gs://bucket/run", "--out=gs://bucket/lora", "--lora.rank=2", "--train.steps=1"
    status, output = finish("train", "--config=sft", f"--data.path={pairs}", *tuned)
    assert status == 0 and "\n> The " in output and "no chat template" not in output, output
    status, output = finish(*flags, "--out=gs://bucket/run", "--seed=1")
    assert status == 2 and "gs://bucket/run holds another run: seed" in output
    status, output = finish(*flags, "--out=gs://bucket/run/checkpoints")
    assert status == 2 and "something other than a run" in output
    status, output = finish(*flags, "--out=gs://missing/run")
    assert status == 2 and "Cannot use gs://missing/run" in output


def test_in_a_store_the_older_of_two_commands_stops(flags, store):
    command = *flags, "--out=gs://bucket/run", "--train.steps=1000000", "--train.save_every=300"
    with start(*command, log="older") as older:
        wait_until(lambda: "step 5/" in Path("older").read_text())
        with start(*command, log="newer") as newer:
            try:
                assert older.wait(120) == 2
            finally:
                older.kill()
                newer.kill()
    assert "Another process has begun to train" in Path("older").read_text()


def test_tensorboard_gets_what_metrics_jsonl_has(flags):
    from tensorboardX.proto.event_pb2 import Event

    assert main([*flags, "--out=run", "--mesh.data=1", "--log.tensorboard=True"]) == 0
    (file,) = Path("run/tensorboard").iterdir()
    content, found = file.read_bytes(), {}
    while content:  # Each record is a length, a checksum, the event, and a checksum.
        end = 12 + int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12:end]), content[end + 4 :]
        found |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    for line in metrics("run"):
        step = line.pop("step")
        assert {name: found[step, name] for name in line} == pytest.approx(line)
    assert (30, "val_bpb") in found


def test_wandb_gets_the_metrics_under_one_id(flags, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(name, value)
    for steps in 10, 20:
        status, output = finish(*flags, "--out=run", "--log.wandb=mine", f"--train.steps={steps}")
        assert status == 0, output
    first, second = sorted(Path("run/wandb").glob("offline-*/*.wandb"))
    assert first.name == second.name
    assert repr(metrics("run")[-1]["val_loss"])[:10].encode() in second.read_bytes()
