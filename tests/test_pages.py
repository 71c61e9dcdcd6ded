"""Both pages in headless Chromium: the one on PATH, or else the one that $CHROMIUM names."""

import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from chat_helpers import BASE, assistant, user
from server_helpers import serving

import gptjax
from gptjax.generation.sampling import Dials, Options, probabilities
from gptjax.server.choice import Choice

pytestmark = pytest.mark.system
MARKUP = "</script><script>window.ran=1</script><img src=x onerror=ran=1>"


@pytest.fixture(scope="module")
def lm(base):
    return gptjax.load(base)


@pytest.fixture
def page():
    """It may raise no error, fetch nothing from elsewhere, and run nobody else's script."""
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or os.environ.get("CHROMIUM")
    assert path, "Install Chromium, or set CHROMIUM to its path."
    with sync_playwright() as playwright:
        page, errors, fetched = playwright.chromium.launch(executable_path=path).new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: fetched.append(request.url))
        yield page
        assert page.evaluate("window.ran") is None and page.locator("img").count() == 0
    assert not errors and all(url.startswith(("file:", "http://127.0.0.1:")) for url in fetched)


def test_the_inspector_shows_the_models_numbers_and_keeps_markup_as_text(page, lm):
    page.goto(gptjax.inspect(lm, f"{MARKUP}聪 The cat").as_uri())
    ids = lm.prompt_ids(f"{MARKUP}聪 The cat")
    logits, seen = reference.activations(BASE, jax.device_get(lm.params), ids)
    logits = logits[:, : lm.tokenizer.vocab_size]
    shown = "".join(page.locator("#losses .token").all_text_contents())
    assert shown == f"<s>{MARKUP}聪[1/3]聪[2/3]聪[3/3] The cat".replace(" ", "␣")
    assert page.locator("#tokens small").all_text_contents() == [*map(str, ids)]

    page.locator("#losses .token").nth(5).hover()
    loss = -np.log(reference.softmax(logits[4])[ids[5]])
    assert f"has loss {loss:.2f}" in page.text_content("#loss-detail")

    page.get_by_title("Layer 0, head 3").click()
    page.locator("#looks .token").nth(7).hover()
    most = float(page.text_content("#head-detail").split()[4].rstrip("%"))
    assert most == pytest.approx(100 * seen["block_0/attention/weights"][3, 7].max(), abs=1)
    alphas = page.evaluate("[...matrix.getContext('2d').getImageData(0, 7, 9, 1).data]")[3::4]
    np.testing.assert_allclose(alphas, 255 * seen["block_0/attention/weights"][3, 7, :9], atol=2)

    page.locator("#lens tbody td").last.hover()
    best = 100 * reference.softmax(logits[-1]).max()
    assert f"({best:.2f}%, rank 1)" in page.text_content("#lens-detail")

    for temperature, top_p in [(1, 1), (0.5, 0.8), (2, 0.1), (1.3, 0)]:
        page.fill("#temperature", str(temperature))
        page.fill("#top-p", str(top_p))
        dials = Dials.of([Options(temperature=temperature, top_p=top_p)])
        p = -np.sort(-np.asarray(probabilities(np.float32(logits[-1:]), dials))[0])
        bars = [float(text.strip("<%")) for text in page.locator(".bar span").all_text_contents()]
        np.testing.assert_allclose(bars, 100 * p[:15] / p.sum(), atol=0.1)
        assert page.text_content("#next-detail").startswith(f"{np.count_nonzero(p)} of ")
    page.fill("#temperature", "0")
    assert page.text_content(".bar span") == "100.0%"


def test_the_inspector_takes_a_single_token(page, lm):
    page.goto(gptjax.inspect(lm, "").as_uri())
    assert page.locator(".bar").count() == 15 and "NaN" not in page.inner_text("body")


def test_the_servers_page_chats_and_completes_behind_a_key(page, lm, monkeypatch):
    from playwright.sync_api import expect

    def send(text, tokens):
        page.fill("#max_tokens", str(tokens))
        page.fill("#message", text)
        page.press("#message", "Enter")
        expect(page.locator("#send")).to_have_text("Send", timeout=30_000)

    greedy = {"temperature": 0, "max_new_tokens": 8}
    with serving(lm, "secret", batch_size=1) as served:
        page.goto(served.url)
        page.fill("#key", "secret")
        page.press("#key", "Enter")
        expect(page.locator("h1")).to_have_text("small")
        page.click("summary")
        page.fill("#temperature", "0")
        send("你好", 8)
        send("cat", 8)
        first = lm.chat("你好", **greedy)
        second = lm.chat([user("你好"), assistant(first), user("cat")], **greedy)
        assert page.locator("#turns p").all_text_contents() == ["你好", first, "cat", second]

        send("dog", 500)
        assert "context length is 96" in page.text_content("#status")
        assert page.input_value("#message") == "dog" and page.locator("#turns p").count() == 4

        page.click("#complete")
        page.fill("#max_tokens", "")
        page.fill("#document", "The cat")
        page.click("#send")
        expect(page.locator("#status")).to_contain_text("tokens at", timeout=30_000)
        expected = lm.generate("The cat", temperature=0, max_new_tokens=64)
        assert page.input_value("#document") == "The cat" + expected.replace("\r", "\n")

        add = Choice.add
        monkeypatch.setattr(Choice, "add", lambda *given: add(*given)._replace(text=MARKUP))
        page.click("#chat")
        page.click("#clear")
        send(MARKUP, 1)
        assert page.locator("#turns p").all_text_contents() == [MARKUP, MARKUP]


def test_another_page_cannot_make_the_server_work(page, lm, monkeypatch):
    Path("other.html").write_text("<p>Another site")
    with serving(lm, batch_size=1) as served:
        orders = []
        monkeypatch.setattr(served.engine, "submit", orders.append)
        page.goto(Path("other.html").resolve().as_uri())
        with page.expect_response(f"{served.url}/v1/completions") as caught:
            ask = "url => { fetch(url, {method: 'POST', body: '{}', mode: 'no-cors'}).catch(Date) }"
            page.evaluate(ask, f"{served.url}/v1/completions")
        assert caught.value.status == 403 and not orders
