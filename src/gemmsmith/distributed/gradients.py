"""The pipelines under autograd. Each one's backward pass is the other, and overlaps in the same way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gemmsmith import matmul
from gemmsmith.distributed import pipelines
from gemmsmith.distributed.epilogue import Epilogue, widened
from gemmsmith.distributed.pipelines import Link
from gemmsmith.distributed.rows import Operand, Rows, plain
from gemmsmith.frontend.quantized import is_plain


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def product(function: Any, link: Link, a: Rows, b: Operand, epilogue: Epilogue, keep: bool = False) -> tuple[Any, Any]:
    """Runs `Gathering` or `Scattering`, and returns its result and the gathered operand if that is to be kept."""
    activation, first = epilogue.activation, a.parts[0]
    # A function may close over tensors that need gradients.
    trained = any(map(needs_gradient, (first, b, epilogue.bias))) or (callable(activation) and torch.is_grad_enabled())
    apart = isinstance(epilogue.out_dtype, str) or (activation is not None and trained)
    linear = epilogue.before_activation() if apart else epilogue
    with torch.autocast(first.device.type, enabled=False):
        result, gathered = function.apply(first, b, linear.bias, a, link, linear, keep)
        return epilogue._replace(bias=None).finish(result) if apart else result, gathered


def _save(ctx: Any, a: Rows, b: Operand, link: Link, epilogue: Epilogue) -> None:
    """Saves each operand only if the other one needs a gradient."""
    needs_a, needs_b, _ = ctx.needs_input_grad[:3]
    b_is_plain = is_plain(b)
    ctx.link, ctx.epilogue, ctx.format = link, epilogue.for_gradients(), a.format
    ctx.quantized_b = None if b_is_plain else b
    ctx.b_is_column_major = b_is_plain and b.stride(0) == 1
    ctx.save_for_backward(b if needs_a and b_is_plain else None, *(a.parts if needs_b else ()))


def _saved(ctx: Any) -> tuple[Rows, Any]:
    b, *parts = ctx.saved_tensors
    b = plain(b if ctx.quantized_b is None else ctx.quantized_b, ctx.epilogue.dtype) if ctx.needs_input_grad[0] else b
    return Rows(tuple(parts), ctx.format), b


def _gradient_of_b(ctx: Any, a: Rows, grad: Tensor) -> Any:
    """Returns the gradient in the layout of `b`, so that autograd accumulates it without a copy."""
    whole, keywords = plain(a.operand(), grad.dtype), ctx.epilogue.keywords()
    return matmul(grad.T, whole, **keywords).T if ctx.b_is_column_major else matmul(whole.T, grad, **keywords)


class Gathering(torch.autograd.Function):
    """The all-gather and its product. It saves only the shard, and gathers it again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, b: Operand, bias: Any, a: Rows, link: Link, epilogue: Epilogue, keep: bool) -> Any:
        _save(ctx, a, b, link, epilogue)
        result, gathered = pipelines.gather_and_multiply(link, a, b, epilogue, keep)
        if is_plain(gathered) and not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(gathered)
        return result, gathered

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_gathered: Tensor | None) -> Any:
        (needs_a, needs_b, needs_bias), (a, b), link = ctx.needs_input_grad[:3], _saved(ctx), ctx.link
        matrix, gathered = grad.to(ctx.epilogue.dtype), pipelines.gather(link, a)
        with link.leaving_room(needs_a and needs_b):
            if needs_a:
                scattered = pipelines.multiply_and_scatter(link, Rows((matrix,)), b.T, ctx.epilogue, grad_gathered)
            grad_b = _gradient_of_b(ctx, gathered(), matrix) if needs_b else None
        grad_bias = grad.sum(0, dtype=widened(grad.dtype)) if needs_bias else None
        return scattered() if needs_a else None, grad_b, grad_bias, None, None, None, None


class Scattering(torch.autograd.Function):
    """The product and its reduce-scatter. Every rank holds the same bias, so each gets its whole gradient."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, b: Operand, bias: Any, a: Rows, link: Link, epilogue: Epilogue, keep: bool) -> Any:
        _save(ctx, a, b, link, epilogue)
        return pipelines.multiply_and_scatter(link, a, b, epilogue)(), None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: None) -> Any:
        (needs_a, needs_b, needs_bias), (a, b), link = ctx.needs_input_grad[:3], _saved(ctx), ctx.link
        shard, grad_a = Rows((grad.to(ctx.epilogue.dtype),)), None
        whole: Any = None
        if needs_a:
            grad_a, whole = pipelines.gather_and_multiply(link, shard, b.T, ctx.epilogue, needs_b)
        elif needs_b:
            whole = pipelines.gather(link, shard)().operand()
        sums = link.transfers.all_gather(grad.sum(0, dtype=widened(grad.dtype))) if needs_bias else None
        with link.leaving_room(needs_bias):
            grad_b = _gradient_of_b(ctx, a, whole) if needs_b else None
        return grad_a, grad_b, sums().sum(0) if sums else None, None, None, None, None


class Transfer(torch.autograd.Function):
    """Any linear movement of `tensor`: `wait` gives its result, and `adjoint` moves a gradient back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, wait: Callable[[], Tensor], adjoint: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.adjoint = adjoint
        return wait().detach()  # Not a view, which could not be changed in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.adjoint(grad), None, None
