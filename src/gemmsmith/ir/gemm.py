"""What is to be computed: shapes, layouts and the epilogue. Frozen, hashable, and free of pointers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from gemmsmith.formats.table import E2M1, FP8_DTYPES, Format
from gemmsmith.ir.epilogue import Graph

VECTOR_BYTES = 16  # The widest access of a thread, and the alignment that TMA asks for.
SECTOR_BYTES = 32  # Lines that start inside a sector of L2 load more slowly.
CODE_DTYPES = (*FP8_DTYPES, E2M1)
FOLD = 8


class Fold(NamedTuple):
    """An output that holds the "sum" or "amax" of every FOLD rows, or columns, in fp32.

    The size is fixed, and so is the order, so the bits depend on no schedule.
    """

    operation: str
    over_rows: bool


@dataclass(frozen=True, slots=True)
class Layout:
    """A batch of matrices in memory. Strides count elements, and are 0 along a dimension of size 1."""

    dtype: torch.dtype
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    batch_strides: tuple[int, ...]
    alignment: int  # Of the first element, in bytes, up to VECTOR_BYTES.
    row_major: bool  # Whether the *lines* of the matrix, along which elements lie closest, are its rows.
    fold: Fold | None = None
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
        return Layout(
            self.dtype, self.columns, self.rows, self.column_stride, self.row_stride, self.batch_strides,
            self.alignment, not self.row_major, self.fold and Fold(self.fold.operation, not self.fold.over_rows),
            self.per_group,
        )  # fmt: skip

    @property
    def turned(self) -> "Layout":
        """The same matrix, with lines the other way."""
        return replace(self, row_major=not self.row_major)

    @property
    def stored(self) -> "Layout":
        """With sizes in the units that strides count: E2M1 has two codes in each byte of a line."""
        if self.dtype != E2M1:
            return self
        return replace(self, columns=self.columns // 2) if self.row_major else replace(self, rows=self.rows // 2)

    @property
    def by_lines(self) -> "Layout":
        """The same memory, with a line for each row."""
        return self if self.row_major else self.transposed

    @property
    def layer_stride(self) -> int:
        """Every matrix of the batch starts at a multiple of this."""
        return math.gcd(*self.batch_strides)

    def layers(self, batch: tuple[int, ...]) -> int:
        """How many multiples of `layer_stride` the batch spans."""
        span = sum((size - 1) * stride for size, stride in zip(batch, self.batch_strides, strict=True))
        return span // (self.layer_stride or 1) + 1

    @property
    def vector_bytes(self) -> int:
        """The widest access along a line that is always aligned."""
        lines, size = self.by_lines, self.dtype.itemsize
        if lines.column_stride != 1 and lines.columns > 1:
            return size
        return math.gcd(self.alignment, lines.row_stride * size, self.layer_stride * size)

    def bytes(self, batch: tuple[int, ...]) -> int:
        """Not counting what is broadcast."""
        sizes, strides = (
            (*batch, self.stored.rows, self.stored.columns),
            (*self.batch_strides, self.row_stride, self.column_stride),
        )
        return self.dtype.itemsize * math.prod(size for size, stride in zip(sizes, strides, strict=True) if stride)

    @property
    def _padded_pitch(self) -> int:
        multiple = SECTOR_BYTES // self.dtype.itemsize
        return -(-self.by_lines.columns // multiple) * multiple

    def padded_bytes(self, batch: tuple[int, ...]) -> int:
        matrices = math.prod(size for size, stride in zip(batch, self.batch_strides, strict=True) if stride)
        return matrices * self.by_lines.rows * self._padded_pitch * self.dtype.itemsize

    def padded(self, batch: tuple[int, ...]) -> "Layout":
        """The layout of an aligned copy. Matrices that are broadcast over the batch stay so."""
        lines, pitch = self.by_lines, self._padded_pitch
        strides, layer = [], pitch * lines.rows
        for size, stride in zip(reversed(batch), reversed(self.batch_strides), strict=True):
            strides.append(layer if stride else 0)
            layer *= size if stride else 1
        lines = replace(
            lines,
            row_stride=pitch if lines.rows > 1 else 0,
            column_stride=1 if lines.columns > 1 else 0,
            batch_strides=tuple(reversed(strides)),
            alignment=VECTOR_BYTES,
        )
        return lines if self.row_major else lines.transposed


class Scales(NamedTuple):
    """Of a quantised operand, oriented as it is: one for each block of its rows and columns."""

    layout: Layout
    block: tuple[int, int]

    @property
    def transposed(self) -> "Scales":
        return Scales(self.layout.transposed, (self.block[1], self.block[0]))


class Coded(NamedTuple):
    """How an output that holds codes is quantised. Its lines run along the blocks."""

    format: Format
    values: torch.dtype  # What the results are rounded to first.
    scales: Layout  # With a row for each block of lines, however the problem is turned.


class Ragged(NamedTuple):
    """Offsets in device memory cut one dimension into a range for each index of the batch.

    Where that is M or N, what lies past the last offset has a product of zero.
    """

    axis: str  # "m", "n" or "k".
    offsets_dtype: torch.dtype
    offsets_stride: int
    # If not None, the operand that has the axis is gathered by an int32 index from this many aligned lines.
    gathered_from: int | None = None

    @property
    def transposed(self) -> "Ragged":
        return self._replace(axis={"m": "n", "n": "m", "k": "k"}[self.axis])


def likely_groups(groups: int, size: int) -> float:
    """How many groups are not empty when `size` rows fall on them at random."""
    return groups * (1 - (1 - 1 / groups) ** size)


@dataclass(frozen=True, slots=True)
class Problem:
    """`outputs = epilogue(a @ b, inputs)`, for each index of `batch`. Inputs are broadcast to the product's shape.

    A back end takes the tensors of `layouts`, and then any offsets and index. For a list it takes the first
    tensor of every member, then the second of every member, and so on.
    """

    batch: tuple[int, ...]  # At least one dimension.
    a: Layout
    b: Layout
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    epilogue: Graph
    twin: str | None = None  # "a" or "b": a second product, with another tensor of the same layout as that operand.
    ragged: Ragged | None = None
    members: tuple["Problem", ...] = ()  # A list of products. The other fields are then those of the largest.
    # Of a and b; a twin has its own, laid out alike. Scales that do not vary along K are left to the epilogue.
    scales: tuple[Scales | None, Scales | None] = (None, None)
    dequantized: str = ""  # The quantised operands whose values a kernel computes as it loads them.
    coded: tuple[Coded, ...] = ()  # For each output that holds codes, in their order.

    @staticmethod
    def listing(members: Sequence["Problem"]) -> "Problem":
        largest = max(members, key=lambda member: (member.flops, member.m * member.n))
        return replace(largest, batch=(len(members),), members=tuple(members))

    @property
    def grouping(self) -> str | None:
        """None, "list", or the ragged axis."""
        return "list" if self.members else self.ragged.axis if self.ragged else None

    @property
    def operand_names(self) -> str:
        return "ab" + (self.twin or "")

    @property
    def m(self) -> int:
        return self.a.rows

    @property
    def n(self) -> int:
        return self.b.columns

    @property
    def k(self) -> int:
        return self.a.columns

    @property
    def batches(self) -> int:
        return math.prod(self.batch)

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """In the order in which back ends take the tensors."""
        scales = [own.layout for name in self.operand_names if (own := self.scales_of(name))]
        scales += [own.scales for own in self.coded]
        return (*(getattr(self, name) for name in self.operand_names), *self.inputs, *self.outputs, *scales)

    def scales_of(self, name: str) -> Scales | None:
        return self.scales[name == "b"]

    def scales_index(self, operand: int) -> int:
        """Among `layouts`."""
        later = sum(self.scales_of(name) is not None for name in self.operand_names[operand:])
        return len(self.layouts) - len(self.coded) - later

    @property
    def coded_outputs(self) -> dict[int, Coded]:
        """By their numbers among `outputs`."""
        numbers = (number for number, own in enumerate(self.outputs) if own.dtype in CODE_DTYPES)
        return dict(zip(numbers, self.coded, strict=False))

    @property
    def coded_blocks(self) -> list[tuple[int, int]]:
        """For each of `coded`, the rows and columns of the result that share a scale."""
        return [own.format.block_of(self.outputs[number].row_major) for number, own in self.coded_outputs.items()]

    @property
    def is_quantized(self) -> bool:
        return self.a.dtype in CODE_DTYPES or self.b.dtype in CODE_DTYPES

    @property
    def plain_dtype(self) -> torch.dtype:
        """That of an operand that is not quantised, or bf16."""
        return next((own.dtype for own in (self.a, self.b) if own.dtype not in CODE_DTYPES), torch.bfloat16)

    def dequantizing(self, names: str) -> "Problem":
        """With these operands dequantised as they are loaded."""
        return replace(self, dequantized=names, members=tuple(member.dequantizing(names) for member in self.members))

    def with_dequantized(self, names: str) -> "Problem":
        """With plain copies of these operands, whose lines run the same way."""
        fresh: dict[str, Any] = {
            name: replace(getattr(self, name), dtype=self.plain_dtype).padded(self.batch) for name in names
        }
        return replace(
            self, scales=(None if "a" in names else self.scales[0], None if "b" in names else self.scales[1]), **fresh
        )

    @property
    def is_empty(self) -> bool:
        return self.batches * self.m * self.n == 0

    @property
    def flops(self) -> int:
        if self.members:
            return sum(member.flops for member in self.members)
        return 2 * (1 if self.ragged else self.batches) * self.m * self.n * self.k * (2 if self.twin else 1)

    @property
    def bytes(self) -> int:
        return sum(self.tensor_bytes)

    @property
    def tensor_bytes(self) -> tuple[int, ...]:
        """For each of `layouts`. Those of empty groups are never read."""
        if self.members:
            return tuple(map(sum, zip(*(member.tensor_bytes for member in self.members), strict=True)))
        batch = self.batch
        if self.ragged and self.ragged.axis != "k":
            batch = (round(likely_groups(self.batches, getattr(self, self.ragged.axis))),)
        return tuple(layout.bytes(batch) for layout in self.layouts)

    @property
    def transposed(self) -> "Problem":
        """`b.T @ a.T`, into the same memory."""
        return Problem(
            self.batch,
            self.b.transposed,
            self.a.transposed,
            tuple(layout.transposed for layout in self.inputs),
            tuple(layout.transposed for layout in self.outputs),
            self.epilogue,
            self.twin and {"a": "b", "b": "a"}[self.twin],
            self.ragged and self.ragged.transposed,
            tuple(member.transposed for member in self.members),
            (self.scales[1] and self.scales[1].transposed, self.scales[0] and self.scales[0].transposed),
            self.dequantized.translate(str.maketrans("ab", "ba")),
            self.coded,
        )

    def __str__(self) -> str:
        batch = f"{self.batches} batches of " if self.batches != 1 else ""
        if self.grouping:
            cut = f"along {self.ragged.axis.upper()} of" if self.ragged else "of up to"
            batch = f"{self.batches} groups {cut} "
        layout = "".join("T" if operand.row_major else "N" for operand in (self.a, self.b))
        operands = " by ".join(dict.fromkeys(dtype_name(own.dtype) for own in (self.a, self.b)))
        formats = {number: own.format.name for number, own in self.coded_outputs.items()}
        results = ", ".join(formats.get(number, dtype_name(own.dtype)) for number, own in enumerate(self.outputs))
        batch = f"two products of {batch}" if self.twin else batch
        return f"{batch}{self.m}x{self.n}x{self.k} {layout}, {operands} -> {results}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
