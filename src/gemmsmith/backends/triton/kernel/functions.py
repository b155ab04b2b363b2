"""The functions that `ir/pointwise.py` names. NaN and infinity behave as in PyTorch."""

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel.numbers import INFINITY, bits_of, float_of, rounded

__all__ = ["gelu_tanh", "maximum", "minimum", "normal_cdf", "power", "rounded", "sigmoid", "softplus", "tanh", "truth"]


@triton.jit
def truth(test: tl.tensor) -> tl.tensor:
    return test.to(tl.float32)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _with_sign_of(size: tl.tensor, x: tl.tensor) -> tl.tensor:
    return float_of(bits_of(size) | bits_of(x) >> 31 << 31)


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    whole = y == tl.floor(y)
    odd = whole & (0.5 * y > tl.floor(0.5 * y))
    size = tl.where((y == 0) | (x == 1) | ((x == -1) & whole), 1.0, tl.exp2(y * tl.log2(tl.abs(x))))
    undefined = (x < 0) & (x > -INFINITY) & ~whole
    return tl.where(
        undefined, float_of(tl.full((), 0x7FC00000, tl.uint32)), tl.where(odd, _with_sign_of(size, x), size)
    )


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the formula would cancel, and the series takes over."""
    square = x * x
    series = 1 + square * (
        -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835 - square * 1382 / 155925)))
    )
    return tl.where(square < 0.1, x * series, _with_sign_of(1 - 2 / (tl.exp(2 * tl.abs(x)) + 1), x))


@triton.jit
def softplus(x: tl.tensor, beta: tl.tensor, limit: tl.tensor) -> tl.tensor:
    # The ratio undoes the rounding of 1 + grown.
    grown = tl.exp(x * beta)
    kept = (1 + grown) - 1
    logarithm = tl.where(kept == 0, grown, tl.log(1 + grown) * tl.where(grown < 1, grown / kept, 1.0))
    return tl.where(x * beta > limit, x, tl.div_rn(logarithm, beta))


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which loses nothing to cancellation in the negative tail."""
    return x * sigmoid(x * (0.044715 * 1.5957691216057308 * x * x + 1.5957691216057308))


@triton.jit
def combined(a: tl.tensor, b: tl.tensor, OPERATION: tl.constexpr) -> tl.tensor:
    """One step of a reduction."""
    result = a + b if OPERATION == "sum" else maximum(a, b)
    if OPERATION == "logsumexp":
        result += tl.log(1.0 + tl.exp(tl.where(a == b, 0.0, -tl.abs(a - b))))  # Equal infinities differ by NaN.
    return result
