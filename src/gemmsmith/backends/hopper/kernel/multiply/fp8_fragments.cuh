// Decodes a thread's four-bit codes of operand A into E4M3, for a product with an FP8 operand B.
// The thread needs four neighbours and the four that lie 16 further on: two pairs from each of two words.
#pragma once
#include "formats/four_bits.cuh"
#include "load/scales.cuh"

template <int INDEX>
struct Fp8Fragments {
  using Tile = Operand<INDEX>::Tile;
  using Round = Scales<INDEX>::Round;
  static constexpr int STEP = 32;  // Of K, for one wgmma.
  // MXFP4's codes are raised to the top of E4M3's range. A scale may then lower them this far, and they stay exact.
  static constexpr u32 RAISED = 6, MOST_LOWERED = 14;

  Words steps[RUN / STEP];

  DEVICE static u32 largest(u32 scales) {
    return larger(larger(scales & 255, scales >> 8 & 255), larger(scales >> 16 & 255, scales >> 24));
  }
  // Whether a word's E8M0 scales lie too far apart to go into the codes.
  DEVICE static bool misfits(u32 scales) { return largest(scales) + largest(~scales) > 255 + MOST_LOWERED; }

  // What the products of a group of DEPTH are to be multiplied by.
  template <int DEPTH>
  DEVICE static float factor(const Round& scales, int group) {
    if constexpr (!Scales<INDEX>::IS_MX) return scales.factor(group);
    else return decode<Type::e8m0>(leading<DEPTH>(scales, group)) * (1.0f / (1 << RAISED));
  }

  // The run from `k` on, of 64 rows from `first_row`. `scales` are those of a thread's upper row and its lower.
  template <int DEPTH>
  DEVICE void decode_groups(u32 stage, u32 first_row, int k, const ThreadCoords& coords, const Round (&scales)[2]) {
    const u32 lane = coords.lane(), tile = Shared::operand(INDEX, stage);
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int step = part / 2, lower = part % 2, block = k % SCALED_K / STEP + step;
      const u32 row = first_row + Chunk::row(coords, 2 * lower);
      float first, second;
      load_shared_pair(tile + Tile::offset(row, k / 2 + step * 16 + lane % 2 * 8), first, second);
#pragma unroll
      for (int far = 0; far < 2; ++far)
        steps[step].bits[2 * far + lower] =
            four_codes<DEPTH>(bits_of(first), bits_of(second), lane / 2 % 2, far, scales[lower], block);
    }
  }

 private:
  template <int DEPTH>
  DEVICE static u32 leading(const Round& scales, int block) {
    return DEPTH == SCALED_K ? largest(scales.of_block(0)) : scales.of_block(0) >> 8 * block & 255;
  }

  // Pair `2 * far + odd` of each word.
  template <int DEPTH>
  DEVICE static u32 four_codes(u32 first, u32 second, u32 odd, int far, const Round& scales, int block) {
    if constexpr (Scales<INDEX>::IS_MX) {
      // At 2^-120 of its size, a bf16 has E4M3's exponent and mantissa four bits further down, subnormals too.
      const u32 lowered = leading<DEPTH>(scales, block) - (scales.of_block(0) >> 8 * block & 255);
      const u32 factor = (E8M0_ONE + 126 - 120 + RAISED - lowered) << 7;
      const auto in_high_bytes = [&](u32 word) {
        const u32 pair = multiply_pair<Type::bf16>(e2m1_pair_of_lane(word, odd, far), factor, 0);
        return masked_or(pair, SIGNS, pair * 16);  // The sign is shifted out, or into a low byte.
      };
      return high_bytes(in_high_bytes(first), in_high_bytes(second));
    } else {
      const auto narrowed = [&](u32 word) {
        return narrow_to_e4m3_pair(less_zero<Type::fp16>(uint4_pair(word >> 4 * odd, 2 * far), scales.of_block(block)));
      };
      return narrowed(first) | narrowed(second) << 16;
    }
  }
};
