import json
import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from helpers import byte_level_tokenizer, prepared, story, trained_on, write

from gptjax.config import TokenizerConfig
from gptjax.data import corpus as corpus_module
from gptjax.data.batches import checked_ids, training_windows
from gptjax.errors import UserError


@pytest.mark.parametrize("text", [story(300), "话说天下大势" * 41 + "a"], ids=["mixed", "chinese"])
def test_a_single_text_gives_up_its_end(text):
    tokens = prepared(write("a.txt", text))
    (train,), (val,) = trained_on(tokens), tokens.val
    assert train + val == text
    assert tokens.val_bytes == len(val.encode()) == pytest.approx(len(text.encode()) / 10, abs=3)


def test_documents_are_held_out_whole_and_with_their_copies(caplog):
    unique = [f"{i} {story(3, seed=i)}" for i in range(100)]
    tokens = prepared(write("a.jsonl", [*unique, "", None, " \n", *unique]))
    train, val = trained_on(tokens), tokens.val
    assert sorted(train + val) == sorted(unique * 2)
    assert not set(train) & set(val) and 18 <= len(val) <= 24
    assert "Skipped 3 empty documents" in caplog.text


@pytest.mark.parametrize("notes", [[], ["A note."]])
def test_the_smaller_of_two_books_is_held_out(notes, caplog):
    assert prepared(write("a.jsonl", [story(200), story(300), *notes])).val == [story(200)]
    assert "whole documents, here 40% of the text" in caplog.text


def test_a_note_beside_a_book_is_no_validation_set():
    tokens = prepared(write("a.jsonl", ["A note.", story(300)]))
    note, head = trained_on(tokens)
    assert (note, head + tokens.val[0]) == ("A note.", story(300))


def test_validation_text_cut_from_the_training_file_is_noticed(caplog):
    prepared(write("a.txt", story(300)), val_path=write("other.txt", story(30, seed=1)))
    assert "inside the training text" not in caplog.text
    prepared("a.txt", val_path=write("tail.txt", story(300)[-900:]))
    assert "inside the training text" in caplog.text


def test_the_tokenizer_never_sees_validation_text():
    tokens = prepared(write("a.txt", story(300) + "龘" * 50))
    assert len(tokens.tokenizer.encode("你")) == 1 and len(tokens.tokenizer.encode("龘")) == 3


def test_a_validation_file_inside_the_training_folder_is_not_trained_on():
    Path("books").mkdir()
    write("books/a.txt", story(100))
    tokens = prepared("books", val_path=write("books/b.txt", story(20, seed=1)))
    assert (trained_on(tokens), tokens.val) == ([story(100)], [story(20, seed=1)])
    with pytest.raises(UserError, match="none to train on"):
        prepared("books", val_path="books")


def test_the_validation_sample_is_bounded_and_spread_out():
    text = "".join(f"line {i:06}\n" for i in range(50_000))
    tokens = prepared(write("a.txt", text), val_fraction=0.5, val_bytes=30_000)
    passages = tokens.val
    places = [text.index(passage) / len(text) for passage in passages]
    assert 25_000 < tokens.val_bytes == sum(map(len, passages)) <= 30_000
    assert min(places) >= 0.5 and max(places) - min(places) > 0.25
    saved = (tokens.folder / "validation.jsonl").read_text().splitlines()
    assert [json.loads(line)["text"] for line in saved] == passages


def test_cutting_into_pieces_does_not_change_the_tokens(monkeypatch):
    monkeypatch.setattr(corpus_module, "PIECE_BYTES", 200)
    tokens = prepared(write("a.txt", story(400, seed=7)))
    assert tokens.train[1:].tolist() == tokens.tokenizer.encode(trained_on(tokens)[0])


def test_a_tokenizer_that_starts_with_a_space_adds_none_at_the_cuts(monkeypatch):
    monkeypatch.setattr(corpus_module, "PIECE_BYTES", 200)
    byte_level_tokenizer(".")
    theirs = tokenizers.Tokenizer.from_file("tokenizer.json")
    theirs.normalizer = tokenizers.normalizers.Prepend(" ")
    theirs.save("tokenizer.json")
    text, reused = story(100), TokenizerConfig(path=".")
    tokens = prepared(write("a.txt", text), reused, val_path=write("b.txt", "Other words."))
    assert tokens.train[1:].tolist() == theirs.encode(text).ids


def test_text_with_nowhere_to_cut_survives():
    text = "".join(random.Random(0).choices("话说🙂a", k=60_000))
    tokens = prepared(write("a.txt", text))
    assert trained_on(tokens)[0] + tokens.val[0] == text


def test_the_cache_goes_by_content(caplog):
    text = story(120, seed=3)
    first = prepared(write("a.txt", text))
    caplog.clear()
    assert prepared(write("moved.txt", text)).folder == first.folder and not caplog.messages
    windows = prepared(write("b.txt", text.replace("\n", "\r\n"), "utf-16"))
    assert windows.fingerprint == first.fingerprint
    assert prepared(write("a.txt", text.replace("cat", "bat"))).fingerprint != first.fingerprint
    assert prepared("moved.txt", TokenizerConfig("char")).fingerprint != first.fingerprint


def test_a_tokenizer_is_reused_unless_a_kind_is_given():
    first = prepared(write("a.txt", story(100)))
    other = write("b.txt", "Quite different words. " * 50)
    reused = prepared(other, TokenizerConfig(path=str(first.folder)))
    assert reused.tokenizer.files == first.tokenizer.files
    assert (
        prepared(other, TokenizerConfig("bpe", "unused")).tokenizer.files != first.tokenizer.files
    )


def test_ids_above_65535_survive():
    words = {f"w{i}": i for i in range(70_000)} | {"<|endoftext|>": 70_000}
    large = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    large.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    large.save("tokenizer.json")
    tokens = prepared(write("a.txt", "w65536 w69999 w3 " * 20), TokenizerConfig(path="."))
    assert tokens.train[:4].tolist() == [70_000, 65_536, 69_999, 3]
    with pytest.raises(UserError, match="id 70000, outside the vocabulary of 300"):
        checked_ids(tokens.train, 300)


def test_a_damaged_token_file_is_noticed():
    tokens = prepared(write("a.txt", story(77)))
    with (tokens.folder / "train.bin").open("ab") as file:
        file.write(b"\0\0")
    with pytest.raises(UserError, match=r"train\.bin is damaged"):
        prepared("a.txt")


@pytest.mark.parametrize(("text", "message"), [("", "no text in a.txt"), ("话", "only 3 bytes")])
def test_too_little_text_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        prepared(write("a.txt", text))


def test_each_epoch_visits_every_token_once_in_a_new_order():
    stream = np.arange(120)
    rows = np.concatenate([training_windows(stream, 10, 0, range(at, at + 8)) for at in (0, 8, 16)])
    assert np.all(np.diff(rows) % 120 == 1)
    for epoch in rows[:12], rows[12:]:
        assert sorted(epoch[:, 1:].ravel()) == list(stream)
    assert not np.array_equal(np.diff(rows[:12, 0]) % 120, np.diff(rows[12:, 0]) % 120)
    assert np.array_equal(training_windows(stream, 10, 0, range(8, 16)), rows[8:16])
    assert not np.array_equal(training_windows(stream, 10, 1, range(8, 16)), rows[8:16])
