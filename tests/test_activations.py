import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import GPT2_BLOCK, LLAMA_BLOCK, random_lm, random_params, random_tokens

import gptjax
from gptjax import attention
from gptjax.activations import capture, edited
from gptjax.depth import Depth
from gptjax.errors import UserError
from gptjax.model import GPT, Layer
from gptjax.scoring.packing import Request

TOKENS = random_tokens(GPT2_BLOCK, 2, 9)


@pytest.mark.parametrize("config", [GPT2_BLOCK, LLAMA_BLOCK], ids=["gpt2", "llama"])
def test_every_activation_equals_numpy_whatever_the_kernel_and_depth(config, monkeypatch):
    monkeypatch.setattr(attention, "SMALLEST_BAND", 4)
    params, model = random_params(config), GPT(config, kernel="cudnn", depth=Depth(True, True))
    logits, seen = jax.jit(lambda params: capture(model, params, TOKENS))(params)
    expected_logits, expected = reference.activations(config, params, TOKENS[1])
    np.testing.assert_allclose(logits[1], expected_logits, atol=1e-4)
    for name, value in expected.items():
        np.testing.assert_allclose(seen[name][1], value, atol=1e-4, err_msg=name)
    assert len(seen) == len(expected) + 3 * config.n_layer

    q, k, v = (seen[f"block_1/attention/{name}"][1, -1] for name in ("queries", "keys", "values"))
    head = reference.softmax(k @ q[-1] / 8**0.5) @ v
    np.testing.assert_allclose(head, expected["block_1/attention/heads"][-1, -1], atol=1e-4)


def test_an_edit_at_any_place_has_numpys_effect_and_gradient():
    params, model = random_params(LLAMA_BLOCK), GPT(LLAMA_BLOCK)
    _, seen = reference.activations(LLAMA_BLOCK, params, TOKENS[0])
    rng = np.random.default_rng(0)
    masks = {name: rng.random(x.shape) for name, x in seen.items()}

    def ours(sizes):
        edits = {n: lambda x, n=n: x * (1 + sizes[n] * masks[n]) for n in masks}
        return edited(model, edits).apply({"params": params}, TOKENS[:1])[0, -1, 3]

    def numpys(sizes):
        def tap(name, x):
            return x * (1 + sizes[name] * masks[name])

        return reference.forward(LLAMA_BLOCK, params, TOKENS[0], tap)[-1, 3]

    sizes = dict.fromkeys(masks, 0.2)
    value, slopes = jax.jit(jax.value_and_grad(ours))(sizes)
    assert value == pytest.approx(numpys(sizes), abs=1e-4)
    for name in masks:
        slope = (numpys(sizes | {name: 0.2 + 1e-6}) - numpys(sizes)) / 1e-6
        assert slopes[name] == pytest.approx(slope, abs=1e-3), name


def test_a_patched_stream_gives_the_other_texts_logits():
    params, model = random_params(GPT2_BLOCK), GPT(GPT2_BLOCK)

    @jax.jit
    def patched(params):
        _, seen = capture(model, params, TOKENS[:1], "block_0/residual")
        return capture(edited(model, seen), params, TOKENS, "block_0/res*")

    logits, seen = patched(params)
    assert [*seen] == ["block_0/residual"]
    assert np.array_equal(*seen["block_0/residual"])
    expected = reference.forward(GPT2_BLOCK, params, TOKENS[0])
    np.testing.assert_allclose(logits[1], expected, atol=1e-4)


def test_taps_add_nothing_to_a_program(monkeypatch):
    def program():
        model = GPT(LLAMA_BLOCK)
        return str(jax.make_jaxpr(model.apply)({"params": model.parameter_shapes()}, TOKENS))

    with_taps = program()
    monkeypatch.setattr(Layer, "tap", lambda self, name, x: x)
    monkeypatch.setattr("gptjax.model.attend", lambda *a, tap, **k: attention.attend(*a, **k))
    assert re.sub("0x\\w+", "", program()) == re.sub("0x\\w+", "", with_taps)


def test_edits_steer_generation_and_scoring_by_position(monkeypatch):
    monkeypatch.setattr(attention, "SMALLEST_BAND", 4)
    lm, push = random_lm(), np.random.default_rng(0).normal(size=32) * 3
    kept = np.array([1, 0, 1, 1])[:, None, None]
    steered = lm.edited(
        {
            "block_0/residual": lambda x, positions: x + (positions % 4 == 1)[..., None] * push,
            "*/weights": lambda x: x * kept,
        }
    )

    def tap(name, x):
        if name == "block_0/residual":
            return x + np.outer(np.arange(len(x)) % 4 == 1, push)
        return x * kept if name.endswith("weights") else x

    ids, params = lm.tokenizer.encode("BAD"), jax.device_get(lm.params)
    for _ in range(12):
        logits = reference.forward(GPT2_BLOCK, params, ids, tap)
        ids.append(int(logits[-1, :40].argmax()))
    text = steered.generate("BAD", temperature=0, max_new_tokens=12)
    assert text == lm.tokenizer.decode(ids[3:])
    assert text != lm.generate("BAD", temperature=0, max_new_tokens=12)

    expected = np.log(reference.softmax(logits)[range(2, 14), ids[3:]]).sum()
    scores = steered.scorer().score([Request(np.array(ids[:3]), np.array(ids[3:]))] * 2)
    np.testing.assert_allclose(scores.log_p, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"block_0/attention/weight": 0}, "nearest are block_0/attention/weights"),
        ({"block_2/*": 0}, "No activation is called block_2/"),
        ({"embedding": np.ones(5)}, r"shape \(2, 9, 32\), but its edit \(5,\)"),
        ({"final": lambda x: None}, "Return the new value"),
        ({("final",): 0}, "is a string"),
    ],
)
def test_a_wrong_edit_is_named(edits, message):
    model = GPT(dataclasses.replace(GPT2_BLOCK, n_layer=1))
    with pytest.raises(UserError, match=message):
        jax.eval_shape(edited(model, edits).apply, {"params": model.parameter_shapes()}, TOKENS)


@pytest.mark.hub
def test_gpt2s_attention_and_stream_equal_transformers():
    import torch
    import transformers

    name, text = "distilbert/distilgpt2", "The cat sat on the mat. 你好"
    lm = gptjax.load(name)
    _, seen = lm.capture(text, "*/weights", "*/residual")
    peer = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    with torch.no_grad():
        ids = torch.tensor([lm.prompt_ids(text)])
        theirs = peer(ids, output_attentions=True, output_hidden_states=True)
    ours = jnp.stack([seen[f"block_{i}/attention/weights"] for i in range(6)])
    np.testing.assert_allclose(ours, torch.stack(theirs.attentions), atol=1e-4)
    np.testing.assert_allclose(seen["block_3/residual"], theirs.hidden_states[4], atol=2e-3)


@pytest.mark.hub
def test_the_example_finds_gpt2s_induction_heads():
    example = Path(__file__).parent.parent / "examples/induction_heads.py"
    printed = subprocess.run([sys.executable, example], capture_output=True, text=True).stdout
    heads = {*re.findall(r"Layer (\d+), head (\d+)", printed)}
    assert heads == {("5", "1"), ("5", "5"), ("6", "9"), ("7", "2"), ("7", "10")}
    whole, without, control = map(float, re.findall(r"Copying.*: (.+)", printed))
    assert without > 4 * max(whole, control)
