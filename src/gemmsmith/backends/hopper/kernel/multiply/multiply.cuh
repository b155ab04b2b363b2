// The shape of a way to multiply stages.
//
// `run(accum, stage, coords, is_first, release)` takes one stage. It calls `release()` once, as soon as nothing reads
// the stage PREFETCH_GAP steps back. After the last stage, `finish` completes what is left in flight.
// If `run` returns false it has declined the stage, and `run_whatever_the_scales` takes that one and the rest.
#pragma once
#include "operand.cuh"

// Keeps the compiler from moving accesses to the accumulators across a wgmma wait.
DEVICE void pin(Accumulators& accum) {
  accum.for_each_chunk([](int, AccumChunk& chunk) {
#pragma unroll
    for (int value = 0; value < ACCUM_VALUES; ++value) pin_register(chunk.values[value]);
  });
}

struct Multiplier {
  static constexpr bool OVERWRITES = false;        // Whether the first stage needs no zeros in the accumulators.
  static constexpr bool FIRST_STEP_APART = false;  // Whether it comes before the loop, so that `is_first` is fixed.
  static constexpr bool MAY_DECLINE = false;
  static constexpr int UNROLLED_STEPS = 1;

  DEVICE static void finish(Accumulators&, const ThreadCoords&) { wgmma_wait<0>(); }
};
