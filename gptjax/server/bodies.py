"""What a request may say. Whatever is not listed here is refused."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from gptjax.generation.ranking import MOST_RANKED
from gptjax.server.refusal import Refusal

MAX_CHOICES = 128
MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256

# Clients send these by habit. With such a value, each asks for nothing.
NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "best_of": 1,
    "suffix": "",
    "tools": [],
    "tool_calls": [],
    "tool_choice": "none",
    "annotations": [],
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "store": False,
    "include_obfuscation": False,
}

Count = Annotated[int, Field(ge=0, lt=2**31)]
Ranked = Annotated[int, Field(ge=0, le=MOST_RANKED)]
Share = Annotated[float, Field(ge=0, le=1)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {k: v for k, v in fields.items() if v is not None and v != NEUTRAL.get(k)}


class StreamOptions(Strict):
    include_usage: bool = False


class Body(Strict):
    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Share = 1.0
    top_k: Count = 0
    min_p: Share = 0.0
    repetition_penalty: float = 1.0
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS)] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""
    """A label for the caller's own use, with no bearing on the answer."""

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _stops(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def read(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content)
        except pydantic.ValidationError as error:
            raise _refusal(error.errors(include_input=False, include_url=False)) from None


class CompletionBody(Body):
    prompt: Annotated[
        list[str | Annotated[list[int], Field(min_length=1, fail_fast=True)]],
        Field(max_length=MAX_CHOICES, fail_fast=True),
    ] = [""]
    echo: bool = False
    logprobs: Ranked | None = None

    @pydantic.field_validator("prompt", mode="before")
    @classmethod
    def _prompts(cls, prompt: Any) -> Any:
        is_several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return prompt if is_several else [prompt]


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], Field(fail_fast=True)]

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Ranked = 0


def _refusal(problems: list[Any]) -> Refusal:
    """Of the first problem."""
    kind, place, cause = (problems[0][key] for key in ("type", "loc", "msg"))
    if not place:
        return Refusal(400, f"The body must be a JSON object. {cause}.", code="invalid_json")
    if place[0] == "prompt" and len(place) > 1:
        place, cause = place[:1], "Give a string, a list of token ids, or a list of either"
    param = "".join(f"[{x}]" if isinstance(x, int) else f".{x[:80]}" for x in place)[1:]
    if kind != "extra_forbidden":
        return Refusal(400, f"{param}: {cause}.", param, "invalid_value")
    return Refusal(
        400, f"gptjax cannot honour {param}. Leave it out.", param, "unsupported_parameter"
    )
