"""Lower bounds of cost.py's estimates for all candidate configs at once, so that few of them need an estimate."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backends.hopper.planning.config import KernelConfig, oriented
from gemmsmith.backends.hopper.planning.cost import GemmStats, copy_us
from gemmsmith.backends.hopper.planning.rates import RATES
from gemmsmith.backends.hopper.planning.tile_cost import TileCost
from gemmsmith.planning.extent import Extent
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.grid import Footprint
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, SECOND_KERNEL_REDUCTIONS, STREAM_REDUCTIONS

_ROUNDING = 1 - 1e-9


class Bounds(NamedTuple):
    """Each field is an array with a number for each config. Tiles are a cluster's, in the caller's coordinates."""

    tile_m: Any
    tile_n: Any
    tile_k: Any
    resident: Any
    in_waves: Any  # Whether unsplit tiles take whole waves.
    step: Any
    power: Any  # For a step.
    fixed: Any
    late_start: Any  # Once the tiles fill half a wave.
    store: Any
    instruction: Any
    unhidden: Any  # The share of an epilogue that adds to the main loop,
    storing: Any  # and the share that it takes with no main loop at all.
    finishes: Any  # Whether the last epilogue is this kernel's.
    never_alone: Any  # Infinity if it always sums splits through global memory, and otherwise zero.
    reducing: Any  # The least that this takes, or infinity if they never do,
    peer: Any  # what each peer adds,
    slice: Any  # and what each peer adds for each tile.
    copies_a: Any
    copies_b: Any

    @staticmethod
    def of(
        configs: Sequence[KernelConfig], costs: Sequence[TileCost], footprints: Sequence[Footprint], gpu: Gpu
    ) -> "Bounds":
        rows = zip(configs, costs, footprints, strict=True)
        bounds = [_bounds_of(config, cost, footprint.resident, gpu) for config, cost, footprint in rows]
        return Bounds(*np.array(bounds, dtype=float).T.copy())

    def least_us(self, stats: GemmStats, extent: Extent, gpu: Gpu) -> list[float]:
        """Returns each config's bound, which holds on any grid that the planner makes by itself."""
        tiles, k_steps = self._tilings(extent)
        waves, depth, finish = (
            tiles / self.resident,
            k_steps * self.step,
            self.store + self.instruction * stats.instructions,
        )
        memory, power = stats.bytes / gpu.bytes_per_us, _eighth_power(tiles * k_steps * self.power)

        def slowest(rounds: Any, fetching: Any) -> Any:
            epilogues = np.maximum(rounds - 1.0, 0.0) * finish
            sm = np.maximum(rounds * depth + self.unhidden * epilogues, self.storing * epilogues)
            return (_eighth_power(sm) + (fetching + power)) ** 0.125

        # With one peer to a tile, SMs may be idle. Each further one shortens the main loop and lengthens the reduction.
        rounds = np.maximum(np.where(self.in_waves, np.ceil(waves), waves), 1.0)
        alone = slowest(rounds, memory**8 * np.minimum(waves + 1e-9, 1.0) ** (-8 * RATES.sparse_fetch))
        peer = self.peer + tiles * self.slice
        together = self.reducing + np.maximum(slowest(waves, memory**8) + (peer + peer), 2.0 * np.sqrt(depth * peer))
        least = np.minimum(alone + self.never_alone, together)
        least += self.fixed + self.finishes * finish + self.late_start * (waves > 0.5)
        for copied, nbytes in zip((self.copies_a, self.copies_b), stats.operand_bytes, strict=True):
            least += copied * copy_us(nbytes, gpu)
        bounds: list[float] = (least * _ROUNDING).tolist()
        return bounds

    def _tilings(self, extent: Extent) -> tuple[Any, Any]:
        """Returns the likely tiles and their K steps, as `Extent.tiling` gives them, for every config."""
        if extent.members:
            m, n, k = np.array(extent.members, float).T[:, :, None]
            counts = np.ceil(m / self.tile_m) * np.ceil(n / self.tile_n)
            tiles = counts.sum(0)
            return tiles, np.rint((counts * np.ceil(k / self.tile_k)).sum(0) / np.maximum(tiles, 1))
        sides = zip("mnk", extent[1:4], (self.tile_m, self.tile_n, self.tile_k), strict=True)
        rows, columns, k_steps = (
            _ragged_tiles(extent, size, side) if axis == extent.grouping else np.ceil(size / side)
            for axis, size, side in sides
        )
        if extent.grouping in ("m", "n"):
            return rows * columns, k_steps
        return rows * columns * float(extent.batches), np.ceil(k_steps / extent.batches) if extent.grouping else k_steps


def _eighth_power(values: Any) -> Any:
    return np.square(np.square(np.square(values)))  # Several times quicker than `**`.


def _ragged_tiles(extent: Extent, size: int, side: Any) -> Any:
    most, (groups, widest) = (size + min(extent.batches + 1, size) * (side - 1)) // side, extent.uneven_groups(size)
    full = np.floor(max(0, widest) / side)
    return np.minimum(most, np.rint(groups * ((full + 1) * (1 - full * side / (2 * max(1, widest))))))


def _bounds_of(config: KernelConfig, cost: TileCost, resident: int, gpu: Gpu) -> Bounds:
    reduction, has_sm = config.reduction, config.threads.blocks_per_sm == 1
    second, streams = reduction in SECOND_KERNEL_REDUCTIONS, reduction in STREAM_REDUCTIONS
    speed = min(1, (1 + RATES.mixed_input_crowding) / 2) if config.main_loop == "mixed_input" and not has_sm else 1
    exposed = 1 if has_sm else 0 if config.main_loop == "mixed_input" else min(1, RATES.paired_share)
    unhidden, storing = (RATES.unhidden_share, RATES.unhidden_share + 0.5) if config.pipeline == "pingpong" else (1, 1)
    reducing = RATES.second_kernel if second else RATES.counter if reduction else np.inf
    if streams:
        reducing = RATES.stream_hop + cost.accumulator_bytes / RATES.sm_stream_bytes + RATES.counter / 2
    return Bounds(
        *oriented(config.cluster_tile, config.swap),
        tile_k=config.tile[2],
        resident=resident or 1,
        in_waves=has_sm,
        step=cost.step / config.on_chip_splits * speed * (1 + RATES.stream_step * streams),
        power=config.multicast_blocks * cost.step_power * 132 / gpu.sm_count,
        fixed=cost.fixed,
        late_start=RATES.late_start * (has_sm and not streams),
        store=cost.store,
        instruction=cost.instruction,
        unhidden=unhidden * exposed,
        storing=storing * exposed,
        finishes=not second,
        never_alone=0 if reduction in (None, *ON_CHIP_REDUCTIONS) else np.inf,
        reducing=reducing,
        peer=RATES.summed_slice * second,
        slice=config.multicast_blocks
        * cost.accumulator_bytes
        / RATES.workspace_bytes
        * (1 if second else 0 if streams else 0.5),
        copies_a=config.padded[config.side_of("a")],
        copies_b=config.padded[config.side_of("b")],
    )
