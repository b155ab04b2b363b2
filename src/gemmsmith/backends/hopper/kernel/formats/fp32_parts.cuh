// Splits fp32 values into three bf16 parts that add up to them exactly, unless a part falls below 2^-133.
//
// Parts are cut toward zero and stay finite, but for the last. So they all have the value's sign, none overflows, and
// an infinity is in the last part alone, which meets only the other operand's first: never a zero that the split made.
#pragma once
#include "ptx/numbers.cuh"

constexpr int HIGH = 0, MIDDLE = 1, LOW = 2, PARTS = 3;

// The parts of eight values, in the pairs that wgmma takes.
struct SplitWords {
  Words parts[PARTS];

  DEVICE void set_pair(int word, float first, float second) {
#pragma unroll
    for (int part = HIGH; part < LOW; ++part) {
      const u32 pair = parts[part].bits[word] = truncate_to_finite_bf16_pair(first, second);
      first -= decode<Type::bf16>(pair), second -= decode<Type::fp32>(pair & 0xFFFF0000);
    }
    parts[LOW].bits[word] = high_halves(bits_of(first), bits_of(second));
  }
};
