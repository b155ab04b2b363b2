"""Estimates how long a block design takes on a grid.

A kernel takes about as long as the slowest of its busiest SM, L2, device memory and the power limit,
plus what nothing overlaps: the launch, the last epilogue and the reduction. tools/fit_costs.py fits the rates.
"""

import math
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from gemmsmith.formats.table import E2M1
from gemmsmith.planning.extent import Tiling
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.hopper.block import WGMMA_M, Block, oriented
from gemmsmith.planning.hopper.grid import Grid
from gemmsmith.planning.hopper.quantized import SCALED_K
from gemmsmith.planning.hopper.traffic import stored_length
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, SECOND_KERNEL_REDUCTIONS
from gemmsmith.problem import SECTOR_BYTES, Problem, likely_groups


class Rates(NamedTuple):
    """Times are microseconds, and rates are for one of them."""

    launch: float = 0.107
    late_start: float = 0.746
    multicast_block: float = 0.0843
    sm_flops: float = 6.28e6
    sm_shared_bytes: float = 2.65e5
    sm_load_bytes: float = 7.83e4
    load_latency: float = 1.24
    step: float = 0.00695
    narrow_lines: float = 0.405  # Extra cost of lines of 64 bytes rather than 128.
    skewed_lines: float = 0.657  # Extra cost to TMA of a pitch that starts every other line inside a sector,
    cut_lines: float = 1.1  # and of lines that all end at the operand's edge.
    l2_bytes: float = 6.38e6
    hot_share: float = 0.187  # Of bytes that many blocks ask of L2 at once, and of such multicast bytes.
    hot_multicast_share: float = 0.645
    packing: float = 0.463  # How far clusters crowd into a part of the GPU, and so of L2's bandwidth.
    second_reader: float = 0.0254  # Extra cost of bytes that two clusters fetch from device memory.
    later_waves: float = 0.671  # Share of the operands that further waves fetch again,
    stream_reader: float = 0.305  # and that Stream-K's workers do, from being at several depths.
    memory_share: float = 1.0
    contending_l2_bytes: float = 1.42e9  # Hits in L2 slow the misses down.
    sustained_flops: float = 2.19e9
    sustained_l2_bytes: float = 3.24e7
    e2m1_expansion: float = 0.168  # These are for a round of 64 rows by 128 of K, and promotion for each column.
    fp8_expansion: float = 0.136
    promotion: float = 0.000505
    column_scales: float = 2.02  # How much longer promotion takes with them.
    round_latency: float = 0.0872
    exposed_share: float = 0.508  # Of the tensor cores' time, that nothing else overlaps.
    expanded_crowding: float = 0.651
    group_tile: float = 1.5  # Finding a tile among groups.
    ragged_reader: float = 0.0402  # Extra cost of a group's weights for each further tile of its rows.
    ragged_multicast: float = 0.0223  # Extra cost of blocks that keep in step through uneven tiles.
    sm_instructions: float = 1.1e5
    unhidden_share: float = 0.217  # Of an epilogue that runs beside the other team's main loop.
    narrow_store: float = 0.283  # The power of a line's shortness that a store takes longer by.
    tile: float = 0.772
    sm_store_bytes: float = 2.99e4
    direct_store: float = 2.31  # These two are over a store by TMA.
    thread_store: float = 2.02
    cluster_sum: float = 0.417
    cluster_block: float = 0.00856
    sm_exchange_bytes: float = 1.95e4
    second_kernel: float = 2.18
    summed_slice: float = 0.0298
    counter: float = 1.85
    workspace_bytes: float = 1.44e6
    sm_workspace_bytes: float = 3.97e4
    stream_hop: float = 0.628
    sm_stream_bytes: float = 3.65e4
    stream_bytes: float = 5.31e6
    crowding: float = 0.598  # How much of a further wave it costs to put two blocks on some SMs.
    paired_store: float = 0.761  # The share of an epilogue that a second block does not hide.
    copy_launch: float = 1.94


RATES = Rates()

# From a few measurements each, not from the fit.
_FOLD_INSTRUCTIONS = 8
_CODING_INSTRUCTIONS = 12  # Counted, not timed.
_STAGING_TURN = 0.5  # Waiting for a buffer, where further matrices pass through.
_SM_THREAD_LOAD_BYTES = {2: 1.9e4, 4: 1.7e4, 8: 2.6e4, 16: 5e4}  # By the widest aligned access.
_SM_DEQUANTIZED_BYTES = 2e4  # An estimate.
_UNALIGNED_DIRECT = 2  # A direct store is quickest with aligned pairs.
_HOT_READERS = 8  # Clusters that read the same bytes, before those count as hot.
_TIE_BREAK = 0.003  # Where designs are this close, the plainer one wins.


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


class Lines(NamedTuple):
    """What slows TMA down about an operand's lines, whatever the tile."""

    skewed: bool  # The pitch is no multiple of a sector.
    short: bool  # Shorter than a panel.

    @staticmethod
    def of(problem: Problem) -> tuple["Lines", "Lines"]:
        a, b = (
            Lines(own.row_stride * own.dtype.itemsize % SECTOR_BYTES > 0, own.columns * own.dtype.itemsize < 128)
            for own in (problem.a.stored.by_lines, problem.b.stored.by_lines)
        )
        return a, b


class Pace(NamedTuple):
    """What a design costs whatever the problem's size."""

    step: float
    step_flops: int  # Or the 16-bit ones that take as long.
    step_l2_bytes: tuple[float, ...]  # For each operand.
    store: float
    instruction: float  # For each instruction of the epilogue.
    fixed: float
    sum_bytes: int


def _slowest(a: float, b: float, c: float = 0, d: float = 0) -> float:
    """Limits that are close to each other never overlap perfectly."""
    return float((a**8 + b**8 + c**8 + d**8) ** 0.125)


def pace_of(block: Block, lines: tuple[Lines, Lines], rates: Rates = RATES) -> Pace:
    """`lines` are those of the caller's a and b."""
    (m, n, k), splits = block.tile, block.on_chip_splits
    flops, sum_bytes = (1 if block.step == "fp8" else 2) * block.products * m * n * k, 4 * block.products * m * n
    fixed = rates.launch + rates.multicast_block * (block.multicast_blocks - 1)
    if block.reduction in ON_CHIP_REDUCTIONS:
        exchanged = sum_bytes * (splits - 1) / splits
        fixed += rates.cluster_sum + rates.cluster_block * splits + exchanged / rates.sm_exchange_bytes
    step, l2_bytes = _step(block, lines[::-1] if block.swap else lines, flops, rates)
    # A ping-pong team finishes its tile with half of the SM's warps.
    finished = m * n / _finishers(block) * (2 if block.pipeline == "pingpong" else 1)
    store, instruction = _store_us(block, finished, rates), finished / rates.sm_instructions
    return Pace(step, flops, l2_bytes, store, instruction, fixed, sum_bytes)


def _finishers(block: Block) -> int:
    """How many splits share the epilogue of a tile."""
    return min(block.on_chip_splits, block.bundles) if block.output_scales else block.on_chip_splits


def _step(block: Block, lines: Sequence[Lines], flops: int, rates: Rates) -> tuple[float, tuple[float, ...]]:
    """The time of one K step, and the bytes that it asks of L2."""
    (m, n, k), warp_n, shared = block.tile, block.warp_tile[1], block.shared
    loading, l2_bytes = 0.0, []
    for side, (operand, own) in enumerate(zip(block.tensors, lines, strict=False)):
        rows, length = block.loaded_tile[side], stored_length(operand, k)
        count, length = (rows, length) if operand.row_major else (length, rows)
        nbytes = count * -(-length * operand.dtype.itemsize // operand.span) * operand.span / block.cluster[1 - side]
        nbytes *= 1 + rates.narrow_lines * (128 / operand.span - 1)
        if operand.access == "tma":  # Each sharer's TMA works only on its own share.
            skewed, cut = own.skewed and not block.padded[side], own.short and not operand.row_major
            rate = rates.sm_load_bytes / (1 + rates.skewed_lines * skewed + rates.cut_lines * cut)
        else:
            dequantized = operand.access == "dequantized"
            rate = _SM_DEQUANTIZED_BYTES if dequantized else _SM_THREAD_LOAD_BYTES[operand.vector_bytes]
        loading += nbytes / rate
        l2_bytes.append(nbytes)
    a, b = (stored_length(operand, k) * operand.dtype.itemsize for operand in block.tensors[:2])
    wgmma_bytes = block.products * m // WGMMA_M * (n // warp_n) * (WGMMA_M * a + warp_n * b)
    multiplying = max(flops / rates.sm_flops, (wgmma_bytes + shared.stage_bytes) / rates.sm_shared_bytes)
    if block.step != "plain":
        multiplying = _quantized_us(block, multiplying, rates)
    step = rates.step + _slowest(multiplying, loading, rates.load_latency / (shared.stages - block.prefetch_gap))
    return step * (1 + _TIE_BREAK * (block.swap + 4 * (block.pipeline == "pingpong"))), tuple(l2_bytes)


def _quantized_us(block: Block, multiplying: float, rates: Rates) -> float:
    """Each warpgroup expands, multiplies and scales in turn, and the others hide only a part of that."""
    (m, n, k), (row_scales, column_scales) = block.tile, block.scales
    if block.step == "fp8":
        each_column = column_scales is not None and math.gcd(column_scales.span, block.warp_tile[1]) < 64
        beside = rates.promotion * n * (rates.column_scales if each_column else 1)
    else:
        beside = rates.e2m1_expansion if block.tensors[0].dtype == E2M1 else rates.fp8_expansion
        beside += rates.promotion * n * (row_scales is not None and row_scales.dtype.is_floating_point)
    rounds = block.products * m // WGMMA_M * k // SCALED_K
    beside = rounds * (beside + rates.round_latency / block.consumers)
    return _slowest(multiplying, beside + rates.exposed_share * multiplying)


def _store_us(block: Block, finished: float, rates: Rates) -> float:
    """Moving the epilogue's matrices, for this many elements of a tile."""
    tensors, splits, moved = block.tensors[1 + block.products :], _finishers(block), 0.0
    for tensor in tensors:
        if tensor.access == "direct":
            moved += tensor.dtype.itemsize * rates.direct_store * (_UNALIGNED_DIRECT if tensor.vector_bytes < 4 else 1)
        elif tensor.access == "coded":
            moved += rates.direct_store
        elif tensor.access in ("tma", "threads"):
            slowdown = rates.thread_store if tensor.access == "threads" else 1
            moved += tensor.dtype.itemsize * slowdown * (128 / tensor.span) ** rates.narrow_store
    store = rates.tile + rates.group_tile * bool(block.grouping)
    store += finished * moved / rates.sm_store_bytes
    if any(tensor.access == "tma" for tensor in tensors[:-1]):
        store += _STAGING_TURN * max(0, block.chunks / splits / block.shared.staging_buffers - 1)
    return store


def least_us(
    load: Load, tiling: Tiling, block: Block, pace: Pace, resident: int, gpu: Gpu, rates: Rates = RATES
) -> float:
    """A quick lower bound of `estimate_us`, on any grid of these tiles that runs at most `resident` workers at once."""
    tiles, ends = tiling.likely_tiles, pace.fixed
    if block.reduction is None and block.threads.blocks_per_sm == 1:
        steps: float = -(-tiles // resident) * tiling.k_steps
    else:
        steps = tiles * tiling.k_steps / (resident * block.on_chip_splits)
        steps *= min(1, (1 + rates.expanded_crowding) / 2) if block.step == "expanded" else 1
    if block.reduction in SECOND_KERNEL_REDUCTIONS:
        ends += rates.second_kernel
    else:
        ends += pace.store + pace.instruction * load.instructions
    if True in block.padded:
        ends += _copies_us(load, block, gpu, rates)
    return ends + _slowest(steps * pace.step, load.bytes / (gpu.bytes_per_us * rates.memory_share))


def estimate_us(
    load: Load, block: Block, pace: Pace, grid: Grid, resident: int, gpu: Gpu, rates: Rates = RATES
) -> float:
    """`resident` workers run at once."""
    workers = max(1, min(grid.workers, grid.likely_tiles * grid.parties) if block.grouping else grid.workers)
    finish = pace.store + pace.instruction * load.instructions
    if grid.distribution == "stream_k":
        shared_tiles = grid.tiles - grid.whole_tiles
        units = -(-grid.whole_tiles // workers) + -(-shared_tiles // workers)
        steps = -(-grid.whole_tiles // workers) * grid.k_steps + -(-shared_tiles * grid.k_steps // workers)
    else:
        units = -(-grid.likely_tiles * grid.parties // workers)
        steps = units * -(-grid.k_steps // (grid.parties if block.reduction == "local" else grid.splits))
    waves: float = -(-workers // resident)
    if block.threads.blocks_per_sm == 2 and block.step == "expanded":  # A second block hides the first's latency.
        waves = (waves + 1) // 2 + waves // 2 * rates.expanded_crowding
    elif block.threads.blocks_per_sm == 2 and waves == 2:
        waves = 1 + rates.crowding + (1 - rates.crowding) * (workers - resident) / resident
    multiplying, storing = waves * steps * pace.step, max(0, waves * units - 1) * finish
    if block.threads.blocks_per_sm == 2 and waves > 1:
        storing *= rates.paired_store
    sm = multiplying + storing
    if block.pipeline == "pingpong":
        sm = _slowest(multiplying, storing / 2) + rates.unhidden_share * storing
    if block.threads.blocks_per_sm == 1:
        sm += (waves - 1) * (pace.fixed + rates.load_latency)  # Each wave starts with an empty ring.

    # Blocks that find no room beside the previous kernel's start late, and cannot prefetch.
    total = pace.fixed + rates.late_start * (2 * workers > resident * block.threads.blocks_per_sm)
    total += _slowest(sm, *_shared_limits_us(load, block, pace, grid, resident / workers, gpu, rates))
    if block.reduction not in SECOND_KERNEL_REDUCTIONS:
        total += finish
    elif block.output_scales:  # A block takes its bundle's chunks one after another.
        total += rates.load_latency * (block.chunks // block.bundles - 1)
    if block.grouping in ("m", "n") and block.multicast_blocks > 1:
        total *= 1 + rates.ragged_multicast
    if block.reduction:
        total += _meeting_us(block, pace, grid, waves * units, rates)
    return total + _copies_us(load, block, gpu, rates) if True in block.padded else total


def _copies_us(load: Load, block: Block, gpu: Gpu, rates: Rates) -> float:
    copied = compress(load.operand_bytes, oriented(block.padded, block.swap))
    return sum(rates.copy_launch + 2 * nbytes / gpu.bytes_per_us for nbytes in copied)


def _shared_limits_us(
    load: Load, block: Block, pace: Pace, grid: Grid, sparseness: float, gpu: Gpu, rates: Rates
) -> tuple[float, float, float]:
    """The times that L2, device memory and the power limit would each allow."""
    steps = grid.likely_tiles * grid.k_steps * block.multicast_blocks
    readers, l2_bytes = (grid.tile_columns, grid.tile_rows), steps * sum(pace.step_l2_bytes)
    asked, fetched = 0.0, float(load.bytes)
    for step_bytes, whole_bytes, count, sharers, other_axis, own_tiles in zip(
        pace.step_l2_bytes,
        oriented(load.operand_bytes, block.swap),
        readers,
        block.cluster[::-1],
        "nm",
        readers[::-1],
        strict=True,
    ):
        share = rates.hot_multicast_share if sharers > 1 else rates.hot_share
        asked += steps * step_bytes * (share + (1 - share) * min(1.0, _HOT_READERS / max(1, count)))
        if block.grouping == other_axis:
            fetched += (
                whole_bytes
                * rates.ragged_reader
                * min(2.0, max(0.0, grid.likely_tiles / max(1, load.groups * own_tiles) - 1))
            )
        elif count > 1:
            fetched += whole_bytes * rates.second_reader
    if not block.grouping:
        fetched += _fetched_again(load, grid, max(1.0, 1 / (sparseness * block.threads.blocks_per_sm)), gpu, rates)
    if block.cluster_blocks > 1:
        asked *= max(1.0, sparseness) ** rates.packing
    return (
        asked / rates.l2_bytes,
        fetched / (gpu.bytes_per_us * rates.memory_share) + l2_bytes / rates.contending_l2_bytes,
        steps * pace.step_flops / rates.sustained_flops * 132 / gpu.sm_count + l2_bytes / rates.sustained_l2_bytes,
    )


def _fetched_again(load: Load, grid: Grid, rounds: float, gpu: Gpu, rates: Rates) -> float:
    """Bytes of the operands that have left L2 when a later tile needs them. The workers run in `rounds`."""
    (a, b), matrix_tiles = load.operand_bytes, grid.tile_rows * grid.tile_columns
    if matrix_tiles <= 1:
        return 0.0
    patches = matrix_tiles * grid.parties * rounds / grid.workers  # Each is about square.
    again = rates.later_waves * max(0.0, math.sqrt(patches) - 1) * 2 * math.sqrt(a * b)
    if grid.distribution == "stream_k":
        again += rates.stream_reader * (a + b) * (1 - grid.whole_tiles / grid.tiles)
    return again * min(1.0, (a + b) * matrix_tiles / grid.tiles / gpu.l2_bytes)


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
