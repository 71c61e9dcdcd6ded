"""Find GPT-2's induction heads, and see that it can hardly copy without them.

Having read "A B ... A", an induction head looks at B: the token after the earlier A. Random tokens
said twice can be predicted in no other way.

python examples/induction_heads.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import gptjax
from gptjax.activations import capture, edited

LENGTH, ROWS, ABLATED = 48, 4, 12

lm = gptjax.load("openai-community/gpt2")
model, params, config = lm.gpt, lm.params, lm.model.config
rng = np.random.default_rng(0)


def said_twice() -> np.ndarray:
    once = rng.integers(lm.tokenizer.eot_id, size=(ROWS, LENGTH))
    return np.hstack([np.full((ROWS, 1), lm.tokenizer.eot_id), once, once])


@jax.jit
def induction_scores(params: dict, tokens: Array) -> Array:
    """The weight that each head gives to the token after the earlier copy of the present one."""
    _, weights = capture(model, params, tokens, "block_*/attention/weights")
    second = jnp.arange(LENGTH + 1, 2 * LENGTH + 1)
    return jnp.stack([w[:, :, second, second - LENGTH + 1].mean((0, 2)) for w in weights.values()])


@jax.jit
def copying_loss(params: dict, tokens: Array, kept: Array) -> Array:
    """On the second copy, with only the heads that are `kept`: a 1 or 0 for each."""
    edits = {
        f"block_{layer}/attention/heads": lambda x, layer=layer: x * kept[layer, :, None, None]
        for layer in range(config.n_layer)
    }
    logits = jnp.asarray(edited(model, edits).apply({"params": params}, tokens[:, :-1]))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    return losses[:, LENGTH + 1 :].mean()


scores = np.asarray(induction_scores(params, said_twice()))
ranked = np.argsort(-scores, axis=None)
for layer, head in zip(*np.unravel_index(ranked[:5], scores.shape), strict=True):
    print(f"Layer {layer}, head {head}: {scores[layer, head]:.2f}")

tokens = said_twice()  # Not those that chose the heads.
for label, heads in {
    "with every head": ranked[:0],
    f"without the {ABLATED} best induction heads": ranked[:ABLATED],
    f"without {ABLATED} other heads": rng.permutation(ranked[ABLATED:])[:ABLATED],
}.items():
    kept = np.ones_like(scores)
    kept.flat[heads] = 0
    print(f"Copying loss {label}: {copying_loss(params, tokens, kept):.2f}")
