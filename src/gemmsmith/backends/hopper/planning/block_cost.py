"""What one block's tile costs, whatever the Gemm's size and whatever cluster the block is in."""

import math
from typing import NamedTuple

import torch

from gemmsmith.backends.hopper.planning.config import WGMMA_M, KernelConfig
from gemmsmith.backends.hopper.planning.quantized import SCALED_K
from gemmsmith.backends.hopper.planning.rates import Rates, slowest
from gemmsmith.backends.hopper.planning.traffic import LINE_BYTES, Lines
from gemmsmith.backends.hopper.planning.traits import stored_length
from gemmsmith.formats.table import E2M1
from gemmsmith.planning.elementwise import Numbers

# From a few measurements each, not from the fit.
_SM_THREAD_LOAD_BYTES = {2: 1.9e4, 4: 1.7e4, 8: 2.6e4, 16: 5e4}  # By the widest aligned access.
_SM_DEQUANTIZED_BYTES = 2e4  # An estimate.
_UNALIGNED_DIRECT = 2  # A direct store is quickest with aligned pairs.
_TIE_BREAK = 0.003  # Where configs are this close, the plainer one wins, which more products then share.


class OperandCost(NamedTuple):
    """What a stage of one operand costs a block that loads all of it."""

    loading: Numbers
    l2_bytes: Numbers
    run_bytes: Numbers  # How much of a line the block reads at a time.
    runs_across: Numbers  # Whether the next block of a cluster reads on from there.
    copied: Numbers


class BlockCost(NamedTuple):
    """It is in the caller's coordinates, and times are for one K step."""

    m: Numbers
    n: Numbers
    k: Numbers
    multiplying: Numbers
    staging: Numbers  # What loading takes besides its bytes.
    latency: Numbers  # That the ring does not hide.
    slowdown: Numbers
    starting: Numbers
    flops: Numbers  # FP8 operations count as the 16-bit ones that take as long.
    accumulator_bytes: Numbers
    storing: Numbers  # The whole tile, through one SM.
    buffer_turns: Numbers  # How often the staging buffers fill, if an input matrix waits for them.
    bundle_chunks: Numbers
    bundles: Numbers
    warpgroups: Numbers  # That hold one tile.
    teams: Numbers  # That take tiles in turn.
    blocks_per_sm: Numbers
    a: OperandCost
    b: OperandCost


def block_cost_of(config: KernelConfig, lines: tuple[Lines, Lines], rates: Rates) -> BlockCost:
    """`lines` are those of the caller's a and b."""
    (m, n, k), shared, teams = config.tile, config.shared, 2 if config.pipeline == "pingpong" else 1
    flops = (1 if config.main_loop == "fp8" else 2) * config.products * m * n * k
    oddities = (teams > 1) + sum(n % width > 0 for width in (16, 32, 64) if n > width or n & (n - 1))
    slowdown = 1 + rates.swapped * config.swap + rates.thread_loads * (config.load == "threads")
    staging = (rates.scaled_stage if any(config.scales) else rates.fp8_stage) * (config.main_loop == "fp8")
    waits_for_buffers = any(tensor.access == "tma" for tensor in config.tensors[1 + config.products : -1])
    return BlockCost(
        m=n if config.swap else m,
        n=m if config.swap else n,
        k=k,
        multiplying=_multiplying_us(config, flops, config.consumers // teams, rates),
        staging=staging,
        latency=rates.load_latency / (shared.stages - config.prefetch_gap),
        slowdown=slowdown + _TIE_BREAK * oddities,
        starting=shared.stages * shared.stage_bytes / rates.ring_filling * (config.main_loop == "mixed_input"),
        flops=flops,
        accumulator_bytes=4 * config.products * m * n,
        storing=m * n * _stored_bytes(config, rates) / rates.sm_store_bytes,
        buffer_turns=config.chunks / shared.staging_buffers * waits_for_buffers,
        bundle_chunks=config.chunks // config.bundles,
        bundles=config.bundles,
        warpgroups=config.slices // config.multicast_blocks,
        teams=teams,
        blocks_per_sm=config.threads.blocks_per_sm,
        a=_operand_cost(config, config.side_of("a"), lines[0], rates),
        b=_operand_cost(config, config.side_of("b"), lines[1], rates),
    )


def _operand_cost(config: KernelConfig, side: int, lines: Lines, rates: Rates) -> OperandCost:
    operand, copied = config.tensors[side], config.padded[side]
    rows, depth, size = config.loaded_tile[side], stored_length(operand, config.tile[2]), operand.dtype.itemsize
    count, length = (rows, depth) if operand.row_major else (depth, rows)
    panels = length * size / operand.span
    nbytes = count * math.ceil(panels) * operand.span * (1 + rates.narrow_lines * (LINE_BYTES / operand.span - 1))
    if operand.access == "dequantized":
        rate = _SM_DEQUANTIZED_BYTES
    elif operand.access != "tma":
        rate = _SM_THREAD_LOAD_BYTES[operand.vector_bytes]
    else:
        slowdown = 1 + rates.straddling_lines * lines.straddling + rates.partial_panel * (not panels.is_integer())
        slowdown += rates.skewed_lines * (lines.skewed and not copied)
        slowdown += rates.cut_lines * (lines.short and not operand.row_major)
        rate = rates.sm_load_bytes / slowdown / (rates.fp8_loading if config.main_loop == "fp8" else 1)
    run = depth if operand.row_major else config.tile[side]
    return OperandCost(nbytes / rate, nbytes, run * size, not operand.row_major, copied)


def _multiplying_us(config: KernelConfig, flops: int, warpgroups: int, rates: Rates) -> float:
    """`warpgroups` multiply at once."""
    (m, n, k), warp_n, (row_scales, column_scales) = config.tile, config.warp_tile[1], config.scales
    a, b = (stored_length(operand, k) * operand.dtype.itemsize for operand in config.tensors[:2])
    wgmma_bytes = config.products * m // WGMMA_M * (n // warp_n) * (WGMMA_M * a + warp_n * b)
    arithmetic = flops / rates.sm_flops
    time = max(arithmetic, (wgmma_bytes + config.shared.stage_bytes) / rates.sm_shared_bytes)
    rounds = config.products * m // WGMMA_M * k // SCALED_K
    if config.main_loop == "fp8":
        # Each warpgroup multiplies and promotes in turn, so the tensor cores are busy only if others fill the gaps.
        span = column_scales.span if column_scales else warp_n
        promoting = rates.promotion * n * (rates.column_scales if column_scales and math.gcd(span, warp_n) < 64 else 1)
        gaps = time * (rates.scaling_gaps if any(config.scales) else rates.promotion_gaps * (warpgroups < 3))
        gaps += arithmetic * rates.column_gaps * (span == 1)
        time = slowest(time + gaps, (time + rounds * promoting) / warpgroups)
    elif config.main_loop == "mixed_input":
        # Each warpgroup decodes, multiplies and scales in turn, and the others hide only a part of that.
        beside = rates.e2m1_decoding if config.tensors[0].dtype == E2M1 else rates.fp8_decoding
        beside += rates.row_scaling * n * (row_scales is not None and row_scales.dtype == torch.float32)
        exposed = max(rates.exposed_share * time, arithmetic / warpgroups)
        time = slowest(time, rounds * (beside + rates.round_latency / warpgroups) + exposed)
    return time


def _stored_bytes(config: KernelConfig, rates: Rates) -> float:
    """Returns what the epilogue moves for each element, counted as bytes that TMA would store in the same time."""
    moved = 0.0
    for tensor in config.tensors[1 + config.products :]:
        if tensor.access == "direct":
            moved += tensor.dtype.itemsize * rates.direct_store * (_UNALIGNED_DIRECT if tensor.vector_bytes < 4 else 1)
        elif tensor.access == "quantized":
            moved += rates.direct_store
        elif tensor.access in ("tma", "threads"):
            slowdown = rates.thread_store if tensor.access == "threads" else 1
            moved += tensor.dtype.itemsize * slowdown * (LINE_BYTES / tensor.span) ** rates.narrow_store
    return moved
