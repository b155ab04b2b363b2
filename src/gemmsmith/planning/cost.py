"""Estimates how long a block design takes on a grid.

A kernel takes about as long as the slowest of its busiest SM, L2, device memory and the power limit,
plus what nothing overlaps: the launch, the last epilogue and the reduction. tools/fit_costs.py fits the rates.
"""

from typing import NamedTuple

from gemmsmith.planning.block import SECOND_KERNEL_REDUCTIONS, WGMMA_M, Block
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.grid import Extent, Grid
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS
from gemmsmith.problem import Problem


class Rates(NamedTuple):
    """Times are microseconds, and rates are for one of them."""

    launch: float = 0.0976
    late_start: float = 0.0814  # Where a block leaves no room for one of the next kernel.
    sm_flops: float = 6.22e6
    sm_shared_bytes: float = 4.66e5
    sm_load_bytes: float = 1.80e5
    load_latency: float = 0.73
    step: float = 0.0274
    narrow_lines: float = 0.665  # Extra cost of lines of 64 bytes rather than 128.
    l2_bytes: float = 6.75e6
    memory_share: float = 0.896
    sustained_flops: float = 9.21e8
    sustained_l2_bytes: float = 1.18e8
    tile: float = 1.1
    sm_store_bytes: float = 2.16e5
    direct_store: float = 9.51  # These two are over a store by TMA.
    thread_store: float = 4.66
    cluster_sum: float = 0.192
    cluster_block: float = 0.039
    sm_exchange_bytes: float = 3.06e4
    second_kernel: float = 2.02
    counter: float = 2.45
    workspace_bytes: float = 3.00e6
    sm_workspace_bytes: float = 1.32e5
    crowding: float = 0.285  # How much of a further wave it costs to put two blocks on some SMs.


RATES = Rates()

# From a few measurements each, not from the fit.
_SM_INSTRUCTIONS = 1.6e5
_SM_THREAD_LOAD_BYTES = {2: 9e3, 4: 1.6e4, 8: 2.8e4, 16: 4e4}  # By the widest aligned access.
_COPY_LAUNCH, _COPY_SHARE = 3.0, 0.45


class Load(NamedTuple):
    """What a problem asks of any design."""

    bytes: int
    operand_bytes: tuple[int, int]
    instructions: int  # For each element of the result.

    @staticmethod
    def of(problem: Problem) -> "Load":
        operands = problem.a.bytes(problem.batch), problem.b.bytes(problem.batch)
        return Load(problem.bytes, operands, problem.epilogue.instructions)


class Pace(NamedTuple):
    """What a design costs whatever the problem's size."""

    step: float
    step_flops: int
    step_l2_bytes: float
    store: float
    instruction: float  # For each instruction of the epilogue.
    fixed: float
    sum_bytes: int


def _slowest(a: float, b: float, c: float, d: float) -> float:
    """Limits that are close to each other never overlap perfectly."""
    return float((a**8 + b**8 + c**8 + d**8) ** 0.125)


def pace_of(block: Block, rates: Rates = RATES) -> Pace:
    (m, n, k), warp_n, shared = block.tile, block.warp_tile[1], block.shared
    loading = l2_bytes = 0.0
    for operand, rows, sharers in zip(block.tensors, block.loaded_tile, reversed(block.cluster), strict=False):
        nbytes = 2 * rows * k * (1 + rates.narrow_lines * (128 / operand.span - 1))
        loading += nbytes / (
            rates.sm_load_bytes if operand.access == "tma" else _SM_THREAD_LOAD_BYTES[operand.vector_bytes]
        )
        l2_bytes += nbytes / sharers
    flops = 2 * block.products * m * n * k
    wgmma_bytes = block.products * m // WGMMA_M * (n // warp_n) * (WGMMA_M + warp_n) * k * 2
    latency = rates.load_latency / (shared.stages - block.prefetch_gap)
    reading = (wgmma_bytes + shared.stage_bytes) / rates.sm_shared_bytes
    step = rates.step + _slowest(flops / rates.sm_flops, reading, loading, latency)

    elements, splits = m * n / block.on_chip_splits, block.on_chip_splits
    slowdown = {"tma": 1.0, "direct": rates.direct_store, "threads": rates.thread_store}
    moved = sum(
        tensor.dtype.itemsize * slowdown.get(tensor.access, 0.0) for tensor in block.tensors[1 + block.products :]
    )
    fixed = rates.launch + rates.late_start * (block.threads.blocks_per_sm == 1)
    if block.reduction in ON_CHIP_REDUCTIONS:
        fixed += (
            rates.cluster_sum
            + rates.cluster_block * splits
            + 4 * block.products * elements * (splits - 1) / rates.sm_exchange_bytes
        )
    store = rates.tile + elements * moved / rates.sm_store_bytes
    return Pace(step, flops, l2_bytes, store, elements / _SM_INSTRUCTIONS, fixed, 4 * block.products * m * n)


def least_us(extent: Extent, block: Block, pace: Pace, resident: int) -> float:
    """A quick lower bound: every SM equally busy, with nothing but K steps."""
    (m, n, k), (cluster_m, cluster_n) = block.tile, block.cluster
    tiles = extent.batches * -(-extent.m // (m * cluster_m)) * -(-extent.n // (n * cluster_n))
    return pace.fixed + tiles * -(-extent.k // k) * pace.step / (max(1, resident) * block.on_chip_splits)


def estimate_us(
    load: Load, block: Block, pace: Pace, grid: Grid, resident: int, gpu: Gpu, rates: Rates = RATES
) -> float:
    """`resident` workers run at once."""
    workers, finish = max(1, grid.workers), pace.store + pace.instruction * load.instructions
    if grid.distribution == "stream_k":
        shared_tiles = grid.tiles - grid.whole_tiles
        units = -(-grid.whole_tiles // workers) + -(-shared_tiles // workers)
        steps = -(-grid.whole_tiles // workers) * grid.k_steps + -(-shared_tiles * grid.k_steps // workers)
    else:
        units = -(-grid.tiles * grid.parties // workers)
        steps = units * -(-grid.k_steps // (grid.parties if block.reduction == "local" else grid.splits))
    waves: float = -(-workers // resident)
    if waves == 2 and block.threads.blocks_per_sm == 2:
        waves = 1 + rates.crowding + (1 - rates.crowding) * (workers - resident) / resident
    multiplying, storing = waves * steps * pace.step, max(0, waves * units - 1) * finish
    sm = _slowest(multiplying, storing, 0, 0) if block.pipeline == "pingpong" else multiplying + storing

    all_steps = grid.tiles * grid.k_steps * block.multicast_blocks
    l2_bytes = all_steps * pace.step_l2_bytes
    power = (
        all_steps * pace.step_flops / rates.sustained_flops * 132 / gpu.sm_count + l2_bytes / rates.sustained_l2_bytes
    )
    memory = load.bytes / (gpu.bytes_per_us * rates.memory_share)
    total = pace.fixed + _slowest(sm, l2_bytes / rates.l2_bytes, memory, power)
    if block.reduction not in SECOND_KERNEL_REDUCTIONS:
        total += finish
    if block.reduction:
        total += _meeting_us(block, pace, grid, waves * units, rates)
    if True in block.padded:
        copied = [
            nbytes
            for nbytes, padded in zip(load.operand_bytes, block.padded[:: -1 if block.swap else 1], strict=True)
            if padded
        ]
        total += sum(_COPY_LAUNCH + 2 * nbytes / (gpu.bytes_per_us * _COPY_SHARE) for nbytes in copied)
    return total


def _meeting_us(block: Block, pace: Pace, grid: Grid, units: float, rates: Rates) -> float:
    """What it costs to bring partial sums together through global memory."""
    if block.reduction in ON_CHIP_REDUCTIONS and grid.parties == 1:
        return 0.0
    hop = pace.sum_bytes / block.on_chip_splits / rates.sm_workspace_bytes
    if grid.distribution == "stream_k":
        sharers = -(-grid.workers // max(1, grid.tiles - grid.whole_tiles))
        hops = max(1, sharers - 1 if block.reduction == "linear" else (sharers - 1).bit_length())
        return hops * (rates.counter + 2 * hop) + rates.counter / 2
    traffic = grid.tiles * grid.parties * block.multicast_blocks * pace.sum_bytes / rates.workspace_bytes
    if block.reduction in SECOND_KERNEL_REDUCTIONS:
        trips = 1 + grid.parties / 48
        return rates.second_kernel * trips + traffic + units * hop + (block.reduction == "counted") * rates.counter / 2
    turns = grid.parties - 1 if block.reduction == "serial" else 1
    reads = 1 if block.reduction in ("serial", "atomic") else grid.parties
    return units * turns * (rates.counter + (1 + reads) * hop) + traffic / 2
