"""Conversions between types, and to and from codes. Codes are handled as bits, so no chip needs a cast for them.

Triton's interpreter computes bf16 wrongly, so there its values are only ever moved, and conversions are spelt out.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INFINITY = tl.constexpr(float("inf"))
E8M0_ONE = tl.constexpr(127)
E8M0_NAN = tl.constexpr(255)

# See `formats/packing.py`: a rotation and a mask make a pair of E2M1 codes two bf16 numbers, 2^-126 times their values.
PAIR_BITS = tl.constexpr(0x81C081C0)
TOPS_OF_SIZES = tl.constexpr(0x01000100)


@triton.constexpr_function
def codes_per_element(name: str) -> int:
    """Counts the codes in one element of `type_named(name)`. Four-bit codes are loaded and stored in words of eight."""
    return 8 if name in ("e2m1", "uint4") else 1


@triton.constexpr_function
def type_named(name: str) -> tl.dtype:
    """Returns the type in which elements are loaded and stored."""
    if name in ("bfloat16", "float16", "float32", "int8", "int32", "int64"):
        return getattr(tl, name)
    return tl.uint32 if codes_per_element(name) > 1 else tl.uint8


@triton.constexpr_function
def code_limits(name: str) -> tuple[float, int, int]:
    """Returns a code's largest value, the bits of its mantissa, and the least exponent of a normal number."""
    limits = {"float8_e4m3fn": (448.0, 3, -6), "float8_e5m2": (57344.0, 2, -14), "e2m1": (6.0, 1, 0)}
    return limits.get(name, (127.0, 0, 0))


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = float_of(x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16)
    return x.to(tl.float32)


@triton.jit
def narrowed(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Rounds fp32 values to nearest even. A byte is a truth value."""
    if tl.uint8 == TYPE:
        x = tl.where(x == 0, 0, 1)
    elif INTERPRETED and tl.bfloat16 == TYPE:
        nearest = (bits_of(x) + 0x7FFF + (bits_of(x) >> 16 & 1)) >> 16
        x = tl.where(x == x, nearest, 0x7FC0).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(TYPE)


@triton.jit
def rounded(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return widened(narrowed(x, TYPE))


@triton.jit
def computable(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Converts to TYPE, which must hold the values exactly."""
    return widened(x) if INTERPRETED else x.to(TYPE)


@triton.jit
def rounded_to_tf32(x: tl.tensor) -> tl.tensor:
    """The matrix instruction would cut the low bits off, and so shrink every sum."""
    return tl.where(x == x, float_of((bits_of(x) + 0x1000) >> 13 << 13), x)


@triton.jit
def scale_value(scale: tl.tensor) -> tl.tensor:
    """Takes a float, E8M0, or a scale with its zero point. E8M0's byte 0 is 2^-127, which is subnormal."""
    if scale.dtype == tl.uint8:
        exponent = scale.to(tl.uint32)
        scale = float_of(exponent << 23 | ((exponent == 0) | (exponent == E8M0_NAN)).to(tl.uint32) << 22)
    elif scale.dtype == tl.int32:
        scale = float_of(scale >> 8 << 8)
    elif scale.dtype == tl.int64:
        scale = float_of(scale)
    return scale


@triton.jit
def zero_point(scale: tl.tensor) -> tl.tensor:
    """Returns that of a scale which is held with one, in fp16."""
    if scale.dtype == tl.int64:
        scale = scale >> 32
    return (scale & 255).to(tl.float16)


@triton.jit
def fp8_values(codes: tl.tensor, NAME: tl.constexpr, BY_THE_CHIP: tl.constexpr) -> tl.tensor:
    """Decodes FP8 bytes into fp16."""
    if NAME == "float8_e5m2":
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif BY_THE_CHIP and not INTERPRETED:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        size = codes.to(tl.uint16) & 0x7F
        bits = (codes.to(tl.uint16) & 0x80) << 8 | tl.where(size == 0x7F, 0x7E00, size << 7).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit
def as_fnuz(codes: tl.tensor) -> tl.tensor:
    """CDNA3 reads E4M3's bits as half the value. It has no negative zero, whose bits are its one NaN."""
    codes = tl.where((codes & 0x7F) == 0x7F, 0x80, tl.where(codes == 0x80, 0, codes))
    return codes.to(tl.uint8).to(tl.float8e4b8, bitcast=True)


@triton.jit
def _rotated(words: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    return words << LEFT | words >> (32 - LEFT)


@triton.jit
def _in_line_order(first: tl.tensor, second: tl.tensor, third: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Takes the four pairs of each word. A word holds every fourth pair of its block."""
    LINES: tl.constexpr = first.shape[0]
    WORDS: tl.constexpr = first.shape[1]
    pairs = tl.join(tl.join(first, third), tl.join(second, last))
    return pairs.reshape(LINES, WORDS // 4, 4, 4).permute(0, 1, 3, 2).reshape(LINES, WORDS * 4)


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tensor:
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).reshape(pairs.shape[0], pairs.shape[1] * 2)


@triton.jit
def _e2m1_pairs(words: tl.tensor) -> tl.tensor:
    last = words << 2 & (PAIR_BITS ^ TOPS_OF_SIZES) | words >> 6 & TOPS_OF_SIZES
    return _in_line_order(words & PAIR_BITS, _rotated(words, 6) & PAIR_BITS, _rotated(words, 12) & PAIR_BITS, last)


@triton.jit
def tiny_e2m1_values(words: tl.tensor) -> tl.tensor:
    """Eight for each word of a line, in bf16, at 2^-126 of their size."""
    return computable(_halves(_e2m1_pairs(words)).to(tl.bfloat16, bitcast=True), tl.bfloat16)


@triton.jit
def uint4_values(words: tl.tensor) -> tl.tensor:
    """Eight for each word of a line, in fp16, where the low bits of 1024 count ones."""
    pairs = _in_line_order(words, words >> 4, words >> 8, words >> 12) & 0x000F000F | 0x64006400
    return _halves(pairs).to(tl.float16, bitcast=True) - 1024.0


@triton.jit
def code_values(
    codes: tl.tensor, NAME: tl.constexpr, ALONG_ROWS: tl.constexpr, FACTOR: tl.constexpr, HAS_FP8: tl.constexpr
) -> tl.tensor:
    """Decodes into a float of 16 bits. Only E2M1 takes the FACTOR, and words of codes run ALONG_ROWS or down."""
    if NAME == "e2m1":
        values = tiny_e2m1_values(codes) if ALONG_ROWS else tiny_e2m1_values(codes.T).T
        values *= tl.full((), FACTOR * 2.0**126, values.dtype)
    elif NAME == "uint4":
        values = uint4_values(codes) if ALONG_ROWS else uint4_values(codes.T).T
    elif NAME == "int8":
        values = codes.to(tl.float16)
    else:
        values = fp8_values(codes, NAME, HAS_FP8)
    return values


@triton.jit
def e2m1_bytes(words: tl.tensor) -> tl.tensor:
    """Unpacks words into the bytes that checkpoints and the block-scaled instructions have."""
    pairs = _e2m1_pairs(words)
    nibbles = pairs >> 6 & 0x00070007 | pairs >> 12 & 0x00080008
    return (nibbles | nibbles >> 12).to(tl.uint8)


@triton.jit
def packed_e2m1(codes: tl.tensor) -> tl.tensor:
    """Packs a code in each element into a word for each eight."""
    LINES: tl.constexpr = codes.shape[0]
    WORDS: tl.constexpr = codes.shape[1] // 8
    low, high = tl.split(((codes & 7) << 6 | (codes & 8) << 12).reshape(LINES, WORDS * 4, 2))
    pairs = (low | high << 16).reshape(LINES, WORDS // 4, 4, 4).permute(0, 1, 3, 2)
    even, odd = tl.split(pairs.reshape(LINES, WORDS, 2, 2))
    first, third = tl.split(even)
    second, last = tl.split(odd)
    last = (last & (PAIR_BITS ^ TOPS_OF_SIZES)) >> 2 | (last & TOPS_OF_SIZES) << 6
    return first | _rotated(second, 26) | _rotated(third, 20) | last


@triton.jit
def nearest_code(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """To nearest even, saturating."""
    MANTISSA: tl.constexpr = code_limits(NAME)[1]
    LEAST: tl.constexpr = code_limits(NAME)[2]
    size = tl.minimum(tl.abs(x), code_limits(NAME)[0])
    # Adding a large enough power of two rounds away the bits that the code has no room for.
    large = tl.maximum(float_of(bits_of(size) & 0x7F800000), 2.0**LEAST) * 2.0 ** (23 - MANTISSA)
    code = bits_of((size + large - large) * 2.0 ** (-126 - LEAST)) >> (23 - MANTISSA)
    return code | bits_of(x) >> 31 << (3 if NAME == "e2m1" else 7)
