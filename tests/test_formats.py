"""What 0.2.0, 0.4.0 and 0.6.0 stored in fixtures/format1, 2 and 3. Never make these files again."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from chat_helpers import jsonl, tuning
from helpers import change, needs_cpu, small_config

import gptjax
from gptjax.config import DataConfig, LoraConfig, TokenizerConfig
from gptjax.data.prepare import Tokens, prepare

FIXTURE = Path(__file__).parent / "fixtures/format1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_bytes())


def test_a_run_of_format_1_opens():
    lm = gptjax.load(FIXTURE / "run")
    assert lm.tokenizer.encode(EXPECTED["text"]) == EXPECTED["ids"]
    logits = lm.model.apply({"params": lm.params}, np.array([EXPECTED["ids"]]))
    np.testing.assert_allclose(logits[0, -1, :8], EXPECTED["logits"], atol=1e-5)


@needs_cpu
def test_a_run_of_format_1_resumes_to_the_loss_of_its_own_release(caplog):
    shutil.copytree(FIXTURE / "run", "run")
    config = small_config(FIXTURE / "story.txt", "run", steps=40)
    config = change(config, "model", n_embd=8, context=16, bias=True, dropout=0.1)
    outcome = gptjax.train(change(config, "optim", kind="muon"))
    assert "Resuming from step 20" in caplog.text
    assert outcome.metrics["val_loss"] == pytest.approx(EXPECTED["last_val_loss"], abs=1e-4)


def test_token_files_of_format_1_open():
    stored = Tokens.open(FIXTURE / "tokens")
    fresh = prepare(DataConfig(FIXTURE / "story.txt"), TokenizerConfig(merges=40))
    assert stored.fingerprint == fresh.fingerprint and np.array_equal(stored.train, fresh.train)
    text = stored.tokenizer.decode(stored.train) + stored.val[0]
    assert text == (FIXTURE / "story.txt").read_text(encoding="utf-8")


@needs_cpu
def test_a_lora_run_of_format_2_opens_and_resumes(caplog):
    stored = FIXTURE.parent / "format2"
    expected, lm = json.loads((stored / "expected.json").read_bytes()), gptjax.load(stored / "run")
    ids = lm.template.prompt_ids([{"role": "user", "content": "a"}])
    logits = lm.model.apply({"params": lm.params}, np.array([ids]))
    np.testing.assert_allclose(logits[0, -1, :8], expected["logits"], atol=1e-5)
    shutil.copytree(stored / "run", "run")
    shutil.copy("run/chat_template.jinja", shutil.copytree(FIXTURE / "run", "base"))
    config = tuning("sft", "base", jsonl("chats.jsonl", expected["records"]), steps=8)
    outcome = gptjax.train(replace(config, lora=LoraConfig(rank=2)))
    assert "Resuming from step 4" in caplog.text
    assert outcome.metrics["val_loss"] == pytest.approx(expected["last_val_loss"], abs=1e-4)


@pytest.mark.parametrize("name", ["ngram", "nplm", "lstm"])
def test_a_baseline_of_format_3_opens(name):
    stored = FIXTURE.parent / "format3"
    expected, lm = json.loads((stored / "expected.json").read_bytes()), gptjax.load(stored / name)
    logits = lm.model.apply({"params": lm.params}, np.array([EXPECTED["ids"]]))
    np.testing.assert_allclose(logits[0, -1, :8], expected[name], atol=1e-5)
