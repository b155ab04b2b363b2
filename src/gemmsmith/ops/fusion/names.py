"""What a function reads besides its arguments: closure cells, the globals that its code names, and defaults."""

import dis
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Function = Callable[..., Any]

# The attribute of a fused function that holds (the user's function, its global names).
ORIGINAL = "_gemmsmith_original"

_UNSET = Ellipsis  # For a builtin, or a name that is not defined yet.


def is_users(function: Function) -> bool:
    return isinstance(function, types.FunctionType) and function.__module__ not in ("torch", "torch.nn.functional")


def global_names(function: Function) -> tuple[str, ...]:
    def loaded(code: types.CodeType) -> Iterator[str]:
        yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                yield from loaded(inner)

    return tuple(dict.fromkeys(loaded(function.__code__))) if is_users(function) else ()


def _original(value: Any) -> Any:
    return getattr(value, ORIGINAL, None) if isinstance(value, types.FunctionType) else None


def read(function: Any, names: Sequence[str]) -> list[Any]:
    """Their values now, in the order that `rebound` takes. A fused function among them is followed by its own."""
    if original := _original(function):
        function, names = original
    if not is_users(function):
        return []
    own = [function.__globals__.get(name, _UNSET) for name in names]
    own += [function.__closure__[index].cell_contents for index in range(len(function.__code__.co_freevars))]
    if function.__defaults__:
        own += function.__defaults__
    if function.__kwdefaults__:
        own += function.__kwdefaults__.values()
    values = []
    for value in own:
        values.append(value)
        if (inner := _original(value)) and inner[0] is not function:
            values += read(*inner)
    return values


def rebound(function: Any, names: Sequence[str], values: Iterator[Any]) -> Any:
    """A copy of the function that reads `values` instead."""
    if original := _original(function):
        function, names = original
    if not is_users(function):
        return function

    def take() -> Any:
        value = next(values)
        return (
            rebound(inner[0], inner[1], values) if (inner := _original(value)) and inner[0] is not function else value
        )

    scope = function.__globals__ | {name: value for name in names if (value := take()) is not _UNSET}
    cells = tuple(types.CellType(take()) for _ in function.__closure__ or ())
    defaults = tuple(take() for _ in function.__defaults__ or ())
    copy = types.FunctionType(function.__code__, scope, function.__name__, defaults, cells)
    copy.__kwdefaults__ = {name: take() for name in function.__kwdefaults__ or ()}
    return copy
