"""`QuantizedTensor.cat` and `stack`. They copy codes and scales as they are, and never requantise."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gemmsmith.formats.table import BY_ROWS
from gemmsmith.frontend.quantized.tensor import Form, QuantizedTensor, parts_of, wrap_parts


@QuantizedTensor.implements(QuantizedTensor.cat)
def _cat(tensors: Sequence[QuantizedTensor], dim: int) -> QuantizedTensor:
    first = _first_of(tensors)
    held, side = first._axis(dim)
    if held == first.ndim - 2 and any(tensor._form.format in BY_ROWS for tensor in tensors):
        return QuantizedTensor.cat([tensor._by_rows() for tensor in tensors], dim)
    is_shared = held >= first.ndim - 2 and first._form.row.is_shared_along(held - first.ndim + 2)
    for index, tensor in enumerate(tensors):
        sizes = enumerate(zip(tensor.shape, first.shape, strict=True))
        if any(size != wanted for axis, (size, wanted) in sizes if axis != dim % first.ndim):
            raise ValueError(f"tensors[{index}] has shape {tuple(tensor.shape)} and tensors[0] {tuple(first.shape)}")
        if index < len(tensors) - 1 and (is_shared or tensor.shape[dim] % side):
            raise ValueError(f"tensors[{index}] ends inside a block of {first.format!r} along dim={dim}")
    return _joined(tensors, lambda parts: torch.cat(parts, held))


@QuantizedTensor.implements(QuantizedTensor.stack)
def _stack(tensors: Sequence[QuantizedTensor], dim: int) -> QuantizedTensor:
    first = _first_of(tensors)
    if not (0 <= dim <= first.ndim - 2 or -first.ndim - 1 <= dim <= -3):
        raise ValueError(f"dim={dim} must come before the last two dimensions")
    for index, tensor in enumerate(tensors):
        if tensor.shape != first.shape:
            raise ValueError(f"tensors[{index}] has shape {tuple(tensor.shape)} and tensors[0] {tuple(first.shape)}")
    return _joined(tensors, lambda parts: torch.stack(parts, dim))


def _joined(tensors: Sequence[QuantizedTensor], join: Callable[[list[Tensor]], Tensor]) -> QuantizedTensor:
    if any(tensor._form.format != tensors[0]._form.format for tensor in tensors):
        tensors = [tensor._by_rows() for tensor in tensors]
    codes, *scales = [list(parts) for parts in zip(*[parts_of(tensor) for tensor in tensors], strict=True)]
    joined = [join([part.view(torch.uint8) for part in codes]).view(codes[0].dtype), *[join(part) for part in scales]]
    (format, transposed, dtype), (scales_dtype, dropped) = tensors[0]._form, tensors[0]._given
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype)
        scales_dtype = scales_dtype if tensor._given[0] == scales_dtype else None
    form, given = Form(format, transposed, dtype), (scales_dtype, dropped)
    return wrap_parts(joined, form, given)._laid_out()


def _first_of(tensors: Sequence[QuantizedTensor]) -> QuantizedTensor:
    if not isinstance(tensors, list | tuple) or not tensors or not isinstance(tensors[0], QuantizedTensor):
        raise TypeError("tensors must be a list of one QuantizedTensor or more")
    for index, tensor in enumerate(tensors):
        tensors[0]._check_alike(f"tensors[{index}]", tensor)
    return tensors[0]
