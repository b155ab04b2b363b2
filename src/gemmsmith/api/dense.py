"""`matmul` and `linear`, which also take PyTorch's own products of a `QuantizedTensor`."""

import numbers
from typing import Any

import torch
from torch import Tensor

from gemmsmith.api.epilogues import Activation, activated, dtype_and_format, quantized
from gemmsmith.frontend.calls import call, row_by_row
from gemmsmith.frontend.products import Terms, affine, autocast, check_tensors
from gemmsmith.frontend.quantized import QuantizedTensor
from gemmsmith.frontend.recording import Recording, thread
from gemmsmith.internals import is_any_autocast_enabled
from gemmsmith.ir.program import ORDINARY, Node, ProductOptions
from gemmsmith.planning.schedule import Schedule

# Stands for a `c` that is `out` itself, since an operator may not be given one tensor to read and to write.
OUT: Any = "out"


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    c: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
    schedule: Schedule | None = None,
) -> Any:
    """`activation(alpha * (a @ b) + beta * c + bias)`, computed in fp32 and rounded once.

    `a` is `[..., M, K]` and `b` is `[..., K, N]`, with any strides, and with the vectors, broadcasting
    and autocast of `torch.matmul`. Either may be quantised. `bias` and `c` broadcast to the result, and have the
    operands' dtype, the result's, or fp32. `beta` defaults to 1; with 0, `c` is never read. `c` may be `out`.
    `activation` is "relu", "gelu", "gelu_tanh", "silu", or a pointwise PyTorch function, which is fused
    as by `fuse`. The result's dtype is `out_dtype`, else `out`'s, else the unquantised operand's, else bf16.
    With a format's name as `out_dtype`, the result is a `QuantizedTensor`.

    >>> a, b = torch.ones(2, 3), torch.ones(3, 4)
    >>> matmul(a, b, bias=torch.full((4,), -1.0), activation="relu")
    tensor([[2., 2., 2., 2.],
            [2., 2., 2., 2.]])
    """
    if out is None and is_any_autocast_enabled():  # As in PyTorch, a call with `out` is not autocast.
        a, b, bias, c = autocast((a, b), (bias, c))
    if c is None and out is None and beta is None and type(alpha) is float and alpha == 1:
        return call(_matmul, (a, b, bias, activation, out_dtype, schedule))
    return call(_matmul, (a, b, bias, activation, out_dtype, schedule, *other_terms(a, alpha, beta, c, out)))


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    out_dtype: torch.dtype | str | None = None,
    schedule: Schedule | None = None,
) -> Any:
    """`activation(x @ weight.T + bias)`, as `F.linear`: `x` is `[..., K]`, `weight` `[N, K]` and `bias` `[N]`.

    >>> linear(torch.ones(5, 2, 3), torch.ones(4, 3), activation="gelu").shape
    torch.Size([5, 2, 4])
    """
    if is_any_autocast_enabled():
        x, weight, bias = autocast((x, weight), (bias,))
    return call(_linear, (x, weight, bias, activation, out_dtype, schedule))


@QuantizedTensor.implements(
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("matmul", "mm", "bmm")), Tensor.__matmul__
)
def _as_matmul(input: Tensor, other: Any = None, *, mat2: Any = None, out: Tensor | None = None) -> Any:
    return matmul(input, other if mat2 is None else mat2, out=out)


@QuantizedTensor.implements(torch.nn.functional.linear)
def _as_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return linear(input, weight, bias)


def other_terms(a: Any, alpha: Any, beta: Any, c: Any, out: Any) -> tuple[Any, ...]:
    """Returns alpha, beta, c and out. A factor of 1 becomes None, since the epilogue then has no multiplication."""
    alpha, factor = _factor("alpha", alpha, a), None if beta is None else _factor("beta", beta, a)
    if c is None and beta is not None and beta != 0:
        raise ValueError(f"beta={beta} scales c, which was not given")
    return alpha, factor, OUT if isinstance(c, Tensor) and c is out else c, out


def _factor(name: str, value: Any, operand: Any) -> Any:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} is an integer of more than 64 bits; give it as a float")
    if not isinstance(value, int | float | torch.SymInt | torch.SymFloat | numbers.Real):
        raise TypeError(f"{name} must be a real number, not {type(value).__name__}")
    if value == 1 or (name == "beta" and value == 0):
        return None if value == 1 else 0
    if not isinstance(operand, Tensor) or operand.dtype.is_floating_point or operand.dtype.is_complex:
        return value * 1.0 if isinstance(value, int | float) else float(value)
    if value % 1:
        raise TypeError(f"{name}={value} must be an integer with {operand.dtype} operands")
    return int(value)  # type: ignore[arg-type]


def product(
    recording: Recording,
    terms: Terms,
    activation: Any,
    out_dtype: Any,
    out: Any = None,
    options: ProductOptions = ORDINARY,
) -> Node:
    """Builds a whole dense or ragged product, with all that `matmul` does to it."""
    dtype, format = dtype_and_format(out_dtype)
    if out is not None:
        if thread.recording:
            raise ValueError("out= cannot be fused, since a fused function changes no argument; return the value")
        if format:
            raise ValueError(f"out cannot take a {format!r} result; leave it out, and use QuantizedTensor.copy_")
        check_tensors(recording, {"a": terms.a}, {"out": out})
        if dtype not in (None, out.dtype):
            raise TypeError(f"out is {out.dtype} and out_dtype is {dtype}; they must agree")
        terms, dtype = terms._replace(c=out) if terms.c == OUT else terms, out.dtype
    value = affine(recording, terms, dtype, "out_dtype" if out is None else "out", options)
    value = activated(recording, value, activation)
    if format:
        return quantized(recording, f"with out_dtype={format!r}, the result", value, format)
    return value if out is None else recording.store(value, out)


@row_by_row(takes_dtensors=True)
def _matmul(
    recording: Recording, a: Any, b: Any, bias: Any, activation: Any, out_dtype: Any, schedule: Any,
    alpha: Any = None, beta: Any = None, c: Any = None, out: Any = None,
) -> Node:  # fmt: skip
    recording.use_schedule(schedule)
    return product(recording, Terms(a, b, bias, c, None, alpha, beta), activation, out_dtype, out)


@row_by_row(takes_dtensors=True)
def _linear(
    recording: Recording, x: Any, weight: Any, bias: Any, activation: Any, out_dtype: Any, schedule: Any
) -> Node:
    recording.use_schedule(schedule)
    return product(recording, Terms(x, weight, bias, is_linear=True), activation, out_dtype)
