"""What a function reads besides its arguments: closure cells, the globals that its code names, and defaults."""

import dis
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_UNSET = object()


def global_names(function: Callable[..., Any]) -> tuple[str, ...]:
    def loaded(code: types.CodeType) -> Iterator[str]:
        yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                yield from loaded(inner)

    return tuple(dict.fromkeys(loaded(function.__code__))) if isinstance(function, types.FunctionType) else ()


def read(function: Callable[..., Any], names: Sequence[str]) -> list[Any]:
    """Their values now, in the order that `rebound` takes."""
    if not isinstance(function, types.FunctionType):
        return []
    values = [function.__globals__.get(name, _UNSET) for name in names]
    if function.__closure__:
        values += [cell.cell_contents for cell in function.__closure__]
    if function.__defaults__:
        values += function.__defaults__
    if function.__kwdefaults__:
        values += function.__kwdefaults__.values()
    return values


def rebound(function: Callable[..., Any], names: Sequence[str], values: Sequence[Any]) -> Callable[..., Any]:
    """A copy of the function that reads `values` instead."""
    if not isinstance(function, types.FunctionType):
        return function
    remaining = iter(values)
    scope = function.__globals__ | {
        name: value for name, value in zip(names, remaining, strict=False) if value is not _UNSET
    }
    cells = tuple(types.CellType(next(remaining)) for _ in function.__closure__ or ())
    defaults = tuple(next(remaining) for _ in function.__defaults__ or ())
    copy = types.FunctionType(function.__code__, scope, function.__name__, defaults, cells)
    copy.__kwdefaults__ = dict(zip(function.__kwdefaults__ or (), remaining, strict=True))
    return copy
