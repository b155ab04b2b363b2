"""What a kernel config costs whatever the Gemm's size: a K step, an epilogue and a start."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gemmsmith.backends.hopper.planning.config import WGMMA_M, KernelConfig
from gemmsmith.backends.hopper.planning.quantized import SCALED_K
from gemmsmith.backends.hopper.planning.rates import RATES, Rates
from gemmsmith.backends.hopper.planning.traits import stored_length
from gemmsmith.formats.table import E2M1
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.layout import SECTOR_BYTES, Layout
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS

_LINE_BYTES = 128  # Of L2, and of the widest panel.

# From a few measurements each, not from the fit.
_STAGING_TURN = 0.5  # Waiting for a buffer, where further matrices pass through.
_SM_THREAD_LOAD_BYTES = {2: 1.9e4, 4: 1.7e4, 8: 2.6e4, 16: 5e4}  # By the widest aligned access.
_SM_DEQUANTIZED_BYTES = 2e4  # An estimate.
_UNALIGNED_DIRECT = 2  # A direct store is quickest with aligned pairs.
_TIE_BREAK = 0.003  # Where configs are this close, the plainer one wins.


class Lines(NamedTuple):
    """What slows TMA down about an operand's lines, whatever the tile."""

    straddling: bool
    skewed: bool
    short: bool

    @staticmethod
    def of(operand: Layout) -> "Lines":
        (length, _, stride), size = operand.stored.line, operand.dtype.itemsize
        return Lines(stride * size % _LINE_BYTES > 0, stride * size % SECTOR_BYTES > 0, length * size < _LINE_BYTES)


def lines_of(gemm: Gemm) -> tuple[Lines, Lines]:
    return Lines.of(gemm.a), Lines.of(gemm.b)


class TileCost(NamedTuple):
    step: float
    step_power: float  # How long a whole H100 must take over it, to stay within its power.
    step_l2_bytes: tuple[float, ...]  # For each operand.
    fetching: tuple[float, ...]  # For each operand, the extra cost of its bytes to device memory.
    store: float
    instruction: float  # For each instruction of the epilogue.
    fixed: float
    accumulator_bytes: int


def slowest(a: float, b: float, c: float = 0, d: float = 0) -> float:
    """Limits that are close to each other never overlap perfectly."""
    return float((a**8 + b**8 + c**8 + d**8) ** 0.125)


def tile_cost_of(config: KernelConfig, lines: tuple[Lines, Lines], rates: Rates = RATES) -> TileCost:
    """`lines` are those of the caller's a and b."""
    (m, n, k), splits = config.tile, config.on_chip_splits
    # FP8 operations count as the 16-bit ones that take as long.
    flops, accumulator_bytes = (
        (1 if config.main_loop == "fp8" else 2) * config.products * m * n * k,
        4 * config.products * m * n,
    )
    fixed = rates.launch + rates.multicast_block * (config.multicast_blocks - 1)
    if config.reduction in ON_CHIP_REDUCTIONS:
        exchanged = accumulator_bytes * (splits - 1) / splits
        fixed += rates.cluster_sum + rates.cluster_block * splits + exchanged / rates.sm_exchange_bytes
    step, l2_bytes = _step(config, lines[::-1] if config.swap else lines, flops, rates)
    fixed += rates.first_step * step
    # A ping-pong team finishes its tile with half of the SM's warps.
    finished = m * n / _finishers(config) * (2 if config.pipeline == "pingpong" else 1)
    store, instruction = _store_us(config, finished, rates), finished / rates.sm_instructions
    power = flops / rates.sustained_flops + sum(l2_bytes) / rates.sustained_l2_bytes
    fetching = tuple(rates.short_runs * _LINE_BYTES / _run_bytes(config, config.side_of(name)) for name in "ab")
    return TileCost(step, power, l2_bytes, fetching, store, instruction, fixed, accumulator_bytes)


def _run_bytes(config: KernelConfig, side: int) -> int:
    """Returns how much of a line of an operand a worker reads at a time."""
    operand = config.tensors[side]
    length = stored_length(operand, config.tile[2]) if operand.row_major else config.cluster_tile[side]
    return length * operand.dtype.itemsize


def _finishers(config: KernelConfig) -> int:
    """Counts the splits that share the epilogue of a tile."""
    return min(config.on_chip_splits, config.bundles) if config.output_scales else config.on_chip_splits


def _step(config: KernelConfig, lines: Sequence[Lines], flops: int, rates: Rates) -> tuple[float, tuple[float, ...]]:
    """Returns the time of one K step, and the bytes that it asks of L2."""
    (m, n, k), warp_n, shared = config.tile, config.warp_tile[1], config.shared
    times, l2_bytes = zip(*(_loading(config, side, kind, rates) for side, kind in enumerate(lines)), strict=True)
    a, b = (stored_length(operand, k) * operand.dtype.itemsize for operand in config.tensors[:2])
    wgmma_bytes = config.products * m // WGMMA_M * (n // warp_n) * (WGMMA_M * a + warp_n * b)
    multiplying = max(flops / rates.sm_flops, (wgmma_bytes + shared.stage_bytes) / rates.sm_shared_bytes)
    loading = sum(times)
    if config.main_loop == "fp8":
        multiplying = _fp8_us(config, multiplying, rates)
        loading += rates.scaled_stage if any(config.scales) else rates.fp8_stage
    elif config.main_loop == "mixed_input":
        multiplying = _mixed_input_us(config, multiplying, rates)
    step = rates.step + slowest(multiplying, loading, rates.load_latency / (shared.stages - config.prefetch_gap))
    extra = rates.swapped * config.swap + rates.thread_loads * (config.load == "threads")
    return step * (1 + extra + _TIE_BREAK * (config.pipeline == "pingpong")), l2_bytes


def _loading(config: KernelConfig, side: int, lines: Lines, rates: Rates) -> tuple[float, float]:
    """Returns the time and the bytes of one block's share of an operand's stage."""
    operand = config.tensors[side]
    rows, depth = config.loaded_tile[side], stored_length(operand, config.tile[2])
    count, length = (rows, depth) if operand.row_major else (depth, rows)
    panels = length * operand.dtype.itemsize / operand.span
    nbytes = count * math.ceil(panels) * operand.span / config.cluster[1 - side]
    nbytes *= 1 + rates.narrow_lines * (_LINE_BYTES / operand.span - 1)
    if operand.access == "dequantized":
        return nbytes / _SM_DEQUANTIZED_BYTES, nbytes
    if operand.access != "tma":
        return nbytes / _SM_THREAD_LOAD_BYTES[operand.vector_bytes], nbytes
    slowdown = 1 + rates.straddling_lines * lines.straddling + rates.partial_panel * (not panels.is_integer())
    slowdown += rates.skewed_lines * (lines.skewed and not config.padded[side])
    slowdown += rates.cut_lines * (lines.short and not operand.row_major)
    slowdown *= rates.fp8_loading if config.main_loop == "fp8" else 1
    return nbytes * slowdown / rates.sm_load_bytes, nbytes


def _fp8_us(config: KernelConfig, multiplying: float, rates: Rates) -> float:
    """Each warpgroup multiplies and promotes in turn, so the tensor cores are busy only if others fill the gaps."""
    column_scales = config.scales[1]
    each_column = column_scales is not None and math.gcd(column_scales.span, config.warp_tile[1]) < 64
    promoting = rates.promotion * config.tile[1] * (rates.column_scales if each_column else 1)
    gaps = rates.scaling_gaps if any(config.scales) else rates.promotion_gaps * (config.consumers < 3)
    return slowest(multiplying * (1 + gaps), (multiplying + _rounds(config) * promoting) / config.consumers)


def _mixed_input_us(config: KernelConfig, multiplying: float, rates: Rates) -> float:
    """Each warpgroup decodes, multiplies and scales in turn, and the others hide only a part of that."""
    row_scales = config.scales[0]
    beside = rates.e2m1_decoding if config.tensors[0].dtype == E2M1 else rates.fp8_decoding
    beside += rates.row_scaling * config.tile[1] * (row_scales is not None and row_scales.dtype == torch.float32)
    beside = _rounds(config) * (beside + rates.round_latency / config.consumers)
    return slowest(multiplying, beside + rates.exposed_share * multiplying)


def _rounds(config: KernelConfig) -> int:
    return config.products * config.tile[0] // WGMMA_M * config.tile[2] // SCALED_K


def _store_us(config: KernelConfig, finished: float, rates: Rates) -> float:
    """Estimates the time to move the epilogue's matrices, for this many elements of a tile."""
    tensors, splits, moved = config.tensors[1 + config.products :], _finishers(config), 0.0
    for tensor in tensors:
        if tensor.access == "direct":
            moved += tensor.dtype.itemsize * rates.direct_store * (_UNALIGNED_DIRECT if tensor.vector_bytes < 4 else 1)
        elif tensor.access == "quantized":
            moved += rates.direct_store
        elif tensor.access in ("tma", "threads"):
            slowdown = rates.thread_store if tensor.access == "threads" else 1
            moved += tensor.dtype.itemsize * slowdown * (_LINE_BYTES / tensor.span) ** rates.narrow_store
    store = rates.tile + rates.group_tile * bool(config.grouping)
    store += finished * moved / rates.sm_store_bytes
    if any(tensor.access == "tma" for tensor in tensors[:-1]):
        store += _STAGING_TURN * max(0, config.chunks / splits / config.shared.staging_buffers - 1)
    return store
