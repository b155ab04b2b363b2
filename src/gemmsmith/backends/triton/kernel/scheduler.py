"""The tile scheduler: which tile and K range come next? A worker is one program, and takes its units in turns."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel.arguments import (
    Arguments,
    ceil_div,
    known_multiple,
    member_of,
    of_segment,
    pointer_to,
)
from gemmsmith.backends.triton.kernel.numbers import type_named


class Groups(NamedTuple):
    """Each field is a vector. With ragged rows, those past the last offset are one more group, with no depth."""

    ends: Any
    tile_ends: Any
    tiles: Any  # Of all of them.


class Unit(NamedTuple):
    """A tile and a range of its K steps, which may be empty. `rows`, `columns` and `depth` are its group's ends."""

    tile: Any
    batch: Any  # Or its group, or its segment of N.
    row: Any
    rows: Any
    column: Any
    columns: Any
    k: Any
    depth: Any
    steps: Any
    index: Any  # Among the `count` units that share the tile, in the order of K.
    count: Any


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _pick(vector: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Returns an element of the vector, or zero for an index of -1."""
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == index, vector, 0))


@triton.jit
def read_groups(arguments: Arguments, C: tl.constexpr) -> Groups:
    sizes, ends, tile_ends, tiles = arguments.sizes, 0, 0, arguments.sizes.tiles
    if C.traits.grouping == "list":
        group = tl.arange(0, C.traits.group_slots)
        tile_ends = tl.load(member_of(arguments, tl.minimum(group, sizes.batches - 1), C)).to(tl.int32)
    elif C.traits.grouping is not None:
        group, size = tl.arange(0, C.traits.group_slots), sizes.m if C.traits.grouping == "m" else sizes.k
        offsets = pointer_to(arguments.places.groups, type_named(C.traits.offsets_dtype))
        offsets += group.to(tl.int64) * arguments.strides[len(arguments.strides) - 1][0]
        ends = _clamped_ends(offsets, group, sizes.batches, size)
        if C.traits.grouping == "m":
            step = arguments.strides[len(arguments.strides) - 1][0]
            begins = tl.where(group > 0, _clamped_ends(offsets - step, group - 1, sizes.batches, size), 0)
            counts = ceil_div(ends - begins, C.tile[0]) * ceil_div(sizes.n, C.tile[1])
            tile_ends, tiles = tl.cumsum(counts, 0), tl.sum(counts)
    return Groups(ends, tile_ends, tiles)


@triton.jit
def _clamped_ends(offsets: tl.tensor, group: tl.tensor, groups: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Whatever the offsets hold, these never decrease and stay within the size."""
    given = tl.where(group < groups, tl.load(offsets, (group >= 0) & (group < groups), other=0), size)
    return tl.associative_scan(tl.minimum(tl.maximum(given, 0), size).to(tl.int32), 0, _larger)


@triton.jit
def tile_at(arguments: Arguments, groups: Groups, tile: tl.tensor, C: tl.constexpr) -> Unit:
    """Returns the unit that has all of a tile's K."""
    sizes, zero = arguments.sizes, tl.zeros((), tl.int32)
    m, n, depth, first_row, first_k = sizes.m, sizes.n, sizes.k, zero, zero
    if C.traits.grouping == "list" or C.traits.grouping == "m":
        batch = tl.sum((groups.tile_ends <= tile).to(tl.int32))
        number = tile - _pick(groups.tile_ends, batch - 1)
    else:
        each = ceil_div(m, C.tile[0]) * ceil_div(n, C.tile[1])
        batch, number = tile // each, tile % each
    if C.traits.grouping == "list":
        member = member_of(arguments, batch, C)
        m, n, depth = (
            tl.load(member + 1).to(tl.int32),
            tl.load(member + 2).to(tl.int32),
            tl.load(member + 3).to(tl.int32),
        )
    m, n = known_multiple(m, C.traits.size_multiples[0]), known_multiple(n, C.traits.size_multiples[1])
    depth = known_multiple(depth, C.traits.size_multiples[2])
    if C.traits.grouping == "m":
        first_row, m = _pick(groups.ends, batch - 1), _pick(groups.ends, batch)
    elif C.traits.grouping == "k":
        first_k, depth = _pick(groups.ends, batch - 1), _pick(groups.ends, batch)
    steps = ceil_div(depth - first_k, C.tile[2])
    if C.traits.grouping == "m":
        steps = tl.where(batch < sizes.batches, steps, 0)
    down, across = _rastered(arguments, number, ceil_div(m - first_row, C.tile[0]), ceil_div(n, C.tile[1]))
    if C.traits.segment_axis == "n":
        batch, across = _segment_at(arguments, across, C)
        n = known_multiple(of_segment(arguments.batch, 0, batch, C), C.traits.size_multiples[1])
    return Unit(
        tile, batch, first_row + down * C.tile[0], m, across * C.tile[1], n, first_k, depth, steps, zero, zero + 1
    )


@triton.jit
def _segment_at(arguments: Arguments, across: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Returns the segment of N that has this column of tiles, and which of its own that is."""
    segment = tl.zeros((), tl.int32)
    for earlier in tl.static_range(len(arguments.batch) - 1):
        tiles = ceil_div(arguments.batch[earlier], C.tile[1])
        is_past = (segment == earlier) & (across >= tiles)
        segment, across = segment + is_past.to(tl.int32), tl.where(is_past, across - tiles, across)
    return segment, across


@triton.jit
def within_segment(arguments: Arguments, unit: Unit, SEGMENT: tl.constexpr, C: tl.constexpr) -> Unit:
    """Returns those of a unit's steps that lie in one segment of K, counted from that segment's start."""
    first, depth = unit.k // C.tile[2], known_multiple(arguments.batch[SEGMENT], C.traits.size_multiples[2])
    for earlier in tl.static_range(SEGMENT):
        first -= ceil_div(arguments.batch[earlier], C.tile[2])
    begin, end = tl.maximum(first, 0), tl.minimum(first + unit.steps, ceil_div(depth, C.tile[2]))
    return Unit(
        unit.tile, unit.batch, unit.row, unit.rows, unit.column, unit.columns, begin * C.tile[2], depth,
        tl.maximum(end - begin, 0), unit.index, unit.count,
    )  # fmt: skip


@triton.jit
def _rastered(arguments: Arguments, number: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Tiles go in bands, so that those which run together share operands in L2."""
    turned = arguments.sizes.bands_of_columns != 0
    lines, length = tl.where(turned, columns, rows), tl.where(turned, rows, columns)
    band = tl.minimum(arguments.sizes.band, lines)
    first, within = number // (band * length) * band, number % (band * length)
    width = tl.minimum(band, lines - first)
    line, position = first + within % width, within // width
    return tl.where(turned, position, line), tl.where(turned, line, position)


@triton.jit
def _part_of(
    whole: Unit, begin: tl.tensor, end: tl.tensor, index: tl.tensor, count: tl.tensor, C: tl.constexpr
) -> Unit:
    k = whole.k + begin * C.tile[2]
    return Unit(
        whole.tile, whole.batch, whole.row, whole.rows, whole.column, whole.columns, k, whole.depth,
        end - begin, index, count,
    )  # fmt: skip


@triton.jit
def _stream(arguments: Arguments, worker: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Returns the steps of a tile, all that are shared, the workers that have any, and this one's range of them."""
    steps = tl.maximum(ceil_div(arguments.sizes.k, C.tile[2]), 1)
    total = ((arguments.sizes.tiles - arguments.sizes.whole_tiles) * steps).to(tl.int64)
    sharers = tl.maximum(tl.minimum(tl.num_programs(0), total), 1)
    begin, end = tl.minimum(worker * total // sharers, total), tl.minimum((worker + 1) * total // sharers, total)
    return steps, tl.maximum(total, 1), sharers, begin.to(tl.int32), end.to(tl.int32)


@triton.jit
def _shared_turns(arguments: Arguments, worker: tl.tensor, C: tl.constexpr) -> tl.tensor:
    steps, _, _, begin, end = _stream(arguments, worker, C)
    return tl.where(end > begin, ceil_div(end, steps) - begin // steps, 0)


@triton.jit
def turns_of(arguments: Arguments, groups: Groups, worker: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.streams:
        turns = _shared_turns(arguments, worker, C) + ceil_div(arguments.sizes.whole_tiles - worker, tl.num_programs(0))
    elif C.loops:
        turns = ceil_div(groups.tiles * arguments.sizes.splits - worker, tl.num_programs(0))
    elif C.traits.grouping == "m":
        turns = (worker < groups.tiles * arguments.sizes.splits).to(tl.int32)
    else:
        turns = 1
    return turns


@triton.jit
def unit_at(arguments: Arguments, groups: Groups, worker: tl.tensor, turn: tl.tensor, C: tl.constexpr) -> Unit:
    if C.streams:
        unit = _stream_unit(arguments, groups, worker, turn, C)
    elif C.reduction is None:
        unit = tile_at(arguments, groups, worker + turn * tl.num_programs(0), C)
    else:
        number, splits = worker + turn * tl.num_programs(0), arguments.sizes.splits
        whole, split = tile_at(arguments, groups, number // splits, C), number % splits
        begin, end = whole.steps.to(tl.int64) * split // splits, whole.steps.to(tl.int64) * (split + 1) // splits
        unit = _part_of(whole, begin.to(tl.int32), end.to(tl.int32), split, splits, C)
    return unit


@triton.jit
def _stream_unit(arguments: Arguments, groups: Groups, worker: tl.tensor, turn: tl.tensor, C: tl.constexpr) -> Unit:
    """A share is taken from its end: the next worker may wait for the last tile, which itself waits for nobody."""
    steps, total, sharers, begin, end = _stream(arguments, worker, C)
    later = turn - _shared_turns(arguments, worker, C)
    shared, number = later < 0, tl.maximum(ceil_div(end, steps) - 1 - turn, 0)
    tile = tl.where(shared, arguments.sizes.whole_tiles + number, worker + later * tl.num_programs(0))
    whole, start = tile_at(arguments, groups, tile, C), number * steps
    first, last = (
        (((start + 1) * sharers - 1) // total).to(tl.int32),
        (((start + steps) * sharers - 1) // total).to(tl.int32),
    )
    return _part_of(
        whole,
        tl.where(shared, tl.maximum(begin - start, 0), 0),
        tl.where(shared, tl.minimum(end - start, steps), whole.steps),
        tl.where(shared, worker - first, 0),
        tl.where(shared, last - first + 1, 1),
        C,
    )


@triton.jit
def moved(unit: Unit, down: tl.tensor, across: tl.tensor) -> Unit:
    return Unit(
        unit.tile, unit.batch, unit.row + down, unit.rows, unit.column + across, unit.columns, unit.k, unit.depth,
        unit.steps, unit.index, unit.count,
    )  # fmt: skip


@triton.jit
def right_panel(unit: Unit, C: tl.constexpr) -> Unit:
    return moved(unit, 0, C.left.tile[1])
