// Multiplies one stage of FP8 operands. The tensor cores keep too few bits of such accumulators, so
// they are promoted to fp32 after every SCALED_K of K, whether there are scales or not.
//
// They idle unless another warpgroup's wgmmas cover all that this one does between two of its own. So the wait for the
// next stage must hide: behind the last wgmmas with a PREFETCH_GAP, or else, by unrolling, among the promotion's FMAs.
#pragma once
#include "multiply/multiply.cuh"
#include "multiply/promotion.cuh"

class Fp8Multiply : public Multiplier {
  static constexpr int WGMMA_FP8_K = 32, WORDS = TILE_K / SCALED_K, ROW_BLOCKS = WARP_M / WGMMA_M;

 public:
  static constexpr bool FIRST_STEP_APART = PREFETCH_GAP > 0;
  static constexpr int UNROLLED_STEPS = WORDS == 1 && BLOCK_SPLITS == 1 ? 4 : 1;

  template <class Totals, class Release>
  DEVICE bool run(Totals& accum, u32 stage, const ThreadCoords& coords, bool is_first, Release release) {
    if constexpr (PREFETCH_GAP > 0) {
      if (!is_first) finish(accum, coords);
      release();
    }
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
      for_each_wgmma([&]<int PRODUCT, int ROW_BLOCK>() {
        using A = Operand<A_OF<PRODUCT>>;
        using B = Operand<B_OF<PRODUCT>>;
        wgmma_fence();  // Orders the last promotion's reads before these writes.
#pragma unroll
        for (int k = word * SCALED_K; k < (word + 1) * SCALED_K; k += WGMMA_FP8_K)
          wgmma_k_major(partial_, advance_descriptor(A::descriptor(stage, coords), A::distance(ROW_BLOCK * WGMMA_M, k)),
                        advance_descriptor(B::descriptor(stage, coords), B::distance(0, k)),
                        k % SCALED_K > 0 || Promotion::never(stage));
        wgmma_commit();
        sync_warp();  // Keeps the assembler from making the last wgmma wait for the reads of the scales.
        partial_.read_scales<PRODUCT>(stage, word, coords, [&](int lower) {
          using OfRows = Scales<A_OF<PRODUCT>>;
          const u32 row = ROW_BLOCK * WGMMA_M + Chunk::row(coords, 2 * lower);
          if constexpr (OfRows::EXIST) return decode<Type::fp32>(OfRows::read(stage, word, coords, row));
          else return 1.0f;
        });
        const bool is_last = word == WORDS - 1 && PRODUCT == PRODUCTS - 1 && ROW_BLOCK == ROW_BLOCKS - 1;
        if (PREFETCH_GAP == 0 || !is_last) partial_.promote<PRODUCT, ROW_BLOCK>(accum, word, coords);
      });
    }
    if constexpr (PREFETCH_GAP == 0) release();
    return true;
  }

  DEVICE void finish(Accumulators& accum, const ThreadCoords& coords) {
    if constexpr (PREFETCH_GAP > 0) partial_.promote<PRODUCTS - 1, ROW_BLOCKS - 1>(accum, WORDS - 1, coords);
  }

 private:
  Promotion partial_;
};
