"""Views and copies of a `QuantizedTensor` that keep its codes.

Each function takes the arguments of the ATen operator that it stands for, and returns NotImplemented where the result
cannot be quantised.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from gemmsmith.formats.table import WHOLE
from gemmsmith.frontend.quantized.tensor import NOMINAL_DTYPES, Form, QuantizedTensor


def alias(tensor: QuantizedTensor) -> QuantizedTensor:
    return tensor._view(tensor._parts)


def as_strided(tensor: QuantizedTensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Any:
    """FSDP2 asks this of a gathered weight, with the sizes that it has."""
    is_same = (tuple(size), tuple(stride)) == (tuple(tensor.shape), tensor.stride()) and not offset
    return alias(tensor) if is_same else NotImplemented


def transposed(tensor: QuantizedTensor) -> QuantizedTensor:
    format, was_transposed, dtype = tensor._form
    return tensor._view(tensor._parts, Form(format, not was_transposed, dtype))


def permute(tensor: QuantizedTensor, dims: Sequence[int]) -> Any:
    count = tensor._codes.ndim
    order, leading = [dim + count if dim < 0 else dim for dim in dims], list(range(count - 2))
    if order == [*leading, count - 2, count - 1]:
        return alias(tensor)
    return transposed(tensor) if order == [*leading, count - 1, count - 2] else NotImplemented


def transpose(tensor: QuantizedTensor, first: int = 0, second: int = 1) -> Any:
    dims = list(range(tensor._codes.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return permute(tensor, dims)


def select(tensor: QuantizedTensor, dim: int, index: int) -> Any:
    held, _ = tensor._axis(dim)
    if held >= tensor._codes.ndim - 2:
        return NotImplemented
    return tensor._view([part.select(held, index) for part in tensor._parts])


def cuts_a_block(tensor: QuantizedTensor, dim: int, start: int, length: int) -> bool:
    _, side = tensor._axis(dim)
    return side > 1 and any(cut % side != 0 and cut != tensor.shape[dim] for cut in (start, start + length))


def narrow(tensor: QuantizedTensor, dim: int, start: int, length: int) -> Any:
    if cuts_a_block(tensor, dim, start, length):
        return NotImplemented
    held, row = tensor._axis(dim)[0], tensor._form.row
    along = held - tensor._codes.ndim + 2
    sides = [part.block[along] if along >= 0 else 1 for part in row.parts]
    view = tensor._view([
        part if side == WHOLE else part.narrow(held, (start + side - 1) // side, (length + side - 1) // side)
        for part, side in zip(tensor._parts, sides, strict=True)
    ])  # fmt: skip
    if WHOLE in sides and length < tensor.shape[dim]:
        view._shares_scales = True
    return view


def sliced(tensor: QuantizedTensor, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Any:
    held, _ = tensor._axis(dim)
    if held < tensor._codes.ndim - 2:
        return tensor._view([torch.ops.aten.slice(part, held, start, stop, step) for part in tensor._parts])
    if step != 1:
        return NotImplemented
    size = tensor.shape[dim]
    start, stop = _clamped(0 if start is None else start, size), _clamped(size if stop is None else stop, size)
    return narrow(tensor, dim, start, stop - start if stop > start else 0)


def _clamped(position: int, size: int) -> int:
    """Unlike `slice.indices`, it leaves a symbolic size symbolic."""
    if position < 0:
        return 0 if position < -size else position + size
    return size if position >= size else position


def unbind(tensor: QuantizedTensor, dim: int = 0) -> Any:
    return _all_or_none([select(tensor, dim, index) for index in range(tensor.shape[dim])])


def split_with_sizes(tensor: QuantizedTensor, sizes: Sequence[int], dim: int = 0) -> Any:
    if sum(sizes) != tensor.shape[dim]:
        return NotImplemented  # PyTorch raises.
    starts = accumulate(sizes, initial=0)
    return _all_or_none([narrow(tensor, dim, start, size) for start, size in zip(starts, sizes, strict=False)])


def split(tensor: QuantizedTensor, size: int, dim: int = 0) -> Any:
    if size <= 0:
        return NotImplemented
    count, rest = divmod(tensor.shape[dim], size)
    return split_with_sizes(tensor, [size] * count + [rest] * (rest > 0 or count == 0), dim)


def _all_or_none(views: list[Any]) -> Any:
    return NotImplemented if any(view is NotImplemented for view in views) else views


def index(tensor: QuantizedTensor, indices: Sequence[Tensor | None]) -> Any:
    """Picks experts, and copies them."""
    picks = indices[0]
    if tensor._codes.ndim == 2 or len(indices) != 1 or picks is None:
        return NotImplemented
    if picks.ndim > 1 and picks.dtype in (torch.bool, torch.uint8):
        return NotImplemented
    codes, *scales = tensor._parts
    return tensor._with(codes.view(torch.uint8)[picks].view(codes.dtype), *[part[picks] for part in scales])


def to_copy(
    tensor: QuantizedTensor, *, dtype: Any = None, device: Any = None, memory_format: Any = None, **options: Any
) -> Any:
    """Keeps the codes, unless the dtype or the order in memory is to change."""
    if dtype not in (None, tensor.dtype):  # Straight from the codes, so that the values are rounded once.
        values = tensor.dequantize(dtype if dtype in NOMINAL_DTYPES else torch.float32)
        return values.to(device, dtype, memory_format=memory_format or torch.preserve_format)
    kept_formats = (None, torch.preserve_format, *[torch.contiguous_format] * (not tensor._form.transposed))
    if memory_format not in kept_formats:
        return NotImplemented
    return tensor._with(
        tensor._codes.to(device, non_blocking=bool(options.get("non_blocking")), copy=True), *tensor._parts[1:]
    )
