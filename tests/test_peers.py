"""Against transformers and the Hub. Run with `pytest -m "peer or hub"`."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_trees_close, story

import gptjax
from gptjax.config import load_config
from gptjax.generation.sampling import Dials, Options, probabilities
from gptjax.tokenizer import load_tokenizer


@pytest.mark.peer
def test_filters_act_as_in_transformers():
    import torch
    import transformers as hf

    logits = np.float32(np.random.default_rng(0).normal(size=(50, 300)) * 2)
    warpers = [hf.TemperatureLogitsWarper(1.2), hf.TopKLogitsWarper(40), hf.TopPLogitsWarper(0.9)]
    scores = hf.LogitsProcessorList([*warpers, hf.MinPLogitsWarper(0.05)])(
        None, torch.tensor(logits)
    )
    p = probabilities(
        logits, Dials.of([Options(temperature=1.2, top_k=40, top_p=0.9, min_p=0.05)] * 50)
    )
    assert_trees_close(p / p.sum(-1, keepdims=True), scores.softmax(-1).numpy(), 1e-5)


@pytest.mark.peer
@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_hub_tokenizers_give_the_ids_of_transformers(name):
    import transformers

    ours = load_tokenizer(name)
    theirs = transformers.AutoTokenizer.from_pretrained(name, split_special_tokens=True)
    text = "  def f():\n\treturn 'It's' <|endoftext|> 话说🙂 \r\n"
    assert ours.encode(text) == theirs.encode(text) and ours.decode(ours.encode(text)) == text
    assert ours.eot_id == theirs.eos_token_id not in ours.encode(text)


@pytest.mark.hub
def test_the_gpt2_preset_trains_with_its_own_tokenizer():
    Path("story.txt").write_text(story(300), encoding="utf-8")
    config, replace = load_config("gpt2"), dataclasses.replace
    config = replace(
        config,
        data=replace(config.data, path="story.txt", val_fraction=0.1),
        model=replace(config.model, n_layer=1, n_embd=24, context=16),
        train=replace(config.train, steps=60, batch_size=8),
        optim=replace(config.optim, lr=0.03),
        mesh=replace(config.mesh, data=1),
    )
    outcome = gptjax.train(config)
    assert outcome.metrics["val_loss"] < 3  # Chance is 10.8.
    assert gptjax.load(outcome.path).tokenizer.encode("Hello world") == [15496, 995]
