// How we keep E2M1 codes. Each word of a block of 32 is one thread's part of wgmma's operand: four pairs of
// neighbours, 8 apart. A pair is laid so that a rotation and a mask make it a bf16 pair of 2^-126 times its values.
// Only three such pairs fit, so the fourth takes the bits that are left, in two moves.
// `formats/codec.py` has the same places.
#pragma once
#include "ptx/numbers.cuh"

constexpr u32 SIGNS = 0x80008000, SIZES = 0x01C001C0, TOP_OF_SIZES = 0x01000100;
constexpr int PAIR_ROTATION = 6;

DEVICE constexpr u32 e2m1_pair(u32 word, int pair) {
  if (pair < 3) return rotate_left(word, PAIR_ROTATION * pair) & (SIGNS | SIZES);
  return (word << 2 & (SIGNS | SIZES) & ~TOP_OF_SIZES) | (word >> 6 & TOP_OF_SIZES);
}

// The inverse.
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
