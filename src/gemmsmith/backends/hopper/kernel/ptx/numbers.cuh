// PTX: conversions, which round to nearest even unless they say otherwise, and arithmetic that C++ cannot spell.
#pragma once
#include "types.cuh"

template <Type TYPE>
DEVICE float decode(u32 bits) {
  if constexpr (TYPE == Type::fp16) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
  }
  if constexpr (TYPE == Type::boolean) return bits != 0;
  if constexpr (TYPE == Type::e8m0) return __uint_as_float(bits << 23 | (bits == 0 || bits == 255) << 22);
  return __uint_as_float(TYPE == Type::bf16 ? bits << 16 : bits);
}

template <Type TYPE>
DEVICE u32 encode_pair(float low, float high) {
  u32 bits;
  if constexpr (TYPE == Type::bf16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

template <Type TYPE>
DEVICE u32 encode(float value) {
  if constexpr (TYPE == Type::fp32) return __float_as_uint(value);
  else if constexpr (TYPE == Type::boolean) return value != 0.0f;
  else return encode_pair<TYPE>(value, 0.0f);
}

DEVICE u32 bits_of(float value) { return __float_as_uint(value); }

DEVICE u32 round_to_tf32(float value) {
  u32 bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// Makes an infinity the largest finite value.
template <bool TOWARD_ZERO>
DEVICE u32 finite_bf16_pair(float low, float high) {
  u32 bits;
  if constexpr (TOWARD_ZERO) asm("cvt.rz.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  else asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// Saturates, and makes NaN 0x7F.
template <Type TYPE>
DEVICE u32 encode_fp8_pair(float low, float high) {
  u16 bits;
  if constexpr (TYPE == Type::e4m3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

// Two FP8 codes as a pair of fp16, which holds them all.
template <Type TYPE>
DEVICE u32 widen_fp8_pair(u32 codes) {
  u32 pair;
  if constexpr (TYPE == Type::e4m3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(codes)));
  else asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(pair) : "h"(u16(codes)));
  return pair;
}

// A pair of fp16 as two codes.
DEVICE u32 narrow_to_e4m3_pair(u32 pair) {
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(codes) : "r"(pair));
  return codes;
}

template <Type TYPE>
DEVICE u32 subtract_pairs(u32 pair, u32 other) {
  if constexpr (TYPE == Type::bf16) asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
  else asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
  return pair;
}

// Keeps subnormals.
template <Type TYPE>
DEVICE u32 multiply_pairs(u32 pair, u32 factors) {
  if constexpr (TYPE == Type::bf16) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  else asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}

// Both halves of `pair` by one half of `factors`.
template <Type TYPE>
DEVICE u32 multiply_pair(u32 pair, u32 factors, int half) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(factors));
  asm("mov.b32 %0, {%1, %1};" : "=r"(factors) : "h"(half ? high : low));  // Which the multiplication does for nothing.
  return multiply_pairs<TYPE>(pair, factors);
}

// The bytes of one half of a word, each in a half of its own.
DEVICE u32 spread_bytes(u32 word, int half) { return __byte_perm(word, 0, 0x4140 + half * 0x0202); }

// The same byte of two words, side by side in the low half.
DEVICE u32 bytes_at(u32 first, u32 second, u32 byte) { return __byte_perm(first, second, 0x40 + byte * 0x11); }

// One instruction, where the compiler would take one for each constant.
DEVICE u32 masked_or(u32 word, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

DEVICE u32 high_halves(u32 first, u32 second) { return __byte_perm(first, second, 0x7632); }

// The high byte of each half of two words.
DEVICE u32 high_bytes(u32 first, u32 second) { return __byte_perm(first, second, 0x7531); }

// Two instructions, where the compiler would subtract and then select.
DEVICE float subtract_if_finite(float value, float amount) {
  asm("{ .reg .pred p; .reg .f32 size; abs.f32 size, %1; setp.lt.f32 p, size, 0f7F800000; @p sub.rn.f32 %0, %0, %1; }"
      : "+f"(value) : "f"(amount));
  return value;
}

DEVICE float negative_infinity() { return __uint_as_float(0xFF800000); }

#define UNARY(name, instruction)                        \
  DEVICE float name(float x) {                          \
    asm(instruction " %0, %0;" : "+f"(x));              \
    return x;                                           \
  }
#define BINARY(name, instruction)                       \
  DEVICE float name(float a, float b) {                 \
    asm(instruction " %0, %0, %1;" : "+f"(a) : "f"(b)); \
    return a;                                           \
  }

BINARY(max_keeping_nan, "max.NaN.f32")
BINARY(min_keeping_nan, "min.NaN.f32")

// These are within about two units in the last place; the logarithm, near 1, within 2^-22.
BINARY(fast_divide, "div.full.f32")
UNARY(fast_reciprocal, "rcp.approx.ftz.f32")
UNARY(fast_exp2, "ex2.approx.ftz.f32")
UNARY(fast_log2, "lg2.approx.f32")
UNARY(fast_sqrt, "sqrt.approx.f32")
UNARY(fast_rsqrt, "rsqrt.approx.f32")

#undef UNARY
#undef BINARY
