"""Telling whether a function from a config file has changed since a run began."""

import contextlib
import functools
import hashlib
import inspect
import pathlib
import re
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any


def describe_function(function: Callable[..., Any]) -> str:
    """Its name, and a digest of its source and of what it uses from its own file."""
    own = function.func if isinstance(function, functools.partial) else function
    sources = _sources(function, getattr(own, "__module__", ""), {})
    digest = hashlib.sha256("\n".join(sources).encode(errors="surrogatepass")).hexdigest()
    return f"{getattr(own, '__name__', type(own).__name__)} ({digest[:8]})"


def _sources(value: Any, module: str, seen: dict[int, Any]) -> Iterator[str]:
    if isinstance(value, str | int | float | re.Pattern | pathlib.PurePath):
        yield repr(value)
    elif id(value) not in seen:
        seen[id(value)] = value  # Kept, so that its id is not used again.
        for part in _parts(value, module):
            yield from _sources(part, module, seen)


def _parts(value: Any, module: str) -> list[Any]:
    if isinstance(value, list | tuple):
        return [*value]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, dict):
        return [*value.items()]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if getattr(value, "__module__", None) != module:
        return []
    if inspect.isclass(value):
        return [part for name, part in vars(value).items() if callable(part) or name[:2] != "__"]
    if not inspect.isfunction(value := inspect.unwrap(value)):
        return [type(value), getattr(value, "__dict__", {})]
    parts = [value.__globals__.get(name) for name in _names(value.__code__)]
    with contextlib.suppress(OSError):  # Typed at a prompt, it has no source.
        parts.append(inspect.getsource(value))
    return [*parts, value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]]


def _names(code: CodeType) -> list[str]:
    inner = (name for part in code.co_consts if inspect.iscode(part) for name in _names(part))
    return sorted({*code.co_names, *inner})
