"""The GPT again, in float64 NumPy with explicit loops. It shares no code with gptjax."""

import numpy as np


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def forward(config, params, tokens, tap=lambda name, x: x):
    """The logits for one sequence. `tap` sees some activations, and may replace them."""
    length, dim = len(tokens), config.n_embd // config.n_head

    def norm(p, x):
        if config.norm == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + config.norm_eps)
        return x * p["scale"] + p.get("bias", 0)

    def linear(p, x):
        return x @ p["kernel"] + p.get("bias", 0)

    def rotary(x):
        turns = np.outer(range(length), config.position_base ** (-2 * np.arange(dim // 2) / dim))
        z = (x[:, : dim // 2] + 1j * x[:, dim // 2 :]) * np.exp(1j * turns)
        return np.hstack([z.real, z.imag])

    def attention(p, x, name):
        queries, keys, values = (linear(p[part], x) for part in ("query", "key", "value"))
        group = config.n_head // (config.n_kv_head or config.n_head)
        weights, head_values = np.zeros((config.n_head, length, length)), []
        for h in range(config.n_head):
            shared = slice(h // group * dim, (h // group + 1) * dim)
            q, k, v = queries[:, h * dim : (h + 1) * dim], keys[:, shared], values[:, shared]
            if config.qk_norm:
                q, k = norm(p["query_norm"], q), norm(p["key_norm"], k)
            if config.positions == "rotary":
                q, k = rotary(q), rotary(k)
            for t in range(length):
                weights[h, t, : t + 1] = softmax(k[: t + 1] @ q[t] / dim**0.5)
            head_values.append(v)
        heads = tap(f"{name}/heads", tap(f"{name}/weights", weights) @ np.array(head_values))
        return tap(f"{name}/output", linear(p["out"], np.hstack(heads)))

    def mlp(p, x, name):
        h = linear(p["up"], x)
        if config.mlp == "gelu":
            h = 0.5 * h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        elif config.mlp == "relu2":
            h = np.maximum(h, 0) ** 2
        else:
            gate = linear(p["gate"], x)
            h = h * gate / (1 + np.exp(-gate))
        return tap(f"{name}/output", linear(p["down"], tap(f"{name}/hidden", h)))

    x = np.float64(params["token_embedding"]["embedding"][tokens])
    if config.positions == "learned":
        x += params["position_embedding"]["embedding"][:length]
    if config.positions == "sinusoidal":
        x *= config.n_embd**0.5
        for i in range(config.n_embd):
            wave = np.cos if i % 2 else np.sin
            x[:, i] += wave(
                np.arange(length) / config.position_base ** (i // 2 * 2 / config.n_embd)
            )
    x = tap("embedding", x)
    for name in (f"block_{i}" for i in range(config.n_layer)):
        p = params[name]
        x = x + attention(p["attention"], norm(p["attention_norm"], x), f"{name}/attention")
        x = tap(f"{name}/midway", x)
        x = tap(f"{name}/residual", x + mlp(p["mlp"], norm(p["mlp_norm"], x), f"{name}/mlp"))
    head = params["token_embedding" if config.tied_head else "head"]["embedding"]
    return tap("final", norm(params["final_norm"], x)) @ head.T


def activations(config, params, tokens):
    seen = {}
    return forward(config, params, tokens, seen.setdefault), seen
