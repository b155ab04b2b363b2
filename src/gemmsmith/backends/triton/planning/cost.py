"""Estimates how long a Triton kernel config takes on a grid. The rates are Hopper's, scaled by the chip's peaks."""

from typing import NamedTuple

from gemmsmith.backends.triton.planning.config import KernelConfig
from gemmsmith.planning.elementwise import Numbers
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.grid import Grid
from gemmsmith.planning.schedule import SECOND_KERNEL_REDUCTIONS


class Rates(NamedTuple):
    """Times are microseconds, and rates are for one of them. tools/fit_costs.py fits them."""

    start: float = 1.5
    late_start: float = 0.0733  # With no room to start beside the kernel before.
    peak_share: float = 1.47
    sm_load_bytes: float = 1.79e5
    pointer_bytes: float = 8.84e5  # What addressing loads adds to the time of a step.
    decoded_codes: float = 3.3e4
    second_panel: float = 1.12e5  # Elements of a that the tensor cores read again.
    overlap: float = 0.576  # How much of a step's other work further blocks on the SM can hide.
    sustained_l2_bytes: float = 3.12e7  # Loads take power from the tensor cores.
    load_latency: float = 0.566
    step: float = 0.000447
    l2_over_memory: float = 11.3
    memory_share: float = 0.942
    tile: float = 2.43  # Filling and draining the ring.
    descriptor: float = 2.05
    sm_store_bytes: float = 3.52e4
    flattened_share: float = 0.821  # Of a tile's own costs.
    second_kernel: float = 0.714
    slot: float = 0.0564  # For each split that the second kernel reads.
    counter: float = 0.373
    workspace_bytes: float = 1.65e6
    sm_workspace_bytes: float = 5.3e4


RATES = Rates()

_SLOWDOWNS = {"float32": 8, "ocp": 0.6, "fnuz": 0.6, "mx": 0.5, "int8": 0.5}  # Over 16-bit operands.
_UNALIGNED_SLOWDOWN = 4


def _slowest(*times: float) -> float:
    """Limits that are close to each other never overlap perfectly."""
    return float(sum(time**6 for time in times) ** (1 / 6))


def estimate_us(config: KernelConfig, grid: Grid, nbytes: int, gpu: Gpu, rates: Rates = RATES) -> float:
    sms, room = gpu.sm_count, config.blocks_per_sm(gpu)
    unit_count = grid.likely_tiles * grid.splits
    if config.streams:
        units, steps, together = grid.tiles / grid.workers + 1, grid.tiles * grid.k_steps / grid.workers, 1
    else:
        workers = max(1, min(grid.workers, unit_count))
        units = -(-unit_count // workers) * -(-workers // sms)
        steps, together = units * -(-grid.k_steps // grid.splits), min(-(-workers // sms), room)
    l2_bytes = grid.likely_tiles * grid.k_steps * config.operand_bytes
    exposed_tiles = 1 + max(0, units / together - 1) * (rates.flattened_share if config.flattens else 1)
    sm = steps * _step_us(config, together, gpu, rates) + exposed_tiles * _tile_us(config, rates)
    total = (
        rates.start + rates.descriptor * config.flattens + rates.late_start * (room * sms < 2 * min(unit_count, sms))
    )
    total += _slowest(
        sm + l2_bytes / rates.sustained_l2_bytes,
        l2_bytes / (rates.l2_over_memory * gpu.bytes_per_us),
        nbytes / (rates.memory_share * gpu.bytes_per_us),
    )
    return total + _reduction_us(config, grid, rates) if config.reduction else total


def _step_us(config: KernelConfig, together: int, gpu: Gpu, rates: Rates) -> float:
    """Estimates one K step with `together` blocks on the SM, which hide each other's waits."""
    (m, n, k), traits = config.tile, config.traits
    rows = n if config.swap else m
    flops = 2 * config.products * m * n * k * _SLOWDOWNS.get(traits.dtype, 1) * (2 if rows < 64 else 1)
    loading = config.operand_bytes / rates.sm_load_bytes
    beside = rates.step + (not config.descriptors) * config.operand_bytes / rates.pointer_bytes
    beside += config.is_wide * m * k / rates.second_panel
    for operand in traits.step_operands:
        access, count = traits.tensors[operand.index], config.tile[operand.side] * k
        if access.line_multiple == 1:
            loading += _UNALIGNED_SLOWDOWN * count / rates.sm_load_bytes
        if access.dtype != traits.dtype and traits.dtype not in ("ocp", "mx"):
            beside += count / rates.decoded_codes * (1 if operand.side == config.swap else 2)
    beside *= 1 - min(1.0, rates.overlap) * (1 - 1 / together)
    multiplying = flops * gpu.sm_count / (gpu.flops_per_us * rates.peak_share)
    return _slowest(multiplying + beside, loading, rates.load_latency / max(1, config.stages - 1) / together)


def _tile_us(config: KernelConfig, rates: Rates) -> float:
    output = config.traits.tensors[len(config.traits.operands) + config.traits.inputs]
    stored = 2 * config.products * config.tile[0] * config.tile[1]
    storing = stored / rates.sm_store_bytes * (_UNALIGNED_SLOWDOWN if output.line_multiple == 1 else 1)
    rings = config.traits.segments if config.traits.segment_axis == "k" else 1
    return storing + rings * (rates.tile + rates.descriptor * (config.descriptors and not config.flattens))


def _reduction_us(config: KernelConfig, grid: Grid, rates: Rates) -> Numbers:
    accumulator_bytes = 4 * config.products * config.tile[0] * config.tile[1]
    hop = accumulator_bytes / rates.sm_workspace_bytes
    if config.streams:
        sharers = -(-grid.workers // max(1, grid.tiles - grid.whole_tiles))
        hops = max(1, sharers - 1 if config.reduction == "linear" else (sharers - 1).bit_length())
        return (
            rates.counter
            + hops * (rates.counter + 2 * hop)
            + grid.workers * accumulator_bytes / rates.workspace_bytes / 2
        )
    moving = grid.likely_tiles * grid.splits * accumulator_bytes / rates.workspace_bytes
    if config.reduction in SECOND_KERNEL_REDUCTIONS:
        return rates.second_kernel + grid.splits * rates.slot + moving + (config.reduction == "counted") * rates.counter
    turns = grid.splits - 1 if config.reduction == "serial" else 1
    return turns * rates.counter + grid.splits * hop + moving
