"""The graph of a whole function: products, pointwise operations, reductions and views. Sizes may be symbolic."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gemmsmith.formats.table import Format
from gemmsmith.ir.pointwise import OPERATIONS

Shape = tuple[int, ...]

VIEWS = ("reshape", "permute", "expand", "slice", "contiguous")
ROW_WEIGHTS = "row weights"  # The `detail` of a "mul" of a ragged product by a column.


class Cut(NamedTuple):
    """A slice along one dimension, with its bounds in range."""

    dimension: int
    start: int
    stop: int
    step: int

    def subscript(self) -> tuple[slice, ...]:
        return (*[slice(None)] * self.dimension, slice(self.start, self.stop, self.step))

    def completes(self, other: "Cut", size: int) -> bool:
        """Whether this and `other` are the first and second half, or the even and odd places."""
        half, own, others = size // 2, tuple(self[1:]), tuple(other[1:])
        halves = own == (0, half, 1) and others == (half, size, 1)
        return (
            self.dimension == other.dimension
            and size % 2 == 0
            and (halves or (own, others) == ((0, size, 2), (1, size, 2)))
        )


class Coding(NamedTuple):
    format: Format
    block: tuple[int, int]  # Before any transposition.
    transposed: bool = False


class Quantizing(NamedTuple):
    format: Format
    dtype: torch.dtype  # Of the codes.
    transposed: bool = False  # Whether the codes are those of the argument's transpose.


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """`kind` is a row of OPERATIONS, one of VIEWS, or:

    "source", "number"  a tensor or a Python number that the call is given; `detail` tells them apart
    "constant"          `detail`, everywhere
    "product"           `a @ b`, both of two or more dimensions; ragged if a third argument gives offsets.
                        The products of one list share their `detail`
    "spread"            of (values, offsets): each group's row of values, for each of its rows, and then zeros
    "gather", "combine" of (values, tokens, rows): each row's token, and each token's sum of rows
    "dequantized"       of (codes, scales), with a Coding as `detail`. A third argument takes its gradient
    "quantized"         both tensors that `detail`, a Quantizing, makes of its argument
    "codes", "scales"   one of those two
    "stored"            its first argument, written into its second
    "ones"              a row of ones, in memory
    "reduce"            `detail` is ("sum", "mean" or "amax", dimensions), which keep size 1
    "assemble"          zeros, with each argument in its Cut of `detail`
    """

    kind: str
    arguments: tuple["Value", ...]
    shape: Shape
    dtype: torch.dtype
    detail: Any
    position: int  # Greater than its arguments'.
    origin: str  # The user's operation and line.
    builder: Any
    # Which product this is a pointwise function of, perhaps seen through views: the latest if several, -1 if none.
    anchor: int

    @property
    def is_pointwise(self) -> bool:
        return self.kind in OPERATIONS or self.kind in ("number", "constant")

    @property
    def row_offsets(self) -> "Value | None":
        """Of a product whose rows are ragged."""
        return self.arguments[2] if len(self.arguments) == 3 and len(self.arguments[1].shape) == 3 else None

    def __add__(self, other: Any) -> "Value":
        return self._apply("add", self, other)

    def __radd__(self, other: float) -> "Value":
        return self._apply("add", other, self)

    def __sub__(self, other: Any) -> "Value":
        return self._apply("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return self._apply("sub", other, self)

    def __mul__(self, other: Any) -> "Value":
        return self._apply("mul", self, other)

    def __truediv__(self, other: Any) -> "Value":
        return self._apply("div", self, other)

    def __neg__(self) -> "Value":
        return self._apply("neg", self)

    def _apply(self, *operation: Any) -> "Value":
        result: Value = self.builder.apply(*operation)
        return result


class Program(NamedTuple):
    sources: tuple[Value, ...]  # One for each tensor or number of a call.
    outputs: tuple[Value, ...]


def ancestors(roots: Iterable[Value]) -> list[Value]:
    """The roots and all that they depend on, arguments first."""
    seen = set(roots)
    waiting = list(seen)
    while waiting:
        fresh = set(waiting.pop().arguments) - seen
        seen |= fresh
        waiting += fresh
    return sorted(seen, key=lambda value: value.position)


def viewed(value: Value) -> Value:
    """The value whose memory this one shows."""
    return viewed(value.arguments[0]) if value.kind in VIEWS else value


def broadcast_dimensions(shape: Shape, target: Shape) -> Iterator[int]:
    """The dimensions of `target` along which a tensor of `shape` is repeated."""
    padded = (1,) * (len(target) - len(shape)) + tuple(shape)
    return (index for index, (size, wanted) in enumerate(zip(padded, target, strict=True)) if size == 1 and wanted != 1)


def unfusable(origin: str, reason: str) -> ValueError:
    return ValueError(f"cannot fuse {origin}: {reason}")
