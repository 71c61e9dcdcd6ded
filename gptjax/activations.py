"""Capturing and replacing the activations that the model names with `tap`."""

import difflib
import fnmatch
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gptjax.attention import Segments
from gptjax.cache import Cache
from gptjax.depth import Depth
from gptjax.errors import UserError, require
from gptjax.model import GPT, Logits, PerToken, Stream

Edit = ArrayLike | Callable[..., Array]
"""The new value, or a function of the old one. One with a parameter `positions` gets those too."""
Hook = Callable[[str, Array, PerToken], Array]


def capture(
    model: GPT, params: Any, tokens: Any, *names: str, **inputs: Any
) -> tuple[Logits, dict[str, Array]]:
    """What the model returns, and the activations whose names match; by default, all.

    A name may hold `*`, as in "block_*/residual". `inputs`, such as `positions`, go to the model.
    """
    found = {}

    def keep(name: str, x: Array, _: PerToken) -> Array:
        found[name] = x
        return x

    hooked = _with_hooks(model, [(name, keep) for name in names or ["*"]])
    output: Any = hooked.apply({"params": params}, jnp.asarray(tokens), **inputs)
    return output, found


def edited(model: GPT, edits: Mapping[str, Edit]) -> GPT:
    """The same model, with each activation whose name matches replaced."""
    return _with_hooks(model, [(name, _replacing(edit)) for name, edit in edits.items()])


class HookedGPT(GPT):
    """Passes every tapped value through the hooks that match its name, in order."""

    hooks: tuple[tuple[str, Hook], ...] = ()

    def __post_init__(self) -> None:
        # Fused kernels never hold the attention weights, and a scan has one block for all.
        self.kernel, self.depth = "tapped", Depth()
        super().__post_init__()

    def hidden(
        self,
        tokens: PerToken,
        positions: PerToken | None = None,
        segments: Segments | None = None,
        cache: Cache | None = None,
    ) -> tuple[Stream, Cache | None]:
        if positions is None:
            positions = jnp.broadcast_to(jnp.arange(tokens.shape[-1]), tokens.shape)
        names = []

        def at_taps(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            x = call(*args, **kwargs)
            if context.method_name == "tap":
                names.append("/".join([*context.module.path[len(self.path) :], args[0]]))
                for pattern, hook in self.hooks:
                    if fnmatch.fnmatchcase(names[-1], pattern):
                        x = hook(names[-1], x, positions)
            return x

        with nn.intercept_methods(at_taps):
            result = super().hidden(tokens, positions, segments, cache)
        for pattern, _ in self.hooks:
            if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
                nearest = ", ".join(difflib.get_close_matches(pattern, names, cutoff=0))
                raise UserError(f"No activation is called {pattern}. The nearest are {nearest}.")
        return result


def _with_hooks(model: GPT, hooks: list[tuple[str, Hook]]) -> GPT:
    kind = type(model)  # A subclass would lose its own methods here.
    require(kind in (GPT, HookedGPT), f"Only the GPT itself can be tapped, not a {kind.__name__}.")
    for name, _ in hooks:
        require(isinstance(name, str), f"An activation's name is a string, not {name!r}.")
    earlier = model.hooks if isinstance(model, HookedGPT) else ()
    return HookedGPT(model.config, model.dtype, hooks=(*earlier, *hooks))


def _replacing(edit: Edit) -> Hook:
    def replace(name: str, x: Array, positions: PerToken) -> Array:
        new: Any = edit
        if callable(edit):
            wants_positions = "positions" in inspect.signature(edit).parameters
            new = edit(x, positions=positions) if wants_positions else edit(x)
        require(new is not None, f"The edit of {name} gives None. Return the new value.")
        new = jnp.asarray(new, x.dtype)
        try:
            return jnp.broadcast_to(new, x.shape)
        except ValueError as error:
            raise UserError(f"{name} has shape {x.shape}, but its edit {new.shape}.") from error

    return replace
