"""The cheapest Triton plan that keeps every field the user set."""

import contextlib
from dataclasses import replace

import torch

from gemmsmith.ir.gemm import Problem, dtype_name
from gemmsmith.planning.extent import Extent
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.invariance import with_fixed_order
from gemmsmith.planning.plan import WORKSPACE_LIMIT, Launch, Mode, Plan, TritonDetails, after_dequantizing
from gemmsmith.planning.schedule import Schedule, ScheduleError
from gemmsmith.planning.triton.access import can_be_native, must_dequantize, traffic_of
from gemmsmith.planning.triton.candidates import candidate_designs, check_honoured
from gemmsmith.planning.triton.cost import estimate_us
from gemmsmith.planning.triton.design import Design
from gemmsmith.planning.triton.grid import Grid, finish_blocks, grids, with_raster, workspace_bytes

FINISH_WARPS = 4


def obstacle(problem: Problem) -> str | None:
    if problem.plain_dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"there is no kernel for {dtype_name(problem.plain_dtype)} operands"
    return None


def check_fields(problem: Problem, gpu: Gpu, asked: Schedule, mode: Mode) -> None:
    """Raises if no product of this kind could keep them."""
    check_honoured(asked, gpu)


def best_plan(problem: Problem, gpu: Gpu, asked: Schedule, mode: Mode) -> Plan:
    check_honoured(asked, gpu)
    if reasons := must_dequantize(problem):
        plain = problem.with_dequantized("".join(reasons))
        return after_dequantizing(problem, reasons, best_plan(plain, gpu, asked, mode))
    if mode.batch_invariant:
        asked = with_fixed_order(asked, problem)
    designs = ranked_designs(problem, gpu, asked, mode)
    lean = (design for design in designs if workspace_bytes(*design[1:]) < WORKSPACE_LIMIT)
    return plan_of(problem, gpu, asked, mode, *next(lean, designs[0]))


def ranked_designs(problem: Problem, gpu: Gpu, asked: Schedule, mode: Mode) -> list[tuple[float, Design, Grid]]:
    """With their estimates, cheapest first."""
    extent, nbytes = Extent.of(problem), problem.bytes
    designs: list[tuple[float, Design, Grid]] = []
    errors = []
    for design in _designs(problem, gpu, asked, mode):
        try:
            for grid in grids(extent, design, gpu, asked, mode.reserved_sms):
                designs.append((estimate_us(design, grid, nbytes, gpu), design, grid))
        except ScheduleError as error:
            errors.append(error.with_traceback(None))  # Its frames would keep the caller's tensors alive.
    if not designs:
        raise errors[0]
    return sorted(designs, key=lambda design: design[0])


def _designs(problem: Problem, gpu: Gpu, asked: Schedule, mode: Mode) -> tuple[Design, ...]:
    if can_be_native(problem, gpu.features):
        with contextlib.suppress(ScheduleError):  # A tile too small for the instruction expands the codes.
            return candidate_designs(traffic_of(problem, gpu.features, True), asked, gpu, mode)
    return candidate_designs(traffic_of(problem, gpu.features, False), asked, gpu, mode)


def plan_of(
    problem: Problem, gpu: Gpu, asked: Schedule, mode: Mode, estimate: float, design: Design, grid: Grid
) -> Plan:
    grid, size = with_raster(design, grid, asked, gpu), gpu.features.warp_size
    launches = [Launch("zeroing of the workspace")] * (design.reduction == "atomic")
    launches.append(Launch("gemm", grid.workers, design.warps * size, 1, design.shared_bytes))
    if blocks := finish_blocks(design, grid.tiling):
        launches.append(Launch("finish", blocks, FINISH_WARPS * size))
    notes = [
        f"{'ab'[own.side]} is dequantised as it is loaded, because its blocks do not run along an uncut K"
        for own in design.traffic.operands[:2]
        if own.scaling == "loaded"
    ]
    if design.traffic.dtype == "float32" and gpu.features.tf32:
        notes.append("it uses TF32 only while torch.backends.cuda.matmul allows that")
    return Plan(
        problem,
        gpu,
        _complete_schedule(design, grid, asked),
        () if problem.is_empty else tuple(launches),
        estimate,
        0 if problem.is_empty else workspace_bytes(design, grid),
        mode.batch_invariant,
        tuple(notes),
        triton=TritonDetails(design, grid, asked.stages or 1),
    )


def _complete_schedule(design: Design, grid: Grid, asked: Schedule) -> Schedule:
    whole_waves = -(-grid.whole_tiles // grid.workers) if design.streams else None
    return replace(
        asked,
        backend="triton",
        tile=design.tile,
        warps=design.warps,
        pipeline="cooperative" if design.specialized else "unspecialized",
        stages=design.stages,
        cluster=(1, 1),
        swap=design.swap,
        distribution=grid.distribution,
        blocks=grid.workers or None,
        raster="column" if grid.bands_of_columns else "row",
        swizzle=grid.band,
        split_k=grid.splits,
        reduction=design.reduction,
        memory_order=design.memory_order,
        whole_waves=whole_waves if asked.whole_waves is None else asked.whole_waves,
        load="tma" if design.descriptors else "threads",
        store="threads",
    )
