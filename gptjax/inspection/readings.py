"""What the page shows, measured in one pass through the model."""

import base64
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gptjax.activations import capture
from gptjax.errors import NOT_FINITE, require
from gptjax.inspection.labels import labels
from gptjax.language_model import LanguageModel
from gptjax.model import GPT

MAX_TOKENS = 512
MAX_WEIGHTS = 40_000_000  # Each is a byte of the page.
LENS_TOP = 5
NEXT_TOP = 15


def most_tokens(lm: LanguageModel) -> int:
    config = lm.gpt.config
    per_head = MAX_WEIGHTS // (config.n_layer * config.n_head)
    fitting = (n for n in range(MAX_TOKENS, 0, -1) if n * (n + 1) // 2 <= per_head)
    return min(config.context, next(fitting))


def readings(lm: LanguageModel, ids: list[int]) -> dict[str, Any]:
    params, count = lm.arranged_params, len(ids)
    padded = np.pad(np.array(ids, np.int32), (0, lm.decoder.bucket(count, 4) - count))
    results = lm.decoder.call(_look_inside, params, padded, np.int32(count - 1))
    weights, states, logits = jax.device_get(results)
    logits = logits[: lm.tokenizer.vocab_size]
    require(np.isfinite(logits).all(), NOT_FINITE)
    order = np.argsort(-logits, kind="stable")

    # At the last position, the lens follows the token that the model ends up preferring.
    targets, states = [*ids[1:], order[0]], states[:, :count]
    lens = lm.decoder.ranked(params, np.concatenate(states), targets * len(states))
    top_ids, top_log_p = (x[:, :LENS_TOP] for x in (lens.top_ids, lens.top_log_p))
    named = {*top_ids.ravel().tolist(), *order[:NEXT_TOP].tolist()}

    def by_layer(x: Any) -> list[Any]:
        x = x.astype(float).round(4) if x.dtype.kind == "f" else x
        return x.reshape(len(states), count, *x.shape[1:]).tolist()

    queries, keys = np.tril_indices(count)
    return {
        "ids": ids,
        "labels": labels([lm.tokenizer.token_bytes(token) for token in ids]),
        "names": {token: labels([lm.tokenizer.token_bytes(token)])[0] for token in named},
        "layers": len(weights),
        "heads": lm.model.config.n_head,
        "attention": _text(np.stack([layer[:, queries, keys] for layer in weights])),
        "lens": {
            "logP": by_layer(lens.log_p),
            "rank": by_layer(lens.rank),
            "topIds": by_layer(top_ids),
            "topLogP": by_layer(top_log_p),
        },
        "next": {"ids": order[:NEXT_TOP].tolist(), "logits": _text(logits[order].astype("<f4"))},
    }


def _look_inside(model: GPT, params: Any, tokens: Array, last: Array) -> tuple[Any, Array, Array]:
    """Attention; the residual stream at each depth, normed as the head needs; the last logits."""
    _, seen = capture(model, params, tokens[None], "embedding", "*/residual", "*/weights", "final")
    blocks = [f"block_{i}" for i in range(model.config.n_layer)]
    earlier = jnp.concatenate([seen["embedding"], *(seen[f"{b}/residual"] for b in blocks[:-1])])
    normed: Any = model.norm("final_norm").apply({"params": params["final_norm"]}, earlier)
    logits = model.bind({"params": params}).unembed(seen["final"][0, last])
    # The square root spends more of a byte's steps on small weights, which most are.
    weights = [jnp.round(255 * jnp.sqrt(seen[f"{b}/attention/weights"][0])) for b in blocks]
    return [w.astype(jnp.uint8) for w in weights], jnp.concatenate([normed, seen["final"]]), logits


def _text(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()
