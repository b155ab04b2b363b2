"""Batch invariance: an order of summation that depends on N and K alone.

On Hopper, wgmma adds an element's K steps in order, whatever the tile's shape and whichever operand is
which. So the order is fixed once the splits of K are, and the planner stays free to choose all the rest by M.
Triton picks its matrix instruction by the tile, so there the tile is fixed as well.
"""

from dataclasses import replace

from gemmsmith.ir.gemm import Gemm
from gemmsmith.planning.schedule import Schedule, ScheduleError

INVARIANT_TILE_K = 64  # Splits end on K tiles, so their depth is part of the order.


def with_fixed_order(asked: Schedule, gemm: Gemm) -> Schedule:
    if asked.reduction == "atomic":
        raise ScheduleError("reduction='atomic' sums in any order, which batch_invariant() forbids")
    if asked.distribution == "stream_k":
        raise ScheduleError("distribution='stream_k' cuts K where M decides, which batch_invariant() forbids")
    splits = 1 if gemm.grouping or gemm.is_quantized else _splits(gemm.n, gemm.k)
    return replace(asked, split_k=asked.split_k or asked.on_chip_splits or splits)


def _splits(n: int, k: int) -> int:
    """Returns the fewest splits that keep enough SMs loading when M is small: each further one slows a large M."""
    splits = 1
    while splits < 8 and -(-n // 64) * splits < 32 and k >= 2 * splits * 512:
        splits *= 2
    return splits
