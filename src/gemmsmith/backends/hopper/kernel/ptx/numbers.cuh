// PTX: conversions, which round to nearest even, and arithmetic that C++ cannot spell.
#pragma once
#include "types.cuh"

template <Type TYPE>
DEVICE float decode(u32 bits) {
  if constexpr (TYPE == Type::fp16) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
  }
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
  else return encode_pair<TYPE>(value, 0.0f);
}

DEVICE float max_keeping_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Both are within two units in the last place.
DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
DEVICE float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
