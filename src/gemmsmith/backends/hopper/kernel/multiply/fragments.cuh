// Decodes a thread's codes of operand A into wgmma's registers, in the type of operand B.
#pragma once
#include "formats/e2m1.cuh"
#include "operand.cuh"

constexpr int MX_BLOCK = 32, RUN = 64;  // Codes are decoded a run of K at a time.

// How codes take their E8M0 scales. E2M1 codes land at the bottom of the type's range, so their factor must
// make up for that too, and for a scale above 1 it takes two multiplications.
enum class Scaling { none, at_once, in_two };

template <int INDEX>
struct Fragments {
  using Tile = Operand<INDEX>::Tile;
  static constexpr Type CODE = Matrix<INDEX>::TYPE, TYPE = Matrix<OPERAND_B>::TYPE;
  static constexpr bool PACKED = CODE == Type::e2m1, BF16 = TYPE == Type::bf16;

  // The scales under which every code is exact in TYPE, and the way that takes them all.
  static constexpr u32 LEAST_SCALE = PACKED ? (BF16 ? 0 : 104) : BF16 ? 10 : CODE == Type::e4m3 ? 113 : 128;
  static constexpr u32 GREATEST_SCALE = PACKED ? (BF16 ? 252 : 140) : BF16 ? 239 : 134;
  static constexpr Scaling WIDEST = PACKED ? Scaling::in_two : Scaling::at_once;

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

  // The run from `k` on, of 64 rows from `first_row`. `scales` has a word for a thread's upper row and its lower.
  template <Scaling WAY>
  DEVICE void decode_run(u32 stage, u32 first_row, int k, const ThreadCoords& coords, const u32 (&scales)[2] = {}) {
    const u32 tile = Shared::operand(INDEX, stage);
    u32 words[4];  // Of the first block's upper and lower row, and then the second's.
    if constexpr (PACKED) {
      const u32 row = first_row + coords.warp() * 16 + coords.lane() % 16;
      load_matrices<false>(tile + Tile::offset(row, k / 2 + coords.lane() / 16 * 16), words);
    }
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int block = part / 2, lower = part % 2;
      const u32 of_blocks = WAY == Scaling::none ? E8M0_ONE * HALVES : spread_bytes(scales[lower], k / RUN % 2);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        u32 bits;
        if constexpr (PACKED) {
          bits = from_e2m1(e2m1_pair(words[part], pair));
        } else {
          const u32 position = k + block * MX_BLOCK + Chunk::column(coords, 4 * pair);
          bits = from_fp8(load_shared<2>(tile + Tile::offset(first_row + Chunk::row(coords, 2 * lower), position)));
        }
        steps[2 * block + pair / 2].bits[pair % 2 * 2 + lower] = scaled<WAY>(bits, of_blocks, block);
      }
    }
  }

 private:
  static constexpr u32 HALVES = 0x10001;

  // By the scale in one half of `scales`.
  template <Scaling WAY>
  DEVICE static u32 scaled(u32 pair, u32 scales, int half) {
    constexpr int BIAS = BF16 ? 127 : 15, MANTISSA_BITS = BF16 ? 7 : 10;
    u32 exponents = scales + (BIAS + (PACKED ? BIAS - 1 : 0) - E8M0_ONE) * HALVES;
    if constexpr (WAY == Scaling::in_two) {
      exponents += BIAS * HALVES;
      const u32 first = (exponents & ~HALVES) / 2;
      pair = multiply_pair<TYPE>(pair, first << MANTISSA_BITS, half), exponents -= first;
    }
    return WAY != Scaling::none || PACKED ? multiply_pair<TYPE>(pair, exponents << MANTISSA_BITS, half) : pair;
  }

  DEVICE static u32 from_e2m1(u32 as_bf16) { return BF16 ? as_bf16 : (as_bf16 & SIGNS) | (as_bf16 & SIZES) << 3; }

  DEVICE static u32 from_fp8(u32 codes) {
    const u32 halves = widen_fp8_pair<CODE>(codes);
    return BF16 ? encode_pair<TYPE>(decode<Type::fp16>(halves), decode<Type::fp16>(halves >> 16)) : halves;
  }
};
