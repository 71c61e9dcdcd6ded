"""A step with LoRA in float32, beside TRL and PEFT, on the same records.

    python benchmarks/tuning_race.py sft --data=instructions.json --model=distilbert/distilgpt2

Each contestant has a process of its own. The speed is in records a second, so padding counts
against a side and packing for it. The peer runs in each of its ways of batching.
"""

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from contest import heading, row

from gptjax.config import DataConfig, LoraConfig, load_config
from gptjax.data import chats
from gptjax.tokenizer.template import BUILT_IN

RANK, WARM_UP_STEPS = 16, 2
PACKED = {"packing": True, "max_length": 512, "per_device_train_batch_size": 2}
BY_LENGTH = {"train_sampling_strategy": "group_by_length"}
WAYS: dict[str, dict[str, dict[str, Any]]] = {
    "sft": {"padded": {}, "sorted by length": BY_LENGTH, "packed": PACKED},
    "dpo": {"padded": {}, "sorted by length": BY_LENGTH},
}


def ours(options: argparse.Namespace, out: str) -> float:
    import gptjax
    from gptjax.training.stages import STAGES
    from gptjax.training.start import starting_point

    preset = load_config(options.objective)
    steps = WARM_UP_STEPS + options.steps
    train = {"steps": steps, "batch_size": 2, "precision": "float32", "log_every": WARM_UP_STEPS}
    config = dataclasses.replace(
        preset,
        out=out,
        init=options.model,
        data=DataConfig(str(options.data), val_fraction=0.001),
        train=dataclasses.replace(preset.train, **train),
        lora=LoraConfig(RANK),
    )
    gptjax.train(config)
    lines = map(json.loads, Path(out, "metrics.jsonl").read_bytes().splitlines())
    seconds_a_slot = [1 / line["tokens_per_s"] for line in lines if line["step"] > WARM_UP_STEPS]
    data: Any = STAGES[options.objective].prepare(starting_point(config)[0])
    records_a_slot = len(data.train) / (len(data.rows) * data.width)
    return records_a_slot * len(seconds_a_slot) / sum(seconds_a_slot)


def peer(options: argparse.Namespace, out: str) -> float:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.chat_template = tokenizer.chat_template or BUILT_IN
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    trl.trainer.utils.disable_dropout_in_model(model)
    records = []
    for record in json.loads(options.data.read_bytes()):
        chat, (chosen, rejected) = chats.conversation(record), chats.pair(record)
        answers = {"chosen": chosen[-1:], "rejected": rejected[-1:]}
        answers = {"completion": chat[-1:]} if options.objective == "sft" else answers
        length = sum(len(message["content"]) for message in chosen)
        records.append({"prompt": chat[:-1], **answers, "length": length})

    settings = {"per_device_train_batch_size": 16 if options.objective == "sft" else 8}
    settings |= WAYS[options.objective][options.way]
    kind = options.objective.upper()
    arguments = getattr(trl, f"{kind}Config")(
        out,
        max_steps=WARM_UP_STEPS + options.steps,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        torch_compile=options.compile,
        save_strategy="no",
        report_to=[],
        **settings,
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear"),
    )
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    if options.way == "sorted by length":
        _spread_the_batches(trainer, options.steps)
    trainer.add_callback(Clock())
    trainer.train()
    records_a_step = arguments.train_batch_size * len(records) / len(trainer.train_dataset)
    seconds = np.diff(ends[WARM_UP_STEPS - 1 :])
    steady = seconds[seconds < 3 * np.median(seconds)]  # A new length may be compiled again.
    return records_a_step / steady.mean()


def _spread_the_batches(trainer: Any, steps: int) -> None:
    """Sorting starts an epoch with its longest records. Time batches from all over it instead."""
    order, size = list(trainer._get_train_sampler()), trainer.args.train_batch_size
    lengths = trainer.train_dataset["length"][:]
    batches = [order[i : i + size] for i in range(0, len(order) - size + 1, size)]
    batches.sort(key=lambda batch: sum(lengths[i] for i in batch))
    timed = [batches[(2 * i + 1) * len(batches) // (2 * steps)] for i in range(steps)]
    chosen = [i for batch in timed[:WARM_UP_STEPS] + timed for i in batch]
    trainer._get_train_sampler = lambda *_: chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objective", choices=WAYS)
    parser.add_argument("--data", type=Path, default=Path("instructions.json"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6, help="How many to time. An even number.")
    parser.add_argument(
        "--compile", action="store_true", help="Only the peer's last way, compiled."
    )
    parser.add_argument("--python", default=sys.executable, help="The interpreter for gptjax.")
    parser.add_argument("--way", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.way:
        with tempfile.TemporaryDirectory() as out:
            print("\n", (ours if options.way == "gptjax" else peer)(options, out))
        return

    def speed(python: str, way: str) -> float:
        command = [python, __file__, *sys.argv[1:], f"--way={way}"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr[-2000:])
        return float(done.stdout.split()[-1])

    heading(f"{options.objective}, {options.model}", "Contestant", "Records a second", "Ratio")
    row("gptjax", f"{(our_speed := speed(options.python, 'gptjax')):.2f}", "")
    for way in [*WAYS[options.objective]][-1 if options.compile else 0 :]:
        theirs = speed(sys.executable, way)
        row(
            f"TRL, {way}{', compiled' * options.compile}",
            f"{theirs:.2f}",
            f"{our_speed / theirs:.2f}",
        )


if __name__ == "__main__":
    main()
