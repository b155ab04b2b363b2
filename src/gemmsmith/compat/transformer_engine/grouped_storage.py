"""Reads TransformerEngine's `GroupedTensor`: flat buffers that hold a matrix for each group, one after another.

Each group's codes and scales lie as those of a tensor of its own would. `first_dims`, if there is one, counts each
group's rows on the device. Only `members` reads it on the host.
"""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.compat.transformer_engine import checks, storage
from gemmsmith.compat.transformer_engine.operands import Matrix
from gemmsmith.compat.transformer_engine.storage import TILE_COLUMNS, TILE_ROWS, Layout, padded
from gemmsmith.formats.table import ROWS
from gemmsmith.frontend.quantized import Form, wrap_parts

_FORMATS = {
    "Float8Quantizer": "fp8",
    "Float8CurrentScalingQuantizer": "fp8",
    "Float8BlockQuantizer": "fp8_group",
    "MXFP8Quantizer": "mxfp8",
}


class Grouped(NamedTuple):
    """One orientation of a grouped tensor."""

    name: str
    count: int  # type: ignore[assignment]
    rows: int  # Of all groups, and any that are left over.
    width: int
    first_dims: Tensor | None
    data: Tensor  # Flat.
    layout: Layout | None = None  # None if it is not quantised.
    scales: Any = None

    def ends(self) -> Tensor:
        if self.first_dims is None:
            return torch.arange(1, self.count + 1, device=self.data.device) * (self.rows // self.count)
        return self.first_dims.cumsum(0)

    def batch(self, transposed: bool = False) -> Matrix:
        """Returns groups of one shape as `[groups, rows, width]`, or each one's transpose."""
        if self.first_dims is not None:
            raise ValueError(f"{self.name} has first_dims, and in this place its groups must have one shape")
        return self._matrices((self.count,), self.rows // self.count, 0, 0, transposed)

    def members(self, heights: list[int], transposed: bool) -> list[Matrix]:
        starts = accumulate((height * self.width for height in heights), initial=0)
        scale_starts = accumulate((math.prod(self._scales_shape(height)) for height in heights), initial=0)
        return [self._matrices((), *place, transposed) for place in zip(heights, starts, scale_starts, strict=False)]

    def heights(self) -> list[int]:
        if self.first_dims is None:
            return [self.rows // self.count] * self.count
        if self.first_dims.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError(
                f"{self.name}'s first_dims would be read on the host, which a CUDA graph cannot do; "
                "for layout='NT', capture unquantised grouped tensors"
            )
        heights: list[int] = self.first_dims.tolist()
        if min(heights) < 0 or sum(heights) > self.rows:
            raise ValueError(f"{self.name} has first_dims {heights}, which must count at most its {self.rows} rows")
        return heights

    def matrix(self, ends: Tensor) -> Matrix:
        """Returns the rowwise form of all rows as one matrix. Codes stay where they are, and scales are gathered."""
        values = self.data.view(self.rows, self.width)
        if self.layout is None:
            return values
        format = {"fp8": "fp8_row", "fp8_block": "fp8_group"}.get(self.layout.format, self.layout.format)
        if not values.numel():
            scales = self.scales.new_ones(ROWS[format].scales_shape(values.shape))
        elif not self.scales.numel():
            raise ValueError(f"{self.name} has no scales")
        else:
            scales = self._scales_of_rows(self.layout, ends)
        return wrap_parts((values, scales), Form(format))

    def _scales_of_rows(self, layout: Layout, ends: Tensor) -> Tensor:
        row = torch.arange(self.rows, device=ends.device)
        group = torch.searchsorted(ends, row, right=True).clamp_(max=self.count - 1)
        if layout.format == "fp8":
            return self.scales[group, None]  # type: ignore[no-any-return]
        heights, blocks = ends.diff(prepend=ends.new_zeros(1)), ROWS[layout.format].scales_shape((1, self.width))[1]
        within = row - (ends - heights)[group]

        def start(sizes: Tensor) -> Tensor:
            return (sizes.cumsum(0) - sizes)[group]

        # The clamps are for the rows past the last group, whose scales are never used.
        if layout.format == "fp8_group":
            pitches, block = padded(heights, TILE_COLUMNS), torch.arange(blocks, device=ends.device)[:, None]
            places = start(pitches * blocks) + within + block * pitches[group]
            return self.scales[places.clamp_(max=len(self.scales) - 1)].T  # type: ignore[no-any-return]
        pitch, spans = padded(blocks, TILE_COLUMNS), padded(heights, TILE_ROWS)
        unit = pitch * TILE_ROWS if layout.swizzled else pitch
        whole = self.scales[: len(self.scales) // unit * unit]
        lines = storage.unswizzled(whole, pitch) if layout.swizzled else whole.view(-1, pitch)
        places = ((start(spans) + within) // ROWS[layout.format].block[0]).clamp_(max=len(lines) - 1)
        return lines[places][:, :blocks] if layout.format == "mxfp8" else lines.T[:blocks, places].T

    def _scales_shape(self, height: int) -> tuple[int, ...]:
        if self.layout is None:
            return (0,)
        return self.layout.scales_shapes(*((self.width, height) if self.layout.columnwise else (height, self.width)))[1]

    def _matrices(self, batch: tuple[int, ...], height: int, start: int, scale_start: int, transposed: bool) -> Matrix:
        values = self.data.narrow(0, start, math.prod(batch) * height * self.width)
        if self.layout is None:
            values = values.view(*batch, height, self.width)
            return values.mT if transposed else values
        shape = (*batch, *self._scales_shape(height))
        if (end := scale_start + math.prod(shape)) > len(self.scales):
            raise ValueError(f"{self.name} has {len(self.scales)} scales, and its groups need at least {end}")
        codes = values.view(
            *batch, *((self.width, height) if self.layout.has_transposed_codes else (height, self.width))
        )
        scales = self.scales[scale_start:end].view(shape)
        return storage.as_quantized(self.name, self.layout, codes, scales, codes.dtype, transposed)


def grouped_of(name: str, tensor: Any, rowwise: bool = True) -> Grouped:
    if not hasattr(tensor, "num_tensors") or not hasattr(tensor, "logical_shape"):
        raise TypeError(f"{name} must be a GroupedTensor, not {type(tensor).__name__}")
    if tensor.last_dims is not None:
        raise ValueError(f"{name} has last_dims, and its groups must have one width; use general_grouped_gemm")
    count, (rows, width), first_dims = tensor.num_tensors, tensor.logical_shape, tensor.first_dims
    layout, data, scales = _stored(name, tensor, rowwise)
    if data is None:
        raise storage.lacking(name, rowwise)
    if data.numel() < rows * width or not data.is_contiguous():
        raise ValueError(f"{name} must hold the {rows} by {width} values of its logical_shape, with no gaps")
    data = data.view(-1)[: rows * width]
    if layout is None:
        checks.check_plain(name, data)
    elif scales is None:
        raise ValueError(f"{name} has no scales")
    else:
        data = storage.checked_codes(name, data, tensor.quantizer.dtype)
        scales = storage.checked_scales(name, layout, scales, data.device).reshape(-1)
    if count < 1 or (first_dims is None and rows % count):
        raise ValueError(f"{name} has {rows} rows, which do not make {count} groups of one shape")
    grouped = Grouped(name, count, rows, width, first_dims, data, layout, scales)
    if first_dims is not None:
        _check_first_dims(grouped, first_dims, tensor.tensor_offsets)
    return grouped


def _stored(name: str, tensor: Any, rowwise: bool) -> tuple[Layout | None, Any, Any]:
    if (quantizer := tensor.quantizer) is None:
        return None, tensor.rowwise_data, None
    names = [kind.__name__ for kind in type(quantizer).__mro__ if kind.__name__ in _FORMATS]
    if not names:
        raise TypeError(f"{name} was made by a {type(quantizer).__name__}, and must be plain, FP8 or MXFP8")
    format = "fp8_block" if getattr(quantizer, "block_scaling_dim", None) == 2 else _FORMATS[names[0]]
    swizzled = format == "mxfp8" and tensor._with_gemm_swizzled_scales
    if rowwise or (format == "fp8" and tensor.columnwise_data is None):
        return Layout(format, False, swizzled), tensor.rowwise_data, tensor.scale_inv
    scales = (
        tensor.scale_inv if format == "fp8" and tensor.columnwise_scale_inv is None else tensor.columnwise_scale_inv
    )
    return Layout(format, True, swizzled), tensor.columnwise_data, scales


def _check_first_dims(grouped: Grouped, first_dims: Tensor, offsets: Tensor | None) -> None:
    name, device = grouped.name, grouped.data.device
    if (first_dims.shape, first_dims.dtype, first_dims.device) != ((grouped.count,), torch.int64, device):
        raise ValueError(f"{name}'s first_dims must be {grouped.count} values of torch.int64 on {device}")
    if first_dims.is_cpu:  # On a GPU, this would wait for it.
        starts = list(accumulate((height * grouped.width for height in grouped.heights()[:-1]), initial=0))
        if offsets is not None and offsets[: grouped.count].tolist() != starts:
            raise ValueError(f"{name} has tensor_offsets {offsets.tolist()}, and its groups must follow with no gaps")
