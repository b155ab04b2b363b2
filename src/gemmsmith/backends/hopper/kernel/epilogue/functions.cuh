// The functions that `epilogue/operations.py` names. NaN and infinity behave as in PyTorch.
// Nothing is contracted into an FMA unless written so, which keeps the bits the same in every kernel.
#pragma once
#include "ptx/numbers.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float relu(float x) { return max_keeping_nan(x, 0.0f); }
DEVICE float sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp2(-LOG2_E * x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
DEVICE float gelu(float x) { return 0.5f * x * (1.0f + erff(0.7071067811865476f * x)); }

// (1 + tanh(u)) / 2 is sigmoid(2u), which loses nothing to cancellation in the negative tail.
DEVICE float gelu_tanh(float x) {
  constexpr float LINEAR = 1.5957691216057308f, CUBIC = 0.044715f * LINEAR;
  return x * sigmoid(x * fmaf(CUBIC * x, x, LINEAR));
}
