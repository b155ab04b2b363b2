// Turns values into codes and a scale, to the same bits as `formats/codec.py`.
#pragma once
#include "formats/four_bits.cuh"
#include "ptx/memory.cuh"
#include "ptx/threads.cuh"

constexpr int PIECE = 32;

// What one thread codes at a time: neighbours in one row of one block. Those that are not present are zeros.
template <Type TYPE>
struct Piece {
  static constexpr int PER_WORD = 4 / bytes_of(TYPE), PER_VECTOR = 4 * PER_WORD, VECTORS = PIECE / PER_VECTOR;
  u32 present;
  Words vectors[VECTORS];

  DEVICE u32& word_of(int element) { return vectors[element / PER_VECTOR].bits[element / PER_WORD % 4]; }
  DEVICE float operator[](int element) const {
    return decode<TYPE>(vectors[element / PER_VECTOR].bits[element / PER_WORD % 4] >> element % PER_WORD * 16);
  }
};

// Of the lanes whose numbers differ in the bits from `first` up to `end`.
DEVICE float largest_in_lanes(float value, int first, int end) {
#pragma unroll
  for (int bit = first; bit < end; bit *= 2) value = fmaxf(value, from_lane_xor(value, bit));
  return value;
}

// An infinity becomes NaN, by one instruction of the kind that the SM has most of.
DEVICE float finite_or_nan(float value) { return fmaf(value, 0.0f, value); }

// Divides by a scale, correctly rounded. One correction of a product with the rounded reciprocal does that,
// as long as the remainder does not underflow, so a tiny scale is first made larger.
template <Type SCALE>
class Divisor {
 public:
  DEVICE explicit Divisor(u32 scale) {
    const float value = decode<SCALE>(scale);
    boost_ = value < 0x1p-60f ? 0x1p64f : 1.0f, value_ = value * boost_;
    reciprocal_ = SCALE == Type::e8m0 && scale < E8M0_NAN ? decode<SCALE>(254 - scale) : 1.0f / value_;
  }

  DEVICE bool is_nan() const { return value_ != value_; }

  // Under an fp32 scale an infinity gives NaN. With these signs, a zero keeps its own.
  DEVICE float divide(float dividend) const {
    if constexpr (SCALE == Type::e8m0) return dividend * reciprocal_;
    const float boosted = dividend * boost_, guess = boosted * reciprocal_;
    return fmaf(-fmaf(guess, value_, -boosted), reciprocal_, guess);
  }

 private:
  float boost_, value_, reciprocal_;
};

// For one block.
template <Type CODE, Type SCALE, bool FIXED = false>
class Quantizer {
 public:
  static constexpr bool PACKED = CODE == Type::e2m1;
  static constexpr bool HAS_NAN = !PACKED && CODE != Type::int8;
  static constexpr int CODES_PER_BYTE = PACKED ? 2 : 1;

  const u32 scale;  // As it is stored.

  // Of the finite values. Where no code stands for the others, they count too.
  template <Type TYPE>
  DEVICE static float largest_in(const Piece<TYPE>& piece) {
    float largest = 0.0f;
#pragma unroll
    for (int element = 0; element < PIECE; ++element)
      if constexpr (PACKED) largest = max_keeping_nan(largest, fabsf(piece[element]));
      else if constexpr (HAS_NAN) largest = fmaxf(largest, fabsf(finite_or_nan(piece[element])));
      else largest = is_finite(piece[element]) ? fmaxf(largest, fabsf(piece[element])) : -negative_infinity();
    return largest;
  }

  // It takes the largest size of the block, or if FIXED the scale itself.
  DEVICE explicit Quantizer(float largest) : scale(FIXED ? bits_of(largest) : scale_for(largest)), divisor_(scale) {}

  // ALIGNED promises a whole piece, and a target on a 16-byte boundary.
  template <bool ALIGNED, Type TYPE>
  DEVICE void store(char* target, const Piece<TYPE>& piece) const {
    const auto ratio = [&](int element) {
      // Under a fixed scale the ratio may overflow, which only a true division survives.
      if constexpr (FIXED) return finite_or_nan(piece[element]) / decode<SCALE>(scale);
      return divisor_.divide(HAS_NAN && SCALE == Type::e8m0 ? finite_or_nan(piece[element]) : piece[element]);
    };
    Words codes[PACKED ? 1 : 2] = {};
#pragma unroll
    for (int pair = 0; pair < PIECE / 2; ++pair) {
      const float low = ratio(2 * pair), high = ratio(2 * pair + 1);
      if constexpr (PACKED) codes[0].bits[pair % 4] |= packed_e2m1_pair(rounded_e2m1_pair(low, high), pair / 4);
      else codes[pair / 8].bits[pair / 2 % 4] |= pair_of_codes(low, high) << pair % 2 * 16;
    }
    if (PACKED && divisor_.is_nan()) codes[0] = {};
#pragma unroll
    for (int part = 0; part < (ALIGNED || PACKED ? sizeof(codes) / sizeof(Words) : PIECE); ++part) {
      if constexpr (ALIGNED || PACKED) store_global_words(target + part * sizeof(Words), codes[part]);
      else store_global_if<1>(part < piece.present, target + part, codes[part / 16].bits[part / 4 % 4] >> part % 4 * 8);
    }
  }

 private:
  DEVICE static bool is_finite(float value) { return fabsf(value) < -negative_infinity(); }

  DEVICE u32 pair_of_codes(float low, float high) const {
    if constexpr (HAS_NAN) return encode_fp8_pair<CODE>(low, high);
    const auto nearest = [](float ratio) { return bits_of(ratio + 0x1.8p23f) & 255; };  // The sum rounds it.
    return divisor_.is_nan() ? 0 : nearest(low) | nearest(high) << 8;
  }

  DEVICE static u32 scale_for(float largest) {
    constexpr u32 MANTISSA_BITS = 23;
    if constexpr (PACKED) return is_finite(largest) ? excess(bits_of(largest) >> MANTISSA_BITS, 2) : E8M0_NAN;
    if (!HAS_NAN && !is_finite(largest)) return 0x7FC00000;
    const float least = fmaxf(largest / (!HAS_NAN ? 127.0f : CODE == Type::e4m3 ? 448.0f : 57344.0f), 1.17549435e-38f);
    if constexpr (SCALE == Type::fp32) return bits_of(largest == 0.0f ? 1.0f : least);
    return largest == 0.0f ? 0 : (bits_of(least) + (1 << MANTISSA_BITS) - 1) >> MANTISSA_BITS;
  }

  Divisor<SCALE> divisor_;
};
