import io
import json

import pytest
from chat_helpers import assistant, user

import gptjax
from gptjax.cli import main
from gptjax.errors import UserError
from gptjax.generation import decoder
from gptjax.generation.sampling import Options

GREEDY = {"temperature": 0, "max_new_tokens": 5}
FLAGS = "--temperature=0", "--max_new_tokens=5", "--precision=float32"


@pytest.fixture(scope="module")
def lm(base):
    return gptjax.load(base)


@pytest.fixture
def calls(monkeypatch):
    """Each program that the decoder runs, and its arguments."""
    made, call = [], decoder.Decoder.call

    def spy(self, function, *arguments, **static):
        made.append((function.__name__, arguments))
        return call(self, function, *arguments, **static)

    monkeypatch.setattr(decoder.Decoder, "call", spy)
    return made


def test_a_conversation_reads_only_what_is_new_and_answers_as_a_fresh_call(lm, calls):
    conversation, system = lm.conversation("Hi"), {"role": "system", "content": "Hi"}
    for text in ("The cat", "你好", "owl"):
        before = len(lm.template.prompt_ids([system, *conversation.messages[:-1]]))
        expected = lm.chat([system, *conversation.messages, user(text)], **GREEDY)
        calls.clear()
        assert "".join(conversation.stream(text, **GREEDY)) == expected
        assert conversation.messages[-2:] == [user(text), assistant(expected)]
        first_read = next(arguments[3][0, 0] for name, arguments in calls if name == "read_on")
        assert first_read >= before or text == "The cat"


def test_an_edited_history_new_weights_or_an_abandoned_answer_leave_no_stale_cache(
    base, monkeypatch
):
    monkeypatch.setattr(decoder, "FEWEST_CHAT_SLOTS", 32)  # So that the cache grows, too.
    lm = gptjax.load(base)
    conversation = lm.conversation()

    def check(text):
        expected = lm.chat([*conversation.messages, user(text)], **GREEDY)
        assert conversation.say(text, **GREEDY) == expected

    next(conversation.stream("a", max_new_tokens=20, seed=0))
    conversation.messages[1]["content"] = "The"
    check("b")
    conversation.messages[0]["content"] = "dog"
    check("c")
    lm.params = lm.params | {
        "token_embedding": {"embedding": -lm.params["token_embedding"]["embedding"]}
    }
    check("d")


def test_a_full_context_forgets_whole_turns_and_refuses_only_a_huge_message(lm, caplog):
    conversation = lm.conversation("Hi")
    for _ in range(8):
        conversation.say("The cat sees", **GREEDY)
    assert "no longer sees" in caplog.text and "slides" not in caplog.text
    with pytest.raises(UserError, match="reads at most 96"):
        conversation.say("x" * 200)
    assert len(conversation.messages) == 16
    conversation.messages = [user("a"), assistant("b")] * 2
    fresh = lm.chat(
        [{"role": "system", "content": "Hi"}, *conversation.messages, user("c")], **GREEDY
    )
    assert conversation.say("c", **GREEDY) == fresh
    *_, (last,) = lm.complete([[user("x" * 80)]], Options(temperature=0))
    assert last.tokens == 97 - len(lm.template.prompt_ids([user("x" * 80)]))


def test_the_command_answers_once_or_line_by_line(lm, base, capsys, monkeypatch):
    first = lm.chat("The cat", **GREEDY)
    assert main(["chat", f"--model={base}", "--prompt=The cat", "--json", *FLAGS]) == 0
    line = json.loads(capsys.readouterr().out)
    assert (line["prompt"], line["text"]) == ("The cat", first)

    second = lm.chat([user("The cat"), assistant(first), user("a\nb")], **GREEDY)
    monkeypatch.setattr("sys.stdin", io.StringIO("The cat\n\na\\\nb\n/clear\nThe cat\n/quit\nx\n"))
    assert main(["chat", f"--model={base}", *FLAGS]) == 0
    assert capsys.readouterr().out == f"{first}\n{second}\n{first}\n"


@pytest.mark.parametrize("chat", [[], [assistant("a")], [user("\ud800")], [{"role": "user"}], 3])
def test_a_chat_that_cannot_be_answered_is_refused(lm, chat):
    with pytest.raises(UserError):
        lm.chat(chat)
