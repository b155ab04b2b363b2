"""How a problem's tiles and K steps are dealt to a Triton kernel's programs. None of it is compiled in."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gemmsmith.planning.extent import Extent, Tiling
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.schedule import SECOND_KERNEL_REDUCTIONS, Schedule, ScheduleError
from gemmsmith.planning.triton.design import Design

_INDEX_LIMIT = 2**31
_REGISTERS = 65536  # Of an SM.


class Grid(NamedTuple):
    distribution: str
    tiling: Tiling
    workers: int
    splits: int = 1
    whole_tiles: int = 0  # Under Stream-K.
    band: int = 1
    bands_of_columns: bool = False


def blocks_per_sm(design: Design, gpu: Gpu) -> int:
    threads = design.warps * gpu.features.warp_size
    sums = design.products * design.tile[0] * design.tile[1]
    registers = min(255, sums // threads + (64 if design.traffic.dtype in ("bfloat16", "float16") else 96)) * threads
    return max(1, min(gpu.shared_bytes // design.shared_bytes, _REGISTERS // registers, 5))


def grids(extent: Extent, design: Design, gpu: Gpu, asked: Schedule, reserved_sms: int) -> Iterator[Grid]:
    """Those worth considering. Raises if there is none."""
    tiling = extent.tiling(*design.tile)
    # Where SMs are reserved, a second block might land on one of them.
    resident = gpu.sm_count - reserved_sms if reserved_sms else gpu.sm_count * blocks_per_sm(design, gpu)
    if reserved_sms and (asked.blocks or 0) > resident:
        raise ScheduleError(f"blocks={asked.blocks} passes the {resident} that reserve_sms({reserved_sms}) leaves")
    if design.streams:
        yield from _stream_grids(tiling, asked, asked.blocks or min(resident, gpu.sm_count))
        return
    for splits in _split_counts(design, tiling, asked, resident, gpu.sm_count):
        jobs = tiling.tiles * splits
        if jobs >= _INDEX_LIMIT:
            raise ScheduleError(f"{tiling.tiles} tiles with split_k={splits} pass the limit of 2^31 - 1 blocks")
        workers = _persistent_workers(design, jobs, splits, asked, resident) if design.loops else jobs
        if asked.blocks and asked.blocks != workers:
            raise ScheduleError(f"distribution='tile' takes {jobs} blocks here, not blocks={asked.blocks}")
        if reserved_sms and max(workers, finish_blocks(design, tiling)) > resident:
            raise ScheduleError(f"this schedule needs more blocks than the {resident} that reserve_sms leaves")
        yield Grid("persistent" if design.loops else "tile", tiling, workers, splits)


def _split_counts(design: Design, tiling: Tiling, asked: Schedule, resident: int, sms: int) -> set[int]:
    if asked.split_k or not design.reduction:
        return {asked.split_k or 1}
    fillings = (blocks // max(1, tiling.likely_tiles) for blocks in (sms // 2, sms, 2 * sms, resident, 2 * resident))
    return {max(2, min(filling, tiling.k_steps // 2, 64)) for filling in fillings}


def _persistent_workers(design: Design, jobs: int, splits: int, asked: Schedule, resident: int) -> int:
    # A serial split waits for the one before it, which must be with the worker before this one.
    together = splits if design.reduction == "serial" else 1
    if asked.blocks and asked.blocks % together:
        raise ScheduleError(f"blocks={asked.blocks} must be a multiple of {together} with reduction='serial'")
    return asked.blocks or min(jobs, max(1, resident // together) * together)


def _stream_grids(tiling: Tiling, asked: Schedule, workers: int) -> Iterator[Grid]:
    full_waves = tiling.tiles // workers
    for waves in {full_waves, max(0, full_waves - 1)} if asked.whole_waves is None else {asked.whole_waves}:
        whole = min(tiling.tiles, waves * workers) if tiling.k_steps else tiling.tiles
        if max(tiling.tiles, (tiling.tiles - whole) * tiling.k_steps) >= _INDEX_LIMIT:
            raise ScheduleError(f"Stream-K shares at most 2^31 - 1 K steps, and whole_waves={waves} leaves more")
        yield Grid("stream_k", tiling, workers, whole_tiles=whole)


def with_raster(design: Design, grid: Grid, asked: Schedule, gpu: Gpu) -> Grid:
    """Bands about as wide as one wave is long."""
    (m, n, _), tiling = design.tile, grid.tiling
    by_columns = (
        asked.raster == "column"
        if asked.raster
        else not design.traffic.grouping and tiling.columns * n < tiling.rows * m
    )
    wave = min(grid.workers, gpu.sm_count * blocks_per_sm(design, gpu)) / grid.splits
    square = max(1, round(math.sqrt(wave * (m / n if by_columns else n / m))))
    return grid._replace(band=asked.swizzle or square, bands_of_columns=by_columns)


def finish_blocks(design: Design, tiling: Tiling) -> int:
    return tiling.tiles * (design.tile[0] // design.finish_rows) if design.reduction in SECOND_KERNEL_REDUCTIONS else 0


def workspace_bytes(design: Design, grid: Grid) -> int:
    tiles = grid.tiling.tiles
    slots = {None: 0, "atomic": tiles, "serial": tiles, "linear": grid.workers, "tree": 2 * grid.workers}
    return slots.get(design.reduction, tiles * grid.splits) * design.products * design.tile[0] * design.tile[1] * 4


def counter_count(design: Design, grid: Grid) -> int:
    """The first deals tickets."""
    if design.reduction in (None, "buffers"):
        return 0
    return 1 + (grid.workers if design.streams else grid.tiling.tiles)
