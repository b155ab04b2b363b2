"""The skeleton: a tile scheduler, a main loop, a reduction and an epilogue."""

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel import epilogue, main_loop, reduction, scheduler
from gemmsmith.backends.triton.kernel.arguments import Arguments, arguments_of
from gemmsmith.backends.triton.kernel.launching import let_next_kernel_start, name_of, wait_for_previous_kernel


@triton.jit(repr=name_of)
def gemm(arguments: Arguments, GRAPH: tl.constexpr, C: tl.constexpr, NAME: tl.constexpr) -> None:
    LEFT: tl.constexpr = C.left
    RIGHT: tl.constexpr = C.right if C.is_wide else C
    wait_for_previous_kernel(C.dependent_launch)
    let_next_kernel_start(C.dependent_launch)  # After the wait, which "counted" relies on.
    worker, groups = reduction.worker_number(arguments, C), scheduler.read_groups(arguments, C)
    turns = scheduler.turns_of(arguments, groups, worker, C)
    for turn in tl.range(turns, flatten=C.flattens, warp_specialize=C.specialized and C.flattens):
        unit = scheduler.unit_at(arguments, groups, worker, turn, C)
        own = arguments_of(arguments, unit.batch, C)
        accum = main_loop.accumulate(own, unit, C)
        if C.is_wide:
            epilogue.store((accum[0],), own, unit, GRAPH, LEFT)
            epilogue.store((accum[1],), own, scheduler.right_panel(unit, C), GRAPH, RIGHT)
        elif C.reduction is None:
            epilogue.store(accum, own, unit, GRAPH, C)
        elif C.reduction == "buffers" or C.reduction == "counted":
            reduction.leave_for_second_kernel(accum, arguments, unit, C)
        else:
            accum, whole = reduction.combine(accum, arguments, unit, worker, C)
            if whole:
                epilogue.store(accum, own, unit, GRAPH, C)


@triton.jit(repr=name_of)
def finish(arguments: Arguments, GRAPH: tl.constexpr, C: tl.constexpr, NAME: tl.constexpr) -> None:
    """The second kernel of a split. With "counted" it waits for its own tile, and only then for the whole first."""
    PARTS: tl.constexpr = C.tile[0] // C.finish_rows
    wait_for_previous_kernel(C.dependent_launch and C.reduction == "buffers")
    let_next_kernel_start(C.dependent_launch)
    groups = scheduler.read_groups(arguments, C)
    tile, skipped = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * C.finish_rows
    if tile < groups.tiles:
        part = scheduler.moved(scheduler.tile_at(arguments, groups, tile, C), skipped, 0)
        own = arguments_of(arguments, part.batch, C)
        epilogue.store(reduction.collect(arguments, part, skipped, C), own, part, GRAPH, C)
    wait_for_previous_kernel(C.dependent_launch and C.reduction == "counted")
