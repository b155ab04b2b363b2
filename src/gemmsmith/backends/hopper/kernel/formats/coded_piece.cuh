// Neighbouring codes of one line with their scales, and the values that they stand for.
#pragma once
#include "formats/four_bits.cuh"
#include "ptx/memory.cuh"

// BLOCK codes of the line share a scale. It is 0 where someone else applies the scales.
template <Type CODE, Type SCALE, u32 BLOCK>
class CodedPiece {
  static constexpr int SCALE_WORDS = ceil_div(bytes_of(SCALE), 4);

 public:
  static constexpr int WIDTH = 32, PER_BYTE = is_packed(CODE) ? 2 : 1, VECTORS = WIDTH / PER_BYTE / sizeof(Words);
  static constexpr int SCALES = BLOCK == 0 ? 0 : ceil_div(WIDTH, BLOCK);

  u32 present;  // How many codes the line has from here on.

  // `scale_at(element)` gives the address of an element's scale.
  template <class Locate>
  DEVICE void load(u32 count, const char* codes, Locate scale_at) {
    present = count;
#pragma unroll
    for (int part = 0; part < VECTORS; ++part)
      codes_[part] = load_global_words_if(part * sizeof(Words) < present, codes + part * sizeof(Words));
#pragma unroll
    for (int word = 0; word < SCALES * SCALE_WORDS; ++word)
      scales_[word] = load_global_if<smaller(4, bytes_of(SCALE))>(
          present, scale_at(word / SCALE_WORDS * BLOCK) + word % SCALE_WORDS * 4);
  }

  // It is zero past the end of the line.
  DEVICE float operator[](int element) const {
    float value = code_at(element / 2 * 2, element % 2);
    if constexpr (SCALES > 0) {
      const u32* words = scales_ + element / BLOCK * SCALE_WORDS;
      if constexpr (has_zero(SCALE)) value -= counted(words[SCALE_WORDS - 1], ZERO_BITS);
      value *= scale_in<SCALE>(words[0]);
    }
    return element < present ? value : 0.0f;
  }

 private:
  // One half of the pair that starts at `element`. A uint4 is still `counted`.
  DEVICE float code_at(int element, int half) const {
    if constexpr (is_packed(CODE)) {
      const u32 word = codes_[0].bits[element / 2 % 4];
      if constexpr (CODE == Type::uint4) return counted(uint4_pair(word, element / 8) >> 16 * half, 15);
      else return decode<Type::bf16>(e2m1_pair(word, element / 8) >> 16 * half) * 0x1p126f;
    } else {
      const u16 pair = codes_[element / 16].bits[element / 4 % 4] >> element % 4 * 8;
      if constexpr (CODE == Type::int8) return counted(pair >> 8 * half ^ 128) - (0x1p23f + 128);
      else return decode<Type::fp16>(widen_fp8_pair<CODE>(pair) >> 16 * half);
    }
  }

  Words codes_[VECTORS];
  u32 scales_[larger(1, SCALES * SCALE_WORDS)];
};
