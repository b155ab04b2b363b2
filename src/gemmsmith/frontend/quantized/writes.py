"""The writes that keep a `QuantizedTensor` quantised: `copy_`, and assignment to `.data`. Neither ever quantises.

Both take a plain tensor only if it holds the values that are there already. `DistributedDataParallel` copies those
back after its broadcast, and `Module.to` assigns them in the new dtype.
"""

from typing import Any

import torch
from torch import Tensor

from gemmsmith.formats.table import BY_ROWS
from gemmsmith.frontend.quantized.tensor import NOMINAL_DTYPES, QuantizedTensor


def copy(tensor: QuantizedTensor, other: Any, non_blocking: bool = False) -> QuantizedTensor:
    """Copies codes and scales in place, so that views and captured graphs see them."""
    if not isinstance(other, QuantizedTensor):
        _check_unchanged("other", tensor, other)
        return tensor
    if tensor._form.format == BY_ROWS.get(other._form.format):
        other = other._by_rows()  # As `cat` made it.
    tensor._check_alike("other", other)
    if other.shape != tensor.shape:
        raise ValueError(f"other has shape {tuple(other.shape)} and must have {tuple(tensor.shape)}")
    if other._form.format != tensor._form.format:
        raise ValueError("other has a global_scale for each row, and must have one for the matrix")
    parts, scales = tensor._parts, tensor._scales
    if tensor._shares_scales and not (other._shares_scales or torch.equal(parts[-1].cpu(), other._parts[-1].cpu())):
        raise ValueError(
            f"other has new {tensor.format!r} scales, and this view shares its own with codes outside it; "
            "copy into the whole, or from the same slice of a new whole"
        )
    for part, source in zip(parts, other._parts, strict=True):
        part.copy_(source, non_blocking)
    torch.autograd.graph.increment_version(parts)  # A product saves these, and this runs below autograd.
    if not tensor._form.row.has_byte_scales and tensor._given[0] != other._given[0]:
        whole = not tensor._shares_scales and scales.nbytes == scales.untyped_storage().nbytes()
        tensor._given[0] = other._given[0] if whole else None
    return tensor


def replace(tensor: QuantizedTensor, other: Any) -> None:
    """Makes `tensor` hold the parts of `other`, whatever their format, shape and device."""
    if not isinstance(other, QuantizedTensor):
        _check_unchanged("data", tensor, other)
        other = tensor._converted(other.device, other.dtype)
    tensor._become(other)


def _check_unchanged(name: str, tensor: QuantizedTensor, other: Any) -> None:
    if isinstance(other, Tensor) and other.shape == tensor.shape and other.dtype in NOMINAL_DTYPES:
        if tensor.is_meta or other.is_meta:
            if other.is_meta:
                return
        elif torch.allclose(tensor.dequantize(other.dtype).to(other.device), other, 0, 0, equal_nan=True):
            return
    raise TypeError(
        f"{name} must be a QuantizedTensor, not {type(other).__name__}: new values would have to be rounded; "
        f"pass gs.quantize({name}, {tensor.format!r})"
    )
