#pragma once
#include "machine.h"

template <Type TYPE>
float decode(u32 bits) {
  if constexpr (TYPE == Type::fp16) return std::bit_cast<_Float16>(u16(bits));
  if constexpr (TYPE == Type::boolean) return bits != 0;
  return std::bit_cast<float>(TYPE == Type::bf16 ? bits << 16 : bits);
}

template <Type TYPE>
u32 encode(float value) {
  const u32 bits = std::bit_cast<u32>(value);
  if constexpr (TYPE == Type::fp16) return std::bit_cast<u16>(_Float16(value));
  if constexpr (TYPE == Type::bf16) return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return TYPE == Type::boolean ? value != 0 : bits;
}

template <Type TYPE>
u32 encode_pair(float low, float high) { return encode<TYPE>(low) | encode<TYPE>(high) << 16; }

inline float max_keeping_nan(float a, float b) { return std::isnan(a) || std::isnan(b) ? NAN : std::max(a, b); }
inline float min_keeping_nan(float a, float b) { return -max_keeping_nan(-a, -b); }
inline float negative_infinity() { return -INFINITY; }
inline float fast_divide(float a, float b) { return a / b; }
inline float fast_log2(float x) { return std::log2(x); }
inline float fast_sqrt(float x) { return std::sqrt(x); }
inline float fast_rsqrt(float x) { return 1 / std::sqrt(x); }
inline float fast_exp2(float x) { return std::exp2(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
