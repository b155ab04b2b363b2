"""The epilogue part: reads the inputs, applies the printed graph, and writes the outputs."""

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel.arguments import Arguments, Matrix, access_of, ceil_div, inside, locate, window
from gemmsmith.backends.triton.kernel.functions import combined
from gemmsmith.backends.triton.kernel.numbers import INFINITY, narrowed, rounded, type_named, widened
from gemmsmith.backends.triton.kernel.operand import operand_count
from gemmsmith.backends.triton.kernel.quantizer import quantized
from gemmsmith.backends.triton.kernel.scheduler import Unit


@triton.jit
def _read(arguments: Arguments, unit: Unit, INDEX: tl.constexpr, ROWS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Loads an input, with a size of one where it is broadcast."""
    ACCESS: tl.constexpr = access_of(C, INDEX)
    HEIGHT: tl.constexpr = ROWS if ACCESS.row_varies else 1
    WIDTH: tl.constexpr = C.tile[1] if ACCESS.column_varies else 1
    row, column = unit.row if ACCESS.row_varies else 0, unit.column if ACCESS.column_varies else 0
    exists = inside(unit.rows - unit.row, unit.columns - unit.column, HEIGHT, WIDTH)
    if ACCESS.per_group:
        exists &= unit.batch < arguments.sizes.batches
    return widened(
        tl.load(window(locate(arguments, unit.batch, INDEX, C), row, column, HEIGHT, WIDTH), exists, other=0)
    )


@triton.jit
def store_blocks(
    matrix: Matrix, values: tl.tensor, corner: tl.tuple, ends: tl.tuple, DOWN: tl.constexpr, ACROSS: tl.constexpr
) -> None:
    """Each value stands for DOWN rows and ACROSS columns of the matrix whose `corner` and `ends` these are."""
    rows, columns = ends[0] - corner[0], ends[1] - corner[1]
    rows, columns = ceil_div(rows, DOWN) if DOWN > 1 else rows, ceil_div(columns, ACROSS) if ACROSS > 1 else columns
    pointers = window(matrix, corner[0] // DOWN, corner[1] // ACROSS, values.shape[0], values.shape[1])
    tl.store(pointers, values, inside(rows, columns, values.shape[0], values.shape[1]))


@triton.jit
def _reduce_eights(values: tl.tensor, OPERATION: tl.constexpr) -> tl.tensor:
    """Reduces every eight columns, pair by pair, so that the order depends on no layout."""
    for _ in tl.static_range(3):
        even, odd = tl.split(values.reshape(values.shape[0], values.shape[1] // 2, 2))
        values = combined(even, odd, OPERATION)
    return values


@triton.jit
def _write(values: tl.tensor, arguments: Arguments, unit: Unit, INDEX: tl.constexpr, C: tl.constexpr) -> None:
    ACCESS: tl.constexpr = access_of(C, INDEX)
    matrix, corner, ends = locate(arguments, unit.batch, INDEX, C), (unit.row, unit.column), (unit.rows, unit.columns)
    exists = inside(unit.rows - unit.row, unit.columns - unit.column, values.shape[0], values.shape[1])
    if ACCESS.partial is not None:
        OPERATION: tl.constexpr = ACCESS.partial
        values = tl.where(exists, values, 0.0 if OPERATION == "sum" else -INFINITY)
        if ACCESS.partial_over_rows:
            store_blocks(matrix, _reduce_eights(values.T, OPERATION).T, corner, ends, 8, 1)
        else:
            store_blocks(matrix, _reduce_eights(values, OPERATION), corner, ends, 1, 8)
    elif ACCESS.rounded_to is not None:
        SCALES: tl.constexpr = ACCESS.scales
        CODE: tl.constexpr = ACCESS.dtype
        BLOCK: tl.constexpr = access_of(C, SCALES).block
        values = tl.where(exists, rounded(values, type_named(ACCESS.rounded_to)), 0.0)
        if not ACCESS.row_major:  # Blocks run along lines, and scales have a row for each block of lines.
            values, matrix = values.T, Matrix(matrix.data, matrix.column_stride, matrix.row_stride)
            corner, ends = (unit.column, unit.row), (unit.columns, unit.rows)
        codes, scales = quantized(values, CODE, access_of(C, SCALES).dtype == "e8m0", BLOCK[0], BLOCK[1])
        store_blocks(matrix, codes, corner, ends, 1, values.shape[1] // codes.shape[1])
        store_blocks(locate(arguments, unit.batch, SCALES, C), scales, corner, ends, BLOCK[0], BLOCK[1])
    else:
        store_blocks(matrix, narrowed(values, type_named(ACCESS.dtype)), corner, ends, 1, 1)


@triton.jit
def store(accum: tl.tuple, arguments: Arguments, unit: Unit, GRAPH: tl.constexpr, C: tl.constexpr) -> None:
    FIRST_INPUT: tl.constexpr = operand_count(C)
    INPUTS: tl.constexpr = C.traits.inputs
    inputs = ()
    for index in tl.static_range(INPUTS):
        inputs += (_read(arguments, unit, FIRST_INPUT + index, accum[0].shape[0], C),)  # type: ignore[assignment]
    results = GRAPH(accum, inputs, arguments.scalars)
    for index in tl.static_range(len(results)):
        _write(tl.broadcast_to(results[index], accum[0].shape), arguments, unit, FIRST_INPUT + INPUTS + index, C)
