"""`matmul` and `linear`."""

from collections.abc import Callable

import torch
from torch import Tensor

from gemmsmith.ops import routes
from gemmsmith.ops.admission import admit
from gemmsmith.ops.fuse import activated_product
from gemmsmith.planning.schedule import Schedule

Activation = str | Callable[[Tensor], Tensor]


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
    out_dtype: torch.dtype | None = None,
    schedule: Schedule | None = None,
) -> Tensor:
    """`activation(alpha * (a @ b) + beta * c + bias)`, computed in fp32 and rounded once.

    `a` is `[..., M, K]` and `b` is `[..., K, N]`, with any strides, and with the vectors, broadcasting
    and autocast of `torch.matmul`. `bias` and `c` broadcast to the result, and have the operands' dtype,
    the result's, or fp32. `beta` defaults to 1; with 0, `c` is never read. `c` may be `out`.
    `activation` is "relu", "gelu", "gelu_tanh", "silu", or a pointwise PyTorch function, which is fused
    as by `fuse`. The result's dtype is `out_dtype`, else `out`'s, else the operands'.

    >>> a, b = torch.ones(2, 3), torch.ones(3, 4)
    >>> matmul(a, b, bias=torch.full((4,), -1.0), activation="relu")
    tensor([[2., 2., 2., 2.],
            [2., 2., 2., 2.]])
    """
    if c is None and out is None and beta is None and type(alpha) is float and alpha == 1:
        result = routes.shortcut(False, a, b, bias, activation, out_dtype, schedule)
        if result is not None:
            return result
    if callable(activation):
        return activated_product(activation, *admit(False, a, b, bias, None, alpha, beta, c, out, out_dtype, schedule))
    return routes.product(*admit(False, a, b, bias, activation, alpha, beta, c, out, out_dtype, schedule))


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
    schedule: Schedule | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias)`, as `F.linear`: `x` is `[..., K]`, `weight` `[N, K]` and `bias` `[N]`.

    >>> linear(torch.ones(5, 2, 3), torch.ones(4, 3), activation="gelu").shape
    torch.Size([5, 2, 4])
    """
    result = routes.shortcut(True, x, weight, bias, activation, out_dtype, schedule)
    if result is not None:
        return result
    if callable(activation):
        return activated_product(
            activation, *admit(True, x, weight, bias, None, 1.0, None, None, None, out_dtype, schedule)
        )
    return routes.product(*admit(True, x, weight, bias, activation, 1.0, None, None, None, out_dtype, schedule))
