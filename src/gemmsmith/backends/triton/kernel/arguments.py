"""The kernel's run-time arguments, and how it finds a tensor among them. Every address is an integer."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel.numbers import type_named

# A list's table has a row of int64 for each member: the tiles up to its end, M, N and K, and then for each tensor
# its address and two strides.
MEMBER_WORDS = tl.constexpr(4)
TENSOR_WORDS = tl.constexpr(3)


class Sizes(NamedTuple):
    """An axis that has segments counts each as whole tiles."""

    m: Any
    n: Any
    k: Any
    batches: Any
    tiles: Any  # With ragged rows, the most that any offsets give.
    splits: Any
    whole_tiles: Any
    band: Any
    bands_of_columns: Any
    gathered_from: Any


class Places(NamedTuple):
    """The addresses that are no matrix's."""

    partials: Any
    counters: Any
    groups: Any  # The offsets, or a list's table.
    sources: Any  # The index that gathers an operand.


class Arguments(NamedTuple):
    addresses: Any
    scalars: Any
    places: Any
    sizes: Any
    strides: Any  # For each tensor: of rows, of columns, and along the batch. Then that of the offsets.
    batch: Any  # Its sizes. Segments have no batch, and this has their sizes instead.


class Matrix(NamedTuple):
    data: Any
    row_stride: Any
    column_stride: Any


@triton.constexpr_function
def access_of(config: Any, index: int) -> Any:
    return config.traits.tensors[index]


@triton.constexpr_function
def member_words(config: Any) -> int:
    return int(MEMBER_WORDS.value + TENSOR_WORDS.value * len(config.traits.tensors))


@triton.constexpr_function
def _bytes_of(dtype: tl.dtype) -> int:
    return int(dtype.primitive_bitwidth // 8)


@triton.jit
def known_multiple(value: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    """Returns the value in a form that tells the compiler its multiple, so that it may use vectors."""
    return value // MULTIPLE * MULTIPLE if MULTIPLE > 1 else value


@triton.jit
def pointer_to(address: tl.tensor, TYPE: tl.constexpr, ALIGNED_ELEMENTS: tl.constexpr = 1) -> tl.tensor:
    return tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(TYPE)), ALIGNED_ELEMENTS * _bytes_of(TYPE))


@triton.jit
def member_of(arguments: Arguments, member: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return pointer_to(arguments.places.groups, tl.int64) + member.to(tl.int64) * member_words(C)


@triton.jit
def locate(arguments: Arguments, batch: tl.tensor, INDEX: tl.constexpr, C: tl.constexpr) -> Matrix:
    ACCESS: tl.constexpr = access_of(C, INDEX)
    offset = tl.zeros((), tl.int64)
    if C.traits.grouping == "list":
        words = member_of(arguments, batch, C) + MEMBER_WORDS + TENSOR_WORDS * INDEX
        address, strides = tl.load(words), (tl.load(words + 1), tl.load(words + 2))
    else:
        address, strides = arguments.addresses[INDEX], arguments.strides[INDEX]
        if ACCESS.batched:
            for axis in tl.static_range(len(arguments.batch) - 1, 0, -1):
                offset += (batch % arguments.batch[axis]).to(tl.int64) * strides[2 + axis]
                batch //= arguments.batch[axis]
            offset += batch.to(tl.int64) * strides[2]
    data = pointer_to(address, type_named(ACCESS.dtype), ACCESS.line_multiple)
    between = known_multiple(strides[0 if ACCESS.row_major else 1].to(tl.int64), ACCESS.line_multiple)
    along = tl.full((), 1, tl.int64) if ACCESS.contiguous else strides[1 if ACCESS.row_major else 0].to(tl.int64)
    data += known_multiple(offset, ACCESS.line_multiple)
    return Matrix(data, between, along) if ACCESS.row_major else Matrix(data, along, between)


@triton.jit
def of_segment(items: tl.tuple, FIRST: tl.constexpr, segment: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Chooses among the numbers from FIRST on, of which each segment has one."""
    COUNT: tl.constexpr = C.traits.segments
    chosen = items[FIRST]
    for other in tl.static_range(1, COUNT):
        chosen = tl.where(segment == other, items[FIRST + other], chosen)
    return chosen


@triton.jit
def arguments_of(arguments: Arguments, segment: tl.tensor, C: tl.constexpr) -> Arguments:
    """Returns the arguments that one segment of N would have alone.

    Each address, stride and scalar comes once for every segment, one segment's beside another's.
    """
    if C.traits.segment_axis == "n":
        COUNT: tl.constexpr = C.traits.segments
        addresses, scalars, strides = (), (), ()  # type: Any, Any, Any
        for index in tl.static_range(len(arguments.addresses) // COUNT):
            both = arguments.strides[index]
            addresses += (of_segment(arguments.addresses, index * COUNT, segment, C),)
            strides += ((of_segment(both, 0, segment, C), of_segment(both, COUNT, segment, C)),)
        for index in tl.static_range(len(arguments.scalars) // COUNT):
            scalars += (of_segment(arguments.scalars, index * COUNT, segment, C),)
        own = Arguments(addresses, scalars, arguments.places, arguments.sizes, strides, arguments.batch)
    else:
        own = arguments
    return own


@triton.jit
def window(matrix: Matrix, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    corner = matrix.data + row * matrix.row_stride + column * matrix.column_stride
    return (
        corner + tl.arange(0, ROWS)[:, None] * matrix.row_stride + tl.arange(0, COLUMNS)[None, :] * matrix.column_stride
    )


@triton.jit
def inside(rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Returns the mask of a window from whose corner this many rows and columns exist."""
    return (tl.arange(0, ROWS)[:, None] < rows) & (tl.arange(0, COLUMNS)[None, :] < columns)


@triton.jit
def ceil_div(count: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Rounds up without overflow, even for counts just under 2^31."""
    return tl.where(count > 0, (count - 1) // divisor + 1, 0)
