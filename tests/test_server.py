import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import openai
import pytest
import reference
from chat_helpers import BASE, assistant, user
from server_helpers import serving

import gptjax
from gptjax.cli import main
from gptjax.generation import open_batch
from gptjax.generation.open_batch import OpenBatch
from gptjax.generation.sampling import NO_TOKEN, Options
from gptjax.server import app, engine
from gptjax.server.running import listen

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
ENDLESS = {"prompt": "The cat", "max_tokens": 80, "temperature": 0}


@pytest.fixture(scope="module")
def lm(base):
    return gptjax.load(base)


@pytest.fixture(scope="module")
def served(lm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(open_batch, "FEWEST_SLOTS", 64)  # So that the cache grows and shrinks.
        patch.setattr(engine, "READ_TOKENS", 40)
        with serving(lm, batch_size=4) as served:
            yield served


@pytest.fixture
def slowly(monkeypatch):
    """A token a chunk, each of which waits until the test lets it go."""
    advance, allowed = OpenBatch.advance, threading.Semaphore(0)

    def held(self, count):
        allowed.acquire(timeout=30)
        return advance(self, 1)

    monkeypatch.setattr(OpenBatch, "advance", held)
    monkeypatch.setattr(engine, "READING_SECONDS", float("inf"))
    yield allowed
    allowed.release(10_000)


def numpy_log_probs(lm, ids):
    logits = reference.forward(BASE, jax.device_get(lm.params), ids)[:, : lm.tokenizer.vocab_size]
    return np.log(reference.softmax(logits))


def test_the_model_is_listed_without_its_folder(served):
    assert [model.id for model in served.client.models.list()] == ["small"]
    assert served.client.models.retrieve("small").context_length == 96
    with pytest.raises(openai.NotFoundError, match="Ask for 'small'"):
        served.client.completions.create(model="gpt-4", prompt="a")


def test_completions_are_the_librarys_with_a_choice_for_each_prompt_and_n(served, lm):
    reply = served.complete(["The cat", "你好"], n=2, seed=5)
    prompts = ["The cat", "The cat", "你好", "你好"]
    expected = lm.generate(prompts, seed=5, temperature=1, max_new_tokens=16)
    assert [(c.index, c.text) for c in reply.choices] == [*enumerate(expected)]
    assert len({*expected}) == 4 and reply.object == "text_completion"
    read = 2 + len(lm.tokenizer.encode("The cat")) + len(lm.tokenizer.encode("你好"))
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (read, read + 64)
    assert {choice.finish_reason for choice in reply.choices} == {"length"}


def test_a_chat_is_the_librarys_whole_or_streamed(served, lm):
    messages = [{"role": "system", "content": "Hi"}, user("a"), assistant("b"), user("<end> cat")]
    expected = lm.chat(messages, seed=1, temperature=1, max_new_tokens=20)
    reply = served.chat(messages, seed=1, max_completion_tokens=20)
    assert reply.choices[0].message.content == expected
    assert reply.usage.prompt_tokens == len(lm.template.prompt_ids(messages))

    counted = {"include_usage": True}
    *chunks, last = served.chat(
        messages, seed=1, max_tokens=20, stream=True, stream_options=counted
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content for delta in deltas) == expected and len(deltas) > 1
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert [c.choices[0].finish_reason for c in chunks][-2:] == [None, "length"]
    assert last.choices == [] and last.usage == reply.usage

    # What a client sends back of an answer has further fields, all empty.
    again = [
        user([{"type": "text", "text": "a"}]),
        reply.choices[0].message.model_dump(),
        user("b"),
    ]
    assert served.chat(again, temperature=0).usage.total_tokens <= 96


def test_the_clients_stream_helper_joins_several_choices(served):
    settings = {"n": 3, "seed": 2, "max_tokens": 8, "logprobs": True, "temperature": 3}
    with served.client.chat.completions.stream(
        model="small", messages=[user("a")], **settings
    ) as s:
        streamed = s.until_done().current_completion_snapshot.choices
    for got, whole in zip(streamed, served.chat([user("a")], **settings).choices, strict=True):
        assert got.message.content == whole.message.content
        log_ps = [[x.logprob for x in choice.logprobs.content] for choice in (got, whole)]
        assert log_ps[0] == pytest.approx(log_ps[1], abs=1e-4)


def test_a_fault_while_scoring_a_prompt_is_answered(served, monkeypatch):
    def out_of_memory(hidden, targets):
        raise MemoryError

    monkeypatch.setattr(served.engine, "_rank", out_of_memory)
    monkeypatch.setattr(engine, "READING_SECONDS", 0)
    request = {"prompt": "The cat sees", "echo": True, "logprobs": 1, "max_tokens": 0}
    assert served.ask(TEXT, request)[0] == 503


@pytest.mark.parametrize("cut", [1, 2])
def test_a_character_that_a_prompt_of_ids_begins_is_not_lost(lm, cut):
    ids = lm.tokenizer.encode("聪 cat")
    (row,) = lm.continuations([ids[:cut]], Options(max_new_tokens=len(ids) - cut))
    row.add(ids[cut:])
    assert row.text == "聪 cat"


def test_log_probabilities_equal_numpy_for_the_prompt_and_the_answer(served, lm):
    ids = np.random.default_rng(0).integers(4, 290, 70).tolist()
    expected = numpy_log_probs(lm, ids)
    scored = served.complete(ids, echo=True, logprobs=3, max_tokens=0).choices[0].logprobs
    assert scored.token_logprobs[0] is None and scored.top_logprobs[0] is None
    np.testing.assert_allclose(scored.token_logprobs[1:], expected[range(69), ids[1:]], atol=1e-4)
    tops = [[*top.values()][:3] for top in scored.top_logprobs[1:]]
    np.testing.assert_allclose(tops, -np.sort(-expected[:-1])[:, :3], atol=1e-4)

    # The temperature changes what is drawn, but not what is reported.
    ids, by_bytes = lm.template.prompt_ids([user("a")]), {}
    for token in range(lm.tokenizer.vocab_size):
        by_bytes[lm.tokenizer.token_bytes(token)] = token
    reply = served.chat(
        [user("a")], logprobs=True, top_logprobs=2, max_tokens=20, seed=0, temperature=3
    )
    assert len(reply.choices[0].logprobs.content) == reply.usage.completion_tokens > 5
    for entry in reply.choices[0].logprobs.content:
        expected = numpy_log_probs(lm, ids)[-1]
        ids.append(by_bytes[bytes(entry.bytes)])
        assert entry.logprob == pytest.approx(expected[ids[-1]], abs=1e-4)
        assert [by_bytes[bytes(x.bytes)] for x in entry.top_logprobs] == [
            *np.argsort(-expected)[:2]
        ]


def test_an_echo_has_each_tokens_place_in_the_text(served):
    choice = served.complete("The 聪 cat", echo=True, logprobs=0, max_tokens=30, seed=3).choices[0]
    tokens, offsets = choice.logprobs.tokens, choice.logprobs.text_offset
    assert choice.text.startswith("The 聪 cat") and None not in choice.logprobs.token_logprobs
    assert offsets[:6] == [0, 3, 4, 4, 4, 5]
    assert tokens[0] == "The" and choice.text[offsets[tokens.index(" cat")] :].startswith(" cat")
    for token, at in zip(tokens, offsets, strict=True):
        assert token.startswith(("bytes:", "<")) or choice.text.startswith(token, at)
    assert served.complete("", echo=True, logprobs=1, max_tokens=0).choices[0].logprobs.tokens == []


def test_nothing_past_a_stop_string_is_streamed(served):
    whole = served.complete(max_tokens=40, seed=2, logprobs=0).choices[0]
    stop = whole.text[20:26]
    chunks = served.complete(max_tokens=40, seed=2, logprobs=0, stop=[stop, "never"], stream=True)
    choices, end = [chunk.choices[0] for chunk in chunks], whole.text.index(stop)
    assert "".join(choice.text for choice in choices) == whole.text[:end]
    assert choices[-1].finish_reason == "stop"
    offsets = [at for choice in choices for at in choice.logprobs.text_offset]
    assert offsets == [at for at in whole.logprobs.text_offset if at < len("The cat") + end]


def test_requests_join_and_leave_without_changing_each_other(served, lm):
    rng = np.random.default_rng(0)
    dials = [{"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.2}, {"repetition_penalty": 3.0}]
    requests = [
        ("The owl " * int(rng.integers(0, 14)), int(rng.integers(1, 50)), dials[i % 4], i % 3 * 0.7)
        for i in range(16)
    ]

    def ask(seed):
        prompt, length, extra, temperature = requests[seed]
        time.sleep(0.004 * seed)
        settings = {"max_tokens": length, "seed": seed, "temperature": temperature}
        return served.complete(prompt, **settings, extra_body=extra).choices[0].text

    with ThreadPoolExecutor(7) as pool:
        texts = [*pool.map(ask, range(16))]
    for seed, (prompt, length, extra, temperature) in enumerate(requests):
        settings = {"max_new_tokens": length, "seed": seed, "temperature": temperature}
        assert texts[seed] == lm.generate(prompt, **settings, **extra)
    served.wait_for(running=0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_its_slots_and_its_place_in_the_queue(served, slowly, monkeypatch, stream):
    monkeypatch.setattr(engine, "MAX_WAITING", 6)
    first = served.send(TEXT, ENDLESS | {"n": 6, "stream": stream})
    served.wait_for(running=4, waiting=2)
    second = served.send(TEXT, ENDLESS | {"n": 4, "stream": stream})
    served.wait_for(running=4, waiting=6)
    with pytest.raises(openai.RateLimitError, match="queue"):
        served.complete()
    second.close()
    served.wait_for(running=4, waiting=2)
    first.close()
    served.wait_for(running=4, waiting=0)
    slowly.release(2)  # Far fewer than the 80 tokens that were asked for.
    served.wait_for(running=0)


def test_a_short_request_overtakes_a_long_one(served, slowly):
    long = served.send(TEXT, ENDLESS)
    served.wait_for(running=1)
    short = served.send(TEXT, ENDLESS | {"max_tokens": 2})
    served.wait_for(running=1, waiting=1)
    slowly.release(3)
    assert json.load(short.getresponse())["usage"]["completion_tokens"] == 2
    served.wait_for(running=1)
    long.close()


def test_a_fault_fails_only_the_requests_under_way(served, monkeypatch):
    advance = OpenBatch.advance

    def out_of_memory(self, count):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    def one_nan(self, count):
        drawn = advance(self, count)
        return {r: ([NO_TOKEN], x[1]) if r.options.seed == 13 else x for r, x in drawn.items()}

    expected = served.complete(seed=1, max_tokens=80).choices[0].text
    monkeypatch.setattr(OpenBatch, "advance", out_of_memory)
    assert served.ask(TEXT, ENDLESS)[0] == 503
    monkeypatch.setattr(OpenBatch, "advance", one_nan)
    neighbour = served.complete(seed=1, max_tokens=80, stream=True)
    with pytest.raises(openai.APIError, match="NaN"):
        [*served.complete(seed=13, stream=True)]
    assert "".join(chunk.choices[0].text for chunk in neighbour) == expected


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (TEXT, {"frequency_penalty": 0.5}, 400, "cannot honour frequency_penalty"),
        (TEXT, {"logit_bias": {"5": 1}}, 400, "cannot honour logit_bias"),
        (TEXT, {"temprature": 1}, 400, "cannot honour temprature"),
        (TEXT, {"temperature": -1}, 400, "temperature: Input should be greater"),
        (TEXT, '{"temperature": NaN}', 400, "temperature"),
        (TEXT, {"repetition_penalty": 0}, 400, "repetition_penalty must be"),
        (TEXT, {"max_tokens": "5"}, 400, "max_tokens: Input should be a valid integer"),
        (TEXT, {"max_tokens": 96}, 400, "prompt has 1 and its answer needs 96"),
        (TEXT, {"prompt": "x" * 96}, 400, "context length is 96"),
        (TEXT, {"prompt": "x" * 10**6}, 400, "far longer"),
        (TEXT, {"prompt": [5, 10**30]}, 400, "outside the vocabulary"),
        (TEXT, {"prompt": []}, 400, "a list of token ids"),
        (TEXT, {"prompt": [5, "a"]}, 400, "a list of token ids"),
        (TEXT, {"prompt": ["a"] * 65, "n": 2}, 400, "130 answers"),
        (TEXT, {"stop": ""}, 400, "stop[0]"),
        (TEXT, {"logprobs": 21}, 400, "logprobs"),
        (TEXT, '{"prompt": "\\ud800"}', 400, "JSON"),
        (TEXT, b"\xff", 400, "JSON"),
        (TEXT, "", 400, "JSON"),
        (TEXT, "[1]", 400, "JSON object"),
        pytest.param(TEXT, "[" * 10**5, 400, "JSON", id="deep"),
        (CHAT, {}, 400, "messages: Field required"),
        (CHAT, {"messages": [{"role": "tool", "content": "a"}]}, 400, "messages[0].role"),
        (CHAT, {"messages": [user([{"type": "image_url"}])]}, 400, "content[0].type"),
        (CHAT, {"messages": [user("a"), assistant("b")]}, 400, "must be the user's"),
        (CHAT, {"messages": [user("x" * 99)]}, 400, "context length is 96"),
        (CHAT, {"messages": [user("a")], "tools": [{}]}, 400, "cannot honour tools"),
        (CHAT, {"messages": [user("a")], "top_logprobs": 2}, 400, "needs logprobs"),
        ("/v1/embeddings", {}, 404, "Not Found"),
        (TEXT, None, 405, "Method Not Allowed"),
    ],
)
def test_a_bad_request_is_refused_by_name_in_openais_format(served, path, body, status, message):
    found, reply = served.ask(path, body)
    assert found == status and message in reply["error"]["message"]
    assert reply["error"].keys() == {"message", "type", "param", "code"}


def test_settings_that_ask_for_nothing_are_accepted(served):
    idle = {"frequency_penalty": 0.0, "logit_bias": {}, "best_of": 1, "stop": None, "user": "me"}
    assert served.complete(**idle, seed=-1, max_tokens=3).usage.completion_tokens == 3


def test_a_large_body_is_refused_before_it_is_sent_or_as_it_comes(served, monkeypatch):
    assert served.ask(TEXT, "", Content_Length=str(2**40))[0] == 413
    monkeypatch.setattr(app, "MAX_BODY_BYTES", 1000)
    assert served.ask(TEXT, iter([b" " * 600] * 2))[0] == 413


def test_other_sites_pages_get_no_answer(served):
    for headers in (
        {"Origin": "https://example.com"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Host": "example.com", "Origin": "http://example.com"},
        {"Host": "127.0.0.1.example.com"},
    ):
        assert served.ask(TEXT, {}, **headers)[0] == 403, headers
        assert served.ask("/v1/models", **headers)[0] == 403, headers
    for headers in ({"Origin": served.url}, {"Host": "localhost:80"}, {"Host": "[::1]:80"}):
        assert served.ask(TEXT, {}, **headers)[0] == 200, headers


def test_a_key_is_checked_and_shutting_down_ends_a_stream(lm, slowly):
    slowly.release(2)
    with serving(lm, "secret", batch_size=1, context=90) as served:
        assert served.ask("/v1/models")[0] == 401
        assert served.ask(TEXT, {}, Authorization="Bearer sécret")[0] == 401
        assert served.ask("/v1/models", Authorization="Bearer secret", Host="lab")[0] == 200
        with pytest.raises(openai.BadRequestError, match="larger --context"):
            served.complete(max_tokens=90)
        stream = served.complete(**ENDLESS, stream=True)
        served.server.should_exit = True
        threading.Timer(0.5, slowly.release, [3]).start()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


def test_the_command_refuses_an_open_address_without_a_key_and_a_busy_port(capsys, monkeypatch):
    monkeypatch.delenv("GPTJAX_API_KEY", raising=False)
    assert main(["serve", "--host=0.0.0.0"]) == 2
    assert "needs a key" in capsys.readouterr().err
    with listen("127.0.0.1", 0, None) as taken:
        assert main(["serve", f"--port={taken.getsockname()[1]}"]) == 2
    assert "Pick another --host or --port" in capsys.readouterr().err
