"""How a Gemm's tiles and K steps are dealt to workers, and the workspace that this needs. None of it is compiled in.

A worker is a cluster of blocks, or one block. The workers that share a tile's K are its *peers*.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gemmsmith.planning.elementwise import Numbers, anywhere, ceil_div, distinct, floor_div, larger, smaller, where
from gemmsmith.planning.extent import Tiling
from gemmsmith.planning.limits import INDEX_LIMIT, too_many_blocks
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, STREAM_REDUCTIONS, Schedule, ScheduleError


class Footprint(NamedTuple):
    """All that grids depend on, of one kernel config or of an array of them that have one reduction."""

    tile: tuple[Numbers, Numbers, Numbers]  # A worker's, in the coordinates of the tile scheduler.
    transposed: bool  # Whether those are the transposed Gemm's.
    reduction: str | None
    resident: Numbers  # How many workers run at once.
    slot_bytes: Numbers  # For the partial accumulators of one tile.
    finish_blocks: Numbers  # Of the reduction's second kernel, for each tile.
    counters_per_lock: Numbers = 1
    cluster_blocks: Numbers = 1
    on_chip_splits: Numbers = 1
    distribution: str | None = None  # Where it is compiled in.
    evens_waves: bool = False  # Whether a persistent grid shrinks to the fewest workers that need no more waves.
    may_double: Numbers = False  # Whether a second worker on each SM is also worth an estimate.


class Grid(NamedTuple):
    """The run-time arguments of the tile scheduler. The first five are a Tiling's."""

    tile_rows: Numbers
    tile_columns: Numbers
    k_steps: Numbers
    tiles: Numbers
    likely_tiles: Numbers
    workers: Numbers
    loops: Numbers  # Whether a worker may take several units.
    splits: Numbers = 1
    peers: Numbers = 1  # Fewer than `splits` where some are summed on chip.
    whole_tiles: Numbers = 0  # Those that Stream-K does not share.
    streams: bool = False
    refused: Numbers = False  # Which of an array of grids cannot run.

    @property
    def distribution(self) -> str:
        return "stream_k" if self.streams else "persistent" if self.loops else "tile"


class Raster(NamedTuple):
    """Tiles are visited in bands of this many rows or columns."""

    band: int
    bands_of_columns: bool


def grids(
    footprint: Footprint, tiling: Tiling, asked: Schedule, reserved_sms: int, counts: Iterable[Numbers]
) -> Iterator[Grid]:
    """Yields the grids worth an estimate. A single one that cannot run raises, and one of an array is marked.

    `counts` are of workers under Stream-K, and otherwise of splits. They serve where the schedule names none.
    """
    workers, refused = _asked_workers(footprint, asked, reserved_sms)
    if footprint.reduction in STREAM_REDUCTIONS:
        for count in counts if workers is None else (workers,):
            yield from _stream_grids(tiling, count, asked, refused)
    else:
        for count in counts if footprint.reduction and not asked.split_k else (asked.split_k or 1,):
            yield from _split_grids(tiling, footprint, count, workers, asked, reserved_sms, refused)


def _refuse(condition: Numbers, error: Callable[[], ScheduleError]) -> Numbers:
    """Raises for a single grid. For an array of them, it returns which are refused."""
    if condition is True:
        raise error()
    return condition


def _asked_workers(footprint: Footprint, asked: Schedule, reserved_sms: int) -> tuple[Numbers | None, Numbers]:
    """Returns the count of workers that the schedule names, if any, and which configs cannot run at any size."""
    size, resident, blocks = footprint.cluster_blocks, footprint.resident, asked.blocks
    place = f"beside reserve_sms({reserved_sms})" if reserved_sms else "on the SMs of this context"
    refused = _refuse(resident == 0, lambda: ScheduleError(f"a cluster of {size} blocks does not fit {place}"))
    if blocks is None:
        return None, refused
    refused |= _refuse(
        blocks % size > 0, lambda: ScheduleError(f"blocks={blocks} must be a multiple of the cluster's {size} blocks")
    )
    if reserved_sms:
        refused |= _refuse(
            blocks > resident * size,
            lambda: ScheduleError(
                f"blocks={blocks} passes the {resident * size} that reserve_sms({reserved_sms}) leaves"
            ),
        )
    return ceil_div(blocks, size), refused


def _split_grids(
    tiling: Tiling,
    footprint: Footprint,
    splits: Numbers,
    workers: Numbers | None,
    asked: Schedule,
    reserved_sms: int,
    refused: Numbers,
) -> Iterator[Grid]:
    """Yields the grids that cut K into this many splits."""
    tiles, size, resident = tiling.tiles, footprint.cluster_blocks, larger(1, footprint.resident)
    peers = ceil_div(splits, footprint.on_chip_splits)
    blocks = tiles * larger(peers * size, footprint.finish_blocks)
    refused = refused | _refuse(
        blocks >= INDEX_LIMIT, lambda: too_many_blocks(f"a product of {tiles:,} tiles with split_k={splits}", blocks)
    )
    loops, count, undealt = _deal(tiles * peers, peers, footprint, asked, workers)
    if reserved_sms:
        refused = refused | _refuse(
            count > resident,
            lambda: ScheduleError(
                f"distribution={'persistent' if loops else 'tile'!r} needs {count * size} blocks and "
                f"reserve_sms({reserved_sms}) leaves room for {resident * size}"
            ),
        )
        refused = refused | _refuse(
            tiles * footprint.finish_blocks > resident,
            lambda: ScheduleError(
                f"the second kernel of reduction={footprint.reduction!r} would take SMs from "
                f"reserve_sms({reserved_sms})"
            ),
        )
    yield (grid := Grid(*tiling, count, loops, splits, peers, refused=refused | undealt))
    if workers is None and anywhere(doubles := footprint.may_double & loops & (tiles >= 2 * resident)):
        yield grid._replace(workers=where(doubles, _fewest_workers(tiles, 2 * resident), count))


def _deal(
    units: Numbers, peers: Numbers, footprint: Footprint, asked: Schedule, workers: Numbers | None
) -> tuple[Numbers, Numbers, Numbers]:
    """Returns whether workers loop over units, how many there are, and which grids are refused."""
    size, given = footprint.cluster_blocks, footprint.distribution or asked.distribution
    if given or footprint.reduction in ON_CHIP_REDUCTIONS:
        loops: Numbers = given == "persistent"
    else:
        loops = units > footprint.resident if workers is None else units != workers
    # A serial split waits for the one before it, which must be with the worker before this one.
    together = peers if footprint.reduction == "serial" else 1
    if workers is not None:
        refused = _refuse(
            where(loops, False, workers != units),
            lambda: ScheduleError(
                f"distribution='tile' takes {units * size} blocks here, not blocks={asked.blocks}; "
                "use distribution='persistent'"
            ),
        )
        refused = refused | _refuse(
            workers % together > 0,
            lambda: ScheduleError(
                f"blocks={asked.blocks} must be a multiple of {together * size} with "
                "reduction='serial', so that a tile's splits run together"
            ),
        )
        return loops, workers, refused
    turns, at_once = floor_div(units, together), larger(1, floor_div(footprint.resident, together))
    if footprint.evens_waves:
        at_once = _fewest_workers(turns, at_once)
    return loops, where(loops, together * smaller(turns, at_once), units), False


def _fewest_workers(units: Numbers, most: Numbers) -> Numbers:
    """Returns the fewest workers that need no more waves than `most` would."""
    return ceil_div(units, larger(1, ceil_div(units, most)))


def _stream_grids(tiling: Tiling, workers: Numbers, asked: Schedule, refused: Numbers) -> Iterator[Grid]:
    """Yields the Stream-K grids with this many workers."""
    tiles, k_steps, full_waves = tiling.tiles, tiling.k_steps, floor_div(tiling.likely_tiles, workers)

    def after(waves: Numbers) -> Grid:
        whole = where(k_steps > 0, smaller(tiles, waves * workers), tiles)
        too_long = _refuse(
            larger(tiles, (tiles - whole) * k_steps) >= INDEX_LIMIT,
            lambda: ScheduleError(f"Stream-K shares at most 2^31 - 1 K steps, and whole_waves={waves} leaves more"),
        )
        return Grid(*tiling, workers, True, whole_tiles=whole, streams=True, refused=refused | too_long)

    if asked.whole_waves is not None:
        return map(after, [asked.whole_waves])
    # Sharing the last full wave as well gives each worker over a tile, so that at most two share one.
    return map(after, distinct(full_waves, larger(0, full_waves - 1)))


def slots_and_locks(reduction: str | None, grid: Grid) -> tuple[Numbers, Numbers]:
    """Counts the tiles of partial accumulators that a reduction needs, and the locks at which peers arrive."""
    if reduction is None:
        return 0, 0
    if reduction in STREAM_REDUCTIONS:
        return grid.workers * (2 if reduction == "tree" else 1), grid.workers
    tiles = grid.tiles * (grid.peers > 1) if reduction in ON_CHIP_REDUCTIONS else grid.tiles
    return tiles * (1 if reduction in ("atomic", "serial") else grid.peers), 0 if reduction == "buffers" else tiles


def workspace_bytes(footprint: Footprint, grid: Grid) -> Numbers:
    return slots_and_locks(footprint.reduction, grid)[0] * footprint.slot_bytes


def counter_count(footprint: Footprint, grid: Grid) -> int:
    locks: int = slots_and_locks(footprint.reduction, grid)[1]
    return 1 + locks * footprint.counters_per_lock if locks else 0  # The first deals tickets.
