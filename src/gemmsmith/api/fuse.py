"""`fuse`, which traces a user's function or module into one program."""

import functools
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch import nn

from gemmsmith.frontend.arguments import ORIGINAL
from gemmsmith.frontend.calls import call
from gemmsmith.frontend.recording import Recording, check_schedule, thread
from gemmsmith.frontend.tracer.trace import trace
from gemmsmith.planning.schedule import Schedule

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Module = TypeVar("Module", bound=nn.Module)


@overload
def fuse(function: Module, *, schedule: Schedule | None = None) -> Module: ...
@overload
def fuse(
    function: Callable[Parameters, Result], *, schedule: Schedule | None = None
) -> Callable[Parameters, Result]: ...
@overload
def fuse(
    *, schedule: Schedule | None = None
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]: ...
def fuse(function: Any = None, *, schedule: Schedule | None = None) -> Any:
    """Runs products and pointwise PyTorch code as one kernel for each product, or pair that share an operand.

    Sums and epilogues are fp32, rounded where a value is stored or cast. The function may take and close over
    tensors and numbers, and returns tensors. What cannot fuse raises a ValueError that names its line.
    docs/fusion.md lists what can.

    Of an `nn.Module` it returns a module that shares all its state, and whose `forward` is fused.

    >>> @fuse
    ... def swiglu(x, w_gate, w_up):
    ...     return torch.nn.functional.silu(x @ w_gate.T) * (x @ w_up.T)
    >>> swiglu(torch.ones(2, 8), torch.ones(4, 8), torch.ones(4, 8)).shape
    torch.Size([2, 4])
    """
    check_schedule(schedule)
    if function is None:
        return functools.partial(fuse, schedule=schedule)
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}")
    if isinstance(function, nn.Module) and "forward" not in vars(function):
        twin = _blank_module(type(function), schedule)
        object.__setattr__(twin, "__dict__", vars(function))
        return twin
    name = str(getattr(function, "__name__", type(function).__name__))
    if isinstance(function, types.MethodType):  # As a method, it follows its object into a deep copy.
        return types.MethodType(_fused_function(function.__func__, name, schedule), function.__self__)
    return _fused_function(function, name, schedule)


def _blank_module(kind: Any, schedule: Schedule | None) -> Any:
    """Returns a fused module with no state yet. Pickles name this function."""
    return object.__new__(_fused_class(kind, kind.forward, schedule))


@functools.lru_cache(maxsize=256)
def _fused_class(kind: Any, forward: Any, schedule: Schedule | None) -> type:
    """A model's layers share one subclass, and so one trace."""
    attributes = {
        "__module__": kind.__module__,
        "__reduce_ex__": lambda self, _: (_blank_module, (kind, schedule), self.__getstate__()),
        "forward": _fused_function(forward, kind.__name__, schedule),
        ORIGINAL: kind,
    }
    return type(kind)(kind.__name__, (kind,), attributes)  # type: ignore[no-any-return]


def _fused_function(function: Any, name: str, schedule: Schedule | None) -> Any:
    def fused(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and thread.recording:
            return function(*args, **kwargs)
        return call(_fused, (name, schedule, function, (args, kwargs or None)))

    fused.__code__ = fused.__code__.replace()  # torch.compile counts recompilations by code object.
    functools.update_wrapper(fused, function, updated=())
    setattr(fused, ORIGINAL, function)
    return fused


def _fused(recording: Recording, name: str, schedule: Any, function: Any, argument: Any) -> Any:
    recording.name, (args, kwargs) = name, argument
    recording.use_schedule(schedule)
    return trace(recording, function, args, kwargs or {})
