"""The kernels that are no product. `ir/kernels.py` says what they do."""

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel import numbers
from gemmsmith.backends.triton.kernel.arguments import Matrix, ceil_div, inside, known_multiple, pointer_to, window
from gemmsmith.backends.triton.kernel.epilogue import store_blocks
from gemmsmith.backends.triton.kernel.launching import name_of
from gemmsmith.backends.triton.kernel.numbers import codes_per_element, narrowed, type_named, widened
from gemmsmith.backends.triton.kernel.quantizer import codes_for, quantized, scale_for, sizes_of


@triton.jit
def _padding_before(
    expert: tl.tensor, ids: tl.tensor, choices: tl.tensor, multiple: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Counts the rows that pad the lower experts' groups, `SPAN` experts at a time. One more bin takes all others."""
    SPAN: tl.constexpr = 255
    lane, padding = tl.arange(0, WIDTH), tl.zeros((SPAN + 1,), tl.int32)
    for turn in range(ceil_div(expert, SPAN)):
        first, counts = turn * SPAN, tl.zeros((SPAN + 1,), tl.int32)
        for chunk in range(ceil_div(choices, WIDTH)):
            chosen = tl.load(ids + chunk * WIDTH + lane, lane < choices - chunk * WIDTH, other=-1)
            bins = tl.where((chosen >= first) & (chosen < expert), tl.minimum(chosen - first, SPAN), SPAN)
            counts += tl.histogram(bins.to(tl.int32), SPAN + 1)
        padding += tl.where(tl.arange(0, SPAN + 1) < SPAN, (multiple - counts % multiple) % multiple, 0)
    return tl.sum(padding)


@triton.jit(repr=name_of)
def route(arguments: tl.tuple, ID: tl.constexpr, WEIGHT: tl.constexpr, WIDTH: tl.constexpr, NAME: tl.constexpr) -> None:
    """A program for each expert, and a last one for the choices of none. Each keeps its choices in their order."""
    ids, weights, offsets, tokens, rows, sorted_weights = arguments[0]
    choices, top_k, experts, multiple, row_count = arguments[1]
    expert, lane, ids = tl.program_id(0), tl.arange(0, WIDTH), pointer_to(ids, type_named(ID))
    earlier = tl.zeros((WIDTH,), tl.int32)
    for chunk in range(ceil_div(choices, WIDTH)):
        chosen = tl.load(ids + chunk * WIDTH + lane, lane < choices - chunk * WIDTH, other=-1)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    end, latest = tl.sum(earlier), tl.zeros((WIDTH,), tl.int32)
    if multiple > 1:
        end += _padding_before(expert, ids, choices, multiple, WIDTH)
    for chunk in range(ceil_div(choices, WIDTH)):
        choice, exists = chunk * WIDTH + lane, lane < choices - chunk * WIDTH
        chosen = tl.load(ids + choice, exists, other=-1)
        taken = exists & (tl.where((chosen >= 0) & (chosen < experts), chosen, experts) == expert)
        row = end + tl.cumsum(taken.to(tl.int32), 0) - 1
        weight = tl.load(pointer_to(weights, type_named(WEIGHT)) + choice, taken & (expert < experts), other=0)
        fits = taken & (row < row_count)  # A choice of no expert may not.
        tl.store(pointer_to(tokens, tl.int32) + row, choice // top_k, fits)
        tl.store(pointer_to(sorted_weights, tl.float32) + row, widened(weight), fits)
        tl.store(pointer_to(rows, tl.int32) + choice, tl.where(expert < experts, row, -1), taken)
        end += tl.sum(taken.to(tl.int32))
        latest = tl.where(taken, choice, latest)
    padding = (multiple - end % multiple) % multiple
    tl.store(pointer_to(offsets, tl.int32) + expert, end + padding, expert < experts)
    padding = tl.where(expert < experts, padding, tl.maximum(row_count - end, 0))
    if padding > 0:
        token = tl.where(expert < experts, tl.max(latest) // top_k, 0)
        for chunk in range(ceil_div(padding, WIDTH)):
            place = chunk * WIDTH + lane
            tl.store(pointer_to(tokens, tl.int32) + end + place, token, place < padding)
            tl.store(pointer_to(sorted_weights, tl.float32) + end + place, 0.0, place < padding)


@triton.jit
def _sum_of_choices(
    total: tl.tensor, values: tl.tensor, choices: tl.tensor, top_k: tl.tensor, column: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """Adds rows of `values` in the order of the choices. `choices` points at the first of a token, or of several."""
    for choice in range(top_k):
        row = tl.load(choices + choice).to(tl.int64)
        total += widened(tl.load(values + row * columns + column, (column < columns) & (row >= 0), other=0))
    return total


@triton.jit(repr=name_of)
def combine(
    arguments: tl.tuple, TYPE: tl.constexpr, VECTOR: tl.constexpr, WIDTH: tl.constexpr, NAME: tl.constexpr
) -> None:
    values, rows, sums = arguments[0]
    top_k, columns, per_token = arguments[1]
    token, columns = (tl.program_id(0) // per_token).to(tl.int64), known_multiple(columns, VECTOR)
    column = (tl.program_id(0) % per_token).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    values, choices = pointer_to(values, type_named(TYPE), VECTOR), pointer_to(rows, tl.int32) + token * top_k
    total = _sum_of_choices(tl.zeros((WIDTH,), tl.float32), values, choices, top_k, column, columns)
    pointers = pointer_to(sums, type_named(TYPE), VECTOR) + token * columns + column
    tl.store(pointers, narrowed(total, type_named(TYPE)), column < columns)


@triton.jit
def _tile(values: Matrix, corner: tl.tuple, ends: tl.tuple, Q: tl.constexpr) -> tl.tensor:
    exists = inside(ends[0] - corner[0], ends[1] - corner[1], Q.tile[0], Q.tile[1])
    return widened(tl.load(window(values, corner[0], corner[1], Q.tile[0], Q.tile[1]), exists, other=0))


@triton.jit
def _tile_of_sums(
    values: tl.tensor, rows: tl.tensor, top_k: tl.tensor, corner: tl.tuple, ends: tl.tuple, Q: tl.constexpr
) -> tl.tensor:
    """The last token stands in for those past it, which changes no block's largest size."""
    ROWS: tl.constexpr = Q.tile[0]
    COLUMNS: tl.constexpr = Q.tile[1]
    token = tl.minimum(corner[0].to(tl.int64) + tl.arange(0, ROWS), ends[0] - 1)[:, None]
    column = corner[1].to(tl.int64) + tl.arange(0, COLUMNS)[None, :]
    return _sum_of_choices(tl.zeros((ROWS, COLUMNS), tl.float32), values, rows + token * top_k, top_k, column, ends[1])


@triton.jit(repr=name_of)
def quantize(arguments: tl.tuple, Q: tl.constexpr, NAME: tl.constexpr) -> None:
    """A program takes a tile of whole blocks, or whole rows. `Q` is a `Quantizing`."""
    CODE: tl.constexpr = Q.code
    PER_ELEMENT: tl.constexpr = codes_per_element(CODE)
    rows, columns, down, across, top_k, scales_layer, scales_row, scales_column = arguments[1]
    columns, one = known_multiple(columns, Q.vector), tl.full((), 1, tl.int64)
    matrix, number = (tl.program_id(0) // (down * across)).to(tl.int64), tl.program_id(0) % (down * across)
    row, ends, width = number // across * Q.tile[0], (rows, columns), columns.to(tl.int64) // PER_ELEMENT
    values = pointer_to(arguments[0][0], type_named(Q.dtype), Q.vector) + matrix * rows * columns
    values = Matrix(values, columns.to(tl.int64), one)
    codes = Matrix(
        pointer_to(arguments[0][1], tl.uint32 if CODE == "e2m1" else tl.uint8, 4) + matrix * rows * width, width, one
    )
    scales = pointer_to(arguments[0][2], tl.uint8 if Q.is_mx else tl.float32) + matrix * scales_layer
    scales = Matrix(scales, scales_row.to(tl.int64), scales_column.to(tl.int64))
    if Q.stage == "blocks":
        corner = row, number % across * Q.tile[1]
        if Q.combines:
            tile = _tile_of_sums(values.data, pointer_to(arguments[0][3], tl.int32), top_k, corner, ends, Q)
        else:
            tile = _tile(values, corner, ends, Q)
        tile_codes, tile_scales = quantized(tile, CODE, Q.is_mx, Q.block[0], Q.block[1])
        store_blocks(codes, tile_codes, corner, ends, 1, PER_ELEMENT)
        store_blocks(scales, tile_scales, corner, ends, Q.block[0], Q.block[1])
    else:
        maximum = pointer_to(arguments[0][3], tl.int32) + (0 if Q.stage == "fixed" else matrix)
        _quantize_rows(values, codes, scales, maximum, row, ends, Q)


@triton.jit
def _quantize_rows(
    values: Matrix, codes: Matrix, scales: Matrix, maximum: tl.tensor, row: tl.tensor, ends: tl.tuple, Q: tl.constexpr
) -> None:
    """A matrix's `maximum` starts as zero, and sizes are ordered as their bits are. A fixed scale takes its place."""
    CODE: tl.constexpr = Q.code
    ROWS: tl.constexpr = Q.tile[0]
    largest = tl.zeros((ROWS, 1), tl.float32)
    if Q.stage == "encode" or Q.stage == "fixed":
        largest += tl.load(maximum).to(tl.float32, bitcast=True)
    else:
        for chunk in range(ceil_div(ends[1], Q.tile[1])):
            sizes = sizes_of(_tile(values, (row, chunk * Q.tile[1]), ends, Q), CODE)
            largest = tl.maximum(largest, tl.max(sizes, 1, keep_dims=True))
    if Q.stage == "measure":
        tl.atomic_max(maximum, tl.max(largest).to(tl.int32, bitcast=True), sem="relaxed")
    else:
        scale = largest if Q.stage == "fixed" else scale_for(largest, CODE, False)
        for chunk in range(ceil_div(ends[1], Q.tile[1])):
            corner = row, row * 0 + chunk * Q.tile[1]
            store_blocks(codes, codes_for(_tile(values, corner, ends, Q), scale, CODE).to(tl.uint8), corner, ends, 1, 1)
        if Q.stage == "rows" or row == 0:
            store_blocks(scales, scale, (row, row * 0), (ends[0] if Q.stage == "rows" else 1, 1), 1, 1)


@triton.jit
def _store_lines(
    tile: tl.tensor, parts: tl.tuple, strides: tl.tuple, matrix: tl.tensor, corner: tl.tuple, ends: tl.tuple,
    Q: tl.constexpr,
) -> None:  # fmt: skip
    PER_ELEMENT: tl.constexpr = codes_per_element(Q.code)
    width, one = ends[1].to(tl.int64) // PER_ELEMENT, tl.full((), 1, tl.int64)
    codes = pointer_to(parts[0], tl.uint32, 4) if Q.code == "e2m1" else pointer_to(parts[0], tl.uint8, 16)
    codes += matrix * ends[0] * width
    scales = pointer_to(parts[1], tl.uint8 if Q.is_mx else tl.float32) + matrix * strides[0]
    tile_codes, tile_scales = quantized(tile, tl.constexpr(Q.code), Q.is_mx, Q.block[0], Q.block[1])
    store_blocks(Matrix(codes, width, one), tile_codes, corner, ends, 1, PER_ELEMENT)
    store_blocks(Matrix(scales, strides[1], strides[2]), tile_scales, corner, ends, Q.block[0], Q.block[1])


@triton.jit(repr=name_of)
def quantize_columns(
    arguments: tl.tuple, Q: tl.constexpr, HAS_ROWS: tl.constexpr, IS_GATHERED: tl.constexpr, NAME: tl.constexpr
) -> None:
    """A program takes a square tile of whole blocks. `Q` is a `Quantizing`."""
    TILE: tl.constexpr = Q.tile[0]
    addresses, strides, scale_strides = arguments[0], arguments[1][1], arguments[1][2]
    rows, columns, down, across = arguments[1][0]
    rows, columns = known_multiple(rows, Q.vector), known_multiple(columns, Q.vector)
    matrix, number = (tl.program_id(0) // (down * across)).to(tl.int64), tl.program_id(0) % (down * across)
    row, column = number // across * TILE, number % across * TILE
    lines = row.to(tl.int64) + tl.arange(0, TILE)
    if IS_GATHERED:
        lines = tl.load(pointer_to(addresses[1], tl.int32) + lines, lines < rows, other=0).to(tl.int64)
    values = pointer_to(addresses[0], type_named(Q.dtype), min(Q.vector, 4 if Q.dtype == "float32" else 8))
    values += matrix * known_multiple(strides[0], Q.vector) + lines[:, None] * known_multiple(strides[1], Q.vector)
    exists = inside(rows - row, columns - column, TILE, TILE)
    tile = widened(tl.load(values + column + tl.arange(0, TILE)[None, :], exists, other=0))
    if HAS_ROWS:
        _store_lines(tile, addresses[2:4], scale_strides[:3], matrix, (row, column), (rows, columns), Q)
    _store_lines(tile.T, addresses[4:], scale_strides[3:], matrix, (column, row), (columns, rows), Q)


@triton.jit
def _locate(address: tl.tensor, TYPE: tl.constexpr, strides: tl.tuple, place: tl.tuple) -> tl.tensor:
    return pointer_to(address, TYPE) + place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2]


@triton.jit(repr=name_of)
def dequantize(arguments: tl.tuple, D: tl.constexpr, NAME: tl.constexpr) -> None:
    """A program takes a tile. `D` is a `Dequantizing`."""
    PER_ELEMENT: tl.constexpr = codes_per_element(D.code)
    addresses, strides = arguments[0], arguments[1][1]
    rows, columns, down, across = arguments[1][0]
    matrix, number = (tl.program_id(0) // (down * across)).to(tl.int64), tl.program_id(0) % (down * across)
    row = (number // across).to(tl.int64) * D.tile[0] + tl.arange(0, D.tile[0])[:, None]
    first = (number % across).to(tl.int64) * D.tile[1]
    column = first + tl.arange(0, D.tile[1])[None, :]
    element = first // PER_ELEMENT + tl.arange(0, D.tile[1] // PER_ELEMENT)[None, :]
    exists = (row < rows) & (column < columns)

    lines = _locate(addresses[0], tl.uint8, strides[0], (matrix, row, 0)).to(tl.pointer_type(type_named(D.code)))
    codes = tl.load(lines + element, (row < rows) & (element * PER_ELEMENT < columns), other=0)
    values = widened(numbers.code_values(codes, tl.constexpr(D.code), True, 1.0, False))
    place = matrix, row // D.block[0], column // D.block[1]
    scales = tl.load(_locate(addresses[1], type_named(D.scale), strides[1], place), exists, other=0)
    if D.code == "uint4":
        values -= numbers.zero_point(scales)
    if D.scale == "float8_e4m3fn":
        scales = numbers.fp8_values(scales, tl.constexpr(D.scale), False)
    values *= numbers.scale_value(scales)
    if D.has_global_scale:
        values *= tl.load(_locate(addresses[2], tl.float32, strides[2], (matrix, row, 0)), row < rows, other=0)
    target = pointer_to(addresses[3], type_named(D.dtype)) + (matrix * rows + row) * columns + column
    tl.store(target, narrowed(values, type_named(D.dtype)), exists)
