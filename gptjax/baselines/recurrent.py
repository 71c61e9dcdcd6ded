"""Recurrent networks, which carry all that they have read in a state of fixed size.

    state, x = cell(state, x)    in each layer, for one token after another

rnn   h = tanh(W x + U h)                                            Elman, 1990
lstm  c = f * c + i * tanh(W x + U h),  h = o * tanh(c)              Hochreiter, Schmidhuber, 1997
gru   h = z * h + (1 - z) * tanh(W x + r * U h)                      Cho et al., 2014

Each gate, f, i, o, z and r, is a sigmoid(W x + U h) with weights of its own.
"""

from typing import Any

import flax.linen as nn

from gptjax.model import PerToken, Stream
from gptjax.sequence_model import Past, SequenceModel

CELLS: dict[str, Any] = {"rnn": nn.SimpleCell, "lstm": nn.OptimizedLSTMCell, "gru": nn.GRUCell}


class Recurrent(SequenceModel):
    cell: str = "lstm"

    @nn.compact
    def read(self, tokens: PerToken, past: Past) -> Stream:
        x = self.embed(tokens)
        for i in range(self.config.n_layer):
            x = past(CELLS[self.cell](self.config.n_embd, name=f"cell_{i}"), self.dropout(x))
        return self.dropout(self.norm("final_norm")(x))
