"""How tensors lie in memory, without their addresses: `Strided` as PyTorch sees one, and `Layout` as a kernel does."""

import math
from collections.abc import Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from gemmsmith.formats.table import FOUR_BIT_TYPES

VECTOR_BYTES = 16  # The widest access of a thread, and the alignment that TMA asks for.
SECTOR_BYTES = 32  # Lines that start inside a sector of L2 load more slowly.
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # Those that GPU kernels take.
PARTIAL_SIZE = 8
ROW_SUM_SIZE = 64


def alignment_of(tensor: Tensor) -> int:
    """Returns that of the first element in bytes, up to VECTOR_BYTES."""
    real = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
    return math.gcd(tensor.data_ptr() if real else int(tensor.storage_offset()) * tensor.element_size(), VECTOR_BYTES)


def meta_tensor(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, offset: int) -> Tensor:
    """Returns a tensor with no memory, which starts `offset` elements into its storage."""
    span = sum(max(0, size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty(offset + span + 1, dtype=dtype, device="meta").as_strided(shape, strides, offset)


class PartialReduction(NamedTuple):
    """Marks an output that holds the "sum", "amax" or "logsumexp" of every PARTIAL_SIZE rows, or columns, in fp32.

    The size is fixed, and so is the order, so the bits depend on no schedule. A "row_sum" is of ROW_SUM_SIZE
    columns, which leaves so few that the epilogue which takes them as an input can finish them.
    """

    operation: str
    over_rows: bool
    divisor: int = 1  # Of the finished sum.

    def shape_for(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of the partial results of values of this shape. It is not for a "row_sum"."""
        sizes, dimension = list(shape), -1 - self.over_rows
        sizes[dimension] = -(-sizes[dimension] // PARTIAL_SIZE)
        return tuple(sizes)


class Strided(NamedTuple):
    """A tensor's shape, strides, dtype and alignment."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    alignment: int
    partial: PartialReduction | None = None  # Then `shape` is the product's, and `strides` the reduced tensor's.
    per_group: bool = False  # Then it is an input of a ragged product, and broadcasts to [G, N].

    @staticmethod
    def of(tensor: Tensor) -> "Strided":
        return Strided(tuple(tensor.shape), tensor.stride(), tensor.dtype, alignment_of(tensor))

    @staticmethod
    def fresh(shape: tuple[int, ...], dtype: torch.dtype) -> "Strided":
        """Describes a newly allocated, contiguous tensor."""
        strides, stride = [], 1
        for size in reversed(shape):
            strides.append(stride)
            stride *= size or 1
        return Strided(shape, tuple(strides[::-1]), dtype, VECTOR_BYTES)

    @property
    def transposed(self) -> "Strided":
        shape, strides = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (self.shape, self.strides))
        return Strided(shape, strides, *self[2:])

    @property
    def layer_strides(self) -> tuple[int, int, int] | None:
        """The strides between matrices, rows and columns, or None if the leading dimensions do not merge."""
        *leading, row, column = self.broadcast_strides(len(self.shape))
        steps = [pair for pair in zip(self.shape, leading, strict=False) if pair[0] > 1]
        merges = all(outer == size * inner for (_, outer), (size, inner) in pairwise(steps))
        return (steps[-1][1] if steps else 0, row, column) if merges else None

    def broadcast_strides(self, rank: int) -> list[int]:
        """Returns the strides in `rank` dimensions, with 0 wherever the size is 1."""
        strides = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return [0] * (rank - len(strides)) + strides


class Layout(NamedTuple):
    """A batch of matrices in memory. Strides count elements, and are 0 along a dimension of size 1."""

    dtype: torch.dtype  # The type of an element, which for a quantised tensor its format states.
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    batch_strides: tuple[int, ...]
    alignment: int  # Of the first element, in bytes, up to VECTOR_BYTES.
    row_major: bool  # Whether the *lines* of the matrix, along which elements lie closest, are its rows.
    partial: PartialReduction | None = None
    per_group: bool = False  # An input that is zero for the rows past the last group.

    @staticmethod
    def of(
        dtype: torch.dtype,
        shape: tuple[int, int],
        strides: tuple[int, int],
        batch_strides: tuple[int, ...],
        alignment: int,
    ) -> "Layout":
        if 1 in strides:
            row_major = strides[1] == 1
        elif 1 in shape:
            row_major = shape[1] == 1  # Lines of one element are contiguous.
        else:
            row_major = strides[1] <= strides[0]
        return Layout(dtype, *shape, *strides, batch_strides, alignment, row_major)

    @property
    def transposed(self) -> "Layout":
        dtype, rows, columns, row_stride, column_stride, batch, alignment, row_major, partial, per_group = self
        partial = partial and partial._replace(over_rows=not partial.over_rows)
        return Layout(
            dtype, columns, rows, column_stride, row_stride, batch, alignment, not row_major, partial, per_group
        )

    @property
    def turned(self) -> "Layout":
        """The same matrix, with lines the other way."""
        return self._replace(row_major=not self.row_major)

    @property
    def stored(self) -> "Layout":
        """The same matrix, with sizes in the units that strides count: four-bit codes lie two to a byte of a line."""
        if self.dtype not in FOUR_BIT_TYPES:
            return self
        return self._replace(columns=self.columns // 2) if self.row_major else self._replace(rows=self.rows // 2)

    @property
    def by_lines(self) -> "Layout":
        """The same memory, with a line for each row."""
        return self if self.row_major else self.transposed

    @property
    def line(self) -> tuple[int, int, int]:
        """A line's length, the stride along it, and the stride from one line to the next."""
        if self.row_major:
            return self.columns, self.column_stride, self.row_stride
        return self.rows, self.row_stride, self.column_stride

    @property
    def layer_stride(self) -> int:
        """Every matrix of the batch starts at a multiple of this."""
        return math.gcd(*self.batch_strides)

    def layers(self, batch: tuple[int, ...]) -> int:
        """Counts the multiples of `layer_stride` that the batch spans."""
        if not (layer_stride := self.layer_stride):
            return 1
        return (
            sum((size - 1) * stride for size, stride in zip(batch, self.batch_strides, strict=True)) // layer_stride + 1
        )

    @property
    def vector_bytes(self) -> int:
        """The widest access along a line that is always aligned."""
        size, (length, along, pitch) = self.dtype.itemsize, self.line
        if along != 1 and length > 1:
            return size
        return math.gcd(self.alignment, pitch * size, self.layer_stride * size)

    def bytes(self, batch: tuple[int, ...]) -> int:
        """Counts the bytes in memory, and so a broadcast element once."""
        stored = self.stored
        count = (stored.rows if self.row_stride else 1) * (stored.columns if self.column_stride else 1)
        return self.dtype.itemsize * count * self._matrices(batch)

    def _matrices(self, batch: tuple[int, ...]) -> int:
        return math.prod(compress(batch, self.batch_strides))

    @property
    def _padded_pitch(self) -> int:
        multiple = SECTOR_BYTES // self.dtype.itemsize
        return -(-self.by_lines.columns // multiple) * multiple

    def padded_bytes(self, batch: tuple[int, ...]) -> int:
        return self._matrices(batch) * self.by_lines.rows * self._padded_pitch * self.dtype.itemsize

    def padded(self, batch: tuple[int, ...]) -> "Layout":
        """Returns the layout of an aligned copy. Matrices that are broadcast over the batch stay so."""
        lines, pitch = self.by_lines, self._padded_pitch
        strides, layer = [], pitch * lines.rows
        for size, stride in zip(reversed(batch), reversed(self.batch_strides), strict=True):
            strides.append(layer if stride else 0)
            layer *= size if stride else 1
        lines = lines._replace(
            row_stride=pitch if lines.rows > 1 else 0,
            column_stride=1 if lines.columns > 1 else 0,
            batch_strides=tuple(reversed(strides)),
            alignment=VECTOR_BYTES,
        )
        return lines if self.row_major else lines.transposed


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
