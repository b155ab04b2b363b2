"""Every kernel that a product could have, as a table that the cost model weighs all at once.

A row is a block, in a cluster, with a way to share K. Only a row that is chosen is completed into a config.
"""

from collections.abc import Iterator

import numpy as np

from gemmsmith.backends.hopper.planning.axes import Axes, Sharing
from gemmsmith.backends.hopper.planning.blocks import Block, blocks_of, config_of, is_cramped
from gemmsmith.backends.hopper.planning.config import KernelConfig
from gemmsmith.backends.hopper.planning.cost.block import BlockCost, OperandCost, block_cost_of
from gemmsmith.backends.hopper.planning.cost.model import CostModel
from gemmsmith.backends.hopper.planning.cost.rates import Rates, rates_of
from gemmsmith.backends.hopper.planning.cost.tile import Worker, tile_cost_of
from gemmsmith.backends.hopper.planning.cost.traffic import Traffic
from gemmsmith.backends.hopper.planning.geometry import MOST_CLUSTER_BLOCKS, oriented
from gemmsmith.planning.elementwise import Numbers
from gemmsmith.planning.extent import Extent
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.grid import workspace_bytes
from gemmsmith.planning.schedule import SECOND_KERNEL_REDUCTIONS, STREAM_REDUCTIONS, ScheduleError
from gemmsmith.planning.search import WORKSPACE_LIMIT, Option

_MOST_STREAMED_WAVES = 12  # Past this many, a thin last wave costs less than Stream-K does.
_WASTEFUL = 100  # What a workspace past the limit multiplies an estimate by.
_CHUNK = 1 << 13  # Estimates that are made together, and whose arrays stay in the CPU's cache.


def option_of(config: KernelConfig, traffic: Traffic, gpu: Gpu, reserved_sms: int, rates: Rates) -> Option:
    block, cluster = block_cost_of(config, traffic.lines, rates), oriented(config.cluster, config.swap)
    worker = Worker(block, cluster, config.reduction, config.on_chip_splits)
    footprint = worker.footprint(bool(config.grouping), gpu, reserved_sms)
    footprint = footprint._replace(tile=config.cluster_tile, transposed=config.swap)
    return Option(config, footprint, tile_cost_of(worker, traffic, rates))


class Space:
    """The kernels for products from the size `least` to the size `most`. It raises if the schedule allows none."""

    def __init__(self, axes: Axes, traffic: Traffic, least: Extent, most: Extent) -> None:
        self._axes, self._traffic, self._rates = axes, traffic, rates_of(axes.gpu)
        self._sharings = axes.sharings(most.k)
        tiles = list(dict.fromkeys(axes.tiles(most.m, most.n, least.k, most.k)))
        bases, completed = [self._base(sharing) for sharing in self._sharings], blocks_of(axes)
        found = [(base, block) for base in dict.fromkeys(bases) for tile in tiles for block in completed.of(tile, base)]
        if not found:
            completed.completed(tiles[0], bases[0])  # Its error speaks of what the user set.
        found = [pair for pair in found if not pair[1].is_cramped] or found
        self._blocks: list[Block] = [block for _, block in found]
        costs = [block_cost_of(block.config, traffic.lines, self._rates) for block in self._blocks]
        self._costs = np.array([(*cost[:-2], *cost.a, *cost.b) for cost in costs], float).T

        clusters, places = axes.clusters(), np.array([bases.index(base) for base, _ in found])
        sharing, cluster, block = np.indices((len(bases), len(clusters), len(found))).reshape(3, -1)
        cluster = np.array(clusters)[cluster]
        self._rows = np.column_stack([block, cluster, sharing])
        fits = places[block] == np.array([bases.index(base) for base in bases])[sharing]
        fits &= (cluster <= np.array([kept.largest_cluster for kept in self._blocks])[block]).all(1)
        self._rows = self._rows[fits]
        self._rows = self._rows[self._worth_weighing(least, most)]

    def __len__(self) -> int:
        return len(self._rows)

    def tiles(self, rows: Numbers) -> Numbers:
        """Returns each row's m, n and k for a whole worker."""
        block, above, beside, _ = self._rows[rows].T
        m, n, k = self._costs[:3, block]
        return np.column_stack([m * above, n * beside, k])

    def sharings(self, rows: Numbers) -> Numbers:
        """Returns a number for each row's way to share K."""
        return self._rows[rows, 3]

    def option(self, row: int) -> Option | None:
        """Completes a row, or returns None if it turns out not to fit."""
        number, above, beside, sharing = self._rows[row].tolist()
        axes, block = self._axes, self._blocks[number]
        try:
            config = config_of(axes, block.tile, block.stages, (above, beside), self._sharings[sharing])
        except ScheduleError:
            return None
        if is_cramped(config, axes.both_traits[config.swap]) and not block.is_cramped and not axes.asked.reduction:
            return None
        return option_of(config, self._traffic, axes.gpu, axes.mode.reserved_sms, self._rates)

    def times(self, rows: Numbers, extent: Extent) -> Numbers:
        """Estimates these rows on their best grids, with a column for each of the extent's sizes."""
        axes, columns = self._axes, np.broadcast(*extent[1:4]).size
        model, best = CostModel.of(self._traffic, extent, axes.gpu, self._rates), np.full((len(rows), columns), np.inf)
        for places, worker in self._workers(rows, max(1, _CHUNK // columns)):
            footprint = worker.footprint(bool(extent.grouping), axes.gpu, axes.mode.reserved_sms)
            cost = tile_cost_of(worker, self._traffic, self._rates)
            for grid in axes.grids(footprint, extent.tiling(*footprint.tile)):
                time = model.estimate_us(cost, footprint, grid)
                time = time * np.where(workspace_bytes(footprint, grid) < WORKSPACE_LIMIT, 1, _WASTEFUL)
                best[places] = np.minimum(best[places], np.where(grid.refused, np.inf, time))
        # CPUs differ in the last bits of a power, and all must choose alike.
        return best.astype(np.float32).astype(float)

    def _workers(self, rows: Numbers, most: int) -> Iterator[tuple[Numbers, Worker]]:
        """Yields up to `most` rows at a time that have one reduction, with their places among `rows`."""
        table = self._rows[rows]
        splits = np.array([sharing.on_chip_splits or 1 for sharing in self._sharings], float)
        for reduction in dict.fromkeys(sharing.reduction for sharing in self._sharings):
            (places,) = np.array([way.reduction == reduction for way in self._sharings])[table[:, 3]].nonzero()
            for start in range(0, len(places), most):
                block, above, beside, sharing = table[places[start : start + most]].T[:, :, None]
                cluster = above.astype(float), beside.astype(float)
                worker = Worker(_block_costs(self._costs[:, block]), cluster, reduction, splits[sharing])
                yield places[start : start + most], worker

    def _base(self, sharing: Sharing) -> Sharing:
        """Returns the sharing that this one's blocks are completed for. Most leave a block as the plainest has it."""
        changes_blocks = sharing.reduction == "local" or (
            sharing.reduction in SECOND_KERNEL_REDUCTIONS and self._traffic.has_bundles
        )
        return sharing if changes_blocks else self._sharings[0]

    def _worth_weighing(self, least: Extent, most: Extent) -> Numbers:
        """Marks the rows that can run and that waste no blocks. The plainest cluster and sharing always stay."""
        keep = np.empty(len(self), bool)
        for places, (block, (above, beside), reduction, splits) in self._workers(np.arange(len(self)), len(self)):
            blocks = above * beside * (splits if reduction == "cluster" else 1)
            useful = blocks <= MOST_CLUSTER_BLOCKS
            if not self._axes.asked.cluster:
                useful &= (block.m * (above - 1) < max(1, most.m)) & (block.n * (beside - 1) < max(1, most.n))
            if reduction != self._sharings[0].reduction and not self._sharings[0].reduction:
                waves = least.tiling(block.m, block.n, block.k).likely_tiles / self._axes.gpu.sm_count
                useful &= (waves < (_MOST_STREAMED_WAVES if reduction in STREAM_REDUCTIONS else 1)) & (block.teams == 1)
                # Two blocks may land on one SM while another idles, which a second kernel would wait for.
                useful &= (block.blocks_per_sm == 1) | (reduction not in SECOND_KERNEL_REDUCTIONS)
            keep[places] = useful[:, 0]
        return keep


def _block_costs(costs: Numbers) -> BlockCost:
    """Groups the flat columns of block costs as `BlockCost` has them."""
    size = len(OperandCost._fields)
    return BlockCost._make([*costs[: -2 * size], OperandCost(*costs[-2 * size : -size]), OperandCost(*costs[-size:])])
