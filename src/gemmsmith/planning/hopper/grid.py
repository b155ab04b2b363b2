"""How a problem's tiles and K steps are dealt to workers. None of it is compiled into a kernel."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gemmsmith.planning.extent import Tiling
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.hopper.block import Block
from gemmsmith.planning.hopper.shared_memory import MAP_BYTES
from gemmsmith.planning.schedule import (
    ON_CHIP_REDUCTIONS,
    SECOND_KERNEL_REDUCTIONS,
    STREAM_REDUCTIONS,
    Schedule,
    ScheduleError,
)

_INDEX_LIMIT = 2**31


class Grid(NamedTuple):
    """Tiles and workers are whole clusters'. work.cuh says what each number means to the kernel."""

    distribution: str
    tile_rows: int
    tile_columns: int
    k_steps: int
    tiles: int
    likely_tiles: int
    workers: int
    splits: int = 1
    parties: int = 1
    whole_tiles: int = 0


class Raster(NamedTuple):
    band: int
    bands_of_columns: bool


def resident_workers(block: Block, gpu: Gpu, reserved_sms: int) -> int:
    """How many workers run at once with an SM to each block."""
    size = block.cluster_blocks
    return min(gpu.resident_clusters[size - 1], (gpu.sm_count - reserved_sms) // size)


def grids(tiling: Tiling, block: Block, asked: Schedule, resident: int, reserved_sms: int) -> Iterator[Grid]:
    """The grids worth considering for a block. Raises if there is none."""
    tiles = tiling.tiles
    workers = _asked_workers(block, asked, resident, reserved_sms)
    if block.reduction in STREAM_REDUCTIONS:
        yield from _stream_grids(Grid("stream_k", *tiling, workers or resident), workers, asked)
        return
    for splits in _split_counts(block, asked, tiling.likely_tiles, tiling.k_steps, resident):
        parties = -(-splits // block.on_chip_splits)
        jobs = tiles * parties
        if jobs * block.cluster_blocks >= _INDEX_LIMIT:
            raise ScheduleError(f"{tiles} tiles with split_k={splits} pass the limit of 2^31 - 1 blocks")
        distribution, count = _deal(jobs, parties, block, asked, workers, resident)
        if reserved_sms and count > resident:
            raise ScheduleError(
                f"distribution={distribution!r} needs {count * block.cluster_blocks} "
                f"blocks and reserve_sms({reserved_sms}) leaves room for {resident * block.cluster_blocks}"
            )
        if (
            reserved_sms
            and block.reduction in SECOND_KERNEL_REDUCTIONS
            and tiles * block.slices * block.bundles > resident
        ):
            raise ScheduleError(
                f"the second kernel of reduction={block.reduction!r} would take SMs from reserve_sms({reserved_sms})"
            )
        yield Grid(distribution, *tiling, count, splits, parties)
        alone = distribution == "persistent" and not (workers or reserved_sms or block.reduction or block.grouping)
        if alone and block.threads.blocks_per_sm == 2 and tiles >= 2 * resident:
            yield Grid(distribution, *tiling, _fewest_workers(tiles, 2 * resident))


def _asked_workers(block: Block, asked: Schedule, resident: int, reserved_sms: int) -> int | None:
    size = block.cluster_blocks
    if resident == 0:
        raise ScheduleError(f"a cluster of {size} blocks does not fit beside reserve_sms({reserved_sms})")
    if asked.blocks is None:
        return None
    if asked.blocks % size:
        raise ScheduleError(f"blocks={asked.blocks} must be a multiple of the cluster's {size} blocks")
    if reserved_sms and asked.blocks > resident * size:
        raise ScheduleError(
            f"blocks={asked.blocks} passes the {resident * size} that reserve_sms({reserved_sms}) leaves"
        )
    return asked.blocks // size


def _split_counts(block: Block, asked: Schedule, tiles: int, k_steps: int, resident: int) -> set[int]:
    if asked.split_k or block.reduction is None:
        return {asked.split_k or 1}
    on_chip = block.on_chip_splits
    filling = max(1, min(resident // max(1, tiles), k_steps // on_chip))
    parties = filling // 2, filling * 3 // 4, filling
    return (
        {max(2, count) for count in parties} if on_chip == 1 else {on_chip * max(1, count) for count in (1, *parties)}
    )


def _deal(
    jobs: int, parties: int, block: Block, asked: Schedule, workers: int | None, resident: int
) -> tuple[str, int]:
    one_each = workers == jobs if workers else jobs <= resident
    distribution = asked.distribution or ("tile" if one_each or block.reduction in ON_CHIP_REDUCTIONS else "persistent")
    if distribution == "tile":
        if workers and workers != jobs:
            raise ScheduleError(
                f"distribution='tile' takes {jobs * block.cluster_blocks} blocks here, not blocks={asked.blocks}; "
                "use distribution='persistent'"
            )
        return distribution, jobs
    # A serial split waits for the one before it, which must be with the worker before this one.
    together = parties if block.reduction == "serial" else 1
    if workers and workers % together:
        raise ScheduleError(
            f"blocks={asked.blocks} must be a multiple of {together * block.cluster_blocks} with reduction='serial', "
            "so that a tile's splits run together"
        )
    turns, at_once = jobs // together, max(1, resident // together)
    if not block.grouping:
        at_once = _fewest_workers(turns, at_once)
    return distribution, workers or together * min(turns, at_once)


def _fewest_workers(jobs: int, most: int) -> int:
    """That need no more waves than `most` would."""
    return -(-jobs // max(1, -(-jobs // most)))


def _stream_grids(grid: Grid, asked_workers: int | None, asked: Schedule) -> Iterator[Grid]:
    tiles, k_steps = grid.tiles, grid.k_steps
    most = grid.workers
    counts = {most} if asked_workers else {max(1, min(most, tiles * k_steps // 4)), min(most, max(1, 2 * tiles))}
    for workers in counts:
        full_waves = tiles // workers
        # Sharing the last full wave as well gives each worker over a tile, so that at most two share one.
        options = {full_waves, max(0, full_waves - 1)} if asked.whole_waves is None else {asked.whole_waves}
        for waves in options:
            whole = min(tiles, waves * workers) if k_steps else tiles
            if max(tiles, (tiles - whole) * k_steps) >= _INDEX_LIMIT:
                raise ScheduleError(f"Stream-K shares at most 2^31 - 1 K steps, and whole_waves={waves} leaves more")
            yield grid._replace(workers=workers, whole_tiles=whole)


def slots_and_places(block: Block, grid: Grid) -> tuple[int, int]:
    """How many cluster tiles of partial sums the reduction needs, and at how many places it counts."""
    reduction = block.reduction
    if reduction is None or (reduction in ON_CHIP_REDUCTIONS and grid.parties == 1):
        return 0, 0
    if reduction in STREAM_REDUCTIONS:
        return grid.workers * (2 if reduction == "tree" else 1), grid.workers
    slots = grid.tiles * (1 if reduction in ("atomic", "serial") else grid.parties)
    return slots, 0 if reduction == "buffers" else grid.tiles


def workspace_bytes(block: Block, grid: Grid) -> int:
    return (
        slots_and_places(block, grid)[0] * block.multicast_blocks * block.products * block.tile[0] * block.tile[1] * 4
    )


def map_slot_bytes(block: Block, grid: Grid) -> int:
    """For the tensor maps that the blocks of a list rewrite. maps.cuh lays them out."""
    slots = (block.shared.stages + 1 + block.consumers) * (block.grouping == "list")
    return grid.workers * block.cluster_blocks * slots * len(block.tensors) * MAP_BYTES


def counter_count(block: Block, grid: Grid) -> int:
    places = slots_and_places(block, grid)[1]
    return 1 + places * block.slices * block.on_chip_splits if places else 0  # The first deals tickets.


def choose_raster(block: Block, grid: Grid, asked: Schedule) -> Raster:
    """Bands about as wide as one wave is long, in the direction that reads the least again."""
    counts = grid.tile_rows, grid.tile_columns
    sides = block.cluster_tile
    wave = min(grid.workers, 132 // block.multicast_blocks) / grid.parties
    options = []
    for axis in (0, 1):
        if asked.raster and (asked.raster == "column") != (axis != block.swap):
            continue
        square = max(1.0, math.sqrt(wave * sides[1 - axis] / sides[axis]))
        band = -(-counts[axis] // max(1, round(counts[axis] / square)))
        if block.grouping == "mn"[axis]:  # However many rows a group has, they should read its weights together.
            band = math.ceil(1.5 * square)
        band = -(-asked.swizzle // block.cluster[axis]) if asked.swizzle else band
        band = max(1, min(band, _INDEX_LIMIT // max(1, grid.tiles) if block.grouping else counts[axis]))
        elements = counts[axis] * sides[axis] + -(-counts[axis] // band) * counts[1 - axis] * sides[1 - axis]
        options.append((0 if block.grouping == "mn"[axis] else elements, Raster(band, axis == 1)))
    return min(options)[1]
