"""What each stage of tuning achieves on held-out prompts.

    python benchmarks/tuning.py sft --data=instructions.json     then reward, dpo and rlhf
    python benchmarks/tuning.py grpo

Each trains with a preset into --runs, where later stages find the earlier ones. Figures are of the
last step, so no checkpoint is picked by the prompts that it is scored on.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from contest import heading, row

import gptjax
from gptjax.data import chats, largest
from gptjax.generation.sampling import Options
from gptjax.language_model import LanguageModel
from gptjax.runs.directory import Run
from gptjax.scoring.packing import Request

LORA = "--lora.rank=16"
SHORT = "--train.batch_size=2", "--train.steps=100"
Pair = tuple[list[dict[str, Any]], list[dict[str, Any]]]


def train(preset: str, out: Path, *flags: str) -> tuple[dict[str, float], dict[str, float]]:
    """The validation before the first step, and that after the last."""
    command = [sys.executable, "-m", "gptjax", "train", f"--config={preset}", f"--out={out}"]
    subprocess.run([*command, *flags], check=True, stdout=sys.stderr)
    lines = Run.at(out).validations()
    return lines[0], lines[max(lines)]


def held_out(run: Path) -> list[dict[str, Any]]:
    return [*map(json.loads, (run / "validation.jsonl").read_bytes().splitlines())]


def greedy(lm: LanguageModel, prompts: list[Any], most: int) -> list[Any]:
    batches = lm.complete(prompts, Options(most, temperature=0))
    return [c for batch in batches if all(c.finish_reason for c in batch) for c in batch]


def sft(options: argparse.Namespace) -> None:
    out = options.runs / "sft"
    data = f"--data.path={options.data}"
    before, after = train(
        "sft", out, f"--init={options.model}", data, LORA, *SHORT, "--optim.lr=1e-3"
    )
    prompts = [chats.prompt(record) for record in held_out(out)]
    heading(
        f"SFT, {len(prompts)} held-out chats", "Model", "Answer loss", "Greedy answers that end"
    )
    models = ("Untuned", options.model, before), ("Tuned", out, after)
    for name, model, scores in models:
        row(name, f"{scores['val_loss']:.3f}", _ended(model, prompts))


def _ended(model: str | Path, prompts: list[Any]) -> str:
    answers = greedy(gptjax.load(model, checkpoint="latest"), prompts, 128)
    return f"{np.mean([answer.finish_reason == 'stop' for answer in answers]):.1%}"


def reward(options: argparse.Namespace) -> None:
    _preferences("reward", options, "--optim.lr=5e-4")


def dpo(options: argparse.Namespace) -> None:
    _preferences("dpo", options, "--optim.lr=1e-4")
    prompts = [chats.prompt(record) for record in held_out(options.runs / "dpo")]
    print(f"\n{_ended(options.runs / 'dpo', prompts)} of its greedy answers still end.")


def _preferences(preset: str, options: argparse.Namespace, rate: str) -> None:
    out, start = options.runs / preset, options.runs / "sft"
    before, after = train(
        preset, out, f"--init={start}", f"--data.path={options.data}", LORA, *SHORT, rate
    )
    test = [chats.pair(record) for record in held_out(out)]
    every = [chats.pair(record) for record in json.loads(options.data.read_bytes())]
    prompts = [chosen[:-1] for chosen, _ in test]
    known = [pair for pair in every if pair[0][:-1] not in prompts]
    heading(f"{preset}, {len(test)} held-out pairs", "Ranked by", "Right")
    margins = {
        "The longer answer": [len(a[-1]["content"]) - len(b[-1]["content"]) for a, b in test],
        "The untrained model's likelihood": _likelihood_margins(gptjax.load(start), test),
        "A bag of words": _bag_of_words_margins(known, test),
    }
    for name, values in margins.items():
        row(name, f"{np.mean((np.sign(values) + 1) / 2):.1%}")
    row("The reward before training", f"{before['val_accuracy']:.1%}")
    row("The reward after training", f"{after['val_accuracy']:.1%}")


def _likelihood_margins(lm: LanguageModel, pairs: list[Pair]) -> Any:
    turns = [lm.template.turn(chat) for pair in pairs for chat in pair]
    log_p = lm.scorer().score([Request(*ids) for ids in lm.template.encode_turns(turns)]).log_p
    return log_p[::2] - log_p[1::2]


def _bag_of_words_margins(known: list[Pair], test: list[Pair]) -> Any:
    """Logistic regression on the difference between the two answers' words, with an L2 penalty."""
    words = [
        [set(re.findall(r"\w+|\S", c[-1]["content"].lower())) for c in p] for p in known + test
    ]
    vocabulary = sorted(set[str]().union(*(a | b for a, b in words[: len(known)])))
    x = np.array([[(w in a) - (w in b) for w in vocabulary] for a, b in words], np.float32)
    seen, weights = x[: len(known)], np.zeros(len(vocabulary), np.float32)
    for _ in range(1000):
        weights += (seen.T @ (1 / (1 + np.exp(seen @ weights))) - weights) / len(seen)
    return x[len(known) :] @ weights


def rlhf(options: argparse.Namespace) -> None:
    flags = [f"--init={options.runs / 'sft'}", f"--grpo.reward_model={options.runs / 'reward'}"]
    flags += [f"--data.path={options.data}", LORA, "--optim.lr=3e-4"]
    flags += ["--train.steps=80", "--train.batch_size=32", "--grpo.max_new_tokens=48"]
    train("grpo", options.runs / "rlhf", *flags, "--train.eval_every=20", "--data.val_bytes=100000")
    count = len(held_out(options.runs / "rlhf"))
    names = "val_reward", "val_kl", "val_ended", "val_answer_tokens"
    heading(f"RLHF, {count} held-out prompts", "Step", "Reward", "KL", "Ended", "Tokens an answer")
    for step, scores in sorted(Run.at(options.runs / "rlhf").validations().items()):
        row(str(step), *(f"{scores[name]:.2f}" for name in names))


def grpo(options: argparse.Namespace) -> None:
    trained_on = {record["prompt"] for _, record in largest.problems()}
    unseen = [r for _, r in largest.problems(1100, seed=1) if r["prompt"] not in trained_on][:1000]
    prompts = [chats.prompt(record) for record in unseen]
    lines = []
    for seed in range(3):
        out = options.runs / f"grpo-{seed}"
        train("grpo", out, f"--seed={seed}")
        cells: list[str] = []
        for model in (Run.at(out).read_manifest().config.init, out):
            answers = greedy(gptjax.load(model, checkpoint="latest"), prompts, 16)
            texts = [answer.text * (answer.finish_reason == "stop") for answer in answers]
            formed = [
                t in re.findall(r"\d+", r["prompt"]) for t, r in zip(texts, unseen, strict=True)
            ]
            right = [t == str(r["largest"]) for t, r in zip(texts, unseen, strict=True)]
            cells += f"{np.mean(formed):.1%}", f"{np.mean(right):.1%}"
        lines.append([str(seed), *cells])
    columns = (
        f"{when}: {what}" for when in ("Before", "After") for what in ("well formed", "right")
    )
    heading(f"GRPO, greedy answers to {len(unseen):,} unseen problems", "Seed", *columns)
    for line in lines:
        row(*line)


def main() -> None:
    stages = {stage.__name__: stage for stage in (sft, reward, dpo, rlhf, grpo)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=stages)
    parser.add_argument("--data", type=Path, default=Path("instructions.json"))
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--runs", type=Path, default=Path("runs/tuning"))
    options, began = parser.parse_args(), time.perf_counter()
    stages[options.stage](options)
    print(f"\n{(time.perf_counter() - began) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
