"""What a large corpus needs, shown on small ones with the limits turned down."""

import errno
import itertools
import os
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from helpers import byte_level_tokenizer, prepared, story, trained_on, write

from gptjax.config import TokenizerConfig
from gptjax.data import readers
from gptjax.data.journal import Journal
from gptjax.errors import UserError

REUSED = TokenizerConfig(path="tokenizer.json")
DOCUMENTS = [f"{i} {story(3, seed=i)}" for i in range(1500)]


@pytest.fixture(autouse=True)
def small_limits(monkeypatch, tmp_path, scratch_folder):
    monkeypatch.setenv("GPTJAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("gptjax.data.corpus.GROUP_DOCUMENTS", 200)
    monkeypatch.setattr("gptjax.data.corpus.PIECE_BYTES", 500)
    monkeypatch.setattr("gptjax.data.encoding.BATCH_BYTES", 20_000)
    monkeypatch.setattr("gptjax.data.spool.BYTES_BETWEEN_REPORTS", 20_000)
    monkeypatch.setattr("gptjax.data.token_files.BLOCK_TOKENS", 1000)
    byte_level_tokenizer(".")


def test_many_documents_are_split_with_their_copies_and_sampled_from_all_over():
    tokens = prepared(write("a.jsonl", DOCUMENTS * 2), val_fraction=0.2)
    train, val = trained_on(tokens), tokens.val
    assert sorted(train + val) == sorted(DOCUMENTS * 2) and not set(train) & set(val)
    assert len(val) == pytest.approx(600, rel=0.15) and tokens.documents == len(train)

    few = prepared("a.jsonl", val_path=write("b.jsonl", DOCUMENTS[::2]), val_bytes=5000)
    assert trained_on(few) == DOCUMENTS[1::2] * 2
    places = [DOCUMENTS.index(text) for text in few.val]
    assert 4800 < few.val_bytes <= 5000 and min(places) < 200 and max(places) > 1300


@pytest.mark.parametrize("name", ["lines.jsonl", "one line.txt"])
def test_memory_does_not_grow_with_the_corpus(name, monkeypatch):
    monkeypatch.setattr("gptjax.data.readers.BLOCK_CHARACTERS", 5000)

    def peak(copies):
        texts = [f"{i}{text}" for i in range(copies) for text in DOCUMENTS]
        write(name, texts if "json" in name else "".join(texts).replace("\n", " "))
        tracemalloc.start()
        prepared(name, REUSED, val_bytes=1000)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    small = peak(2)
    assert peak(20) < small + 400_000  # The corpus grows by 2 MB.


@pytest.mark.parametrize("tokenizer", [None, REUSED], ids=["trained", "reused"])
def test_prepare_goes_on_from_every_note_to_the_same_tokens(tokenizer, monkeypatch):
    Path("corpus").mkdir()
    write("corpus/a.jsonl", [*DOCUMENTS[:700], "", *DOCUMENTS[700:]])
    write("corpus/b.txt", story(2000))
    expected = prepared("corpus", tokenizer)

    monkeypatch.setenv("GPTJAX_CACHE", "another cache")
    monkeypatch.setattr("gptjax.data.journal.SECONDS_BETWEEN_NOTES", 0)
    note, noted = Journal.note, []

    def note_once(self, key, value):
        """Each command gets one note further, and is stopped just before the next."""
        if (key, value) not in noted:
            if noted and noted[-1] != "stopped":
                noted.append("stopped")
                raise KeyboardInterrupt
            noted.append((key, value))
        note(self, key, value)

    monkeypatch.setattr(Journal, "note", note_once)
    for _ in range(40):
        try:
            tokens = prepared("corpus", tokenizer)
            break
        except KeyboardInterrupt:
            continue
    assert noted.count("stopped") > 10
    assert (tokens.fingerprint, tokens.documents) == (expected.fingerprint, expected.documents)
    assert sorted(os.listdir(tokens.folder)) == sorted(os.listdir(expected.folder))
    assert not {"text", "progress.json"} & set(os.listdir(tokens.folder))


def test_after_a_full_disk_the_text_is_not_read_again(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write("a.jsonl", DOCUMENTS)
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"No space.*GPTJAX_CACHE"):
        patch.setattr("gptjax.data.build.encode_pieces", full)
        prepared("a.jsonl")
    monkeypatch.delattr(readers, "read_records")
    tokens = prepared("a.jsonl")
    assert sorted(trained_on(tokens) + tokens.val) == sorted(DOCUMENTS)


@pytest.mark.parametrize("tokenizer", [None, REUSED], ids=["trained", "reused"])
def test_a_hub_dataset_is_read_only_as_far_as_the_budget(tokenizer, monkeypatch):
    import datasets

    asked = set()

    def rows(shards):
        for shard in shards:
            asked.add(shard)
            yield from ({"text": f"{shard} {i} {story(20)}" * 200} for i in range(10))

    endless = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [*range(999)]})
    commit = SimpleNamespace(resolved="abc")
    monkeypatch.setattr("huggingface_hub.resolve_revision", lambda name, repo_type: commit)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: endless)
    assert len(prepared("owner/set", tokenizer, max_tokens=200_000).train) == 200_000
    assert asked <= {0, 1}
    assert len(prepared("owner/set", tokenizer, max_tokens=50_000).train) == 50_000


def test_a_budget_is_met_when_the_start_misleads_and_never_from_validation_text(monkeypatch):
    for module in "readers", "tables":
        monkeypatch.setattr(f"gptjax.data.{module}.BLOCK_CHARACTERS", 1000)
    monkeypatch.setattr("gptjax.data.build.BUDGET_SAMPLE_BYTES", 3000)
    Path("corpus").mkdir()
    write("corpus/dev.txt", "龘" * 30_000)
    write("corpus/train.txt", story(3000))
    tokens = prepared("corpus", REUSED, val_path="corpus/dev.txt", max_tokens=10_000)
    assert len(tokens.train) == 10_000 and story(3000).startswith(trained_on(tokens)[0][:-2])


def test_a_large_file_is_hashed_once_until_it_changes(monkeypatch):
    monkeypatch.setattr(readers, "REMEMBERED_BYTES", 10)
    path = Path(write("a.txt", "a" * 99))
    first, before = readers.fingerprint(path), path.stat()
    with monkeypatch.context() as patch:
        patch.delattr(readers, "_opened")
        assert readers.fingerprint(path) == first
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        write("a.txt", "b" * 99)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert readers.fingerprint(path) != first


def their_ids(texts, leading):
    """llm.c puts end-of-text before each document, and nanoGPT after."""
    encoded = (x.ids for x in tokenizers.Tokenizer.from_file("tokenizer.json").encode_batch(texts))
    return [*itertools.chain.from_iterable([0, *x] if leading else [*x, 0] for x in encoded)]


def write_llmc(name, ids, magic=20240520, version=1, dtype="<u2"):
    header = np.array([magic, version, len(ids), *[0] * 253], "<i4")
    Path(name).write_bytes(header.tobytes() + np.array(ids, dtype).tobytes())


def test_nanogpts_folder_is_read_as_it_lies():
    Path("data").mkdir()
    write("data/prepare.py", "import tiktoken")
    np.arange(99, dtype="<u2").tofile("data/test.bin")
    write_llmc("data/hellaswag_val.bin", range(99), magic=20240522)
    train = their_ids(DOCUMENTS[:200], leading=False)
    np.array(train, "<u2").tofile("data/train.bin")
    np.array(their_ids(DOCUMENTS[200:210], leading=False), "<u2").tofile("data/val.bin")
    for path, val_path in ("data", None), ("data/*.bin", None), ("data/train.bin", "data/val.bin"):
        tokens = prepared(path, REUSED, val_path=val_path)
        assert (tokens.train.tolist(), tokens.val) == (train, DOCUMENTS[200:210])
    tokens = prepared("data/train.bin", REUSED, val_fraction=0.25)
    assert tokens.train.tolist() == train[: len(train) * 3 // 4] and DOCUMENTS[199] in tokens.val
    assert prepared("data", REUSED, max_tokens=1234).train.tolist() == train[:1234]


@pytest.mark.parametrize("header", [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_llmcs_shards_are_joined_in_order(header):
    shards = [their_ids(DOCUMENTS[at : at + 100], leading=True) for at in (0, 100, 200)]
    for name, ids in zip(["val_000000", "train_000001", "train_000002"], shards, strict=True):
        write_llmc(f"fineweb_{name}.bin", ids, *header)
    tokens = prepared("fineweb_*.bin", REUSED, val_bytes=2000)
    assert tokens.train.tolist() == shards[1] + shards[2] and tokens.documents == 200
    assert 1500 < tokens.val_bytes <= 2000
    assert all(text in "".join(DOCUMENTS[:100]) for text in tokens.val)


def test_token_files_that_cannot_be_right_are_refused():
    ids = np.array(their_ids(DOCUMENTS, leading=True))
    write_llmc("good.bin", ids)
    with pytest.raises(UserError, match=r"holds tokens, not text.*--tokenizer\.path"):
        prepared("good.bin")
    Path("cut.bin").write_bytes(Path("good.bin").read_bytes()[:-2])
    write_llmc("large.bin", np.where(np.arange(len(ids)) == 9000, 50256, ids))
    write_llmc("characters.bin", [ord(c) % 128 - 32 for c in "".join(DOCUMENTS) if " " < c < "~"])
    messages = {"cut": "cut short", "large": "id 50,256, outside", "characters": "not made by this"}
    for name, message in messages.items():
        with pytest.raises(UserError, match=message):
            prepared(f"{name}.bin", REUSED)
