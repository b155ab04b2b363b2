"""The reduction part: how partial sums meet. Each way returns the sums, and whether they are now the whole tile's.

A *slot* of the workspace holds one tile of sums for each product. A scalar atomic is one thread's, so a barrier
comes before each release, to order the other threads' stores; Triton puts one after each acquire.
Every counter is zero again when the launch ends.
"""

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel.arguments import Arguments, pointer_to
from gemmsmith.backends.triton.kernel.work import Unit

PATIENCE = tl.constexpr(1 << 23)  # Spins, of about a microsecond each, before a debug build traps.


@triton.jit
def _counter(arguments: Arguments, place: tl.tensor) -> tl.tensor:
    return pointer_to(arguments.places.counters, tl.int32) + 1 + place


@triton.jit
def worker_number(arguments: Arguments, D: tl.constexpr) -> tl.tensor:
    """A worker that may wait has a ticket, and waits only for the ticket before, whose holder has started."""
    if D.reduction == "serial" or D.reduction == "linear":
        tickets = _counter(arguments, -1)
        number = tl.atomic_add(tickets, 1, sem="relaxed")
        tl.store(tickets, 0, number == tl.num_programs(0) - 1)
    else:
        number = tl.program_id(0)
    return number


@triton.jit
def _is_last(counter: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Releases this block's sums, and acquires those of all who arrived before."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == count - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def _wait_for(counter: tl.tensor, least: tl.tensor) -> None:
    spins = 0
    while tl.atomic_add(counter, 0, sem="acquire") < least:
        spins += 1
        tl.device_assert(spins < PATIENCE, "a wait for another block did not end")


@triton.jit
def _slot(arguments: Arguments, slot: tl.tensor, unit: Unit, ROWS: tl.constexpr, D: tl.constexpr) -> tl.tuple:
    """Pointers to the first product's sums from the unit's first row on, and the mask of the rows that exist."""
    start = pointer_to(arguments.places.partials, tl.float32, 4) + slot.to(tl.int64) * (
        D.products * D.tile[0] * D.tile[1]
    )
    row = tl.arange(0, ROWS)[:, None]
    return start + row * D.tile[1] + tl.arange(0, D.tile[1])[None, :], row < unit.rows - unit.row


@triton.jit
def _publish(sums: tl.tuple, arguments: Arguments, slot: tl.tensor, unit: Unit, D: tl.constexpr) -> None:
    pointers, exists = _slot(arguments, slot, unit, D.tile[0], D)
    for product in tl.static_range(len(sums)):
        if D.reduction == "atomic":
            tl.atomic_add(pointers + product * D.tile[0] * D.tile[1], sums[product], exists, sem=D.memory_order)
        else:
            tl.store(pointers + product * D.tile[0] * D.tile[1], sums[product], exists)


@triton.jit
def _plus(sums: tl.tuple, pointers: tl.tensor, exists: tl.tensor, D: tl.constexpr) -> tl.tuple:
    """The loads go to L2, since L1 may still hold an earlier content of the slot."""
    first = sums[0] + tl.load(pointers, exists, other=0.0, cache_modifier=".cg")
    if D.products == 2:
        sums = first, sums[1] + tl.load(pointers + D.tile[0] * D.tile[1], exists, other=0.0, cache_modifier=".cg")
    else:
        sums = (first,)
    return sums


@triton.jit
def _plus_slot(sums: tl.tuple, arguments: Arguments, slot: tl.tensor, unit: Unit, D: tl.constexpr) -> tl.tuple:
    pointers, exists = _slot(arguments, slot, unit, D.tile[0], D)
    return _plus(sums, pointers, exists, D)


@triton.jit
def _sum_of_slots(
    arguments: Arguments,
    first: tl.tensor,
    count: tl.tensor,
    unit: Unit,
    skipped: tl.tensor,
    ROWS: tl.constexpr,
    D: tl.constexpr,
) -> tl.tuple:
    """In order, for ROWS rows after the tile's first `skipped`."""
    IN_FLIGHT: tl.constexpr = max(1, min(8, 8192 // (D.products * ROWS * D.tile[1])))
    COLUMNS: tl.constexpr = D.tile[1]
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    sums = (zeros, zeros) if D.products == 2 else (zeros,)
    for start in range(0, count, IN_FLIGHT):
        for index in tl.static_range(IN_FLIGHT):
            pointers, exists = _slot(arguments, first + start + index, unit, ROWS, D)
            sums = _plus(sums, pointers + skipped * D.tile[1], exists & (start + index < count), D)
    return sums


@triton.jit
def _last_arrival(sums: tl.tuple, arguments: Arguments, unit: Unit, D: tl.constexpr) -> tl.tuple:
    """With "atomic" the splits share one slot, which starts as zeros."""
    slots = tl.full((), 1, tl.int32) if D.reduction == "atomic" else unit.count
    _publish(sums, arguments, unit.tile * slots + unit.index % slots, unit, D)
    last = _is_last(_counter(arguments, unit.tile), unit.count)
    if last:
        sums = _sum_of_slots(arguments, unit.tile * slots, slots, unit, 0, D.tile[0], D)
    return sums, last


@triton.jit
def _chain(
    sums: tl.tuple, arguments: Arguments, unit: Unit, before: tl.tensor, own: tl.tensor, D: tl.constexpr
) -> tl.tuple:
    """Each adds the sums at the place `before` to its own, and leaves the total at `own` for the next."""
    if unit.index > 0:
        _wait_for(_counter(arguments, before), unit.index)
        sums = _plus_slot(sums, arguments, before, unit, D)
        tl.debug_barrier()  # All threads have read the slot before any writes it again.
        tl.store(_counter(arguments, before), 0)
    last = unit.index == unit.count - 1
    if not last:
        _publish(sums, arguments, own, unit, D)
        tl.debug_barrier()
        tl.atomic_xchg(_counter(arguments, own), unit.index + 1, sem="release")
    return sums, last


@triton.jit
def _tree(sums: tl.tuple, arguments: Arguments, unit: Unit, worker: tl.tensor, D: tl.constexpr) -> tl.tuple:
    """Whoever arrives second at a node adds the two halves and carries on, so nobody waits.

    A half is known by its first sharer. A worker is first in at most one shared tile, and a later sharer in one.
    """
    first, width, carries = worker - unit.index, 1, unit.count > 0
    while carries & (width < unit.count):
        own = unit.index // width * width
        other = own ^ width
        if other < unit.count:
            tl.debug_barrier()  # All threads have read the level below before any writes its slot again.
            _publish(sums, arguments, 2 * (first + own) + (own == 0).to(tl.int32), unit, D)
            carries = _is_last(_counter(arguments, first + tl.maximum(own, other)), 2)
            if carries:
                sums = _plus_slot(sums, arguments, 2 * (first + other) + (other == 0).to(tl.int32), unit, D)
        width *= 2
    return sums, carries


@triton.jit
def combine(sums: tl.tuple, arguments: Arguments, unit: Unit, worker: tl.tensor, D: tl.constexpr) -> tl.tuple:
    if D.reduction == "atomic" or D.reduction == "last_arrival":
        sums, whole = _last_arrival(sums, arguments, unit, D)
    elif D.reduction == "serial":
        sums, whole = _chain(sums, arguments, unit, unit.tile, unit.tile, D)
    elif D.reduction == "linear":
        sums, whole = _chain(sums, arguments, unit, worker - 1, worker, D)
    else:
        sums, whole = _tree(sums, arguments, unit, worker, D)
    return sums, whole


@triton.jit
def leave_for_second_kernel(sums: tl.tuple, arguments: Arguments, unit: Unit, D: tl.constexpr) -> None:
    _publish(sums, arguments, unit.tile * unit.count + unit.index, unit, D)
    if D.reduction == "counted":
        tl.debug_barrier()
        tl.atomic_add(_counter(arguments, unit.tile), 1, sem="release")


@triton.jit
def collect(arguments: Arguments, part: Unit, skipped: tl.tensor, D: tl.constexpr) -> tl.tuple:
    """In the second kernel, for one part of a tile."""
    splits = arguments.sizes.splits
    if D.reduction == "counted":
        _wait_for(_counter(arguments, part.tile), splits)
        _is_last(_counter(arguments, part.tile), splits + D.tile[0] // D.finish_rows)  # The last reader resets it.
    return _sum_of_slots(arguments, part.tile * splits, splits, part, skipped, D.finish_rows, D)
