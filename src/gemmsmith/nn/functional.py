"""Linear layers whose input is quantised. Gradients pass the quantisation unchanged."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gemmsmith as gs
from gemmsmith.frontend.quantized import is_plain

Activation = str | Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def check_activation(activation: Any) -> None:
    if not callable(activation) and not (isinstance(activation, str) and activation in ACTIVATIONS):
        error = ValueError if isinstance(activation, str) else TypeError
        raise error(f"activation={activation!r} must be a pointwise function or one of {', '.join(ACTIVATIONS)}")


def activated(z: Tensor, activation: Activation | None) -> Tensor:
    return z if activation is None else ACTIVATIONS[activation](z) if isinstance(activation, str) else activation(z)


def needs_gradient(*operands: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(own, Tensor) and own.requires_grad for own in operands)


def autocast(x: Tensor) -> Tensor:
    device = x.device.type
    casts = device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(device)) if casts else x


def quantized_linear(
    x: Tensor, weight: Any, bias: Tensor | None, activation: Activation | None, x_format: str, recipe: bool
) -> Tensor:
    """With `recipe`, the weight is quantised too, and so are the operands of both gradients."""
    if x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"x has shape {tuple(x.shape)}, and its last dimension must be {weight.shape[1]}")
    rows = autocast(x).reshape(x.shape[:-1].numel(), x.shape[-1])
    if needs_gradient(x, weight, bias):
        result = activated(_QuantizedLinear.apply(rows, weight, bias, x_format, recipe), activation)
    else:
        result = _forward(rows, weight, bias, activation, x_format, recipe)
    return result.view(*x.shape[:-1], weight.shape[0])


def _forward(x: Tensor, weight: Any, bias: Any, activation: Activation | None, x_format: str, recipe: bool) -> Tensor:
    if is_plain(weight):
        weight = gs.quantize(weight, "fp8_block") if recipe else weight.to(x.dtype)
    bias = bias if bias is None or bias.dtype == x.dtype else bias.float()
    result: Tensor = gs.linear(gs.quantize(x, x_format), weight, bias, activation=activation, out_dtype=x.dtype)
    return result


class _QuantizedLinear(torch.autograd.Function):
    """It saves the weight itself, and no quantised copy, which would go stale or outlive a sharded weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Tensor | None, x_format: str, recipe: bool) -> Tensor:
        plain = is_plain(weight)
        ctx.save_for_backward(*((x, weight) if plain else ()))
        ctx.frozen, ctx.recipe = None if plain else weight, recipe
        return _forward(x, weight, bias, None, x_format, recipe)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors or (None, ctx.frozen)
        x_grad = weight_grad = None
        if ctx.needs_input_grad[0] and ctx.recipe:
            x_grad = gs.linear(gs.quantize(grad, "fp8_group"), gs.quantize(weight.T, "fp8_block"), out_dtype=grad.dtype)
        elif ctx.needs_input_grad[0] and x is None:
            x_grad = gs.matmul(grad, weight.dequantize(grad.dtype))
        elif ctx.needs_input_grad[0]:
            x_grad = gs.matmul(grad, weight.to(grad.dtype))
        if ctx.needs_input_grad[1]:
            assert x is not None
            left, right = [gs.quantize(own.T, "fp8_group") if ctx.recipe else own.T for own in (grad, x)]
            weight_grad = gs.linear(left, right, out_dtype=weight.dtype)
        bias_grad = grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return x_grad, weight_grad, bias_grad, None, None
