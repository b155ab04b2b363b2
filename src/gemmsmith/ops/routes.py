"""The ways from a public function to a launch, each only as heavy as the call needs.

- Plain tensors and no gradient: straight to the launch.
- Plain tensors and a gradient: through an autograd function.
- torch.compile, fake tensors, subclasses and dispatch modes: through the operators `gemmsmith::*`.
- torch.func and forward mode: through an autograd function around the operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gemmsmith.ops import gradients
from gemmsmith.ops.calls import run_again, run_product
from gemmsmith.ops.checks import Options, Terms, checked_result, schedule_text
from gemmsmith.ops.fusion.state import tracing
from gemmsmith.runtime.settings import settings

OUT_WITH_GRADIENT = "out cannot be differentiated or transformed; leave it out, or call under torch.no_grad()"
OUT_WHILE_FUSING = "out= cannot be fused, since a fused function changes no argument; return the value"

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_TERMS = "Tensor a, Tensor b, Tensor? bias, Tensor? c, Tensor? offsets, Scalar alpha, Scalar beta"
OPTIONS_SCHEMA = (
    "bool linear, str? activation, ScalarType? out_dtype, str schedule, bool batch_invariant, bool keep_preactivation"
)


def route_of(tensors: Sequence[Tensor | None]) -> tuple[str, bool]:
    """Which way the call must go, and whether it needs a gradient. Every call pays for this, so it is one loop."""
    route, requires_grad = "launch", False
    if torch.compiler.is_compiling():
        route = "operator"
    elif torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "transform", True
    elif torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        route = "operator"
    for tensor in tensors:
        if tensor is not None:
            if route == "launch" and (type(tensor) not in _PLAIN_TYPES or tensor.is_neg()):
                route = "operator"
            if tensor.requires_grad:
                requires_grad = True
    return route, requires_grad and torch.is_grad_enabled()


def shortcut(
    is_linear: bool, a: Any, b: Any, bias: Any, activation: Any, out_dtype: Any, schedule: Any
) -> Tensor | None:
    """The result of a repeated call of the commonest kind, before any argument is checked; else None."""
    if torch.compiler.is_dynamo_compiling() or torch._C._is_any_autocast_enabled():
        return None
    if type(a) not in _PLAIN_TYPES or type(b) not in _PLAIN_TYPES or not (bias is None or type(bias) in _PLAIN_TYPES):
        return None
    if route_of((a, b, bias)) != ("launch", False):
        return None
    text = "" if schedule is None else schedule_text(schedule)
    return run_again(a, b, bias, (is_linear, activation, out_dtype, text, settings.batch_invariant, False))


def with_preactivation(options: Options, differentiable: bool) -> Options:
    keep = differentiable and gradients.needs_preactivation(options.activation)
    return options._replace(keep_preactivation=True) if keep else options


def product(terms: Terms, out: Tensor | None, options: Options) -> Tensor:
    route, differentiable = route_of((*terms[:5], out))
    if route == "launch" and not differentiable:
        return run_product(terms, out, options)[0]
    if out is not None:
        if tracing.active:
            raise ValueError(OUT_WHILE_FUSING)
        if differentiable:
            raise ValueError(OUT_WITH_GRADIENT)
        others = terms._replace(c=None) if terms.c is out else terms
        torch.ops.gemmsmith.matmul_into.default(out, terms.c is out, *others, *options)
        return out
    if tracing.active:  # PyTorch logs a traceback for a TypeError that comes from inside an operator.
        checked_result(terms, None, options)
    options = with_preactivation(options, differentiable)
    if route == "transform":
        results = _Transformed.apply(*terms, *options)
    elif route == "operator":
        results = torch.ops.gemmsmith.matmul.default(*terms, *options)
    else:
        results = _Eager.apply(*terms, options)
    result: Tensor = results[0]
    return result


def _multiply(terms: Terms, options: Options) -> Tensor:
    return product(terms, None, options)


def unpacked(flat: Sequence[Any]) -> tuple[Terms, Options]:
    """From an operator's arguments."""
    count = len(Terms._fields)
    return Terms(*flat[:count]), Options(*flat[count:])


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        terms, options = Terms(*inputs[:-1]), inputs[-1]
        results = tuple(run_product(terms, None, options))
        gradients.save(ctx, terms, results, options)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_z: Tensor | None = None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return (*gradients.backward(ctx, grad, grad_z, _multiply), None, None, None, None)


def _matmul(*flat: Any) -> Any:
    """The result and the pre-activation, which is empty unless it is kept."""
    terms, options = unpacked(flat)
    result, *kept = run_product(terms, None, options)
    return result, kept[0] if kept else result.new_empty(0)


def _fake_matmul(*flat: Any) -> Any:
    terms, options = unpacked(flat)
    shape, dtype = checked_result(terms, None, options)
    return tuple(terms.a.new_empty(own, dtype=dtype) for own in (shape, shape if options.keep_preactivation else 0))


def _matmul_into(out: Tensor, c_is_out: bool, *flat: Any) -> None:
    terms, options = unpacked(flat)
    run_product(terms._replace(c=out) if c_is_out else terms, out, options)


def _fake_matmul_into(out: Tensor, c_is_out: bool, *flat: Any) -> None:
    terms, options = unpacked(flat)
    checked_result(terms, out, options)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    terms, options = unpacked(inputs)
    if gradients.needs_preactivation(options.activation) and not options.keep_preactivation:
        raise ValueError(f"the gradient of activation={options.activation!r} needs keep_preactivation=True")
    gradients.save(ctx, terms, output, options)


def _backward(ctx: Any, grad: Tensor | None, grad_z: Tensor | None) -> tuple[Tensor | None, ...]:
    return (*gradients.backward(ctx, grad, grad_z, _multiply), *[None] * (3 + len(Options._fields)))


_operator = torch.library.custom_op(
    "gemmsmith::matmul", _matmul, mutates_args=(), schema=f"({_TERMS}, {OPTIONS_SCHEMA}) -> (Tensor, Tensor)"
)
_operator.register_fake(_fake_matmul)
_operator.register_autograd(_backward, setup_context=_setup_context)

torch.library.custom_op(
    "gemmsmith::matmul_into",
    _matmul_into,
    mutates_args=("out",),
    schema=f"(Tensor(a!) out, bool c_is_out, {_TERMS}, {OPTIONS_SCHEMA}) -> ()",
).register_fake(_fake_matmul_into)


class _Transformed(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(_backward)  # type: ignore[assignment]

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return torch.ops.gemmsmith.matmul.default(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        _setup_context(ctx, inputs, output)
        saved = inputs[0], inputs[1], output[ctx.options.keep_preactivation], inputs[4]
        ctx.save_for_backward(*saved)  # vmap wants the same tensors saved for both directions.
        ctx.save_for_forward(*saved)

    @staticmethod
    def jvp(ctx: Any, *changes: Tensor | None) -> tuple[Tensor, Tensor]:
        change, change_z = gradients.tangents(ctx, changes[:4], _multiply)
        return change, change_z if ctx.options.keep_preactivation else change.new_empty(0)
