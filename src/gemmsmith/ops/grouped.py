"""`grouped_matmul`."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from gemmsmith.ops import lists, routes
from gemmsmith.ops.admission import admit
from gemmsmith.ops.dense import Activation
from gemmsmith.ops.fuse import activated_list, activated_product
from gemmsmith.planning.schedule import Schedule


@overload
def grouped_matmul(
    a: Tensor, b: Tensor, *, offsets: Tensor, bias: Tensor | None = None, activation: Activation | None = None,
    alpha: float = 1.0, beta: float | None = None, c: Tensor | None = None, out: Tensor | None = None,
    out_dtype: torch.dtype | None = None, schedule: Schedule | None = None,
) -> Tensor: ...  # fmt: skip
@overload
def grouped_matmul(
    a: Sequence[Tensor], b: Sequence[Tensor], *, offsets: None = None, bias: Sequence[Tensor] | None = None,
    activation: Activation | None = None, alpha: float = 1.0, beta: float | None = None,
    c: Sequence[Tensor] | None = None, out: Sequence[Tensor] | None = None, out_dtype: torch.dtype | None = None,
    schedule: Schedule | None = None,
) -> list[Tensor]: ...  # fmt: skip
def grouped_matmul(
    a: Any,
    b: Any,
    *,
    offsets: Tensor | None = None,
    bias: Any = None,
    activation: Activation | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    c: Any = None,
    out: Any = None,
    out_dtype: torch.dtype | None = None,
    schedule: Schedule | None = None,
) -> Tensor | list[Tensor]:
    """Many products in one launch, each as by `matmul`.

    | `a`                | `b`                | result             |
    |--------------------|--------------------|--------------------|
    | list of `[Mi, Ki]` | list of `[Ki, Ni]` | list of `[Mi, Ni]` |
    | `[T, K]`           | `[G, K, N]`        | `[T, N]`           |
    | `[M, T]`           | `[T, N]`           | `[G, M, N]`        |

    With lists, `bias`, `c` and `out` are lists too. Otherwise `offsets`, `[G]` in int32 or int64, holds the
    cumulative end of each group along T, and `bias` is `[G, N]`. The product is zero for an empty group, and
    past the last offset, where there is no bias either. The rest of the epilogue still applies.

    >>> x, experts = torch.ones(4, 2), torch.stack([torch.full((2, 1), 1.0), torch.full((2, 1), 5.0)])
    >>> grouped_matmul(x, experts, offsets=torch.tensor([1, 3])).flatten()
    tensor([ 2., 10., 10.,  0.])
    """
    function = activation if callable(activation) else None
    rest = bias, None if function else activation, alpha, beta, c, out, out_dtype, schedule
    if is_list(a, offsets):
        listed = lists.admit_lists(a, b, *rest)
        if not a:
            return []
        return activated_list(function, *listed) if function else lists.product(*listed)
    admitted = admit(False, a, b, *rest, offsets=offsets)
    return activated_product(function, *admitted) if function else routes.product(*admitted)


def is_list(a: Any, offsets: Any) -> bool:
    """Which form a call has."""
    listed = isinstance(a, list | tuple)
    if listed and offsets is not None:
        raise ValueError("offsets cuts tensors into groups, and a is a list of groups already; leave offsets out")
    if not listed and offsets is None:
        raise TypeError(f"a is a {type(a).__name__}; give a list of groups, or a tensor and offsets")
    return listed
