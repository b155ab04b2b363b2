// Multiplies one stage of fp32 operands on the fp64 tensor cores, which are as quick as fp32 multiply-adds.
// Products are exact, and a unit's sums are rounded to fp32 once. Each warp holds the sums that wgmma would give it.
#pragma once
#include "multiply/fp32_fragments.cuh"
#include "multiply/multiply.cuh"
#include "ptx/mma.cuh"

class IeeeMultiply : public Multiplier {
  static constexpr int ROW_BLOCKS = WARP_M / WGMMA_M, COLUMN_BLOCKS = WARP_N / MMA_N;

 public:
  static constexpr bool OVERWRITES = true;

  template <class Release>
  DEVICE bool run(Accumulators&, u32 stage, const ThreadCoords& coords, bool, Release release) {
#pragma unroll
    for (int k = 0; k < TILE_K; k += MMA_K)
      for_each_index<0, PRODUCTS>([&]<int PRODUCT>() { add_step<PRODUCT>(stage, k, coords); });
    release();
    return true;
  }

  DEVICE void finish(Accumulators& accum, const ThreadCoords&) {
    for_each_wgmma([&]<int PRODUCT, int ROW_BLOCK>() {
#pragma unroll
      for (int value = 0; value < WARP_N / 2; ++value)
        accum.of_wgmma(PRODUCT, ROW_BLOCK, value) = sums_[PRODUCT][ROW_BLOCK][value / 4][value % 4];
    });
  }

 private:
  template <int PRODUCT>
  DEVICE void add_step(u32 stage, int k, const ThreadCoords& coords) {
    double a[ROW_BLOCKS][4];
#pragma unroll
    for (int block = 0; block < ROW_BLOCKS; ++block) {
      const Quad fragment = load_fp32_fragment<A_OF<PRODUCT>>(stage, block, k, coords);
#pragma unroll
      for (int value = 0; value < 4; ++value) a[block][value] = fragment.values[value];
    }
#pragma unroll
    for (int column = 0; column < COLUMN_BLOCKS; ++column) {
      double b[2];
      load_columns<Operand<B_OF<PRODUCT>>>(b, stage, column * MMA_N, k, coords);
#pragma unroll
      for (int block = 0; block < ROW_BLOCKS; ++block) mma_fp64(sums_[PRODUCT][block][column], a[block], b);
    }
  }

  template <class B>
  DEVICE static void load_columns(double (&b)[2], u32 stage, int column, int k, const ThreadCoords& coords) {
    const u32 lane = coords.lane(), first = coords.column_in_tile();
    u32 words[2];
    if constexpr (B::K_MAJOR) {
      load_matrices<false>(B::Tile::beyond(B::address(stage, first + lane % 8, lane / 8 % 2 * 4), column, k), words);
    } else {
      const u32 corner = B::address(stage, first + lane / 4, lane % 4);
      words[0] = load_shared<4>(B::Tile::beyond(corner, k, column));
      words[1] = load_shared<4>(B::Tile::beyond(corner, k + 4, column));
    }
    b[0] = decode<Type::fp32>(words[0]), b[1] = decode<Type::fp32>(words[1]);
  }

  double sums_[PRODUCTS][ROW_BLOCKS][COLUMN_BLOCKS][4] = {};
};
