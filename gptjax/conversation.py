"""A chat that keeps its history, and the KV cache of what the model has already read."""

import bisect
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gptjax.data.chats import read_messages
from gptjax.generation.decoder import Memory
from gptjax.generation.sampling import Options
from gptjax.tokenizer.template import Message

if TYPE_CHECKING:
    from gptjax.language_model import LanguageModel

log = logging.getLogger(__name__)


class Conversation:
    def __init__(self, lm: LanguageModel, system: str | None = None) -> None:
        self._lm, self._memory = lm, Memory()
        self._system = read_messages(system, "system", "system") if system else []
        self.messages: list[Message] = []
        """The user's turns and the model's. They may be changed between turns."""
        self._forgotten: list[Message] = []

    def say(self, text: str, **options: Any) -> str:
        """The model's answer. For `options`, see `Options`."""
        return "".join(self.stream(text, **options))

    def stream(self, text: str, **options: Any) -> Iterator[str]:
        """The answer in pieces. If it is abandoned, the history keeps what there was of it."""
        settings = Options.of(options)
        turns = self.messages + read_messages(text, "The message", "user")
        first = self._first_seen(turns, settings.max_new_tokens)
        chat = self._system + turns[first:]
        answer = {"role": "assistant", "content": ""}
        for (completion,) in self._lm.complete([chat], settings, self._memory):
            piece, answer["content"] = completion.text[len(answer["content"]) :], completion.text
            if first > len(self._forgotten):
                log.warning(f"The context is full, so the model no longer sees {first} messages.")
            self.messages, self._forgotten = [*turns, answer], turns[:first]
            if piece:
                yield piece

    def _first_seen(self, turns: list[Message], max_new_tokens: int) -> int:
        """Forgets down to half the context, so that the cache then serves several more turns."""
        context, first = self._lm.model.config.context, len(self._forgotten)
        first = first if self.messages[:first] == self._forgotten else 0

        def length(first: int) -> int:
            return len(self._lm.template.prompt_ids(self._system + turns[first:]))

        if length(first) <= context - min(max_new_tokens, context // 3):
            return first
        later = [i for i in range(first, len(turns)) if turns[i]["role"] == "user"]
        return later[bisect.bisect_left(later[:-1], True, key=lambda i: length(i) <= context // 2)]
