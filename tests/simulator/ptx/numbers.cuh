#pragma once
#include "machine.h"

template <Type TYPE>
float decode(u32 bits) {
  if constexpr (TYPE == Type::fp16) return std::bit_cast<_Float16>(u16(bits));
  if constexpr (TYPE == Type::boolean) return bits != 0;
  if constexpr (TYPE == Type::e8m0) return bits == 255 ? NAN : std::ldexp(1.0f, int(bits) - 127);
  if constexpr (TYPE == Type::int8) return static_cast<signed char>(bits);
  if constexpr (TYPE == Type::e5m2) return std::bit_cast<_Float16>(u16(bits << 8));
  if constexpr (TYPE == Type::e4m3) {
    const int exponent = bits >> 3 & 15, mantissa = bits & 7;
    const float size = std::ldexp(float(mantissa + (exponent ? 8 : 0)), std::max(exponent, 1) - 10);
    return (bits & 0x7F) == 0x7F ? NAN : bits & 0x80 ? -size : size;
  }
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

inline u32 bits_of(float value) { return std::bit_cast<u32>(value); }

inline u32 round_to_tf32(float value) {
  const u32 bits = bits_of(value);
  return (std::isnan(value) ? 0x7FFFFFFF : bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFFu;
}

template <bool TOWARD_ZERO>
u32 finite_bf16_pair(float low, float high) {
  const auto finite = [](float value) {
    const u32 bits = TOWARD_ZERO && !std::isnan(value) ? bits_of(value) >> 16 : encode<Type::bf16>(value);
    return bits - std::isinf(decode<Type::bf16>(bits));
  };
  return finite(low) | finite(high) << 16;
}

inline u32 high_halves(u32 first, u32 second) { return first >> 16 | (second & 0xFFFF0000); }

template <Type TYPE>
u32 encode_fp8_pair(float low, float high) {
  const auto nearest = [](float value) -> u32 {
    if (std::isnan(value)) return 0x7F;
    u32 code = 0;
    for (; code < (TYPE == Type::e4m3 ? 0x7E : 0x7B); ++code) {
      const float midpoint = (decode<TYPE>(code) + decode<TYPE>(code + 1)) / 2;
      if (std::fabs(value) < midpoint || (std::fabs(value) == midpoint && code % 2 == 0)) break;
    }
    return code | std::signbit(value) << 7;
  };
  return nearest(low) | nearest(high) << 8;
}

template <Type TYPE>
u32 widen_fp8_pair(u32 codes) { return encode_pair<Type::fp16>(decode<TYPE>(codes & 255), decode<TYPE>(codes >> 8)); }

inline u32 narrow_to_e4m3_pair(u32 pair) {
  return encode_fp8_pair<Type::e4m3>(decode<Type::fp16>(pair), decode<Type::fp16>(pair >> 16));
}

template <Type TYPE>
u32 subtract_pairs(u32 pair, u32 other) {
  return encode_pair<TYPE>(decode<TYPE>(pair) - decode<TYPE>(other),
                           decode<TYPE>(pair >> 16) - decode<TYPE>(other >> 16));
}

inline u32 masked_or(u32 word, u32 mask, u32 bits) { return (word & mask) | bits; }

inline u32 high_bytes(u32 first, u32 second) {
  return (first >> 8 & 255) | first >> 24 << 8 | (second >> 8 & 255) << 16 | second >> 24 << 24;
}

template <Type TYPE>
u32 multiply_pairs(u32 pair, u32 other) {
  return encode_pair<TYPE>(decode<TYPE>(pair) * decode<TYPE>(other),
                           decode<TYPE>(pair >> 16) * decode<TYPE>(other >> 16));
}

template <Type TYPE>
u32 multiply_pair(u32 pair, u32 factors, int half) {
  return multiply_pairs<TYPE>(pair, (factors >> 16 * half & 0xFFFF) * 0x10001);
}

inline u32 spread_bytes(u32 word, int half) { return (word >> 16 * half & 255) | (word >> 16 * half & 0xFF00) << 8; }

inline u32 bytes_at(u32 first, u32 second, u32 byte) {
  return (first >> 8 * byte & 255) | (second >> 8 * byte & 255) << 8 | (first & 255) * 0x01010000;
}

inline float max_keeping_nan(float a, float b) { return std::isnan(a) || std::isnan(b) ? NAN : std::max(a, b); }
inline float min_keeping_nan(float a, float b) { return -max_keeping_nan(-a, -b); }
inline float subtract_if_finite(float value, float amount) { return std::isfinite(amount) ? value - amount : value; }
inline float negative_infinity() { return -INFINITY; }
inline float fast_divide(float a, float b) { return a / b; }
inline float fast_log2(float x) { return std::log2(x); }
inline float fast_sqrt(float x) { return std::sqrt(x); }
inline float fast_rsqrt(float x) { return 1 / std::sqrt(x); }
inline float fast_exp2(float x) { return std::exp2(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
