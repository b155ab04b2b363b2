// Multiplies one stage of 16-bit operands, straight into the accumulators. Its wgmmas are left in flight.
#pragma once
#include "multiply/multiply.cuh"

// Issues the wgmma for 64 rows and WGMMA_K of K.
template <class A, class B, int PRODUCT, int ROW_BLOCK, class Totals>
DEVICE void multiply_from_stage(Totals& accum, u32 stage, const ThreadCoords& coords, int k, bool keep_accum) {
  const u64 a = advance_descriptor(A::descriptor(stage, coords), A::distance(ROW_BLOCK * WGMMA_M, k));
  const u64 b = advance_descriptor(B::descriptor(stage, coords), B::distance(0, k));
  const auto registers = [&](int value) -> float& { return accum.of_wgmma(PRODUCT, ROW_BLOCK, value); };
  wgmma<!A::K_MAJOR, !B::K_MAJOR>(registers, a, b, keep_accum);
}

struct PlainMultiply : Multiplier {
  static constexpr bool OVERWRITES = true;

  template <class Totals, class Release>
  DEVICE static bool run(Totals& accum, u32 stage, const ThreadCoords& coords, bool is_first, Release release) {
    wgmma_fence();  // Orders earlier register accesses to the accumulators before the wgmmas.
#pragma unroll
    for (int k = 0; k < TILE_K; k += WGMMA_K) {
      for_each_wgmma([&]<int PRODUCT, int ROW_BLOCK>() {
        using A = Operand<A_OF<PRODUCT>>;
        using B = Operand<B_OF<PRODUCT>>;
        multiply_from_stage<A, B, PRODUCT, ROW_BLOCK>(accum, stage, coords, k, !is_first || k > 0);
      });
    }
    wgmma_commit();
    wgmma_wait<PREFETCH_GAP>();
    release();
    return true;
  }
};
