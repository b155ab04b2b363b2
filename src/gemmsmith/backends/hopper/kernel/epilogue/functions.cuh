// The functions that `ir/pointwise.py` names. NaN and infinity behave as in PyTorch.
// Nothing is contracted into an FMA unless written so, which keeps the bits the same in every kernel.
#pragma once
#include "ptx/numbers.cuh"

template <Type TYPE>
DEVICE float rounded(float x) { return decode<TYPE>(encode<TYPE>(x)); }

// One Newton step makes nearly every quotient correctly rounded. Zeros, infinities and NaN skip it.
DEVICE float divide(float a, float b) {
  const float guess = fast_divide(a, b), better = fmaf(fmaf(-b, guess, a), fast_reciprocal(b), guess);
  return fabsf(better) < -negative_infinity() && guess != 0.0f ? better : guess;
}

DEVICE float exponential(float x) { return fast_exp2(LOG2_E * x); }

DEVICE float power(float x, float y) {
  const bool whole = y == truncf(y), odd = whole && 0.5f * y != truncf(0.5f * y);
  const float size = y == 0.0f || x == 1.0f || (x == -1.0f && whole) ? 1.0f : fast_exp2(y * fast_log2(fabsf(x)));
  if (x < 0.0f && x > negative_infinity() && !whole) return 0.0f * negative_infinity();
  return odd ? copysignf(size, x) : size;
}

DEVICE float softplus(float x, float beta, float limit) {
  return x * beta > limit ? x : divide(log1pf(exponential(x * beta)), beta);
}

DEVICE float relu(float x) { return max_keeping_nan(x, 0.0f); }
DEVICE float sigmoid(float x) { return fast_reciprocal(1.0f + exponential(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }

// The normal distribution's mass beyond |x|, as a power of two. The exponent is a minimax fit that
// keeps falling, and the mass is within 6e-8 everywhere: as close as erff, in half the instructions.
DEVICE float normal_tail(float x) {
  constexpr float FIT[] = {2.05172455e-05f, -1.01914156e-04f, -3.23141547e-04f, 7.27901282e-03f,
                           -5.26232459e-02f, -4.59174484e-01f, -1.15110803f, -1.0f};
  float exponent = -1.20316372e-06f;
#pragma unroll
  for (float coefficient : FIT) exponent = fmaf(exponent, fabsf(x), coefficient);
  return fast_exp2(exponent);
}

DEVICE float normal_cdf(float x) {
  const float tail = normal_tail(x);
  return x > 0.0f ? 1.0f - tail : tail;
}

DEVICE float gelu(float x) { return x * normal_cdf(x); }

// (1 + tanh(u)) / 2 is sigmoid(2u), which loses nothing to cancellation in the negative tail.
DEVICE float gelu_tanh(float x) {
  constexpr float LINEAR = 1.5957691216057308f, CUBIC = 0.044715f * LINEAR;
  return x * sigmoid(x * fmaf(CUBIC * x, x, LINEAR));
}
