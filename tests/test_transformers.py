"""Import, export and evaluation against transformers and lm-evaluation-harness."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import pytest
from helpers import (
    GPT2_BLOCK,
    LLAMA_BLOCK,
    assert_trees_close,
    byte_level_tokenizer,
    random_params,
    random_tokens,
    small_config,
    story,
)
from test_tokenizer import HARD_TEXTS

import gptjax
from gptjax.config import ARCHITECTURES, load_config, presets
from gptjax.huggingface.settings import read_settings, write_settings
from gptjax.huggingface.weights import write_weights
from gptjax.model import GPT
from gptjax.positions import RotaryScaling

pytestmark = pytest.mark.peer

GPT2 = {"n_layer": 2, "n_head": 4, "n_embd": 32, "n_positions": 64}
LLAMA = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA |= {"hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 64}
ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 48}
THEIRS = {
    "gpt2": GPT2,
    "gpt2 relu2": GPT2 | {"activation_function": "relu2", "n_inner": 40, "layer_norm_epsilon": 0.1},
    "llama": LLAMA,
    "llama 3": LLAMA | {"rope_parameters": ROPE, "head_dim": 16},
    "llama biased": LLAMA | {"attention_bias": True, "mlp_bias": True},
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"head_dim": 12, "rms_norm_eps": 0.01},
    "qwen3 biased": LLAMA | {"head_dim": 8, "attention_bias": True},
}
PLAIN_LLAMA = replace(LLAMA_BLOCK, qk_norm=False)
OURS = {
    "gpt2": GPT2_BLOCK,
    "gpt2 unbiased": replace(GPT2_BLOCK, bias=False, mlp="relu2", n_hidden=24),
    "llama": replace(PLAIN_LLAMA, position_base=300.0, head_dim=16),
    "llama 3": replace(PLAIN_LLAMA, rotary_scaling=RotaryScaling(8.0, 1.0, 4.0, 24), bias=True),
    "qwen2": replace(PLAIN_LLAMA, attention_bias="qkv"),
    "llama with qwen2's biases": replace(PLAIN_LLAMA, attention_bias="qkv"),
    "qwen3": replace(LLAMA_BLOCK, norm_eps=0.01),
}


@pytest.fixture(scope="module")
def hf():
    import torch
    import transformers

    with torch.no_grad():
        yield transformers


def their_logits(model, tokens):
    import torch

    return model.eval()(torch.tensor(tokens).long()).logits.numpy()


def open_strictly(hf, folder):
    model, report = hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", output_loading_info=True
    )
    assert not any(report.values())
    return model


def their_greedy_text(model, tokenizer, prompt, count):
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("name", THEIRS)
def test_import_gives_their_logits(hf, name, tied):
    import torch

    torch.manual_seed(0)
    settings = THEIRS[name] | {"vocab_size": 310, "tie_word_embeddings": tied}
    theirs = hf.AutoModelForCausalLM.from_config(
        hf.AutoConfig.for_model(name.split()[0], **settings)
    )
    for key, weight in theirs.named_parameters():
        weight.normal_(float("norm" in key or "ln_" in key), 0.2)
    theirs.save_pretrained("model", max_shard_size="50KB" if tied else "1GB")
    byte_level_tokenizer("model")
    lm = gptjax.load("model")
    tokens = random_tokens(lm.model.config, 2, 64)
    logits = jax.jit(lm.model.apply)({"params": lm.params}, tokens)
    assert_trees_close(logits, their_logits(theirs, tokens), 1e-4)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("name", OURS)
def test_export_gives_our_logits(hf, name, tied, tmp_path):
    config = replace(OURS[name], tied_head=tied)
    params, tokens = random_params(config), random_tokens(config, 2, 32)
    settings = write_settings(config, has_qwen2_tokenizer=name == "qwen2")
    assert settings["model_type"] == name.split()[0]
    Path("config.json").write_text(json.dumps(settings))
    write_weights(tmp_path, read_settings(settings), params)
    logits = jax.jit(GPT(config).apply)({"params": params}, tokens)
    assert_trees_close(their_logits(open_strictly(hf, tmp_path), tokens), logits, 1e-4)


# The larger GPT-2s are the same model once they are shrunk, and tuning has no model of its own.
@pytest.mark.parametrize(
    "preset",
    [
        name
        for name in presets()
        if not name.startswith(("gpt2_", "sft", "reward", "dpo", "grpo", *ARCHITECTURES[1:]))
    ],
)
def test_every_preset_exports_with_the_same_ids_and_greedy_text(hf, preset, corpus):
    small = small_config(corpus, "run", steps=40)
    model = replace(
        load_config(preset).model,
        n_layer=1,
        n_head=2,
        n_embd=32,
        context=64,
        n_kv_head=load_config(preset).model.n_kv_head and 1,
    )
    kind = "char" if preset == "shakespeare" else "bpe"
    gptjax.train(replace(small, model=model, tokenizer=replace(small.tokenizer, kind=kind)))
    lm, out = gptjax.load("run"), gptjax.export("run", "out")
    tokenizer = hf.AutoTokenizer.from_pretrained(out)
    for text in [*HARD_TEXTS, story(50, seed=9)]:
        assert tokenizer.encode(text) == lm.tokenizer.encode(text)
        assert tokenizer.decode(tokenizer.encode(text)) == text
    expected = lm.generate("The cat", max_new_tokens=30, temperature=0)
    assert their_greedy_text(open_strictly(hf, out), tokenizer, "The cat", 30) == expected != ""


@pytest.mark.parametrize("has_own_tokenizer", [True, False])
def test_a_qwen2_export_keeps_its_token_ids(hf, has_own_tokenizer):
    config = hf.AutoConfig.for_model("qwen2", vocab_size=310, **LLAMA)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    byte_level_tokenizer("model")
    if has_own_tokenizer:
        hf.Qwen2Tokenizer.from_pretrained("model").save_pretrained("model")
    out, ours = gptjax.export("model", "out"), gptjax.load("model").tokenizer
    assert open_strictly(hf, out).config.model_type == ("qwen2" if has_own_tokenizer else "llama")
    texts = [*HARD_TEXTS, story(9), "e\u0301 12345"]
    assert hf.AutoTokenizer.from_pretrained(out)(texts).input_ids == ours.encode_batch(texts)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_public_models_give_their_loss_and_greedy_text(hf, name):
    import torch

    lm, theirs = gptjax.load(name), hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer, text = hf.AutoTokenizer.from_pretrained(name), story(70) + json.__doc__[:400]
    Path("text.txt").write_text(text, encoding="utf-8")
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text)]])
    results = gptjax.evaluate(lm, "text.txt")
    assert results["tokens"] == ids.shape[1] - 1
    assert results["loss"] == pytest.approx(theirs(ids, labels=ids).loss.item(), abs=1e-4)
    prompts = ["The meaning of life is", "def fibonacci(n):"]
    expected = [their_greedy_text(theirs, tokenizer, prompt, 32) for prompt in prompts]
    assert lm.generate(prompts, max_new_tokens=32, temperature=0) == expected


@pytest.mark.hub
def test_an_exported_chat_model_builds_the_same_prompt(hf):
    name, chat = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": "Is 12 > 7?"}]
    out = gptjax.export(name, "out")
    before, after = (
        hf.AutoTokenizer.from_pretrained(x).apply_chat_template(chat) for x in (name, out)
    )
    assert before["input_ids"] == after["input_ids"]
    assert hf.GenerationConfig.from_pretrained(out).eos_token_id == 2
    assert f'base_model: "{name}"' in (out / "README.md").read_text()


@pytest.mark.hub
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_loading_needs_little_more_memory_than_the_weights(name, precision):
    code = f"""
import re, sys, jax, gptjax.language_model, gptjax.saved_model
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
jax.devices(), gptjax.saved_model.SavedModel.find("{name}")
libraries = peak()
lm = gptjax.load("{name}", "{precision}")
print((peak() - libraries) / sum(x.nbytes for x in jax.tree.leaves(lm.params)))
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    assert float(subprocess.check_output([sys.executable, "-c", code])) < 1.5


TASKS = {
    "pick": {
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "roll": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "query",
        "doc_to_target": " the",
        "generation_kwargs": {"until": [" cat", " dog", " owl", " fox"], "max_gen_toks": 5},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}


def test_the_real_harness_agrees_with_gptjax_eval(trained_run):
    queries, choices = ["The dog", "The owl sees", "The cat greets"], ["the", "sees the owl", "fox"]
    rows = [
        {"query": queries[i % 3], "choices": choices, "gold": i // 2 % 3, "text": story(2, i)}
        for i in range(10)
    ]
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("tasks").mkdir()
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.jsonl"}}}
    for name, task in TASKS.items():
        description = {"task": name, "test_split": "test", **source, **task}
        Path(f"tasks/{name}.yaml").write_text(json.dumps(description))
    command = [sys.executable, "-m", "gptjax.evaluation.harness", "--model=gptjax"]
    command += [f"--model_args=model={trained_run}", "--include_path=tasks", "--output_path=out"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([*command, f"--tasks={','.join(TASKS)}"], check=True, env=offline)

    theirs = json.loads(next(Path("out").rglob("results*.json")).read_text())["results"]
    ours = gptjax.evaluate(trained_run, "data.jsonl", task="choice")
    for their_name, name in ("acc", "accuracy"), ("acc_norm", "accuracy_norm"):
        assert theirs["pick"][f"{their_name},none"] == pytest.approx(ours[name])
        assert theirs["pick"][f"{their_name}_stderr,none"] == pytest.approx(ours[f"{name}_stderr"])
    bits = gptjax.evaluate(trained_run, "data.jsonl")["bits_per_byte"]
    assert theirs["roll"]["bits_per_byte,none"] == pytest.approx(bits, rel=1e-5)
    assert theirs["write"]["exact_match,none"] == pytest.approx(0.6)  # After a verb comes " the".
