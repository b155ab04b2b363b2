// How we keep four-bit codes. Each word of a block of 32 is one thread's part of wgmma's operand: four pairs of
// neighbours, 8 apart. `formats/packing.py` has the same places.
//
// A pair of E2M1 is laid so that a rotation and a mask make it a bf16 pair of 2^-126 times its values. Only three such
// pairs fit, so the fourth takes the bits that are left, in two moves. A pair of uint4 has a nibble in each half.
#pragma once
#include "ptx/numbers.cuh"

constexpr u32 SIGNS = 0x80008000, SIZES = 0x01C001C0, TOP_OF_SIZES = 0x01000100;
constexpr u32 HALVES = 0x10001, ZERO_BITS = 0xFF;
constexpr int PAIR_ROTATION = 6;

// Adding a small integer to this pair's bits adds it to its values, which are 128 in bf16 and 1024 in fp16.
template <Type TYPE>
constexpr u32 COUNTING_FROM = (TYPE == Type::bf16 ? 0x4300 : 0x6400) * HALVES;

// The codes are the low nibble of each half.
DEVICE constexpr u32 uint4_pair(u32 word, int pair) { return word >> 4 * pair; }

// 2^23 more than the integer under a low mask. Subtracting that is several times quicker than a conversion.
DEVICE float counted(u32 word, u32 mask = 255) { return decode<Type::fp32>(masked_or(word, mask, bits_of(0x1p23f))); }

// The zero point is the low byte of `word`.
template <Type TYPE>
DEVICE u32 less_zero(u32 pair, u32 word) {
  return subtract_pairs<TYPE>(masked_or(pair, 15 * HALVES, COUNTING_FROM<TYPE>),
                              (word & ZERO_BITS) * HALVES + COUNTING_FROM<TYPE>);
}

// Takes a scale, or the first word of one that has a zero point.
template <Type SCALE>
DEVICE float scale_in(u32 word) {
  if constexpr (SCALE == Type::e4m3) return decode<Type::fp16>(widen_fp8_pair<SCALE>(word));
  else if constexpr (SCALE == Type::e8m0) return decode<SCALE>(word);
  else return decode<Type::fp32>(SCALE == Type::scale_and_zero ? word & ~ZERO_BITS : word);
}

DEVICE constexpr u32 e2m1_pair(u32 word, int pair) {
  if (pair < 3) return rotate_left(word, PAIR_ROTATION * pair) & (SIGNS | SIZES);
  return (word << 2 & (SIGNS | SIZES) & ~TOP_OF_SIZES) | (word >> 6 & TOP_OF_SIZES);
}

// Pair `2 * far + odd`, where `odd` differs between lanes.
DEVICE constexpr u32 e2m1_pair_of_lane(u32 word, u32 odd, int far) {
  if (!far) return rotate_left(word, PAIR_ROTATION * odd) & (SIGNS | SIZES);
  return (rotate_left(word, odd ? 2 : 2 * PAIR_ROTATION) & (SIGNS | SIZES) & ~TOP_OF_SIZES) |
         (rotate_left(word, odd ? 26 : 2 * PAIR_ROTATION) & TOP_OF_SIZES);
}

// The inverse of `e2m1_pair`.
DEVICE constexpr u32 packed_e2m1_pair(u32 bits, int pair) {
  if (pair < 3) return rotate_left(bits, 32 - PAIR_ROTATION * pair);
  return (bits & ~TOP_OF_SIZES) >> 2 | (bits & TOP_OF_SIZES) << 6;
}

// Two values as such a bf16 pair: rounded to nearest even, and saturated.
DEVICE u32 rounded_e2m1_pair(float low, float high) {
  const auto scaled_code = [](float value) {
    constexpr u32 EXPONENT = 0x7F800000;
    constexpr float MANTISSA_BITS_TO_DROP = 0x1p22f;  // Adding this times the power of two below rounds them away.
    const float size = fminf(fabsf(value), 6.0f), power = fmaxf(decode<Type::fp32>(bits_of(size) & EXPONENT), 1.0f);
    return copysignf(fmaf(power, -MANTISSA_BITS_TO_DROP, fmaf(power, MANTISSA_BITS_TO_DROP, size)) * 0x1p-126f, value);
  };
  return bits_of(scaled_code(low)) >> 16 | bits_of(scaled_code(high));
}
