import dataclasses
import json
import random
from pathlib import Path

import jax
import numpy as np
import reference
from helpers import LLAMA_BLOCK, byte_level_tokenizer, random_params

from gptjax.config import Config, DataConfig, GrpoConfig, MeshConfig, OptimConfig, TrainConfig
from gptjax.huggingface.settings import write_settings
from gptjax.huggingface.weights import write_weights
from gptjax.training.job import Hardware, Job
from gptjax.training.stages import STAGES
from gptjax.training.start import starting_point

BASE = dataclasses.replace(LLAMA_BLOCK, vocab_size=320, n_layer=1, context=96)
BOS, EOS, START, END = range(4)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start>{{ m.role[0] }}\n{{ m.content }}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<start>a\n{% endif %}"
)


def base_model(folder, template=TEMPLATE, config=BASE, seed=0):
    """Random weights, a padded vocabulary, a begin-of-text token, and pad equal to end-of-text."""
    byte_level_tokenizer(folder, ("<s>", "</s>", "<start>", "<end>"), bos="<s>")
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    tokens |= {"chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(tokens))
    Path(folder, "config.json").write_text(json.dumps(write_settings(config, False)))
    write_weights(Path(folder), config, random_params(config, seed))
    return str(folder)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def records(count=40, seed=0):
    """Of varied lengths. Chosen answers greet, and rejected ones follow."""
    draw, who = random.Random(seed), ["cat", "dog", "owl", "fox"]

    def one(i):
        a, b = draw.choice(who), " the ".join(draw.choices(who, k=draw.randint(1, 3)))
        chosen, rejected = f"The {a} greets the {b}.", f"The {a} follows the {draw.choice(who)}."
        return {
            "prompt": f"The {a} {i}",
            "completion": chosen,
            "chosen": chosen,
            "rejected": rejected,
        }

    return [one(i) for i in range(count)]


def jsonl(name, values):
    Path(name).write_text("".join(json.dumps(value) + "\n" for value in values))
    return str(name)


def letters(answer, record):
    return sum(map(str.isalpha, answer)) / 10


def tuning(objective, init, data, out="run", **train):
    train = {"steps": 4, "batch_size": 4, "precision": "float32", "log_every": 1, **train}
    grpo = GrpoConfig(letters, group_size=2, max_new_tokens=6, temperature=0.6, kl=0.05)
    return Config(
        out=str(out),
        init=str(init),
        data=DataConfig(str(data), val_fraction=0.2),
        train=TrainConfig(objective=objective, **train),
        optim=OptimConfig(lr=1e-3),
        mesh=MeshConfig(data=1),
        grpo=grpo if objective == "grpo" else GrpoConfig(),
    )


def examples_of(config):
    config, _ = starting_point(config)
    return STAGES[config.train.objective].prepare(config)


def objective_of(config):
    """With the weights that it starts from, and its mesh."""
    config, base = starting_point(config)
    job = Job(config, base, Hardware.of(config, jax.devices()), examples_of(config))
    return job.objective.inner, base.sharded_params(job.layout.mesh), job.layout.mesh


def log_probs(params, ids, temperature=1.0, vocab_size=None):
    """By the NumPy model, of each token after the first, with the text alone in its row."""
    logits = reference.forward(BASE, jax.device_get(params), list(ids[:-1]))[:, :vocab_size]
    return np.log(reference.softmax(logits / temperature)[range(len(logits)), ids[1:]])
