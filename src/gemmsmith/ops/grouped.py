"""`grouped_matmul`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.ops import activated, lists
from gemmsmith.ops.dense import Activation, Operand, any_product
from gemmsmith.ops.quantize import dtype_and_format
from gemmsmith.planning.schedule import Schedule


def grouped_matmul(
    a: Operand | Sequence[Operand],
    b: Operand | Sequence[Operand],
    *,
    offsets: Tensor | None = None,
    bias: Any = None,
    activation: Activation | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    c: Any = None,
    out: Any = None,
    out_dtype: torch.dtype | str | None = None,
    schedule: Schedule | None = None,
) -> Any:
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
    if not is_list(a, offsets):
        return any_product(False, a, b, bias, activation, alpha, beta, c, out, out_dtype, schedule, offsets)
    dtype, format = dtype_and_format(out_dtype, out)
    function, named = activated.function_for(activation, a, b, format), None if callable(activation) else activation
    admitted = lists.admit_lists(a, b, bias, named, alpha, beta, c, out, dtype, schedule)
    return [] if not a else activated.product(function, *admitted, format) if function else lists.product(*admitted)


def is_list(a: Any, offsets: Any) -> bool:
    """Which form a call has."""
    listed = isinstance(a, list | tuple)
    if listed and offsets is not None:
        raise ValueError("offsets cuts tensors into groups, and a is a list of groups already; leave offsets out")
    if not listed and offsets is None:
        raise TypeError(f"a is a {type(a).__name__}; give a list of groups, or a tensor and offsets")
    return listed
