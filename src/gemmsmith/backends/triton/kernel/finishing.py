"""The small kernels that finish a product's results. `Reduce` and `Rotary`, in `ir/kernels.py`, say what they do."""

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel.arguments import ceil_div, known_multiple, pointer_to
from gemmsmith.backends.triton.kernel.functions import combined
from gemmsmith.backends.triton.kernel.launching import name_of
from gemmsmith.backends.triton.kernel.numbers import INFINITY, narrowed, type_named, widened


@triton.jit
def _largest(values: tl.tensor) -> tl.tensor:
    """Returns each row's maximum, or NaN if it has one, which `tl.max` would pass over."""
    nans = tl.sum(tl.where(values == values, 0.0, values), 1)
    return tl.where(nans == 0, tl.max(values, 1), nans)


@triton.jit
def _divided_sum(values: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Sums each row. Its last few additions and the division are in float64, which holds any divisor exactly."""
    quarters = tl.sum(values.reshape(values.shape[0], 4, values.shape[1] // 4), 2)
    return (tl.sum(quarters.to(tl.float64), 1) / divisor.to(tl.float64)).to(tl.float32)


@triton.jit(repr=name_of)
def reduce(arguments: tl.tuple, R: tl.constexpr, NAME: tl.constexpr) -> None:
    """A program makes a few neighbouring results. `R` is a `Reducing`, whose one tile fixes the order of a sum."""
    RESULTS: tl.constexpr = R.tile[0]
    TERMS: tl.constexpr = R.tile[1]
    OPERATION: tl.constexpr = R.operation
    NEUTRAL: tl.constexpr = 0.0 if OPERATION == "sum" else -INFINITY
    values, results = arguments[0]
    outer, length, inner, divisor = arguments[1]
    program = tl.program_id(0).to(tl.int64)
    if R.by_rows:
        place = program * RESULTS + tl.arange(0, RESULTS)
        first, exists = place * length, place < outer
    else:
        per_layer = ceil_div(inner, RESULTS)
        layer, column = program // per_layer, program % per_layer * RESULTS + tl.arange(0, RESULTS)
        place, first, exists = layer * inner + column, layer * length * inner + column, column < inner
    lines, totals = pointer_to(values, tl.float32) + first[:, None], tl.full((RESULTS, TERMS), NEUTRAL, tl.float32)
    for chunk in range(ceil_div(length, TERMS)):
        term = tl.cast(chunk, tl.int64) * TERMS + tl.arange(0, TERMS)[None, :]
        terms = tl.load(lines + (term if R.by_rows else term * inner), exists[:, None] & (term < length), other=NEUTRAL)
        totals = combined(totals, terms, OPERATION)
    total = _divided_sum(totals, divisor) if OPERATION == "sum" else _largest(totals)
    if OPERATION == "logsumexp":
        shift = tl.where(tl.abs(total) < INFINITY, total, 0.0)
        total = shift + tl.log(tl.sum(tl.exp(totals - shift[:, None]), 1))
    tl.store(pointer_to(results, type_named(R.dtype)) + place, narrowed(total, type_named(R.dtype)), exists)


@triton.constexpr_function
def _vector_of(name: str) -> int:
    return int(128 // type_named(name).primitive_bitwidth)


@triton.jit
def _start(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return pointer_to(address, type_named(DTYPE), _vector_of(DTYPE))


@triton.jit
def _lines(address: tl.tensor, DTYPE: tl.constexpr, strides: tl.tuple, place: tl.tuple) -> tl.tensor:
    """Returns a column of pointers to the lines of these sequences, tokens and heads."""
    offset = place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2]
    return _start(address, DTYPE) + known_multiple(offset, _vector_of(DTYPE))[:, None]


@triton.jit
def _read(lines: tl.tensor, column: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return widened(tl.load(lines + column, exists, other=0))


@triton.jit
def _normed(
    values: tl.tensor, scale: tl.tensor, gain: tl.tensor, column: tl.tensor, exists: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    if H.normalizes:
        values *= scale
    if H.gain_dtype is not None:
        values *= _read(_start(gain, tl.constexpr(H.gain_dtype)), column, exists)
    return values


@triton.jit(repr=name_of)
def rotary(arguments: tl.tuple, H: tl.constexpr, NAME: tl.constexpr) -> None:
    """A program takes a few heads, and reads each again in the order of the pairs. `H` is a `Heads`."""
    HEADS: tl.constexpr = H.tile[0]
    COLUMNS: tl.constexpr = H.tile[1]
    DTYPE: tl.constexpr = H.dtype
    TABLES: tl.constexpr = H.table_dtype
    values, cos, sin, gain, positions, target = arguments[0]
    total, tokens, heads, length = arguments[1][0]
    strides, epsilon = arguments[1][1], arguments[2]
    # The last head stands in for those past it, and only its own copy is stored.
    wanted = tl.program_id(0).to(tl.int64) * HEADS + tl.arange(0, HEADS)
    number, column = tl.minimum(wanted, total - 1), tl.arange(0, COLUMNS)[None, :]
    place = number // heads // tokens, number // heads % tokens, number % heads
    lines, exists = _start(values, DTYPE) + number[:, None] * H.size, column < H.size

    own = _read(lines, column, exists)
    scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / H.size + epsilon) if H.normalizes else 1.0
    own = _normed(own, scale, gain, column, exists, H)
    if H.width:
        HALF: tl.constexpr = H.width // 2
        turns, is_first = column < H.width, column % 2 == 0 if H.interleaved else column < HALF
        partner = column + tl.where(is_first, 1, -1) * (1 if H.interleaved else HALF)
        other = _normed(_read(lines, partner, turns), scale, gain, partner, turns, H)
        angle = (column // 2 if H.interleaved else column % HALF) if H.half_tables else column
        cosines = _read(_lines(cos, TABLES, strides[1], place), angle, turns)
        sines = _read(_lines(sin, TABLES, strides[2], place), angle, turns)
        own = tl.where(turns, own * cosines + tl.where(is_first, H.signs[0], H.signs[1]) * other * sines, own)

    is_stored = wanted < total
    if H.has_positions:
        position = tl.load(pointer_to(positions, tl.int64) + place[1])
        is_inside = (position >= -length) & (position < length)
        tl.device_assert(is_inside, "a position is outside the cache")
        is_stored &= is_inside
        place = place[0], tl.where(position < 0, position + length, position), place[2]
    pointers = _lines(target, DTYPE, strides[0], place) + column
    tl.store(pointers, narrowed(own, type_named(DTYPE)), is_stored[:, None] & exists)
