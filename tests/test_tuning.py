"""The stages of tuning, through the one loop."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from chat_helpers import END, EOS, assistant, base_model, jsonl, records, tuning, user
from helpers import (
    assert_trees_close,
    change,
    flip_a_bit,
    metrics,
    needs_cpu,
    needs_eight_devices,
    saved_state,
    small_config,
    train_until,
)

import gptjax
from gptjax.cli import main
from gptjax.config import GrpoConfig, LoraConfig, MeshConfig, OptimConfig, load_config
from gptjax.digests import describe_function
from gptjax.errors import UserError
from gptjax.objectives.pretrain import Pretrain
from gptjax.scoring.packing import Request


def with_lora(config):
    return replace(config, lora=LoraConfig(rank=2))


@pytest.fixture(scope="module")
def reward_run(base, pairs, tmp_path_factory):
    config = tuning("reward", base, pairs, tmp_path_factory.mktemp("reward") / "run", steps=30)
    return gptjax.train(replace(with_lora(config), optim=OptimConfig(lr=0.01))).path


def test_a_lora_run_trains_only_adapters_and_stands_alone(pairs, caplog):
    config = with_lora(tuning("sft", base_model("model"), pairs, steps=None))
    outcome = gptjax.train(replace(config, optim=OptimConfig(lr=0.01)))
    assert "7 sequences" in caplog.text and outcome.step == math.ceil(3 * 7 / 4)
    assert caplog.text.count("end at step 6, which may be too soon") == 1
    assert outcome.metrics["val_loss"] < metrics("run")[0]["val_loss"] - 1
    stored = [path for path, x in jax.tree.leaves_with_path(saved_state("run")) if x.ndim]
    assert len(stored) == 3 * 14 and all("lora_" in path[-1].key for path in stored)
    before = gptjax.load("model").params
    shutil.rmtree("model")
    lm = gptjax.load(shutil.move("run", "moved"))
    assert_trees_close(lm.params["token_embedding"], before["token_embedding"], 0)

    # The merged model has the loss that the adapters had in training.
    held_out = [
        json.loads(line)["messages"]
        for line in Path("moved/validation.jsonl").read_bytes().splitlines()
    ]
    requests = lm.template.encode_turns([lm.template.turn(chat) for chat in held_out])
    nats = -lm.scorer().score([*map(Request._make, requests)]).log_p.sum() / sum(
        len(answer) for _, answer in requests
    )
    assert nats == pytest.approx(outcome.metrics["val_loss"], abs=1e-4)

    exported = gptjax.load(gptjax.export("moved", "merged"))
    assert exported.tokenizer.stop_ids == (EOS, END)
    assert exported.template.prompt_ids(held_out[0][:1]) == requests[0][0]
    gptjax.export("moved", "adapter", adapter=True)
    assert_trees_close(gptjax.load("adapter/base").params, before, 0)
    assert not any(str(Path.cwd()) in f.read_text() for f in Path("adapter").rglob("*.[jm][sd]*"))

    flip_a_bit("moved/checkpoints/frozen")
    with pytest.raises(UserError, match="Every step needs it"):
        gptjax.load("moved")


@needs_cpu
@pytest.mark.system
def test_dpo_after_a_resume_keeps_the_original_reference(pairs, monkeypatch, caplog):
    config = change(tuning("dpo", base_model("model"), pairs), "model", dropout=0.1)
    gptjax.train(replace(config, out="straight"))
    assert metrics("straight")[1]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    train_until(2, config, monkeypatch)
    base_model("model", seed=1)
    gptjax.train(config)
    assert "model has changed since this run began" in caplog.text
    assert gptjax.train(replace(config, init=base_model("moved"))).step == 4
    assert metrics("run") == metrics("straight") and metrics("run")[-1]["val_margin"] > 0
    assert_trees_close(saved_state("run"), saved_state("straight"), 0)


@needs_cpu
@pytest.mark.system
def test_grpo_resumes_exactly_and_compiles_nothing_as_lengths_vary(
    base, pairs, monkeypatch, caplog
):
    config = with_lora(tuning("grpo", base, pairs, steps=12, micro_batch_size=1))
    config = change(config, "grpo", updates=2)
    with jax.log_compiles():
        gptjax.train(replace(config, out="straight"))
    first, later = caplog.text.split("step 2/12")
    assert "Compiling jit(" in first and "Compiling jit(" not in later
    train_until(5, config, monkeypatch)
    gptjax.train(config)
    assert metrics("run") == metrics("straight") and metrics("run")[-1]["val_kl"] != 0
    assert_trees_close(saved_state("run"), saved_state("straight"), 0)
    with pytest.raises(UserError, match=r"grpo.reward is letters \(\w+\) there and <lambda>"):
        gptjax.train(change(config, "grpo", reward=lambda answer, record: 1))


def test_a_reward_model_ranks_held_out_pairs_and_only_scores(reward_run):
    last = metrics(reward_run)[-1]
    assert (metrics(reward_run)[0]["val_accuracy"], last["val_accuracy"]) == (0.5, 1)
    held_out = [*map(json.loads, (reward_run / "validation.jsonl").read_bytes().splitlines())]
    chats = [pair[side] for pair in held_out for side in ("chosen", "rejected")]
    for model in (reward_run, gptjax.export(reward_run, "out")):
        scores = np.array(
            gptjax.load_reward(model).score([*chats, [user("x" * 500), assistant("a")]])
        )
        assert (scores[:-1:2] - scores[1::2]).mean() == pytest.approx(last["val_margin"], abs=1e-4)
    with pytest.raises(UserError, match="is a reward model"):
        gptjax.load(reward_run)
    with pytest.raises(UserError, match="is a reward model"):
        gptjax.train(tuning("sft", "out", "data.jsonl"))


@pytest.mark.system
def test_rlhf_raises_the_reward_models_score_and_notices_another_judge(base, pairs, reward_run):
    judge = gptjax.export(reward_run, "judge")
    config = tuning("grpo", base, pairs, steps=30, batch_size=32)
    config = replace(config, grpo=GrpoConfig(reward_model=judge, max_new_tokens=8, kl=0.01))
    gptjax.train(replace(tuning("sft", base, pairs, "sft", steps=60), optim=OptimConfig(lr=0.01)))
    config = change(replace(config, init="sft"), "grpo", max_new_tokens=24)
    assert gptjax.train(config).metrics["val_reward"] > metrics("run")[0]["val_reward"]
    shutil.rmtree(judge)
    gptjax.export(gptjax.train(tuning("reward", base, pairs, "other")).path, judge)
    with pytest.raises(UserError, match="the reward model, has changed"):
        gptjax.train(config)


@pytest.mark.system
@pytest.mark.optimised
def test_the_grpo_preset_learns_its_built_in_task_with_nothing_given(capsys):
    assert main(["train", "--config=grpo", "--mesh.data=1"]) == 0
    first, *_, last = metrics("runs/grpo")
    assert first["val_ended"] > 0.98 and last["val_reward"] > first["val_reward"] + 0.3
    assert "gptjax chat --model=runs/grpo" in capsys.readouterr().out


@pytest.mark.system
@needs_eight_devices
@pytest.mark.parametrize(
    ("objective", "rank", "mesh"),
    [
        ("sft", 0, (2, 2, 2)),
        ("reward", 2, (1, 2, 2)),
        ("dpo", 2, (2, 1, 2)),
        ("grpo", 0, (2, 1, 1)),
        ("grpo", 2, (1, 2, 2)),
    ],
)
def test_a_mesh_with_micro_batches_equals_one_device(base, pairs, objective, rank, mesh):
    config = replace(tuning(objective, base, pairs, batch_size=8), lora=LoraConfig(rank))
    gptjax.train(replace(config, out="alone"))
    config = change(config, "train", micro_batch_size=1, remat=True, scan_layers=bool(rank))
    gptjax.train(replace(config, mesh=MeshConfig(*mesh)))
    assert metrics("run") == [pytest.approx(line, rel=2e-3, abs=1e-4) for line in metrics("alone")]


def test_lora_serves_pretraining_too(trained_run, corpus):
    config = with_lora(replace(small_config(corpus, "run", steps=2), init=str(trained_run)))
    outcome = gptjax.train(config)
    assert list(saved_state("run")["params"]) == ["lora"]
    assert gptjax.evaluate(gptjax.load("run"))["loss"] == pytest.approx(
        outcome.metrics["val_loss"], abs=1e-5
    )


def test_an_objective_cannot_lose_the_starting_weights(trained_run, corpus):
    class Nested(Pretrain):
        def init(self, key):
            return {"gpt": super().init(key)}

    with pytest.raises(UserError, match="at the top of the objective"):
        gptjax.train(replace(small_config(corpus), init=str(trained_run)), make_objective=Nested)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--config=sft"], "tunes a trained model"),
        (["--config=tiny", "--lora.rank=4"], "LoRA adapts a trained model"),
        (["--config=sft", "--init=BASE"], "Pass --data.path"),
        (["--config=grpo", "--init=BASE", "--data.path=PAIRS"], "GRPO needs a reward"),
        (["--config=grpo", "--init=BASE", "--grpo.reward_model=BASE"], "is not a reward model"),
        (["--config=grpo", "--init=BASE", "--grpo.group_size=5"], "multiple of grpo.group_size"),
        (["--config=grpo", "--dry_run"], "nothing to prepare or plan"),
        (["--config=grpo", "--init=BASE", "--data.val_path=PAIRS"], "needs a --data.path"),
        (["--config=sft", "--dpo.beta=1"], "dpo.beta has no effect without --config=dpo"),
        (["--config=grpo", "--grpo.group_size=1"], "2 or more"),
        (["--config=grpo", "--grpo.temperature=0"], "above 0"),
    ],
)
def test_what_cannot_work_is_refused(base, pairs, flags, cause, capsys):
    flags = [flag.replace("BASE", base).replace("PAIRS", pairs) for flag in flags]
    assert main(["train", *flags]) == 2
    assert cause in capsys.readouterr().err and not Path("runs").exists()


def test_a_reward_function_gets_the_record_and_its_faults_are_named(base):
    data = jsonl("data.jsonl", [record | {"n": 3, "x": [0.5]} for record in records()])
    config, seen = with_lora(tuning("grpo", base, data, micro_batch_size=1)), []
    with pytest.raises(UserError, match=r"finite number, but gave None .* data.jsonl, line \d+"):
        gptjax.train(change(config, "grpo", reward=lambda answer, record: seen.append(record)))
    assert (seen[0]["n"], seen[0]["x"]) == (3, [0.5])
    with pytest.raises(UserError, match=r"data.jsonl, line \d+: .*tuning.py, line \d+: KeyError"):
        gptjax.train(change(config, "grpo", reward=lambda answer, record: record["solution"]))


def test_a_reward_is_known_by_its_source_and_what_that_uses():
    source = (
        "from gptjax.config import *\nBONUS = {'a': 1}\nWORDS = ['x']\n"
        "import functools\n@functools.cache\ndef helper(answer): return len(answer)\n"
        "def reward(answer, record): return sum(helper(answer) + BONUS[w] for w in WORDS)\n"
        "config = Config(seed=1, grpo=GrpoConfig(reward))\n"
    )
    edits = {"seed=1": "seed=2", ": 1}": ": 2}", "'x'": "'y'", "len(": "hash(", "sum(": "max("}
    names = []
    for i, text in enumerate([source, *(source.replace(*edit) for edit in edits.items())]):
        Path(f"{i}.py").write_text(text)
        names.append(describe_function(load_config(f"{i}.py").grpo.reward))
    assert names[0] == names[1] and len(set(names)) == 5

    class Has:
        def __init__(self, word):
            self.word = word

        def __call__(self, answer, record):
            return self.word in answer

    assert describe_function(Has("a")) == describe_function(Has("a")) != describe_function(Has("b"))
