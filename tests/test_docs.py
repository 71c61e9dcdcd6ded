"""The code in the docs runs, on GPT-2 as written, and on a small run in the plain suite."""

import doctest
import functools
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import GPT2_BLOCK, random_tokens, write

from gptjax.architectures import build_model
from gptjax.config import Config

ROOT = Path(__file__).parent.parent
GPT2 = "openai-community/gpt2"


def page(name, model=GPT2):
    return (ROOT / "docs" / name).read_text(encoding="utf-8").replace(GPT2, str(model))


class OnlyTruths(doctest.OutputChecker):
    """Another model has other words and shapes, but the same equations."""

    def check_output(self, want, got, flags):
        return want != "True\n" or got == want


def follow(text, checker=None):
    examples = doctest.DocTestParser().get_doctest(text, {}, "the page", None, 0)
    failed, tried = doctest.DocTestRunner(checker, verbose=False).run(examples)
    assert failed == 0 and tried == text.count("\n>>> ")


def test_how_a_gpt_works_holds_for_a_small_run(trained_run):
    follow(page("how-a-gpt-works.md", trained_run), OnlyTruths())


@pytest.mark.hub
def test_how_a_gpt_works_prints_what_it_says():
    follow(page("how-a-gpt-works.md"))


@pytest.mark.hub
def test_the_snippets_that_look_inside(capsys):
    names = {}
    exec("\n".join(re.findall("```python\n(.*?)```", page("inside.md"), re.S)), names)
    assert capsys.readouterr().out.splitlines() == ["(1, 12, 5, 5)", " dog", " cat", " bark"]
    assert names["slopes"].shape == (1, 3, 3072) and names["slopes"].any()


def test_the_module_in_the_docs_reads_the_same_from_its_cache():
    (source,) = re.findall("```python\n(.*?)```", page("baselines.md"), re.S)
    model = build_model(
        Config(model=GPT2_BLOCK, architecture=f"{write('mine.py', source)}:Residual")
    )
    tokens = random_tokens(GPT2_BLOCK, 1, 4)
    apply = functools.partial(jax.jit(model.apply), jax.jit(model.init)(jax.random.key(0), tokens))
    _, cache = apply(tokens[:, :2], cache=model.empty_cache(1, 4))
    logits, _ = apply(tokens[:, 2:], np.array([[2, 3]]), cache)
    np.testing.assert_allclose(logits, apply(tokens)[:, 2:], atol=1e-5)


def test_every_link_leads_to_a_file_and_a_heading():
    for source in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub("```.*?```", "", source.read_text(encoding="utf-8"), flags=re.S)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = source.parent / path if path else source
            assert target.exists(), f"{source.name}: {path}"
            if anchor:
                headings = re.findall("^#+ (.+)", target.read_text(encoding="utf-8"), re.M)
                slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in slugs, f"{source.name}: {path}#{anchor}"
