"""What a user's function may read besides its arguments, and the stand-ins that find out which attributes it reads.

The results of the functions here depend on code and types alone, so torch.compile takes them as constants.
"""

import dis
import enum
import functools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from gemmsmith import internals
from gemmsmith.runtime import cache

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"}
_LIBRARY_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_PYTHON_CLASS = 1 << 9  # The flag of a type that a class statement made.


class Unread(BaseException):
    """A function has read an attribute that its arguments were flattened without. They must be flattened again."""


def is_library_file(path: str) -> bool:
    """Whether it is one of PyTorch's files, or ours."""
    return path.startswith(_LIBRARY_FOLDERS)


@internals.constant_result
def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@internals.constant_result
def is_library_builtin(function: Any) -> bool:
    """Whether a function written in C belongs to a module or a type, and not to one of the user's objects."""
    return isinstance(getattr(function, "__self__", None), types.ModuleType | type | None)


@internals.constant_result
def global_names(code: types.CodeType) -> tuple[str, ...] | None:
    """Returns the globals that a function's code names, or None for a library's function that closes over nothing."""
    return _global_names(code, code.co_filename)


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType, path: str) -> tuple[str, ...] | None:
    def loaded(code: types.CodeType) -> Iterator[str]:
        yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                yield from loaded(inner)

    is_standard = path.startswith((os.path.dirname(os.__file__), "<frozen")) and "-packages" not in path
    if (is_standard or is_library_file(path)) and "<locals>" not in code.co_qualname:
        return None
    return tuple(dict.fromkeys(loaded(code)))


@internals.constant_result
def defining_module(code: types.CodeType) -> str | None:
    """Names the module of a nested function. Dynamo cannot read the `__globals__` of one that it has itself made."""
    modules = list(sys.modules.items()) if "<locals>" in code.co_qualname else []
    plain = ((name, module) for name, module in modules if type(module) is types.ModuleType)
    return next((name for name, module in plain if vars(module).get("__file__") == code.co_filename), None)


@internals.constant_result
def is_record(kind: type) -> bool:
    """Whether an instance is nothing but its attributes, so that a stand-in with the same ones does the same."""
    return _is_record(kind)


@functools.lru_cache(maxsize=256)
def _is_record(kind: type) -> bool:
    if kind.__module__ in ("types", "argparse") and kind.__name__ in ("SimpleNamespace", "Namespace"):
        return True
    if issubclass(kind, torch.nn.Module):
        return True
    in_python = all(base.__flags__ & _PYTHON_CLASS for base in kind.__mro__[:-1])
    return in_python and not is_library(kind.__module__) and not issubclass(kind, enum.Enum)


@internals.constant_result
def constant_names(kind: type) -> tuple[str, ...]:
    """Returns the attributes of a user's class that are numbers, strings or dtypes, or public containers."""
    return _constant_names(kind)


@functools.lru_cache(maxsize=256)
def _constant_names(kind: type) -> tuple[str, ...]:
    own = [vars(base) for base in kind.__mro__ if not is_library(base.__module__)]
    plain = {
        name
        for scope in own
        for name, value in scope.items()
        if isinstance(value, int | float | str | torch.dtype | None)
        or (isinstance(value, tuple | list | dict) and not name.startswith("_"))
    }
    return tuple(sorted(name for name in plain if not name.startswith("__")))


@internals.constant_result
def attribute_names(scope: Any, kind: Any) -> tuple[str, ...]:
    """Returns the attributes that the function with the code `scope` is known to read of such objects."""
    return cache.entries.get((StandIn, scope, kind), ())  # type: ignore[no-any-return]


class _AsksForTheClass(type):
    def __call__(cls, item: Any, *rest: Any) -> Any:
        return type(item, *rest) if rest else item.__class__

    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, type)


class TypeOf(metaclass=_AsksForTheClass):
    """Takes the place of `type` while a function is traced, since that would tell a stand-in from its original."""


class StandIn:
    """Takes an object's place while a function is traced, and has only the attributes that are part of the key.

    Reading any other makes it part of the key from then on, and the trace starts again. So a trace never depends on a
    value that its key lacks, and never needs the object itself.
    """

    __slots__ = ("_state",)

    def __init__(self, scope: Any, kind: Any, attributes: dict[str, Any], absent: list[str], original: Any) -> None:
        object.__setattr__(self, "_state", (scope, kind, attributes, absent, original))

    def __getattribute__(self, name: str) -> Any:
        scope, kind, attributes, absent, _ = object.__getattribute__(self, "_state")
        if name == "__class__":
            return kind if isinstance(kind, type) else types.ModuleType
        if name in attributes:
            return attributes[name]
        if name in absent:
            raise AttributeError(f"{getattr(kind, '__name__', kind)} has no attribute {name!r}")
        cache.remember((StandIn, scope, kind), tuple(sorted({*attributes, *absent, name})))
        raise Unread

    def __setattr__(self, name: str, value: Any) -> None:
        _, _, attributes, _, original = object.__getattribute__(self, "_state")
        if original is None or isinstance(value, torch.Tensor):
            raise ValueError(f"cannot fuse a function that sets the attribute {name}; return the value instead")
        setattr(original, name, value)
        attributes[name] = value

    def __repr__(self) -> str:
        return f"<{self.__class__.__name__}>"

    def __bool__(self) -> bool:
        kind = self.__class__
        return bool(self.__bool__() if hasattr(kind, "__bool__") else not hasattr(kind, "__len__") or len(self))  # type: ignore[arg-type]

    def __eq__(self, other: object) -> bool:
        if self.__class__.__eq__ is object.__eq__:
            raise ValueError("cannot fuse a function that compares objects by identity; compare their attributes")
        return bool(self.__class__.__eq__(self, other))

    def __hash__(self) -> int:
        if self.__class__.__hash__ is object.__hash__:
            raise ValueError(f"cannot fuse a function that keeps {self!r} in a set or as a key; look it up outside")
        return self.__class__.__hash__(self)


class CallableStandIn(StandIn):
    __slots__ = ()


def _forwarding(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)


# Python looks these up on the type, and so past `__getattribute__`.
CallableStandIn.__call__ = _forwarding("__call__")  # type: ignore[method-assign]
for _name in ("getitem", "len", "iter", "contains", "float", "enter", "exit", "add", "radd", "mul", "rmul"):
    setattr(StandIn, f"__{_name}__", _forwarding(f"__{_name}__"))
