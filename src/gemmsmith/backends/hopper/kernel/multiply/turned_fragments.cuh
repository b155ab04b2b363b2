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
        for (int lower = 0; lower < 2; ++lower) {
          const u32 pair = pair_of(words[part], odd, lower);
          const auto value = [&](int next) {
            return value_of(pair >> 16 * next, scales.zeros[next]) * scales.factors[next];
          };
          steps[first / WGMMA_K + part / 2].bits[part % 2 * 2 + lower] = encode_pair<TYPE>(value(0), value(1));
        }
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

  // Of the code in the low half.
  DEVICE static float value_of(u32 pair, u32 zero) {
    if constexpr (E2M1) return decode<Type::bf16>(pair) * 0x1p126f;
    else return counted(pair, 15) - counted(zero, ZERO_BITS);
  }
};
