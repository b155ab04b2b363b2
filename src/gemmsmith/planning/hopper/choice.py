"""The cheapest Hopper plan that keeps every field the user set."""

import math
from dataclasses import replace
from functools import lru_cache

import torch

from gemmsmith.ir.gemm import Problem, dtype_name
from gemmsmith.planning.extent import Extent
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.hopper.block import WARPGROUP, Block, oriented
from gemmsmith.planning.hopper.bounds import Bounds
from gemmsmith.planning.hopper.candidates import candidate_blocks
from gemmsmith.planning.hopper.cost import Load, estimate_us
from gemmsmith.planning.hopper.grid import (
    Grid,
    Raster,
    choose_raster,
    grids,
    map_slot_bytes,
    resident_workers,
    workspace_bytes,
)
from gemmsmith.planning.hopper.pace import Lines, Pace, lines_of, pace_of
from gemmsmith.planning.hopper.quantized import SCALED_K, loads_can_dequantize, must_dequantize
from gemmsmith.planning.hopper.traffic import Traffic, aligned_traffic, traffic_of
from gemmsmith.planning.invariance import INVARIANT_TILE_K, with_fixed_order
from gemmsmith.planning.plan import WORKSPACE_LIMIT, HopperDetails, Launch, Mode, Plan, after_dequantizing
from gemmsmith.planning.schedule import (
    ON_CHIP_REDUCTIONS,
    SECOND_KERNEL_REDUCTIONS,
    Schedule,
    ScheduleError,
)

_PREFETCH_DEPTH = 192  # Of K. About what device memory delivers between two kernels.


def obstacle(problem: Problem) -> str | None:
    if problem.plain_dtype not in (torch.bfloat16, torch.float16):
        return f"there is no kernel for {dtype_name(problem.plain_dtype)} operands"
    return None


def check_fields(problem: Problem, gpu: Gpu, asked: Schedule, mode: Mode) -> None:
    """Raises if no product of this kind could keep them."""
    traffic = aligned_traffic(problem.grouping)
    candidate_blocks((traffic, traffic), asked, gpu, mode.batch_invariant)


def ranked_designs(
    problem: Problem, gpu: Gpu, asked: Schedule, mode: Mode, margin: float = math.inf
) -> list[tuple[float, Block, Grid]]:
    """Ways to run the problem with their estimates, cheapest first: at least all within `margin` times the best."""
    transposed, load = problem.transposed, Load.of(problem)
    menu, bounds = _menu((traffic_of(problem), traffic_of(transposed)), lines_of(problem), asked, gpu, mode)
    extents = Extent.of(problem), Extent.of(transposed)
    least = bounds.least_us(load, extents[0], gpu)
    designs, errors, best = [], {}, math.inf
    for index in sorted(range(len(menu)), key=least.__getitem__):
        if least[index] > margin * best:
            break
        block, pace, resident = menu[index]
        try:
            tiling = extents[block.swap].tiling(*block.cluster_tile)
            for grid in grids(tiling, block, asked, resident, mode.reserved_sms):
                estimate = estimate_us(load, block, pace, grid, resident, gpu)
                designs.append((estimate, -index, block, grid))
                if estimate < best and workspace_bytes(block, grid) < WORKSPACE_LIMIT:
                    best = estimate
        except ScheduleError as error:
            errors[index] = error.with_traceback(None)  # Its frames would keep the caller's tensors alive.
    if not designs:
        raise errors[0]  # From the plainest design.
    return [(estimate, block, grid) for estimate, _, block, grid in sorted(designs, key=lambda design: design[:2])]


@lru_cache(maxsize=1024)
def _menu(
    traffics: tuple[Traffic, Traffic], lines: tuple[Lines, Lines], asked: Schedule, gpu: Gpu, mode: Mode
) -> tuple[list[tuple[Block, Pace, int]], Bounds]:
    """The candidate blocks, each with its pace and its resident workers, and their bounds."""
    blocks = _blocks(traffics, asked, gpu, mode)
    menu = [(block, pace_of(block, lines), resident_workers(block, gpu, mode.reserved_sms)) for block in blocks]
    return menu, Bounds.of(menu, gpu)


@lru_cache(maxsize=512)
def _blocks(traffics: tuple[Traffic, Traffic], asked: Schedule, gpu: Gpu, mode: Mode) -> tuple[Block, ...]:
    # Another kernel's SMs may lie anywhere, and each may break up a cluster, which would then wait for a second wave.
    singly = mode.reserved_sms and not asked.cluster and asked.reduction != "cluster"
    blocks = candidate_blocks(traffics, replace(asked, cluster=(1, 1)) if singly else asked, gpu, mode.batch_invariant)
    if singly:
        blocks = tuple(own for own in blocks if own.cluster_blocks == 1) or blocks
    if mode.batch_invariant and asked.split_k != 1 and not asked.tile:
        blocks = tuple(own for own in blocks if own.tile[2] == (INVARIANT_TILE_K if own.step == "plain" else SCALED_K))
    if not blocks:
        raise ScheduleError("under batch_invariant(), this schedule needs a tile, whose k fixes where its splits end")
    return blocks


def best_plan(problem: Problem, gpu: Gpu, asked: Schedule, mode: Mode) -> Plan:
    if asked.warps:
        raise ScheduleError("warps is for backend='triton'; the Hopper back end takes warp_tile")
    if mode.batch_invariant:
        asked = with_fixed_order(asked, problem)
    reasons = must_dequantize(problem, mode.batch_invariant)
    if reasons and not problem.dequantized:
        names = "".join(reasons)
        if not loads_can_dequantize(problem, names):
            return after_dequantizing(problem, reasons, best_plan(problem.with_dequantized(names), gpu, asked, mode))
        plan = best_plan(problem.dequantizing(names), gpu, asked, mode)
        notes = (f"{name} is dequantised as it is loaded, because {why}" for name, why in reasons.items())
        return replace(plan, notes=(*notes, *plan.notes))
    designs = ranked_designs(problem, gpu, asked, mode, margin=1)
    lean = (design for design in designs if workspace_bytes(*design[1:]) < WORKSPACE_LIMIT)
    return plan_of(problem, gpu, asked, mode, *next(lean, designs[0]))


def _prefetch_steps(block: Block, gpu: Gpu) -> int:
    """Expanded codes take fewer bytes. But a block that starts beside the kernel before would slow its start."""
    deep = block.step == "expanded" and 2 * block.shared.bytes > gpu.shared_bytes
    return -(-_PREFETCH_DEPTH * (2 if deep else 1) // block.tile[2])


def plan_of(problem: Problem, gpu: Gpu, asked: Schedule, mode: Mode, estimate: float, block: Block, grid: Grid) -> Plan:
    raster = choose_raster(block, grid, asked)
    padded = [name for name in problem.operand_names if block.padded[block.side_of(name)]]
    copy_bytes = sum(block.copy_layout(problem, name).padded_bytes(problem.batch) for name in padded)
    why = "{} is not aligned and K-major" if problem.is_quantized else "TMA cannot address {}"
    notes = [f"{why.format(name)}, so it is first copied into padded lines" for name in padded]
    # A kernel that started early would wait on the SMs that are to be left free.
    details = HopperDetails(block, grid, raster, not mode.reserved_sms, _prefetch_steps(block, gpu))
    return Plan(
        problem,
        gpu,
        _complete_schedule(block, grid, raster, asked),
        () if problem.is_empty else _launches(block, grid, padded),
        estimate,
        0 if problem.is_empty else workspace_bytes(block, grid) + map_slot_bytes(block, grid) + copy_bytes,
        mode.batch_invariant,
        tuple(notes),
        details,
    )


def _launches(block: Block, grid: Grid, padded: list[str]) -> tuple[Launch, ...]:
    launches = [Launch(f"copy of {name}") for name in padded]
    if block.reduction == "atomic":
        launches.append(Launch("zeroing of the workspace"))
    size, shared = block.cluster_blocks, block.shared
    launches.append(Launch("gemm", grid.workers * size, block.threads.count, size, shared.bytes))
    if block.reduction in SECOND_KERNEL_REDUCTIONS:
        blocks = grid.tiles * block.slices * block.bundles
        launches.append(Launch("finish", blocks, WARPGROUP, 1, shared.epilogue_bytes))
    return tuple(launches)


def _complete_schedule(block: Block, grid: Grid, raster: Raster, asked: Schedule) -> Schedule:
    streams = grid.distribution == "stream_k"
    whole_waves = -(-grid.whole_tiles // grid.workers) if streams else None
    return Schedule(
        backend="hopper",
        tile=(*oriented(block.tile, block.swap), block.tile[2]),
        warp_tile=oriented(block.warp_tile, block.swap),
        pipeline=block.pipeline,
        stages=block.shared.stages,
        prefetch_gap=block.prefetch_gap,
        cluster=oriented(block.cluster, block.swap),
        swap=block.swap,
        distribution=grid.distribution,
        blocks=grid.workers * block.cluster_blocks or None,
        raster="column" if raster.bands_of_columns != block.swap else "row",
        swizzle=asked.swizzle or raster.band * block.cluster[raster.bands_of_columns],
        split_k=grid.splits,
        reduction=block.reduction,
        memory_order=block.memory_order,
        on_chip_splits=block.on_chip_splits if block.reduction in ON_CHIP_REDUCTIONS else None,
        whole_waves=whole_waves if asked.whole_waves is None else asked.whole_waves,
        load=block.load,
        store=block.store,
        tensormap_update=block.tensormap_update,
    )
