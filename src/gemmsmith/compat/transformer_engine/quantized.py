"""Flattens the leading dimensions of a `QuantizedTensor`, and restores them. No value changes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs

_STRIPS = ("fp8_group", "mxfp8", "mxfp4")  # Blocks of one row, which a product needs to run along K.
FORMATS = ("fp8", "fp8_row", "fp8_block", *_STRIPS)
_BLOCK_ROWS = 128


def check_format(name: str, format: Any, shape: Sequence[int]) -> None:
    """Raises unless `format` can hold a result of this shape."""
    if not isinstance(format, str) or format not in FORMATS:
        error, given = (ValueError, repr(format)) if isinstance(format, str) else (TypeError, type(format).__name__)
        raise error(f"{name} must be None, a Quantizer or one of {', '.join(map(repr, FORMATS))}, not {given}")
    if (
        len(shape) < 2
        or (format == "mxfp4" and shape[-1] % 32)
        or (format == "fp8_block" and len(shape) > 2 and shape[-2] % _BLOCK_ROWS)
    ):
        raise ValueError(
            f"{name}={format!r} cannot hold a result of shape {tuple(shape)}; make B a matrix, "
            "and for 'mxfp4' the result's width a multiple of 32"
        )


def has_strips_along(tensor: gs.QuantizedTensor, dim: int) -> bool:
    """Returns whether the tensor's blocks are single rows or columns that run along `dim`."""
    along = tensor.ndim - 1 - tensor._form.transposed
    return tensor.format in _STRIPS and tensor.shape[dim] > 1 and dim % tensor.ndim == along


def _scales(tensor: gs.QuantizedTensor) -> Tensor:
    """Returns the scales with the dimensions of 1 that a checkpoint may lack."""
    scales = tensor.scales
    return scales.reshape(*scales.shape, *[1] * (tensor.ndim - scales.ndim))


def flattened(name: str, tensor: gs.QuantizedTensor) -> gs.QuantizedTensor:
    """Returns the tensor as a matrix. A scale that the rows of one matrix share is repeated for each."""
    if tensor.ndim == 2:
        return tensor
    if tensor._form.row.is_for_weights:
        raise ValueError(f"{name} is in {tensor.format!r}, which is for weights, so it must be a matrix")
    format, scales, rows = tensor.format, _scales(tensor), tensor.shape[-2]
    if has_strips_along(tensor, -2) or (format in ("fp8_row", "int8") and scales.shape[-2:] != (rows, 1)):
        raise ValueError(f"{name} has blocks that run down its columns, so it must be a matrix; flatten it first")
    if format == "fp8":
        format, scales = "fp8_row", scales.expand(*tensor.shape[:-1], 1)
    elif format == "fp8_block" and rows % _BLOCK_ROWS:
        format, scales = "fp8_group", scales.repeat_interleave(_BLOCK_ROWS, -2)[..., :rows, :]
    return gs.QuantizedTensor.from_parts(tensor.codes.flatten(0, -2), scales.flatten(0, -2), format)


def shaped(matrix: Any, shape: Sequence[int]) -> Any:
    """Returns a result, plain or quantised, with its leading dimensions back."""
    if len(shape) == 2 or matrix is None:
        return matrix
    if not isinstance(matrix, gs.QuantizedTensor):
        return matrix.reshape(shape)
    *batch, rows, _ = shape
    scales = _scales(matrix)
    if matrix.format == "fp8":
        scales = scales.expand(*batch, 1, 1)
    else:
        scales = torch.unflatten(scales, 0, (*batch, rows // _BLOCK_ROWS if matrix.format == "fp8_block" else rows))
    result = gs.QuantizedTensor.from_parts(matrix.codes.unflatten(0, shape[:-1]), scales, matrix.format)
    return result._with_dtype(matrix.dtype)
