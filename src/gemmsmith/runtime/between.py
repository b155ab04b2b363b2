"""The work that PyTorch does between kernels. Each function takes the device, a step's options, and its tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith.backends import reference
from gemmsmith.formats import codec
from gemmsmith.formats.table import Format
from gemmsmith.ir.layout import Strided


def _finish_reduction(
    _: Any,
    operation: str,
    dimensions: tuple[int, ...],
    count: int,
    dtype: torch.dtype,
    in_any_order: bool,
    values: Tensor,
) -> Tensor:
    """`values` may be a kernel's partial results. In float64, the order of a sum shows in no fp32 bit."""
    wide = torch.promote_types(dtype, torch.float64 if in_any_order else torch.float32)
    if operation == "logsumexp":
        return values.to(wide).logsumexp(dimensions, keepdim=True).to(dtype).contiguous()
    total = values.amax(dimensions, keepdim=True) if operation == "amax" else values.sum(dimensions, True, dtype=wide)
    return (total / count if operation == "mean" else total).to(dtype).contiguous()


def _ones(device: torch.device, layout: Strided, _: None) -> Tensor:
    return torch.ones((layout.shape[1], layout.strides[1]), dtype=layout.dtype, device=device).T[:1]


def _spread(_: Any, layout: Strided, __: None, values: Tensor, offsets: Tensor) -> Tensor:
    rows = layout.shape[0]
    return reference.spread(values.expand(len(offsets), -1), reference.clamped(offsets, rows), rows).contiguous()


def _gather(_: Any, layout: Strided, __: None, values: Tensor, tokens: Tensor) -> Tensor:
    raw = values.view(torch.uint8) if values.element_size() == 1 else values
    return raw.index_select(0, tokens).view(values.dtype).contiguous()


def _unsort(_: Any, layout: Strided, __: None, column: Tensor, rows: Tensor) -> Tensor:
    return torch.where(rows >= 0, column[:, 0][rows], 0).contiguous()


def _sort(_: Any, layout: Strided, __: None, values: Tensor, rows: Tensor) -> Tensor:
    """A choice of no expert has row -1, and lands in a spare row at the end."""
    return values.new_zeros(layout.shape[0] + 1, 1).index_put_((rows.flatten(),), values.reshape(-1, 1))[:-1].clone()


def _put(_: Any, dimension: int, target: Tensor, values: Tensor, positions: Tensor) -> Tensor:
    target.movedim(dimension, 0)[positions] = values.movedim(dimension, 0)
    return target


def _merge_scales(_: Any, format: Format, scales: Tensor, global_scale: Tensor) -> Tensor:
    return (codec.scale_values(scales, format) * global_scale).contiguous()


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "copy": lambda _, target, source: target.copy_(source),
    "put": _put,
    "detach": lambda _, tensor: tensor.detach(),
    "zeros": lambda device, layout: torch.zeros(layout.shape, dtype=layout.dtype, device=device),
    "to_device": lambda device, scalar: torch.full((), scalar.item(), dtype=scalar.dtype, device=device),
    "conjugate": lambda _, layout, __, tensor: tensor.conj().clone(memory_format=torch.contiguous_format),
    "reduce": _finish_reduction,
    "ones": _ones,
    "spread": _spread,
    "gather": _gather,
    "unsort": _unsort,
    "sort": _sort,
    "merge_scales": _merge_scales,
}
