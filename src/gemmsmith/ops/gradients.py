"""The derivatives of a dense product. They are products and PyTorch operations, so they have derivatives too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith.ops.checks import Options

# Takes (a, b, alpha, options), and is differentiable.
Multiply = Callable[[Tensor, Tensor, float, Options], Tensor]


def _silu_backward(grad: Tensor, z: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return torch.ops.aten.silu_backward(grad, z)  # type: ignore[no-any-return]
    sigmoid = torch.sigmoid(z)  # PyTorch's fused form has no derivative.
    return grad * sigmoid * (1 + z * (1 - sigmoid))


# From the result's gradient and the pre-activation; for ReLU the result serves as well.
_ACTIVATION_BACKWARD: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, z: torch.ops.aten.threshold_backward(grad, z, 0),
    "gelu": lambda grad, z: torch.ops.aten.gelu_backward(grad, z),
    "gelu_tanh": lambda grad, z: torch.ops.aten.gelu_backward(grad, z, approximate="tanh"),
    "silu": _silu_backward,
}


def needs_preactivation(activation: str | None) -> bool:
    return activation not in (None, "relu")


def save(ctx: Any, inputs: tuple[Any, ...], results: tuple[Tensor, ...], options: Options) -> None:
    a, b, bias, c, ctx.alpha, ctx.beta = inputs[:6]
    ctx.options = options
    ctx.terms = [None if term is None else (term.shape, term.dtype) for term in (a, b, bias, c)]
    ctx.b_is_column_major = not options.linear and b.ndim > 1 and b.stride(-2) == 1 and b.stride(-1) != 1
    z = results[options.keep_preactivation] if options.activation else None
    ctx.set_materialize_grads(False)
    # Each operand is kept only for the other's gradient.
    ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None, z)


def backward(ctx: Any, grad: Tensor | None, grad_z: Tensor | None, multiply: Multiply) -> list[Tensor | None]:
    """The gradients of a, b, bias and c."""
    options: Options = ctx.options
    a, b, z = ctx.saved_tensors
    if grad is not None and options.activation:
        grad = _ACTIVATION_BACKWARD[options.activation](grad, z)
    if grad_z is not None and options.keep_preactivation:
        grad = grad_z if grad is None else grad + grad_z
    if grad is None:
        return [None] * 4

    (a_shape, dtype), (b_shape, _), bias, c = ctx.terms
    grads: list[Tensor | None] = [None] * 4
    if a is not None or b is not None:
        matrix = grad.to(dtype)
        matrix = matrix.unsqueeze(-1) if len(b_shape) == 1 else matrix
        matrix = matrix.unsqueeze(-2) if len(a_shape) == 1 else matrix
        plain = Options(
            False, None, None, "backend='reference'" * ("'reference'" in options.schedule), options.batch_invariant
        )

        def summed_product(left: Tensor, right: Tensor, shape: tuple[int, ...]) -> Tensor:
            """`left @ right`, summed in fp32 over the batch dimensions that `shape` lacks."""
            if tuple(matrix.shape[:-2]) == tuple(shape[:-2]) or left.ndim == right.ndim == 2:
                return multiply(left, right, ctx.alpha, plain)
            wide = plain._replace(out_dtype=torch.promote_types(dtype, torch.float32))
            return multiply(left, right, ctx.alpha, wide).sum_to_size(shape).to(dtype)

        if b is not None:
            right = b.unsqueeze(0) if b.ndim == 1 else b if options.linear else b.mT
            grads[0] = summed_product(matrix, right.conj(), (1, *a_shape) if len(a_shape) == 1 else a_shape).reshape(
                a_shape
            )
        if a is not None:
            left, right = (a.unsqueeze(0) if a.ndim == 1 else a).conj(), matrix
            if len(b_shape) <= 2:  # The batch is more of K.
                left, right = left.flatten(0, -2), right.flatten(0, -2)
            if options.linear or len(b_shape) == 1:
                grads[1] = summed_product(right.mT, left, b_shape).reshape(b_shape)
            elif ctx.b_is_column_major:  # A gradient in its tensor's layout is accumulated without a copy.
                grads[1] = summed_product(right.mT, left, (*b_shape[:-2], b_shape[-1], b_shape[-2])).mT
            else:
                grads[1] = summed_product(left.mT, right, b_shape)
    if bias and ctx.needs_input_grad[2]:
        grads[2] = sum_to(grad, *bias)
    if c and ctx.needs_input_grad[3]:
        grads[3] = sum_to(grad, *c) if ctx.beta == 1 else sum_to(grad, *c) * ctx.beta
    return grads


def sum_to(grad: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Undoes broadcasting, and rounds once."""
    extra = grad.ndim - len(shape)
    summed = [
        index for index in range(grad.ndim) if index < extra or (shape[index - extra] == 1 and grad.shape[index] != 1)
    ]
    if summed:
        grad = grad.sum(summed, keepdim=True, dtype=torch.promote_types(grad.dtype, dtype))
    return grad.reshape(shape).to(dtype)


def tangents(ctx: Any, changes: tuple[Tensor | None, ...], multiply: Multiply) -> tuple[Tensor, Tensor]:
    """Forward mode: the change of the result and of the pre-activation, from those of a, b, bias and c."""
    options: Options = ctx.options
    a, b, z = ctx.saved_tensors
    change_a, change_b, change_bias, change_c = changes
    plain = options._replace(activation=None, keep_preactivation=False)
    change = torch.zeros_like(z)
    if change_a is not None:
        change = change + multiply(change_a, b, ctx.alpha, plain)
    if change_b is not None:
        change = change + multiply(a, change_b, ctx.alpha, plain)
    if change_bias is not None:
        change = change + change_bias
    if change_c is not None and ctx.beta != 0:
        change = change + ctx.beta * change_c
    change = change.to(z.dtype)
    return (_ACTIVATION_BACKWARD[options.activation](change, z) if options.activation else change), change
