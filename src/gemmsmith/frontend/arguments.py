"""The one flattener. It splits a call into tensors, floats, and a *spec* of everything else, which is part of a key.

A function is flattened too: into its code, and whatever its globals, closure and defaults hold now. An object is
flattened into the attributes that are read of it. So two calls share a trace only if all that it can have read is
equal, and no key keeps a user's tensor or module alive. torch.compile traces `flatten`, and so guards on the same.
"""

import collections
import enum
import functools
import numbers
import pkgutil
import sys
import threading
import types
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter

from gemmsmith import internals
from gemmsmith.frontend import closures, modules
from gemmsmith.frontend.quantized import Form, QuantizedTensor, parts_of, wrap_parts
from gemmsmith.planning.schedule import Schedule, from_text, to_text

Spec = Any  # None, a string or a dtype stands for itself. A tuple starts with the kind of thing that it describes.
TENSOR, NUMBER, ABSENT = 0, 1, 2

ORIGINAL = "_gemmsmith_original"  # The attribute of a fused function that holds the user's own.

_DICTIONARIES = (dict, collections.OrderedDict, collections.Counter)
_VALUES = (bytes, range, frozenset, enum.Enum, numbers.Number, torch.device, torch.memory_format, type(...))
_BUILTINS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_UNSET = object()


class Walk(NamedTuple):
    """Where `flatten` is, among functions and objects."""

    scope: Any = None  # The code of the outermost function.
    path: tuple[Any, ...] = ()  # The functions and objects that enclose this item.
    originals: list[Any] | None = None  # If given, it collects each function, object and mutable container.

    def into(self, item: Any, code: Any = None) -> "Walk":
        return Walk(code if self.scope is None else self.scope, (*self.path, item), self.originals)


class Unflattenable(TypeError):
    """torch.compile cannot guard on an object."""


def flatten(items: Iterable[Any], tensors: list[Tensor], floats: list[Any], walk: Walk = Walk()) -> tuple[Spec, ...]:  # noqa: B008
    """Returns a spec for each item. Every call pays for this, so the commonest kinds are tested inline."""
    specs: list[Spec] = []
    for item in items:
        kind = type(item)
        if item is None:
            specs.append(None)
        elif kind is Tensor or kind is Parameter:
            tensors.append(item)
            specs.append(TENSOR)
        elif kind is str or kind is torch.dtype:
            specs.append(item)
        elif kind is bool:
            specs.append(("value", True, True) if item else ("value", True, False))  # With its kind, since True == 1.
        elif isinstance(item, QuantizedTensor):
            tensors += parts_of(item) if kind is QuantizedTensor else item._parts
            specs.append(("quantized", *item._form))
        else:
            specs.append(_spec(item, kind, tensors, floats, walk))
    return tuple(specs)


def _spec(item: Any, kind: Any, tensors: list[Tensor], floats: list[Any], walk: Walk) -> Spec:
    if kind is int or isinstance(item, torch.SymInt):
        is_leaked = kind is not int and isinstance(item, int)  # A stand-in for a size, which a function has kept.
        return "value", False, int(item) if is_leaked else internals.settled(item)
    if kind is types.FunctionType:
        # Inside another, a fused function is just more code. `functools.wraps` copies the attribute to its wrappers.
        if (original := getattr(item, ORIGINAL, None)) is not None and getattr(item, "__wrapped__", None) is original:
            return flatten((original,), tensors, floats, walk)[0]
        return _function_spec(item, tensors, floats, walk)
    if kind is Schedule:
        return "schedule", to_text(item)
    if isinstance(item, Tensor):
        tensors.append(item)
        return TENSOR
    if isinstance(item, float | torch.SymFloat):
        floats.append(item if kind is float or kind is torch.SymFloat else float(item))
        return NUMBER
    if isinstance(item, tuple) and (kind is tuple or hasattr(item, "_fields") or isinstance(item, torch.Size)):
        return "tuple", kind if hasattr(item, "_fields") else None, flatten(item, tensors, floats, walk)
    if isinstance(item, types.ModuleType) and closures.is_library(item.__name__):
        return "library", item.__name__
    if item is _UNSET:
        return ABSENT
    if isinstance(item, type):
        return "value", tuple([_constant(getattr(item, name, None)) for name in closures.constant_names(item)]), item
    if isinstance(item, numbers.Number) and not torch.compiler.is_dynamo_compiling():
        return "value", (kind, repr(item)), item  # NumPy's 0.0 equals its -0.0.
    if isinstance(item, _VALUES) or (kind in _BUILTINS and closures.is_library_builtin(item)):
        return "value", kind, item
    if kind is slice:
        return "slice", flatten((item.start, item.stop, item.step), tensors, floats, walk)
    if kind is types.MethodType:
        return "method", flatten((item.__func__, item.__self__), tensors, floats, walk)
    if kind is functools.partial:
        return "partial", flatten((item.func, tuple(item.args), dict(item.keywords)), tensors, floats, walk)
    for depth, outer in enumerate(walk.path):
        if outer is item:
            return "enclosing", depth
    if walk.originals is not None:
        walk.originals.append(item)
    if kind is list:
        return "list", flatten(item, tensors, floats, walk)
    if kind in _DICTIONARIES:
        keys = flatten(item.keys(), tensors, floats, walk)
        return "dict", None if kind is dict else kind, keys, flatten(item.values(), tensors, floats, walk)
    if isinstance(item, types.ModuleType) or closures.is_record(kind):
        return _object_spec(item, item.__name__ if isinstance(item, types.ModuleType) else kind, tensors, floats, walk)
    if torch.compiler.is_dynamo_compiling():
        raise Unflattenable(f"a fused function reads a {kind.__name__}, which torch.compile cannot guard on")
    owner = item.__self__ if kind is types.BuiltinMethodType else item
    return "opaque", _Identity(item), _contents(owner, walk), _attributes(owner)


def _function_spec(function: Any, tensors: list[Tensor], floats: list[Any], walk: Walk) -> Spec:
    code = function.__code__
    if (names := closures.global_names(code)) is None:
        return "value", None, function
    for depth, outer in enumerate(walk.path):
        if outer is function:
            return "enclosing", depth
    if walk.originals is not None:
        walk.originals.append(function)
    compiling = torch.compiler.is_dynamo_compiling()
    if names and compiling and (module := closures.defining_module(code)):
        read = [getattr(sys.modules[module], name, _UNSET) for name in names]
    else:
        read = [function.__globals__.get(name, _UNSET) for name in names]
    for index in range(len(code.co_freevars)):
        try:
            read.append(function.__closure__[index].cell_contents)
        except ValueError:  # It is not assigned yet.
            read.append(_UNSET)
    keywords = function.__kwdefaults__ if code.co_kwonlyargcount else None  # Dynamo 2.11 cannot always read it.
    read += (function.__defaults__, keywords, None if compiling else function.__dict__ or None)
    return "function", code, flatten(read, tensors, floats, walk.into(function, code))


def _object_spec(item: Any, kind: Any, tensors: list[Tensor], floats: list[Any], walk: Walk) -> Spec:
    names = closures.attribute_names(walk.scope, kind)
    calls = modules.CALLS if isinstance(item, torch.nn.Module) else ()
    read = [modules.callee(item, name) if name in calls else getattr(item, name, _UNSET) for name in names]
    return "object", walk.scope, kind, callable(item), names, flatten(read, tensors, floats, walk.into(item))


def _constant(item: Any, depth: int = 3) -> Any:
    """Describes the numbers, strings and dtypes in an item that a function reads itself, and not through a stand-in."""
    if isinstance(item, int | float):
        return repr(internals.settled(item))
    if depth and isinstance(item, tuple | list | dict):
        parts = [*item.keys(), *item.values()] if isinstance(item, dict) else item
        return tuple([_constant(part, depth - 1) for part in parts])
    return (item,) if isinstance(item, str | torch.dtype) else item is None


def _attributes(item: Any) -> Any:
    """Describes the public attributes of an object that has no stand-in, such as a `threading.local`."""
    held = vars(item) if type(item).__dictoffset__ or isinstance(item, threading.local) else {}
    return _constant({name: value for name, value in held.items() if not name.startswith("_")})


def _contents(item: Any, walk: Walk) -> Any:
    """Describes what a container of an unknown kind holds. Its floats are constants, and its tensors out of reach."""
    if hasattr(type(item), "tobytes"):
        return item.tobytes()
    if not isinstance(item, Collection):
        return None
    held = dict.items(item) if isinstance(item, dict) else item.items() if isinstance(item, Mapping) else item
    floats: list[Any] = []
    return flatten(held, [], floats, walk.into(item)._replace(originals=None)), repr(floats)


class _Identity:
    """Equal only for the very same object, which it does not keep alive unless the object's type leaves no choice."""

    __slots__ = ("_hash", "_reference")

    def __init__(self, item: Any) -> None:
        self._hash = id(item)
        self._reference = weakref.ref(item) if type(item).__weakrefoffset__ else lambda: item

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._reference() is other._reference() is not None


class Leaves(Protocol):
    """Supplies what `flatten` took out."""

    def tensor(self) -> Any: ...
    def quantized_tensor(self, form: Form) -> Any: ...
    def python_float(self) -> Any: ...


class _Outputs:
    """The leaves of a call's result."""

    def __init__(self, outputs: Iterable[Tensor]) -> None:
        self._outputs = iter(outputs)

    def tensor(self) -> Tensor:
        return next(self._outputs)

    def quantized_tensor(self, form: Form) -> QuantizedTensor:
        return wrap_parts([next(self._outputs) for _ in form.row.parts], form)

    def python_float(self) -> Any:
        raise AssertionError("a result has no numbers")


class Unflattener:
    """Makes items from specs. With `originals`, one that has no leaves is the original itself, and not a copy."""

    def __init__(self, leaves: Leaves, originals: Iterator[Any] | None = None) -> None:
        self._leaves, self._originals = leaves, originals
        self._path: list[Any] = []
        self._replaced = 0

    def item(self, spec: Spec) -> Any:
        if spec == ABSENT:
            return _UNSET
        if isinstance(spec, int):
            self._replaced += 1
            return self._leaves.tensor() if spec == TENSOR else self._leaves.python_float()
        if not isinstance(spec, tuple):
            return spec
        match spec[0]:
            case "value":
                return spec[2]
            case "quantized":
                self._replaced += 1
                return self._leaves.quantized_tensor(Form(*spec[1:]))
            case "tuple":
                return tuple(self._items(spec[2])) if spec[1] is None else spec[1](*self._items(spec[2]))
            case "schedule":
                return from_text(spec[1])
            case "library":
                return sys.modules.get(spec[1]) or pkgutil.resolve_name(spec[1])  # As for `torch.ops.aten`.
            case "slice":
                return slice(*self._items(spec[1]))
            case "method":
                return types.MethodType(*self._items(spec[1]))
            case "partial":
                function, args, keywords = self._items(spec[1])
                return functools.partial(function, *args, **keywords)
            case "enclosing":
                self._replaced += 1
                return self._path[spec[1]]
        original, before = None if self._originals is None else next(self._originals), self._replaced
        copy = self._copy(spec, original)
        return copy if original is None or self._replaced > before else original

    def _items(self, specs: tuple[Spec, ...]) -> list[Any]:
        return [self.item(spec) for spec in specs]

    def _within(self, outer: Any, specs: tuple[Spec, ...]) -> list[Any]:
        self._path.append(outer)
        items = self._items(specs)
        self._path.pop()
        return items

    def _copy(self, spec: Spec, original: Any) -> Any:
        match spec[0]:
            case "list":
                return self._items(spec[1])
            case "dict":
                items = dict(zip(self._items(spec[2]), self._items(spec[3]), strict=True))
                return items if spec[1] is None else spec[1](items)
            case "function":
                return self._function(spec[1], spec[2], {} if original is None else original.__globals__)
            case "object":
                return self._stand_in(original, *spec[1:])
        return original

    def _function(self, code: types.CodeType, specs: tuple[Spec, ...], scope: dict[str, Any]) -> Any:
        names, cells = closures.global_names(code) or (), tuple(types.CellType() for _ in code.co_freevars)
        function = types.FunctionType(code, dict(scope), closure=cells)
        *read, function.__defaults__, function.__kwdefaults__, attributes = self._within(function, specs)
        function.__dict__.update(attributes or {})
        if "type" in names:
            function.__globals__["type"] = closures.TypeOf
            self._replaced += 1
        function.__globals__.update(pair for pair in zip(names, read, strict=False) if pair[1] is not _UNSET)
        for cell, value in zip(cells, read[len(names) :], strict=True):
            if value is not _UNSET:
                cell.cell_contents = value
        return function

    def _stand_in(
        self, original: Any, scope: Any, kind: Any, is_callable: bool, names: tuple[str, ...], specs: tuple[Spec, ...]
    ) -> Any:
        self._replaced += 1
        attributes, absent = dict[str, Any](), [name for name, spec in zip(names, specs, strict=True) if spec == ABSENT]
        make = closures.CallableStandIn if is_callable else closures.StandIn
        stand_in = make(scope, kind, attributes, absent, original)
        read = zip(names, self._within(stand_in, specs), strict=True)
        attributes.update(pair for pair in read if pair[1] is not _UNSET)
        return stand_in


def result_of(spec: Spec, outputs: Iterable[Tensor]) -> Any:
    """Puts a program's outputs together into what the call returns."""
    return Unflattener(_Outputs(outputs)).item(spec)
