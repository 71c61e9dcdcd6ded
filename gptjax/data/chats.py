"""What a record says, in any of the usual layouts: a chat, a pair of answers, or a prompt."""

from typing import Any

from gptjax.data.tables import find_field
from gptjax.errors import UserError, require
from gptjax.tokenizer.template import Message

LISTS = "messages", "conversations", "conversation"
PROMPTS = "prompt", "instruction", "question"
ANSWERS = "completion", "output", "response", "answer", "chosen"
FIELDS = *LISTS, *PROMPTS, "chosen"
"""Every record has one of these."""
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
    if field and not (messages and messages[-1]["role"] == "assistant"):
        answer = read_messages(find_field(record, field), field, "assistant")
        messages = answer if _is_whole_chat(answer) else messages + answer
    require(
        any(message["role"] == "assistant" for message in messages),
        f"there is no answer. Give an assistant's turn, or one of {', '.join(ANSWERS[:2])}.",
    )
    return _with_a_prompt(messages, record)


def pair(record: Record) -> tuple[list[Message], list[Message]]:
    """The chat with the chosen answer, and the same with the rejected one."""
    chats = []
    for field in ("chosen", "rejected"):
        require(_first(record, [field]), f"there is no field {field}. {_listed(record)}")
        answer = read_messages(find_field(record, field), field, "assistant")
        require(answer and answer[-1]["role"] == "assistant", f"{field} must end with an answer.")
        chats.append(
            _with_a_prompt(answer if _is_whole_chat(answer) else prompt(record) + answer, record)
        )
    require(
        chats[0][:-1] == chats[1][:-1], "chosen and rejected may differ only in their last turn."
    )
    return chats[0], chats[1]


def prompt(record: Record) -> list[Message]:
    """Up to the last thing that the user says."""
    messages = _opening(record)
    if not messages and _first(record, ["chosen"]):
        messages = read_messages(find_field(record, "chosen"), "chosen", "assistant")
    messages = _with_a_prompt(messages, record)
    while messages[-1]["role"] != "user":
        messages.pop()
    return messages


def read_messages(value: Any, field: str, role: str) -> list[Message]:
    """A list of messages, or one, or just the text of one that has `role`."""
    if not isinstance(value, list | dict):
        return [{"role": role, "content": _text(value, field)}]
    listed = value if isinstance(value, list) else [value]
    require(len(listed) <= MAX_MESSAGES, f"{field} has over {MAX_MESSAGES:,} messages.")
    return [_message(each, f"message {i} of {field}") for i, each in enumerate(listed, 1)]


def _opening(record: Record) -> list[Message]:
    """All but the fields that hold an answer."""
    messages = []
    if field := _first(record, LISTS + PROMPTS):
        value = find_field(record, field)
        require(
            field in PROMPTS or isinstance(value, list | None),
            f"{field} must be a list of messages, not {_kind(value)}.",
        )
        messages = read_messages(value, field, "user")
        if field in PROMPTS and not isinstance(value, list | dict):
            extra = _first(record, ["input", "context"])
            parts = messages[0]["content"], _text(extra and find_field(record, extra), f"{extra}")
            messages[0]["content"] = "\n\n".join(part for part in parts if part.strip())
            messages = _history(record) + messages
    return messages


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
    require(not value.get("tool_calls"), f"{name} calls a tool, which is not supported.")
    if not (role and content):
        raise UserError(f"{name} needs role and content, or from and value. {_listed(value)}")
    speaker, text = str(find_field(value, role)), find_field(value, content)
    known = ROLES.get(speaker.strip().lower())
    require(known, f"{name} has the role {speaker[:40]!r}. Use system, user or assistant.")
    if isinstance(text, list) and all(isinstance(p, dict) and "text" in p for p in text):
        text = "".join(_text(part["text"], name) for part in text)
    message: Message = {"role": known, "content": _text(text, f"the content of {name}")}
    if value.get("reasoning_content"):
        message["reasoning_content"] = _text(value["reasoning_content"], name)
    if str(value.get("weight")) in ("0", "0.0"):  # OpenAI's mark for a turn not to learn from.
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


def _is_whole_chat(messages: list[Message]) -> bool:
    return bool(messages) and messages[0]["role"] != "assistant"


def _with_a_prompt(messages: list[Message], record: Record) -> list[Message]:
    """And with the record's system message, if it has one apart."""
    if not any(message["role"] == "user" for message in messages):
        raise UserError(
            "there is no prompt. Give a user's turn in messages or conversations, or a prompt or "
            f"instruction. {_listed(record)}"
        )
    system = _text(find_field(record, "system"), "system")
    is_new = system.strip() and messages[0]["role"] != "system"
    return [{"role": "system", "content": system}, *messages] if is_new else messages


def _listed(record: Record) -> str:
    return f"Its fields are: {', '.join(repr(key[:40]) for key in [*record][:30]) or 'none'}."


def _kind(value: Any) -> str:
    kinds = {str: "text", dict: "an object", list: "a list", bool: "true or false"}
    return next((name for kind, name in kinds.items() if isinstance(value, kind)), repr(value)[:40])
