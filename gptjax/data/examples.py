"""From records of chats to tokenised examples, some of them held out. They stay in memory."""

import collections
import dataclasses
import datetime
import functools
import hashlib
import heapq
import itertools
import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from gptjax.config import Config, DataConfig
from gptjax.data import chats
from gptjax.data.build import VALIDATION_FILE
from gptjax.data.rows import Example, pack
from gptjax.data.sources import find_source
from gptjax.errors import UserError, require
from gptjax.tokenizer import Tokenizer, load_tokenizer, train_tokenizer
from gptjax.tokenizer.template import ChatTemplate, Message

RECORDS_AT_ONCE = 512
TOKENIZER_RECORDS = 20_000
# For templates that tell the date. With today's, a run could not be resumed tomorrow.
TRAINING_DATE = datetime.date(2025, 1, 1)

Placed = tuple[str, Any]
"""A record, after its file and line."""

log = logging.getLogger(__name__)


class Item(NamedTuple):
    place: str
    chats: tuple[list[Message], ...]
    """One; or that with the chosen answer and that with the rejected one."""
    record: chats.Record


class Reading(Protocol):
    """How an objective takes its records."""

    noun: str
    keeps_items: bool

    def parse(self, record: chats.Record) -> tuple[list[Message], ...]: ...

    def encode(
        self, items: list[Item], template: ChatTemplate, notes: collections.Counter[str]
    ) -> list[Example | None]:
        """None for an item that is of no use. `notes` counts the reasons."""
        ...


@dataclasses.dataclass(frozen=True)
class Examples:
    template: ChatTemplate
    noun: str
    train: list[Example]
    train_items: list[Item]
    """Empty, unless the objective reads them."""
    val: list[Example]
    val_items: list[Item]
    fingerprint: str
    width: int
    seed: int
    judge: Any = None
    """The `SavedModel` that rewards answers to these prompts, if one does."""

    @property
    def tokenizer(self) -> Tokenizer:
        return self.template.tokenizer

    @functools.cached_property
    def rows(self) -> list[list[int]]:
        """Which of `train` share each row."""
        order = np.random.default_rng(self.seed).permutation(len(self.train))
        return pack(self.train, order.tolist(), self.width)

    def run_files(self) -> dict[str, bytes]:
        lines = (json.dumps(_stored(item), ensure_ascii=False) + "\n" for item in self.val_items)
        return self.tokenizer.files | {VALIDATION_FILE: "".join(lines).encode()}

    @property
    def summary(self) -> str:
        packed = "" if self.train_items else f", packed into {len(self.rows):,} sequences"
        return f"{len(self.train):,} {self.noun} to train on{packed}; {len(self.val):,} to validate"

    def epochs_per_step(self, config: Config) -> float:
        per_epoch = len(self.train_items) * config.grpo.group_size or len(self.rows)
        return config.train.batch_size / per_epoch


def prepare_examples(
    config: Config, reading: Reading, given: list[Placed] | None = None
) -> Examples:
    """From the records `given`, or else from those at `data.path`."""
    data, notes = config.data, collections.Counter[str]()

    def items(path: str | None) -> Iterator[Item]:
        return _items(given if given and not path else _records(path or "", data), reading)

    held_out = _Sample(data.val_bytes)
    val_keys = {held_out.offer(item) for item in items(data.val_path)} if data.val_path else None

    def training_items() -> Iterator[Item]:
        for item in items(data.path):
            if val_keys is None and _key(item) < data.val_fraction:
                held_out.offer(item)
            elif val_keys and _key(item) in val_keys:
                notes["were left out: data.val_path has the same prompt"] += 1
            else:
                yield item

    rest = training_items()
    first = list(itertools.islice(rest, TOKENIZER_RECORDS))
    if val_keys is None and not (first and held_out.items()) and len(first) < TOKENIZER_RECORDS:
        first, held_out = _split_few(list(items(data.path)), data)
    require(first, f"There is nothing to train on in {data.path} but what is in {data.val_path}.")
    if not (given or reading.keeps_items) and (unread := chats.unread_fields(first[0].record)):
        log.warning(f"These fields are not read: {', '.join(unread[:30])}.")
    template = ChatTemplate(_tokenizer(config, first), TRAINING_DATE)

    digest = hashlib.sha256(repr(sorted(template.tokenizer.files.items())).encode())

    train: list[Example] = []
    train_items: list[Item] = []

    def encoded(items: Iterator[Item], budget: int | None) -> Iterator[tuple[Item, Example]]:
        tokens = 0
        while batch := list(itertools.islice(items, RECORDS_AT_ONCE)):
            for item, example in zip(batch, reading.encode(batch, template, notes), strict=True):
                for text in example or ():
                    tokens += len(text.ids)
                    digest.update(np.concatenate([[len(text.ids)], *text[:2]], dtype="<i8").data)
                if budget and tokens > budget:
                    require(train, f"data.max_tokens={budget} is less than the first record has.")
                    return
                if example:
                    digest.update(repr(item.record).encode() if reading.keeps_items else b";")
                    yield item, example

    for item, example in encoded(itertools.chain(first, rest), data.max_tokens):
        train.append(example)
        train_items += [item] * reading.keeps_items
    digest.update(b"validation")
    val = list(encoded(iter(held_out.items()), None))
    if held_out.spare > len(train) / 100 and not (data.val_path or given):
        reason = "are held out, but past data.val_bytes: a lower --data.val_fraction trains on them"
        notes[reason] = held_out.spare
    reasons = [f"{count:,} {reading.noun} {reason}." for reason, count in notes.items()]
    for name, found in (("train", train), ("validate", val)):
        require(found, " ".join([f"No {reading.noun} are left to {name} on.", *reasons]))
    for reason in reasons:
        log.warning(reason)
    return Examples(
        template,
        reading.noun,
        train,
        train_items,
        [example for _, example in val],
        [item for item, _ in val],
        digest.hexdigest(),
        config.window,
        config.seed,
    )


def _records(path: str, data: DataConfig) -> Iterator[Placed]:
    require(path, "There are no records to train on. Pass --data.path=FILE.")
    is_empty = True
    for name, records in find_source(path).tables(data, chats.FIELDS):
        for place, record in records:
            is_empty = False
            yield f"{name}, {place}", record
    require(not is_empty, f"There are no records in {path}.")


def _items(records: Iterable[Placed], reading: Reading) -> Iterator[Item]:
    for place, record in records:
        record = {"messages": record} if isinstance(record, list) else record
        try:
            require(isinstance(record, dict), "expected an object with a chat in it.")
            yield Item(place, reading.parse(record), record)
        except UserError as error:
            raise UserError(f"{place}: {error}") from error


def _key(item: Item) -> float:
    """Between 0 and 1, from the first prompt. So every stage holds out the same chats, whole."""
    said = next(m["content"].strip() for m in item.chats[0] if m["role"] == "user")
    return int.from_bytes(hashlib.sha256(said.encode()).digest()[:6]) / 2**48


class _Sample:
    """The items with the lowest keys, up to a number of bytes; but at least one."""

    def __init__(self, most_bytes: int) -> None:
        self._room, self._arrivals = most_bytes, itertools.count()
        self.spare = 0
        self._heap: list[tuple[float, int, int, Item]] = []

    def offer(self, item: Item) -> float:
        key, size = _key(item), len(_stored(item)["text"].encode())
        heapq.heappush(self._heap, (-key, -next(self._arrivals), size, item))
        self._room -= size
        while self._room < 0 and len(self._heap) > 1:
            self._room += heapq.heappop(self._heap)[2]
            self.spare += 1
        return key

    def items(self) -> list[Item]:
        return [entry[3] for entry in sorted(self._heap, reverse=True)]


def _split_few(items: list[Item], data: DataConfig) -> tuple[list[Item], _Sample]:
    """For so few prompts that chance put them all on one side."""
    held_out, lowest = _Sample(data.val_bytes), min(map(_key, items))
    for item in items:
        if _key(item) == lowest:
            held_out.offer(item)
    train = [item for item in items if _key(item) != lowest]
    require(train, f"{data.path} has only one first prompt. Add more, or pass --data.val_path.")
    return train, held_out


def _tokenizer(config: Config, items: list[Item]) -> Tokenizer:
    if config.tokenizer.reused:
        return load_tokenizer(config.tokenizer.reused)
    texts = (f"{m['role'].capitalize()}:\n{m['content']}\n\n" for i in items for m in i.chats[0])
    return train_tokenizer(texts, config.tokenizer)


def _stored(item: Item) -> dict[str, Any]:
    """A record that reads back as this item, with plain text for `gptjax eval`."""
    names = ["messages"] if len(item.chats) == 1 else ["chosen", "rejected"]
    text = "\n\n".join(message["content"] for message in item.chats[0])
    return dict(zip(names, item.chats, strict=True)) | {"text": text}
