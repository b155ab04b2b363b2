"""The reduction: how a tile's splits are summed. Each way returns accumulators, and whether they are the tile's total.

A *slot* of the workspace holds one tile of accumulators for each product. A scalar atomic is one thread's, so a barrier
comes before each release, to order the other threads' stores; Triton puts one after each acquire.
Every counter is zero again when the launch ends.
"""

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel.arguments import Arguments, pointer_to
from gemmsmith.backends.triton.kernel.numbers import INTERPRETED
from gemmsmith.backends.triton.kernel.scheduler import Unit

PATIENCE = tl.constexpr(1 << 23)  # Spins, of about a microsecond each, before a debug build traps.


@triton.jit
def _counter(arguments: Arguments, lock: tl.tensor) -> tl.tensor:
    return pointer_to(arguments.places.counters, tl.int32) + 1 + lock


@triton.jit
def worker_number(arguments: Arguments, C: tl.constexpr) -> tl.tensor:
    """A worker that may wait has a ticket, and waits only for the ticket before, whose holder has started."""
    if C.reduction == "serial" or C.reduction == "linear":
        tickets = _counter(arguments, -1)
        number = tl.atomic_add(tickets, 1, sem="relaxed")
        tl.store(tickets, 0, number == tl.num_programs(0) - 1)
    else:
        number = tl.program_id(0)
    return number


@triton.jit
def _barrier(C: tl.constexpr) -> None:
    """On AMD a release waits only for its own wave's accesses, so each wave first waits for its own to reach L2."""
    if C.awaits_stores and not INTERPRETED:
        tl.inline_asm_elementwise("s_waitcnt vmcnt(0)", "=v,~{memory}", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()


@triton.jit
def _is_last(counter: tl.tensor, count: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Releases this block's accumulators, and acquires those of all who arrived before."""
    _barrier(C)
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
def _slot(arguments: Arguments, slot: tl.tensor, unit: Unit, ROWS: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Returns pointers to the first product's part of a slot, from the unit's first row on, and a mask of rows."""
    start = pointer_to(arguments.places.partials, tl.float32, 4) + slot.to(tl.int64) * (
        C.products * C.tile[0] * C.tile[1]
    )
    row = tl.arange(0, ROWS)[:, None]
    return start + row * C.tile[1] + tl.arange(0, C.tile[1])[None, :], row < unit.rows - unit.row


@triton.jit
def _publish(accum: tl.tuple, arguments: Arguments, slot: tl.tensor, unit: Unit, C: tl.constexpr) -> None:
    pointers, exists = _slot(arguments, slot, unit, C.tile[0], C)
    for product in tl.static_range(len(accum)):
        if C.reduction == "atomic":
            tl.atomic_add(pointers + product * C.tile[0] * C.tile[1], accum[product], exists, sem=C.memory_order)
        else:
            tl.store(pointers + product * C.tile[0] * C.tile[1], accum[product], exists)


@triton.jit
def _plus(accum: tl.tuple, pointers: tl.tensor, exists: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The loads go to L2, since L1 may still hold an earlier content of the slot."""
    first = accum[0] + tl.load(pointers, exists, other=0.0, cache_modifier=".cg")
    if C.products == 2:
        accum = first, accum[1] + tl.load(pointers + C.tile[0] * C.tile[1], exists, other=0.0, cache_modifier=".cg")
    else:
        accum = (first,)
    return accum


@triton.jit
def _plus_slot(accum: tl.tuple, arguments: Arguments, slot: tl.tensor, unit: Unit, C: tl.constexpr) -> tl.tuple:
    pointers, exists = _slot(arguments, slot, unit, C.tile[0], C)
    return _plus(accum, pointers, exists, C)


@triton.jit
def _sum_of_slots(
    arguments: Arguments,
    first: tl.tensor,
    count: tl.tensor,
    unit: Unit,
    skipped: tl.tensor,
    ROWS: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Sums slots in order, for ROWS rows after the tile's first `skipped`."""
    IN_FLIGHT: tl.constexpr = max(1, min(8, 8192 // (C.products * ROWS * C.tile[1])))
    COLUMNS: tl.constexpr = C.tile[1]
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    accum = (zeros, zeros) if C.products == 2 else (zeros,)
    for start in range(0, count, IN_FLIGHT):
        for index in tl.static_range(IN_FLIGHT):
            pointers, exists = _slot(arguments, first + start + index, unit, ROWS, C)
            accum = _plus(accum, pointers + skipped * C.tile[1], exists & (start + index < count), C)
    return accum


@triton.jit
def _last_arrival(accum: tl.tuple, arguments: Arguments, unit: Unit, C: tl.constexpr) -> tl.tuple:
    """With "atomic" the splits share one slot, which starts as zeros."""
    slots = tl.full((), 1, tl.int32) if C.reduction == "atomic" else unit.count
    _publish(accum, arguments, unit.tile * slots + unit.index % slots, unit, C)
    last = _is_last(_counter(arguments, unit.tile), unit.count, C)
    if last:
        accum = _sum_of_slots(arguments, unit.tile * slots, slots, unit, 0, C.tile[0], C)
    return accum, last


@triton.jit
def _chain(
    accum: tl.tuple, arguments: Arguments, unit: Unit, before: tl.tensor, after: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Each peer adds the slot `before` to its accumulators, and leaves the total in the slot `after` for the next."""
    if unit.index > 0:
        _wait_for(_counter(arguments, before), unit.index)
        accum = _plus_slot(accum, arguments, before, unit, C)
        _barrier(C)  # All threads have read the slot before any writes it again.
        tl.store(_counter(arguments, before), 0)
    last = unit.index == unit.count - 1
    if not last:
        _publish(accum, arguments, after, unit, C)
        _barrier(C)
        tl.atomic_xchg(_counter(arguments, after), unit.index + 1, sem="release")
    return accum, last


@triton.jit
def _tree(accum: tl.tuple, arguments: Arguments, unit: Unit, worker: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Whoever arrives second at a node adds the two halves and carries on, so nobody waits.

    A half is known by its first sharer. A worker is first in at most one shared tile, and a later sharer in one.
    """
    first, width, carries = worker - unit.index, 1, unit.count > 0
    while carries & (width < unit.count):
        half = unit.index // width * width
        other = half ^ width
        if other < unit.count:
            _barrier(C)  # All threads have read the level below before any writes its slot again.
            _publish(accum, arguments, 2 * (first + half) + (half == 0).to(tl.int32), unit, C)
            carries = _is_last(_counter(arguments, first + tl.maximum(half, other)), 2, C)
            if carries:
                accum = _plus_slot(accum, arguments, 2 * (first + other) + (other == 0).to(tl.int32), unit, C)
        width *= 2
    return accum, carries


@triton.jit
def combine(accum: tl.tuple, arguments: Arguments, unit: Unit, worker: tl.tensor, C: tl.constexpr) -> tl.tuple:
    if C.reduction == "atomic" or C.reduction == "last_arrival":
        accum, whole = _last_arrival(accum, arguments, unit, C)
    elif C.reduction == "serial":
        accum, whole = _chain(accum, arguments, unit, unit.tile, unit.tile, C)
    elif C.reduction == "linear":
        accum, whole = _chain(accum, arguments, unit, worker - 1, worker, C)
    else:
        tl.static_assert(C.reduction == "tree")
        accum, whole = _tree(accum, arguments, unit, worker, C)
    return accum, whole


@triton.jit
def leave_for_second_kernel(accum: tl.tuple, arguments: Arguments, unit: Unit, C: tl.constexpr) -> None:
    _publish(accum, arguments, unit.tile * unit.count + unit.index, unit, C)
    if C.reduction == "counted":
        _barrier(C)
        tl.atomic_add(_counter(arguments, unit.tile), 1, sem="release")


@triton.jit
def collect(arguments: Arguments, part: Unit, skipped: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Sums the slots of one part of a tile, in the second kernel."""
    splits = arguments.sizes.splits
    if C.reduction == "counted":
        _wait_for(_counter(arguments, part.tile), splits)
        _is_last(_counter(arguments, part.tile), splits + C.tile[0] // C.finish_rows, C)  # The last reader resets it.
    return _sum_of_slots(arguments, part.tile * splits, splits, part, skipped, C.finish_rows, C)
