"""`fuse`, and products whose activation is a function."""

import functools
import types
import uuid
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

import torch
from torch import Tensor

from gemmsmith.ops import routes
from gemmsmith.ops.admission import Admitted
from gemmsmith.ops.calls import check_out, remember
from gemmsmith.ops.checks import Options, schedule_text
from gemmsmith.ops.fusion import names, operators
from gemmsmith.ops.fusion.fusion import Function, Fusion, Invocation
from gemmsmith.ops.fusion.state import tracing
from gemmsmith.planning.schedule import Schedule

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Fused(NamedTuple):
    """A call of a fused function that is yet to be made."""

    fusion: Fusion
    call: Invocation


_decorated: weakref.WeakKeyDictionary[Any, tuple[Fusion, Function]] = weakref.WeakKeyDictionary()
_activations: dict[Any, Fusion] = {}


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


def _activated(activation: Function, args: Any, kwargs: Any) -> Tensor:
    *terms, linear, out_dtype, schedule = args
    z = routes.product(*terms, None, Options(linear, None, out_dtype, schedule, False))  # type: ignore[call-arg,arg-type]
    result = activation(z)
    if not isinstance(result, Tensor) or result.shape != z.shape:
        raise ValueError("activation must be pointwise: it must return one tensor of its argument's shape")
    return result.to(z.dtype)


def _activation_fusion(activation: Function) -> Fusion:
    """A lambda that is written inside a loop is a new function each time, with the same code."""
    key = (
        (activation.__code__, id(activation.__globals__)) if isinstance(activation, types.FunctionType) else activation
    )
    return _activations.get(key) or remember(_activations, key, Fusion(activation, _activated, ""))


@operators.constant_result
def _activation_names(activation: Function) -> tuple[str, ...]:
    return _activation_fusion(activation).names


@operators.constant_result
def _activation_token(activation: Function, *pictures: Any) -> str:
    return operators.token_of(_activation_fusion(activation), activation, *pictures)


def _activation_args(admitted: Admitted) -> tuple[Any, ...]:
    *terms, out, options = admitted
    return *terms, options.linear, options.out_dtype if out is None else out.dtype, options.schedule


def as_activated(activation: Function, admitted: Admitted) -> Fused:
    fusion = _activation_fusion(activation)
    return Fused(fusion, fusion.invocation(activation, _activation_args(admitted), {}))


def activated_product(activation: Function, admitted: Admitted) -> Tensor:
    args, out = _activation_args(admitted), admitted[-2]
    result: Tensor
    if not torch.compiler.is_dynamo_compiling() and tracing.active:
        result = _activated(activation, args, {})
    elif not torch.compiler.is_dynamo_compiling() and _may_launch((fused := as_activated(activation, admitted)).call):
        if out is not None:
            check_out(out, admitted)
        result = fused.fusion.run(fused.call)
    else:
        named = names.read(activation, _activation_names(activation))
        result = operators.run(lambda *pictures: _activation_token(activation, *pictures), named, args, {})
    if out is not None and result.requires_grad:
        raise ValueError(routes.OUT_WITH_GRADIENT)
    return result if out is None else out.copy_(result)
