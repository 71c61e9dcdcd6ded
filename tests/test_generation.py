import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from helpers import GPT2_BLOCK, LLAMA_BLOCK, random_lm, story

import gptjax
from gptjax.config import TokenizerConfig
from gptjax.errors import UserError
from gptjax.generation.continuation import Continuation
from gptjax.generation.decoder import Decoder
from gptjax.generation.sampling import Dials, Options, next_token, probabilities
from gptjax.huggingface.tokenizer import tokenizer_files
from gptjax.tokenizer import load_tokenizer, train_tokenizer


def greedy_by_numpy(lm, prompt, count, penalty=1.0):
    config, params = lm.model.config, jax.device_get(lm.params)
    ids = lm.tokenizer.encode(prompt)
    start = max(0, len(ids) - config.context)
    for _ in range(count):
        if len(ids) - start > config.context:
            start = len(ids) - config.context // 2
        logits = reference.forward(config, params, ids[start:])[-1, :40]
        for seen in set(ids):
            logits[seen] *= 1 / penalty if logits[seen] > 0 else penalty
        ids.append(logits.argmax())
    return lm.tokenizer.decode(ids[-count:])


PROMPTS = ["A", "HELLOWORLD", "QRSTUVWXYZ" * 3, "ABCDEFG" * 7]


@pytest.mark.parametrize("config", [GPT2_BLOCK, LLAMA_BLOCK], ids=["gpt2", "llama"])
def test_a_ragged_batch_equals_numpy_without_a_cache_as_the_window_slides(config, caplog):
    lm = random_lm(config)
    texts = lm.generate(PROMPTS, max_new_tokens=50, temperature=0, repetition_penalty=1.7)
    assert texts == [greedy_by_numpy(lm, prompt, 50, penalty=1.7) for prompt in PROMPTS]
    assert all(len(set(text)) > 5 for text in texts)
    assert caplog.text.count("the window slides") == 1


def test_sampled_batched_equals_alone_and_follows_the_seed():
    generate = functools.partial(random_lm().generate, max_new_tokens=40, temperature=1.5, top_k=20)
    together = generate(PROMPTS, seed=1)
    assert together == [generate(prompt, seed=1) for prompt in PROMPTS]
    assert together != generate(PROMPTS, seed=2)
    assert generate(PROMPTS) != generate(PROMPTS)


def test_samples_follow_the_model_and_never_the_padding():
    lm = random_lm()
    texts = lm.generate(["HELLO"] * 3200, max_new_tokens=1, temperature=1.3, seed=0)
    logits = reference.forward(GPT2_BLOCK, jax.device_get(lm.params), lm.tokenizer.encode("HELLO"))
    expected = reference.softmax(logits[-1, :40] / 1.3) * 3200
    counts = np.bincount(lm.tokenizer.encode("".join(texts)), minlength=40)
    assert ((counts - expected) ** 2 / expected).sum() < 73  # Chi-squared, 39 degrees, p = 0.001.


def test_draws_follow_the_probabilities_across_blocks():
    ids, p, count = [0, 255, 256, 600, 601, 999], np.array([1, 2, 3, 4, 5, 5]) / 20, 4000
    logits = np.full((count, 1000), -np.inf, np.float32)
    logits[:, ids] = np.log(p)
    marks = np.random.default_rng(0).random((count, 2), np.float32)
    marks[:2] = [[0], [1]]

    def counts(temperature):
        dials = Dials.of([Options(temperature=temperature)] * count)
        return np.bincount(jax.jit(next_token)(logits, logits > 0, dials, marks), minlength=1000)[
            ids
        ]

    assert counts(1).sum() == count
    assert ((counts(1) - p * count) ** 2 / (p * count)).sum() < 20.5  # 5 degrees, p = 0.001.
    assert counts(0).tolist() == [0, 0, 0, 0, count, 0]  # Of equals, the first.


def test_new_lengths_and_settings_do_not_compile(caplog):
    lm = random_lm(dataclasses.replace(GPT2_BLOCK, context=256))
    with jax.log_compiles():
        lm.generate("AB", max_new_tokens=40)
        assert "Compiling" in caplog.text
        caplog.clear()
        for n in range(1, 20):
            options = {"temperature": n % 3, "top_k": n, "top_p": 1 / n, "min_p": 0.01 * n}
            lm.generate("A" * (n + 1), max_new_tokens=34 + n // 2, repetition_penalty=n, **options)
    assert "Compiling" not in caplog.text


def test_the_cache_grows_with_a_long_text(monkeypatch, caplog):
    monkeypatch.setattr("gptjax.generation.decoder.FIRST_ROOM", 20)
    lm = random_lm(dataclasses.replace(LLAMA_BLOCK, context=200, n_layer=1))
    with jax.log_compiles():
        text = lm.generate("AB", max_new_tokens=70, temperature=0, repetition_penalty=1.7)
    assert text == greedy_by_numpy(lm, "AB", 70, penalty=1.7)
    assert caplog.text.count("Compiling jit(decode)") > 1


def test_changed_parameters_are_the_ones_that_generate(trained_run):
    lm = gptjax.load(trained_run)
    generate = functools.partial(lm.generate, "The cat", max_new_tokens=12, temperature=0)
    before, original = generate(), jax.tree.map(lambda x: x, lm.params)
    layer = lm.params["block_0"]["mlp"]["down"]
    layer["kernel"] = -50 * layer["kernel"]
    assert generate() != before
    lm.params = original
    assert generate() == before


def test_parameters_first_read_inside_jit_stay_usable(trained_run):
    lm, tokens = gptjax.load(trained_run), np.array([[5, 6, 7]])
    before = lm.generate("The cat", max_new_tokens=12, temperature=0)
    logits = jax.jit(lambda tokens: lm.model.apply({"params": lm.params}, tokens))(tokens)
    expected = reference.forward(lm.model.config, jax.device_get(lm.params), tokens[0])
    np.testing.assert_allclose(logits[0], expected, atol=1e-4)
    assert lm.generate("The cat", max_new_tokens=12, temperature=0) == before


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_weights_give_an_error_and_no_text(trained_run, temperature):
    lm = gptjax.load(trained_run)
    lm.params["final_norm"]["scale"] *= np.nan
    with pytest.raises(UserError, match="NaN"):
        lm.generate("The cat", max_new_tokens=12, temperature=temperature)


def test_int8_keeps_a_trained_models_text_and_score(trained_run):
    exact, small = gptjax.load(trained_run), gptjax.load(trained_run, quantize="int8")
    before, after = (gptjax.evaluate(lm)["perplexity"] for lm in (exact, small))
    assert 0 < abs(after / before - 1) < 0.01
    options = {"max_new_tokens": 12, "seed": 0}
    assert small.generate("The cat", **options) == exact.generate("The cat", **options)
    with pytest.raises(UserError, match="int4"):
        gptjax.load(trained_run, quantize="int4")


def test_generation_ends_soon_after_every_row_has():
    lm = random_lm()
    free = lm.generate("HELLO", max_new_tokens=12, seed=0)
    stop = free[8:11]
    updates = list(lm.complete(["HELLO"], Options(max_new_tokens=10**9, seed=0, stop=[stop])))
    assert [(c.text, c.finish_reason) for (c,) in updates] == [(free[: free.index(stop)], "stop")]


def test_streamed_pieces_join_to_the_whole():
    pieces = list(random_lm().stream("HELLO", max_new_tokens=70, seed=3))
    assert len(pieces) > 3
    assert "".join(pieces) == random_lm().generate("HELLO", max_new_tokens=70, seed=3)
    assert random_lm().generate(["A", "B"], max_new_tokens=0) == ["", ""]
    assert random_lm().generate([]) == []


def filtered_by_sorting(logits, temperature, top_k, top_p, min_p):
    p = reference.softmax(np.float64(logits) / temperature)
    order = np.argsort(-p)
    if top_k:
        p[order[top_k:]] = 0
    p /= p.sum()
    before = np.cumsum(p[order]) - p[order]
    p[order[1:][before[1:] >= top_p]] = 0
    p[p < min_p * p.max()] = 0
    return p / p.sum()


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_filters_equal_sorting(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    rng, rows = np.random.default_rng(0), 300
    logits = np.float32(rng.normal(size=(rows, 200)) * 3)
    choices = [0.3, 1, 2], [0, 1, 7, 500], [0, 1e-9, 0.5, 0.95, 1], [0, 0.05, 1]
    settings = np.float32([rng.choice(values, rows) for values in choices])
    dials = Dials(None, *settings[..., None])
    actual = jax.jit(lambda *given: probabilities(*given))(logits, dials)  # Traced anew.
    for row, p, (temperature, k, top_p, min_p) in zip(logits, actual, settings.T, strict=True):
        expected = filtered_by_sorting(row, temperature, int(k), top_p, min_p)
        np.testing.assert_allclose(p / p.sum(), expected, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-42}, {"temperature": 1e-30}, {"top_k": 1}]
)
def test_the_limits_are_greedy(options):
    logits = np.float32(np.random.default_rng(0).normal(size=(20, 99)) * 30)
    dials, marks = Dials.of([Options(**options)] * 20), np.full((20, 2), 0.7, np.float32)
    assert np.array_equal(jax.jit(next_token)(logits, logits > 999, dials, marks), logits.argmax(1))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": -2},
        {"repetition_penalty": 0},
        {"max_new_tokens": -1},
        {"stop": [""]},
        {"max_new_tokens": 2.5},
        {"top_k": 0.9},
        {"speculate": 1000},
        {"top": 5},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(UserError, match=next(iter(options))):
        Options.of(options)


@pytest.fixture(scope="module")
def bpe():
    return train_tokenizer([story(50) + "Hello world"], TokenizerConfig(merges=30))


def fed_one_by_one(tokenizer, tokens, **options):
    row, shown = Continuation(tokenizer, [tokenizer.eot_id], Options(**options), seed=None), []
    for token in tokens:
        row.add([token])
        shown.append(row.text)
    assert all(row.text.startswith(text) for text in shown)  # Nothing is ever taken back.
    return row.text, row.finish_reason


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ((), "Hello world 聪明🙂"),
        ("o wor", "Hell"),
        (["明🙂", "never"], "Hello world 聪"),
        (["world", "llo w"], "He"),
        ("🙂!", "Hello world 聪明🙂"),
    ],
)
def test_text_streams_whole_characters_and_nothing_past_a_stop(bpe, stop, text):
    tokens = [*bpe.encode("Hello world 聪明🙂"), bpe.eot_id, *bpe.encode("more")]
    assert fed_one_by_one(bpe, tokens, stop=stop) == (text, "stop")


def test_characters_in_bytes_stream_through_a_tokenizer_json(bpe):
    for name, content in tokenizer_files(bpe, 32).items():
        Path(name).write_bytes(content)
    reopened, text = load_tokenizer("."), " 话说天下大势🙂 the"
    assert fed_one_by_one(reopened, [*reopened.encode(text), reopened.eot_id]) == (text, "stop")


def test_a_character_cut_by_the_length_limit_is_dropped(bpe):
    assert fed_one_by_one(bpe, bpe.encode("聪明"), max_new_tokens=5) == ("聪", "length")


def test_shedding_rows_that_have_ended_changes_no_text():
    lm, texts = random_lm(), []
    for sheds in (False, True):
        rows = [
            Continuation(lm.tokenizer, [i, 1], Options(30 if i in (3, 9) else 2), np.uint64([i, 0]))
            for i in range(16)
        ]
        decoder = Decoder(lm.model, 40, sheds=sheds)
        list(decoder.extend(lm.params, rows, Options()))
        assert any(key[0].__name__ == "_only" for key in decoder._programs) == sheds
        texts.append([row.text for row in rows])
    assert texts[0] == texts[1] and len(texts[0][9]) == 30
