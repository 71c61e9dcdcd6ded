"""An export's README. It names no local path and quotes no data, since it is made to be shared."""

import json
from pathlib import Path

import jax

from gptjax.config import Config
from gptjax.model import GPT, GPTConfig
from gptjax.store import is_address

SCORES = {
    "val_bpb": "Validation bits per byte",
    "val_accuracy": "Held-out pairs ranked rightly",
    "val_reward": "Held-out reward",
    "val_kl": "KL from the starting model, in nats an answer",
}
FOLDER = '"path/to/this/folder"'


def public_name(model: str) -> str | None:
    """A model's Hub id, if that is what names it."""
    return None if not model or Path(model).is_absolute() or is_address(model) else model


def model_card(
    architecture: str,
    model: GPTConfig,
    name: str,
    trained: Config | None,
    step: int,
    scores: dict[str, float],
) -> str:
    parameters = sum(x.size for x in jax.tree.leaves(GPT(model).parameter_shapes()))
    facts = {
        "Architecture": f"`{architecture}`, {model.n_layer} layers of width {model.n_embd}",
        "Parameters": f"{parameters:,}",
        "Context": f"{model.context:,} tokens",
        "Vocabulary": f"{model.vocab_size:,}",
    }
    objective = trained.train.objective if trained else "pretrain"
    if trained:
        tokens = step * trained.train.batch_size * trained.window
        what = f"{tokens:,} tokens" if objective == "pretrain" else objective
        lora = f", LoRA of rank {trained.lora.rank}" if trained.lora.rank else ""
        facts["Training"] = f"{step:,} steps, {what}, {trained.optim.kind}{lora}"
    if "val_bpb" in scores:
        facts["Validation loss"] = f"{scores['val_loss']:.4f} nats per token"
    facts |= {title: f"{scores[key]:.4f}" for key, title in SCORES.items() if key in scores}

    base = public_name((trained.init or "") if trained else name)
    is_reward_model = objective == "reward" or architecture.endswith("Classification")
    task = "text-classification" if is_reward_model else "text-generation"
    if architecture == "PeftModel":
        usage = _opening_adapters(base, is_reward_model)
    else:
        usage = _scoring() if is_reward_model else _generating(objective != "pretrain")
    return "\n".join(
        [
            "---",
            f"library_name: {'peft' if architecture == 'PeftModel' else 'transformers'}",
            f"pipeline_tag: {task}",
            *([f"base_model: {json.dumps(base)}"] if base else []),
            "---\n",
            f"# A {'reward' if is_reward_model else 'language'} model exported from gptjax\n",
            "| | |\n|---|---|",
            *(f"| {title} | {value} |" for title, value in facts.items()),
            f"\n```python\n{usage}\n```\n",
        ]
    )


def _generating(is_chat: bool) -> str:
    prompt = '[{"role": "user", "content": "Hello"}]' if is_chat else '"It was"'
    return (
        "from transformers import pipeline\n\n"
        f'print(pipeline("text-generation", model={FOLDER})({prompt}))'
    )


def _scoring() -> str:
    return (
        "from transformers import AutoModelForSequenceClassification, AutoTokenizer\n\n"
        'chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi!"}]\n'
        f"tokenizer = AutoTokenizer.from_pretrained({FOLDER})\n"
        f"model = AutoModelForSequenceClassification.from_pretrained({FOLDER})\n"
        'print(model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits)'
    )


def _opening_adapters(base: str | None, is_reward_model: bool) -> str:
    kind = f"AutoModelFor{'SequenceClassification' if is_reward_model else 'CausalLM'}"
    place = json.dumps(base) if base else FOLDER[:-1] + '/base"'
    how = 'dtype="float32"' + ", num_labels=1" * is_reward_model
    return (
        f"from peft import PeftModel\nfrom transformers import {kind}\n\n"
        f"base = {kind}.from_pretrained({place}, {how})\n"
        f"model = PeftModel.from_pretrained(base, {FOLDER})"
    )
