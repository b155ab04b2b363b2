"""Estimates how long a Triton design takes on a grid. The rates are an H100's, scaled by the chip's own peaks."""

from typing import NamedTuple

from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.schedule import SECOND_KERNEL_REDUCTIONS
from gemmsmith.planning.triton.design import Design
from gemmsmith.planning.triton.grid import Grid, blocks_per_sm


class Rates(NamedTuple):
    """Times are microseconds, and rates are for one of them. tools/fit_costs.py fits them."""

    launch: float = 1.5
    peak_share: float = 0.95
    sm_load_bytes: float = 8e4
    pointer_bytes: float = 6e5  # What addressing loads adds to the time of a step.
    expanded_codes: float = 3e4
    load_latency: float = 1.0
    step: float = 0.02
    l2_over_memory: float = 1.9
    memory_share: float = 0.95
    tile: float = 1.2  # Filling and draining the ring.
    descriptor: float = 1.0
    sm_store_bytes: float = 4e4
    flattened_share: float = 0.6  # Of a tile's own costs.
    second_kernel: float = 1.5
    counter: float = 1.5
    workspace_bytes: float = 1.5e6
    sm_workspace_bytes: float = 3e4


RATES = Rates()

_SLOWDOWNS = {"float32": 8, "ocp": 0.6, "fnuz": 0.6, "mx": 0.5}  # Over 16-bit operands.
_UNALIGNED_SLOWDOWN = 4


def _slowest(*times: float) -> float:
    """Limits that are close to each other never overlap perfectly."""
    return float(sum(time**6 for time in times) ** (1 / 6))


def estimate_us(design: Design, grid: Grid, nbytes: int, gpu: Gpu, rates: Rates = RATES) -> float:
    tiling, sms = grid.tiling, gpu.sm_count
    (m, n, _), jobs = design.tile, tiling.likely_tiles * grid.splits
    if design.streams:
        units, steps = tiling.tiles / grid.workers + 1, tiling.tiles * tiling.k_steps / grid.workers
        together = 1
    else:
        units = -(-jobs // min(sms, max(1, grid.workers)))
        steps, together = units * -(-tiling.k_steps // grid.splits), max(1, min(units, blocks_per_sm(design, gpu)))
    own = rates.tile + design.products * m * n * 2 / rates.sm_store_bytes
    own += rates.descriptor * (design.descriptors and not design.flattens)
    # Blocks that share an SM hide each other's waits.
    waiting = (rates.step + rates.load_latency / max(1, design.stages - 1)) / together
    sm = steps * _slowest(_step_us(design, gpu, rates) + rates.step / together, waiting)
    sm += own * (1 + max(0, units / together - 1) * (rates.flattened_share if design.flattens else 1))
    l2 = tiling.likely_tiles * tiling.k_steps * design.operand_bytes / (rates.l2_over_memory * gpu.bytes_per_us)
    total = rates.launch + rates.descriptor * design.flattens
    total += _slowest(sm, l2, nbytes / (gpu.bytes_per_us * rates.memory_share))
    return total + _meeting_us(design, grid, rates) if design.reduction else total


def _step_us(design: Design, gpu: Gpu, rates: Rates) -> float:
    (m, n, k), traffic = design.tile, design.traffic
    rows = n if design.swap else m
    flops = 2 * design.products * m * n * k * _SLOWDOWNS.get(traffic.dtype, 1) * (2 if rows < 64 else 1)
    multiplying = flops * gpu.sm_count / (gpu.flops_per_us * rates.peak_share)
    loading = design.operand_bytes / rates.sm_load_bytes
    for own in traffic.operands:
        access, count = traffic.tensors[own.index], design.tile[own.side] * k
        if access.line_multiple == 1:
            loading += _UNALIGNED_SLOWDOWN * count / rates.sm_load_bytes
        if access.dtype != traffic.dtype and traffic.dtype not in ("ocp", "mx"):
            multiplying += count / rates.expanded_codes * (1 if own.side == design.swap else 2)
    return _slowest(multiplying + (not design.descriptors) * design.operand_bytes / rates.pointer_bytes, loading)


def _meeting_us(design: Design, grid: Grid, rates: Rates) -> float:
    sum_bytes = 4 * design.products * design.tile[0] * design.tile[1]
    hop = sum_bytes / rates.sm_workspace_bytes
    if design.streams:
        sharers = -(-grid.workers // max(1, grid.tiling.tiles - grid.whole_tiles))
        return max(1, sharers - 1 if design.reduction == "linear" else (sharers - 1).bit_length()) * (
            rates.counter + 2 * hop
        )
    traffic = grid.tiling.likely_tiles * grid.splits * sum_bytes / rates.workspace_bytes
    if design.reduction in SECOND_KERNEL_REDUCTIONS:
        return rates.second_kernel + traffic + (design.reduction == "counted") * rates.counter
    turns = grid.splits - 1 if design.reduction == "serial" else 1
    return turns * rates.counter + grid.splits * hop + traffic
