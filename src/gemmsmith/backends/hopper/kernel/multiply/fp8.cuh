// Multiplies one stage of FP8 operands. The tensor cores keep too few bits of such accumulators, so
// they are promoted to fp32 after every SCALED_K of K, whether there are scales or not.
#pragma once
#include "multiply/promotion.cuh"

struct Fp8Multiply {
  static constexpr bool OVERWRITES = false;
  static constexpr int WGMMA_FP8_K = 32;
  Promotion partial;

  template <class Totals>
  DEVICE void run(Totals& accum, u32 stage, const ThreadCoords& coords, bool) {
#pragma unroll
    for (int word = 0; word < TILE_K / SCALED_K; ++word) {
      for_each_wgmma([&]<int PRODUCT, int ROW_BLOCK>() {
        using A = Operand<A_OF<PRODUCT>>;
        using B = Operand<B_OF<PRODUCT>>;
        wgmma_fence();  // Orders the last promotion's reads before these writes.
#pragma unroll
        for (int k = word * SCALED_K; k < (word + 1) * SCALED_K; k += WGMMA_FP8_K)
          wgmma_fp8(partial, advance_descriptor(A::descriptor(stage, coords), A::distance(ROW_BLOCK * WGMMA_M, k)),
                    advance_descriptor(B::descriptor(stage, coords), B::distance(0, k)),
                    k % SCALED_K > 0 || Promotion::never(stage));
        wgmma_commit();
        sync_warp();  // Keeps the assembler from making the last wgmma wait for the reads of the scales.
        partial.finish<PRODUCT, ROW_BLOCK>(accum, stage, word, coords);
      });
    }
  }
};
