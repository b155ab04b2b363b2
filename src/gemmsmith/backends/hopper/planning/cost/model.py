"""Estimates how long a kernel config takes on a grid, or an array of them on an array of grids.

A kernel takes about as long as the slowest of its busiest SM, L2, device memory and the power limit,
plus what nothing overlaps: the launch, the last epilogue and the reduction. A large 16-bit product is ranked by its
speed under sustained load, where the clock follows the power that it draws.
"""

from typing import NamedTuple

from gemmsmith.backends.hopper.planning.cost.block import BlockCost
from gemmsmith.backends.hopper.planning.cost.rates import Rates, slowest
from gemmsmith.backends.hopper.planning.cost.tile import TileCost
from gemmsmith.backends.hopper.planning.cost.traffic import Bytes, Traffic
from gemmsmith.backends.hopper.planning.geometry import oriented
from gemmsmith.ir.gemm import likely_groups
from gemmsmith.planning.elementwise import Numbers, anywhere, bit_length, ceil_div, floor_div, larger, smaller, where
from gemmsmith.planning.extent import Extent
from gemmsmith.planning.gpus import GPUS, Gpu
from gemmsmith.planning.grid import Footprint, Grid
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, SECOND_KERNEL_REDUCTIONS

_CROWDED_SHARE = 0.75  # Of the SMs.
_LARGE_SIDE = 512  # A product starts to count as large once M and N pass this, and does in full at twice as much.
_FITTED_SMS = GPUS["h100"].sm_count


class CostModel(NamedTuple):
    """The cost model for one Gemm's traffic and sizes."""

    traffic: Traffic
    extent: Extent
    bytes: Bytes
    gpu: Gpu
    rates: Rates

    @staticmethod
    def of(traffic: Traffic, extent: Extent, gpu: Gpu, rates: Rates) -> "CostModel":
        return CostModel(traffic, extent, traffic.bytes_at(extent), gpu, rates)

    def estimate_us(self, cost: TileCost, footprint: Footprint, grid: Grid) -> Numbers:
        rates, block, size, reduction = self.rates, cost.block, footprint.cluster_blocks, footprint.reduction
        grouping, resident, units = self.extent.grouping, larger(1, footprint.resident), grid.likely_tiles * grid.peers
        workers = larger(1, smaller(grid.workers, units) if grouping and not grid.streams else grid.workers)
        sm, turns = self._busiest_sm(cost, reduction, grid, workers, ceil_div(workers, resident))
        waiting = sm * block.latency / cost.step  # If each step did no more than wait for its stage.
        fetched, largeness = self._fetched(cost, footprint, grid, resident / workers), self._largeness()
        if is_large := anywhere(largeness):
            sm = sm * (1 + largeness * self._drift(cost, grid, turns))
        memory = fetched * larger(1.0, resident / workers) ** rates.sparse_fetch / self.gpu.bytes_per_us
        memory = (memory**2 + (rates.starving * waiting) ** 2) ** 0.5
        shared = slowest(memory, *self._l2_and_power_us(cost, footprint, grid, resident / workers))
        total = slowest(sm, shared)
        if not grid.streams:
            # A thin last wave cannot borrow the bandwidth that the full ones before it lacked.
            before = smaller(1.0, (turns - 1) * smaller(workers, resident * block.blocks_per_sm) / larger(1, units))
            total = total + rates.last_wave * larger(0.0, before * shared + sm / larger(1, turns) - total)
        total = total + rates.exposed_latency * waiting + cost.fixed
        total = total + rates.late_start * (2 * workers > resident * block.blocks_per_sm)
        total = total + rates.crowded_start * ((size > 2) & (workers * size > _CROWDED_SHARE * self.gpu.sm_count))
        if reduction not in SECOND_KERNEL_REDUCTIONS:
            total = total + cost.finish
        elif self.traffic.has_bundles:  # A block takes its bundle's chunks one after another.
            total = total + rates.load_latency * (block.bundle_chunks - 1)
        if is_large:
            total = total * slowest(1.0, self._energy_us(cost, grid, fetched) / total) ** (rates.throttling * largeness)
        if reduction:
            total = total + self._reduction_us(cost, footprint, grid, turns)
        for operand, nbytes in ((block.a, self.bytes.a), (block.b, self.bytes.b)):
            if anywhere(operand.copied):
                total = total + operand.copied * (
                    rates.copy_launch + rates.copy_slowdown * 2 * nbytes / self.gpu.bytes_per_us
                )
        return total

    def _largeness(self) -> Numbers:
        """Returns how far the product counts as large, from 0 to 1."""
        if self.traffic.main_loop not in ("plain", "tf32", "split"):
            return 0.0
        return smaller(1.0, larger(0.0, smaller(self.extent.m, self.extent.n) / _LARGE_SIDE - 1))

    def _drift(self, cost: TileCost, grid: Grid, turns: Numbers) -> Numbers:
        """Drift builds up from tile to tile, and costs as far as one square wave's operands fill L2."""
        block, drift = cost.block, cost.block.drift
        if self.extent.grouping in ("m", "n"):
            along = self.extent.grouping == "n"
            is_sliced = (block.slice_n < block.n) if along else (block.slice_m < block.m)
            drift = drift + self.rates.ragged_drift * is_sliced * (cost.cluster[along] == 1)
        wave_bytes, further = block.stage_bytes * grid.k_steps * self.gpu.sm_count**0.5, larger(0, turns - 1)
        return drift * smaller(1.0, wave_bytes / self.gpu.l2_bytes) * further / (further + self.rates.drift_turns)

    def _energy_us(self, cost: TileCost, grid: Grid, fetched: Numbers) -> Numbers:
        """Returns the time in which the power limit supplies the product's energy. A block with no rows takes none."""
        rates, block = self.rates, cost.block
        steps = self.extent.tiling(block.m, block.n, block.k).likely_tiles * grid.k_steps
        step = block.flops / rates.throttled_flops + block.stage_bytes / rates.throttled_stage_bytes
        step = step + sum(cost.step_l2_bytes) / rates.throttled_l2_bytes
        return (steps * step + fetched / rates.throttled_memory_bytes) * _FITTED_SMS / self.gpu.sm_count

    def _busiest_sm(
        self, cost: TileCost, reduction: str | None, grid: Grid, workers: Numbers, waves: Numbers
    ) -> tuple[Numbers, Numbers]:
        """Returns the busiest SM's time without its last epilogue, and its count of units."""
        rates, block = self.rates, cost.block
        if grid.streams:
            shared_tiles = _shared_tiles(grid)
            whole_waves = ceil_div(grid.likely_tiles - shared_tiles, workers)
            units = whole_waves + ceil_div(shared_tiles, workers)
            steps = whole_waves * grid.k_steps + ceil_div(shared_tiles * grid.k_steps, workers)
            steps = steps * (1 + (rates.fp8_stream_step if self.traffic.main_loop == "fp8" else rates.stream_step))
        else:
            units = ceil_div(grid.likely_tiles * grid.peers, workers)
            steps = units * ceil_div(grid.k_steps, grid.peers if reduction == "local" else grid.splits)
        paired, turns = (waves > 1) & (block.blocks_per_sm == 2), waves * units
        if self.traffic.main_loop == "mixed_input":  # A second block hides the first's latency.
            waves = where(paired, waves - floor_div(waves, 2) * (1 - rates.mixed_input_crowding), waves)
        multiplying = waves * steps * cost.step * self._evenness(block, reduction, turns == units)
        storing = larger(0, waves * units - 1) * cost.finish * where(paired, rates.paired_share, 1)
        time = multiplying + storing
        if anywhere(in_turn := block.teams > 1):
            time = where(in_turn, slowest(multiplying, storing / 2) + rates.unhidden_share * storing, time)
        # Each wave starts with an empty ring.
        return time + where(paired, 0, (waves - 1) * (cost.fixed + rates.load_latency)), turns

    def _evenness(self, block: BlockCost, reduction: str | None, is_one_wave: Numbers) -> Numbers:
        """Returns what the busiest SM's steps take, over what they would if each SM had one whole tile at a time."""
        rates, extent = self.rates, self.extent
        # Where there is room for two blocks, some SM gets two though others have none.
        decodes = self.traffic.main_loop == "mixed_input"
        pairing = rates.pairing if not decodes else rates.split_pairing if reduction else rates.decoding_pairing
        share = 1 + pairing * block.may_pair * is_one_wave
        if extent.grouping in ("m", "n") and not reduction:  # A warpgroup past its group's end leaves the SM to others.
            slices, tiles = (
                extent.tiling(*sides, block.k).likely_tiles
                for sides in ((block.slice_m, block.slice_n), (block.m, block.n))
            )
            share = share * (1 - rates.idle_slice * larger(0.0, 1 - slices / larger(1, tiles * block.warpgroups)))
        return share

    def _l2_and_power_us(
        self, cost: TileCost, footprint: Footprint, grid: Grid, sparseness: Numbers
    ) -> tuple[Numbers, Numbers]:
        """Returns the times that L2 and the power limit would allow. Rows past the edge are not loaded."""
        rates, extent, (above, beside) = self.rates, self.extent, cost.cluster
        rows, columns = oriented((grid.tile_rows, grid.tile_columns), footprint.transposed)
        steps = grid.likely_tiles * grid.k_steps * (above * beside)
        a_filled = 1 if extent.grouping else extent.m / larger(1, rows * above * cost.block.m)
        b_filled = 1 if extent.grouping else extent.n / larger(1, columns * beside * cost.block.n)
        asked = cost.step_l2_bytes[0] * a_filled * self._l2_share(columns, beside)
        asked = asked + cost.step_l2_bytes[1] * b_filled * self._l2_share(rows, above)
        asked = asked * where(footprint.cluster_blocks > 1, larger(1.0, sparseness) ** rates.packing, 1)
        power = cost.step_power * (a_filled * b_filled) ** rates.filled_power * _FITTED_SMS / self.gpu.sm_count
        return steps * asked / rates.l2_bytes, steps * power

    def _fetched(self, cost: TileCost, footprint: Footprint, grid: Grid, sparseness: Numbers) -> Numbers:
        """Estimates the bytes that pass to and from device memory."""
        rates, (a, b, fetched) = self.rates, self.bytes
        fetched = fetched + a * cost.fetching[0] + b * cost.fetching[1]
        if (grouping := self.extent.grouping) in ("m", "n"):
            # Each further tile of a group's rows fetches its weights again.
            groups = likely_groups(self.extent.batches, getattr(self.extent, grouping))
            across = oriented((grid.tile_rows, grid.tile_columns), footprint.transposed)[grouping == "m"]
            readers = grid.likely_tiles / larger(1, groups * across)
            fetched = fetched + (b if grouping == "m" else a) * rates.ragged_reader * smaller(2, larger(0, readers - 1))
        elif not grouping:
            fetched = fetched + self._fetched_again(grid, smaller(1.0, sparseness * cost.block.blocks_per_sm))
        return fetched

    def _l2_share(self, readers: Numbers, sharers: Numbers) -> Numbers:
        share = where(sharers > 1, self.rates.hot_multicast_share, self.rates.hot_share)
        return share + (1 - share) * self.rates.hot_readers / larger(self.rates.hot_readers, readers)

    def _fetched_again(self, grid: Grid, running_share: Numbers) -> Numbers:
        """Estimates the bytes of the operands that have left L2 when a later tile needs them."""
        (a, b, _), matrix_tiles, rates = self.bytes, grid.tile_rows * grid.tile_columns, self.rates
        patches = matrix_tiles * grid.peers / (larger(1, grid.workers) * running_share)  # Each is about square.
        again = (larger(1.0, patches) ** 0.5 - 1) * (rates.later_waves * 2 * (a * b) ** 0.5)
        if grid.streams:
            again = again + rates.stream_reader * (a + b) * _shared_tiles(grid) / larger(1, grid.tiles)
        return again * (matrix_tiles > 1) * smaller(1.0, (a + b) / larger(1, self.extent.batches) / self.gpu.l2_bytes)

    def _reduction_us(self, cost: TileCost, footprint: Footprint, grid: Grid, turns: Numbers) -> Numbers:
        """Estimates the time to sum a tile's splits through global memory."""
        rates, reduction, nbytes, peers = self.rates, footprint.reduction, cost.block.accumulator_bytes, grid.peers
        if grid.streams:
            others = ceil_div(grid.workers, larger(1, _shared_tiles(grid))) - 1
            hops = larger(1, others if reduction == "linear" else bit_length(others))
            passed = grid.workers * footprint.slot_bytes / rates.stream_bytes
            return hops * (rates.stream_hop + nbytes / rates.sm_stream_bytes) + rates.counter / 2 + passed
        moving = grid.likely_tiles * peers * footprint.slot_bytes / rates.workspace_bytes
        if reduction in SECOND_KERNEL_REDUCTIONS:
            second = rates.second_kernel + rates.counter / 2 * (reduction == "counted")
            finishing = footprint.finish_blocks * rates.finish_block + footprint.slot_bytes / rates.finished_bytes
            return second + rates.summed_slice * peers + moving + grid.likely_tiles * finishing
        hop = nbytes / footprint.on_chip_splits / rates.sm_workspace_bytes
        links = peers - 1 if reduction == "serial" else 1
        reads = 1 if reduction in ("serial", "atomic") else peers
        time = turns * links * (rates.counter + (1 + reads) * hop) + moving / 2
        return time * (peers > 1) if reduction in ON_CHIP_REDUCTIONS else time


def _shared_tiles(grid: Grid) -> Numbers:
    return larger(0, grid.likely_tiles - grid.whole_tiles)
