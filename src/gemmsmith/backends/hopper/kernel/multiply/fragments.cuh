// Decodes a thread's codes of operand A into wgmma's registers, in the type of operand B.
#pragma once
#include "formats/four_bits.cuh"
#include "load/scales.cuh"

constexpr bool B_IS_FP8 = Matrix<OPERAND_B>::ELEMENT_BYTES == 1;

// How codes take their E8M0 scales. E2M1 codes land at the bottom of the type's range, so their factor must
// make up for that too, and for a scale above 1 it takes two multiplications.
enum class Scaling { none, at_once, in_two };

template <int INDEX>
struct Fragments {
  using Tile = Operand<INDEX>::Tile;
  static constexpr Type CODE = Matrix<INDEX>::TYPE, TYPE = Matrix<OPERAND_B>::TYPE;
  using Round = Scales<INDEX>::Round;
  static constexpr bool E2M1 = CODE == Type::e2m1, BF16 = TYPE == Type::bf16;
  static constexpr int STEP = WGMMA_K;

  // The E8M0 scales under which every code is exact in TYPE, and the way that takes them all.
  static constexpr u32 LEAST_SCALE = E2M1 ? (BF16 ? 0 : 104) : BF16 ? 10 : CODE == Type::e4m3 ? 113 : 128;
  static constexpr u32 GREATEST_SCALE = E2M1 ? (BF16 ? 252 : 140) : BF16 ? 239 : 134;
  static constexpr Scaling WIDEST = E2M1 ? Scaling::in_two : Scaling::at_once;

  Words steps[RUN / WGMMA_K];

  // Not zero if any scale of a word is out of this way's range. Each sum carries into a byte's top bit where it is.
  template <Scaling WAY>
  DEVICE static u32 misfits(u32 scales) {
    constexpr u32 ONES = 0x01010101, LOW_BITS = 0x7F * ONES, GREATEST = WAY == WIDEST ? GREATEST_SCALE : E8M0_ONE;
    if constexpr (LEAST_SCALE > E8M0_ONE) return 1;
    const u32 above = ((scales & LOW_BITS) + (255 - GREATEST) * ONES) & scales;
    const u32 below = ((~scales & LOW_BITS) + LEAST_SCALE * ONES) & ~scales;
    return (above | below) & ~LOW_BITS;
  }

  // The run from `k` on, of 64 rows from `first_row`. `scales` are those of a thread's upper row and its lower.
  template <Scaling WAY>
  DEVICE void decode_run(u32 stage, u32 first_row, int k, const ThreadCoords& coords, const Round (&scales)[2] = {}) {
    const u32 tile = Shared::operand(INDEX, stage);
    u32 words[4];  // Of the first block's upper and lower row, and then the second's.
    if constexpr (is_packed(CODE)) {
      const u32 row = first_row + coords.warp() * 16 + coords.lane() % 16;
      load_matrices<false>(tile + Tile::offset(row, k / 2 + coords.lane() / 16 * 16), words);
    }
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int block = part / 2, lower = part % 2;
      const u32 word = scales[lower].of_block(k % SCALED_K / MX_BLOCK + block);
      const u32 of_blocks = WAY == Scaling::none ? E8M0_ONE * HALVES : spread_bytes(word, k / RUN % 2);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        u32 bits;
        if constexpr (CODE == Type::uint4) {
          bits = less_zero<TYPE>(uint4_pair(words[part], pair), word);
        } else if constexpr (E2M1) {
          bits = from_e2m1(e2m1_pair(words[part], pair));
        } else {
          const u32 position = k + block * MX_BLOCK + Chunk::column(coords, 4 * pair);
          const u32 row = first_row + Chunk::row(coords, 2 * lower);
          bits = from_bytes<CODE>(load_shared<2>(tile + Tile::offset(row, position)));
        }
        steps[2 * block + pair / 2].bits[pair % 2 * 2 + lower] =
            SCALED_BY_E4M3 ? multiply_pair<TYPE>(bits, nvfp4_factors(word >> 16 * block), pair / 2)
                           : scaled<WAY>(bits, of_blocks, block);
      }
    }
  }

  // These two are for scales that go onto the sums.
  template <int DEPTH>
  DEVICE void decode_groups(u32 stage, u32 first_row, int k, const ThreadCoords& coords, const Round (&scales)[2]) {
    decode_run<Scaling::none>(stage, first_row, k, coords, scales);
  }
  template <int DEPTH>
  DEVICE static float factor(const Round& scales, int group) { return scales.factor(group); }

  template <Type BYTE>
  DEVICE static u32 from_bytes(u32 codes) {
    if constexpr (BYTE == Type::int8) {  // It is its low seven bits, less its top one.
      const u32 spread = spread_bytes(codes, 0);
      return subtract_pairs<TYPE>(masked_or(spread, 0x7F * HALVES, COUNTING_FROM<TYPE>),
                                  masked_or(spread, 0x80 * HALVES, COUNTING_FROM<TYPE>));
    } else {
      const u32 halves = widen_fp8_pair<BYTE>(codes);
      return BF16 ? encode_pair<TYPE>(decode<Type::fp16>(halves), decode<Type::fp16>(halves >> 16)) : halves;
    }
  }

 private:
  // Of two E4M3 scales. They also make up for all but GAIN of E2M1's place at the bottom of the range.
  DEVICE static u32 nvfp4_factors(u32 scales) {
    return multiply_pair<TYPE>(from_bytes<Type::e4m3>(scales), BF16 ? (127 + 118) << 7 : (15 + 6) << 10, 0);
  }

  // By the scale in one half of `scales`.
  template <Scaling WAY>
  DEVICE static u32 scaled(u32 pair, u32 scales, int half) {
    constexpr int BIAS = BF16 ? 127 : 15, MANTISSA_BITS = BF16 ? 7 : 10;
    u32 exponents = scales + (BIAS + (E2M1 ? BIAS - 1 : 0) - E8M0_ONE) * HALVES;
    if constexpr (WAY == Scaling::in_two) {
      exponents += BIAS * HALVES;
      const u32 first = (exponents & ~HALVES) / 2;
      pair = multiply_pair<TYPE>(pair, first << MANTISSA_BITS, half), exponents -= first;
    }
    return WAY != Scaling::none || E2M1 ? multiply_pair<TYPE>(pair, exponents << MANTISSA_BITS, half) : pair;
  }

  DEVICE static u32 from_e2m1(u32 as_bf16) { return BF16 ? as_bf16 : (as_bf16 & SIGNS) | (as_bf16 & SIZES) << 3; }
};
