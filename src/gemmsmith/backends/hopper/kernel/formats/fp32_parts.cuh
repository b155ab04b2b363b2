// Splits fp32 values into three bf16 parts that add up to them exactly, but for any bits under 2^-133.
//
// The first is cut toward zero, so the second has the value's sign too. That one is rounded to nearest, so what the
// last holds has no bias. Only the last can be infinite, and it meets only the other operand's first part: so an
// infinity never meets a zero that the split made.
#pragma once
#include "ptx/numbers.cuh"

constexpr int HIGH = 0, MIDDLE = 1, LOW = 2, PARTS = 3;

// The parts of eight values, in the pairs that wgmma takes.
struct SplitWords {
  Words parts[PARTS];

  DEVICE void set_pair(int word, float first, float second) {
    const auto take = [&](int part, u32 pair) {
      parts[part].bits[word] = pair;
      first -= decode<Type::bf16>(pair), second -= decode<Type::fp32>(pair & 0xFFFF0000);
    };
    take(HIGH, finite_bf16_pair<true>(first, second));
    take(MIDDLE, finite_bf16_pair<false>(first, second));
    parts[LOW].bits[word] = high_halves(bits_of(first), bits_of(second));
  }
};
