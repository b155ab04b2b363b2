"""The axes of the space of kernels, and the values of each that a schedule leaves open."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from gemmsmith.backends.hopper.planning.fp32 import FP32_K, IEEE_K
from gemmsmith.backends.hopper.planning.geometry import (
    LONGEST_SIDE,
    MOST_CLUSTER_BLOCKS,
    MOST_CONSUMERS,
    WGMMA_K,
    WGMMA_M,
    oriented,
)
from gemmsmith.backends.hopper.planning.quantized import CODED_LOOPS, SCALED_K, UNSCALED_LOOPS
from gemmsmith.backends.hopper.planning.traits import GemmTraits, is_turned, stored_length
from gemmsmith.planning.elementwise import Numbers, distinct, floor_div, larger, smaller
from gemmsmith.planning.extent import Tiling
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.grid import Footprint, Grid, grids
from gemmsmith.planning.invariance import INVARIANT_TILE_K
from gemmsmith.planning.plan import Mode
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, STREAM_REDUCTIONS, Schedule

_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4))
_CLUSTER_SPLITS = (2, 3, 4, 8)
_WIDTHS = (*range(8, 128, 8), *range(128, LONGEST_SIDE + 1, 16))
_PLAIN_K = 64  # A line of 128 bytes.
_MOST_ACCUMULATORS = 256 * 208  # The rest of an SM's registers are needed for other things.
_LEAST_SHARED_K = 512  # No reduction pays under this, or in fp32 under half as much.


class Sharing(NamedTuple):
    """How workers share a tile's K."""

    reduction: str | None = None
    on_chip_splits: int | None = None


class Tile(NamedTuple):
    """What one block computes, and how. `sides` are in the caller's coordinates."""

    sides: tuple[int, int, int]
    swap: bool
    pipeline: str
    load: str


class Axes(NamedTuple):
    """All that the space depends on but sizes. A field that the schedule sets leaves its axis one value."""

    both_traits: tuple[GemmTraits, GemmTraits]  # Without and with `swap`.
    asked: Schedule
    gpu: Gpu
    mode: Mode

    @property
    def main_loop(self) -> str | None:
        return self.both_traits[0].main_loop or self.both_traits[1].main_loop

    @property
    def plain_k(self) -> int:
        return _PLAIN_K if self.main_loop == "plain" else SCALED_K if self.main_loop in CODED_LOOPS else FP32_K

    def tiles(self, m: int, n: int, least_k: int, most_k: int) -> Iterator[Tile]:
        """Yields the plainest tile, and then all that are no larger than a product of up to these sizes can use."""
        asked, depths = self.asked, self._depths(least_k, most_k)
        pipelines = (asked.pipeline,) if asked.pipeline else ("cooperative", "pingpong")
        for plainest, swap, load, pipeline in product((True, False), self._swaps(), self._loads(), pipelines):
            if asked.tile:
                yield from [Tile(asked.tile, swap, pipeline, load)] * plainest
                continue
            heights, widths = self._sides(swap, *((WGMMA_M, WGMMA_M) if plainest else oriented((m, n), swap)))
            fitting = (shape for shape in product(heights, widths, depths) if self._may_fit(shape, swap, pipeline))
            shapes = [(heights[-1], widths[-1], depths[0])] if plainest else fitting
            yield from (Tile((*oriented(shape, swap), shape[2]), swap, pipeline, load) for shape in shapes)

    def clusters(self) -> tuple[tuple[int, int], ...]:
        if self.asked.cluster:
            return (self.asked.cluster,)
        # Another kernel's SMs may lie anywhere, and each may break up a cluster, which would wait for a second wave.
        if self.mode.reserved_sms and self.asked.reduction != "cluster":
            return _CLUSTERS[:1]
        return _CLUSTERS[:3] if self.both_traits[0].grouping else _CLUSTERS  # Few groups fill a wider one.

    def sharings(self, most_k: int) -> list[Sharing]:
        """Lists the ways to share K, plainest first."""
        asked, splits, reduction = self.asked, self.asked.split_k, self.asked.reduction
        in_clusters = asked.distribution != "persistent" and not (self.mode.reserved_sms and not asked.cluster)
        if reduction in ON_CHIP_REDUCTIONS:
            if asked.on_chip_splits or splits:
                return [Sharing(reduction, asked.on_chip_splits or self._on_chip_splits(splits or 1, reduction))]
            return [Sharing(reduction, count) for count in _CLUSTER_SPLITS]
        if reduction:
            return [Sharing(reduction)]
        if asked.distribution == "stream_k":
            return [Sharing(name) for name in STREAM_REDUCTIONS]
        if splits and splits > 1:
            # Under batch invariance, only what adds the splits one after another.
            on_chip = self._on_chip_splits(splits, "cluster")
            in_clusters &= on_chip == splits or not self.mode.batch_invariant
            return [Sharing("last_arrival"), Sharing("serial"), *[Sharing("cluster", on_chip)] * in_clusters]
        sharings = [Sharing()]
        if self.both_traits[0].scatters or most_k < _LEAST_SHARED_K * min(_PLAIN_K, self.plain_k) // _PLAIN_K:
            return sharings
        if not splits and (self.both_traits[0].grouping or self.both_traits[0].exchange or self.mode.reserved_sms):
            sharings.append(Sharing("last_arrival"))  # Those stay one launch, and a second kernel takes every SM.
        elif not splits:
            sharings += [Sharing("buffers"), *[Sharing("cluster", count) for count in _CLUSTER_SPLITS] * in_clusters]
            sharings += [Sharing("local", MOST_CONSUMERS)] * (in_clusters and self.main_loop == "mixed_input")
        return sharings + [Sharing("tree")] * (not asked.distribution and not self.mode.batch_invariant)

    def grids(self, footprint: Footprint, tiling: Tiling) -> Iterator[Grid]:
        return grids(footprint, tiling, self.asked, self.mode.reserved_sms, _counts(footprint, tiling))

    def _may_fit(self, shape: tuple[int, int, int], swap: bool, pipeline: str) -> bool:
        """Rules out at a glance most tiles that lack registers, or room for a ring."""
        (m, n, k), traits = shape, self.both_traits[swap]
        a, b = (stored_length(operand, k) * operand.dtype.itemsize for operand in traits.operands)
        accumulators = traits.products * m * n * (2 if pipeline == "pingpong" else 1)
        accumulators *= 2 if self.main_loop in ("split", "ieee") else 1
        stages = 2 if k <= self.plain_k else 3 + (self.main_loop in UNSCALED_LOOPS)
        return accumulators <= _MOST_ACCUMULATORS and stages * (m * a + n * b) < self.gpu.shared_bytes

    def _swaps(self) -> tuple[bool, ...]:
        if self.asked.swap is not None:
            return (self.asked.swap,)
        if not all(traits.main_loop for traits in self.both_traits):
            return (self.both_traits[0].main_loop is None,)
        sides = self.asked.tile or self.asked.warp_tile
        return (True, False) if sides and sides[0] % WGMMA_M and not sides[1] % WGMMA_M else (False, True)

    def _loads(self) -> tuple[str, ...]:
        if self.asked.load:
            return (self.asked.load,)
        addressable = all(operand.access != "threads" for operand in self.both_traits[0].operands)
        return ("tma",) if addressable or self.main_loop in CODED_LOOPS else ("tma", "threads")

    def _sides(self, swap: bool, m: int, n: int) -> list[list[int]]:
        """Lists heights and widths in the kernel's coordinates, each up to the first that covers the product."""
        warp_tile = oriented(self.asked.warp_tile or (1, 1), swap)
        widths = range(8, LONGEST_SIDE + 1, 8) if self.asked.warp_tile else _WIDTHS
        least = SCALED_K if is_turned(self.both_traits[swap].operands[0]) else WGMMA_M
        axes = zip((range(least, LONGEST_SIDE + 1, least), widths), (m, n), strict=True)
        result = []
        for (sides, size), warp, block in zip(axes, warp_tile, self.both_traits[swap].output_block, strict=True):
            whole = [side for side in sides if side % warp == side % block == 0] or [warp]
            result.append(whole[: 1 + sum(side < size for side in whole)])
        return result

    def _depths(self, least_k: int, most_k: int) -> list[int]:
        plain = self.main_loop == "plain"
        if self.mode.batch_invariant and self.asked.split_k != 1:
            return [INVARIANT_TILE_K if plain else self.plain_k]
        depths = [self.plain_k, *(deep for deep in (2 * self.plain_k, 4 * self.plain_k) if deep < min(2 * most_k, 512))]
        if plain and (self.asked.stages or 0) > 8:  # A ring that the user wants deep may need shallow stages.
            depths.append(2 * WGMMA_K)
        if plain and least_k <= 2 * WGMMA_K:
            depths.append(WGMMA_K if least_k <= WGMMA_K else 2 * WGMMA_K)
        if self.main_loop == "ieee" and least_k <= 4 * FP32_K:  # Padding costs as many multiply-adds.
            depths += [depth for depth in range(IEEE_K, FP32_K, IEEE_K) if depth < most_k + IEEE_K]
        return depths

    def _on_chip_splits(self, splits: int, reduction: str | None) -> int:
        """Spreads the splits evenly over as few workers as can hold them. The count depends only on the schedule."""
        asked = self.asked
        if reduction == "cluster":
            cluster = asked.cluster or (1, 1)
            most = MOST_CLUSTER_BLOCKS // (cluster[0] * cluster[1])
        elif asked.tile:
            tile, warp_tile = asked.tile, asked.warp_tile or asked.tile
            team = tile[0] * tile[1] // (warp_tile[0] * warp_tile[1])
            most = MOST_CONSUMERS // max(1, team, tile[0] * tile[1] // (64 * 128))
        else:
            most = MOST_CONSUMERS
        peers = -(-splits // max(2, most))
        return -(-splits // peers)


def _counts(footprint: Footprint, tiling: Tiling) -> Iterator[Numbers]:
    """Yields the counts of Stream-K's workers, or of splits, that about fill the GPU."""
    resident, on_chip, tiles = larger(1, footprint.resident), footprint.on_chip_splits, larger(1, tiling.likely_tiles)
    if footprint.reduction in STREAM_REDUCTIONS:
        most = larger(1, smaller(resident, floor_div(tiles * tiling.k_steps, 4)))
        yield from distinct(most, smaller(resident, 2 * tiles))
        return
    filling = smaller(floor_div(resident, tiles), floor_div(tiling.k_steps, on_chip))
    peers = [floor_div(filling, 2), floor_div(filling * 3, 4), filling]
    if footprint.reduction in ON_CHIP_REDUCTIONS:
        yield from distinct(on_chip, *[on_chip * larger(1, count) for count in peers])
    else:
        yield from distinct(*[larger(2, count) for count in peers])
