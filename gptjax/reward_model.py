"""A trained reward model: chats in, scores out."""

from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from gptjax.compiling import keep_compiled_programs
from gptjax.data.chats import read_messages
from gptjax.data.examples import TRAINING_DATE
from gptjax.data.rows import Text, lay_out, pack
from gptjax.errors import NOT_FINITE, require
from gptjax.mesh import make_mesh
from gptjax.model import GPT
from gptjax.precision import Precision, compute_dtype
from gptjax.saved_model import SavedModel
from gptjax.scoring.answers import RowRunner, rewards
from gptjax.tokenizer.template import ChatTemplate, Message

SHORTEST_ROW = 256


class RewardModel:
    def __init__(self, source: SavedModel, precision: Precision, mesh: Mesh) -> None:
        self.source, self.tokenizer, self._mesh = source, source.tokenizer, mesh
        self.model = GPT(source.config, compute_dtype(precision, mesh.devices.flat[0]))
        self.params = source.sharded_params(mesh)
        self._template = ChatTemplate(source.tokenizer, TRAINING_DATE)
        self._run = RowRunner(lambda params, rows: rewards(self.model, params, rows), 1)

    def score(self, chats: Sequence[Sequence[Message]]) -> list[float]:
        """Higher is better. A chat that is longer than the context loses its start."""
        if not chats:
            return []
        template, context = self._template, self.model.config.context
        rendered = [template.render(read_messages(chat, "the chat", "user")) for chat in chats]
        texts = [np.array([*ids[-context:], 0], np.int32) for ids in template.encode(rendered)]
        examples = [(Text(ids, np.array([len(ids) - 1])),) for ids in texts]
        width = min(context, max(SHORTEST_ROW, 1 << (max(map(len, texts)) - 2).bit_length()))
        packed = pack(examples, range(len(examples)), width)
        rows = lay_out([[examples[i] for i in row] for row in packed], width)
        scores = np.zeros(len(chats))
        scores[np.concatenate(packed)] = self._run(self.params, rows, self._mesh)[rows.is_scored]
        require(np.isfinite(scores).all(), NOT_FINITE)
        return scores.tolist()


def find_reward_model(model: str | Path, checkpoint: int | str = "best") -> SavedModel:
    saved = SavedModel.find(model, checkpoint)
    require(saved.is_reward_model, f"{model} is not a reward model. Train one: --config=reward.")
    return saved


def load_reward(
    model: str | Path, precision: Precision = "float32", checkpoint: int | str = "best"
) -> RewardModel:
    """Open a run of `--config=reward`, or a transformers classifier with one output."""
    keep_compiled_programs()
    saved = find_reward_model(model, checkpoint)
    return RewardModel(saved, precision, make_mesh(jax.local_devices()[:1]))
