"""The tokenizer interface, the two file formats behind it, and where to find them."""

import abc
import functools
import itertools
import json
import re
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import sentencepiece
lazy import tokenizers

from gptjax import hub
from gptjax.errors import UserError, first_line, require
from gptjax.files import read_json

END_OF_TEXT = "<|endoftext|>"
TEMPLATE_FILE = "chat_template.jinja"

# GPT-2's vocabulary spells a byte as itself where that is visible, and the rest from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


class SpecialToken(NamedTuple):
    id: int
    name: str
    takes_space_before: bool = False
    takes_space_after: bool = False


class Tokenizer(abc.ABC):
    """Text is always text: no string encodes to a special id, and special ids decode to nothing."""

    vocab_size: int
    eot_id: int
    """The end-of-text token, which stands between documents."""
    stop_ids: tuple[int, ...]
    """End-of-text, and any other ids that end generation."""
    prefix_ids: tuple[int, ...] = ()
    """What the model expects before any text, such as a begin-of-text token."""
    chat_template: str | None = None
    special_tokens: tuple[SpecialToken, ...]
    named_tokens: dict[str, str]
    """Such as bos_token, for chat templates."""
    files: dict[str, bytes]
    """What to write into a directory for `load_tokenizer` to open, by file name."""

    @abc.abstractmethod
    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Encode several texts on all cores."""

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_inner(self, texts: list[str]) -> list[list[int]]:
        """As after a special token. Some tokenizers put a space before the first text alone."""
        return self.encode_batch(texts)

    def as_prompt(self, ids: list[int]) -> list[int]:
        """Encoded text as a model reads it. Before no text at all stands end-of-text."""
        return [*self.prefix_ids, *ids] or [self.eot_id]

    def decode(self, ids: Iterable[int]) -> str:
        ids = [int(i) for i in ids]
        for i in ids:
            if not 0 <= i < self.vocab_size:
                raise UserError(f"Token id {i} is outside the vocabulary of {self.vocab_size}.")
        return self._decode(ids)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, which may be part of a character. A special one's name."""
        if name := next((each.name for each in self.special_tokens if each.id == token), None):
            return name.encode()
        # After another token, since some tokenizers drop a space at the start.
        before = self._some_text
        text = self.decode([*before, token])[len(self.decode(before)) :]
        piece = self._piece(token)
        if "\ufffd" not in text:
            return text.encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        is_byte_level = all(letter in BYTE_OF_LETTER for letter in piece)
        return bytes(BYTE_OF_LETTER[letter] for letter in piece) if is_byte_level else text.encode()

    @functools.cached_property
    def _some_text(self) -> list[int]:
        return self.encode("a")

    def _piece(self, token: int) -> str:
        """As the vocabulary spells it."""
        return self.decode([token])


class SentencePieceTokenizer(Tokenizer):
    """The tokenizers that gptjax trains."""

    def __init__(self, model: bytes, chat_template: str | None = None) -> None:
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.vocab_size = self._processor.GetPieceSize()
        self.eot_id = self._processor.eos_id()
        self.stop_ids = (self.eot_id,)
        self.files = {"tokenizer.model": model}
        require(self.eot_id >= 0, "it has no end-of-text token")
        self.special_tokens = (SpecialToken(self.eot_id, self._processor.IdToPiece(self.eot_id)),)
        self.named_tokens, self.chat_template = {}, chat_template
        if chat_template:
            self.files[TEMPLATE_FILE] = chat_template.encode()

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return self._processor.Encode(texts)

    def _decode(self, ids: list[int]) -> str:
        return self._processor.Decode(ids) if ids else ""

    def _piece(self, token: int) -> str:
        return self._processor.IdToPiece(token)


class HuggingFaceTokenizer(Tokenizer):
    """A `tokenizer.json`, with the special tokens and chat template of the files beside it."""

    def __init__(self, path: Path) -> None:
        content, settings = path.read_bytes(), _tokenizer_settings(path.parent)
        self._tokenizer = tokenizers.Tokenizer.from_buffer(content)
        self._tokenizer.encode_special_tokens = True
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        listed = settings.get("added_tokens_decoder", {})
        for number in sorted(listed, key=int):  # Some are listed here alone.
            if self._tokenizer.token_to_id(listed[number]["content"]) is None:
                self._tokenizer.add_tokens([tokenizers.AddedToken(**listed[number])])
        self.vocab_size = max(self._tokenizer.get_vocab().values()) + 1
        probe = self._tokenizer.encode("a")
        added = zip(probe.ids, probe.sequence_ids, strict=True)
        self.prefix_ids = tuple(i for i, _ in itertools.takewhile(lambda x: x[1] is None, added))

        ids = _merged_json(path.parent, "config.json", "generation_config.json")
        ends = ids.get("eos_token_id")
        ends = ends if isinstance(ends, list) else [ends]
        ends = [i for i in ends if i is not None and 0 <= i < self.vocab_size]
        named = self._tokenizer.token_to_id(settings.get("eos_token") or END_OF_TEXT)
        require(named is not None or ends, "it has no end-of-text token; set eos_token beside it")
        self.eot_id = ends[0] if named is None else named
        self.stop_ids = tuple(dict.fromkeys([*ends, self.eot_id]))
        settings["eos_token"] = self._tokenizer.id_to_token(self.eot_id)
        if ids.get("bos_token_id") == self.eot_id:  # GPT-2 leaves this to its tokenizer's class.
            settings.setdefault("bos_token", settings["eos_token"])

        self.named_tokens = {
            key: name
            for key, name in settings.items()
            if key.endswith("_token") and type(name) is str
        }
        specials = {self.eot_id: SpecialToken(self.eot_id, settings["eos_token"])} | {
            i: SpecialToken(i, token.content, token.lstrip, token.rstrip)
            for i, token in self._tokenizer.get_added_tokens_decoder().items()
            if token.special
        }
        self.special_tokens = tuple(specials.values())
        self.chat_template = settings.get("chat_template")
        if isinstance(self.chat_template, list):  # Several, by name.
            by_name = {entry["name"]: entry["template"] for entry in self.chat_template}
            self.chat_template = by_name.get("default")
        self.files = {
            "tokenizer.json": content,
            "tokenizer_config.json": json.dumps(settings, indent=2, sort_keys=True).encode(),
            "generation_config.json": json.dumps({"eos_token_id": self.stop_ids}).encode(),
        }

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_inner(self, texts: list[str]) -> list[list[int]]:
        return [ids[1:] for ids in self.encode_batch([self._anchor + text for text in texts])]

    @functools.cached_property
    def _anchor(self) -> str:
        """A token that no text holds, to stand where the special token would."""
        name = uuid.uuid4().hex
        self._tokenizer.add_tokens([tokenizers.AddedToken(name, normalized=False)])
        return name

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)

    def _piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""


def _template_in(folder: Path) -> str | None:
    path = folder / TEMPLATE_FILE
    return path.read_text(encoding="utf-8-sig") if path.is_file() else None


def _merged_json(folder: Path, *names: str) -> dict[str, Any]:
    files = [read_json(folder / name) for name in names if (folder / name).is_file()]
    return {key: value for file in files for key, value in file.items()}


def _tokenizer_settings(folder: Path) -> dict[str, Any]:
    """What transformers spreads over three files, as one tokenizer_config.json."""

    def plain(token: Any) -> Any:
        if isinstance(token, list):
            return [plain(each) for each in token]
        return token.get("content", token) if isinstance(token, dict) else token

    settings = _merged_json(folder, "special_tokens_map.json", "tokenizer_config.json")
    settings |= {k: plain(v) for k, v in settings.items() if k.endswith(("_token", "_tokens"))}
    settings.pop("auto_map", None)  # Names remote code.
    if template := _template_in(folder):
        settings["chat_template"] = template
    return settings


def load_tokenizer(source: str | Path) -> Tokenizer:
    """The tokenizer of a run, a Hugging Face directory or a Hub model; or a tokenizer's file."""
    path = hub.local_path(source)
    candidates = (path, path / "tokenizer.json", path / "tokenizer.model")
    file = next((candidate for candidate in candidates if candidate.is_file()), None)
    if file is None:
        raise UserError(f"{source} has neither a tokenizer.json nor a tokenizer.model.")
    try:
        if file.suffix == ".json":
            return HuggingFaceTokenizer(file)
        return SentencePieceTokenizer(file.read_bytes(), _template_in(file.parent))
    except (ValueError, RuntimeError, TypeError, KeyError) as error:
        raise UserError(f"Cannot use {file} as a tokenizer: {first_line(error)}") from error
