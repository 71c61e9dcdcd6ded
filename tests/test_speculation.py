import dataclasses

import jax
import numpy as np
import pytest
import reference
from helpers import GPT2_BLOCK, LLAMA_BLOCK, random_lm

from gptjax.generation.guesser import Guesser
from gptjax.generation.sampling import Options


def test_guesses_continue_the_latest_of_the_longest_matches():
    tokens = [1, 2, 3, 4, 5, 6, 7, 0, 4, 5, 6, 8, 9]
    guesser = Guesser(tokens)
    assert guesser.guess(2) == []
    tokens += [4, 5, 6]
    assert guesser.guess(2) == [8, 9]
    tokens += [1, 2, 3, 4, 5, 6]
    assert guesser.guess(2) == [7, 0]
    assert Guesser([1, 2, 1, 2, 1]).guess(5) == [2, 1, 2, 1, 2]
    assert Guesser([1]).guess(5) == []


@pytest.mark.parametrize("config", [GPT2_BLOCK, LLAMA_BLOCK], ids=["gpt2", "llama"])
@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 0.3, "top_k": 3, "repetition_penalty": 1.05}],
    ids=["greedy", "sampled"],
)
def test_the_text_is_the_same_as_the_window_slides(config, options):
    lm, prompts = random_lm(config), ["A", "ABCABCABC", "QRSTUVWXYZ" * 3]
    plain = lm.generate(prompts, max_new_tokens=70, seed=0, **options)
    assert lm.generate(prompts, max_new_tokens=70, seed=0, speculate=3, **options) == plain


def test_right_guesses_save_calls():
    lm = random_lm(dataclasses.replace(GPT2_BLOCK, positions="rotary", context=128))
    updates = list(lm.complete(["A"], Options(max_new_tokens=100, temperature=0, speculate=7)))
    assert updates[-1][0].text == lm.generate("A", max_new_tokens=100, temperature=0)
    assert len(updates) < 60


def test_pairs_drawn_after_a_guess_follow_the_model(monkeypatch):
    lm, prompt, count = random_lm(), "HELLO", 3200
    params, ids = jax.device_get(lm.params), lm.tokenizer.encode(prompt)

    def p(ids):
        return reference.softmax(reference.forward(GPT2_BLOCK, params, ids)[-1, :40])

    guess = p(ids).argmax()
    monkeypatch.setattr(Guesser, "guess", lambda _, count: [guess] * count)
    texts = lm.generate([prompt] * count, max_new_tokens=2, temperature=1, seed=0, speculate=3)
    first, second = np.array(lm.tokenizer.encode_batch(texts)).T
    samples = [(first, p(ids)), (second[first == guess], p([*ids, guess]))]
    for drawn, probabilities in samples:
        expected = probabilities * len(drawn)
        assert len(drawn) > 200
        # Chi-squared, 39 degrees, p = 0.001.
        assert ((np.bincount(drawn, minlength=40) - expected) ** 2 / expected).sum() < 73
