// One wgmma's accumulators over up to SCALED_K of K, which are then scaled and added to the true accumulators in fp32.
#pragma once
#include "load/scales.cuh"

class Promotion {
  static constexpr int VALUES = WARP_N / 2;
  static constexpr bool EACH_COLUMN = Scales<OPERAND_B>::SPACING < 8;
  static constexpr int SEGMENT = EACH_COLUMN ? WARP_N : Scales<OPERAND_B>::SPACING;

 public:
  DEVICE float& operator()(int value) { return partial_[value]; }

  // False, for a run's first wgmma. If the assembler knew, it would give each run registers of its own, and spill.
  DEVICE static bool never(u32 stage) { return stage == ~0u; }

  // Makes a promotion before the first wgmma add nothing.
  DEVICE void start(u32 stage) { stage_ = stage; }

  // After the wgmmas are committed. `of_row(lower)` gives the scale of the thread's upper row or its lower.
  template <int PRODUCT, class OfRow>
  DEVICE void read_scales(u32 stage, int word, const ThreadCoords& coords, OfRow of_row) {
    using OfColumns = Scales<B_OF<PRODUCT>>;
    stage_ = stage;
#pragma unroll
    for (int index = 0; index < WARP_N / SEGMENT * 2; ++index) {
      float& factor = factors_[index / 2][index % 2] = of_row(index % 2);
      const u32 column = index / 2 * SEGMENT;
      if constexpr (OfColumns::EXIST && !EACH_COLUMN)
        factor *= decode<Type::fp32>(OfColumns::read(stage, word, coords, column));
    }
  }

  // Waits for the wgmmas. The stage must still be held, since scales of single columns are only now read.
  template <int PRODUCT, int ROW_BLOCK>
  DEVICE void promote(Accumulators& accum, int word, const ThreadCoords& coords) {
    using OfColumns = Scales<B_OF<PRODUCT>>;
    wgmma_wait<0>();
#pragma unroll
    for (float& value : partial_) pin_register(value);
#pragma unroll
    for (int quad = 0; quad < VALUES; quad += 4) {
      float columns[2] = {1.0f, 1.0f};
      if constexpr (EACH_COLUMN)
        OfColumns::read_pair(stage_, word, coords, Chunk::column(coords, quad), columns[0], columns[1]);
#pragma unroll
      for (int value = quad; value < quad + 4; ++value) {
        float& total = accum.of_wgmma(PRODUCT, ROW_BLOCK, value);
        // The scales meet first, so that `swap` changes no bit.
        total = fmaf(partial_[value], factors_[2 * quad / SEGMENT][value / 2 % 2] * columns[value % 2], total);
      }
    }
  }

 private:
  float partial_[VALUES] = {};
  float factors_[WARP_N / SEGMENT][2] = {};  // For each segment of columns: of the upper row and the lower.
  u32 stage_;
};
