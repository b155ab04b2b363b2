// How we keep E2M1 codes. Each word of a block of 32 is one thread's part of wgmma's operand: four pairs of
// neighbours, 8 apart. A pair has one code in each half, laid so that a shift and a mask make it a bf16 pair
// of 2^-126 times its values. `formats/codec.py` has the same places.
#pragma once
#include "ptx/numbers.cuh"

constexpr u32 SIGNS = 0x80008000, HIGH_BITS = 0x01800180, LOW_BITS = 0x00400040, SIZES = HIGH_BITS | LOW_BITS;

DEVICE constexpr u32 e2m1_pair(u32 word, int pair) {
  if (pair < 3) return word << 3 * pair & (SIGNS | SIZES);
  return (word << 1 & SIGNS) | (word >> 3 & HIGH_BITS) | (word >> 7 & LOW_BITS);
}

// The inverse.
DEVICE constexpr u32 packed_e2m1_pair(u32 bits, int pair) {
  if (pair < 3) return bits >> 3 * pair;
  return (bits & SIGNS) >> 1 | (bits & HIGH_BITS) << 3 | (bits & LOW_BITS) << 7;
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
