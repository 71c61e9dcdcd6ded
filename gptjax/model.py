"""The GPT: a decoder-only transformer in Flax Linen.

    x = token embedding + position embedding
    x = x + attention(norm(x))    |  once in
    x = x + mlp(norm(x))          |  each block
    logits = norm(x) @ unembedding.T

Training, scoring and generation all call this one module. Dropout acts when `apply` is given a
"dropout" key; a KV cache is read and extended when one is passed.
"""

import dataclasses
import math
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from gptjax.attention import Kernel, Segments, attend
from gptjax.cache import Cache, LayerCache, empty_cache
from gptjax.depth import Depth
from gptjax.errors import nearest_divisor, require, require_positive, require_types
from gptjax.matrices import Embedding, Linear
from gptjax.mesh import ROWS, constrain
from gptjax.positions import RotaryScaling, angles, rotate, sinusoids
from gptjax.products import dot_rows, look_up

PerToken = Int[Array, "batch time"]
Stream = Float[Array, "batch time width"]
Heads = Float[Array, "batch head time dim"]
Logits = Float[Array, "batch time vocab"]


@dataclasses.dataclass(frozen=True)
class GPTConfig:
    """The architecture. The defaults are GPT-2 124M."""

    vocab_size: int = 50257
    """Number of token ids. Training takes it from the tokenizer."""
    context: int = 1024
    """The most tokens that the model sees at once."""
    n_layer: int = 12
    """Number of blocks."""
    n_head: int = 12
    """Attention heads in each block."""
    n_embd: int = 768
    """Width of the residual stream."""
    n_kv_head: int | None = None
    """Key and value heads, each shared by a group of query heads. None: n_head."""
    head_dim: int | None = None
    """Width of each head. None: n_embd / n_head."""
    n_hidden: int | None = None
    """Width of the MLP's hidden layer. None: 4 x n_embd."""
    norm: Literal["layer", "rms"] = "layer"
    """LayerNorm or RMSNorm."""
    norm_eps: float = 1e-5
    """Added to the variance in every norm."""
    positions: Literal["learned", "sinusoidal", "rotary"] = "learned"
    """How the model tells where a token stands."""
    position_base: float = 10_000.0
    """Sinusoidal and rotary wavelengths run from 2 pi tokens to about this many times that."""
    rotary_scaling: RotaryScaling | None = None
    """Stretches a trained model to a longer context."""
    mlp: Literal["gelu", "relu2", "gated"] = "gelu"
    """The MLP's activation: GELU, squared ReLU, or a SiLU gate (SwiGLU)."""
    bias: bool = True
    """Biases in linear layers and LayerNorms."""
    attention_bias: Literal["all", "qkv", "none", None] = None
    """Which of attention's projections have biases. None: as `bias` says."""
    qk_norm: bool = False
    """Normalise each head's queries and keys."""
    tied_head: bool = True
    """Use the token embedding as the output head."""
    dropout: float = 0.0
    """Share of the embeddings and of each residual branch zeroed in training."""
    init_std: float = 0.02
    """Standard deviation of the initial weights."""

    def __post_init__(self) -> None:
        require_types(self, "model")
        require_positive(self, "model", "vocab_size", "context", "n_layer", "n_head", "n_embd")
        require_positive(self, "model", "n_kv_head", "head_dim", "n_hidden")
        require_positive(self, "model", "norm_eps", "position_base", "init_std")
        require(0 <= self.dropout < 1, f"model.dropout must be in [0, 1), not {self.dropout}.")
        require(
            self.head_dim or self.n_embd % self.n_head == 0,
            f"model.n_head={self.n_head} does not divide model.n_embd={self.n_embd}. "
            f"Try model.n_head={nearest_divisor(self.n_embd, self.n_head)}.",
        )
        require(
            self.n_head % self.kv_heads == 0,
            f"model.n_kv_head={self.kv_heads} does not divide model.n_head={self.n_head}. "
            f"Try model.n_kv_head={nearest_divisor(self.n_head, self.kv_heads)}.",
        )
        require(
            self.positions != "rotary" or self.head_width % 2 == 0,
            f"Rotary positions need heads of even width, not {self.head_width}. "
            f"Try model.head_dim={self.head_width + 1}.",
        )

    @property
    def head_width(self) -> int:
        return self.head_dim or self.n_embd // self.n_head

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def mlp_width(self) -> int:
        return self.n_hidden or 4 * self.n_embd

    @property
    def biased_projections(self) -> str:
        return self.attention_bias or ("all" if self.bias else "none")


class Layer(nn.Module):
    """The settings and building blocks that all parts of the model share.

    Only matrix products use `dtype`. Weights, norms and the residual stream stay float32.
    """

    config: GPTConfig
    dtype: DTypeLike = jnp.float32
    kernel: Kernel = "plain"

    def tap(self, name: str, x: Array) -> Array:
        """Names an activation, so that `gptjax.activations` can capture or replace it."""
        return x

    @nn.nowrap
    def linear(
        self, name: str, x: Stream, width: int, bias: bool, residual: bool = False
    ) -> Stream:
        # Each block adds two branches to the stream. Starting them small keeps its variance steady.
        shrink = math.sqrt(2 * self.config.n_layer) if residual else 1
        layer = Linear((x.shape[-1], width), self.config.init_std / shrink, name=name)
        return layer(x, bias, self.dtype)

    @nn.nowrap
    def norm(self, name: str) -> nn.Module:
        eps, bias = self.config.norm_eps, self.config.bias
        if self.config.norm == "rms":
            return nn.RMSNorm(eps, name=name)
        # The fast variance, E[x²] - E[x]², cancels badly when the mean is large.
        return nn.LayerNorm(eps, use_bias=bias, use_fast_variance=False, name=name)

    @nn.nowrap
    def dropout(self, x: Stream) -> Stream:
        if not self.config.dropout or not self.has_rng("dropout"):
            return x
        keep = 1 - self.config.dropout
        return jnp.where(jax.random.bernoulli(self.make_rng("dropout"), keep, x.shape), x / keep, 0)


class Attention(Layer):
    """Moves information from earlier tokens to later ones."""

    @nn.compact
    def __call__(
        self, x: Stream, positions: PerToken, segments: Segments | None, cache: LayerCache | None
    ) -> tuple[Stream, LayerCache | None]:
        config = self.config
        batch, time, _ = x.shape
        biased = config.biased_projections

        def project(name: str, heads: int) -> Heads:
            flat = self.linear(name, x, heads * config.head_width, biased != "none")
            return flat.reshape(batch, time, heads, config.head_width).swapaxes(1, 2)

        q = project("query", config.n_head)
        k = project("key", config.kv_heads)
        v = project("value", config.kv_heads)
        if config.qk_norm:
            q, k = self.norm("query_norm")(q), self.norm("key_norm")(k)
        if config.positions == "rotary":
            angle = angles(positions, q.shape[-1], config.position_base, config.rotary_scaling)
            q, k = rotate(q, angle), rotate(k, angle)
        q, k, v = self.tap("queries", q), self.tap("keys", k), self.tap("values", v)
        q, k, v = (x.astype(self.dtype) for x in (q, k, v))

        if cache is None:
            heads = attend(q, k, v, kernel=self.kernel, tap=self.tap, segments=segments)
        else:
            cache = cache.write(k, v, positions)
            heads = attend(q, *cache, kernel=self.kernel, tap=self.tap, slots=positions)
        joined = self.tap("heads", heads).swapaxes(1, 2).reshape(batch, time, -1)
        output = self.linear("out", joined, config.n_embd, biased == "all", residual=True)
        return self.tap("output", output), cache


class MLP(Layer):
    """Transforms each token by itself."""

    @nn.compact
    def __call__(self, x: Stream) -> Stream:
        width, bias = self.config.mlp_width, self.config.bias
        hidden = self.linear("up", x, width, bias)
        match self.config.mlp:
            case "gelu":
                hidden = nn.gelu(hidden, approximate=True)
            case "relu2":
                hidden = nn.relu(hidden) ** 2
            case "gated":
                hidden = nn.silu(self.linear("gate", x, width, bias)) * hidden
        hidden = self.tap("hidden", hidden)
        output = self.linear("down", hidden, self.config.n_embd, bias, residual=True)
        return self.tap("output", output)


class Block(Layer):
    @nn.compact
    def __call__(
        self, x: Stream, positions: PerToken, segments: Segments | None, cache: LayerCache | None
    ) -> tuple[Stream, LayerCache | None]:
        attention = Attention(self.config, self.dtype, self.kernel, name="attention")
        mlp = MLP(self.config, self.dtype, name="mlp")

        attended, cache = attention(self.norm("attention_norm")(x), positions, segments, cache)
        x = self.tap("midway", x + self.dropout(attended))
        x = self.tap("residual", x + self.dropout(mlp(self.norm("mlp_norm")(x))))
        return x, cache


class GPT(Layer):
    """Tokens in, and at each position the logits of the next token out."""

    depth: Depth = Depth()

    def setup(self) -> None:
        config = self.config
        self.token_embedding = Embedding((config.vocab_size, config.n_embd), config.init_std)
        if config.positions == "learned":
            self.position_embedding = Embedding((config.context, config.n_embd), config.init_std)
        if not config.tied_head:
            self.head = Embedding((config.vocab_size, config.n_embd), config.init_std)

    def __call__(
        self,
        tokens: PerToken,
        positions: PerToken | None = None,
        segments: Segments | None = None,
        cache: Cache | None = None,
    ) -> Logits | tuple[Logits, Cache]:
        """The logits; and, if a cache is passed, that cache with these tokens added.

        `positions` default to 0, 1, 2, ... Tokens with different `segments` ids do not see each
        other, so several texts can share a row. For other patterns, pass booleans that say which
        earlier tokens each token sees.
        """
        x, cache = self.hidden(tokens, positions, segments, cache)
        return self.unembed(x) if cache is None else (self.unembed(x), cache)

    @nn.compact
    def hidden(
        self,
        tokens: PerToken,
        positions: PerToken | None = None,
        segments: Segments | None = None,
        cache: Cache | None = None,
    ) -> tuple[Stream, Cache | None]:
        """Everything but the output head, which callers may want for only a few positions."""
        config = self.config
        require(tokens.ndim == 2, f"tokens must have shape (batch, time), not {tokens.shape}.")
        time = tokens.shape[1]
        require(time <= config.context, f"{time} tokens exceed the context of {config.context}.")
        require(cache is None or segments is None, "A cache cannot be used with segments.")
        if positions is None:
            positions = jnp.broadcast_to(jnp.arange(time), tokens.shape)

        x = look_up(self.token_embedding(), tokens)
        if config.positions == "learned":
            x = x + look_up(self.position_embedding(), positions)
        if config.positions == "sinusoidal":
            # The waves have amplitude 1, and would drown the tokens if these were not scaled up.
            x = x * math.sqrt(config.n_embd)
            x = x + sinusoids(positions, config.n_embd, config.position_base)
        x = self.tap("embedding", self.dropout(constrain(x, ROWS)))

        names = (f"block_{i}" for i in range(config.n_layer))
        blocks = [Block(config, self.dtype, self.kernel, name=name) for name in names]
        if cache is None and self.depth != Depth():  # The loop below, made cheaper for deep models.
            return self.norm("final_norm")(self.depth.run(blocks, x, positions, segments)), None
        written = []
        for i, block in enumerate(blocks):
            x, layer_cache = block(x, positions, segments, cache[i] if cache else None)
            if layer_cache is not None:
                written.append(layer_cache)
        return self.tap("final", self.norm("final_norm")(x)), tuple(written) or None

    @property
    def width(self) -> int:
        return self.config.n_embd

    def unembedding(self) -> Any:
        """A table of shape (vocab, width)."""
        return (self.token_embedding if self.config.tied_head else self.head)()

    def unembed(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch vocab"]:
        return dot_rows(x, self.unembedding(), self.dtype)

    @nn.nowrap
    def parameter_shapes(self) -> Any:
        key, tokens = jax.eval_shape(jax.random.key, 0), jax.ShapeDtypeStruct((1, 1), jnp.int32)
        return jax.eval_shape(self.clone(kernel="plain").init, key, tokens)["params"]

    @nn.nowrap
    def empty_cache(self, batch: int, slots: int) -> Cache:
        shape = (batch, self.config.kv_heads, slots, self.config.head_width)
        return empty_cache(self.config.n_layer, shape, self.dtype)
