"""Turns a tile of fp32 values into codes and scales, to the same bits as `formats/codec.py`."""

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel.numbers import (
    E8M0_NAN,
    INFINITY,
    bits_of,
    code_limits,
    nearest_code,
    packed_e2m1,
    scale_value,
)

FP8_NAN = tl.constexpr(0x7F)
LEAST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def sizes_of(values: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """Returns the magnitudes that choose a scale. Values that are not finite count only where codes lack them."""
    return tl.where(tl.abs(values) < INFINITY, tl.abs(values), INFINITY if CODE == "e2m1" or CODE == "int8" else 0.0)


@triton.jit
def scale_for(largest: tl.tensor, CODE: tl.constexpr, IS_MX: tl.constexpr) -> tl.tensor:
    """Returns a block's scale as it is stored."""
    if CODE == "e2m1":
        exponent = tl.maximum((bits_of(largest) >> 23).to(tl.int32) - 2, 0)
        scale = tl.where(largest < INFINITY, exponent, E8M0_NAN).to(tl.uint8)
    else:
        least = tl.maximum(tl.div_rn(largest, tl.full((), code_limits(CODE)[0], tl.float32)), LEAST_NORMAL)
        if IS_MX:
            scale = tl.where(largest == 0, 0, (bits_of(least) + 0x7FFFFF) >> 23).to(tl.uint8)
        else:
            scale = tl.where(largest == 0, 1.0, tl.where(largest < INFINITY, least, float("nan")))
    return scale


@triton.jit
def codes_for(values: tl.tensor, scales: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """Returns one code in each element. The scales broadcast."""
    ratios = tl.div_rn(values, scale_value(scales))
    if CODE == "int8":  # Adding 1.5 * 2^23 rounds, and leaves the integer in the low bits.
        codes = tl.where(scales == scales, bits_of(ratios + 12582912.0) & 255, 0)
    elif CODE == "e2m1":
        codes = tl.where(scales == E8M0_NAN, 0, nearest_code(ratios, CODE))
    else:
        codes = tl.where(tl.abs(values) < INFINITY, nearest_code(ratios, CODE), FP8_NAN)
    return codes


@triton.jit
def quantized(
    values: tl.tensor, CODE: tl.constexpr, IS_MX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tl.tuple:
    """Returns the codes as they are stored, and the scales, of a tile of whole blocks."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    blocks = values.reshape(ROWS // BLOCK_ROWS, BLOCK_ROWS, COLUMNS // BLOCK_COLUMNS, BLOCK_COLUMNS)
    scales = scale_for(tl.max(tl.max(sizes_of(blocks, CODE), 3), 1), CODE, IS_MX)
    codes = codes_for(blocks, scales[:, None, :, None], CODE).reshape(ROWS, COLUMNS)
    return packed_e2m1(codes) if CODE == "e2m1" else codes.to(tl.uint8), scales
