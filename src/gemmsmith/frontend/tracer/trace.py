"""Calls a user's function with stand-ins, and sends each of PyTorch's functions and methods to its handler."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmsmith.frontend.recording import Recording, Traced, TracedNumber, TracedQuantized, thread
from gemmsmith.frontend.tracer import handlers
from gemmsmith.frontend.tracer.handlers import HANDLERS, Handler

MOST_OPERATIONS = 2000

_READS_A_VALUE = ("bool", "float", "int", "index", "item", "tolist", "numpy", "array", "nonzero", "equal", "allclose")
_RANDOM = ("rand", "dropout", "bernoulli", "normal", "uniform", "multinomial", "empty")
_ABOUT_MEMORY = ("is_contiguous", "stride", "storage_offset", "data_ptr", "requires_grad", "is_leaf", "grad_fn")

# PyTorch's parser takes NumPy's keywords and Python's types too, and ATen calls the first argument `self`.
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x2": "other", **dict.fromkeys(("x", "a", "x1", "self"), "input")}


def trace(recording: Recording, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns `function(*args, **kwargs)`, whose tensors are stand-ins."""
    recording.has_traced = True
    outer, thread.recording = thread.recording, recording
    try:
        with _Mode():
            return function(*args, **kwargs)
    finally:
        thread.recording = outer


def record(recording: Recording, name: str, handler: Handler, /, *args: Any, **kwargs: Any) -> Any:
    """Records one operation of the user's."""
    with recording.at_users_line(name):
        if recording is not thread.recording:
            raise recording.refuse("it was given a tensor from inside a fused function, which has no values")
        if kwargs.pop("out", None) is not None:
            raise recording.refuse("it writes to out; return the value instead")
        if recording.grad_enabled and not torch.is_grad_enabled():
            raise recording.refuse("it is under no_grad or in an autograd.Function, which would be lost; use .detach()")
        recording.operation_count += 1
        if recording.operation_count > MOST_OPERATIONS:
            raise recording.refuse(f"a fused function may have at most {MOST_OPERATIONS} operations; fuse it in parts")
        kwargs = {_KEYWORDS.get(keyword, keyword): handlers.as_dtype(value) for keyword, value in kwargs.items()}
        if not args and "input" in kwargs and name != "where":
            args = (kwargs.pop("input"),)
        return handler(recording, *args, **kwargs)


class _Mode(torch.overrides.TorchFunctionMode):
    """Sees every function of PyTorch's. The methods that the tracer knows are the stand-ins' own."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs = thread.recording, kwargs or {}
        assert recording
        name = getattr(func, "overloadpacket", func).__name__
        name = func.__self__.__name__ if name in ("__get__", "__set__") else name
        if handler := _FUNCTIONS.get(getattr(func, "overloadpacket", func)):
            return record(recording, name, handler, *args, **kwargs)
        # Some, such as the one behind `no_grad`, concern no tensor.
        if not any(map(_has_tensors, (*args, *kwargs.values()))) and not _has_tensors(result := func(*args, **kwargs)):
            return result
        with recording.at_users_line(name := name.strip("_")):
            if name in _READS_A_VALUE:
                raise recording.refuse("it needs a tensor's value on the host, as a branch does; use torch.where")
            if name in _ABOUT_MEMORY:
                raise recording.refuse("one trace serves all strides, with or without gradients; do that outside")
            if any(word in name for word in _RANDOM):
                raise recording.refuse("an epilogue draws no random numbers")
            raise recording.refuse(f"{name} is not an operation that an epilogue has")


def _has_tensors(item: Any) -> bool:
    return any(map(_has_tensors, item)) if isinstance(item, tuple | list) else isinstance(item, Tensor | TracedNumber)


_FUNCTIONS: dict[Any, Handler] = {
    getattr(owner, name): handler
    for name, handler in HANDLERS.items()
    for owner in (torch, F, torch.special, torch.linalg, Tensor, torch.ops.aten)
    if callable(getattr(owner, name, None))
}

_OPERATORS = {"truediv": "div", "and": "bitwise_and", "or": "bitwise_or", "invert": "bitwise_not", "pos": "positive"}
_OPERATORS |= {name: name for name in ("add", "sub", "mul", "pow", "matmul", "neg", "abs", "getitem")}
_OPERATORS |= {name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_METHODS = {name: (name, handler) for name, handler in HANDLERS.items() if name != "numel" and hasattr(Tensor, name)}
_METHODS["where"] = "where", lambda r, input, condition, other: HANDLERS["where"](r, condition, input, other)
_METHODS["data"], _METHODS["__setitem__"] = ("data", HANDLERS["detach"]), ("setitem", handlers.set_item)
for _operator, _name in _OPERATORS.items():
    _METHODS[f"__{_operator}__"] = _name, HANDLERS[_name]
    if hasattr(Tensor, f"__r{_operator}__"):
        # A sum or a product keeps its tensor first, as PyTorch's does.
        _handler = HANDLERS[_name] if _name in ("add", "mul") else handlers.reflected(HANDLERS[_name])
        _METHODS[f"__r{_operator}__"] = _name, _handler
    if hasattr(Tensor, f"__i{_operator}__"):
        _METHODS[f"__i{_operator}__"] = _name, functools.partial(handlers.in_place, HANDLERS[_name])
_METHODS["__rtruediv__"] = "div", lambda r, right, left: HANDLERS["mul"](r, HANDLERS["reciprocal"](r, right), left)
_METHODS |= {f"__{name}__": (name, handlers.comparing(name)) for name in ("eq", "ne")}
_FUNCTIONS |= {getattr(Tensor, name): _METHODS[name][1] for name in _METHODS if callable(getattr(Tensor, name))}


def _method(name: str, handler: Handler) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: record(self.recording, name, handler, self, *args, **kwargs)


# As methods of their own, they take symbolic sizes where PyTorch's parser would not.
for _attribute, (_name, _handler) in _METHODS.items():
    _function = _method(_name, _handler)
    _property = property(_function, _method(_name, handlers.set_attribute))
    setattr(Traced, _attribute, _function if callable(getattr(Tensor, _attribute)) else _property)
TracedQuantized.dequantize = _method("dequantize", handlers.converted)  # type: ignore[method-assign]
