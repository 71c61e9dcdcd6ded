"""A trained model with its tokenizer: text in, text out."""

import collections
import copy
import dataclasses
import functools
import itertools
import json
import logging
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from gptjax.activations import Edit, capture, edited
from gptjax.architectures import Model
from gptjax.compiling import keep_compiled_programs
from gptjax.config import MeshConfig
from gptjax.conversation import Conversation
from gptjax.data.chats import read_messages
from gptjax.devices import choose_mesh
from gptjax.errors import UserError, require
from gptjax.generation.continuation import Continuation, FinishReason
from gptjax.generation.decoder import Decoder, Memory
from gptjax.generation.sampling import Options
from gptjax.mesh import WHOLE, make_mesh
from gptjax.model import GPT
from gptjax.precision import Precision, compute_dtype
from gptjax.saved_model import SavedModel
from gptjax.scoring.scorer import Scorer
from gptjax.sharding import sharding_of
from gptjax.tokenizer import Tokenizer
from gptjax.tokenizer.template import ChatTemplate, Message
from gptjax.weights import Quantize, Weights, arrange

MAX_ROWS = 32  # More prompts than this take turns, which bounds the cache's memory.
DEFAULT_SCORING_CONTEXT = 2048  # Attention's memory grows with the square of this.

Prompt = str | Sequence[Message]
"""Text to continue, or a chat to answer."""
Ids = Sequence[int]

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Completion:
    prompt: str
    """Of a chat, the last message."""
    text: str
    """The continuation alone."""
    tokens: int
    """How many were generated, not counting end-of-text."""
    finish_reason: FinishReason | None
    """stop: end-of-text or a stop string. length: max_new_tokens. None: not finished."""
    tokens_per_s: float
    """Of all the rows in its batch together, leaving out compilation."""


class LanguageModel:
    def __init__(
        self,
        model: Model,
        params: Any,
        tokenizer: Tokenizer,
        source: SavedModel | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        """`params` lie on `mesh`. Without one, one device generates, and all of them score."""
        self.model, self.tokenizer, self.source, self._mesh = model, tokenizer, source, mesh
        self._weights = Weights(params)
        self.decoder = Decoder(model, tokenizer.vocab_size, mesh)

    @property
    def params(self) -> Any:
        return self._weights.plain()

    @params.setter
    def params(self, params: Any) -> None:
        self._weights = Weights(params)

    @property
    def arranged_params(self) -> Any:
        """In the form that the model reads fastest."""
        return self._weights.arranged() if isinstance(self.model, GPT) else self.params

    @property
    def gpt(self) -> GPT:
        """The model, for what only a GPT can do."""
        if not isinstance(self.model, GPT):
            raise UserError("Only a GPT has activations to capture, replace or inspect.")
        return self.model

    @overload
    def generate(self, prompts: str, **options: Any) -> str: ...
    @overload
    def generate(self, prompts: Sequence[Prompt], **options: Any) -> list[str]: ...
    def generate(self, prompts: str | Sequence[Prompt], **options: Any) -> str | list[str]:
        """The continuation of a prompt, or of each in a list. For `options`, see `Options`."""
        if isinstance(prompts, str):
            return self.generate([prompts], **options)[0]
        batches = self.complete(prompts, Options.of(options))
        return [c.text for batch in batches if all(c.finish_reason for c in batch) for c in batch]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """The continuation in pieces, as it is made."""
        shown = 0
        for (completion,) in self.complete([prompt], Options.of(options)):
            if piece := completion.text[shown:]:
                yield piece
            shown = len(completion.text)

    def chat(self, messages: str | Sequence[Message], **options: Any) -> str:
        """The answer to a message from the user, or to a list with `role` and `content`."""
        return self.generate(
            [[{"role": "user", "content": messages}] if isinstance(messages, str) else messages],
            **options,
        )[0]

    def conversation(self, system: str | None = None) -> Conversation:
        return Conversation(self, system)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        if not self.tokenizer.chat_template:
            log.warning("This model has no chat template, so it may never have learned to answer.")
        return ChatTemplate(self.tokenizer)

    def complete(
        self, prompts: Sequence[Prompt], options: Options, memory: Memory | None = None
    ) -> Iterator[list[Completion]]:
        """One batch of prompts after another: its state every few tokens, and once when done."""
        prompts = [*map(checked, prompts)]
        shown = [p if isinstance(p, str) else p[-1]["content"] for p in prompts]
        rows = self.continuations(prompts, options)
        context, has_said = self.model.config.context, False
        for first in range(0, len(rows), MAX_ROWS):
            batch, texts = rows[first : first + MAX_ROWS], shown[first : first + MAX_ROWS]
            for seconds in self.decoder.extend(self.arranged_params, batch, options, memory):
                # The last token drawn is never read, so one more than the context still fits.
                if not has_said and any(len(row.tokens) > context + 1 for row in batch):
                    log.warning(f"The text is longer than {context} tokens, so the window slides.")
                    has_said = True
                speed = round(sum(row.generated for row in batch) / seconds, 1) if seconds else 0
                yield [
                    Completion(prompt, row.text, row.generated, row.finish_reason, speed)
                    for prompt, row in zip(texts, batch, strict=True)
                ]

    def capture(self, prompt: Prompt, *names: str) -> tuple[Any, dict[str, Any]]:
        """A prompt's logits, and its activations whose names match: see `activations.capture`."""
        tokens = np.array([self.prompt_ids(checked(prompt))])
        return capture(self.gpt, self.arranged_params, tokens, *names)

    def edited(self, edits: Mapping[str, Edit]) -> LanguageModel:
        """One that shares these weights, with activations replaced in all that it does."""
        changed = copy.copy(self)
        changed.model = edited(self.gpt, edits)
        changed.decoder = Decoder(changed.model, self.tokenizer.vocab_size, self._mesh)
        return changed

    def scorer(self, context: int | None = None) -> Scorer:
        """For the probability of given tokens, on all the devices."""
        most = self.model.config.context
        context = context or min(most, DEFAULT_SCORING_CONTEXT)
        require(context <= most, f"context={context} is more than the model's {most}.")
        params, mesh = self.arranged_params, self._mesh
        if mesh is None:
            mesh = make_mesh(jax.local_devices())
            params = jax.device_put(params, NamedSharding(mesh, WHOLE))
        return Scorer(self.model, params, mesh, context)

    def prompt_ids(self, prompt: Prompt | Ids) -> list[int]:
        """What the model reads."""
        if isinstance(prompt, str):
            try:
                prompt.encode()
            except UnicodeEncodeError as error:
                raise UserError(f"The prompt {prompt[:40]!a} is not valid Unicode.") from error
            return self.tokenizer.as_prompt(self.tokenizer.encode(prompt))
        listed: list[Any] = [*prompt]
        return self.template.prompt_ids(listed) if _is_chat(prompt) else listed

    def continuations(
        self, prompts: Sequence[Prompt | Ids], options: Options
    ) -> list[Continuation]:
        """A row's random numbers come from the seed and its prompt, not its place in the batch."""
        entropy, context = np.random.SeedSequence(options.seed).entropy, self.model.config.context
        repeats: collections.Counter[str] = collections.Counter()
        rows = []
        for prompt, copies in itertools.groupby(prompts):
            ids, tokenizer, own = self.prompt_ids(prompt), self.tokenizer, options
            if _is_chat(prompt):
                require(
                    len(ids) <= context,
                    f"That makes a prompt of {len(ids):,} tokens, and the model reads at most "
                    f"{context:,}.",
                )
                # An answer ends with the context. A sliding window would lose the question.
                most = min(options.max_new_tokens, context + 1 - len(ids))
                tokenizer = self.template.tokenizer
                own = dataclasses.replace(options, max_new_tokens=most)
            text = prompt if isinstance(prompt, str) else json.dumps(prompt)
            digest = zlib.crc32(text.encode())
            for _ in copies:
                seed = np.random.SeedSequence(entropy, spawn_key=(digest, repeats[text]))
                repeats[text] += 1
                rows.append(Continuation(tokenizer, ids, own, seed.generate_state(2, np.uint64)))
        return rows


def _is_chat(prompt: Prompt | Ids) -> bool:
    return not isinstance(prompt, str) and isinstance(prompt[0], dict)


def checked(prompt: Any) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    require(isinstance(prompt, list | tuple), "A prompt is a string, or a list of messages.")
    chat = read_messages([*prompt], "the chat", "user")
    require(chat and chat[-1]["role"] == "user", "A chat to answer must end with the user's turn.")
    return chat


def load(
    model: str | Path | None = None,
    precision: Precision = "float32",
    checkpoint: int | str = "best",
    quantize: Quantize = None,
    mesh: MeshConfig | None = None,
    architecture: str | None = None,
) -> LanguageModel:
    """Open a run, a Hugging Face directory or a Hub model; by default the newest run under runs/.

    For a run, `checkpoint` is "best" (the lowest validation loss), "latest", or a step.
    With `quantize="int8"`, the matrices take one byte for each weight.
    With a `mesh`, the model and the rows are split over this machine's devices.
    A run of your own module needs its `architecture`, FILE.py:CLASS.
    """
    keep_compiled_programs()
    device = jax.local_devices()[0]
    dtype = compute_dtype(precision, device)
    require(quantize in ("int8", None), f"quantize is {quantize!r}; use 'int8' or None.")
    saved = dataclasses.replace(SavedModel.find(model, checkpoint), own_module=architecture)
    if quantize:
        saved.require_gpt("quantised")
    module = saved.model(dtype)
    require(
        not saved.is_reward_model,
        f"{saved.name} is a reward model, which scores answers and cannot write them. Use it as "
        "--grpo.reward_model, or open it with gptjax.load_reward.",
    )
    grid = None
    if mesh and mesh != MeshConfig():
        grid = choose_mesh(mesh, saved.config, jax.local_devices())

    def place(path: str, x: Any) -> Any:
        if not isinstance(module, GPT):
            return x
        x = np.asarray(x).astype(dtype if x.ndim > 1 and not quantize else np.float32, copy=False)
        if grid:  # Split first. Arranging keeps each part where it is.
            return arrange(path, jax.device_put(x, sharding_of(path, x.shape, grid)), quantize)
        return jax.device_put(arrange(path, x, quantize), device)

    params = saved.params(place, grid or make_mesh([device]))
    return LanguageModel(module, params, saved.tokenizer, saved, grid)
