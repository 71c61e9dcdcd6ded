import collections
import functools
import itertools
import math
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import change, prepared, small_config

import gptjax
from gptjax.baselines.counting import count
from gptjax.baselines.ngram import Ngram
from gptjax.baselines.settings import NgramConfig
from gptjax.errors import UserError
from gptjax.model import GPTConfig
from gptjax.scoring.packing import Request

SMOOTHINGS = "kneser_ney", "add_one"


def stream(vocab, length, seed=0):
    """Skewed, so that some n-grams are frequent and others absent."""
    return (np.random.default_rng(seed).zipf(1.6, length) % vocab).astype(np.uint16)


def probabilities(tokens, vocab, settings, rows):
    model = Ngram(GPTConfig(vocab_size=vocab), settings=settings)
    params = count(tokens, vocab, settings)._asdict()
    return np.exp(np.float64(jax.jit(model.apply)({"params": params}, np.array(rows))))


def on_a_ring(tokens, order):
    tokens = [*map(int, tokens)]
    ends = itertools.product(range(len(tokens)), range(1, order + 1))
    return [tuple(tokens[i - back] for back in reversed(range(n))) for i, n in ends]


def textbook(tokens, vocab, settings):
    """Chen and Goodman's formulas, on dictionaries."""
    seen = collections.Counter(on_a_ring(tokens, settings.order))
    after = collections.Counter(gram[1:] for gram in seen)

    @functools.cache
    def p(history):
        if settings.smoothing == "add_one":
            counts = np.array([seen[(*history, w)] + 1 for w in range(vocab)])
            return counts / counts.sum()
        table = seen if len(history) + 1 == settings.order else after
        sizes = collections.Counter(c for g, c in table.items() if len(g) == len(history) + 1)
        discount = settings.discount or np.clip(
            sizes[1] / (sizes[1] + 2 * sizes[2] or 1), 0.1, 0.99
        )
        counts = np.array([table[(*history, w)] for w in range(vocab)])
        lower = p(history[1:]) if history else np.full(vocab, 1 / vocab)
        if not counts.any():
            return lower
        kept = np.maximum(counts - discount, 0)
        return (kept + discount * np.count_nonzero(counts) * lower) / counts.sum()

    return lambda text: p(tuple(text[max(0, len(text) - settings.order + 1) :]))


@pytest.mark.parametrize("smoothing", SMOOTHINGS)
@pytest.mark.parametrize("order", [1, 2, 4])
def test_every_context_sums_to_one_and_equals_the_formula(order, smoothing):
    tokens, settings = stream(6, 200), NgramConfig(order, smoothing)
    rows = [*itertools.product(range(8), repeat=3)]  # Two of the ids never occur.
    p, expected = probabilities(tokens, 8, settings, rows), textbook(tokens, 8, settings)
    assert p.min() > 0
    np.testing.assert_allclose(p.sum(axis=-1), 1, rtol=1e-5)
    np.testing.assert_allclose(p, [[expected(r[:n]) for n in (1, 2, 3)] for r in rows], rtol=1e-5)


def test_a_high_order_with_large_ids_leaves_nothing_impossible():
    tokens = np.tile(np.arange(70_000, 70_050, dtype=np.uint32), 40)
    model = Ngram(GPTConfig(vocab_size=70_050), settings=NgramConfig(60, discount=0.05))
    bound = model.bind({"params": jax.device_put(count(tokens, 70_050, model.settings)._asdict())})
    log_p = bound.unembed(bound.hidden(np.int32(tokens[None, :70]))[0][0, -1])
    assert np.isfinite(log_p).all() and log_p.argmax() == tokens[70]
    assert np.exp(np.float64(log_p)).sum() == pytest.approx(1, rel=1e-5)


@pytest.mark.peer
@pytest.mark.parametrize("smoothing", SMOOTHINGS)
@pytest.mark.parametrize("order", [2, 3, 5])
def test_probabilities_match_nltk(order, smoothing):
    """NLTK gives a word that it has not seen no probability, so here every id occurs."""
    from nltk import lm

    tokens = stream(12, 600)
    words = lm.Vocabulary(map(str, tokens), unk_label="0")  # So that it adds no word of its own.
    peer = lm.Laplace(order, vocabulary=words)
    if smoothing == "kneser_ney":
        peer = lm.KneserNeyInterpolated(order, discount=0.75, vocabulary=words)
    peer.fit([[tuple(map(str, gram)) for gram in on_a_ring(tokens, order)]])
    text, size = [*tokens[100:120], *stream(12, 20, seed=1)], len(words)
    p = probabilities(
        tokens, size if smoothing == "add_one" else 12, NgramConfig(order, smoothing, 0.75), [text]
    )[0]
    for end in range(1, len(text) + 1):
        history = tuple(map(str, text[:end][-order + 1 :]))
        expected = [peer.score(str(w), history) for w in range(12)]
        np.testing.assert_allclose(p[end - 1, :12], expected, rtol=1e-5)


def test_a_run_is_scored_sampled_and_kept(corpus, caplog):
    config = replace(small_config(corpus, "run"), architecture="ngram", ngram=NgramConfig(3))
    outcome, tokens, lm = gptjax.train(config), prepared(str(corpus)), gptjax.load("run")
    p = textbook(tokens.train, lm.tokenizer.vocab_size, config.ngram)
    ids = lm.prompt_ids("") + lm.tokenizer.encode(tokens.val[0])
    nats = -sum(math.log(p(ids[(i - 1) // 32 * 32 : i])[ids[i]]) for i in range(1, len(ids)))
    assert outcome.metrics["val_bpb"] == pytest.approx(nats / math.log(2) / tokens.val_bytes)
    assert gptjax.evaluate("run")["bits_per_byte"] == pytest.approx(outcome.metrics["val_bpb"])

    greedy = lm.prompt_ids("The cat")
    start = len(greedy)
    while len(greedy) < start + 40:  # Past the context, where the window slides.
        greedy.append(int(p(greedy).argmax()))
    text = lm.generate("The cat", temperature=0, max_new_tokens=40)
    assert text == lm.tokenizer.decode(greedy[start:])
    right, wrong = greedy[start : start + 2], [greedy[start], greedy[start + 1] - 1]
    scores = lm.scorer().score([Request(greedy[:start], answer) for answer in (right, wrong)])
    assert scores.is_greedy.tolist() == [True, False]

    assert gptjax.train(config).metrics == outcome.metrics and "is finished" in caplog.text
    with pytest.raises(UserError, match=r"ngram\.order is 3 there and 4 here"):
        gptjax.train(change(config, "ngram", order=4))
    shutil.rmtree("run/checkpoints/1/params")
    with pytest.raises(UserError, match="Cannot open the checkpoint"):
        gptjax.load("run")


def test_too_much_to_count_is_refused(corpus, monkeypatch):
    config = replace(small_config(corpus, "run"), architecture="ngram")
    with pytest.raises(UserError, match="needs sequences of 40 tokens"):
        gptjax.train(change(config, "ngram", order=20))
    monkeypatch.setattr("gptjax.training.tally.MOST_COUNTED", 5000)
    with pytest.raises(UserError, match="max_tokens=1000"):
        gptjax.train(config)
