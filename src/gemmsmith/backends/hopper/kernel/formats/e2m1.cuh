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

// The inverse, from a code in the low bits of each half.
DEVICE constexpr u32 packed_e2m1_pair(u32 codes, int pair) {
  const u32 bits = (codes << 12 & SIGNS) | (codes << 6 & SIZES);
  if (pair < 3) return bits >> 3 * pair;
  return (bits & SIGNS) >> 1 | (bits & HIGH_BITS) << 3 | (bits & LOW_BITS) << 7;
}

// To nearest, with ties to the even code, and saturating. Adding 2^23 rounds to a whole number.
DEVICE u32 e2m1_code(float value) {
  const float size = fabsf(value), spacings = size < 2.0f ? 2.0f * size : size < 4.0f ? size : 0.5f * size;
  const u32 steps = bits_of(fminf(spacings, 4.0f) + 8388608.0f) & 7;
  return smaller(7, steps + (size < 2.0f ? 0 : size < 4.0f ? 2 : 4)) | bits_of(value) >> 31 << 3;
}
