"""What a worker's tile costs whatever the Gemm's size: a K step, an epilogue and a start."""

from typing import NamedTuple

from gemmsmith.backends.hopper.planning.cost.block import BlockCost, OperandCost
from gemmsmith.backends.hopper.planning.cost.rates import Rates, slowest
from gemmsmith.backends.hopper.planning.cost.traffic import LINE_BYTES, Traffic
from gemmsmith.planning.elementwise import Numbers, larger, pick, smaller, where
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.grid import Footprint
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, SECOND_KERNEL_REDUCTIONS


class Worker(NamedTuple):
    """Blocks that work on one tile, in the caller's coordinates."""

    block: BlockCost
    cluster: tuple[Numbers, Numbers]
    reduction: str | None
    on_chip_splits: Numbers

    def footprint(self, grouped: bool, gpu: Gpu, reserved_sms: int) -> Footprint:
        block, (rows, columns), reduction, splits = self
        size, slices = rows * columns * (splits if reduction == "cluster" else 1), rows * columns * block.warpgroups
        room = [min(count, (gpu.sm_count - reserved_sms) // n) for n, count in enumerate(gpu.resident_clusters, 1)]
        return Footprint(
            tile=(block.m * rows, block.n * columns, block.k),
            transposed=False,
            reduction=reduction,
            resident=pick(room, size - 1),  # An SM to each block.
            slot_bytes=rows * columns * block.accumulator_bytes,
            finish_blocks=slices * block.bundles if reduction in SECOND_KERNEL_REDUCTIONS else 0,
            counters_per_lock=slices * splits,
            cluster_blocks=size,
            on_chip_splits=splits,
            evens_waves=not grouped,
            may_double=not (reserved_sms or reduction or grouped) and block.blocks_per_sm == 2,
        )


class TileCost(NamedTuple):
    block: BlockCost
    cluster: tuple[Numbers, Numbers]
    step: Numbers
    step_power: Numbers  # How long a whole H100 must take over one block's step, to stay within its power.
    step_l2_bytes: tuple[Numbers, Numbers]  # For each operand.
    fetching: tuple[Numbers, Numbers]  # For each operand, the extra cost of its bytes to device memory.
    finish: Numbers
    fixed: Numbers


def tile_cost_of(worker: Worker, traffic: Traffic, rates: Rates) -> TileCost:
    block, (rows, columns), reduction, splits = worker
    a, b = block.a, block.b  # Blocks side by side share a, and blocks one above the other share b.
    loading, l2_bytes = a.loading / columns + b.loading / rows, (a.l2_bytes / columns, b.l2_bytes / rows)
    step = block.slowdown * slowest(block.multiplying, loading + block.staging, block.issuing, block.latency)
    if traffic.main_loop == "fp8":  # Blocks that multicast keep in step, and so wait for each other's promotions.
        step = step * (1 + rates.fp8_multicast * (rows * columns - 1))
    fixed = rates.launch + rates.multicast_block * (rows * columns - 1) + rates.first_step * step + block.starting
    if reduction in ON_CHIP_REDUCTIONS:
        exchanged = block.accumulator_bytes * (splits - 1) / splits
        fixed = fixed + rates.cluster_sum + exchanged / rates.sm_exchange_bytes + rates.exchanged_chunk * block.chunks
    power = block.flops / rates.sustained_flops + sum(l2_bytes) / rates.sustained_l2_bytes
    fetching = _short_runs(a, rows, rates), _short_runs(b, columns, rates)
    return TileCost(block, worker.cluster, step, power, l2_bytes, fetching, _finish_us(worker, traffic, rates), fixed)


def _short_runs(operand: OperandCost, blocks: Numbers, rates: Rates) -> Numbers:
    return rates.short_runs * LINE_BYTES / (operand.run_bytes * where(operand.runs_across, blocks, 1))


def _finish_us(worker: Worker, traffic: Traffic, rates: Rates) -> Numbers:
    """Estimates an epilogue. Splits on chip share it, and a ping-pong team does it with half of the SM's warps."""
    block, splits = worker.block, worker.on_chip_splits
    finishers = smaller(splits, block.bundles) if traffic.has_bundles else splits
    computing = block.m * block.n * traffic.instructions / rates.sm_instructions
    work = block.storing + computing * (1 + rates.lone_instructions * (block.teams - 1))
    waiting = rates.staging_turn * larger(0, block.buffer_turns / finishers - 1)
    return rates.tile + rates.group_tile * bool(traffic.grouping) + work * block.teams / finishers + waiting
