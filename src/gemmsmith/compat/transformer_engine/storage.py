"""Reads TransformerEngine's quantised tensors as `QuantizedTensor`s over the same memory.

Its classes are known by name, so that it need not be imported, and so that a class with the same attributes and
another layout is not misread. Nothing is kept between calls, since its modules replace and free a tensor's parts.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.compat.transformer_engine.enums import as_dtype
from gemmsmith.formats.table import FP8_DTYPES, ROWS
from gemmsmith.frontend.quantized import Form, QuantizedTensor, wrap_parts

# Older versions say "Base" for "Storage".
_KINDS = {
    stem + ending: kind
    for stem, kind in {
        "Float8Tensor": "fp8",
        "Float8BlockwiseQTensor": "blockwise",
        "MXFP8Tensor": "mxfp8",
        "NVFP4Tensor": "nvfp4",
        "HybridQuantizedTensor": "hybrid",
    }.items()
    for ending in ("Storage", "Base")
} | {"DebugQuantizedTensor": "debug"}
READABLE = ("fp8", "blockwise", "mxfp8")

_BLOCK, _MX_BLOCK = 128, 32
TILE_ROWS, TILE_COLUMNS = 128, 4  # MX scales are padded to such tiles. Other scales have their rows padded to fours.


class Layout(NamedTuple):
    """How one orientation of a tensor is stored."""

    format: str
    columnwise: bool
    swizzled: bool = False

    @property
    def has_transposed_codes(self) -> bool:
        return self.columnwise and self.format != "mxfp8"

    def scales_shapes(self, lines: int, length: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns the shape of the stored scales without padding and with it. Blocks run along `length`."""
        blocks = -(-length // (_MX_BLOCK if self.format == "mxfp8" else _BLOCK))
        if self.format == "fp8":
            return (1, 1), (1, 1)
        if self.format == "fp8_group":
            return (blocks, lines), (blocks, padded(lines, TILE_COLUMNS))
        if self.format == "fp8_block":
            return (down := -(-lines // _BLOCK), blocks), (down, padded(blocks, TILE_COLUMNS))
        used, whole = (lines, blocks), (padded(lines, TILE_ROWS), padded(blocks, TILE_COLUMNS))
        return (used[::-1], whole[::-1]) if self.columnwise else (used, whole)


def padded(count: Any, multiple: int) -> Any:
    return (count + multiple - 1) // multiple * multiple


def kind_of(value: Any) -> str | None:
    """Says which of TransformerEngine's classes `value` has, if any."""
    if type(value) is not Tensor:
        for ancestor in type(value).__mro__:
            if ancestor.__name__ in _KINDS:
                return _KINDS[ancestor.__name__]
    return None


def nominal_dtype(tensor: Any) -> Any:
    return tensor.dtype if isinstance(tensor, Tensor) else getattr(tensor, "_dtype", torch.bfloat16)


def unwrapped(name: str, tensor: Any, rowwise: bool) -> tuple[Any, str | None]:
    """Returns what a debug or hybrid tensor holds for one orientation, or any other operand itself, and its kind."""
    while (kind := kind_of(tensor)) in ("debug", "hybrid"):
        if kind == "debug":
            tensor = tensor.get_tensor(not rowwise)
        else:
            tensor = tensor.rowwise_sub_storage if rowwise else tensor.columnwise_sub_storage
        if tensor is None:
            raise lacking(name, rowwise)
    if kind == "nvfp4" and tensor._rowwise_data is None:
        raise ValueError(f"{name} is NVFP4 with no rowwise form; its columnwise one may be rotated, and is not read")
    return tensor, kind


def lacking(name: str, rowwise: bool) -> ValueError:
    return ValueError(f"{name} has no {'rowwise' if rowwise else 'columnwise'} form, which this layout needs")


def read(name: str, tensor: Any, kind: str, rowwise: bool, transposed: bool) -> tuple[QuantizedTensor, tuple[int, ...]]:
    """Returns a tensor of a READABLE kind as a matrix, or as that matrix's transpose, and then its own shape."""
    layout, codes, scales = _stored(name, tensor, kind, rowwise)
    if codes is None or scales is None:
        raise lacking(name, rowwise)
    if not codes.ndim:
        raise ValueError(f"{name} must have at least one dimension")
    sizes = tuple(codes.shape)
    shape = (*sizes[1:], sizes[0]) if layout.has_transposed_codes else sizes
    if len(sizes) != 2:
        flat = (sizes[0], math.prod(sizes[1:])) if layout.has_transposed_codes else (math.prod(sizes[:-1]), sizes[-1])
        codes = codes.reshape(flat)
    return as_quantized(name, layout, codes, scales, tensor._fp8_dtype, transposed), shape


def _stored(name: str, tensor: Any, kind: str, rowwise: bool) -> tuple[Layout, Any, Any]:
    if kind == "fp8":  # Either orientation has the same values. The one that is asked for needs no copy.
        transpose = None if tensor._transpose_invalid else tensor._transpose
        columnwise = transpose is not None and (not rowwise or tensor._data is None)
        return Layout("fp8", columnwise), transpose if columnwise else tensor._data, tensor._scale_inv
    if kind == "mxfp8":
        layout = Layout("mxfp8", not rowwise, getattr(tensor, "_with_gemm_swizzled_scales", False))
    elif (order := getattr(tensor, "_data_format", None)) is not None and order.name != "GEMM_READY":
        raise ValueError(f"{name} has its scales in the order {order.name}, and a product needs GEMM_READY")
    else:
        layout = Layout("fp8_block" if tensor._is_2D_scaled else "fp8_group", not rowwise)
    if rowwise:
        return layout, tensor._rowwise_data, tensor._rowwise_scale_inv
    return layout, tensor._columnwise_data, tensor._columnwise_scale_inv


def as_quantized(
    name: str, layout: Layout, codes: Tensor, scales: Tensor, dtype: Any, transposed: bool
) -> QuantizedTensor:
    """Wraps the stored parts of a matrix, or of a batch of them. Only swizzled scales are copied."""
    codes = checked_codes(name, codes, dtype)
    if layout.columnwise and not layout.has_transposed_codes:
        codes = codes.mT
    if codes.numel():
        scales = _held_scales(name, layout, codes.shape, checked_scales(name, layout, scales, codes.device))
    else:  # Nothing has set the scales of an empty tensor.
        row = ROWS[layout.format]
        scales = codes.new_ones(row.scales_shape(codes.shape), dtype=row.scale_dtype)
    return wrap_parts((codes, scales), Form(layout.format, layout.columnwise != transposed))


def checked_codes(name: str, codes: Tensor, dtype: Any) -> Tensor:
    if (code_dtype := as_dtype(dtype)) not in FP8_DTYPES or codes.dtype not in (torch.uint8, code_dtype):
        raise TypeError(f"{name} holds {dtype!r} in {codes.dtype}, and must hold E4M3 or E5M2 in torch.uint8")
    return codes.view(code_dtype)


def checked_scales(name: str, layout: Layout, scales: Tensor, device: torch.device) -> Tensor:
    if scales.dtype != (wanted := ROWS[layout.format].scale_dtype):
        raise TypeError(f"{name} has scales of {scales.dtype}, and must have {wanted}")
    if scales.device != device:
        raise ValueError(f"{name} has its scales on {scales.device} and its codes on {device}; both must be on one")
    return scales


def _held_scales(name: str, layout: Layout, shape: torch.Size, scales: Tensor) -> Tensor:
    """Returns the scales with a row for each line of codes, or for each 128, and with no padding."""
    (*batch, lines, length), given = shape, tuple(scales.shape)
    used, whole = layout.scales_shapes(lines, length)
    is_flat = layout.swizzled or layout.format == "fp8"
    if is_flat and scales.numel() == math.prod(batch) * whole[0] * whole[1]:
        if not layout.swizzled:
            return scales.reshape(*batch, 1, 1)
        (_, blocks), tiled = (used[::-1], whole[::-1]) if layout.columnwise else (used, whole)
        return unswizzled(scales, tiled[1]).view(*batch, *tiled)[..., :lines, :blocks]
    if (given := given[len(batch) :]) != used or is_flat:
        if is_flat or len(given) != 2 or not (used[0] <= given[0] <= whole[0] and used[1] <= given[1] <= whole[1]):
            raise ValueError(f"{name} has scales of shape {given}, and for its codes must have {whole}")
        scales = scales[..., : used[0], : used[1]]
    return scales.mT if layout.format == "fp8_group" or (layout.format == "mxfp8" and layout.columnwise) else scales


def unswizzled(scales: Tensor, columns: int) -> Tensor:
    """Returns swizzled MX scales as a new matrix. In each tile, rows that are 32 apart lie side by side."""
    tiles = scales.reshape(-1, columns // TILE_COLUMNS, _MX_BLOCK, TILE_ROWS // _MX_BLOCK, TILE_COLUMNS)
    return tiles.permute(0, 3, 2, 1, 4).reshape(-1, columns)
