"""Answers in OpenAI's two formats, whole or as a stream of events."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from gptjax.server.bodies import Body, ChatBody
from gptjax.server.choice import Choice, Piece, Scored
from gptjax.server.refusal import Refusal

Json = dict[str, Any]


class Reply:
    def __init__(self, body: Body, model: str, choices: list[Choice]) -> None:
        self._body, self._choices, self._is_chat = body, choices, isinstance(body, ChatBody)
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self, pieces: AsyncIterator[Piece]) -> Json:
        parts: list[list[Piece]] = [[] for _ in self._choices]
        async for piece in pieces:
            parts[piece.choice].append(piece)
        joined = (
            own[-1]._replace(
                text="".join(piece.text for piece in own),
                scored=[token for piece in own for token in piece.scored],
            )
            for own in parts
        )
        return self._head | {"choices": [*map(self._choice, joined)], "usage": self._usage()}

    async def events(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[str]:
        counts = self._body.stream_options.include_usage
        head = self._head | {"usage": None} if counts else self._head
        # The openai client's stream helper needs each choice opened in order, with no token.
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        for index in range(len(self._choices) if self._is_chat else 0):
            yield _event(head | {"choices": [{"index": index, **opening, "finish_reason": None}]})
        try:
            async for piece in pieces:
                yield _event(head | {"choices": [self._choice(piece)]})
        except Refusal as refusal:  # Too late for a status.
            yield _event(refusal.body())
            return
        if counts:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, piece: Piece) -> Json:
        content: Json = {"text": piece.text}
        if self._is_chat:
            said = {"content": piece.text}
            content = (
                {"delta": said} if self._body.stream else {"message": {"role": "assistant", **said}}
            )
        logprobs = None
        if self._choices[piece.choice].top is not None:
            logprobs = (_chat_logprobs if self._is_chat else _text_logprobs)(piece.scored)
        ending = {"logprobs": logprobs, "finish_reason": piece.finish_reason}
        return {"index": piece.choice} | content | ending

    def _usage(self) -> Json:
        read = sum(choice.prompt_tokens for choice in self._choices[:: self._body.n])
        written = sum(choice.row.generated for choice in self._choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _text_logprobs(scored: list[Scored]) -> Json:
    def alternatives(x: Scored) -> Json | None:
        """The token itself is always among them."""
        pairs = [*x.top, (x.token, x.log_p)]
        # Backwards, so that of two tokens with one spelling the likelier counts.
        values = {_spelled(token): log_p for token, log_p in pairs[::-1]}
        return None if x.log_p is None else {_spelled(t): values[_spelled(t)] for t, _ in pairs}

    return {
        "tokens": [_spelled(x.token) for x in scored],
        "token_logprobs": [x.log_p for x in scored],
        "top_logprobs": [*map(alternatives, scored)],
        "text_offset": [x.offset for x in scored],
    }


def _chat_logprobs(scored: list[Scored]) -> Json:
    def entry(token: bytes, log_p: float | None) -> Json:
        return {"token": _spelled(token), "logprob": log_p, "bytes": [*token]}

    content = [
        entry(x.token, x.log_p) | {"top_logprobs": [entry(*other) for other in x.top]}
        for x in scored
    ]
    return {"content": content, "refusal": None}


def _spelled(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:  # Part of a character.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"  # As ASCII: some clients split lines at U+2028.
