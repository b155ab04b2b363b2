// Multiplies one stage of fp32 operands with plain multiply-adds, each thread for the sums that wgmma would give it.
// An octet's products are summed before they join the accumulators, which halves the error of one long chain.
#pragma once
#include "multiply/multiply.cuh"

struct IeeeMultiply : Multiplier {
  template <class Release>
  DEVICE static bool run(Accumulators& accum, u32 stage, const ThreadCoords& coords, bool, Release release) {
#pragma unroll 1
    for (u32 k = 0; k < TILE_K; k += Octet::LENGTH)
      for_each_index<0, PRODUCTS>([&]<int PRODUCT>() { add_octets<PRODUCT>(accum, stage, k, coords); });
    release();
    return true;
  }

 private:
  template <int PRODUCT>
  DEVICE static void add_octets(Accumulators& accum, u32 stage, u32 k, const ThreadCoords& coords) {
    using A = Operand<A_OF<PRODUCT>>;
    using B = Operand<B_OF<PRODUCT>>;
    constexpr int ROWS = 2 * WARP_M / WGMMA_M;
    const u32 first_row = A::address(stage, coords.row_in_tile() + Chunk::row(coords, 0), k);
    const u32 first_column = B::address(stage, coords.column_in_tile() + Chunk::column(coords, 0), k);
    Octet rows[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) rows[row] = A::load_octet(first_row, row / 2 * WGMMA_M + row % 2 * 8);
#pragma unroll
    for (int column = 0; column < WARP_N; column += 8) {
      Octet pair[2];
      load_pair<B>(pair, first_column, column);
#pragma unroll
      for (int index = 0; index < 2 * ROWS; ++index)
        accum.of_wgmma(PRODUCT, index / 4, column / 2 + index % 4) += dot(rows[index / 2], pair[index % 2]);
    }
  }

  // Of two neighbouring columns.
  template <class B>
  DEVICE static void load_pair(Octet (&pair)[2], u32 address, int column) {
    if constexpr (B::K_MAJOR) {
      pair[0] = B::load_octet(address, column), pair[1] = B::load_octet(address, column + 1);
    } else {
#pragma unroll
      for (int k = 0; k < Octet::LENGTH; ++k)
        load_shared_pair(B::Tile::beyond(address, k, column), pair[0][k], pair[1][k]);
    }
  }

  DEVICE static float dot(Octet& row, Octet& column) {
    float sum = 0.0f;
#pragma unroll
    for (int k = 0; k < Octet::LENGTH; ++k) sum = fmaf(row[k], column[k], sum);
    return sum;
  }
};
