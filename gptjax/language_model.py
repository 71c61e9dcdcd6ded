"""A trained model with its tokenizer: text in, text out."""

import collections
import dataclasses
import functools
import json
import logging
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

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
        model: GPT,
        params: Any,
        tokenizer: Tokenizer,
        source: SavedModel | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        """`params` lie on `mesh`. Without one, one device generates, and all of them score."""
        self.model, self.tokenizer, self.source, self._mesh = model, tokenizer, source, mesh
        self._weights = Weights(params)
        self._decoder = Decoder(model, tokenizer.vocab_size, mesh)

    @property
    def params(self) -> Any:
        return self._weights.plain()

    @params.setter
    def params(self, params: Any) -> None:
        self._weights = Weights(params)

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
        checked = [p if isinstance(p, str) else _chat(p) for p in prompts]
        shown = [p if isinstance(p, str) else p[-1]["content"] for p in checked]
        rows = self._continuations(checked, options)
        context, has_said = self.model.config.context, False
        for first in range(0, len(rows), MAX_ROWS):
            batch, texts = rows[first : first + MAX_ROWS], shown[first : first + MAX_ROWS]
            for seconds in self._decoder.extend(self._weights.arranged(), batch, options, memory):
                # The last token drawn is never read, so one more than the context still fits.
                if not has_said and any(len(row.tokens) > context + 1 for row in batch):
                    log.warning(f"The text is longer than {context} tokens, so the window slides.")
                    has_said = True
                speed = round(sum(row.generated for row in batch) / seconds, 1) if seconds else 0
                yield [
                    Completion(prompt, row.text, row.generated, row.finish_reason, speed)
                    for prompt, row in zip(texts, batch, strict=True)
                ]

    def scorer(self, context: int | None = None) -> Scorer:
        """For the probability of given tokens, on all the devices."""
        most = self.model.config.context
        context = context or min(most, DEFAULT_SCORING_CONTEXT)
        require(context <= most, f"context={context} is more than the model's {most}.")
        params, mesh = self._weights.arranged(), self._mesh
        if mesh is None:
            mesh = make_mesh(jax.local_devices())
            params = jax.device_put(params, NamedSharding(mesh, WHOLE))
        return Scorer(self.model, params, mesh, context)

    def _continuations(self, prompts: Sequence[Prompt], options: Options) -> list[Continuation]:
        """A row's random numbers come from the seed and its prompt, not its place in the batch."""
        entropy = np.random.SeedSequence(options.seed).entropy
        repeats: collections.Counter[str] = collections.Counter()
        rows = []
        for prompt in prompts:
            text = prompt if isinstance(prompt, str) else json.dumps(prompt)
            try:
                digest = zlib.crc32(text.encode())
            except UnicodeEncodeError as error:
                raise UserError(f"The prompt {text[:40]!a} is not valid Unicode.") from error
            seed = np.random.SeedSequence(entropy, spawn_key=(digest, repeats[text]))
            repeats[text] += 1
            rows.append(self._continuation(prompt, options, seed.generate_state(2, np.uint64)))
        return rows

    def _continuation(self, prompt: Prompt, options: Options, seed: np.ndarray) -> Continuation:
        if isinstance(prompt, str):
            ids = self.tokenizer.as_prompt(self.tokenizer.encode(prompt))
            return Continuation(self.tokenizer, ids, options, seed)
        ids, context = self.template.prompt_ids(prompt), self.model.config.context
        require(
            len(ids) <= context,
            f"That makes a prompt of {len(ids):,} tokens, and the model reads at most {context:,}.",
        )
        # An answer ends with the context. A sliding window would lose the question.
        most = min(options.max_new_tokens, context + 1 - len(ids))
        options = dataclasses.replace(options, max_new_tokens=most)
        return Continuation(self.template.tokenizer, ids, options, seed)


def _chat(messages: Any) -> list[Message]:
    require(isinstance(messages, list | tuple), "A prompt is a string, or a list of messages.")
    chat = read_messages([*messages], "the chat", "user")
    require(chat and chat[-1]["role"] == "user", "A chat to answer must end with the user's turn.")
    return chat


def load(
    model: str | Path | None = None,
    precision: Precision = "float32",
    checkpoint: int | str = "best",
    quantize: Quantize = None,
    mesh: MeshConfig | None = None,
) -> LanguageModel:
    """Open a run, a Hugging Face directory or a Hub model; by default the newest run under runs/.

    For a run, `checkpoint` is "best" (the lowest validation loss), "latest", or a step.
    With `quantize="int8"`, the matrices take one byte for each weight.
    With a `mesh`, the model and the rows are split over this machine's devices.
    """
    keep_compiled_programs()
    device = jax.local_devices()[0]
    dtype = compute_dtype(precision, device)
    require(quantize in ("int8", None), f"quantize is {quantize!r}; use 'int8' or None.")
    saved = SavedModel.find(model, checkpoint)
    require(
        not saved.is_reward_model,
        f"{saved.name} is a reward model, which scores answers and cannot write them. Use it as "
        "--grpo.reward_model, or open it with gptjax.load_reward.",
    )
    grid = None
    if mesh and mesh != MeshConfig():
        grid = choose_mesh(mesh, saved.config, jax.local_devices())

    def place(path: str, x: Any) -> Any:
        x = np.asarray(x).astype(dtype if x.ndim > 1 and not quantize else np.float32, copy=False)
        if grid:  # Split first. Arranging keeps each part where it is.
            return arrange(path, jax.device_put(x, sharding_of(path, x.shape, grid)), quantize)
        return jax.device_put(arrange(path, x, quantize), device)

    params = saved.params(place, grid or make_mesh([device]))
    return LanguageModel(GPT(saved.config, dtype), params, saved.tokenizer, saved, grid)
