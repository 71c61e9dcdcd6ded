import base64
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from helpers import LLAMA_BLOCK, byte_level_tokenizer, random_lm, write

import gptjax
from gptjax.cli import main
from gptjax.errors import UserError
from gptjax.inspection import readings
from gptjax.inspection.labels import labels
from gptjax.tokenizer import load_tokenizer


def data_in(page):
    html = Path(page).read_text(encoding="utf-8")
    return json.loads(re.search('type="application/json">(.*?)</script>', html)[1])


def test_the_pages_numbers_equal_numpy(monkeypatch):
    lm = random_lm(LLAMA_BLOCK)
    monkeypatch.setattr(lm.tokenizer, "special_tokens", (), raising=False)
    data, params = data_in(gptjax.inspect(lm, "HEADLIGHT")), jax.device_get(lm.params)
    ids = lm.tokenizer.encode("HEADLIGHT")
    logits, seen = reference.activations(LLAMA_BLOCK, params, ids)
    assert (data["ids"], data["labels"]) == (ids, [*"HEADLIGHT"])

    stored = np.frombuffer(base64.b64decode(data["attention"]), np.uint8).reshape(2, 4, -1)
    weights = seen["block_1/attention/weights"][:, np.tri(9, dtype=bool)]
    np.testing.assert_allclose((stored[1] / 255) ** 2, weights, atol=0.004)

    targets = [*ids[1:], logits[-1, :40].argmax()]
    for depth, name in enumerate(["embedding", "block_0/residual", "block_1/residual"]):

        def skip_ahead(place, x, name=name):
            return seen[name] if place == "block_1/residual" else x

        early = reference.forward(LLAMA_BLOCK, params, ids, skip_ahead)[:, :40]
        log_p, order = np.log(reference.softmax(early)), np.argsort(-early)
        np.testing.assert_allclose(data["lens"]["logP"][depth], log_p[range(9), targets], atol=3e-4)
        assert data["lens"]["topIds"][depth] == order[:, :5].tolist()
        assert data["lens"]["rank"][depth] == [1 + [*order[i]].index(targets[i]) for i in range(9)]
    last = np.frombuffer(base64.b64decode(data["next"]["logits"]), "<f4")
    np.testing.assert_allclose(last, -np.sort(-logits[-1, :40]), atol=1e-4)


def test_tokens_are_spelt_as_their_bytes_in_both_formats(trained_run):
    byte_level_tokenizer("bytes")
    text = " The cat▁ 聪明🙂\u00ad\ufffd 你好。\r\n\t<0x41>"
    for tokenizer in map(load_tokenizer, ("bytes", trained_run)):
        assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()
        assert tokenizer.token_bytes(tokenizer.eot_id) == b"<|endoftext|>"


def test_labels_show_blanks_and_parts_of_characters():
    tokens = [
        b" \xe8\x81",
        b"\xaa\xe6",
        b"\x98",
        b"\x8e",
        "你好\n".encode(),
        "\u202e".encode(),
        b"",
    ]
    assert labels(tokens) == [
        "␣聪[1/2]",
        "聪[2/2]明[1/3]",
        "明[2/3]",
        "明[3/3]",
        "你好↵",
        "\\u202e",
        "∅",
    ]
    assert labels([b"a\xe8\x81"]) == ["a‹e8 81›"]


def test_the_command_writes_one_file_that_names_no_address(base, capsys):
    prompt = "</script><!-- {script} 聪"
    assert main(["inspect", f"--model={base}", f"--prompt={prompt}", "--out=new/a.html"]) == 0
    page = Path("new/a.html").read_text(encoding="utf-8")
    assert "://" not in page and base not in page and page.count("</script>") == 2
    lm = gptjax.load(base)
    assert data_in("new/a.html")["ids"] == lm.prompt_ids(prompt)

    write("prompt.txt", "The\r\ncat\r\n", "utf-16")
    assert main(["inspect", f"--model={base}", "--prompt_file=prompt.txt", "--chat"]) == 0
    assert data_in("page.html")["ids"] == lm.prompt_ids([{"role": "user", "content": "The\ncat"}])
    assert main(["inspect", f"--model={base}"]) == 2
    assert "--prompt=" in capsys.readouterr().err


def test_limits_and_other_peoples_files(base, monkeypatch):
    lm = gptjax.load(base)
    write("mine.html", "<p>Mine")
    for prompt, out, message in [
        ("x" * 96, "a.html", "97 tokens, and the page shows at most 96"),
        ("x" * 10**7, "a.html", "at most 96"),
        ("a", "mine.html", "gptjax did not write it"),
        ("a", "novel.txt", "must end in .html"),
    ]:
        with pytest.raises(UserError, match=message):
            gptjax.inspect(lm, prompt, out)
    assert [path.name for path in Path().iterdir()] == ["mine.html"]
    gptjax.inspect(lm, "a")
    assert len(data_in(gptjax.inspect(lm, ""))["ids"]) == 1
    monkeypatch.setattr(readings, "MAX_WEIGHTS", 4 * 55)
    assert readings.most_tokens(lm) == 10
