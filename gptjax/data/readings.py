"""How each objective turns chats into texts, and which of their tokens it scores."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from gptjax.data import chats
from gptjax.data.examples import Item
from gptjax.data.rows import Example, Text, shared_length, slots_needed
from gptjax.errors import UserError
from gptjax.tokenizer.template import ChatTemplate, Message, Turn

Notes = collections.Counter[str]
EMPTY = "were left out: the prompt or an answer is empty, or is marked as not to be learned"
ALTERED = "lose part of an answer to the model's chat template, such as its reasoning"
TOO_LONG = "were left out: no token of an answer fits in {} tokens (--model.context)"
CUT = "were cut short at {} tokens (--model.context)"


@dataclasses.dataclass(frozen=True)
class Chats:
    """Each answer and its end token are scored, after the prompt that `chat` would give it."""

    window: int
    noun = "chats"
    keeps_items = False

    def parse(self, record: chats.Record) -> tuple[list[Message], ...]:
        return (chats.conversation(record),)

    def encode(
        self, items: list[Item], template: ChatTemplate, notes: Notes
    ) -> list[Example | None]:
        """An answer of every chat at a time, so that nothing far past the window is encoded."""
        examples: list[Example] = [()] * len(items)
        waiting = {i: _answers(item.chats[0]) for i, item in enumerate(items)}
        altered, full = set(), set()
        while waiting:
            turns = {}
            for i, answers in waiting.items():
                if chat := next(answers, None):
                    with _named(items[i]):
                        turns[i] = template.turn(chat)
                    if not template.is_intact(turns[i], chat[-1]):
                        altered.add(i)
            for i, ids in zip(turns, template.encode_turns([*turns.values()]), strict=True):
                examples[i], is_whole = self._extended(examples[i], *ids)
                if not is_whole:
                    full.add(i)
            waiting = {i: waiting[i] for i in turns if i not in full}
        for i, example in enumerate(examples):
            if i in full:
                notes[(CUT if example else TOO_LONG).format(self.window)] += 1
            elif i in altered or not example:
                notes[ALTERED if example else EMPTY] += 1
        return [example or None for example in examples]

    def _extended(
        self, texts: Example, prompt: list[int], answer: list[int]
    ) -> tuple[Example, bool]:
        """With as much of the answer as fits, and whether that is all of it.

        A chat stays one text, unless the template rewrites earlier turns.
        """
        room = self.window + 1 - len(prompt)
        if room < 1:
            return texts, False
        text, kept = _text(prompt, answer[:room]), texts
        if texts and shared_length(texts[-1].ids, text.ids[: len(prompt)]) == len(texts[-1].ids):
            text = text._replace(scored=np.concatenate([texts[-1].scored, text.scored]))
            kept = texts[:-1]
        if not _fits((*kept, text), self.window):
            return texts, False
        return (*kept, text), len(answer) <= room


def _answers(messages: list[Message]) -> Iterator[list[Message]]:
    """The chat up to each answer that is to be learned."""
    is_asked = False
    for i, message in enumerate(messages):
        is_said = bool(message["content"].strip())
        if message["role"] == "user":
            is_asked = is_said
        if is_asked and is_said and message["role"] == "assistant" and "weight" not in message:
            yield messages[: i + 1]


@dataclasses.dataclass(frozen=True)
class Pairs:
    """The chosen answer has weight 1, and the rejected one -1. Both must fit one row."""

    window: int
    as_wholes: bool
    """Score each chat once, after its last token, in place of each token of its answer."""
    noun = "pairs"
    keeps_items = False

    def parse(self, record: chats.Record) -> tuple[list[Message], ...]:
        return chats.pair(record)

    def encode(
        self, items: list[Item], template: ChatTemplate, notes: Notes
    ) -> list[Example | None]:
        turns: list[Turn] = []
        for item in items:
            with _named(item):
                turns += map(template.turn, item.chats)
        encoded = template.encode_turns(turns)
        if self.as_wholes:
            wholes = template.encode([turn.whole for turn in turns])
            encoded = [
                (whole[: len(prompt)], [*whole[len(prompt) :], 0])
                for (prompt, _), whole in zip(encoded, wholes, strict=True)
            ]
        return [
            self._example(item, first, second, notes)
            for item, first, second in zip(items, encoded[::2], encoded[1::2], strict=True)
        ]

    def _example(
        self, item: Item, first: tuple[list[int], ...], second: tuple[list[int], ...], notes: Notes
    ) -> Example | None:
        both = [np.array([*itertools.chain(*ids)], np.int32) for ids in (first, second)]
        # Tokens that the answers begin with alike weigh the same on both sides, and cancel.
        shared = shared_length(*both)
        room, tails = self.window - shared, [len(ids) - shared for ids in both]
        if _is_empty(item.chats[0]) or not all(chat[-1]["content"].strip() for chat in item.chats):
            notes[EMPTY] += 1
        elif not any(tails):
            notes["were left out: chosen and rejected are the same"] += 1
        elif room < 4:
            notes[
                f"were left out: they do not differ within {self.window} tokens (--model.context)"
            ] += 1
        else:
            if sum(tails) > room:
                notes[CUT.format(self.window)] += 1
                both = [ids[: shared + max(room // 2, room - min(tails))] for ids in both]
            return tuple(
                Text(ids, np.arange(len(ids) - 1 if self.as_wholes else shared, len(ids)), sign)
                for ids, sign in zip(both, (1.0, -1.0), strict=True)
            )
        return None


@dataclasses.dataclass(frozen=True)
class Prompts:
    """Nothing is scored, since the model has yet to answer."""

    window: int
    max_new_tokens: int
    noun = "prompts"
    keeps_items = True

    def parse(self, record: chats.Record) -> tuple[list[Message], ...]:
        return (chats.prompt(record),)

    def encode(
        self, items: list[Item], template: ChatTemplate, notes: Notes
    ) -> list[Example | None]:
        rendered = []
        for item in items:
            with _named(item):
                rendered.append(template.render(item.chats[0], is_prompt=True))
        examples: list[Example | None] = []
        for item, ids in zip(items, template.encode(rendered), strict=True):
            examples.append(None)
            if _is_empty(item.chats[0]):
                notes[EMPTY] += 1
            elif len(ids) + self.max_new_tokens > self.window + 1:
                notes[
                    f"were left out: with --grpo.max_new_tokens={self.max_new_tokens} they pass "
                    f"{self.window} tokens (--model.context)"
                ] += 1
            else:
                examples[-1] = (_text(ids, []),)
        return examples


def _text(prompt: list[int], answer: list[int]) -> Text:
    ids = np.array(prompt + answer, np.int32)
    return Text(ids, np.arange(len(prompt), len(ids), dtype=np.int32))


def _fits(example: Example, width: int) -> bool:
    return max(slots_needed(example), sum(len(text.scored) for text in example)) <= width


def _is_empty(messages: list[Message]) -> bool:
    return not any(m["content"].strip() for m in messages if m["role"] == "user")


@contextlib.contextmanager
def _named(item: Item) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{item.place}: {error}") from error
