"""One prompt being continued: its tokens, its text so far, and why it ended."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from gptjax.errors import NOT_FINITE, require
from gptjax.generation.guesser import Guesser
from gptjax.generation.sampling import NO_TOKEN, Options
from gptjax.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]
UNFINISHED = "\ufffd"  # What the first bytes of a character decode to.


class Continuation:
    """`text` is safe to show: part of a character, or of a stop string, is held back."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], options: Options, seed: np.ndarray
    ) -> None:
        self.tokens, self._seed = [*prompt], seed
        self.ending: list[int] = []
        """The end token, if the model drew one."""
        self.guesser = Guesser(self.tokens)
        self.generated = 0
        self.text = ""
        self.finish_reason: FinishReason | None = None if options.max_new_tokens else "length"
        self._tokenizer, self.options = tokenizer, options
        # The tokens before `_decoded` are accounted for. Both stand between whole characters.
        self._anchor, self._decoded = 0, len(self.tokens)
        self._held = ""

    @classmethod
    def finished(cls, tokenizer: Tokenizer) -> Continuation:
        return cls(tokenizer, [tokenizer.eot_id], Options(max_new_tokens=0), np.zeros(2, np.uint64))

    @property
    def tokens_left(self) -> int:
        return 0 if self.finish_reason else min(self.options.max_new_tokens - self.generated, 2**31)

    def marks(self, count: int) -> np.ndarray:
        """Two random numbers for each of the next tokens, decided by the seed and its place."""
        bits = np.random.Philox(key=self._seed, counter=self.generated)  # Four to each count.
        return np.random.Generator(bits).random((count, 4))[:, :2].astype(np.float32)

    def add(self, tokens: Iterable[int]) -> None:
        """Take tokens until one of them ends the text."""
        for token in tokens:
            if self.finish_reason:
                return
            require(token != NO_TOKEN, NOT_FINITE)
            if token in self._tokenizer.stop_ids:
                self.ending = [token]
                return self._finish("stop")
            self.tokens.append(token)
            self.generated += 1
            new = self._undecoded_text()
            if self.generated == self.options.max_new_tokens:
                self._finish("length")
            elif new and not new.endswith(UNFINISHED):
                self._anchor, self._decoded = self._decoded, len(self.tokens)
                self._show(new)

    def abandon(self) -> None:
        self.finish_reason = self.finish_reason or "stop"

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self._show(self._undecoded_text().rstrip(UNFINISHED))
        self.text += self._held

    def _undecoded_text(self) -> str:
        # Some tokenizers drop a space at the start, so the tokens before are decoded as well.
        known = self._tokenizer.decode(self.tokens[self._anchor : self._decoded])
        text = self._tokenizer.decode(self.tokens[self._anchor :])
        # A prompt of ids can end within a character, which the new tokens then complete.
        return text[len(known if text.startswith(known) else known.rstrip(UNFINISHED)) :]

    def _show(self, new: str) -> None:
        text, stops = self._held + new, self.options.stop
        if found := [text.index(stop) for stop in stops if stop in text]:
            self.text, self._held, self.finish_reason = self.text + text[: min(found)], "", "stop"
            return
        risky = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops))
        safe = next(risky, len(text))
        self.text, self._held = self.text + text[:safe], text[safe:]
