// Expands a thread's codes of operand A into wgmma's registers, in the type of operand B.
#pragma once
#include "formats/e2m1.cuh"
#include "operand.cuh"

constexpr int MX_BLOCK = 32, RUN = 64;  // Codes are expanded a run of K at a time.

template <int INDEX>
struct Fragments {
  using Tile = Operand<INDEX>::Tile;
  static constexpr Type CODE = Matrix<INDEX>::TYPE, TYPE = Matrix<OPERAND_B>::TYPE;
  static constexpr bool PACKED = CODE == Type::e2m1, BF16 = TYPE == Type::bf16;

  // The E8M0 scales under which every code is exact in TYPE, and so is the factor that takes it there.
  static constexpr u32 LEAST_SCALE = PACKED ? (BF16 ? 0 : 104) : BF16 ? 10 : CODE == Type::e4m3 ? 113 : 128;
  static constexpr u32 GREATEST_SCALE = PACKED ? 128 : BF16 ? 239 : 134;

  Words steps[RUN / WGMMA_K];

  // Whether all four scales of a word are such. Each sum carries into a byte's top bit where it is too far out.
  DEVICE static bool fit(u32 scales) {
    constexpr u32 ONES = 0x01010101, LOW_BITS = 0x7F * ONES;
    if constexpr (LEAST_SCALE > E8M0_ONE) return false;
    const u32 above = ((scales & LOW_BITS) + (255 - GREATEST_SCALE) * ONES) & scales;
    const u32 below = ((~scales & LOW_BITS) + LEAST_SCALE * ONES) & ~scales;
    return ((above | below) & ~LOW_BITS) == 0;
  }

  // The run from `k` on, of 64 rows from `first_row`. `scale(lower, block)` is an E8M0 scale in both halves.
  template <bool SCALED, class Scale>
  DEVICE void expand(u32 stage, u32 first_row, int k, const Seat& seat, Scale&& scale) {
    const u32 tile = Shared::operand(INDEX, stage);
    u32 words[4];  // Of the first block's upper and lower row, and then the second's.
    if constexpr (PACKED) {
      const u32 row = first_row + seat.warp() * 16 + seat.lane() % 16;
      load_matrices<false>(tile + Tile::offset(row, k / 2 + seat.lane() / 16 * 16), words);
    }
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int block = part / 2, lower = part % 2;
      const u32 factor = factor_of(scale(lower, block));
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        u32 bits;
        if constexpr (PACKED) {
          bits = from_e2m1(e2m1_pair(words[part], pair));
        } else {
          const u32 position = k + block * MX_BLOCK + Chunk::column(seat, 4 * pair);
          bits = from_fp8(load_shared<2>(tile + Tile::offset(first_row + Chunk::row(seat, 2 * lower), position)));
        }
        if constexpr (SCALED || PACKED) bits = multiply_pairs<TYPE>(bits, factor);
        steps[2 * block + pair / 2].bits[pair % 2 * 2 + lower] = bits;
      }
    }
  }

  DEVICE void expand_unscaled(u32 stage, u32 first_row, int k, const Seat& seat) {
    expand<false>(stage, first_row, k, seat, [](int, int) { return E8M0_ONE * 0x10001; });
  }

 private:
  // E2M1 codes land at the bottom of the type's range, so their factor makes up for that too.
  DEVICE static u32 factor_of(u32 scales) {
    constexpr int BIAS = BF16 ? 127 : 15, MANTISSA_BITS = BF16 ? 7 : 10;
    constexpr u32 SHIFT = (BIAS + (PACKED ? BIAS - 1 : 0) - E8M0_ONE) * 0x10001;
    return (scales + SHIFT) << MANTISSA_BITS;
  }

  DEVICE static u32 from_e2m1(u32 as_bf16) { return BF16 ? as_bf16 : (as_bf16 & SIGNS) | (as_bf16 & SIZES) << 3; }

  DEVICE static u32 from_fp8(u32 codes) {
    const u32 halves = widen_fp8_pair<CODE>(codes);
    return BF16 ? encode_pair<TYPE>(decode<Type::fp16>(halves), decode<Type::fp16>(halves >> 16)) : halves;
  }
};
