// Decodes four-bit codes of operand A whose blocks run across K, as a weight's do in its input's gradient. Each value
// takes its own scale in fp32, and is rounded to the type of operand B.
//
// A transposing load gives a thread 16 bits of one block from each of two neighbouring lines. They hold its row of each
// of the block's four groups of 8 rows, and a warp takes two of those groups.
#pragma once
#include "formats/four_bits.cuh"
#include "load/scales.cuh"
#include "multiply/fragments.cuh"

template <int INDEX>
struct TurnedFragments {
  using Tile = Operand<INDEX>::Tile;
  using OfLines = Scales<INDEX>;
  static constexpr Type TYPE = Matrix<OPERAND_B>::TYPE;
  static constexpr Scaling WIDEST = Scaling::none;

  Words steps[RUN / WGMMA_K];

  // The run from `k` on, of 64 rows from `first_row`.
  template <Scaling, class Rounds>
  DEVICE void decode_run(u32 stage, u32 first_row, int k, const ThreadCoords& coords, const Rounds&) {
    const u32 row = first_row + coords.warp() * 16, odd = coords.warp() % 2;
#pragma unroll
    for (int first = 0; first < RUN; first += WARP) {
      u32 words[4];  // Each is of 8 lines.
      const u32 place = Tile::offset(k + first + coords.lane(), row / MX_BLOCK * MX_BLOCK / 2);
      load_matrices<true>(Shared::operand(INDEX, stage) + place, words);
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const auto scales = OfLines::read_across(stage, row, k + first + Chunk::column(coords, 4 * part));
#pragma unroll
        for (int lower = 0; lower < 2; ++lower)
          steps[first / WGMMA_K + part / 2].bits[part % 2 * 2 + lower] =
              scaled(pair_of(words[part], odd, lower), scales);
      }
    }
  }

 private:
  static constexpr bool E2M1 = Matrix<INDEX>::TYPE == Type::e2m1;

  // Of group `2 * odd + lower`. The sizes of E2M1's third group lie in the other half of their word, a row away.
  DEVICE static u32 pair_of(u32 word, u32 odd, int lower) {
    if constexpr (!E2M1) return uint4_pair(word >> 8 * odd, lower);
    if (lower)
      return (word << (odd ? 2 : PAIR_ROTATION) & (SIGNS | SIZES) & ~TOP_OF_SIZES) |
             (rotate_left(word, odd ? 26 : PAIR_ROTATION) & TOP_OF_SIZES);
    const u32 sizes = from_lane(word, thread_index() ^ 4 * odd);
    return (sizes >> 4 * odd & SIZES) | (word << 2 * PAIR_ROTATION * odd & SIGNS);
  }

  DEVICE static u32 scaled(u32 pair, const OfLines::Across& scales) {
    const auto [first, second] = scales.factors;
    if constexpr (E2M1 && OfLines::ARE_BYTES && TYPE == Type::bf16)  // It holds any 8-bit scale.
      return multiply_pairs<TYPE>(multiply_pair<TYPE>(pair, (127 + 126) << 7, 0), bf16_scales(scales.bytes));
    return encode_pair<TYPE>(value_of(pair, scales.zeros[0]) * first, value_of(pair >> 16, scales.zeros[1]) * second);
  }

  DEVICE static u32 bf16_scales(u32 bytes) {
    if constexpr (Matrix<scales_of(INDEX)>::TYPE == Type::e4m3)
      return Fragments<INDEX>::template from_bytes<Type::e4m3>(bytes);
    const u32 exponents = spread_bytes(bytes, 0);
    const u32 ordinary = (exponents + HALVES & 0xFE * HALVES) + 0xFF * HALVES;  // Carries unless it was 0 or 255.
    return exponents << 7 | (~ordinary >> 2 & 0x40 * HALVES);                   // Those are 2^-127 and NaN.
  }

  // Of the code in the low half.
  DEVICE static float value_of(u32 pair, u32 zero) {
    if constexpr (E2M1) return decode<Type::bf16>(pair) * 0x1p126f;
    else return counted(pair, 15) - counted(zero, ZERO_BITS);
  }
};
