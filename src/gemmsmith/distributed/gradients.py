"""The pipelines under autograd. Each one's backward pass is the other, and overlaps in the same way."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gemmsmith import matmul
from gemmsmith.distributed import pipelines
from gemmsmith.distributed.epilogue import Epilogue, widened
from gemmsmith.distributed.link import Link
from gemmsmith.distributed.rows import Operand, Rows, plain
from gemmsmith.frontend.quantized import is_plain

Overlapped = Callable[[Rows, Operand, Epilogue], tuple[Any, Any]]  # It gives the result, and any gathered operand.
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def product(run: Overlapped, a: Rows, b: Operand, epilogue: Epilogue, takes_functions: bool = True) -> tuple[Any, Any]:
    """Gives `run` as much of the epilogue as it can take, and does the rest. The second result is `run`'s own."""
    activation, first = epilogue.activation, a.parts[0]
    # A function may close over tensors that need gradients.
    is_apart = callable(activation) and (torch.is_grad_enabled() or not takes_functions)
    is_apart |= activation is not None and any([needs_gradient(one) for one in (first, b, epilogue.bias)])  # noqa: C419
    is_apart |= isinstance(epilogue.out_dtype, str)
    with torch.autocast(first.device.type, enabled=False):
        result, gathered = run(a, b, epilogue.before_activation() if is_apart else epilogue)
        return epilogue._replace(bias=None).finish(result) if is_apart else result, gathered


class Backward(NamedTuple):
    """The backward pass of either product. It reads `a` only if `b` needs a gradient, and the other way round."""

    link: Link
    epilogue: Epilogue  # Of the gradients' products.
    needs: Sequence[bool]  # Of a, b and the bias.
    b_is_column_major: bool

    def of_gather(self, a: Rows, b: Any, grad: Tensor, grad_gathered: Tensor | None) -> Gradients:
        """Returns the gradients of an all-gather's product. Only the shard was saved, so it is gathered again."""
        link, epilogue, (needs_a, needs_b, needs_bias), _ = self
        matrix, gathered = grad.to(epilogue.dtype), pipelines.gather(link, a)
        if needs_a:
            terms = Rows((matrix,)), plain(b, epilogue.dtype).T, epilogue, grad_gathered
            scattered = pipelines.multiply_and_scatter(link, *terms, is_beside_a_transfer=needs_b)
        with link.leaving_room(needs_a):
            grad_b = self._of_b(gathered(), matrix) if needs_b else None
        grad_bias = grad.sum(0, dtype=widened(grad.dtype)) if needs_bias else None
        return scattered() if needs_a else None, grad_b, grad_bias

    def of_scatter(self, a: Rows, b: Any, grad: Tensor, _: None = None) -> Gradients:
        """Returns the gradients of a reduce-scatter's product. Each rank gets the whole gradient of the bias."""
        link, epilogue, (needs_a, needs_b, needs_bias) = self[:3]
        shard, grad_a = Rows((grad.to(epilogue.dtype),)), None
        whole: Any = None
        if needs_a:
            grad_a, whole = pipelines.gather_and_multiply(link, shard, plain(b, epilogue.dtype).T, epilogue, needs_b)
        elif needs_b:
            whole = pipelines.gather(link, shard)().operand()
        sums = link.transfers.all_gather(grad.sum(0, dtype=widened(grad.dtype))) if needs_bias else None
        with link.leaving_room(needs_bias):
            grad_b = self._of_b(a, whole) if needs_b else None
        return grad_a, grad_b, sums().sum(0) if sums else None

    def _of_b(self, a: Rows, grad: Tensor) -> Any:
        """Returns the gradient in the layout of `b`, so that autograd accumulates it without a copy."""
        whole, keywords = plain(a.operand(), grad.dtype), self.epilogue.keywords()
        return matmul(grad.T, whole, **keywords).T if self.b_is_column_major else matmul(whole.T, grad, **keywords)


def _save(ctx: Any, a: Rows, b: Operand, link: Link, epilogue: Epilogue) -> None:
    needs_a, needs_b, _ = needs = ctx.needs_input_grad[:3]
    b_is_plain = is_plain(b)
    ctx.backward_pass = Backward(link, epilogue.for_gradients(), needs, b_is_plain and b.stride(0) == 1)
    ctx.format, ctx.quantized_b = a.format, None if b_is_plain else b
    ctx.save_for_backward(b if needs_a and b_is_plain else None, *(a.parts if needs_b else ()))


def _saved(ctx: Any) -> tuple[Rows, Any]:
    b, *parts = ctx.saved_tensors
    return Rows(tuple(parts), ctx.format), b if ctx.quantized_b is None else ctx.quantized_b


class Gathering(torch.autograd.Function):
    """The all-gather and its product."""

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
        return *ctx.backward_pass.of_gather(*_saved(ctx), grad, grad_gathered), None, None, None, None


class Scattering(torch.autograd.Function):
    """The product and its reduce-scatter."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, b: Operand, bias: Any, a: Rows, link: Link, epilogue: Epilogue, keep: bool) -> Any:
        _save(ctx, a, b, link, epilogue)
        return pipelines.multiply_and_scatter(link, a, b, epilogue)(), None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: None) -> Any:
        return *ctx.backward_pass.of_scatter(*_saved(ctx), grad), None, None, None, None


def eagerly(function: Any, link: Link, keep: bool = False) -> Overlapped:
    """Returns the overlapped product that `function`, which is `Gathering` or `Scattering`, runs under autograd."""
    return lambda a, b, epilogue: function.apply(a.parts[0], b, epilogue.bias, a, link, epilogue, keep)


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
