"""Sorts a mixture's choices by expert, and sums each token's rows again. `backends/routing.py` defines both."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.backends import routing
from gemmsmith.backends.memory import allocator
from gemmsmith.formats.table import Format
from gemmsmith.ops.calls import remember, signature
from gemmsmith.ops.routes import route_of
from gemmsmith.passes.describe import Strided
from gemmsmith.runtime.settings import settings

_calls: dict[Any, tuple[Callable[..., Any], list[Callable[[], Tensor]]]] = {}  # With the allocators of what each fills.


class Routing(NamedTuple):
    offsets: Tensor  # [E]
    tokens: Tensor  # [T * top_k]
    rows: Tensor  # [T, top_k]
    weights: Tensor  # [T * top_k, 1]


def route(ids: Tensor, weights: Tensor, experts: int, backend: str | None) -> Routing:
    launch = route_of((ids, weights)) == ("launch", False)
    return Routing(*(_route if launch else torch.ops.gemmsmith.route.default)(ids, weights, experts, backend))


def combine(values: Tensor, rows: Tensor, backend: str | None) -> Tensor:
    """Below autograd."""
    values, dependent = values.contiguous(), not settings.reserved_sms
    key = signature(values), signature(rows), backend, dependent
    if (call := _calls.get(key)) is None:
        run = routing.bind_combine(values, rows, backend, dependent)
        call = remember(_calls, key, (run, [_allocator((rows.shape[0], values.shape[1]), values.dtype, values.device)]))
    sums = call[1][0]()
    call[0]((values, rows, sums))
    return sums


def coded_combine(
    values: Tensor, rows: Tensor, format: Format, dtype: torch.dtype, backend: str | None
) -> tuple[Tensor, Tensor]:
    """The codes and scales of `combine`, for fp32 values and a format with blocks."""
    values, dependent = values.contiguous(), not settings.reserved_sms
    key = signature(values), signature(rows), format.name, dtype, backend, dependent
    if (call := _calls.get(key)) is None:
        call = remember(_calls, key, (routing.bind_coded_combine(values, rows, format, dtype, backend, dependent), []))
    parts: tuple[Tensor, Tensor] = call[0](values, rows)
    return parts


def _allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    return allocator(shape, Strided.fresh(shape, dtype).strides, dtype, device)


def _results(ids: Tensor, weights: Tensor, experts: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    indices = [(shape, torch.int32) for shape in ((experts,), (ids.numel(),), tuple(ids.shape))]
    return [*indices, ((ids.numel(), 1), torch.promote_types(weights.dtype, torch.float32))]


def _route(ids: Tensor, weights: Tensor, experts: int, backend: str | None) -> tuple[Tensor, ...]:
    ids, weights, dependent = ids.contiguous(), weights.contiguous(), not settings.reserved_sms
    key = ids.shape, ids.dtype, weights.dtype, ids.device, experts, backend, dependent
    if (call := _calls.get(key)) is None:
        allocators = [_allocator(*result, ids.device) for result in _results(ids, weights, experts)]
        call = remember(_calls, key, (routing.bind_route(ids, weights, experts, backend, dependent), allocators))
    results = tuple([allocate() for allocate in call[1]])
    call[0]((ids, weights, *results))
    return results


def unfilled_routing(ids: Tensor, weights: Tensor, experts: int, backend: str | None = None) -> tuple[Tensor, ...]:
    return tuple(ids.new_empty(shape, dtype=dtype) for shape, dtype in _results(ids, weights, experts))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.dtype = inputs[1].dtype
    ctx.save_for_backward(Routing(*output).rows)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    (rows,), grad = ctx.saved_tensors, Routing(*grads).weights
    return None, None if grad is None else torch.where(rows >= 0, grad[:, 0][rows], 0).to(ctx.dtype), None, None


_operator = torch.library.custom_op(
    "gemmsmith::route",
    _route,
    mutates_args=(),
    schema="(Tensor ids, Tensor weights, SymInt experts, str? backend) -> (Tensor, Tensor, Tensor, Tensor)",
)
_operator.register_fake(unfilled_routing)
_operator.register_autograd(_backward, setup_context=_setup_context)
