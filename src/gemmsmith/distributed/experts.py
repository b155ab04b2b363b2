"""`moe`, with the experts divided among the ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import gemmsmith as gs
from gemmsmith.distributed import checks
from gemmsmith.distributed.agreement import agreement
from gemmsmith.distributed.dispatch import Padded, Routed
from gemmsmith.distributed.epilogue import widened
from gemmsmith.distributed.gradients import Transfer, needs_gradient
from gemmsmith.distributed.rows import Operand, as_rows


@torch.compiler.disable  # type: ignore[untyped-decorator]
def moe(
    x: Operand,
    gate_up: Operand,
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    gate: Callable[[Tensor, Tensor], Tensor] | None = None,
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation_format: str | None = None,
    out_dtype: torch.dtype | str | None = None,
    schedule: gs.Schedule | None = None,
    check: bool = True,
) -> Any:
    """`gemmsmith.moe` of this rank's tokens, where rank r holds the r-th share of the experts and their biases.

    With W ranks and E experts in all, `gate_up` is `[E / W, 2I, H]`, `down` is `[E / W, H, I]`, and the ids run from 0
    to E - 1. With `check`, each rank has its own number of tokens, which go only where they are routed. Without it
    the host never learns the routing: every token goes to every rank, and all ranks must have equally many.

        y = moe(x, gate_up[mine], down[mine], expert_ids, expert_weights)
    """
    group = checks.checked_group(group)
    options: dict[str, Any] = {"gate": gate, "interleaved": interleaved, "activation_format": activation_format}
    options |= {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    with agreement(group, check is not False, "moe", x, {}) as facts:
        checks.check_flag("check", check)
        _check_tokens(x, expert_ids, expert_weights, group)
        checks.check_out_dtype(out_dtype)
        x = checks.autocast(x)
        rows = as_rows("x", x)
        # With no tokens, to check the rest and to learn the result's dtype.
        empty = gs.moe(x[:0], gate_up, down, expert_ids[:0], expert_weights[:0], **options)
        if isinstance(out_dtype, str):
            _quantized(empty, out_dtype)
        facts |= {
            "x's type": rows,
            "gate_up's shape": tuple(gate_up.shape),
            "the result's dtype": empty.dtype,
            "expert_ids' top_k": expert_ids.shape[1],
            "expert_weights' dtype": expert_weights.dtype,
            "interleaved": interleaved,
            "activation_format": activation_format,
            "schedule": schedule,
            "x.requires_grad": needs_gradient(x),
            "expert_weights.requires_grad": needs_gradient(expert_weights),
            "the result's requires_grad": empty.requires_grad and not isinstance(out_dtype, str),
        }
    ids, experts = expert_ids.long(), len(gate_up)
    way = Routed(group, ids, experts) if check else Padded(group)

    def spread(part: Tensor) -> Any:
        if part.dtype.itemsize == 1:  # Few operations know FP8.
            return way.spread(part.view(torch.uint8)).view(part.dtype)
        return Transfer.apply(part, lambda: way.spread(part), way.collect)

    tokens, weights = rows.map(spread).operand(), spread(expert_weights)
    # The ids of other ranks' experts fall out of range, and so count for nothing.
    local_ids = way.spread(ids, -1) - group.rank() * experts
    parts = gs.moe(
        tokens, gate_up, down, local_ids, weights, out_dtype=widened(empty.dtype), schedule=schedule, **options
    )
    total = Transfer.apply(parts, lambda: way.collect(parts), way.spread)
    return _quantized(total, out_dtype) if isinstance(out_dtype, str) else total.to(out_dtype or empty.dtype)


def _quantized(total: Tensor, format: str) -> gs.QuantizedTensor:
    try:
        return gs.quantize(total, format)
    except ValueError as error:
        raise ValueError(f"out_dtype={format!r} cannot hold the result: {error}") from None


def _check_tokens(x: Any, expert_ids: Any, expert_weights: Any, group: dist.ProcessGroup) -> None:
    checks.check_tensor("x", x, group)
    if x.ndim != 2:
        raise ValueError(f"x has shape {tuple(x.shape)} and must be [T, H]")
    for name, tensor in (("expert_ids", expert_ids), ("expert_weights", expert_weights)):
        checks.check_tensor(name, tensor, group, quantized=False)
        if tensor.ndim != 2 or len(tensor) != len(x):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)} and must be [T, top_k], with T = {len(x)}")
