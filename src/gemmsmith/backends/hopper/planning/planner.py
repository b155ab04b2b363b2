"""Hopper's part of the search: its configs with their bounds, its cost model, and the copies that operands need."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from gemmsmith.backends.hopper.planning.bounds import Bounds
from gemmsmith.backends.hopper.planning.candidates import candidate_configs
from gemmsmith.backends.hopper.planning.config import WARPGROUP, KernelConfig, oriented
from gemmsmith.backends.hopper.planning.cost import GemmStats, estimate_us
from gemmsmith.backends.hopper.planning.quantized import SCALED_K, loads_can_dequantize, must_dequantize
from gemmsmith.backends.hopper.planning.rates import rates_of
from gemmsmith.backends.hopper.planning.tile_cost import Lines, TileCost, lines_of, tile_cost_of
from gemmsmith.backends.hopper.planning.traits import GemmTraits, both_traits_of
from gemmsmith.planning.extent import Tiling
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.grid import Footprint, Grid, Raster
from gemmsmith.planning.invariance import INVARIANT_TILE_K, with_fixed_order
from gemmsmith.planning.limits import INDEX_LIMIT, check_copy
from gemmsmith.planning.plan import Launch, Mode, Plan, Request, after_dequantizing
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, SECOND_KERNEL_REDUCTIONS, Schedule, ScheduleError
from gemmsmith.planning.search import Details, Search


def best_plan(request: Request) -> Plan:
    gemm, gpu, asked, mode = request
    if asked.warps:
        raise ScheduleError("warps is for backend='triton'; the Hopper back end takes warp_tile")
    if mode.batch_invariant:
        asked = with_fixed_order(asked, gemm)
    reasons = must_dequantize(gemm, mode.batch_invariant)
    if not reasons or gemm.dequantized:
        return HopperSearch(Request(gemm, gpu, asked, mode)).best_plan()
    sides = "".join(reasons)
    if not loads_can_dequantize(gemm, sides):
        return after_dequantizing(gemm, reasons, best_plan(Request(gemm.with_dequantized(sides), gpu, asked, mode)))
    plan = best_plan(Request(gemm.dequantizing(sides), gpu, asked, mode))
    notes = (f"{side} is dequantised as it is loaded, because {why}" for side, why in reasons.items())
    return replace(plan, notes=(*notes, *plan.notes))


class HopperSearch(Search):
    prefers_later = True

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        gemm = request.gemm
        options = _options(both_traits_of(gemm), lines_of(gemm), *request[1:])
        self.configs, self.footprints, self._costs, self._bounds = options
        self._stats, self._rates = GemmStats.of(gemm), rates_of(request.gpu)

    def lower_bounds_us(self) -> Sequence[float]:
        return self._bounds.least_us(self._stats, self.extent, self.request.gpu)

    def split_counts(self, footprint: Footprint, tiling: Tiling) -> Iterable[int]:
        on_chip = footprint.on_chip_splits
        filling = max(1, min(footprint.resident // max(1, tiling.likely_tiles), tiling.k_steps // on_chip))
        peers = filling // 2, filling * 3 // 4, filling
        if on_chip == 1:
            return {max(2, count) for count in peers}
        return {on_chip * max(1, count) for count in (1, *peers)}

    def stream_workers(self, footprint: Footprint, tiling: Tiling) -> Iterable[int]:
        most, tiles = footprint.resident, tiling.tiles
        return {max(1, min(most, tiles * tiling.k_steps // 4)), min(most, max(1, 2 * tiles))}

    def estimate_us(self, number: int, grid: Grid) -> float:
        config, cost, resident = self.configs[number], self._costs[number], self.footprints[number].resident
        return estimate_us(self._stats, config, cost, grid, resident, self.request.gpu, self._rates)

    def details(self, number: int, grid: Grid) -> Details:
        config: KernelConfig = self.configs[number]
        gemm, asked = self.request.gemm, self.request.asked
        raster, copied, size = _raster(config, grid, asked), config.copied_operands(gemm), config.cluster_blocks
        for operand in copied:
            check_copy(operand.side, operand.layout.padded_bytes(gemm.batch))
        why = "{} is not aligned and K-major" if copied and gemm.is_quantized else "TMA cannot address {}"
        fields = {
            "backend": "hopper",
            "tile": (*oriented(config.tile, config.swap), config.tile[2]),
            "warp_tile": oriented(config.warp_tile, config.swap),
            "pipeline": config.pipeline,
            "stages": config.shared.stages,
            "prefetch_gap": config.prefetch_gap,
            "cluster": oriented(config.cluster, config.swap),
            "swap": config.swap,
            "swizzle": asked.swizzle or raster.band * config.cluster[raster.bands_of_columns],
            "memory_order": config.memory_order,
            "on_chip_splits": config.on_chip_splits if config.reduction in ON_CHIP_REDUCTIONS else None,
            "load": config.load,
            "store": config.store,
            "tensormap_update": config.tensormap_update,
        }
        return Details(
            raster,
            fields,
            Launch("gemm", grid.workers * size, config.threads.total, size, config.shared.bytes),
            Launch("finish", 0, WARPGROUP, 1, config.shared.epilogue_bytes),
            [Launch(f"copy of {operand.side}") for operand in copied],
            grid.workers * config.map_slot_bytes + sum(operand.layout.padded_bytes(gemm.batch) for operand in copied),
            [f"{why.format(operand.side)}, so it is first copied into padded lines" for operand in copied],
        )


class _Options(NamedTuple):
    """All that the search needs of the candidate configs, and that depends on no size."""

    configs: Sequence[KernelConfig]
    footprints: Sequence[Footprint]
    costs: Sequence[TileCost]
    bounds: Bounds


@lru_cache(maxsize=1024)
def _options(
    both_traits: tuple[GemmTraits, GemmTraits], lines: tuple[Lines, Lines], gpu: Gpu, asked: Schedule, mode: Mode
) -> _Options:
    configs = _configs(both_traits, asked, gpu, mode)
    footprints = [_footprint(config, gpu, mode.reserved_sms) for config in configs]
    costs = [tile_cost_of(config, lines, rates_of(gpu)) for config in configs]
    return _Options(configs, footprints, costs, Bounds.of(configs, costs, footprints, gpu))


@lru_cache(maxsize=512)
def _configs(
    both_traits: tuple[GemmTraits, GemmTraits], asked: Schedule, gpu: Gpu, mode: Mode
) -> Sequence[KernelConfig]:
    # Another kernel's SMs may lie anywhere, and each may break up a cluster, which would then wait for a second wave.
    singly = mode.reserved_sms and not asked.cluster and asked.reduction != "cluster"
    fields = replace(asked, cluster=(1, 1)) if singly else asked
    configs = list(candidate_configs(both_traits, fields, gpu, mode.batch_invariant))
    if singly:
        configs = [config for config in configs if config.cluster_blocks == 1] or configs
    if mode.batch_invariant and asked.split_k != 1 and not asked.tile:
        configs = [
            config
            for config in configs
            if config.tile[2] == (INVARIANT_TILE_K if config.main_loop == "plain" else SCALED_K)
        ]
    if not configs:
        raise ScheduleError("under batch_invariant(), this schedule needs a tile, whose k fixes where its splits end")
    return configs


def _footprint(config: KernelConfig, gpu: Gpu, reserved_sms: int) -> Footprint:
    size, plain = config.cluster_blocks, not (reserved_sms or config.reduction or config.grouping)
    return Footprint(
        tile=config.cluster_tile,
        transposed=config.swap,
        reduction=config.reduction,
        resident=min(gpu.resident_clusters[size - 1], (gpu.sm_count - reserved_sms) // size),  # An SM to each block.
        slot_bytes=config.multicast_blocks * config.products * config.tile[0] * config.tile[1] * 4,
        finish_blocks=config.slices * config.bundles * (config.reduction in SECOND_KERNEL_REDUCTIONS),
        counters_per_lock=config.slices * config.on_chip_splits,
        cluster_blocks=size,
        on_chip_splits=config.on_chip_splits,
        evens_waves=not config.grouping,
        may_double=plain and config.threads.blocks_per_sm == 2,
    )


def _raster(config: KernelConfig, grid: Grid, asked: Schedule) -> Raster:
    """Chooses bands about as wide as one wave is long, in the direction that reads the least again."""
    counts, sides = (grid.tile_rows, grid.tile_columns), config.cluster_tile
    wave = min(grid.workers, 132 // config.multicast_blocks) / grid.peers
    options = []
    for axis in (0, 1):
        if asked.raster and (asked.raster == "column") != (axis != config.swap):
            continue
        square = max(1.0, math.sqrt(wave * sides[1 - axis] / sides[axis]))
        band = -(-counts[axis] // max(1, round(counts[axis] / square)))
        if config.grouping == "mn"[axis]:  # However many rows a group has, they should read its weights together.
            band = math.ceil(1.5 * square)
        band = -(-asked.swizzle // config.cluster[axis]) if asked.swizzle else band
        band = max(1, min(band, INDEX_LIMIT // max(1, grid.tiles) if config.grouping else counts[axis]))
        elements = counts[axis] * sides[axis] + -(-counts[axis] // band) * counts[1 - axis] * sides[1 - axis]
        options.append((0 if config.grouping == "mn"[axis] else elements, Raster(band, axis == 1)))
    return min(options)[1]
