// Multiplies one stage of int8 operands. Their sums are exact in 32 bits, and become floats only at the end.
#pragma once
#include "multiply/multiply.cuh"

class Int8Multiply : public Multiplier {
  static constexpr int WGMMA_INT8_K = 32;

 public:
  template <class Totals, class Release>
  DEVICE bool run(Totals&, u32 stage, const ThreadCoords& coords, bool, Release release) {
    wgmma_fence();  // Orders the zeroing of the sums before the wgmmas.
#pragma unroll
    for (int k = 0; k < TILE_K; k += WGMMA_INT8_K) {
      for_each_wgmma([&]<int PRODUCT, int ROW_BLOCK>() {
        using A = Operand<A_OF<PRODUCT>>;
        using B = Operand<B_OF<PRODUCT>>;
        wgmma_int8([&](int value) -> int& { return sums_[PRODUCT][ROW_BLOCK][value]; },
                   advance_descriptor(A::descriptor(stage, coords), A::distance(ROW_BLOCK * WGMMA_M, k)),
                   advance_descriptor(B::descriptor(stage, coords), B::distance(0, k)));
      });
    }
    wgmma_commit();
    wgmma_wait<PREFETCH_GAP>();
    release();
    return true;
  }

  DEVICE void finish(Accumulators& accum, const ThreadCoords&) {
    wgmma_wait<0>();
    for_each_wgmma([&]<int PRODUCT, int ROW_BLOCK>() {
#pragma unroll
      for (int value = 0; value < WARP_N / 2; ++value) {
        pin_register(sums_[PRODUCT][ROW_BLOCK][value]);
        accum.of_wgmma(PRODUCT, ROW_BLOCK, value) = sums_[PRODUCT][ROW_BLOCK][value];
      }
    });
  }

 private:
  int sums_[PRODUCTS][WARP_M / WGMMA_M][WARP_N / 2] = {};
};
