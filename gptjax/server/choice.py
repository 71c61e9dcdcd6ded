"""One of a request's answers, and what to tell the client as it grows."""

import codecs
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gptjax.errors import NOT_FINITE, require
from gptjax.generation.continuation import Continuation, FinishReason
from gptjax.generation.ranking import Ranking
from gptjax.tokenizer import Tokenizer

Rank = Callable[[np.ndarray, Sequence[int]], Ranking]


class Scored(NamedTuple):
    token: bytes
    offset: int
    """In characters, from the start of the prompt."""
    log_p: float | None
    """None for a token with nothing before it."""
    top: list[tuple[bytes, float]]


class Piece(NamedTuple):
    choice: int
    text: str
    scored: list[Scored]
    finish_reason: FinishReason | None


class Speller:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.bytes = functools.cache(tokenizer.token_bytes)
        self._unwritten = {token.id for token in tokenizer.special_tokens}

    def placer(self, offset: int) -> Callable[[int], int]:
        """Given tokens in order, it tells in which character of the text each one starts."""
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")

        def place(token: int) -> int:
            nonlocal offset
            spelling = b"" if token in self._unwritten else self.bytes(token)
            ended = len(utf8.decode(spelling[:1]))  # Two, if it cuts an unfinished one short.
            is_open = bool(utf8.getstate()[0]) or not spelling
            start = offset + ended - (not is_open)
            offset += ended + len(utf8.decode(spelling[1:]))
            return start

        return place


@dataclasses.dataclass(eq=False)
class Choice:
    index: int
    row: Continuation
    speller: Speller
    prompt: str = ""
    echo: int | None = None
    """The place of the first token to repeat. None: leave the prompt out."""
    top: int | None = None
    """How many alternatives to give with each token. None: no probabilities at all."""

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.row.tokens)
        self._shown, self._place = 0, self.speller.placer(0)
        self._held: list[Scored] = []

    @property
    def scores_prompt(self) -> bool:
        return self.echo is not None and self.top is not None

    def begin(self, hidden: list[np.ndarray], rank: Rank) -> Piece:
        """`hidden` is of the prompt, if that is to be scored."""
        scored, first, tokens = [], self.echo, self.row.tokens
        if self.scores_prompt and first is not None:
            if first == 0:
                scored = [Scored(self.speller.bytes(tokens[0]), self._place(tokens[0]), None, [])]
                first = 1
            if tokens[first:]:
                ranking = rank(np.concatenate(hidden)[first - 1 :], tokens[first:])
                scored += self._scored(tokens[first:], ranking)
        self._place = self.speller.placer(len(self.prompt))
        text = "" if self.echo is None else self.prompt
        return Piece(self.index, text, scored, self.row.finish_reason)

    def add(self, tokens: list[int], ranking: Ranking | None) -> Piece:
        """A token is reported once its text is, so nothing past a stop string shows."""
        row, before = self.row, len(self.row.tokens)
        row.add(tokens)
        if ranking:
            self._held += self._scored(row.tokens[before:], ranking)
        text, self._shown = row.text[self._shown :], len(row.text)
        is_whole = row.finish_reason == "length" or row.ending
        due = sum(bool(is_whole) or x.offset < len(self.prompt) + self._shown for x in self._held)
        scored, self._held = self._held[:due], self._held[due:]
        return Piece(self.index, text, scored, row.finish_reason)

    def _scored(self, tokens: list[int], ranking: Ranking) -> list[Scored]:
        spell, scored = self.speller.bytes, []
        require(np.isfinite(np.asarray(ranking.log_p[: len(tokens)])).all(), NOT_FINITE)
        for i, token in enumerate(tokens):
            ids, values = (x[i, : self.top].tolist() for x in (ranking.top_ids, ranking.top_log_p))
            top = [*zip(map(spell, ids), values, strict=True)]
            scored.append(Scored(spell(token), self._place(token), float(ranking.log_p[i]), top))
        return scored
