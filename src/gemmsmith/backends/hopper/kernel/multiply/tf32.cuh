// Multiplies one stage of fp32 operands that are rounded to TF32, straight into the accumulators.
//
// wgmma reads only K-major ones from shared memory, and ignores their last 13 bits. TMA rounds what it loads.
// Any other operand A passes through registers, and any other B through `load/converting.cuh`.
#pragma once
#include "multiply/fp32_fragments.cuh"
#include "multiply/multiply.cuh"

struct Tf32Multiply : Multiplier {
  static constexpr bool OVERWRITES = true;

  template <class Totals, class Release>
  DEVICE static bool run(Totals& accum, u32 stage, const ThreadCoords& coords, bool is_first, Release release) {
    if constexpr (is_tf32_as_loaded(OPERAND_A)) issue_from_stage(accum, stage, coords, is_first);
    else issue_from_registers(accum, stage, coords, is_first);
    wgmma_wait<PREFETCH_GAP>();
    release();
    return true;
  }

 private:
  template <class Totals>
  DEVICE static void issue_from_stage(Totals& accum, u32 stage, const ThreadCoords& coords, bool is_first) {
    wgmma_fence();  // Orders earlier register accesses to the accumulators before the wgmmas.
#pragma unroll
    for (int k = 0; k < TILE_K; k += WGMMA_TF32_K) {
      for_each_wgmma([&]<int PRODUCT, int ROW_BLOCK>() {
        using A = Operand<A_OF<PRODUCT>>;
        wgmma_k_major([&](int value) -> float& { return accum.of_wgmma(PRODUCT, ROW_BLOCK, value); },
                      advance_descriptor(A::descriptor(stage, coords), A::distance(ROW_BLOCK * WGMMA_M, k)),
                      fp32_descriptor<B_OF<PRODUCT>>(stage, k, coords), !is_first || k > 0);
      });
    }
    wgmma_commit();
  }

  // A wgmma reads its registers until it ends, so each run waits for the one before. Other warpgroups fill the gap.
  template <class Totals>
  DEVICE static void issue_from_registers(Totals& accum, u32 stage, const ThreadCoords& coords, bool is_first) {
    constexpr int STEPS = FP32_K / WGMMA_TF32_K;
#pragma unroll
    for (int k = 0; k < TILE_K; k += FP32_K) {
      if (k > 0) wgmma_wait<0>();
      for_each_wgmma([&]<int PRODUCT, int ROW_BLOCK>() {
        Words a[STEPS];
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
          const Quad fragment = load_fp32_fragment<A_OF<PRODUCT>>(stage, ROW_BLOCK, k + step * WGMMA_TF32_K, coords);
#pragma unroll
          for (int word = 0; word < 4; ++word) a[step].bits[word] = Operand<OPERAND_A>::tf32_of(fragment.values[word]);
        }
        wgmma_fence();  // Orders the writes of `a` before the wgmmas.
#pragma unroll
        for (int step = 0; step < STEPS; ++step)
          wgmma_from_registers([&](int value) -> float& { return accum.of_wgmma(PRODUCT, ROW_BLOCK, value); }, a[step],
                               fp32_descriptor<B_OF<PRODUCT>>(stage, k + step * WGMMA_TF32_K, coords),
                               !is_first || k + step > 0);
      });
      wgmma_commit();
    }
  }
};
