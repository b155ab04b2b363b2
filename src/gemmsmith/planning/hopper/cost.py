"""Estimates how long a block design takes on a grid.

A kernel takes about as long as the slowest of its busiest SM, L2, device memory and the power limit,
plus what nothing overlaps: the launch, the last epilogue and the reduction.
"""

import math
from itertools import compress
from typing import NamedTuple

from gemmsmith.ir.gemm import Problem, likely_groups
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.hopper.block import Block, oriented
from gemmsmith.planning.hopper.grid import Grid
from gemmsmith.planning.hopper.pace import Pace, slowest
from gemmsmith.planning.hopper.rates import RATES, Rates
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, SECOND_KERNEL_REDUCTIONS

_FOLD_INSTRUCTIONS = 8
_CODING_INSTRUCTIONS = 12  # Counted, not timed.
_CROWDED_SHARE = 0.75  # Of the SMs.


class Load(NamedTuple):
    """What a problem asks of any design."""

    bytes: int
    operand_bytes: tuple[int, int]
    instructions: int  # For each element of the result.
    groups: float  # That are likely not to be empty.

    @staticmethod
    def of(problem: Problem) -> "Load":
        tensors, ragged = problem.tensor_bytes, problem.ragged
        a, b = (nbytes * problem.operand_names.count(name) for name, nbytes in zip("ab", tensors, strict=False))
        instructions = problem.epilogue.instructions + _CODING_INSTRUCTIONS * bool(problem.coded)
        instructions += _FOLD_INSTRUCTIONS * sum(bool(output.fold) for output in problem.outputs)
        groups = likely_groups(problem.batches, getattr(problem, ragged.axis)) if ragged else 0
        return Load(sum(tensors), (a, b), instructions, groups)


def estimate_us(
    load: Load, block: Block, pace: Pace, grid: Grid, resident: int, gpu: Gpu, rates: Rates = RATES
) -> float:
    """`resident` workers run at once, with an SM to each block."""
    workers = max(1, min(grid.workers, grid.likely_tiles * grid.parties) if block.grouping else grid.workers)
    finish = pace.store + pace.instruction * load.instructions
    sm, units = _busiest_sm(block, pace, grid, workers, resident, finish, rates)
    total = pace.fixed + slowest(sm, *_shared_limits_us(load, block, pace, grid, resident / workers, gpu, rates))
    if 2 * workers > resident * block.threads.blocks_per_sm:
        total += rates.late_start
    if (size := block.cluster_blocks) > 2 and workers * size > _CROWDED_SHARE * gpu.sm_count:
        total += rates.crowded_start
    if block.reduction not in SECOND_KERNEL_REDUCTIONS:
        total += finish
    elif block.output_scales:  # A block takes its bundle's chunks one after another.
        total += rates.load_latency * (block.chunks // block.bundles - 1)
    if block.grouping in ("m", "n") and block.multicast_blocks > 1:
        total *= 1 + rates.ragged_multicast
    if block.reduction:
        total += _meeting_us(block, pace, grid, units, rates)
    if True in block.padded:
        copied = compress(load.operand_bytes, oriented(block.padded, block.swap))
        total += sum(copy_us(nbytes, gpu, rates) for nbytes in copied)
    return total


def _busiest_sm(
    block: Block, pace: Pace, grid: Grid, workers: int, resident: int, finish: float, rates: Rates
) -> tuple[float, float]:
    """Its time but for the last epilogue, and its count of units."""
    if grid.distribution == "stream_k":
        shared_tiles, whole_waves = grid.tiles - grid.whole_tiles, -(-grid.whole_tiles // workers)
        units = whole_waves + -(-shared_tiles // workers)
        steps = (whole_waves * grid.k_steps + -(-shared_tiles * grid.k_steps // workers)) * (1 + rates.stream_step)
    else:
        units = -(-grid.likely_tiles * grid.parties // workers)
        steps = units * -(-grid.k_steps // (grid.parties if block.reduction == "local" else grid.splits))
    waves: float = -(-workers // resident)
    paired = waves > 1 and block.threads.blocks_per_sm == 2
    if paired and block.step == "expanded":  # A second block hides the first's latency.
        waves = (waves + 1) // 2 + waves // 2 * rates.expanded_crowding
    multiplying = waves * steps * pace.step
    storing = max(0, waves * units - 1) * finish * (rates.paired_share if paired else 1)
    if block.pipeline == "pingpong":
        time = slowest(multiplying, storing / 2) + rates.unhidden_share * storing
    else:
        time = multiplying + storing
    if not paired:
        time += (waves - 1) * (pace.fixed + rates.load_latency)  # Each wave starts with an empty ring.
    return time, waves * units


def copy_us(nbytes: int, gpu: Gpu, rates: Rates = RATES) -> float:
    return rates.copy_launch + 2 * nbytes / gpu.bytes_per_us


def _shared_limits_us(
    load: Load, block: Block, pace: Pace, grid: Grid, sparseness: float, gpu: Gpu, rates: Rates
) -> tuple[float, float, float]:
    """The times that L2, device memory and the power limit would each allow."""
    steps, (a_bytes, b_bytes) = grid.likely_tiles * grid.k_steps * block.multicast_blocks, pace.step_l2_bytes
    asked = a_bytes * _l2_share(grid.tile_columns, block.cluster[1], rates)
    asked += b_bytes * _l2_share(grid.tile_rows, block.cluster[0], rates)
    fetched = load.bytes + load.operand_bytes[0] * pace.fetching[0] + load.operand_bytes[1] * pace.fetching[1]
    if block.grouping:
        fetched += _fetched_again_in_groups(load, block, grid, rates)
    else:
        fetched += _fetched_again(load, grid, min(1.0, sparseness * block.threads.blocks_per_sm), gpu, rates)
    if sparseness > 1:
        asked *= sparseness**rates.packing if block.cluster_blocks > 1 else 1
        fetched *= sparseness**rates.sparse_fetch
    return steps * asked / rates.l2_bytes, fetched / gpu.bytes_per_us, steps * pace.step_power * 132 / gpu.sm_count


def _l2_share(readers: int, sharers: int, rates: Rates) -> float:
    share = rates.hot_multicast_share if sharers > 1 else rates.hot_share
    return share + (1 - share) * min(1.0, rates.hot_readers / (readers or 1))


def _fetched_again(load: Load, grid: Grid, running_share: float, gpu: Gpu, rates: Rates) -> float:
    """Bytes of the operands that have left L2 when a later tile needs them."""
    (a, b), matrix_tiles = load.operand_bytes, grid.tile_rows * grid.tile_columns
    if matrix_tiles <= 1 or grid.tiles == 0:
        return 0.0
    patches = matrix_tiles * grid.parties / (grid.workers * running_share)  # Each is about square.
    again = rates.later_waves * (math.sqrt(patches) - 1) * 2 * math.sqrt(a * b) if patches > 1 else 0.0
    if grid.distribution == "stream_k":
        again += rates.stream_reader * (a + b) * (1 - grid.whole_tiles / grid.tiles)
    return again * min(1.0, (a + b) * matrix_tiles / grid.tiles / gpu.l2_bytes)


def _fetched_again_in_groups(load: Load, block: Block, grid: Grid, rates: Rates) -> float:
    """Of the weights, by the further tiles of a group's ragged rows or columns."""
    if block.grouping not in ("m", "n"):
        return 0.0
    side = int(block.grouping == "m")
    readers = grid.likely_tiles / max(1, load.groups * (grid.tile_rows, grid.tile_columns)[side])
    return oriented(load.operand_bytes, block.swap)[side] * rates.ragged_reader * min(2.0, max(0.0, readers - 1))


def _meeting_us(block: Block, pace: Pace, grid: Grid, units: float, rates: Rates) -> float:
    """What it costs to bring partial sums together through global memory."""
    if block.reduction in ON_CHIP_REDUCTIONS and grid.parties == 1:
        return 0.0
    if grid.distribution == "stream_k":
        sharers = -(-grid.workers // max(1, grid.tiles - grid.whole_tiles))
        hops = max(1, sharers - 1 if block.reduction == "linear" else (sharers - 1).bit_length())
        passed = grid.workers * block.multicast_blocks * pace.sum_bytes / rates.stream_bytes
        return hops * (rates.stream_hop + pace.sum_bytes / rates.sm_stream_bytes) + rates.counter / 2 + passed
    traffic = grid.likely_tiles * grid.parties * block.multicast_blocks * pace.sum_bytes / rates.workspace_bytes
    if block.reduction in SECOND_KERNEL_REDUCTIONS:
        second = rates.second_kernel + rates.summed_slice * grid.parties
        return second + traffic + (block.reduction == "counted") * rates.counter / 2
    hop = pace.sum_bytes / block.on_chip_splits / rates.sm_workspace_bytes
    turns = grid.parties - 1 if block.reduction == "serial" else 1
    reads = 1 if block.reduction in ("serial", "atomic") else grid.parties
    return units * turns * (rates.counter + (1 + reads) * hop) + traffic / 2
