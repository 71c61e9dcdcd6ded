"""From a request's body to the rows that answer it."""

import dataclasses
from typing import Any

from gptjax.data.chats import read_messages
from gptjax.errors import require
from gptjax.generation.sampling import Options
from gptjax.language_model import LanguageModel
from gptjax.server.bodies import MAX_CHOICES, Body, ChatBody, CompletionBody
from gptjax.server.choice import Choice, Speller
from gptjax.server.refusal import Refusal

COMPLETION_TOKENS = 16  # OpenAI's default.
MOST_CHARACTERS_PER_TOKEN = 64  # A prompt longer than this allows is refused without being encoded.


class Chooser:
    def __init__(self, lm: LanguageModel, context: int) -> None:
        self._lm, self._context, self._speller = lm, context, Speller(lm.tokenizer)

    def complete(self, body: CompletionBody) -> list[Choice]:
        count, tokenizer = len(body.prompt) * body.n, self._lm.tokenizer
        if count > MAX_CHOICES:
            raise Refusal(400, f"That is {count:,} answers; the most is {MAX_CHOICES}.", "n")
        choices: list[Choice] = []
        for prompt in body.prompt:
            self._require_plausible(len(prompt), "prompt")
            if isinstance(prompt, str):
                text, first = prompt, len(tokenizer.prefix_ids) if prompt else self._context
            else:
                text, first = tokenizer.decode(prompt), 0
            most = self._room(prompt, body.max_tokens, COMPLETION_TOKENS, "prompt")
            for row in self._lm.continuations([prompt] * body.n, _options(body, most)):
                echo = first if body.echo else None
                choices.append(Choice(len(choices), row, self._speller, text, echo, body.logprobs))
        return choices

    def chat(self, body: ChatBody) -> list[Choice]:
        limits = {body.max_tokens, body.max_completion_tokens} - {None}
        require(len(limits) < 2, "Pass either max_tokens or max_completion_tokens, not both.")
        require(body.logprobs or not body.top_logprobs, "top_logprobs needs logprobs: true.")
        messages = read_messages([m.model_dump() for m in body.messages], "messages", "user")
        if messages[-1]["role"] != "user":
            raise Refusal(400, "The last message must be the user's.", "messages")
        self._require_plausible(sum(len(message["content"]) for message in messages), "messages")
        most = self._room(messages, next(iter(limits), None), self._context, "messages")
        rows = self._lm.continuations([messages] * body.n, _options(body, most))
        top = body.top_logprobs if body.logprobs else None
        return [Choice(i, row, self._speller, top=top) for i, row in enumerate(rows)]

    def _require_plausible(self, length: int, param: str) -> None:
        if length > self._context * MOST_CHARACTERS_PER_TOKEN:
            raise self._too_long("the prompt is far longer", param)

    def _room(self, prompt: Any, wanted: int | None, usual: int, param: str) -> int:
        """How many tokens to generate at most."""
        used = len(self._lm.prompt_ids(prompt))
        most = max(1, min(usual, self._context - used)) if wanted is None else wanted
        if used + most > self._context:
            raise self._too_long(f"the prompt has {used:,} and its answer needs {most:,}", param)
        return most

    def _too_long(self, cause: str, param: str) -> Refusal:
        message = f"The maximum context length is {self._context:,} tokens, but {cause}."
        if self._context < self._lm.model.config.context:
            message += " Starting the server with a larger --context allows more."
        return Refusal(400, message, param, "context_length_exceeded")


def _options(body: Body, max_new_tokens: int) -> Options:
    shared = {field.name for field in dataclasses.fields(Options)}
    seed = body.seed and body.seed % 2**64
    return Options.of(
        body.model_dump(include=shared) | {"max_new_tokens": max_new_tokens, "seed": seed}
    )
