import dataclasses
import functools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import pytest
import reference
import tokenizers

import gptjax
from gptjax.config import (
    Config,
    DataConfig,
    MeshConfig,
    OptimConfig,
    TokenizerConfig,
    TrainConfig,
)
from gptjax.data.prepare import prepare
from gptjax.language_model import LanguageModel
from gptjax.model import GPT, GPTConfig
from gptjax.runs.directory import Run
from gptjax.tokenizer import Tokenizer
from gptjax.training.monitor import Monitor

GPT2_BLOCK = GPTConfig(vocab_size=50, context=32, n_layer=2, n_head=4, n_embd=32)
LLAMA_BLOCK = dataclasses.replace(
    GPT2_BLOCK, norm="rms", positions="rotary", mlp="gated", bias=False, n_kv_head=2, qk_norm=True
)

needs_eight_devices = pytest.mark.skipif(jax.local_device_count() < 8, reason="needs 8 devices")
needs_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="promised on a CPU only")


def story(sentences, seed=0):
    """Text with a grammar simple enough to learn in a few steps."""
    pick = random.Random(seed).choice
    who, does = ["cat", "dog", "owl", "fox"], ["sees", "follows", "greets"]
    return "".join(
        f"The {pick(who)} {pick(does)} the {pick(who)}.{pick(['', '', ' 你好。'])}\n"
        for _ in range(sentences)
    )


def small_config(corpus, out=None, **train):
    return Config(
        out=out and str(out),
        data=DataConfig(str(corpus)),
        tokenizer=TokenizerConfig(merges=40),
        model=GPTConfig(context=32, n_layer=1, n_head=2, n_embd=32, bias=False),
        train=TrainConfig(**{"steps": 6, "batch_size": 8, "precision": "float32", **train}),
        optim=OptimConfig(lr=0.01),
        mesh=MeshConfig(data=1),
    )


def change(config, section, **values):
    changed = dataclasses.replace(getattr(config, section), **values)
    return dataclasses.replace(config, **{section: changed})


def random_params(config, seed=0):
    """Large weights, with norms and biases away from 1 and 0, so that every term matters."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(GPT(config).init, jax.random.key(0), jnp.zeros((1, 1), jnp.int32))

    def draw(path, x):
        return np.float32(rng.normal(size=x.shape) * 0.2 + (path[-1].key == "scale"))

    return jax.tree.map_with_path(draw, shapes["params"])


class Letters(Tokenizer):
    """One id for each character, and an end token that the model cannot draw."""

    vocab_size, eot_id, stop_ids = 40, 45, (45,)

    def encode_batch(self, texts):
        return [[ord(c) - ord("A") for c in text] for text in texts]

    def _decode(self, ids):
        return "".join(chr(ord("A") + i) for i in ids)


@functools.cache
def random_lm(config=GPT2_BLOCK):
    """Its 50 ids are 10 more than the tokenizer's, like a vocabulary padded for speed."""
    return LanguageModel(GPT(config), jax.device_put(random_params(config)), Letters())


def random_tokens(config, rows, length, seed=0):
    return np.random.default_rng(seed).integers(config.vocab_size, size=(rows, length), dtype="i4")


def assert_trees_close(actual, expected, atol):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(
            np.float32(a), np.float32(b), atol=atol, rtol=0, equal_nan=False
        ),
        actual,
        expected,
    )


def byte_level_tokenizer(folder, specials=("<|endoftext|>",), bos=None):
    """Write a tokenizer.json of about 300 ids, in the style of GPT-2's. The specials come first."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([story(200)], 300, 1, False, special_tokens=list(specials))
    if bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, specials.index(bos))]
        )
    Path(folder).mkdir(exist_ok=True)
    tokenizer.save(f"{folder}/tokenizer.json")


def log_probability(lm, context, continuation):
    """By the NumPy model: the sum for `continuation`, and whether it is the greedy one."""
    ids = [*context, *continuation]
    logits = reference.forward(lm.model.config, jax.device_get(lm.params), ids[:-1])
    p = reference.softmax(logits[-len(continuation) :])
    return np.log(p[range(len(p)), continuation]).sum(), p.argmax(1).tolist() == list(continuation)


def saved_state(path):
    run = Run(Path(path).resolve())
    checkpoint = run.checkpoint_path(run.latest_step())
    shapes = ocp.checkpointables_metadata(checkpoint).metadata
    return ocp.load_checkpointables(
        checkpoint, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    )


def metrics(path):
    lines = map(json.loads, Path(path, "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if k != "tokens_per_s"} for line in lines]


def train_until(step, config, monkeypatch):
    """Press Ctrl-C while `step` is running."""
    finished = Monitor.finished

    def interrupt(self, call, stats):
        if call.steps.stop == step:
            signal.raise_signal(signal.SIGINT)
        return finished(self, call, stats)

    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "finished", interrupt)
        return gptjax.train(config)


def start(*arguments, log, **environment):
    """A gptjax command in a process of its own, with all its output in the file `log`."""
    with Path(log).open("w") as output:
        command = [sys.executable, "-m", "gptjax", *map(str, arguments)]
        return subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | environment)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def flip_a_bit(checkpoint, part="params", process=0):
    """In the middle of the largest file of numbers, where no index would notice."""
    files = Path(checkpoint, part, f"ocdbt.process_{process}", "d").iterdir()
    file = max(files, key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 3] ^= 4
    file.write_bytes(content)


def write(name, content, encoding="utf-8"):
    if isinstance(content, list):
        content = "".join(json.dumps({"text": text}) + "\n" for text in content)
    Path(name).write_bytes(content.encode(encoding))
    return name


def prepared(path, tokenizer=None, **data):
    return prepare(DataConfig(path, **data), tokenizer or TokenizerConfig(merges=40))


def trained_on(tokens):
    ids = tokens.train
    assert ids[0] == tokens.tokenizer.eot_id
    documents = np.split(ids, np.flatnonzero(ids == ids[0]))[1:]
    return [tokens.tokenizer.decode(document[1:]) for document in documents]
