// Multiplies one stage of fp32 operands as bf16 parts. Of their nine products, the three left out are under 2^-21 of
// the whole. Operand A is split in registers, and B was split in the stage by `load/converting.cuh`.
//
// The tensor cores truncate at each addition. So the small products come first, and after every FP32_K of K the sums
// are promoted: added to the accumulators in fp32, rounding to nearest.
#pragma once
#include "formats/fp32_parts.cuh"
#include "multiply/fp32_fragments.cuh"
#include "multiply/multiply.cuh"
#include "multiply/promotion.cuh"

class SplitMultiply : public Multiplier {
  static constexpr int STEPS = FP32_K / WGMMA_K, TERMS = 6;

 public:
  template <class Release>
  DEVICE bool run(Accumulators& accum, u32 stage, const ThreadCoords& coords, bool, Release release) {
    SplitWords a[STEPS];
#pragma unroll
    for (int k = 0; k < TILE_K; k += FP32_K) {
      for_each_wgmma([&]<int PRODUCT, int ROW_BLOCK>() {
        if constexpr (PRODUCT == 0 || DUAL_SIDE == OPERAND_A) split<A_OF<PRODUCT>>(a, stage, ROW_BLOCK, k, coords);
        issue<B_OF<PRODUCT>>(a, stage, k, coords);
        wgmma_wait<0>();
#pragma unroll
        for (int value = 0; value < WARP_N / 2; ++value) {
          pin_register(partial_[value]);
          accum.of_wgmma(PRODUCT, ROW_BLOCK, value) += partial_[value];
        }
      });
    }
    release();
    return true;
  }

 private:
  template <int INDEX>
  DEVICE static void split(SplitWords (&a)[STEPS], u32 stage, int row_block, int k, const ThreadCoords& coords) {
#pragma unroll
    for (int half = 0; half < 2 * STEPS; ++half) {
      const Quad fragment = load_fp32_fragment<INDEX>(stage, row_block, k + half * WGMMA_TF32_K, coords);
#pragma unroll
      for (int lower = 0; lower < 2; ++lower)
        a[half / 2].set_pair(half % 2 * 2 + lower, fragment.values[lower], fragment.values[2 + lower]);
    }
  }

  template <int INDEX>
  DEVICE void issue(const SplitWords (&a)[STEPS], u32 stage, int k, const ThreadCoords& coords) {
    // The parts of the caller's a and b, so that `swap` changes no bit.
    constexpr int FACTORS[TERMS][2] = {{LOW, HIGH},    {HIGH, LOW},    {MIDDLE, MIDDLE},
                                       {MIDDLE, HIGH}, {HIGH, MIDDLE}, {HIGH, HIGH}};
    wgmma_fence();  // Orders the writes of `a`, and the last promotion's reads, before the wgmmas.
#pragma unroll
    for (int index = 0; index < TERMS * STEPS; ++index) {
      const int step = index % STEPS, of_a = FACTORS[index / STEPS][SWAPPED], of_b = FACTORS[index / STEPS][!SWAPPED];
      wgmma_from_registers([&](int value) -> float& { return partial_[value]; }, a[step].parts[of_a],
                           fp32_descriptor<INDEX>(stage, of_b * TILE_K + k + step * WGMMA_K, coords),
                           index > 0 || Promotion::never(stage));
    }
    wgmma_commit();
  }

  float partial_[WARP_N / 2] = {};
};
