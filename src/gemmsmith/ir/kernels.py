"""The small kernels, as nodes: those that are no product. They hold sizes and types, and no tensor.

A bound node takes its inputs, contiguous unless it has their strides, and then fills its `outputs`.
In a mixture of experts a token makes `top_k` *choices*, and each becomes one *row* of the grouped products.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gemmsmith.formats.packing import scale_strides
from gemmsmith.formats.table import Format
from gemmsmith.ir.layout import VECTOR_BYTES, Strided
from gemmsmith.ir.sizes import compute


def padded_rows(choices: Any, experts: Any, multiple: int) -> Any:
    """Counts the most rows that the groups can have together, each padded to a multiple."""
    if multiple == 1:
        return choices
    return (choices + compute("min", experts, choices) * (multiple - 1)) // multiple * multiple


@dataclass(frozen=True, slots=True)
class Route:
    """Sorts choices by expert.

    It takes ids and weights, both [tokens, top_k]. It fills the experts' offsets, the token of each row, the row of
    each choice, and the weight of each row. A choice of no expert has row -1.

    Each group is padded to a `multiple` of rows, which repeat its last token with weight zero. The rows past the last
    offset have weight zero too. Their tokens are those of the choices of no expert, as far as they fit, and then 0.
    """

    tokens: int
    top_k: int
    experts: int
    ids_dtype: torch.dtype
    dtype: torch.dtype  # Of the weights.
    multiple: int = 1

    is_empty = False  # With no choices there are still offsets to fill.

    @property
    def rows(self) -> int:
        return padded_rows(self.tokens * self.top_k, self.experts, self.multiple)  # type: ignore[no-any-return]

    @property
    def outputs(self) -> tuple[Strided, ...]:
        rows, wide = self.rows, torch.promote_types(self.dtype, torch.float32)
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
class QuantizeColumns:
    """Takes values of `shape` with contiguous rows, and fills the codes and scales of their transpose.

    If it `has_rows`, it first fills those of the values as they lie. If it `is_gathered`, it also takes an int32 index,
    which says where each row is among the values. No side of the format's block may be WHOLE.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype  # Of the values.
    format: Format
    code_dtype: torch.dtype
    strides: tuple[int, int]  # Of the values: between matrices and between rows.
    alignment: int = VECTOR_BYTES  # Of the values, in bytes.
    has_rows: bool = False
    is_gathered: bool = False

    is_empty = False

    @property
    def outputs(self) -> tuple[Strided, ...]:
        *batch, rows, columns = self.shape
        shapes = [self.shape] * self.has_rows + [(*batch, columns, rows)]
        return sum((Quantize(shape, self.dtype, self.format, self.code_dtype).outputs for shape in shapes), ())

    @property
    def scale_strides(self) -> tuple[int, ...]:
        """The scales' strides between matrices, lines and blocks: first for the rows, and then for the columns."""
        return (0, *self.outputs[1].strides)[-3:] + (0, *self.outputs[-1].strides)[-3:]

    def with_stand_ins(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the values, the index and all four outputs. Others stand in for those that it does not have."""
        return *tensors[:2], *tensors[1 + self.is_gathered :][:2], *tensors[-2:]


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


@dataclass(frozen=True, slots=True)
class Reduce:
    """Takes fp32 values [outer, length, inner], and fills their "sum" or "amax" along `length`, over `divisor`.

    If `inner` is 1, it may be their "logsumexp".
    The order of a sum depends on nothing but `length` and on whether `inner` is 1.
    """

    operation: str
    shape: tuple[int, int, int]
    dtype: torch.dtype  # Of the result.
    divisor: int = 1

    is_empty = False  # PyTorch reduces what is empty.

    @property
    def outputs(self) -> tuple[Strided, ...]:
        return (Strided.fresh(self.shape[::2], self.dtype),)


class Rotation(NamedTuple):
    """RoPE on the first `width` columns of a head, which pair each with its neighbour or with the one half-way along.

    Each of a pair becomes `itself * cos + sign * other * sin`.
    """

    width: int
    interleaved: bool
    signs: tuple[int, int]  # For the first of a pair and for the second.
    half_tables: bool  # Whether cos and sin have a column for each pair, and not one for each of its two.
    table_dtype: torch.dtype


class HeadNorm(NamedTuple):
    """RMSNorm over each head."""

    gain_dtype: torch.dtype | None  # None if it has no gain.


class HeadForm(NamedTuple):
    """What is done to each head: any norm, and then any rotation. A kernel is compiled for this."""

    size: int
    norm: HeadNorm | None = None
    rotation: Rotation | None = None

    @staticmethod
    def covering(forms: Sequence["HeadForm"]) -> "HeadForm | None":
        """Returns one form that serves all of these, if they differ only in lacking a norm or a rotation."""
        choices = [{field for field in fields if field} or {None} for fields in zip(*forms, strict=True)]
        return None if max(map(len, choices)) > 1 else HeadForm(*[fields.pop() for fields in choices])  # type: ignore[arg-type]


HEAD_MULTIPLE = 16  # Of a head's size and of its rotation's width.
LARGEST_HEAD = 512


@dataclass(frozen=True, slots=True)
class Rotary:
    """Takes values [sequences, tokens, heads, size] and then INPUTS, and fills a target with the finished heads.

    Its one scalar is the norm's epsilon. It computes in fp32 and rounds once. All its tensors have contiguous lines
    that start at whole vectors, and any tensor stands in for one that it does not need. With a `length`, token t goes
    to the int64 `positions[t]` of a target that has that many; one below zero counts from the end.
    """

    INPUTS = ("cos", "sin", "gain", "positions")

    shape: tuple[int, int, int]
    dtype: torch.dtype
    form: HeadForm
    strides: tuple[tuple[int, ...], ...]  # Of the target, cos and sin: between sequences, tokens and heads.
    length: int | None = None

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape


SmallKernel = Route | Combine | Quantize | QuantizeColumns | Dequantize | Reduce | Rotary
