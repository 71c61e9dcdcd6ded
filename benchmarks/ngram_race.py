"""Building an n-gram model: the whole command on a corpus, and beside NLTK on a slice of it.

python benchmarks/ngram_race.py --text=novels.jsonl.gz
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from contest import heading, row
from nltk import everygrams, lm, ngrams
from preparing import command

from gptjax.baselines.counting import count
from gptjax.baselines.ngram import Ngram
from gptjax.baselines.settings import NgramConfig
from gptjax.config import load_config
from gptjax.data.prepare import prepare
from gptjax.model import GPTConfig

SETTINGS, SCORED = NgramConfig(order=5, discount=0.75), 20


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return jax.block_until_ready(work()), time.perf_counter() - began


def whole_command(text: Path) -> None:
    """From a cold cache to the closing sample."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = "--config=ngram", f"--data.path={text}", f"--out={scratch}/run"
        seconds, (*_, peak) = command(Path(scratch), "train", *flags, "--ngram.order=5")
    print(f"The whole command took {seconds:.1f} s and {int(peak) / 1e9:.2f} GB.")


def race(tokens: np.ndarray, vocab: int, held_out: np.ndarray) -> None:
    """Both are given the same ids, already in memory."""
    words, order = [*map(str, tokens)], SETTINGS.order
    peer = lm.KneserNeyInterpolated(order, SETTINGS.discount)
    _, theirs = timed(lambda: peer.fit([everygrams(words, max_len=order)], words))
    trie, ours = timed(lambda: count(tokens, vocab, SETTINGS))
    row("Building, seconds", f"{ours:.2f}", f"{theirs:.1f}", f"{theirs / ours:.0f}")

    grams = ngrams(map(str, held_out[: SCORED + order - 1]), order)
    _, theirs = timed(lambda: [peer.score(gram[-1], gram[:-1]) for gram in grams])
    model = Ngram(GPTConfig(vocab_size=vocab), settings=SETTINGS)

    @jax.jit
    def score(params: Any, ids: jax.Array) -> jax.Array:
        bound = model.bind({"params": params})
        return bound.log_p(bound.hidden(ids[:, :-1])[0], ids[:, 1:])

    params, rows = jax.device_put(trie._asdict()), held_out.reshape(-1, 129).astype(np.int32)
    ours = min(timed(lambda: score(params, rows))[1] for _ in range(2))
    speeds = rows[:, 1:].size / ours, SCORED / theirs
    row("Scoring, tokens a second", *(f"{x:,.0f}" for x in (*speeds, speeds[0] / speeds[1])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--slice", type=int, default=1_000_000, help="tokens to race on")
    flags = parser.parse_args()
    whole_command(flags.text)
    config = load_config("ngram").changed({"data.path": flags.text})
    tokens = prepare(config.data, config.tokenizer)
    heading(f"{len(tokens.train[: flags.slice]):,} tokens", "", "gptjax", "NLTK", "Ratio")
    ids = np.array(tokens.train)
    race(ids[: flags.slice], tokens.tokenizer.vocab_size, ids[-129 * 200 :])


if __name__ == "__main__":
    main()
