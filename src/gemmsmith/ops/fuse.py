"""`fuse`, and the same for code of ours around a function of the user's."""

import functools
import types
import uuid
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

import torch
from torch import Tensor

from gemmsmith.ops import routes
from gemmsmith.ops.calls import remember
from gemmsmith.ops.checks import schedule_text
from gemmsmith.ops.fusion import names, operators
from gemmsmith.ops.fusion.fusion import Adapter, Function, Fusion, Invocation
from gemmsmith.ops.fusion.state import tracing
from gemmsmith.planning.schedule import Schedule

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Fused(NamedTuple):
    """A call of a fused function that is yet to be made."""

    fusion: Fusion
    call: Invocation


_decorated: weakref.WeakKeyDictionary[Any, tuple[Fusion, Function]] = weakref.WeakKeyDictionary()
_adapted: dict[Any, Fusion] = {}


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

    >>> @fuse
    ... def swiglu(x, w_gate, w_up):
    ...     return torch.nn.functional.silu(x @ w_gate.T) * (x @ w_up.T)
    >>> swiglu(torch.ones(2, 8), torch.ones(4, 8), torch.ones(4, 8)).shape
    torch.Size([2, 4])
    """
    text = "" if schedule is None else schedule_text(schedule)
    if function is None:
        return functools.partial(fuse, schedule=schedule)
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}")
    fusion = Fusion(function, lambda function, args, kwargs: function(*args, **kwargs), text)
    global_names = fusion.names
    identity = uuid.uuid4().hex  # torch.compile guards on this, and not on a function's closure.
    token_of = operators.constant_result(lambda _, *pictures: operators.token_of(fusion, function, *pictures))

    def fused(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            if tracing.active:
                return function(*args, **kwargs)
            call = fusion.invocation(function, args, kwargs)
            if _may_launch(call):
                return fusion.run(call)
        return operators.run(
            lambda *pictures: token_of(identity, *pictures), names.read(function, global_names), args, kwargs
        )

    fused.__code__ = fused.__code__.replace()  # torch.compile counts recompilations by code object.
    functools.update_wrapper(fused, function, updated=())
    setattr(fused, names.ORIGINAL, (function, global_names))
    _decorated[fused] = fusion, function
    return fused


def _may_launch(call: Invocation) -> bool:
    route, _ = routes.route_of([value for value in call.values if isinstance(value, Tensor)])
    if route == "transform":
        raise ValueError(
            "a fused function or activation has no rule for torch.func or forward mode; use a named activation"
        )
    return route == "launch"


def as_fused(op: Any, args: Any, kwargs: Any) -> Fused | None:
    if not isinstance(op, types.FunctionType) or op not in _decorated:
        return None
    fusion, function = _decorated[op]
    return Fused(fusion, fusion.invocation(function, args, kwargs))


def _fusion_around(adapter: Adapter, function: Function) -> Fusion:
    """A lambda that is written inside a loop is a new function each time, with the same code."""
    code = (function.__code__, id(function.__globals__)) if isinstance(function, types.FunctionType) else function
    return _adapted.get((adapter, code)) or remember(_adapted, (adapter, code), Fusion(function, adapter, ""))


@operators.constant_result
def _names_around(adapter: Adapter, function: Function) -> tuple[str, ...]:
    return _fusion_around(adapter, function).names


@operators.constant_result
def _token_around(adapter: Adapter, function: Function, *pictures: Any) -> str:
    return operators.token_of(_fusion_around(adapter, function), function, *pictures)


def as_adapted(adapter: Adapter, function: Function, args: tuple[Any, ...]) -> Fused:
    fusion = _fusion_around(adapter, function)
    return Fused(fusion, fusion.invocation(function, args, {}))


def run_adapted(adapter: Adapter, function: Function, args: tuple[Any, ...]) -> Any:
    """`adapter(function, args, {})`, fused: code of ours around a pointwise function of the user's."""
    if not torch.compiler.is_dynamo_compiling():
        if tracing.active:
            return adapter(function, args, {})
        fused = as_adapted(adapter, function, args)
        if _may_launch(fused.call):
            return fused.fusion.run(fused.call)
    named = names.read(function, _names_around(adapter, function))
    return operators.run(lambda *pictures: _token_around(adapter, function, *pictures), named, args, {})
