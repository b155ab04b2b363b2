"""How a Gemm's tiles and K steps are dealt to workers, and the workspace that this needs. None of it is compiled in.

A worker is a cluster of blocks, or one block. The workers that share a tile's K are its *peers*.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gemmsmith.planning.extent import Tiling
from gemmsmith.planning.limits import INDEX_LIMIT, too_many_blocks
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, STREAM_REDUCTIONS, Schedule, ScheduleError


class Footprint(NamedTuple):
    """All that grids depend on, of one kernel config."""

    tile: tuple[int, int, int]  # A worker's, in the coordinates of the tile scheduler.
    transposed: bool  # Whether those are the transposed Gemm's.
    reduction: str | None
    resident: int  # How many workers run at once.
    slot_bytes: int  # For the partial accumulators of one tile.
    finish_blocks: int  # Of the reduction's second kernel, for each tile.
    counters_per_lock: int = 1
    cluster_blocks: int = 1
    on_chip_splits: int = 1
    distribution: str | None = None  # Where it is compiled in.
    evens_waves: bool = False  # Whether a persistent grid shrinks to the fewest workers that need no more waves.
    may_double: bool = False  # Whether a second worker on each SM is also worth an estimate.


class Grid(NamedTuple):
    """The run-time arguments of the tile scheduler. The five after `distribution` are a Tiling's."""

    distribution: str
    tile_rows: int
    tile_columns: int
    k_steps: int
    tiles: int
    likely_tiles: int
    workers: int
    splits: int = 1
    peers: int = 1  # Fewer than `splits` where some are summed on chip.
    whole_tiles: int = 0  # Those that Stream-K does not share.


class Raster(NamedTuple):
    """Tiles are visited in bands of this many rows or columns."""

    band: int
    bands_of_columns: bool


def asked_workers(footprint: Footprint, asked: Schedule, reserved_sms: int) -> int | None:
    size, resident = footprint.cluster_blocks, footprint.resident
    if resident == 0:
        where = f"beside reserve_sms({reserved_sms})" if reserved_sms else "on the SMs of this context"
        raise ScheduleError(f"a cluster of {size} blocks does not fit {where}")
    if asked.blocks is None:
        return None
    if asked.blocks % size:
        raise ScheduleError(f"blocks={asked.blocks} must be a multiple of the cluster's {size} blocks")
    if reserved_sms and asked.blocks > resident * size:
        raise ScheduleError(
            f"blocks={asked.blocks} passes the {resident * size} that reserve_sms({reserved_sms}) leaves"
        )
    return asked.blocks // size


def split_grids(
    tiling: Tiling, footprint: Footprint, counts: Iterable[int], workers: int | None, asked: Schedule, reserved_sms: int
) -> Iterator[Grid]:
    """Yields the grids that cut K into each of these counts of splits. Raises at one that cannot run."""
    tiles, size, resident = tiling.tiles, footprint.cluster_blocks, footprint.resident
    for splits in counts:
        peers = -(-splits // footprint.on_chip_splits)
        if (blocks := tiles * max(peers * size, footprint.finish_blocks)) >= INDEX_LIMIT:
            raise too_many_blocks(f"a product of {tiles:,} tiles with split_k={splits}", blocks)
        distribution, count = _deal(tiles * peers, peers, footprint, asked, workers)
        if reserved_sms and count > resident:
            raise ScheduleError(
                f"distribution={distribution!r} needs {count * size} blocks and reserve_sms({reserved_sms}) "
                f"leaves room for {resident * size}"
            )
        if reserved_sms and tiles * footprint.finish_blocks > resident:
            raise ScheduleError(
                f"the second kernel of reduction={footprint.reduction!r} would take SMs from "
                f"reserve_sms({reserved_sms})"
            )
        yield Grid(distribution, *tiling, count, splits, peers)
        if footprint.may_double and distribution == "persistent" and not workers and tiles >= 2 * resident:
            yield Grid(distribution, *tiling, _fewest_workers(tiles, 2 * resident))


def _deal(units: int, peers: int, footprint: Footprint, asked: Schedule, workers: int | None) -> tuple[str, int]:
    """Returns the distribution and its count of workers."""
    one_each = (workers == units if workers else units <= footprint.resident) or (
        footprint.reduction in ON_CHIP_REDUCTIONS
    )
    distribution = footprint.distribution or asked.distribution or ("tile" if one_each else "persistent")
    if distribution == "tile":
        if workers and workers != units:
            raise ScheduleError(
                f"distribution='tile' takes {units * footprint.cluster_blocks} blocks here, not blocks={asked.blocks}; "
                "use distribution='persistent'"
            )
        return distribution, units
    # A serial split waits for the one before it, which must be with the worker before this one.
    together = peers if footprint.reduction == "serial" else 1
    if workers and workers % together:
        raise ScheduleError(
            f"blocks={asked.blocks} must be a multiple of {together * footprint.cluster_blocks} with "
            "reduction='serial', so that a tile's splits run together"
        )
    turns, at_once = units // together, max(1, footprint.resident // together)
    if footprint.evens_waves:
        at_once = _fewest_workers(turns, at_once)
    return distribution, workers or together * min(turns, at_once)


def _fewest_workers(units: int, most: int) -> int:
    """Returns the fewest workers that need no more waves than `most` would."""
    return -(-units // max(1, -(-units // most)))


def stream_grids(tiling: Tiling, counts: Iterable[int], asked: Schedule) -> Iterator[Grid]:
    """Yields the Stream-K grids for each of these counts of workers."""
    tiles, k_steps = tiling.tiles, tiling.k_steps
    for workers in counts:
        full_waves = tiles // workers
        # Sharing the last full wave as well gives each worker over a tile, so that at most two share one.
        for waves in {full_waves, max(0, full_waves - 1)} if asked.whole_waves is None else {asked.whole_waves}:
            whole = min(tiles, waves * workers) if k_steps else tiles
            if max(tiles, (tiles - whole) * k_steps) >= INDEX_LIMIT:
                raise ScheduleError(f"Stream-K shares at most 2^31 - 1 K steps, and whole_waves={waves} leaves more")
            yield Grid("stream_k", *tiling, workers, 1, 1, whole)


def slots_and_locks(reduction: str | None, grid: Grid) -> tuple[int, int]:
    """Counts the tiles of partial accumulators that a reduction needs, and the locks at which peers arrive."""
    if reduction is None or (reduction in ON_CHIP_REDUCTIONS and grid.peers == 1):
        return 0, 0
    if reduction in STREAM_REDUCTIONS:
        return grid.workers * (2 if reduction == "tree" else 1), grid.workers
    slots = grid.tiles * (1 if reduction in ("atomic", "serial") else grid.peers)
    return slots, 0 if reduction == "buffers" else grid.tiles


def workspace_bytes(footprint: Footprint, grid: Grid) -> int:
    return slots_and_locks(footprint.reduction, grid)[0] * footprint.slot_bytes


def counter_count(footprint: Footprint, grid: Grid) -> int:
    locks = slots_and_locks(footprint.reduction, grid)[1]
    return 1 + locks * footprint.counters_per_lock if locks else 0  # The first deals tickets.
