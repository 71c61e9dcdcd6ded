"""What a record says, in any of the usual layouts: a chat, a pair of answers, or a prompt."""

import re
from typing import Any

from gptjax.data.tables import find_field
from gptjax.errors import UserError, require
from gptjax.tokenizer.template import Message

LISTS = "messages", "conversations", "conversation"
PROMPTS = "instruction", "prompt", "question", "input"
INPUTS = "context", "question", "input"
ANSWERS = "completion", "output", "response", "answer", "chosen"
SYSTEMS = "system", "system_prompt"
FIELDS = *LISTS, *PROMPTS, "chosen"
"""Every record has one of these."""
KNOWN = {*FIELDS, *INPUTS, *ANSWERS, *SYSTEMS, "rejected", "history", "label"}
UNSUPPORTED = "tool_calls", "function_call", "image", "images"
SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # As in Anthropic's hh-rlhf.
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot"], "assistant"),
}
MAX_MESSAGES = 2000

Record = dict[str, Any]


def conversation(record: Record) -> list[Message]:
    """A prompt and its answer, or many of them."""
    field, messages = _first(record, ANSWERS), _opening(record)
    is_whole = _first(record, LISTS + PROMPTS) in LISTS and _ends_with(messages, "assistant")
    if field and not is_whole:
        messages = _answered(messages, record, field)
    require(
        any(message["role"] == "assistant" for message in messages),
        f"there is no answer. Give an assistant's turn, or an output. {_listed(record)}",
    )
    if find_field(record, "label") is False:  # TRL's mark for a bad answer.
        messages[-1]["weight"] = 0
    return _with_a_prompt(messages, record)


def pair(record: Record) -> tuple[list[Message], list[Message]]:
    """The chat with the chosen answer, and the same with the rejected one."""
    opening, chats = _opening(record), []
    if _first(record, LISTS + PROMPTS) in LISTS and _ends_with(opening, "assistant"):
        opening.pop()
    for field in ("chosen", "rejected"):
        require(_first(record, [field]), f"there is no field {field}. {_listed(record)}")
        chats.append(_with_a_prompt(_answered(opening, record, field), record))
        require(_ends_with(chats[-1], "assistant"), f"{field} must end with an answer.")
    require(
        chats[0][:-1] == chats[1][:-1], "chosen and rejected may differ only in their last turn."
    )
    return chats[0], chats[1]


def prompt(record: Record) -> list[Message]:
    """Up to the last thing that the user says."""
    messages = _opening(record)
    if not messages:
        messages = _answered(messages, record, "chosen")
    messages = _with_a_prompt(messages, record)
    while messages[-1]["role"] != "user":
        messages.pop()
    return messages


def unread_fields(record: Record) -> list[str]:
    return [key[:40] for key in record if key.strip().casefold() not in {*KNOWN, ""}]


def read_messages(value: Any, field: str, role: str) -> list[Message]:
    """A list of messages, or one, or just the text of one that has `role`."""
    if not isinstance(value, list | dict):
        return [{"role": role, "content": _text(value, field)}]
    listed = value if isinstance(value, list) else [value]
    require(len(listed) <= MAX_MESSAGES, f"{field} has over {MAX_MESSAGES:,} messages.")
    return [_message(each, f"message {i} of {field}") for i, each in enumerate(listed, 1)]


def _opening(record: Record) -> list[Message]:
    """All but the fields that hold an answer."""
    _require_text_only(record, "it")
    field = _first(record, LISTS + PROMPTS)
    if not field:
        return []
    value = find_field(record, field)
    if field in LISTS or isinstance(value, list | dict):
        require(
            field in PROMPTS or isinstance(value, list),
            f"{field} must be a list of messages, not {_kind(value)}.",
        )
        return read_messages(value, field, "user")
    main = _text(value, field)
    more = [_text(find_field(record, name), name) for name in INPUTS if name != field]
    # A prompt has often been made from the other fields.
    more = [text for text in more if field == "instruction" or text not in main]
    content = "\n\n".join(text for text in (main, *more) if text.strip())
    return [*_history(record), {"role": "user", "content": content}]


def _answered(opening: list[Message], record: Record, field: str) -> list[Message]:
    """The field may hold an answer, or further turns, or the whole chat from its start."""
    value = find_field(record, field)
    if not opening and isinstance(value, str) and SPEAKER.match(value):
        _, *parts = SPEAKER.split(value)
        value = [{"role": r, "content": c} for r, c in zip(parts[::2], parts[1::2], strict=True)]
    answer = read_messages(value, field, "assistant")
    if _ends_with(answer[:1], "assistant"):
        require(
            not _ends_with(opening, "assistant"),
            f"the prompt ends with the assistant's words. Move them to the start of {field}.",
        )
        return opening + answer
    asked = [[m for m in each if m["role"] == "user"][:1] for each in (opening, answer)]
    if _ends_with(opening, "user") or asked[0] == asked[1]:
        has_system = any(message["role"] == "system" for message in answer)
        opening = [m for m in opening if m["role"] == "system" and not has_system]
    return opening + answer


def _require_text_only(value: Record, name: str) -> None:
    for field in UNSUPPORTED:
        require(not value.get(field), f"{name} has {field}. Tools and images are not supported.")


def _history(record: Record) -> list[Message]:
    turns = find_field(record, "history") or []
    require(
        isinstance(turns, list) and all(isinstance(t, list) and len(t) == 2 for t in turns),
        "history must be a list of [prompt, answer] pairs.",
    )
    require(len(turns) <= MAX_MESSAGES // 2, f"history has over {MAX_MESSAGES:,} messages.")
    return [
        {"role": role, "content": _text(text, "history")}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def _message(value: Any, name: str) -> Message:
    require(isinstance(value, dict), f"{name} must have a role and content, but is {_kind(value)}.")
    role, content = _first(value, ["role", "from"]), _first(value, ["content", "value"])
    _require_text_only(value, name)
    if not (role and content):
        raise UserError(f"{name} needs role and content, or from and value. {_listed(value)}")
    speaker, text = str(find_field(value, role)), find_field(value, content)
    known = ROLES.get(speaker.strip().lower())
    require(known, f"{name} has the role {speaker[:40]!r}. Use system, user or assistant.")
    if isinstance(text, list) and all(_is_text_part(part) for part in text):
        text = "".join(_text(part["text"], name) for part in text)
    message: Message = {"role": known, "content": _text(text, f"the content of {name}")}
    if value.get("reasoning_content"):
        message["reasoning_content"] = _text(value["reasoning_content"], name)
    # OpenAI's mark for a turn not to learn from.
    if str(value.get("weight")) in ("0", "0.0", "False"):
        message["weight"] = 0
    return message


def _text(value: Any, name: str) -> str:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    require(isinstance(value, str | None) or is_number, f"{name} must be text, not {_kind(value)}.")
    text = "" if value is None else str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{name} holds {text[error.start]!a}, half of a character.") from error
    return text


def _first(record: Record, fields: Any) -> str | None:
    """Of these fields, the first that holds something; or else the first that is there at all."""
    present = {key.strip().casefold() for key in record}
    found = [field for field in fields if field in present]
    return next((f for f in found if find_field(record, f)), found[0] if found else None)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and "text" in part and "text" in str(part.get("type", "text"))


def _ends_with(messages: list[Message], role: str) -> bool:
    return bool(messages) and messages[-1]["role"] == role


def _with_a_prompt(messages: list[Message], record: Record) -> list[Message]:
    """And with the record's system message, if it has one apart."""
    if not any(message["role"] == "user" for message in messages):
        raise UserError(
            "there is no prompt. Give a user's turn in messages or conversations, or a prompt or "
            f"instruction. {_listed(record)}"
        )
    system = _text(find_field(record, _first(record, SYSTEMS) or "system"), "system")
    is_new = system.strip() and messages[0]["role"] != "system"
    return [{"role": "system", "content": system}, *messages] if is_new else messages


def _listed(record: Record) -> str:
    return f"Its fields are: {', '.join(repr(key[:40]) for key in [*record][:30]) or 'none'}."


def _kind(value: Any) -> str:
    kinds = {str: "text", dict: "an object", list: "a list", bool: "true or false"}
    return next((name for kind, name in kinds.items() if isinstance(value, kind)), repr(value)[:40])
