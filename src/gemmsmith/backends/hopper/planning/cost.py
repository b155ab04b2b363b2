"""Estimates how long a kernel config takes on a grid.

A kernel takes about as long as the slowest of its busiest SM, L2, device memory and the power limit,
plus what nothing overlaps: the launch, the last epilogue and the reduction.
"""

import math
from itertools import compress
from typing import NamedTuple

from gemmsmith.backends.hopper.planning.config import KernelConfig, oriented
from gemmsmith.backends.hopper.planning.rates import RATES, Rates
from gemmsmith.backends.hopper.planning.tile_cost import TileCost, slowest
from gemmsmith.ir.gemm import Gemm, likely_groups
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.grid import Grid
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, SECOND_KERNEL_REDUCTIONS

_PARTIAL_INSTRUCTIONS = 8
_QUANTIZING_INSTRUCTIONS = 12  # Counted, not timed.
_CROWDED_SHARE = 0.75  # Of the SMs.


class GemmStats(NamedTuple):
    """What a Gemm asks of any config."""

    bytes: int
    operand_bytes: tuple[int, int]
    instructions: int  # For each element of the result.
    groups: float  # That are likely not to be empty.

    @staticmethod
    def of(gemm: Gemm) -> "GemmStats":
        tensors, ragged, sides = gemm.tensor_bytes, gemm.ragged, [operand.side for operand in gemm.operands]
        a, b = tensors[0] * sides.count("a"), tensors[1] * sides.count("b")
        instructions = gemm.epilogue.instructions + _QUANTIZING_INSTRUCTIONS * bool(gemm.quantized_outputs)
        instructions += _PARTIAL_INSTRUCTIONS * sum(bool(output.layout.partial) for output in gemm.outputs)
        groups = likely_groups(gemm.batches, getattr(gemm, ragged.axis)) if ragged else 0
        return GemmStats(sum(tensors), (a, b), instructions, groups)


def estimate_us(
    stats: GemmStats, config: KernelConfig, cost: TileCost, grid: Grid, resident: int, gpu: Gpu, rates: Rates = RATES
) -> float:
    """`resident` workers run at once, with an SM to each block."""
    workers = max(1, min(grid.workers, grid.likely_tiles * grid.peers) if config.grouping else grid.workers)
    finish = cost.store + cost.instruction * stats.instructions
    sm, units = _busiest_sm(config, cost, grid, workers, resident, finish, rates)
    total = cost.fixed + slowest(sm, *_shared_limits_us(stats, config, cost, grid, resident / workers, gpu, rates))
    if 2 * workers > resident * config.threads.blocks_per_sm:
        total += rates.late_start
    if (size := config.cluster_blocks) > 2 and workers * size > _CROWDED_SHARE * gpu.sm_count:
        total += rates.crowded_start
    if config.reduction not in SECOND_KERNEL_REDUCTIONS:
        total += finish
    elif config.output_scales:  # A block takes its bundle's chunks one after another.
        total += rates.load_latency * (config.chunks // config.bundles - 1)
    if config.grouping in ("m", "n") and config.multicast_blocks > 1:
        total *= 1 + rates.ragged_multicast
    if config.reduction:
        total += _reduction_us(config, cost, grid, units, rates)
    if True in config.padded:
        copied = compress(stats.operand_bytes, oriented(config.padded, config.swap))
        total += sum(copy_us(nbytes, gpu, rates) for nbytes in copied)
    return total


def _busiest_sm(
    config: KernelConfig, cost: TileCost, grid: Grid, workers: int, resident: int, finish: float, rates: Rates
) -> tuple[float, float]:
    """Returns the busiest SM's time without its last epilogue, and its count of units."""
    if grid.distribution == "stream_k":
        shared_tiles, whole_waves = grid.tiles - grid.whole_tiles, -(-grid.whole_tiles // workers)
        units = whole_waves + -(-shared_tiles // workers)
        steps = (whole_waves * grid.k_steps + -(-shared_tiles * grid.k_steps // workers)) * (1 + rates.stream_step)
    else:
        units = -(-grid.likely_tiles * grid.peers // workers)
        steps = units * -(-grid.k_steps // (grid.peers if config.reduction == "local" else grid.splits))
    waves: float = -(-workers // resident)
    paired = waves > 1 and config.threads.blocks_per_sm == 2
    if paired and config.main_loop == "mixed_input":  # A second block hides the first's latency.
        waves = (waves + 1) // 2 + waves // 2 * rates.mixed_input_crowding
    multiplying = waves * steps * cost.step
    storing = max(0, waves * units - 1) * finish * (rates.paired_share if paired else 1)
    if config.pipeline == "pingpong":
        time = slowest(multiplying, storing / 2) + rates.unhidden_share * storing
    else:
        time = multiplying + storing
    if not paired:
        time += (waves - 1) * (cost.fixed + rates.load_latency)  # Each wave starts with an empty ring.
    return time, waves * units


def copy_us(nbytes: int, gpu: Gpu, rates: Rates = RATES) -> float:
    return rates.copy_launch + 2 * nbytes / gpu.bytes_per_us


def _shared_limits_us(
    stats: GemmStats, config: KernelConfig, cost: TileCost, grid: Grid, sparseness: float, gpu: Gpu, rates: Rates
) -> tuple[float, float, float]:
    """Returns the times that L2, device memory and the power limit would each allow."""
    steps, (a_bytes, b_bytes) = grid.likely_tiles * grid.k_steps * config.multicast_blocks, cost.step_l2_bytes
    asked = a_bytes * _l2_share(grid.tile_columns, config.cluster[1], rates)
    asked += b_bytes * _l2_share(grid.tile_rows, config.cluster[0], rates)
    fetched = stats.bytes + stats.operand_bytes[0] * cost.fetching[0] + stats.operand_bytes[1] * cost.fetching[1]
    if config.grouping:
        fetched += _fetched_again_in_groups(stats, config, grid, rates)
    else:
        fetched += _fetched_again(stats, grid, min(1.0, sparseness * config.threads.blocks_per_sm), gpu, rates)
    if sparseness > 1:
        asked *= sparseness**rates.packing if config.cluster_blocks > 1 else 1
        fetched *= sparseness**rates.sparse_fetch
    return steps * asked / rates.l2_bytes, fetched / gpu.bytes_per_us, steps * cost.step_power * 132 / gpu.sm_count


def _l2_share(readers: int, sharers: int, rates: Rates) -> float:
    share = rates.hot_multicast_share if sharers > 1 else rates.hot_share
    return share + (1 - share) * min(1.0, rates.hot_readers / (readers or 1))


def _fetched_again(stats: GemmStats, grid: Grid, running_share: float, gpu: Gpu, rates: Rates) -> float:
    """Estimates the bytes of the operands that have left L2 when a later tile needs them."""
    (a, b), matrix_tiles = stats.operand_bytes, grid.tile_rows * grid.tile_columns
    if matrix_tiles <= 1 or grid.tiles == 0:
        return 0.0
    patches = matrix_tiles * grid.peers / (grid.workers * running_share)  # Each is about square.
    again = rates.later_waves * (math.sqrt(patches) - 1) * 2 * math.sqrt(a * b) if patches > 1 else 0.0
    if grid.distribution == "stream_k":
        again += rates.stream_reader * (a + b) * (1 - grid.whole_tiles / grid.tiles)
    return again * min(1.0, (a + b) * matrix_tiles / grid.tiles / gpu.l2_bytes)


def _fetched_again_in_groups(stats: GemmStats, config: KernelConfig, grid: Grid, rates: Rates) -> float:
    """Estimates the bytes of weights that the further tiles of a group's ragged rows or columns fetch again."""
    if config.grouping not in ("m", "n"):
        return 0.0
    side = int(config.grouping == "m")
    readers = grid.likely_tiles / max(1, stats.groups * (grid.tile_rows, grid.tile_columns)[side])
    return oriented(stats.operand_bytes, config.swap)[side] * rates.ragged_reader * min(2.0, max(0.0, readers - 1))


def _reduction_us(config: KernelConfig, cost: TileCost, grid: Grid, units: float, rates: Rates) -> float:
    """Estimates the time to sum a tile's splits through global memory."""
    if config.reduction in ON_CHIP_REDUCTIONS and grid.peers == 1:
        return 0.0
    if grid.distribution == "stream_k":
        sharers = -(-grid.workers // max(1, grid.tiles - grid.whole_tiles))
        hops = max(1, sharers - 1 if config.reduction == "linear" else (sharers - 1).bit_length())
        passed = grid.workers * config.multicast_blocks * cost.accumulator_bytes / rates.stream_bytes
        return hops * (rates.stream_hop + cost.accumulator_bytes / rates.sm_stream_bytes) + rates.counter / 2 + passed
    moving = grid.likely_tiles * grid.peers * config.multicast_blocks * cost.accumulator_bytes / rates.workspace_bytes
    if config.reduction in SECOND_KERNEL_REDUCTIONS:
        second = rates.second_kernel + rates.summed_slice * grid.peers
        return second + moving + (config.reduction == "counted") * rates.counter / 2
    hop = cost.accumulator_bytes / config.on_chip_splits / rates.sm_workspace_bytes
    turns = grid.peers - 1 if config.reduction == "serial" else 1
    reads = 1 if config.reduction in ("serial", "atomic") else grid.peers
    return units * turns * (rates.counter + (1 + reads) * hop) + moving / 2
