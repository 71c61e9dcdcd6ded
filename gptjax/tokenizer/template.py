"""From a chat's messages to token ids, by the model's own Jinja template or the built-in one."""

import copy
import datetime
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from gptjax.errors import UserError, first_line, require
from gptjax.tokenizer.formats import TEMPLATE_FILE, Tokenizer

Message = dict[str, Any]
"""With a `role` (system, user or assistant) and its `content`."""

# Plain words and end-of-text, so it needs no token that a base model has not been trained on.
BUILT_IN = (
    "{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
# While a template is rendered, a special token's name in a message stands as its id between two of
# these. They are half characters, which no valid text holds.
FENCE = "\ud800"
FENCED = re.compile(f"{FENCE}(\\d+){FENCE}")
REMEMBERED_CHARACTERS = 2**22


class Turn(NamedTuple):
    """As rendered."""

    prompt: str
    whole: str
    """The prompt, and then the answer."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, today: datetime.date | None = None) -> None:
        """Some templates tell the model the date."""
        specials = tokenizer.special_tokens
        self._ids = {token.name: token.id for token in specials}
        self._names = {token.id: token.name for token in specials}
        by_length = sorted(specials, key=lambda token: -len(token.name))
        self._special = re.compile(f"({'|'.join(re.escape(token.name) for token in by_length)})")
        self._strips = {token.name: token for token in specials}
        self._variables = {"eos_token": self._names[tokenizer.eot_id]} | tokenizer.named_tokens
        begin = "".join(self._names.get(i, "") for i in tokenizer.prefix_ids)
        source = tokenizer.chat_template or (begin and f"{{{{ {begin!r} }}}}") + BUILT_IN
        self._template = _compile(source, today)
        self._known: dict[str, list[int]] = {}
        self._known_characters = 0

        self.tokenizer = copy.copy(tokenizer)
        """With this template, and with the token that ends an answer among its `stop_ids`."""
        self.tokenizer.chat_template = source
        self.tokenizer.stop_ids = tuple(dict.fromkeys([*tokenizer.stop_ids, *self._answer_end()]))
        self.tokenizer.files = tokenizer.files | {TEMPLATE_FILE: source.encode()}
        if "generation_config.json" in tokenizer.files:
            ends = json.dumps({"eos_token_id": self.tokenizer.stop_ids})
            self.tokenizer.files["generation_config.json"] = ends.encode()

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """What the model reads before it answers."""
        return self.encode([self.render(messages, is_prompt=True)])[0]

    def render(self, messages: Sequence[Message], is_prompt: bool = False) -> str:
        """Only `encode` should read the result."""
        fenced = [{key: self._fenced(value) for key, value in m.items()} for m in messages]
        try:
            return self._template.render(
                messages=fenced,
                add_generation_prompt=is_prompt,
                tools=None,
                documents=None,
                **self._variables,
            )
        except Exception as error:  # A template is a program.
            raise UserError(f"The model's chat template failed: {first_line(error)}") from error

    def turn(self, messages: Sequence[Message]) -> Turn:
        """Of the last message, which is an answer."""
        turn = Turn(self.render(messages[:-1], is_prompt=True), self.render(messages))
        require(
            turn.whole.startswith(turn.prompt),
            "The model's chat template does not put this answer after its own prompt, so it cannot "
            f"be trained on. Give the model another {TEMPLATE_FILE}.",
        )
        return turn

    def is_intact(self, turn: Turn, answer: Message) -> bool:
        """Whether the template kept all of an answer but its spaces."""
        kept, said = turn.whole[len(turn.prompt) :], self._fenced(answer["content"])
        return "".join(said.split()) in "".join(kept.split())

    def encode_turns(self, turns: Sequence[Turn]) -> list[tuple[list[int], list[int]]]:
        """The very ids that `prompt_ids` gives, and those of the answer up to its end token."""
        encoded = self.encode([text for turn in turns for text in turn])
        stop_ids, pairs = self.tokenizer.stop_ids, []
        for turn, prompt, whole in zip(turns, encoded[::2], encoded[1::2], strict=True):
            answer = whole[len(prompt) :]
            if whole[: len(prompt)] != prompt:  # A token spans the join.
                answer = self.encode([turn.whole[len(turn.prompt) :]], is_start=False)[0]
            ends = [answer.index(i) + 1 for i in stop_ids if i in answer]
            pairs.append((prompt, answer[: min(ends)] if ends else [*answer, stop_ids[-1]]))
        return pairs

    def encode(self, rendered: Sequence[str], is_start: bool = True) -> list[list[int]]:
        """Text that recurs between special tokens, such as an earlier turn, is encoded once."""
        split = [self._split(text) for text in rendered]
        firsts = list({parts[0] for parts in split})
        if self._known_characters > REMEMBERED_CHARACTERS:
            self._known, self._known_characters = {}, 0
        other = self._known
        others = list({text for parts in split for text in parts[2::2] if text not in other})
        self._known_characters += sum(map(len, others))
        encode_first = self.tokenizer.encode_batch if is_start else self.tokenizer.encode_inner
        first = dict(zip(firsts, encode_first(self._unfenced(firsts)), strict=True))
        other.update(zip(others, self.tokenizer.encode_inner(self._unfenced(others)), strict=True))
        encoded = []
        for parts in split:
            encoded.append([*first[parts[0]]])
            for name, text in zip(parts[1::2], parts[2::2], strict=True):
                encoded[-1] += [self._ids[name], *other[text]]
        return encoded

    def _split(self, rendered: str) -> list[str]:
        """Text and special tokens by turns."""
        parts = self._special.split(rendered)
        for i in range(1, len(parts), 2):
            if self._strips[parts[i]].takes_space_before:
                parts[i - 1] = parts[i - 1].rstrip()
            if self._strips[parts[i]].takes_space_after:
                parts[i + 1] = parts[i + 1].lstrip()
        return parts

    def _fenced(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return self._special.sub(lambda name: f"{FENCE}{self._ids[name[0]]}{FENCE}", value)

    def _unfenced(self, texts: list[str]) -> list[str]:
        return [FENCED.sub(lambda number: self._names[int(number[1])], text) for text in texts]

    def _answer_end(self) -> list[int]:
        """A base model often has its family's template, but does not list this among its ends."""
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "PROBE"}]
        after = self._special.findall(self.render(probe).rpartition("PROBE")[2])
        return [self._ids[name] for name in after[:1]]


class _GenerationTag(jinja2.ext.Extension):
    """transformers' {% generation %} marks the answers, which `turn` finds without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _compile(source: str, today: datetime.date | None) -> jinja2.Template:
    """With the settings and functions that templates written for transformers expect."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    sandbox.globals["raise_exception"] = raise_exception
    sandbox.globals["strftime_now"] = lambda form: (today or datetime.datetime.now()).strftime(form)
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateError as error:
        raise UserError(f"The model's chat template is not valid: {first_line(error)}") from error
