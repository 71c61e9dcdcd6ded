"""The one exception that means "the input was wrong, not the program"."""

import dataclasses
import math
import numbers
import os
import traceback
import types
import typing
from typing import Any, Literal

PLAIN_TYPES: dict[Any, tuple[Any, str]] = {
    int: (numbers.Real, "a whole number"),
    float: (numbers.Real, "a number"),
    str: ((str, os.PathLike), "a string"),
    bool: (bool, "True or False"),
}

LESS_MEMORY = "Lower --train.micro_batch_size, set --train.remat=True, or raise --mesh.fsdp"
NOT_FINITE = "The model gives NaN or infinity: its weights are damaged, or its training diverged."


class UserError(ValueError):
    """A mistake the user can mend. The message names the cause and the cure."""


class NotFiniteError(UserError):
    """Training diverged, or weights are damaged."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_positive(config: Any, section: str, *names: str) -> None:
    """Check that the named fields are above zero, where they are set."""
    for name in names:
        value = getattr(config, name)
        flag = f"{section}.{name}".lstrip(".")
        require(
            value is None or 0 < value < math.inf,
            f"{flag} must be a number above 0, not {value}.",
        )


def require_types(config: Any, section: str) -> None:
    """Check a dataclass's plain fields against their annotations, since Python does not.

    What can only mean one thing is converted: 1e4 to an int, a Path to a str.
    """
    for field in dataclasses.fields(config):
        name, value = f"{section}.{field.name}".lstrip("."), getattr(config, field.name)
        allowed = typing.get_args(field.type) or (field.type,)
        if typing.get_origin(field.type) is Literal:
            listed = ", ".join(map(str, allowed))
            require(value in allowed, f"{name} is {value!r}; use one of {listed}.")
        is_optional = isinstance(field.type, types.UnionType)
        kind: Any = allowed[0] if is_optional else field.type
        if kind not in PLAIN_TYPES or (value is None and is_optional):
            continue
        accepted, description = PLAIN_TYPES[kind]
        is_right = isinstance(value, accepted) and (kind is not int or value % 1 == 0)
        require(is_right, f"{name} must be {description}, not {value!r}.")
        object.__setattr__(config, field.name, kind(value))


def nearest_divisor(number: int, wanted: int) -> int:
    """The divisor of `number` closest to `wanted`, to suggest in a message."""
    divisors = (d for d in range(1, min(number, 2 * wanted) + 1) if number % d == 0)
    return min(divisors, key=lambda d: abs(d - wanted))


def is_out_of_memory(error: BaseException) -> bool:
    """XLA has no class for it. Our own messages can quote a full disk's, which is the same."""
    is_exhausted = "RESOURCE_EXHAUSTED" in str(error) and not isinstance(error, UserError)
    return is_exhausted or isinstance(error, MemoryError)


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def where_raised(error: BaseException, function: Any) -> str:
    """The last line of the user's own file that a fault in their function passed through."""
    file = getattr(getattr(function, "__code__", None), "co_filename", None)
    line = last_line_in(file, error)
    return f"{file}, line {line}: " if line else ""


def last_line_in(file: str | None, error: BaseException) -> int | None:
    frames = traceback.walk_tb(error.__traceback__)
    return [None, *(line for frame, line in frames if frame.f_code.co_filename == file)][-1]
