import bz2
import csv
import functools
import gzip
import http.server
import io
import itertools
import json
import lzma
import random
import shutil
import threading
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest

from gptjax.config import DataConfig
from gptjax.data import tables
from gptjax.data.sources import find_source
from gptjax.errors import UserError

TEXTS = ["007", "NA", "2020-01-02", 'Two\nlines, "quoted"; café', " 话说 "]
ROWS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("id", "text")):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator, lineterminator="\n")
    writer.writerows([header, *enumerate(TEXTS)])
    return out.getvalue()


def documents(name, content=None, **settings):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    found = find_source(name).documents(DataConfig(**settings))
    return [text for document in found if (text := b"".join(document).decode()).strip()]


SAME_DOCUMENTS = {
    "clean.jsonl": JSONL,
    "e[1].jsonl": JSONL,
    "UPPER.JSONL": JSONL.replace('"text"', '"Text"'),
    "gaps.jsonl": '\n{"text": null}\n{"id": 9}\n{"text": NaN}\n' + JSONL + '\n\n{"text": ""}',
    "utf16.jsonl": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "list.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({"id": [*range(5)], "text": TEXTS}),
    "lines.json": JSONL,
    "a.jsonlines": JSONL,
    "pandas.json": json.dumps({"text": dict(enumerate(TEXTS))}),
    "wrapped_strings.json": json.dumps({"data": TEXTS}),
    "list.jsonl": json.dumps(ROWS, indent=2),
    "clean.csv": table(),
    "excel.csv": table(";", ("ID", "Text ")).replace("\n", "\r\n").encode("utf-8-sig"),
    "titled.csv": "sep=;\nMy notes;\n\n" + table(";") + ";\n\nid;text\n",
    "tabs.tsv": table("\t"),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.csv.bz2": bz2.compress(table().encode("utf-16")),
    "a.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "a.jsonl.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", SAME_DOCUMENTS)
def test_every_form_gives_the_same_documents(name):
    assert documents(name, SAME_DOCUMENTS[name]) == TEXTS


def test_parquet():
    pyarrow.parquet.write_table(pyarrow.table({"Text": [*TEXTS, None]}), "e[1].parquet")
    assert documents("e[1].parquet") == TEXTS
    content = Path("e[1].parquet").read_bytes()
    assert documents("pandas.parquet.gzip", content) == TEXTS
    assert documents("a.parquet.gz", gzip.compress(content)) == TEXTS
    with pytest.raises(UserError, match=r"Cannot read cut\.parquet"):
        documents("cut.parquet", Path("e[1].parquet").read_bytes()[:50])


def test_json_numbers_stay_as_typed():
    assert documents("a.jsonl", '{"text": 1.50}\n{"text": 7}') == ["1.50", "7"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_only_a_whole_line_of_end_of_text_separates(encoding, newline):
    text = "话说 <|endoftext|> 天下\n\n<|endoftext|> \ncafé\n<|endoftext|>"
    saved = text.replace("\n", newline).encode(encoding)
    assert documents("a.txt", saved) == ["话说 <|endoftext|> 天下\n\n", "café\n"]


@pytest.mark.parametrize(("text", "encoding"), [("话说天下大势", "gb18030"), ("“café”", "cp1252")])
def test_other_encodings_must_be_named(text, encoding):
    with pytest.raises(UserError, match=r"old\.txt is not utf-8 text.*--data.encoding"):
        documents("old.txt", text.encode(encoding))
    assert documents("old.txt", encoding=encoding) == [text]


BAD_FILES = [
    ("a.jsonl", '{"body": "x", "id": 1}', "no field 'text'.*'body', 'id'"),
    ("a.csv", "id;body\n1;x\n", "no field 'text'.*'id', 'body'"),
    ("a.csv", 'id,text\n1,"x\ny"\n2,a,b\n', "line 4: 3 fields, but the header has 2"),
    ("a.csv", 'id,text\n1,x\n2,"never closed\n3,y\n', "line 3: a quote"),
    ("a.csv", "id,type,body\n1,text,Hello\n2,image,a cat\n", "no field 'text'.*'body'"),
    ("a.tsv", 'id\ttext\n1\t"I go.\n2\tMore\n3\thome."\n', "line 2: a quote is stray"),
    ("a.csv", "text,text\na,b\n", "2 columns named 'text'"),
    ("a.jsonl", '{"text": "x"}\n\n{"text": "y\n', "line 3: not valid JSON"),
    ("a.json", '[\n{"text": "x"},\n{text: 1}]', "line 3: not valid JSON"),
    ("a.jsonl", '{"text": "x"}\n{"text": ["y"]}', "line 2: expected text, but found a list"),
    ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .* half of a character"),
    ("a.json", "[" * 100_000, "nested too deeply"),
    ("a.txt.gz", gzip.compress(b"words " * 999)[:-9], "Cannot read a.txt.gz"),
    ("a.txt.zst", "not compressed", "Cannot read a.txt.zst"),
    ("a.zip", "not an archive", "not a zip archive"),
    ("a.pdf", "%PDF-1.4", "cannot read a.pdf"),
    ("data/novel.txt", None, "no file or folder data/novel.txt"),
    ("*.txt", None, "No file matches"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_bad_files_are_named(name, content, message):
    with pytest.raises(UserError, match=message):
        documents(name, content)


def test_an_oversized_json_file_is_refused(monkeypatch):
    monkeypatch.setattr(tables, "MAX_JSON_CHARACTERS", 50)
    with pytest.raises(UserError, match=r"Save it as \.jsonl"):
        documents("a.json", json.dumps(ROWS))


def test_folders_globs_and_archives(caplog):
    files = {"b.txt": "B", "a.md": "A", "sub/c.jsonl": '"C"', ".hidden": "no", "cover.png": "no"}
    Path("books/sub").mkdir(parents=True)
    with zipfile.ZipFile("books.zip", "w") as archive:
        for name, text in files.items():
            Path("books", name).write_text(text)
            archive.writestr(name, text)
    assert documents("books") == documents("books/**") == documents("books.zip") == ["A", "B", "C"]
    assert documents("books/*.txt") == ["B"]
    assert "not text, such as cover.png" in caplog.text


def test_runs_and_bad_links_in_a_folder_are_passed_over(trained_run):
    shutil.copytree(trained_run, "runs/tiny")
    Path("a.txt").write_text("A")
    Path("broken").symlink_to("nowhere")
    Path("loop").symlink_to(".")
    assert documents(".") == ["A"]


def test_a_damaged_archive_is_named():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a.txt", "some words")
    Path("a.zip").write_bytes(Path("a.zip").read_bytes().replace(b"some", b"same"))
    with pytest.raises(UserError, match=r"Cannot read a\.zip/a\.txt: Bad CRC"):
        find_source("a.zip").identity()


def test_a_web_address_is_fetched_once(tmp_path):
    Path("a.jsonl.gz").write_bytes(SAME_DOCUMENTS["a.jsonl.gz"])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        assert documents(f"{site}/a.jsonl.gz?download=1") == TEXTS
        for page, message in ("missing.txt", "404"), ("", "a web page"):
            with pytest.raises(UserError, match=message):
                documents(f"{site}/{page}")
        server.shutdown()
    assert documents(f"{site}/a.jsonl.gz?download=1") == TEXTS


def test_a_hub_dataset_is_streamed_from_one_commit(monkeypatch):
    """The real `datasets` reads a folder that is laid out like a repository."""
    import datasets
    import huggingface_hub

    Path("repo").mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), "repo/part.parquet")
    Path("repo/README.md").write_text(
        "---\nconfigs:\n- config_name: small\n  data_files: part.parquet\n---\n"
    )
    load, asked = datasets.load_dataset, []

    def load_folder(name, subset, revision, **options):
        asked.append((name, revision))
        return load("repo", subset, **options)

    commit = SimpleNamespace(resolved="abc")
    monkeypatch.setattr(huggingface_hub, "resolve_revision", lambda name, repo_type: commit)
    monkeypatch.setattr(datasets, "load_dataset", load_folder)
    assert documents("owner/set", subset="small") == TEXTS
    assert asked == [("owner/set", "abc")] and "abc" in find_source("owner/set").identity()
    with pytest.raises(UserError, match=r"'large' not found.*small"):
        documents("owner/set", subset="large")


def test_an_unreachable_hub_is_named(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="not a local path, and the Hugging Face Hub cannot"):
        find_source("owner/set")


@pytest.mark.parametrize("block", [16, 17, 23, 64])
def test_separators_are_found_wherever_blocks_end(block, monkeypatch):
    monkeypatch.setattr("gptjax.data.readers.BLOCK_CHARACTERS", block)
    marker, pick = "<|endoftext|>", random.Random(block).choice
    for _ in range(40):
        lines = [
            pick([marker, marker + " ", "a" * pick(range(70)) + marker, marker + "b" * 9, "话", ""])
            for _ in range(12)
        ]
        text = "\n".join(lines)
        runs = itertools.groupby(text.splitlines(True), lambda line: line.rstrip() == marker)
        expected = ["".join(run) for is_separator, run in runs if not is_separator]
        assert documents("a.txt", text) == [each for each in expected if each.strip()]
