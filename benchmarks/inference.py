"""What int8 costs in perplexity, and what speculation gains in speed, on trained models.

python benchmarks/inference.py --text=wikitext2_test.txt
"""

import argparse
import functools
import tempfile
from pathlib import Path

from contest import heading, row, seconds_for

import gptjax

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]


def perplexities(models: list[str], text: str) -> None:
    heading("Perplexity", "Model", "Tokens", "float32", "int8", "Change")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "text.txt")
        path.write_text(text, encoding="utf-8")
        for model in models:
            exact = gptjax.evaluate(gptjax.load(model), path, context=1024)
            rounded = gptjax.evaluate(gptjax.load(model, quantize="int8"), path, context=1024)
            before, after = exact["perplexity"], rounded["perplexity"]
            figures = f"{exact['tokens']:,} {before:.3f} {after:.3f} {after / before - 1:+.2%}"
            row(model, *figures.split())


def speculation(models: list[str], text: str) -> None:
    heading("Speculation", "Model", "Text", "Tokens/s", "With --speculate=7", "Ratio", "Same text")
    passage = text[1000:1700]
    cases = {
        "copies a passage, greedy": (f"{passage}\n\n{passage[:100]}", 0.0),
        "goes on from a passage, sampled": (passage, 0.8),
    }
    for model in models:
        lm = gptjax.load(model)
        for case, (prompt, temperature) in cases.items():
            generate = functools.partial(
                lm.generate, prompt, max_new_tokens=128, temperature=temperature, seed=0
            )
            ways = [functools.partial(generate, speculate=guesses) for guesses in (0, 7)]
            texts = [way() for way in ways]
            plain, guessing = (min(seconds_for(way) for _ in range(2)) for way in ways)
            tokens = len(lm.tokenizer.encode(texts[0]))
            figures = f"{tokens / plain:.0f} {tokens / guessing:.0f} {plain / guessing:.2f}"
            row(model, case, *figures.split(), "yes" if texts[0] == texts[1] else "no")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--characters", type=int, help="score only this much of the text")
    parser.add_argument("--models", nargs="+", default=MODELS)
    flags = parser.parse_args()
    text = flags.text.read_text(encoding="utf-8")
    speculation(flags.models, text)
    perplexities(flags.models, text[: flags.characters])
