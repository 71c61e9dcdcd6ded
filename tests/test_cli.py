import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import tensorstore

import gptjax
from gptjax.cli import main
from gptjax.config import DataConfig, TrainConfig, load_config, presets
from gptjax.errors import UserError
from gptjax.model import GPT

ROOT = Path(__file__).parent.parent
SMALL = ["--model.n_layer=1", "--model.n-embd=32", "--model.context=32", "--optim.kind=adamw"]


def script(name, *flags, **environment):
    command = [sys.executable, ROOT / name, *flags]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        env=os.environ | environment,
    )


def test_both_scripts_on_the_standard_library():
    flags = [f"--config={ROOT}/configs/tiny.py", *SMALL, "--train.steps=30"]
    with script("train.py", *flags) as process:
        out, err = process.communicate()
    assert process.returncode == 0, err
    assert all(word in err for word in ("Devices:", "parameters", "epochs", "tokens/s", "left"))
    assert "\x1b" not in err and "Traceback" not in err
    assert "bits per byte" in out and out.endswith("python sample.py --model=runs/tiny\n")

    with script(
        "sample.py", "--prompt=import", "--temperature=0", "--max_new_tokens=20"
    ) as process:
        out, err = process.communicate()
    lm = gptjax.load("runs/tiny", "auto")
    assert out == "import" + lm.generate("import", temperature=0, max_new_tokens=20) + "\n"
    assert "runs/tiny at step 30" in err


@pytest.mark.system
def test_a_second_command_finds_its_programs_compiled(trained_run):
    def sample(cache):
        flags = f"--model={trained_run}", "--seed=0", "--quantize=int8", "--speculate=2"
        with script("sample.py", *flags, GPTJAX_CACHE=cache, JAX_LOG_COMPILES="1") as process:
            out, err = process.communicate()
        assert process.returncode == 0, err
        return out, "cache hit for 'jit_decode'" in err

    text, was_cached = sample("cache")
    assert not was_cached
    assert sample("cache") == (text, True)
    Path("a file").touch()
    assert sample("a file") == (text, False)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.system
def test_sigterm_saves_and_says_how_to_resume(corpus):
    flags = [f"--data.path={corpus}", "--out=my run", *SMALL, "--train.steps=1000000"]
    with script("train.py", *flags) as process:
        assert any(line.startswith("step 20/") for line in process.stderr)
        process.terminate()
        *_, saved, command = process.stderr.read().splitlines()
    assert process.returncode == 128 + signal.SIGTERM
    assert shlex.split(command) == ["python", "train.py", *flags]
    step = saved.split()[2].replace(",", "")
    assert Path("my run/checkpoints", step).is_dir()


def test_sample_json_and_text_agree(trained_run, capsys):
    Path("prompts.txt").write_bytes("The cat\r\n\r\n你好\r\n".encode("utf-8-sig"))
    flags = ["sample", f"--model={trained_run}", "--prompt-file=prompts.txt", "--num_samples=2"]
    flags += ["--seed=1", "--max_new_tokens=40", "--stop=owl", "--stop", "never"]
    assert main([*flags, "--json"]) == 0
    samples = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [sample["prompt"] for sample in samples] == ["The cat", "The cat", "你好", "你好"]
    for sample in samples:
        assert list(sample) == ["prompt", "text", "tokens", "finish_reason", "tokens_per_s"]
        assert "owl" not in sample["text"] and sample["tokens_per_s"] > 0
        assert sample["finish_reason"] == "stop" or sample["tokens"] == 40
    assert main(flags) == 0
    texts = [sample["prompt"] + sample["text"] + "\n" for sample in samples]
    assert capsys.readouterr().out == ("-" * 40 + "\n").join(texts)


def test_prepare_does_the_work_once(corpus, capsys):
    flags = ["prepare", f"--data.path={corpus}", "--tokenizer.kind=char", "--data.val_fraction=0.3"]
    assert main(flags) == 0
    first = capsys.readouterr()
    assert main(flags) == 0
    assert capsys.readouterr() == (first.out, "") and "Tokenising" in first.err
    assert Path(first.out.split("Folder:")[1].strip(), "train.bin").is_file()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Try train, sample"),
        ("train --model.n_layers=2", "Did you mean --model.n_layer?"),
        ("train --train.steps=many", "--train.steps"),
        ("train --optim.kind=sgd", "adamw"),
        ("train --model.n_head=5", "error: model.n_head=5 does not divide"),
        ("train --config=tinny", "Presets: dpo, fast, finetune, gpt2, gpt2_large"),
        ("train --config=typo.py", "typo.py, line 2: TypeError"),
        ("train --config=empty.py", "must set `config"),
        ("prepare --data.path=novel.txt", "no file or folder novel.txt"),
        ("prepare --data.encoding=klingon", "data.encoding=klingon is unknown"),
        ("prepare --config=gpt2 --tokenizer.vocab_size=999", "cannot resize"),
        ("train --cluster.processes=2", "Give all of --cluster.coordinator"),
        ("train --mesh.tensor=3", "Try --mesh.tensor=2"),
        ("sample --model=s3://bucket/run", "only to gs://"),
        ("export", "--out=FOLDER"),
        ("eval --task=lambada", "needs --data"),
        ("eval --shots=2", "Only --task=choice"),
        ("sample --model=runs/tinny", "runs/tinny does not exist"),
        ("sample", "no trained run under runs/"),
        ("sample --model=.", "no config.json"),
        ("sample --temperature=-1", "temperature must be 0 or more"),
        ("sample --prompt_file=missing.txt", "missing.txt"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(command, message, capsys):
    Path("typo.py").write_text("from gptjax.config import Config\nconfig = Config(sede=1)\n")
    Path("empty.py").touch()
    assert main(command.split()) == 2
    out, err = capsys.readouterr()
    assert out == "" and message in err and err.count("\n") == 1


def test_running_out_of_memory_names_the_flags_that_help(monkeypatch, capsys):
    monkeypatch.setattr("gptjax.cli.train.train", lambda *_: jnp.ones(2**46).block_until_ready())
    assert main(["train"]) == 2
    message = capsys.readouterr().err
    assert all(flag in message for flag in ("micro_batch_size", "remat", "mesh.fsdp", "dry_run"))


def test_config_files_may_use_paths_and_exponents():
    assert (TrainConfig(steps=1e4).steps, DataConfig(Path("a.txt")).path) == (10_000, "a.txt")
    with pytest.raises(UserError, match=r"train\.steps must be a whole number, not '10'"):
        TrainConfig(steps="10")


def test_help_shows_the_presets_values(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--config=gpt2", "--help"])
    assert "19073" in capsys.readouterr().out


def test_fast_is_gpt2s_size_on_half_the_tokens():
    fast, gpt2 = load_config("fast"), load_config("gpt2")
    shapes = GPT(fast.model).parameter_shapes()
    assert sum(x.size for x in jax.tree.leaves(shapes)) == pytest.approx(124_439_808, rel=0.01)
    tokens = [c.train.steps * c.train.batch_size * c.window for c in (fast, gpt2)]
    assert tokens[0] <= tokens[1] / 2


def test_presets_are_found_by_name_and_by_path():
    assert {name: load_config(name) for name in presets()} == {
        path.stem: load_config(path) for path in (ROOT / "configs").glob("*.py")
    }


def test_a_read_that_ends_after_its_loop_is_silent_and_other_faults_are_not(capsys, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)
    assert main(["no-such-command"]) == 2
    capsys.readouterr()
    promise, read = tensorstore.Promise.new()

    async def abandon():
        read.__await__()

    loop = asyncio.new_event_loop()
    loop.run_until_complete(abandon())
    loop.close()
    promise.set_result(0)
    assert capsys.readouterr().err == ""

    class Faulty:
        def __del__(self):
            raise RuntimeError("another fault")

    Faulty()
    assert "another fault" in capsys.readouterr().err
