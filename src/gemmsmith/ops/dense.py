"""`matmul` and `linear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith.frontend.quantized import QuantizedTensor
from gemmsmith.ops import activated, routes
from gemmsmith.ops.admission import admit
from gemmsmith.ops.quantize import dtype_and_format
from gemmsmith.planning.schedule import Schedule

Activation = str | Callable[[Tensor], Tensor]
Operand = Tensor | QuantizedTensor


def matmul(
    a: Operand,
    b: Operand,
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
    and autocast of `torch.matmul`. `bias` and `c` broadcast to the result, and have the operands' dtype,
    the result's, or fp32. `beta` defaults to 1; with 0, `c` is never read. `c` may be `out`.
    `activation` is "relu", "gelu", "gelu_tanh", "silu", or a pointwise PyTorch function, which is fused
    as by `fuse`. The result's dtype is `out_dtype`, else `out`'s, else the unquantised operand's, else bf16.
    With a format's name as `out_dtype`, the result is a `QuantizedTensor`.

    >>> a, b = torch.ones(2, 3), torch.ones(3, 4)
    >>> matmul(a, b, bias=torch.full((4,), -1.0), activation="relu")
    tensor([[2., 2., 2., 2.],
            [2., 2., 2., 2.]])
    """
    if c is None and out is None and beta is None and type(alpha) is float and alpha == 1:
        result = routes.shortcut(False, a, b, bias, activation, out_dtype, schedule)
        if result is not None:
            return result
    return any_product(False, a, b, bias, activation, alpha, beta, c, out, out_dtype, schedule)


def linear(
    x: Operand,
    weight: Operand,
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
    result = routes.shortcut(True, x, weight, bias, activation, out_dtype, schedule)
    if result is not None:
        return result
    return any_product(True, x, weight, bias, activation, 1.0, None, None, None, out_dtype, schedule)


def any_product(
    is_linear: bool, a: Any, b: Any, bias: Any, activation: Any, alpha: Any, beta: Any, c: Any, out: Any,
    out_dtype: Any, schedule: Any, offsets: Any = None,
) -> Any:  # fmt: skip
    """Dense or ragged, from arguments that are not yet checked."""
    dtype, format = dtype_and_format(out_dtype, out)
    function, named = activated.function_for(activation, a, b, format), None if callable(activation) else activation
    terms, out, options = admit(is_linear, a, b, bias, named, alpha, beta, c, out, dtype, schedule, offsets=offsets)
    if function:
        return activated.product(function, terms, () if out is None else (out,), options, format)
    return routes.product(terms, out, options)


def _as_matmul(input: Operand, other: Any = None, *, mat2: Any = None, out: Tensor | None = None) -> Any:
    return matmul(input, other if mat2 is None else mat2, out=out)


_SPELLINGS = [getattr(owner, name) for owner in (torch, Tensor) for name in ("matmul", "mm", "bmm")]
QuantizedTensor.implements(*_SPELLINGS, Tensor.__matmul__)(_as_matmul)
QuantizedTensor.implements(torch.nn.functional.linear)(lambda input, weight, bias=None: linear(input, weight, bias))
