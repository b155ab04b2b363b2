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
from gemmsmith.ops.checks import Options, checked_result, schedule_text
from gemmsmith.ops.settings import settings

OUT_WITH_GRADIENT = "out cannot be differentiated or transformed; leave it out, or call under torch.no_grad()"

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_TERMS = "Tensor a, Tensor b, Tensor? bias, Tensor? c, Scalar alpha, Scalar beta"
_OPTIONS = (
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


def keeps_preactivation(tensors: tuple[Tensor | None, ...], activation: str | None) -> bool:
    return gradients.needs_preactivation(activation) and route_of(tensors)[1]


def product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    alpha: float,
    beta: float,
    out: Tensor | None,
    options: Options,
) -> Tensor:
    route, differentiable = route_of((a, b, bias, c, out))
    if route == "launch" and not differentiable:
        return run_product(a, b, bias, c, alpha, beta, out, options)[0]
    if out is not None:
        if differentiable:
            raise ValueError(OUT_WITH_GRADIENT)
        other_c = None if c is out else c
        torch.ops.gemmsmith.matmul_into.default(out, c is out, a, b, bias, other_c, alpha, beta, *options)
        return out
    if differentiable and gradients.needs_preactivation(options.activation):
        options = options._replace(keep_preactivation=True)
    if route == "transform":
        results = _Transformed.apply(a, b, bias, c, alpha, beta, *options)
    elif route == "operator":
        results = torch.ops.gemmsmith.matmul.default(a, b, bias, c, alpha, beta, *options)
    else:
        results = _Eager.apply(a, b, bias, c, alpha, beta, options)
    result: Tensor = results[0]
    return result


def _multiply(a: Tensor, b: Tensor, alpha: float, options: Options) -> Tensor:
    return product(a, b, None, None, alpha, 1, None, options)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        a, b, bias, c, alpha, beta, options = inputs
        results = tuple(run_product(a, b, bias, c, alpha, beta, None, options))
        gradients.save(ctx, inputs, results, options)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_z: Tensor | None = None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return (*gradients.backward(ctx, grad, grad_z, _multiply), None, None, None)


def _matmul(
    a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor | None, alpha: float, beta: float, *options: Any
) -> Any:
    """The result and the pre-activation, which is empty unless it is kept."""
    result, *kept = run_product(a, b, bias, c, alpha, beta, None, Options(*options))
    return result, kept[0] if kept else result.new_empty(0)


def _fake_matmul(
    a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor | None, alpha: float, beta: float, *rest: Any
) -> Any:
    options = Options(*rest)
    shape, dtype = checked_result(a, b, bias, c, None, options)
    return a.new_empty(shape, dtype=dtype), a.new_empty(shape if options.keep_preactivation else 0, dtype=dtype)


def _matmul_into(out: Tensor, c_is_out: bool, *terms: Any) -> None:
    a, b, bias, c, alpha, beta, *options = terms
    run_product(a, b, bias, out if c_is_out else c, alpha, beta, out, Options(*options))


def _fake_matmul_into(out: Tensor, c_is_out: bool, *terms: Any) -> None:
    a, b, bias, c, _, _, *options = terms
    checked_result(a, b, bias, c, out, Options(*options))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    options = Options(*inputs[6:])
    if gradients.needs_preactivation(options.activation) and not options.keep_preactivation:
        raise ValueError(f"the gradient of activation={options.activation!r} needs keep_preactivation=True")
    gradients.save(ctx, inputs, output, options)


def _backward(ctx: Any, grad: Tensor | None, grad_z: Tensor | None) -> tuple[Tensor | None, ...]:
    return (*gradients.backward(ctx, grad, grad_z, _multiply), *[None] * (2 + len(Options._fields)))


_operator = torch.library.custom_op(
    "gemmsmith::matmul", _matmul, mutates_args=(), schema=f"({_TERMS}, {_OPTIONS}) -> (Tensor, Tensor)"
)
_operator.register_fake(_fake_matmul)
_operator.register_autograd(_backward, setup_context=_setup_context)

torch.library.custom_op(
    "gemmsmith::matmul_into",
    _matmul_into,
    mutates_args=("out",),
    schema=f"(Tensor(a!) out, bool c_is_out, {_TERMS}, {_OPTIONS}) -> ()",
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
        saved = inputs[0], inputs[1], output[ctx.options.keep_preactivation]
        ctx.save_for_backward(*saved)  # vmap wants the same tensors saved for both directions.
        ctx.save_for_forward(*saved)

    @staticmethod
    def jvp(ctx: Any, *changes: Tensor | None) -> tuple[Tensor, Tensor]:
        change, change_z = gradients.tangents(ctx, changes[:4], _multiply)
        return change, change_z if ctx.options.keep_preactivation else change.new_empty(0)
