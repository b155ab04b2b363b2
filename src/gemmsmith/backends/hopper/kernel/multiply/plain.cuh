// Multiplies one stage of 16-bit operands, straight into the sums. Its wgmmas are left in flight.
#pragma once
#include "operand.cuh"

struct PlainMultiply {
  static constexpr bool OVERWRITES = true;  // The first stage needs no zeros in the sums.

  template <class Totals>
  DEVICE static void run(Totals& sums, u32 stage, const Seat& seat, bool keep_sums) {
    wgmma_fence();  // Orders earlier register accesses to the sums before the wgmmas.
#pragma unroll
    for (int k = 0; k < TILE_K; k += WGMMA_K) {
      for_each_wgmma([&]<int PRODUCT, int ROW_BLOCK>() {
        using A = Operand<A_OF<PRODUCT>>;
        using B = Operand<B_OF<PRODUCT>>;
        const u64 a = advance_descriptor(A::descriptor(stage, seat), A::distance(ROW_BLOCK * WGMMA_M, k));
        const u64 b = advance_descriptor(B::descriptor(stage, seat), B::distance(0, k));
        const auto sum = [&](int value) -> float& { return sums.of_wgmma(PRODUCT, ROW_BLOCK, value); };
        wgmma<!A::K_MAJOR, !B::K_MAJOR>(sum, a, b, keep_sums || k > 0);
      });
    }
    wgmma_commit();
    wgmma_wait<PREFETCH_GAP>();
  }
};
