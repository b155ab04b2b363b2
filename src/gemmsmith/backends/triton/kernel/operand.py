"""Loads one step of an operand, with K along its columns, in the form that the matrix instruction takes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel import numbers
from gemmsmith.backends.triton.kernel.arguments import Arguments, access_of, ceil_div, locate, pointer_to
from gemmsmith.backends.triton.kernel.scheduler import Unit

# Exactly scaled values are a quarter of their size, at which bf16 holds every E2M1 code times every scale exactly.
EXACT_GAIN = tl.constexpr(4.0)


class Source(NamedTuple):
    codes: Any  # A descriptor, or a column of pointers to the rows.
    k_stride: Any
    first: Any  # The tile's first row, and the count from there on.
    rows: Any
    scales: Any  # Likewise a column of pointers.
    scales_k_stride: Any


class Loaded(NamedTuple):
    tile: Any
    scales: Any  # Those that are still to be applied.


@triton.constexpr_function
def operand_of(config: Any, index: int) -> Any:
    return config.traits.operands[index]


@triton.constexpr_function
def operand_count(config: Any) -> int:
    return len(config.traits.operands)


@triton.constexpr_function
def _loaded_type(config: Any, index: int) -> tl.dtype:
    name = config.traits.tensors[index].dtype
    if name.startswith("float8") and config.traits.dtype in ("ocp", "mx"):
        return tl.float8e5 if name == "float8_e5m2" else tl.float8e4nv
    return numbers.type_named(name)


@triton.constexpr_function
def _packing(config: Any, index: int) -> tuple[int, int]:
    """Counts the codes in one loaded element, down the rows and along K."""
    access = config.traits.tensors[index]
    count = numbers.codes_per_element(access.dtype)
    return (1, count) if access.row_major else (count, 1)


@triton.constexpr_function
def _gathered_axis(config: Any, index: int) -> str:
    return str(config.traits.grouping) if index == config.traits.gathered else ""


@triton.constexpr_function
def gathers_along_k(config: Any) -> bool:
    return config.traits.grouping == "k" and config.traits.gathered is not None


@triton.jit
def look_up_lines(arguments: Arguments, unit: Unit, step: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Reads the index for one step of a unit that gathers along K."""
    place = unit.k + tl.cast(step, tl.int64) * C.tile[2] + tl.arange(0, C.tile[2])
    return tl.load(pointer_to(arguments.places.sources, tl.int32) + place, place < unit.depth, other=0)


@triton.jit
def open_source(arguments: Arguments, unit: Unit, INDEX: tl.constexpr, C: tl.constexpr) -> Source:
    OPERAND: tl.constexpr = operand_of(C, INDEX)
    DOWN: tl.constexpr = _packing(C, INDEX)[0]
    ROWS: tl.constexpr = C.tile[OPERAND.side] // DOWN
    DEPTH: tl.constexpr = C.tile[2] // _packing(C, INDEX)[1]
    first, end = (unit.row, unit.rows) if OPERAND.side == 0 else (unit.column, unit.columns)
    matrix = locate(arguments, unit.batch, INDEX, C)
    data = matrix.data.to(tl.pointer_type(_loaded_type(C, INDEX)))
    if C.descriptors and access_of(C, INDEX).addressable:
        # Another group's rows do no harm, and one descriptor then serves all groups.
        rows = tl.maximum((arguments.sizes.m if OPERAND.side == 0 and C.traits.grouping == "m" else end) // DOWN, 1)
        depth = tl.maximum(unit.depth // _packing(C, INDEX)[1], 1)
        if access_of(C, INDEX).row_major:
            codes = tl.make_tensor_descriptor(data, [rows, depth], [matrix.row_stride, 1], [ROWS, DEPTH])
        else:
            codes = tl.make_tensor_descriptor(data, [depth, rows], [matrix.column_stride, 1], [DEPTH, ROWS])
    else:
        row = (first // DOWN).to(tl.int64) + tl.arange(0, ROWS)
        if _gathered_axis(C, INDEX) == "m":
            row = tl.load(pointer_to(arguments.places.sources, tl.int32) + row, row < end, other=0)
            row = tl.minimum(tl.maximum(row, 0), arguments.sizes.gathered_from - 1)
        codes = data + row[:, None] * matrix.row_stride
    scales, scales_k_stride = 0, 0
    if OPERAND.scaling is not None:
        factors = locate(arguments, unit.batch, OPERAND.scales, C)
        row = tl.minimum(first.to(tl.int64) + tl.arange(0, C.tile[OPERAND.side]), end - 1)
        scales = factors.data + (row // access_of(C, OPERAND.scales).block[0])[:, None] * factors.row_stride
        scales_k_stride = factors.column_stride
    return Source(codes, matrix.column_stride, first, end - first, scales, scales_k_stride)


@triton.jit
def _load_codes(
    source: Source, k: tl.tensor, depth: tl.tensor, lines: tl.tensor, INDEX: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    DOWN: tl.constexpr = _packing(C, INDEX)[0]
    ALONG: tl.constexpr = _packing(C, INDEX)[1]
    if not (C.descriptors and access_of(C, INDEX).addressable):
        row, column = tl.arange(0, source.codes.shape[0])[:, None], tl.arange(0, C.tile[2] // ALONG)[None, :]
        exists = (row < source.rows // DOWN) & (column < (depth - k) // ALONG)
        if _gathered_axis(C, INDEX) == "k":
            pointers = source.codes + lines[None, :] * source.k_stride
        else:
            pointers = source.codes + column * source.k_stride + k // ALONG * source.k_stride
        codes = tl.load(pointers, exists, other=0.0)
    elif access_of(C, INDEX).row_major:
        codes = source.codes.load([source.first // DOWN, k // ALONG])
    else:
        codes = source.codes.load([k // ALONG, source.first // DOWN]).T
    return codes


@triton.jit
def _load_scales(source: Source, k: tl.tensor, depth: tl.tensor, INDEX: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Loads a scale for each code, for each block, or for the whole step. Past the end of K they are finite."""
    OPERAND: tl.constexpr = operand_of(C, INDEX)
    SCALES: tl.constexpr = access_of(C, OPERAND.scales)
    if OPERAND.scaling == "promoted":
        scales = tl.load(source.scales + k // SCALES.block[1] * source.scales_k_stride)
    elif OPERAND.scaling == "loaded":
        column = tl.arange(0, C.tile[2])[None, :]
        block = (k.to(tl.int64) + column) // SCALES.block[1]
        scales = tl.load(source.scales + block * source.scales_k_stride, column < depth - k, other=1)
    else:
        # Rows of 8-bit scales end on whole words, and loading whole words lets the loads be asynchronous.
        BLOCK: tl.constexpr = SCALES.block[1]
        column, count = tl.arange(0, C.tile[2] // BLOCK)[None, :], ceil_div(depth - k, BLOCK)
        readable = (count + 3) // 4 * 4 if C.tile[2] >= 128 else count
        scales = tl.load(source.scales + (k // BLOCK + column) * source.scales_k_stride, column < readable, other=0)
        scales = tl.where(column < count, scales, numbers.E8M0_ONE if SCALES.dtype == "e8m0" else 0).to(tl.uint8)
    if SCALES.dtype == "float8_e4m3fn":
        scales = numbers.fp8_values(scales, tl.constexpr(SCALES.dtype), C.has_fp8)
    return scales


@triton.jit
def load(
    source: Source, k: tl.tensor, depth: tl.tensor, lines: tl.tensor, INDEX: tl.constexpr, C: tl.constexpr
) -> Loaded:
    """`lines` are the step's, for an operand that is gathered along K."""
    ACCESS: tl.constexpr = access_of(C, INDEX)
    SCALING: tl.constexpr = operand_of(C, INDEX).scaling
    values = _load_codes(source, k, depth, lines, INDEX, C)
    scales = 1.0 if SCALING is None else _load_scales(source, k, depth, INDEX, C)
    if C.traits.dtype == "fnuz":
        values = numbers.as_fnuz(values)
    elif C.traits.dtype == "mx" and ACCESS.dtype == "e2m1":
        values = numbers.e2m1_bytes(values)
    elif C.traits.dtype != "mx" and C.traits.dtype != "ocp" and C.traits.dtype != "int8":
        TYPE: tl.constexpr = numbers.type_named(C.traits.dtype)
        if ACCESS.dtype != C.traits.dtype:
            FACTOR: tl.constexpr = 1 / EXACT_GAIN if SCALING == "exact" else 1.0
            values = numbers.code_values(values, tl.constexpr(ACCESS.dtype), ACCESS.row_major, FACTOR, C.has_fp8)
        if ACCESS.dtype == "uint4":
            values -= numbers.zero_point(scales)
        if SCALING == "exact":
            factors = numbers.computable(numbers.scale_value(scales), tl.bfloat16)
            blocks = values.reshape(values.shape[0], factors.shape[1], values.shape[1] // factors.shape[1])
            values = (blocks * factors[:, :, None]).reshape(values.shape)
        elif SCALING == "loaded":
            values = numbers.narrowed(numbers.widened(values) * numbers.scale_value(scales), TYPE)
        values = numbers.rounded_to_tf32(values.to(TYPE)) if C.tf32 else numbers.computable(values, TYPE)
    return Loaded(values, scales)
