"""What one block's tile costs, whatever the Gemm's size and whatever cluster the block is in."""

import math
from typing import NamedTuple

from gemmsmith.backends.hopper.planning.config import KernelConfig
from gemmsmith.backends.hopper.planning.cost.rates import Rates, slowest
from gemmsmith.backends.hopper.planning.cost.traffic import LINE_BYTES, Lines
from gemmsmith.backends.hopper.planning.fp32 import FP32_K, IEEE_K, converted_bytes, is_tf32_as_loaded
from gemmsmith.backends.hopper.planning.geometry import MOST_CONSUMERS, WARPGROUP, WGMMA_M
from gemmsmith.backends.hopper.planning.quantized import SCALED_K, UNSCALED_LOOPS
from gemmsmith.backends.hopper.planning.shared_memory import half_of_an_sm
from gemmsmith.backends.hopper.planning.traits import (
    BUNDLED,
    TensorTraits,
    is_turned,
    promoted_depth,
    stored_length,
    stored_rows,
)
from gemmsmith.formats.table import E2M1, E8M0, FOUR_BIT_TYPES
from gemmsmith.ir.layout import SECTOR_BYTES, VECTOR_BYTES
from gemmsmith.planning.elementwise import Numbers, larger, smaller
from gemmsmith.planning.gpus import GPUS

# From a few measurements each, not from the fit.
_SM_VECTOR_BYTES = 5e4  # What threads load in aligned vectors.
_SM_DEQUANTIZED_BYTES = 2e4  # An estimate.
_PIECE_BYTES = 80  # What a thread reads and writes to split 8 values.
_HALF_OF_AN_SM = half_of_an_sm(GPUS["h100"])
_MOST_EXCESS = 0.5  # No race had blocks whose loads pass the steady rate by more.
_TIE_BREAK = 0.003  # Where configs are this close, the plainer one wins, which more products then share.


class OperandCost(NamedTuple):
    """What a stage of one operand costs a block that loads all of it."""

    loading: Numbers
    boxes: Numbers
    l2_bytes: Numbers
    run_bytes: Numbers  # How much of a line the block reads at a time.
    runs_across: Numbers  # Whether the next block of a cluster reads on from there.
    copied: Numbers


class BlockCost(NamedTuple):
    """What one block's tile costs, in the caller's coordinates. Times are for one K step unless they say otherwise."""

    m: Numbers
    n: Numbers
    k: Numbers
    slice_m: Numbers  # One warpgroup's.
    slice_n: Numbers
    multiplying: Numbers
    issuing: Numbers  # The producer's own turn round its loop.
    staging: Numbers  # What loading takes besides its bytes.
    latency: Numbers  # That the ring does not hide.
    slowdown: Numbers
    starting: Numbers
    flops: Numbers  # Counted as the 16-bit ones that take as much energy.
    stage_bytes: Numbers
    drift: Numbers  # Extra cost of a step, where K is long.
    accumulator_bytes: Numbers
    storing: Numbers  # The whole tile, through one SM.
    buffer_turns: Numbers  # How often the staging buffers fill, if an input matrix waits for them.
    chunks: Numbers
    bundle_chunks: Numbers
    bundles: Numbers
    warpgroups: Numbers  # That hold one tile.
    teams: Numbers  # That take tiles in turn.
    blocks_per_sm: Numbers
    may_pair: Numbers  # Whether two fit on an SM, by design or not.
    a: OperandCost
    b: OperandCost


class _Step(NamedTuple):
    """A K step of codes."""

    arithmetic: Numbers  # The time that the tensor cores would need,
    wgmmas: Numbers  # and that or the time to read the stage, if longer.
    rounds: int  # Of 64 rows by SCALED_K of K.
    warpgroups: int  # That multiply at once.


def block_cost_of(config: KernelConfig, lines: tuple[Lines, Lines], rates: Rates) -> BlockCost:
    """Works out a config's costs. `lines` are those of the caller's a and b."""
    (m, n, k), shared, teams = config.tile, config.shared, 2 if config.pipeline == "pingpong" else 1
    flops = config.tensors[1].dtype.itemsize * config.products * m * n * k * (3 if config.main_loop == "split" else 1)
    powers = {"fp8": rates.fp8_power, "mixed_input": rates.decoding_power, "split": rates.split_power}
    converting = _converting_us(config, rates)
    oddities = config.swap + (teams > 1) + sum(n % width > 0 for width in (16, 32, 64) if n > width or n & (n - 1))
    slowdown = 1 + rates.thread_loads * (config.load == "threads")
    staging = (rates.scaled_stage if any(config.scales) else rates.fp8_stage) * (config.main_loop == "fp8")
    shifted = sum(operand.access == "threads" and operand.vector_bytes < 4 for operand in config.tensors[:2])
    staging = staging + rates.shifted_latency * shifted
    filling = shared.stage_bytes / rates.ring_filling * (config.main_loop == "mixed_input")
    held = config.prefetch_gap + (config.on_chip_splits - 1) * (config.reduction == "local")  # Besides the newest.
    held += 2 * bool(_converting_bytes(config))
    runs = -(-config.chunks // shared.staging_run) * (config.store != "direct")
    further = max(0, sum(tensor.access == "tma" for tensor in config.tensors[1 + config.products :]) - 1)
    chunking = runs * rates.staged_run / teams + further * m * n / WGMMA_M / shared.chunk_n * rates.further_chunk
    chunking = chunking + (config.main_loop == "ieee") * config.products * m * n / rates.ieee_roundings / teams
    if config.exchange and config.exchange.kind == "scatter":  # Swapped, a thread moves its values one at a time.
        chunking = chunking + m * n * (1 + config.swap) / rates.scattered_values / teams
    waits_for_buffers = any(tensor.access == "tma" for tensor in config.tensors[1 + config.products : -1])
    a, b = (_operand_cost(config, config.side_of(name), line, rates) for name, line in zip("ab", lines, strict=True))
    multiplying = _multiplying_us(config, flops, config.consumers // teams, rates)
    return BlockCost(
        m=n if config.swap else m,
        n=m if config.swap else n,
        k=k,
        slice_m=config.warp_tile[config.swap],
        slice_n=config.warp_tile[not config.swap],
        multiplying=multiplying,
        issuing=rates.issue + rates.issued_box * (a.boxes + b.boxes) + converting,
        staging=staging,
        latency=rates.load_latency / max(1, shared.stages - held),
        slowdown=slowdown + _TIE_BREAK * oddities,
        starting=shared.stages * (rates.stage_start + filling),
        flops=flops * powers.get(config.main_loop, 1),
        stage_bytes=shared.stage_bytes,
        drift=_drift(config, multiplying, rates),
        accumulator_bytes=4 * config.products * m * n,
        storing=m * n * _stored_bytes(config, rates) / rates.sm_store_bytes + chunking,
        buffer_turns=config.chunks / shared.staging_buffers * waits_for_buffers,
        chunks=config.chunks,
        bundle_chunks=config.chunks // config.bundles,
        bundles=config.bundles,
        warpgroups=config.slices // config.multicast_blocks,
        teams=teams,
        blocks_per_sm=config.threads.blocks_per_sm,
        may_pair=shared.bytes <= _HALF_OF_AN_SM and config.consumers < MOST_CONSUMERS,
        a=a,
        b=b,
    )


def _operand_cost(config: KernelConfig, side: int, lines: Lines, rates: Rates) -> OperandCost:
    operand, copied = config.tensors[side], config.padded[side]
    rows, depth = stored_rows(operand, config.loaded_tile[side]), stored_length(operand, config.tile[2])
    size = operand.dtype.itemsize
    count, length = (rows, depth) if operand.row_major else (depth, rows)
    panels = length * size / operand.span
    nbytes = count * math.ceil(panels) * operand.span * (1 + rates.narrow_lines * (LINE_BYTES / operand.span - 1))
    if operand.access == "dequantized":
        rate = _SM_DEQUANTIZED_BYTES
    elif operand.access != "tma":
        rate = {2: rates.shifted_bytes, 4: rates.word_bytes, 8: rates.pair_bytes}.get(
            operand.vector_bytes, _SM_VECTOR_BYTES
        )
    else:
        slowdown = 1 + rates.straddling_lines * lines.straddling
        slowdown += rates.skewed_lines * (lines.skewed and not copied)
        slowdown += rates.cut_lines * (lines.short and not operand.row_major)
        rate = rates.sm_load_bytes / slowdown / (rates.fp8_loading if config.main_loop == "fp8" else 1)
    run = depth if operand.row_major else config.tile[side]
    requests = 1 + rates.l2_straddling * lines.straddling + rates.l2_skewed * (lines.skewed and not copied)
    requests += rates.l2_partial_panel * (not panels.is_integer()) + rates.l2_across_k * (not operand.row_major)
    return OperandCost(nbytes / rate, math.ceil(panels), nbytes * requests, run * size, not operand.row_major, copied)


def _drift(config: KernelConfig, step_us: Numbers, rates: Rates) -> Numbers:
    """Blocks whose loads barely keep up drift apart along K, and then miss in L2 what their neighbours fetched."""
    sides = zip(config.tensors[:2], config.loaded_tile, strict=False)
    cuts_a_panel = any(not operand.row_major and side * operand.dtype.itemsize % LINE_BYTES for operand, side in sides)
    demand = config.shared.stage_bytes / step_us * (1 + rates.drift_partial_panel * cuts_a_panel)
    return rates.drift * smaller(_MOST_EXCESS, larger(0.0, demand / rates.steady_load_bytes - 1))


def _multiplying_us(config: KernelConfig, flops: int, warpgroups: int, rates: Rates) -> Numbers:
    """Estimates the arithmetic of one K step, in which so many `warpgroups` multiply at once."""
    (m, n, k), warp_n = config.tile, config.warp_tile[1]
    if config.main_loop == "ieee":
        converted = 4 / config.warp_tile[0] + 1 / warp_n  # Values, for each multiply-add.
        alone = 1 + rates.lone_ieee * (warpgroups == 1)
        each = slowest(2 / rates.ieee_flops, converted / rates.ieee_conversions) * alone
        return config.products * k * (m * n * each + rates.ieee_step / IEEE_K / warpgroups)
    if config.main_loop in ("split", "tf32") and not is_tf32_as_loaded(config.main_loop, config.tensors[0]):
        return _from_registers_us(config, flops, warpgroups, rates)
    a, b = (stored_length(operand, k) * operand.dtype.itemsize for operand in config.tensors[:2])
    wgmma_bytes = config.products * m // WGMMA_M * (n // warp_n) * (WGMMA_M * a + warp_n * b)
    arithmetic = flops / rates.sm_flops
    reading = (wgmma_bytes + config.shared.stage_bytes + _converting_bytes(config)) / rates.sm_shared_bytes
    time = larger(arithmetic, reading)
    if config.main_loop in UNSCALED_LOOPS:  # Two products halve each wgmma's width, so both limits are often close.
        return slowest(arithmetic, reading) if config.products == 2 else time
    step = _Step(arithmetic, time, config.products * m // WGMMA_M * k // SCALED_K, warpgroups)
    return (_promoting_us if config.main_loop == "fp8" else _decoding_us)(config, step, rates)


def _converting_bytes(config: KernelConfig) -> int:
    """Counts what the producer reads and writes of a stage's fp32 b."""
    written = converted_bytes(config.main_loop, config.tensors[1])
    return config.loaded_tile[1] * config.tile[2] * (4 + written) if written else 0


def _converting_us(config: KernelConfig, rates: Rates) -> Numbers:
    if not (nbytes := _converting_bytes(config)):
        return 0.0
    pieces = math.ceil(nbytes / _PIECE_BYTES / WARPGROUP) * (1 + rates.transposing * (not config.tensors[1].row_major))
    return rates.conversion + rates.converted_piece * pieces


def _from_registers_us(config: KernelConfig, flops: int, warpgroups: int, rates: Rates) -> Numbers:
    """Each warpgroup reads its fp32 fragments and multiplies in turn, and the others fill only a part of its gaps."""
    (m, n, k), warp_n, splits = config.tile, config.warp_tile[1], config.main_loop == "split"
    rounds = config.products * m // WGMMA_M * (n // warp_n) * k // FP32_K
    wgmmas = rounds * (12 if splits else 4)
    arithmetic = larger(flops / rates.sm_flops, wgmmas * rates.register_wgmma)
    loaded = 4 * k * sum(config.loaded_tile[:2])
    nbytes = loaded + _converting_bytes(config) + rounds * WGMMA_M * LINE_BYTES + wgmmas * warp_n * SECTOR_BYTES
    gaps = rounds * (rates.splitting + rates.split_promotion * warp_n if splits else rates.tf32_fragments)
    busy = arithmetic + gaps * (rates.split_exposure if splits else rates.tf32_exposure)
    return slowest(busy, nbytes / rates.sm_shared_bytes, (arithmetic + gaps) / warpgroups)


def _promoting_us(config: KernelConfig, step: _Step, rates: Rates) -> Numbers:
    """Each warpgroup multiplies and promotes in turn, so the tensor cores are busy only if others fill the gaps."""
    (_, n, k), warp_n, column_scales = config.tile, config.warp_tile[1], config.scales[1]
    idle = rates.scaling_gaps * any(config.scales) + rates.side_by_side * (n > warp_n)
    idle += rates.promotion_gaps * (step.warpgroups < 3 and not config.prefetch_gap) * k / SCALED_K
    gaps = step.arithmetic * idle
    if column_scales and column_scales.span == 1:
        gaps += step.arithmetic * rates.column_gaps
    elif column_scales:
        gaps += step.rounds * rates.segment_gaps * warp_n / math.gcd(column_scales.span, warp_n)
    alone = step.wgmmas + step.rounds * (rates.promotion_latency + rates.promotion * warp_n)
    return slowest(step.wgmmas + gaps, alone / step.warpgroups)


def _decoding_us(config: KernelConfig, step: _Step, rates: Rates) -> Numbers:
    """Each warpgroup decodes, multiplies and scales in turn, and the others hide only a part of that."""
    depth = promoted_depth(config.tensors[1], config.scales[0])
    promotions = SCALED_K // depth if depth else 0
    scaling = rates.row_scaling * config.tile[1] * promotions * (2 if config.scales[1] else 1)
    decoding, waiting = _decoder_us(config, rates)
    work = step.rounds * (decoding + scaling)
    starting = waiting + rates.decoding_drain * (not config.prefetch_gap)
    waits = step.rounds * rates.round_latency * max(1, promotions) + config.slices // config.multicast_blocks * starting
    exposed = larger(rates.exposed_share * step.wgmmas, step.arithmetic / step.warpgroups)
    return slowest(step.wgmmas, work + waits / step.warpgroups + exposed)


def _decoder_us(config: KernelConfig, rates: Rates) -> tuple[Numbers, Numbers]:
    """Returns what its decoder takes for a round, and what a warpgroup waits at each stage."""
    a, b = config.tensors[:2]
    if a.dtype not in FOUR_BIT_TYPES:
        return rates.fp8_decoding, rates.vote
    if is_turned(a):
        return rates.turned_decoding, rates.vote
    if b.dtype.itemsize == 1:
        return rates.e2m1_narrowing if a.dtype == E2M1 else rates.int4_narrowing, rates.vote
    if a.dtype != E2M1:
        return rates.int4_decoding, rates.int4_stage
    return (rates.nvfp4_decoding, rates.nvfp4_stage) if _has_e4m3_scales(config) else (rates.e2m1_decoding, rates.vote)


def _has_e4m3_scales(config: KernelConfig) -> bool:
    """Says whether the scales are NVFP4's. There are twice as many as of E8M0, and each stage waits for them."""
    a, scales = config.tensors[0], config.scales[0]
    return a.dtype == E2M1 and not is_turned(a) and scales is not None and scales.dtype != E8M0


def _misalignment(tensor: TensorTraits, rates: Rates) -> Numbers:
    """A direct store is quickest where its lines start on sectors, and slowest with no aligned pairs."""
    if tensor.vector_bytes < 4:
        return rates.unpaired_direct
    return rates.skewed_direct if tensor.vector_bytes < VECTOR_BYTES else 1


def _stored_bytes(config: KernelConfig, rates: Rates) -> Numbers:
    """Returns what the epilogue moves for each element, counted as bytes that TMA would store in the same time."""
    moved = 0.0
    for tensor in config.tensors[1 + config.products :]:
        if tensor.access == "direct":
            moved += tensor.dtype.itemsize * rates.direct_store * _misalignment(tensor, rates)
        elif tensor.access in BUNDLED:
            moved += rates.direct_store
        elif tensor.access in ("tma", "threads"):
            slowdown = rates.thread_store if tensor.access == "threads" else 1
            slowdown = slowdown + rates.half_sector_store * (tensor.span < SECTOR_BYTES)
            moved += tensor.dtype.itemsize * slowdown * (LINE_BYTES / tensor.span) ** rates.narrow_store
    return moved
