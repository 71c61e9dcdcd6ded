"""The model's own answers to prompts, each with its reward."""

import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from gptjax import hosts
from gptjax.config import Config
from gptjax.data.examples import Examples, Item
from gptjax.data.rows import Example, Text
from gptjax.data.tables import with_numbers
from gptjax.errors import UserError, first_line, require, where_raised
from gptjax.generation.continuation import Continuation
from gptjax.generation.decoder import Decoder
from gptjax.generation.sampling import Options
from gptjax.model import GPT
from gptjax.objectives import Params
from gptjax.reward_model import RewardModel
from gptjax.weights import Weights


class Rollout(NamedTuple):
    answer: str
    text: Text
    """The prompt and the answer, with its end token."""
    has_ended: bool
    reward: float


class Rollouts:
    def __init__(self, model: GPT, examples: Examples, config: Config) -> None:
        self._model, self._config = model.clone(kernel="plain"), config
        self._tokenizer, self._saved_judge = examples.tokenizer, examples.judge
        self._options = Options(config.grpo.max_new_tokens, temperature=config.grpo.temperature)
        self._decoder: Decoder | None = None
        self._judge: RewardModel | None = None

    def answer(
        self,
        params: Params,
        prompts: Sequence[tuple[Item, Example]],
        occasion: tuple[int, ...],
        mesh: Mesh,
    ) -> list[Rollout]:
        """The run's seed and the `occasion` decide the random numbers."""
        seeds = np.random.SeedSequence(self._config.seed, spawn_key=occasion)
        keys = seeds.generate_state(2 * len(prompts), np.uint64).reshape(-1, 2)
        rows = [
            Continuation(self._tokenizer, text.ids.tolist(), self._options, key)
            for (_, (text,)), key in zip(prompts, keys, strict=True)
        ]
        self._decode(params, rows, mesh)
        answers = [(item, row.text) for (item, _), row in zip(prompts, rows, strict=True)]
        rollouts = []
        for row, reward in zip(rows, self._rewards(answers, mesh), strict=True):
            ids = np.array(row.tokens + row.ending, np.int32)
            text = Text(ids, np.arange(len(row.tokens) - row.generated, len(ids)))
            rollouts.append(Rollout(row.text, text, bool(row.ending), reward))
        return rollouts

    def _decode(self, params: Params, rows: list[Continuation], mesh: Mesh) -> None:
        vocab_size = self._tokenizer.vocab_size
        self._decoder = self._decoder or Decoder(self._model, vocab_size, mesh, sheds=True)
        arranged, size = Weights(params).arranged(), self._config.train.batch_size
        for first in range(0, len(rows), size):
            batch = rows[first : first + size]
            # Finished rows fill the last batch, so that it needs no program of its own.
            idle = [Continuation.finished(self._tokenizer)] * (size - len(batch))
            for _ in self._decoder.extend(arranged, batch + idle, self._options):
                pass

    def _rewards(self, answers: list[tuple[Item, str]], mesh: Mesh) -> list[float]:
        if not self._saved_judge:  # The lead alone asks, or hosts might disagree.
            return hosts.from_lead(lambda: [self._by_function(*each) for each in answers])
        precision = self._config.train.precision
        self._judge = self._judge or RewardModel(self._saved_judge, precision, mesh)
        return self._judge.score(
            [[*item.chats[0], {"role": "assistant", "content": text}] for item, text in answers]
        )

    def _by_function(self, item: Item, answer: str) -> float:
        function, case = self._config.grpo.reward, f"the answer {answer[:100]!r} to {item.place}"
        assert function is not None
        try:
            reward = function(answer, with_numbers(item.record))
        except Exception as error:
            fault = f"{where_raised(error, function)}{type(error).__name__}: {first_line(error)}"
            raise UserError(f"grpo.reward failed on {case}: {fault}") from error
        require(
            isinstance(reward, numbers.Real | np.bool_) and math.isfinite(reward),
            f"grpo.reward must give a finite number, but gave {repr(reward)[:60]} for {case}.",
        )
        return float(reward)
