// The steps of a reduction in fp32.
#pragma once
#include "ptx/numbers.cuh"
#include "ptx/threads.cuh"

template <Partial OPERATION>
struct Reducing {
  DEVICE static float neutral() { return OPERATION == Partial::sum ? 0.0f : negative_infinity(); }
  DEVICE static float pair(float a, float b) {
    if constexpr (OPERATION == Partial::sum) return a + b;
    if constexpr (OPERATION == Partial::amax) return max_keeping_nan(a, b);
    // Two equal infinities differ by NaN, which `fminf` passes over.
    return fmaf(fast_log2(1.0f + fast_exp2(fminf(-LOG2_E * fabsf(a - b), 0.0f))), LN_2, max_keeping_nan(a, b));
  }
};

DEVICE float divided(float total, float divisor) { return total / divisor; }

// COUNT lanes, whose numbers differ from FIRST_BIT up, each give a part of COUNT totals, and each gets one of them.
// Every exchange halves what a lane still holds, so there are fewer shuffles than totals.
template <class Step, int FIRST_BIT, int COUNT>
DEVICE float reduce_and_scatter(float (&parts)[COUNT], u32 lane) {
#pragma unroll
  for (int bit = FIRST_BIT, left = COUNT / 2; left > 0; bit *= 2, left /= 2)
#pragma unroll
    for (int pair = 0; pair < left; ++pair) {
      const float even = parts[2 * pair], odd = parts[2 * pair + 1];
      parts[pair] = Step::pair(lane & bit ? odd : even, from_lane_xor(lane & bit ? even : odd, bit));
    }
  return parts[0];
}
