"""The neural baselines and a user's own module, on the one loop, decoder and scorer."""

import functools
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    GPT2_BLOCK,
    Letters,
    assert_trees_close,
    change,
    metrics,
    needs_cpu,
    needs_eight_devices,
    random_tokens,
    saved_state,
    small_config,
    train_until,
    write,
)
from reference import softmax
from server_helpers import serving

import gptjax
from gptjax.architectures import build_model
from gptjax.baselines.settings import NplmConfig
from gptjax.cli import main
from gptjax.config import Config, LoraConfig, MeshConfig
from gptjax.errors import UserError
from gptjax.language_model import LanguageModel
from gptjax.scoring.packing import Request

LEAKY = f"{Path(__file__).parent.parent}/examples/leaky.py:Leaky"
SHAPE = replace(GPT2_BLOCK, vocab_size=40, n_embd=16)


@functools.cache
def random_baseline(kind):
    model = build_model(Config(model=SHAPE, architecture=kind, nplm=NplmConfig(3, 8)))
    random = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: np.float32(0.5 * random.normal(size=x.shape)), model.parameter_shapes()
    )
    return LanguageModel(model, jax.device_put(params), Letters())


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def by_formula(kind, params, ids):
    """The logits of one text, in NumPy."""
    params = jax.tree.map(np.float64, jax.device_get(params))
    if kind == "nplm":
        vectors = [*np.zeros((2, 8)), *params["features"]["embedding"][ids]]
        x = np.array([np.concatenate(vectors[i : i + 3][::-1]) for i in range(len(ids))])
        head, layer = params["head"]["embedding"], params["layer"]
        return head[:, -1] + np.tanh(layer["bias"] + x @ layer["kernel"]) @ head[:, :-1].T
    xs = params["token_embedding"]["embedding"][ids]
    for cell in (params["cell_0"], params["cell_1"]):

        def dense(name, x, cell=cell):
            return x @ cell[name]["kernel"] + cell[name].get("bias", 0)

        h, c, outputs = np.zeros(16), np.zeros(16), []
        for x in xs:
            if kind == "rnn":
                h = np.tanh(dense("i", x) + dense("h", h))
            elif kind == "gru":
                r, z = (sigmoid(dense(f"i{g}", x) + dense(f"h{g}", h)) for g in "rz")
                h = z * h + (1 - z) * np.tanh(dense("in", x) + r * dense("hn", h))
            else:
                i, f, g, o = (dense(f"i{gate}", x) + dense(f"h{gate}", h) for gate in "ifgo")
                c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
                h = sigmoid(o) * np.tanh(c)
            outputs.append(h)
        xs = np.array(outputs)
    normed = (xs - xs.mean(-1, keepdims=True)) / np.sqrt(xs.var(-1, keepdims=True) + 1e-5)
    normed = normed * params["final_norm"]["scale"] + params["final_norm"]["bias"]
    return normed @ params["token_embedding"]["embedding"].T


@pytest.mark.parametrize("kind", ["nplm", "rnn", "lstm", "gru"])
def test_logits_equal_the_formula_whole_and_from_the_cache(kind):
    lm, tokens = random_baseline(kind), random_tokens(SHAPE, 2, 8)
    apply = functools.partial(jax.jit(lm.model.apply), {"params": lm.params})
    expected = np.array([by_formula(kind, lm.params, row) for row in tokens])
    np.testing.assert_allclose(apply(tokens), expected, atol=1e-3)
    # Each row goes on from a place of its own, over what the cache holds beyond that.
    places = np.array([[2, 3], [6, 7]])
    padded = np.where(np.arange(8) < places[:, :1], tokens, 0)
    _, cache = apply(padded, cache=lm.model.empty_cache(2, 8))
    logits, _ = apply(np.take_along_axis(tokens, places, 1), places, cache)
    np.testing.assert_allclose(logits, expected[[[0], [1]], places], atol=1e-3)


@pytest.mark.parametrize("kind", ["nplm", "lstm"])
def test_the_decoder_and_the_scorer_agree_with_the_formula(kind):
    lm, prompts = random_baseline(kind), ["ABCABCABCAB", "D", "EFG"]
    expected = []
    for prompt in prompts:
        ids = lm.prompt_ids(prompt)
        for _ in range(18):
            ids.append(int(by_formula(kind, lm.params, ids)[-1].argmax()))
        expected.append(lm.tokenizer.decode(ids[-18:]))
    assert lm.generate(prompts, temperature=0, max_new_tokens=18) == expected
    assert lm.generate(prompts[0], temperature=0, max_new_tokens=18, speculate=3) == expected[0]

    # These begin alike, and share a row.
    requests = [Request([1, 2, 3], [4, 5]), Request([1, 2, 3], [6]), Request([1, 2], [7, 8, 9])]
    for (context, answer), log_p in zip(requests, lm.scorer().score(requests).log_p, strict=True):
        p = softmax(by_formula(kind, lm.params, [*context, *answer])[len(context) - 1 : -1])
        assert log_p == pytest.approx(np.log(p[range(len(p)), answer]).sum(), abs=1e-3)


def baseline_config(corpus, out, kind, **train):
    return replace(small_config(corpus, out, **train), architecture=kind)


@needs_cpu
@pytest.mark.system
def test_a_recurrent_run_with_dropout_resumes_bit_for_bit(corpus, monkeypatch):
    config = baseline_config(corpus, "whole", "gru", log_every=3, mask_documents=True)
    config = change(change(config, "model", dropout=0.2), "optim", kind="muon")
    gptjax.train(config)
    assert train_until(3, replace(config, out="parts"), monkeypatch).step == 3
    gptjax.train(replace(config, out="parts"))
    assert metrics("parts") == metrics("whole")
    assert_trees_close(saved_state("parts"), saved_state("whole"), 0)


@pytest.mark.system
@needs_eight_devices
@pytest.mark.parametrize("kind", ["ngram", "nplm", "lstm"])
def test_a_mesh_and_the_server_change_nothing(corpus, kind):
    config, mesh = baseline_config(corpus, "one", kind, steps=20), MeshConfig(2, 2, 2)
    alone = gptjax.train(config).metrics["val_loss"]
    split = gptjax.train(replace(config, out="split", mesh=mesh)).metrics["val_loss"]
    assert split == pytest.approx(alone, abs=1e-3)
    lm, options = gptjax.load("split"), {"temperature": 0.8, "seed": 1}
    text = lm.generate("The cat", max_new_tokens=12, **options)
    assert gptjax.load("split", mesh=mesh).generate("The cat", max_new_tokens=12, **options) == text
    with serving(lm) as served:
        request = {"model": "small", "prompt": "The cat", "max_tokens": 12, "logprobs": 1, "n": 2}
        assert served.client.completions.create(**request, **options).choices[0].text == text


def test_your_own_module_learns_and_is_run_only_when_named(corpus, capsys):
    config = baseline_config(corpus, "run", LEAKY, steps=60)
    loss = gptjax.train(config).metrics["val_loss"]
    assert loss < 1.5  # Knowing nothing is 5.7, and the tokens' frequencies give about 3.
    shutil.copy(LEAKY.rpartition(":")[0], "moved.py")
    lm = gptjax.load("run", architecture="moved.py:Leaky")
    assert gptjax.evaluate(lm)["loss"] == pytest.approx(loss, abs=1e-5)
    assert main(["sample", "--model=run", "--architecture=moved.py:Leaky", "--prompt=The"]) == 0
    assert " the " in capsys.readouterr().out

    write("theirs.py", "open('ran', 'w')")
    write("run/config.json", Path("run/config.json").read_text().replace(LEAKY, "theirs.py:Leaky"))
    with pytest.raises(UserError, match=r"--architecture=FILE\.py:Leaky"):
        gptjax.load("run")
    assert not Path("ran").exists()
    for attempt, message in [
        (lambda: gptjax.export("run", "out"), "Only a GPT can be exported"),
        (lambda: gptjax.load("run", quantize="int8"), "Only a GPT can be quantised"),
        (lambda: gptjax.train(replace(small_config(corpus), init="run")), "trained further"),
        (lambda: gptjax.train(replace(config, lora=LoraConfig(2))), "Only a GPT takes"),
        (lambda: gptjax.inspect(lm, "The"), "Only a GPT has activations"),
        (lambda: lm.edited({}), "Only a GPT has activations"),
    ]:
        with pytest.raises(UserError, match=message):
            attempt()


def own(body):
    start = "from gptjax.sequence_model import SequenceModel\nclass Own(SequenceModel):\n  "
    return Config(model=SHAPE, architecture=f"{write('own.py', start + body)}:Own")


@pytest.mark.parametrize("padding", ["SAME", "CAUSAL"])
def test_a_module_that_goes_round_past_is_refused(padding):
    config = own(f"""import flax.linen as nn
  @nn.compact
  def read(self, tokens, past):
    x = self.embed(tokens)
    return x + self.nn.Conv(16, 3, padding="{padding}", kernel_init=self.nn.zeros)(x)""")
    with pytest.raises(UserError, match="only through `past`"):
        gptjax.train(config)


def test_a_module_with_no_cell_is_decoded_too():
    model = build_model(own("def read(self, tokens, past): return self.embed(tokens)"))
    table = np.eye(40, 16, dtype=np.float32)
    lm = LanguageModel(model, {"token_embedding": {"embedding": table}}, Letters())
    assert lm.generate(["AC", "B"], temperature=0, max_new_tokens=3) == ["CCC", "BBB"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", "needs a method `read`"),
        ("x = 1 / 0", "own.py, line 3: ZeroDivisionError"),
        ("pass\nOwn = 1", "has no class Own"),
        ("def read(self, tokens, past): return tokens", r"which is \(1, 1, 16\), not \(1, 1\)"),
        ("read = unembed = lambda self, x: x", "never calls Own.unembed"),
    ],
)
def test_a_mistake_in_a_module_is_named(body, message):
    with pytest.raises(UserError, match=message):
        build_model(own(body)).parameter_shapes()
