"""The small kernels, as nodes: those that are no product. They hold sizes and types, and no tensor.

A bound node takes its inputs, contiguous unless it has their strides, and then fills its `outputs`.
In a mixture of experts a token makes `top_k` *choices*, and each becomes one *row* of the grouped products.
"""

from dataclasses import dataclass

import torch

from gemmsmith.formats.packing import scale_strides
from gemmsmith.formats.table import Format
from gemmsmith.ir.layout import VECTOR_BYTES, Strided


@dataclass(frozen=True, slots=True)
class Route:
    """Sorts choices by expert.

    It takes ids and weights, both [tokens, top_k]. It fills the experts' offsets, the token of each row, the row of
    each choice, and the weight of each row. A choice of no expert has row -1, and leaves a row of weight zero past
    the last offset.
    """

    tokens: int
    top_k: int
    experts: int
    ids_dtype: torch.dtype
    dtype: torch.dtype  # Of the weights.

    is_empty = False  # With no choices there are still offsets to fill.

    @property
    def outputs(self) -> tuple[Strided, ...]:
        rows, wide = self.tokens * self.top_k, torch.promote_types(self.dtype, torch.float32)
        shapes = (self.experts,), (rows,), (self.tokens, self.top_k)
        return *(Strided.fresh(shape, torch.int32) for shape in shapes), Strided.fresh((rows, 1), wide)


@dataclass(frozen=True, slots=True)
class Combine:
    """Takes values [tokens * top_k, columns] and the rows of `Route`, and fills each token's sum of its rows."""

    tokens: int
    top_k: int
    columns: int
    dtype: torch.dtype
    alignment: int = VECTOR_BYTES  # Of the values, in bytes.

    @property
    def is_empty(self) -> bool:
        return self.tokens * self.top_k * self.columns == 0

    @property
    def outputs(self) -> tuple[Strided, ...]:
        return (Strided.fresh((self.tokens, self.columns), self.dtype),)


@dataclass(frozen=True, slots=True)
class Quantize:
    """Takes values of `shape`, and their scale if that `is_fixed`, and fills the format's parts.

    With `top_k` it takes what `Combine` takes, in fp32, and quantises the sums, whose shape is then `shape`.
    No side of the format's block may then be WHOLE.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype  # Of the values.
    format: Format
    code_dtype: torch.dtype
    alignment: int = VECTOR_BYTES  # Of the values, in bytes.
    top_k: int | None = None
    is_fixed: bool = False

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape or self.top_k == 0

    @property
    def outputs(self) -> tuple[Strided, ...]:
        codes, scales, *further = (part.shape_for(self.shape) for part in self.format.parts)
        held = Strided(scales, scale_strides(scales, self.format), self.format.scale_dtype, VECTOR_BYTES)
        return Strided.fresh(codes, self.code_dtype), held, *(Strided.fresh(shape, torch.float32) for shape in further)


@dataclass(frozen=True, slots=True)
class Dequantize:
    """Takes a format's parts, and fills values of `shape`. Rows of codes are contiguous, and start at whole vectors."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # Of the values.
    format: Format
    block: tuple[int, int]  # The format's, unless a slice of the rows has cut it.
    code_dtype: torch.dtype
    strides: tuple[tuple[int, int, int], ...]  # Of each part: between matrices, rows and columns.

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def outputs(self) -> tuple[Strided, ...]:
        return (Strided.fresh(self.shape, self.dtype),)


SmallKernel = Route | Combine | Quantize | Dequantize
