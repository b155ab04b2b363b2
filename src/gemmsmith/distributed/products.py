"""The two products as functions, each with a `Communicator` of its own."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gemmsmith import Schedule
from gemmsmith.api.epilogues import Activation
from gemmsmith.distributed.agreement import agreement
from gemmsmith.distributed.checks import checked_group
from gemmsmith.distributed.communicator import Communicator
from gemmsmith.distributed.rows import Operand


def all_gather_matmul(
    a_shard: Operand,
    b: Operand,
    group: dist.ProcessGroup | None = None,
    *,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    alpha: float = 1.0,
    out_dtype: torch.dtype | str | None = None,
    schedule: Schedule | None = None,
    return_gathered: bool = False,
    chunks: int | None = None,
    reserved_sms: int | None = None,
    check: bool = True,
) -> Any:
    """`activation(alpha * (a @ b) + bias)`, where `a` is every rank's `a_shard`, joined in the order of the ranks.

    With W ranks, `a_shard` is `[M / W, ..., K]`, this rank's own `b` is `[K, N]` and `bias` `[N]`, and the result is
    `[M, ..., N]`. With `return_gathered` it is `(result, a)`. The epilogue is `matmul`'s, and the settings are
    `Communicator`'s.

        hidden = all_gather_matmul(x_shard, w_up_shard.T, activation="gelu")
    """
    return _communicator(group, a_shard, chunks, reserved_sms, check).all_gather_matmul(
        a_shard, b, bias=bias, activation=activation, alpha=alpha, out_dtype=out_dtype, schedule=schedule,
        return_gathered=return_gathered,
    )  # fmt: skip


def matmul_reduce_scatter(
    a: Operand,
    b_shard: Operand,
    group: dist.ProcessGroup | None = None,
    *,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    alpha: float = 1.0,
    out_dtype: torch.dtype | str | None = None,
    schedule: Schedule | None = None,
    chunks: int | None = None,
    reserved_sms: int | None = None,
    check: bool = True,
) -> Any:
    """This rank's rows of `activation(alpha * total + bias)`, where `total` sums every rank's `a @ b_shard`.

    With W ranks, `a` is `[M, ..., K]` and `b_shard` `[K, N]` for this rank's share K of the inner size, and the result
    is `[M / W, ..., N]`. `bias`, `[N]`, is the same on every rank, and so is its gradient. The epilogue is `matmul`'s,
    and the settings are `Communicator`'s.

        y_shard = matmul_reduce_scatter(hidden, w_down_shard.T, bias=bias)
    """
    return _communicator(group, a, chunks, reserved_sms, check).matmul_reduce_scatter(
        a, b_shard, bias=bias, activation=activation, alpha=alpha, out_dtype=out_dtype, schedule=schedule
    )


def _communicator(group: Any, operand: Any, chunks: Any, reserved_sms: Any, check: Any) -> Communicator:
    group = checked_group(group)
    if torch.compiler.is_compiling():
        return Communicator(group, chunks=chunks, reserved_sms=reserved_sms, check=check)
    try:
        return Communicator(group, chunks=chunks, reserved_sms=reserved_sms, check=check)
    except (TypeError, ValueError):
        with agreement(group, check is not False, "", operand, {}):  # The other ranks are waiting in theirs.
            raise
