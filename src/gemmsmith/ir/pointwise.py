"""The operations of an epilogue. One row gives an operation all its forms.

All values are floats, and truth is 1 or 0.
`frontend/tracer/arithmetic.py` maps PyTorch's names to these rows.
"""

import math
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Operation(NamedTuple):
    evaluate: Callable[..., Tensor]
    cuda: str  # A format string. Its functions are in hopper/kernel/epilogue/functions.cuh.
    triton: str  # Likewise, with triton/kernel/functions.py.
    instructions: int  # Roughly, for the planner.
    # (f, g, y, *arguments) -> each argument's gradient, or None. `f(name, ...)` applies an operation,
    # `g` is the result's gradient and `y` the result. Arithmetic operators work too.
    derivative: Callable[..., tuple[Any, ...]] | None = None


def _gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.erf(x * 0.5**0.5))  # On a CPU, F.gelu of infinity may be NaN.


def _gelu_derivative(f: Any, g: Any, y: Any, x: Any) -> tuple[Any]:
    return (g * (f("ndtr", x) + x * f("exp", x * x * -0.5) * (2 * math.pi) ** -0.5),)


def _gelu_tanh_derivative(f: Any, g: Any, y: Any, x: Any) -> tuple[Any]:
    linear = 2 * (2 / math.pi) ** 0.5
    cubic = x * x * (0.044715 * linear)
    sigmoid = f("sigmoid", x * (cubic + linear))
    return (g * sigmoid * (1 + x * (1 - sigmoid) * (cubic * 3 + linear)),)


def _softplus(x: Tensor, beta: Tensor, limit: Tensor) -> Tensor:
    return torch.where(x * beta > limit, x, (x * beta).exp().log1p() / beta)


def _softplus_derivative(f: Any, g: Any, y: Any, x: Any, beta: Any, limit: Any) -> tuple[Any, None, None]:
    return f("where", f("gt", x * beta, limit), g, g * f("sigmoid", x * beta)), None, None


def _pow_derivative(f: Any, g: Any, y: Any, x: Any, power: Any) -> tuple[Any, Any]:
    flat = f("eq", x, 0) * f("ge", power, 0)
    return f("where", power, g * power * f("pow", x, power - 1), 0), f("where", flat, 0, g * y * f("log", x))


def _extreme(loses: str) -> Callable[..., tuple[Any, Any]]:
    """A tie shares the gradient."""
    return lambda f, g, y, a, b: tuple(
        f("where", f(loses, this, other), 0, f("where", f("eq", a, b), g * 0.5, g)) for this, other in ((a, b), (b, a))
    )


@cache
def _clamp_tie_share(by_number: bool) -> float:
    """How much of the gradient passes a clamp exactly at its bound. PyTorch's versions differ, so we ask."""

    shares = []

    def ask() -> None:
        x = torch.zeros(1, device="cpu", requires_grad=True)
        shares.append(float(torch.autograd.grad(x.clamp(min=0.0) if by_number else x.clamp(min=x.detach()), x)[0]))

    thread = threading.Thread(target=ask)  # It is in none of the caller's modes.
    thread.start()
    thread.join()
    return shares[0]


def _clamp(passes: str, stops: str) -> Callable[..., tuple[Any, Any]]:
    def derivative(f: Any, g: Any, y: Any, x: Any, bound: Any) -> tuple[Any, Any]:
        share, tie = _clamp_tie_share(bound.node.operation == "number"), f("eq", x, bound)
        return (
            f("where", tie, g * share, f("where", f(passes, x, bound), g, 0)),
            f("where", tie, g * (1 - share), f("where", f(stops, x, bound), g, 0)),
        )

    return derivative


def _comparison(compare: Callable[..., Tensor], symbol: str, triton: str | None = None) -> Operation:
    return Operation(
        lambda a, b: compare(a, b).to(a.dtype), f"float({{}} {symbol} {{}})", triton or f"truth({{}} {symbol} {{}})", 1
    )


def _rounding(dtype: torch.dtype, name: str) -> Operation:
    forms = f"rounded<Type::{name}>({{}})", f"rounded({{}}, {str(dtype).replace('torch', 'tl')})"
    return Operation(lambda x: x.to(dtype).to(x.dtype), *forms, 2, lambda f, g, y, x: (g,))


# fmt: off
OPERATIONS = {
    "add": Operation(torch.add, "{} + {}", "{} + {}", 1, lambda f, g, y, a, b: (g, g)),
    "sub": Operation(torch.sub, "{} - {}", "{} - {}", 1, lambda f, g, y, a, b: (g, -g)),
    "mul": Operation(torch.mul, "{} * {}", "{} * {}", 1, lambda f, g, y, a, b: (g * b, g * a)),
    "div": Operation(torch.div, "divide({}, {})", "tl.div_rn({}, {})", 9,
                     lambda f, g, y, a, b: (g / b, -g * (a / b / b))),
    "neg": Operation(torch.neg, "-{}", "{} * -1.0", 0, lambda f, g, y, x: (-g,)),
    "abs": Operation(torch.abs, "fabsf({})", "tl.abs({})", 0,
                     lambda f, g, y, x: (g * (f("gt", x, 0) - f("lt", x, 0)),)),
    "eq": _comparison(torch.eq, "=="),
    "ne": _comparison(torch.ne, "!=", "1 - truth({} == {})"),
    "lt": _comparison(torch.lt, "<"),
    "le": _comparison(torch.le, "<="),
    "gt": _comparison(torch.gt, ">"),
    "ge": _comparison(torch.ge, ">="),
    "where": Operation(lambda test, a, b: torch.where(test != 0, a, b), "{} != 0.0f ? {} : {}",
                       "tl.where({0} == 0, {2}, {1})", 2,
                       lambda f, g, y, test, a, b: (None, f("where", test, g, 0), f("where", test, 0, g))),
    "maximum": Operation(torch.maximum, "max_keeping_nan({}, {})", "maximum({}, {})", 1, _extreme("lt")),
    "minimum": Operation(torch.minimum, "min_keeping_nan({}, {})", "minimum({}, {})", 1, _extreme("gt")),
    "clamp_min": Operation(torch.maximum, "max_keeping_nan({}, {})", "maximum({}, {})", 1, _clamp("gt", "lt")),
    "clamp_max": Operation(torch.minimum, "min_keeping_nan({}, {})", "minimum({}, {})", 1, _clamp("lt", "gt")),
    "pow": Operation(torch.pow, "power({}, {})", "power({}, {})", 24, _pow_derivative),
    "exp": Operation(torch.exp, "exponential({})", "tl.exp({})", 4, lambda f, g, y, x: (g * y,)),
    "log": Operation(torch.log, "logf({})", "tl.log({})", 24, lambda f, g, y, x: (g / x,)),
    "sqrt": Operation(torch.sqrt, "fast_sqrt({})", "tl.sqrt_rn({})", 6, lambda f, g, y, x: (g / (y * 2),)),
    "rsqrt": Operation(torch.rsqrt, "fast_rsqrt({})", "1.0 / tl.sqrt_rn({})", 6,
                       lambda f, g, y, x: (g * y * y * y * -0.5,)),
    "tanh": Operation(torch.tanh, "tanhf({})", "tanh({})", 18, lambda f, g, y, x: (g * (1 - y * y),)),
    "erf": Operation(torch.erf, "erff({})", "tl.erf({})", 26,
                     lambda f, g, y, x: (g * f("exp", -x * x) * (2 / math.pi**0.5),)),
    "ndtr": Operation(torch.special.ndtr, "normal_cdf({})", "normal_cdf({})", 13,
                      lambda f, g, y, x: (g * f("exp", x * x * -0.5) * (2 * math.pi) ** -0.5,)),
    "sigmoid": Operation(torch.sigmoid, "sigmoid({})", "sigmoid({})", 9, lambda f, g, y, x: (g * y * (1 - y),)),
    "softplus": Operation(_softplus, "softplus({}, {}, {})", "softplus({}, {}, {})", 36, _softplus_derivative),
    "relu": Operation(torch.relu, "relu({})", "maximum({}, 0.0)", 1,
                      lambda f, g, y, x: (f("where", f("le", y, 0), 0, g),)),
    "leaky_relu": Operation(lambda x, slope: torch.where(x > 0, x, x * slope), "{0} > 0.0f ? {0} : {0} * {1}",
                            "tl.where({0} > 0, {0}, {0} * {1})", 2,
                            lambda f, g, y, x, slope: (f("where", f("gt", x, 0), g, g * slope), None)),
    "gelu": Operation(_gelu, "gelu({})", "{0} * normal_cdf({0})", 14, _gelu_derivative),
    "gelu_tanh": Operation(lambda x: F.gelu(x, approximate="tanh"), "gelu_tanh({})", "gelu_tanh({})", 12,
                           _gelu_tanh_derivative),
    "silu": Operation(F.silu, "silu({})", "{0} * sigmoid({0})", 10,
                      lambda f, g, y, x: (g * f("sigmoid", x) * (1 + x * (1 - f("sigmoid", x))),)),
    "to_bfloat16": _rounding(torch.bfloat16, "bf16"),
    "to_float16": _rounding(torch.float16, "fp16"),
    "to_float32": Operation(lambda x: x.float().to(x.dtype), "{}", "{}", 0, lambda f, g, y, x: (g,)),
    "copy": Operation(lambda x: x, "{}", "{}", 0, lambda f, g, y, x: (g,)),
    "detach": Operation(lambda x: x, "{}", "{}", 0),
    "sum_ranks": Operation(lambda x: x, "{}", "{}", 0),  # On one rank. See SUM_RANKS in exchange.py.
}
# fmt: on

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
