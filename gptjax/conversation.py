"""A chat that keeps its history, and the KV cache of what the model has already read."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gptjax.data.chats import read_messages
from gptjax.errors import require
from gptjax.generation.decoder import Memory
from gptjax.generation.sampling import Options
from gptjax.tokenizer.template import Message

if TYPE_CHECKING:
    from gptjax.language_model import LanguageModel

log = logging.getLogger(__name__)


class Conversation:
    def __init__(self, lm: "LanguageModel", system: str | None = None) -> None:
        self._lm, self._memory = lm, Memory()
        self._system = read_messages(system, "system", "system") if system else []
        self.messages: list[Message] = []
        """The user's turns and the model's. They may be changed between turns."""
        self._forgotten = 0

    def say(self, text: str, **options: Any) -> str:
        """The model's answer. For `options`, see `Options`."""
        return "".join(self.stream(text, **options))

    def stream(self, text: str, **options: Any) -> Iterator[str]:
        """The answer in pieces. If it is abandoned, the history keeps what there was of it."""
        settings = Options.of(options)
        turns = self.messages + read_messages(text, "The message", "user")
        chat = self._what_fits(turns, settings.max_new_tokens)
        answer = {"role": "assistant", "content": ""}
        for (completion,) in self._lm.complete([chat], settings, self._memory):
            piece, answer["content"] = completion.text[len(answer["content"]) :], completion.text
            self.messages = [*turns, answer]
            if piece:
                yield piece

    def _what_fits(self, turns: list[Message], max_new_tokens: int) -> list[Message]:
        """Forgets down to half the context, so that the cache then serves several more turns."""
        context = self._lm.model.config.context
        first = self._forgotten if self._forgotten < len(turns) else 0

        def length(first: int) -> int:
            return len(self._lm.template.prompt_ids(self._system + turns[first:]))

        if length(first) > context - min(max_new_tokens, context // 4):
            later = [i for i in range(first, len(turns)) if turns[i]["role"] == "user"]
            first = next((i for i in later if length(i) <= context // 2), later[-1])
            require(
                length(first) <= context,
                f"That message makes a prompt of {length(first):,} tokens, and the model reads at "
                f"most {context:,}.",
            )
            if first > self._forgotten:
                log.warning(
                    f"The model no longer sees the first {first} messages: its context is full."
                )
        self._forgotten = first
        return self._system + turns[first:]
