// Reduces rows of fp32 with a warp. The order depends only on their length, so every caller gets the same bits.
#pragma once
#include "ptx/memory.cuh"
#include "ptx/numbers.cuh"
#include "ptx/threads.cuh"

template <Partial OPERATION>
struct Reducing {
  DEVICE static float neutral() { return OPERATION == Partial::sum ? 0.0f : negative_infinity(); }
  DEVICE static float pair(float a, float b) { return OPERATION == Partial::sum ? a + b : max_keeping_nan(a, b); }
};

DEVICE float divided(float total, float divisor) { return total / divisor; }

// `row_at(index)` gives a row's address, or null. A lane takes four neighbours in every 128, as one vector if ALIGNED.
template <Partial OPERATION, bool ALIGNED, int ROWS, class Locate>
DEVICE void reduce_rows(float (&totals)[ROWS], u32 length, u32 lane, Locate row_at) {
  using Step = Reducing<OPERATION>;
  constexpr int IN_FLIGHT = 4, STRIDE = 4 * WARP;
  for (float& total : totals) total = Step::neutral();
#pragma unroll 1
  for (u32 start = 0; start < length; start += IN_FLIGHT * STRIDE) {
    Words quads[ROWS][IN_FLIGHT];
#pragma unroll
    for (int load = 0; load < ROWS * IN_FLIGHT; ++load) {
      const char* row = row_at(load / IN_FLIGHT);
      const u32 place = start + load % IN_FLIGHT * STRIDE + 4 * lane;
      Words& quad = quads[load / IN_FLIGHT][load % IN_FLIGHT];
      if constexpr (ALIGNED) quad = load_global_words_if(row && place < length, row + 4ull * place);
#pragma unroll
      for (int part = 0; !ALIGNED && part < 4; ++part)
        quad.bits[part] = load_global_if<4>(row && place + part < length, row + 4ull * (place + part));
    }
#pragma unroll
    for (int load = 0; load < ROWS * IN_FLIGHT; ++load) {
      const auto at = [&](int part) {  // What was not loaded is zero.
        const bool counts = OPERATION == Partial::sum || start + load % IN_FLIGHT * STRIDE + 4 * lane + part < length;
        return counts ? decode<Type::fp32>(quads[load / IN_FLIGHT][load % IN_FLIGHT].bits[part]) : Step::neutral();
      };
      float& total = totals[load / IN_FLIGHT];
      total = Step::pair(total, Step::pair(Step::pair(at(0), at(1)), Step::pair(at(2), at(3))));
    }
  }
#pragma unroll
  for (int bit = 1; bit < WARP; bit *= 2)
    for (float& total : totals) total = Step::pair(total, from_lane_xor(total, bit));
}
