"""Sorts a mixture's choices by expert, and sums each token's rows again. `ir/kernels.py` defines both."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith import backends
from gemmsmith.backends.memory import output_allocators
from gemmsmith.formats.table import Format
from gemmsmith.ir.kernels import Combine, Quantize, Route, SmallKernel
from gemmsmith.ir.layout import Strided
from gemmsmith.ops.calls import remember
from gemmsmith.ops.routes import route_of
from gemmsmith.planning.plan import Mode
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


def run_kernel(node: SmallKernel, backend: str | None, *inputs: Tensor) -> list[Tensor]:
    device, mode = inputs[0].device, Mode(reserved_sms=settings.reserved_sms)
    if (call := _calls.get(key := (node, device, backend, mode))) is None:
        call = remember(
            _calls, key, (backends.bind_kernel(node, device, backend, mode), output_allocators(node, device))
        )
    outputs = [allocate() for allocate in call[1]]
    call[0]((*inputs, *outputs))
    return outputs


def combine(values: Tensor, rows: Tensor, backend: str | None) -> Tensor:
    """Below autograd."""
    values = values.contiguous()
    node = Combine(rows.shape[0], rows.shape[1], values.shape[1], values.dtype, Strided.of(values).alignment)
    return run_kernel(node, backend, values, rows)[0]


def coded_combine(
    values: Tensor, rows: Tensor, format: Format, dtype: torch.dtype, backend: str | None
) -> list[Tensor]:
    """The codes and scales of `combine`, for fp32 values and a format with blocks."""
    values, (tokens, top_k) = values.contiguous(), rows.shape
    node = Quantize((tokens, values.shape[1]), values.dtype, format, dtype, Strided.of(values).alignment, top_k)
    return run_kernel(node, backend, values, rows)


def _results(ids: Tensor, weights: Tensor, experts: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    indices = [(shape, torch.int32) for shape in ((experts,), (ids.numel(),), tuple(ids.shape))]
    return [*indices, ((ids.numel(), 1), torch.promote_types(weights.dtype, torch.float32))]


def _route(ids: Tensor, weights: Tensor, experts: int, backend: str | None) -> tuple[Tensor, ...]:
    node = Route(ids.shape[0], ids.shape[1], experts, ids.dtype, weights.dtype)
    return tuple(run_kernel(node, backend, ids.contiguous(), weights.contiguous()))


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
