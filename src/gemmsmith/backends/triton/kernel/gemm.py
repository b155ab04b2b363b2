"""The skeleton: work, step, reduction and epilogue."""

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel import epilogue, reduction, step, work
from gemmsmith.backends.triton.kernel.arguments import Arguments
from gemmsmith.backends.triton.kernel.launching import let_next_kernel_start, name_of, wait_for_previous_kernel


@triton.jit(repr=name_of)
def gemm(arguments: Arguments, GRAPH: tl.constexpr, D: tl.constexpr, NAME: tl.constexpr) -> None:
    LEFT: tl.constexpr = D.left
    RIGHT: tl.constexpr = D.right if D.is_wide else D
    wait_for_previous_kernel(D.dependent_launch)
    let_next_kernel_start(D.dependent_launch)  # After the wait, which "counted" relies on.
    worker, groups = reduction.worker_number(arguments, D), work.read_groups(arguments, D)
    turns = work.turns_of(arguments, groups, worker, D)
    for turn in tl.range(turns, flatten=D.flattens, warp_specialize=D.specialized and D.flattens):
        unit = work.unit_at(arguments, groups, worker, turn, D)
        sums = step.accumulate(arguments, unit, D)
        if D.is_wide:
            epilogue.store((sums[0],), arguments, unit, GRAPH, LEFT)
            epilogue.store((sums[1],), arguments, work.right_panel(unit, D), GRAPH, RIGHT)
        elif D.reduction is None:
            epilogue.store(sums, arguments, unit, GRAPH, D)
        elif D.reduction == "buffers" or D.reduction == "counted":
            reduction.leave_for_second_kernel(sums, arguments, unit, D)
        else:
            sums, whole = reduction.combine(sums, arguments, unit, worker, D)
            if whole:
                epilogue.store(sums, arguments, unit, GRAPH, D)


@triton.jit(repr=name_of)
def finish(arguments: Arguments, GRAPH: tl.constexpr, D: tl.constexpr, NAME: tl.constexpr) -> None:
    """The second kernel of a split. With "counted" it waits for its own tile, and only then for the whole first."""
    PARTS: tl.constexpr = D.tile[0] // D.finish_rows
    wait_for_previous_kernel(D.dependent_launch and D.reduction == "buffers")
    let_next_kernel_start(D.dependent_launch)
    groups = work.read_groups(arguments, D)
    tile, skipped = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * D.finish_rows
    if tile < groups.tiles:
        part = work.moved(work.tile_at(arguments, groups, tile, D), skipped, 0)
        epilogue.store(reduction.collect(arguments, part, skipped, D), arguments, part, GRAPH, D)
    wait_for_previous_kernel(D.dependent_launch and D.reduction == "counted")
