"""The derivatives of a product. They are products and PyTorch operations, so they have derivatives too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith.ir.layout import VECTOR_BYTES
from gemmsmith.ops.checks import Options, Terms
from gemmsmith.planning.schedule import for_gradients, from_text, to_text

Multiply = Callable[[Terms, Options], Tensor]  # Differentiable.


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


def activation_backward(grad: Tensor | None, grad_z: Tensor | None, z: Tensor, options: Options) -> Tensor | None:
    """The whole gradient of the pre-activation."""
    if grad is not None and options.activation:
        grad = _ACTIVATION_BACKWARD[options.activation](grad, z)
    if grad_z is not None and options.keep_preactivation:
        grad = grad_z if grad is None else grad + grad_z
    return grad


def backward_options(options: Options) -> Options:
    """A schedule is for the forward product, but for its choice of back end."""
    return Options(False, None, None, to_text(for_gradients(from_text(options.schedule))), options.batch_invariant)


def is_column_major(tensor: Tensor) -> bool:
    """Then so is its gradient, which is thus accumulated without a copy."""
    return tensor.ndim > 1 and tensor.stride(-2) == 1 and tensor.stride(-1) != 1


def save(ctx: Any, terms: Terms, results: tuple[Tensor, ...], options: Options) -> None:
    a, b, bias, c, offsets, ctx.alpha, ctx.beta = terms
    ctx.options = options
    ctx.terms = [None if term is None else (term.shape, term.dtype) for term in (a, b, bias, c)]
    ctx.b_is_column_major = not options.linear and is_column_major(b)
    z = results[options.keep_preactivation] if options.activation else None
    ctx.set_materialize_grads(False)
    # Each operand is kept only for the other's gradient.
    ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None, z, offsets)


def backward(ctx: Any, grad: Tensor | None, grad_z: Tensor | None, multiply: Multiply) -> list[Tensor | None]:
    """The gradients of a, b, bias and c."""
    a, b, z, offsets = ctx.saved_tensors
    grad = activation_backward(grad, grad_z, z, ctx.options)
    if grad is None:
        return [None] * 4
    (_, dtype), _, bias, c = ctx.terms
    grads: list[Tensor | None] = [None] * 4
    if a is not None or b is not None:
        matrix = grad.to(dtype)
        grads[:2] = (
            _dense(ctx, matrix, a, b, multiply) if offsets is None else _ragged(ctx, matrix, a, b, offsets, multiply)
        )
    if bias and ctx.needs_input_grad[2]:
        grads[2] = sum_to(grad if offsets is None else _group_sums(ctx, grad, offsets, multiply), *bias)
    if c and ctx.needs_input_grad[3]:
        grads[3] = sum_to(grad, *c) if ctx.beta == 1 else sum_to(grad, *c) * ctx.beta
    return grads


def _dense(ctx: Any, grad: Tensor, a: Tensor | None, b: Tensor | None, multiply: Multiply) -> list[Tensor | None]:
    (a_shape, dtype), (b_shape, _) = ctx.terms[:2]
    linear = ctx.options.linear
    grad = grad.unsqueeze(-1) if len(b_shape) == 1 else grad
    grad = grad.unsqueeze(-2) if len(a_shape) == 1 else grad
    plain = backward_options(ctx.options)

    def summed_product(left: Tensor, right: Tensor, shape: tuple[int, ...]) -> Tensor:
        """`left @ right`, summed in fp32 over the batch dimensions that `shape` lacks."""
        terms = Terms(left, right, alpha=ctx.alpha)
        if tuple(grad.shape[:-2]) == tuple(shape[:-2]) or left.ndim == right.ndim == 2:
            return multiply(terms, plain)
        wide = plain._replace(out_dtype=torch.promote_types(dtype, torch.float32))
        return multiply(terms, wide).sum_to_size(shape).to(dtype)

    grads: list[Tensor | None] = [None, None]
    if b is not None:
        right = b.unsqueeze(0) if b.ndim == 1 else b if linear else b.mT
        grads[0] = summed_product(grad, right.conj(), (1, *a_shape) if len(a_shape) == 1 else a_shape).reshape(a_shape)
    if a is not None:
        left, right = (a.unsqueeze(0) if a.ndim == 1 else a).conj(), grad
        if len(b_shape) <= 2:  # The batch is more of K.
            left, right = left.flatten(0, -2), right.flatten(0, -2)
        if linear or len(b_shape) == 1:
            grads[1] = summed_product(right.mT, left, b_shape).reshape(b_shape)
        elif ctx.b_is_column_major:
            grads[1] = summed_product(right.mT, left, (*b_shape[:-2], b_shape[-1], b_shape[-2])).mT
        else:
            grads[1] = summed_product(left.mT, right, b_shape)
    return grads


def _ragged(
    ctx: Any, grad: Tensor, a: Tensor | None, b: Tensor | None, offsets: Tensor, multiply: Multiply
) -> list[Tensor | None]:
    """Each ragged form's gradients are ragged products too."""

    def product(left: Tensor, right: Tensor) -> Tensor:
        return multiply(Terms(left, right, offsets=offsets, alpha=ctx.alpha), backward_options(ctx.options))

    a, b = (None if tensor is None else tensor.conj() for tensor in (a, b))
    if grad.ndim == 3:
        return [None if b is None else product(b, grad.mT).mT, None if a is None else product(a.mT, grad)]
    grad_b = None if a is None else product(grad.mT, a).mT if ctx.b_is_column_major else product(a.mT, grad)
    return [None if b is None else product(grad, b.mT), grad_b]


def _group_sums(ctx: Any, grad: Tensor, offsets: Tensor, multiply: Multiply) -> Tensor:
    """Of each group's rows, as [G, N]."""
    wide = torch.promote_types(grad.dtype, torch.float32)
    if grad.ndim == 3:
        return grad.sum(1, dtype=wide)
    options = backward_options(ctx.options)._replace(out_dtype=wide)
    return multiply(Terms(ones_for_sums(grad.shape[0], grad.dtype, grad.device), grad, offsets=offsets), options)[:, 0]


def ones_for_sums(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A row of ones, laid out so that TMA can start at any of them."""
    return torch.ones((length, VECTOR_BYTES // dtype.itemsize), dtype=dtype, device=device).T[:1]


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
    a, b, z, offsets = ctx.saved_tensors
    change_a, change_b, change_bias, change_c = changes
    plain = options._replace(activation=None, keep_preactivation=False)
    change = torch.zeros_like(z)
    if change_a is not None:
        change = change + multiply(Terms(change_a, b, offsets=offsets, alpha=ctx.alpha), plain)
    if change_b is not None:
        change = change + multiply(Terms(a, change_b, offsets=offsets, alpha=ctx.alpha), plain)
    if change_bias is not None and offsets is not None and b.ndim == 3:  # An empty product deals out the rows.
        change = change + multiply(Terms(a[:, :0], b[:, :0], change_bias, offsets=offsets), plain)
    elif change_bias is not None and offsets is not None:
        change = change + change_bias.expand(z.shape[0], z.shape[2])[:, None]
    elif change_bias is not None:
        change = change + change_bias
    if change_c is not None and ctx.beta != 0:
        change = change + ctx.beta * change_c
    change = change.to(z.dtype)
    return (_ACTIVATION_BACKWARD[options.activation](change, z) if options.activation else change), change
