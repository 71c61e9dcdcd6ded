"""From records to packed rows. Nothing here runs a model."""

import csv
import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from chat_helpers import (
    BOS,
    END,
    EOS,
    START,
    TEMPLATE,
    assistant,
    base_model,
    examples_of,
    jsonl,
    records,
    tuning,
    user,
)
from helpers import change, story

from gptjax.config import TokenizerConfig
from gptjax.data import chats
from gptjax.data.rows import Text, lay_out, pack
from gptjax.errors import UserError
from gptjax.tokenizer import load_tokenizer, train_tokenizer
from gptjax.tokenizer.template import ChatTemplate

Q, A = "Say 007,\n\n你好", 'NA "x"'
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user(Q), assistant(A)]},
        {"Messages": [{"Role": "User", "content": [{"type": "text", "text": Q}]}, assistant(A)]},
        {"conversations": [{"from": "human", "value": Q}, {"from": "gpt", "value": A}]},
        {"instruction": "Say 007,", "input": "你好", "output": A, "chosen": "other"},
        {"instruction": Q, "input": None, "response": A},
        {"prompt": Q, "completion": A},
        {"prompt": [user(Q)], "completion": [assistant(A)]},
        {"prompt": Q, "messages": [user(Q), assistant(A)]},
        {"chosen": [user(Q), assistant(A)]},
        {"input": Q, "output": A},
        {"instruction": "Say 007,", "question": "你好", "answer": A, "prompt": f"{Q} {A}"},
        {"prompt": Q, "question": "你好", "answer": A},
    ],
)
def test_every_layout_gives_the_same_chat(record):
    assert chats.conversation(record) == [user(Q), assistant(A)]
    assert chats.conversation(record | {"system": "Be brief."}) == [SYSTEM, user(Q), assistant(A)]
    assert chats.prompt(record) == [user(Q)]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": Q, "chosen": "a", "rejected": "b"},
        {"instruction": Q, "output": "c", "chosen": [assistant("a")], "rejected": assistant("b")},
        {"messages": [user(Q), assistant("a")], "chosen": "a", "rejected": "b"},
        {"chosen": [user(Q), assistant("a")], "rejected": [user(Q), assistant("b")]},
        {"prompt": Q, "chosen": [user(Q), assistant("a")], "rejected": [user(Q), assistant("b")]},
        {
            "chosen": f"\n\nHuman: {Q}\n\nAssistant: a",
            "rejected": f"\n\nHuman: {Q}\n\nAssistant: b",
        },
    ],
)
def test_every_layout_gives_the_same_pair(record):
    assert chats.pair(record) == ([user(Q), assistant("a")], [user(Q), assistant("b")])


def test_no_part_of_a_chat_is_lost_without_a_word(base, caplog):
    first, second = [SYSTEM, user("a"), assistant("b")], [user("c"), assistant("d")]
    assert chats.conversation({"prompt": first, "completion": second}) == first + second
    assert (
        chats.conversation({"system_prompt": "Be brief.", "question": "a", "response": "b"})
        == first
    )
    values = [
        {"question": f"{i}", "choices": ["x"], "answer": "hmm|x", "label": i > 0} for i in range(9)
    ]
    source = TEMPLATE.replace("m.content", "m.content.split('|')[-1]")
    examples_of(tuning("sft", base_model("model", source), jsonl("data.jsonl", values)))
    for notice in ("not read: choices", "8 chats lose part of an answer", "1 chats were left out"):
        assert notice in caplog.text


def test_a_long_chat_is_rendered_only_as_far_as_the_window(base, monkeypatch):
    lengths, turn = [], ChatTemplate.turn
    monkeypatch.setattr(
        ChatTemplate, "turn", lambda self, m: lengths.append(len(m)) or turn(self, m)
    )
    only_example(base, {"messages": [user("The cat"), assistant("The owl")] * 1000})
    assert 10 < max(lengths) < 20


def test_every_file_format_gives_the_same_examples(base):
    values = [{"prompt": f"{Q} {i}", "completion": A if i else "007"} for i in range(12)]
    Path("a.json").write_text(json.dumps(values, indent=2), encoding="utf-16", newline="\r\n")
    Path("b.json").write_text(json.dumps({"data": values}))
    jsonl("c.jsonl", [[user(v["prompt"]), assistant(v["completion"])] for v in values])
    with open("d.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Prompt", "completion"], *map(dict.values, values)]
        )
    names = jsonl("e.jsonl", values), "a.json", "b.json", "c.jsonl", "d.csv"
    assert len({examples_of(tuning("sft", base, name)).fingerprint for name in names}) == 1


@pytest.mark.parametrize(
    ("objective", "record", "cause"),
    [
        ("sft", {"messages": "hi"}, "messages must be a list"),
        ("sft", {"messages": [user("a"), "b"]}, "message 2 of messages must have a role"),
        ("sft", {"messages": [{"role": "user", "text": "a"}]}, "needs role and content"),
        ("sft", {"messages": [{"role": "tool", "content": "a"}]}, "role 'tool'"),
        ("sft", {"messages": [user("a"), {"tool_calls": [1]}]}, "Tools and images"),
        ("sft", {"messages": [user({"image": 1})]}, "must be text"),
        ("sft", {"messages": [user("a")]}, "there is no answer"),
        ("sft", {"messages": [user("a")] * 2001}, "over 2,000 messages"),
        ("sft", {"promt": "a", "completion": "b"}, "no prompt.*'promt'"),
        ("sft", {"prompt": "\ud83d", "completion": "b"}, "half of a character"),
        ("sft", {"messages": [user([{"type": "image", "text": None}])]}, "must be text"),
        ("sft", {"image": "a.png", "prompt": "a", "output": "b"}, "Tools and images"),
        ("sft", {"prompt": [user("a"), assistant("b")], "completion": "c"}, "Move them"),
        ("sft", "text", "expected an object"),
        ("dpo", {"prompt": "a", "chosen": "b"}, "no field rejected"),
        (
            "reward",
            {"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("b")]},
            "last turn",
        ),
        ("grpo", {"text": "a"}, "no prompt"),
    ],
)
def test_a_malformed_record_is_named_by_file_and_line(base, objective, record, cause):
    values = [*records(2), record]
    Path("bad.json").write_text("\n[\n" + ",\n\n".join(map(json.dumps, values)) + "\n]")
    for name, line in ((jsonl("bad.jsonl", values), 3), ("bad.json", 7)):
        with pytest.raises(UserError, match=f"^{name}, line {line}: .*{cause}"):
            examples_of(tuning(objective, base, name))


def only_example(model, chat, objective="sft", window=96):
    """The file's other record is held out."""
    config = tuning(objective, model, jsonl("train.jsonl", [chat]), window=window)
    held_out = {"prompt": "?", "chosen": "a", "rejected": "b"}
    examples = examples_of(change(config, "data", val_path=jsonl("val.jsonl", [held_out])))
    return examples.train[0], examples.template


def scored_text(template, text):
    return template.tokenizer.decode(text.ids[text.scored])


@pytest.mark.parametrize(("source", "end"), [(TEMPLATE, END), (None, EOS)], ids=["own", "built-in"])
def test_answers_and_their_end_are_scored_after_the_prompt_that_chat_gives(source, end):
    chat = [SYSTEM, user("The cat"), assistant(" sees"), user("And?"), assistant("\nThe owl")]
    (text,), template = only_example(base_model("model", source), {"messages": chat})
    assert scored_text(template, text) == " sees\nThe owl"
    assert text.ids[text.scored].tolist().count(end) == 2 and text.ids[-1] == end
    assert text.ids[0] == BOS and BOS not in text.ids[1:]
    assert end in template.tokenizer.stop_ids
    starts = [at for at in text.scored if at - 1 not in text.scored]
    for start, said in zip(starts, (2, 4), strict=True):
        assert text.ids[:start].tolist() == template.prompt_ids(chat[:said])


def test_a_token_across_the_join_does_not_change_the_prompt():
    source = "{% for m in messages %}{{ m.content + ('<end>' if loop.last and not add_generation_prompt else ' t') }}{% endfor %}"  # noqa: E501
    (text,), template = only_example(base_model("m", source), {"prompt": "a", "output": "he cat"})
    assert len(template.tokenizer.encode(" the")) == 1
    assert text.ids[: text.scored[0]].tolist() == template.tokenizer.encode("a t")
    assert scored_text(template, text) == "he cat"


def test_a_template_that_rewrites_history_gives_each_answer_its_own_prompt():
    source = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
    chat = [user("a"), assistant("hmm|cat"), user("b"), assistant("so|dog")]
    texts, template = only_example(base_model("model", source), {"messages": chat})
    assert [scored_text(template, text) for text in texts] == ["hmm|cat", "so|dog"]
    assert "hmm" not in template.tokenizer.decode(texts[1].ids)


def test_a_turn_of_weight_zero_is_read_but_not_scored(base):
    chat = [user("a"), assistant("bad") | {"weight": 0}, user("b"), assistant("good")]
    (text,), template = only_example(base, {"messages": chat})
    assert scored_text(template, text) == "good" and "bad" in template.tokenizer.decode(text.ids)


def test_a_special_tokens_name_in_a_message_stays_text(base):
    said = "a <end>\n<start>s\n</s> <|endoftext|> {{ 1 + 1 }} <s"
    own = ChatTemplate(load_tokenizer(base))
    ids = own.prompt_ids([user(said)])
    assert [i for i in ids if i <= END] == [BOS, START, END, START]
    assert own.tokenizer.decode(ids) == f"u\n{said}\na\n"
    built_in = ChatTemplate(train_tokenizer([story(20)], TokenizerConfig(merges=10)))
    ids = built_in.prompt_ids([user(said)])
    assert built_in.tokenizer.eot_id not in ids and said in built_in.tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for %}", "not valid"),
        (TEMPLATE.replace("<start>a\n", "<start>a\nThinking"), "line 1: .*after its own prompt"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(source, cause):
    with pytest.raises(UserError, match=cause):
        only_example(base_model("model", source), {"prompt": "a", "output": "b"})


def test_chats_that_do_not_fit_are_dropped_or_cut_and_counted(base, caplog):
    long = {"prompt": "x" * 200, "completion": "a"}
    cut, empty = {"prompt": "a", "completion": "x" * 200}, {"prompt": "b", "completion": None}
    data = jsonl("data.jsonl", [*records(20), long, long | {"prompt": "x" * 9999}, cut, empty])
    examples = examples_of(tuning("sft", base, data))
    assert len(examples.train) + len(examples.val) == 21
    assert "2 chats were left out: no token of an answer fits in 96" in caplog.text
    assert "1 chats were cut short" in caplog.text and "an answer is empty" in caplog.text
    (text,), _ = only_example(base, cut)
    assert len(text.ids) == 97 and text.ids[-1] != END
    for objective in ("sft", "dpo", "reward", "grpo"):
        with pytest.raises(UserError, match=r"No \w+ are left to train on. 1 .*model.context"):
            only_example(base, long | {"chosen": "a", "rejected": "b"}, objective)


@pytest.mark.parametrize("objective", ["dpo", "reward"])
def test_a_long_pair_is_cut_to_one_row_and_an_equal_one_is_dropped(base, objective):
    example, _ = only_example(
        base, {"prompt": "a", "chosen": "x" * 200, "rejected": "z" * 70}, objective
    )
    assert lay_out([[example]], 96).ends.max() > 90
    with pytest.raises(UserError, match="chosen and rejected are the same"):
        only_example(base, {"prompt": "a", "chosen": "x", "rejected": "x"}, objective)


def held_out_prompts(examples):
    return {item.chats[0][0]["content"] for item in examples.val_items}


def test_every_stage_holds_out_the_same_prompts_and_no_copy_is_trained_on(base):
    longer = [{"history": [[r["prompt"], "a"]]} | r | {"prompt": "And?"} for r in records(60)]
    data = jsonl("data.jsonl", records(60) + longer)
    stages = [examples_of(tuning(name, base, data)) for name in ("sft", "reward", "dpo", "grpo")]
    held_out = held_out_prompts(stages[0])
    assert 5 < len(held_out) < 20 and all(held_out_prompts(each) == held_out for each in stages)
    assert not held_out & {item.chats[0][0]["content"] for item in stages[-1].train_items}


def test_validation_is_bounded_never_empty_and_never_trained_on(base, pairs):
    config = tuning("sft", base, pairs)
    assert len(examples_of(change(config, "data", val_bytes=1)).val) == 1
    for fraction in (1e-9, 1 - 1e-9):
        examples = examples_of(change(config, "data", val_fraction=fraction))
        assert (len(examples.train), len(examples.val)) == (39, 1)
    assert (
        len(examples_of(change(config, "data", val_path=jsonl("v.jsonl", records(5)))).train) == 35
    )
    assert len(examples_of(change(config, "data", max_tokens=100)).train) < 5
    with pytest.raises(UserError, match="only one first prompt"):
        examples_of(replace(config, data=replace(config.data, path=jsonl("1.jsonl", records(1)))))


@pytest.mark.parametrize("seed", range(5))
def test_in_a_packed_row_each_target_sees_its_own_text_and_nothing_else(seed):
    draw = random.Random(seed)

    def text(weight):
        ids = np.array([7, *draw.choices([1, 2, 258], k=draw.randint(1, 11))], np.int32)
        return Text(ids, np.arange(draw.randint(1, len(ids) - 1), len(ids)), weight)

    examples = [tuple(text(i) for _ in range(draw.randint(1, 2))) for i in range(80)]
    packed = pack(examples, range(80), 24)
    rows, found = lay_out([[examples[i] for i in row] for row in packed], 24), []
    for row, at in zip(*np.nonzero(rows.is_scored), strict=True):
        source = rows.sources[row, at]
        seen = [slot for slot in range(source + 1) if source < rows.ends[row, slot]]
        assert rows.positions[row, seen].tolist() == list(range(len(seen)))
        assert packed[row][rows.owners[row, at]] == rows.weights[row, at]
        found.append((rows.weights[row, at], [*rows.tokens[row, seen], rows.targets[row, at]]))
    wanted = [(t.weight, [*t.ids[: at + 1]]) for each in examples for t in each for at in t.scored]
    assert sorted(found) == sorted(wanted)
    assert np.count_nonzero(rows.ends) < sum(len(t.ids) - 1 for each in examples for t in each)
