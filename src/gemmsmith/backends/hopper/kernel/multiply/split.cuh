// Multiplies one stage of fp32 operands as bf16 parts. Of their nine products, the three left out are under 2^-22 of
// the whole. Operand A is split in registers, and B was split in the stage by `load/converting.cuh`.
//
// The tensor cores truncate at each addition. So the small products come first, and after every FP32_K of K the sums
// are promoted to the accumulators. What that rounds away stays behind and starts the next sums, as in Kahan's
// summation, so the error does not grow with K.
#pragma once
#include "formats/fp32_parts.cuh"
#include "multiply/fp32_fragments.cuh"
#include "multiply/multiply.cuh"

class SplitMultiply : public Multiplier {
  static constexpr int STEPS = FP32_K / WGMMA_K, TERMS = 6;

 public:
  static constexpr int UNROLLED_STEPS = TILE_K == FP32_K && BLOCK_SPLITS == 1 ? 2 : 1;  // Saves a move for each sum.

  template <class Release>
  DEVICE bool run(Accumulators& accum, u32 stage, const ThreadCoords& coords, bool, Release release) {
    SplitWords a[STEPS];
#pragma unroll
    for (int k = 0; k < TILE_K; k += FP32_K) {
      for_each_wgmma([&]<int PRODUCT, int ROW_BLOCK>() {
        if constexpr (PRODUCT == 0 || DUAL_SIDE == OPERAND_A) split<A_OF<PRODUCT>>(a, stage, ROW_BLOCK, k, coords);
        issue<PRODUCT, ROW_BLOCK>(a, stage, k, coords);
        wgmma_wait<0>();
        if (k + FP32_K == TILE_K && PRODUCT == PRODUCTS - 1 && ROW_BLOCK == WARP_M / WGMMA_M - 1) release();
#pragma unroll
        for (int value = 0; value < WARP_N / 2; ++value)
          promote(accum.of_wgmma(PRODUCT, ROW_BLOCK, value), partial_.of_wgmma(PRODUCT, ROW_BLOCK, value));
      });
    }
    return true;
  }

  DEVICE void finish(Accumulators& accum, const ThreadCoords&) {
    accum.for_each_chunk([&](u32 chunk, AccumChunk& total) { total += partial_.chunks[chunk]; });
  }

 private:
  // Once a sum is not finite, nothing is taken from what stays behind, since infinity less itself is NaN.
  DEVICE static void promote(float& total, float& partial) {
    pin_register(partial);
    const float sum = total + partial;
    partial = subtract_if_finite(partial, sum - total);
    total = sum;
  }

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

  template <int PRODUCT, int ROW_BLOCK>
  DEVICE void issue(const SplitWords (&a)[STEPS], u32 stage, int k, const ThreadCoords& coords) {
    // The parts of the caller's a and b, so that `swap` changes no bit. A low part may have the other sign, so it
    // comes after the middle ones: if its product could overflow, theirs has, the right way.
    constexpr int FACTORS[TERMS][2] = {{MIDDLE, MIDDLE}, {MIDDLE, HIGH}, {HIGH, MIDDLE},
                                       {LOW, HIGH},      {HIGH, LOW},    {HIGH, HIGH}};
    wgmma_fence();  // Orders the writes of `a`, and the last promotion's reads, before the wgmmas.
#pragma unroll
    for (int index = 0; index < TERMS * STEPS; ++index) {
      const int step = index % STEPS, of_a = FACTORS[index / STEPS][SWAPPED], of_b = FACTORS[index / STEPS][!SWAPPED];
      wgmma_from_registers([&](int value) -> float& { return partial_.of_wgmma(PRODUCT, ROW_BLOCK, value); },
                           a[step].parts[of_a],
                           fp32_descriptor<B_OF<PRODUCT>>(stage, of_b * TILE_K + k + step * WGMMA_K, coords), true);
    }
    wgmma_commit();
  }

  Accumulators partial_ = {};
};
