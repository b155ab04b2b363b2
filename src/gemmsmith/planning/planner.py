"""Chooses the back end, which then plans."""

import os
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from typing import Any

import torch

from gemmsmith.ir.gemm import CODE_DTYPES, Problem, dtype_name
from gemmsmith.planning.gpus import GPUS, HOST, INTERPRETER, Gpu
from gemmsmith.planning.hopper import choice as hopper
from gemmsmith.planning.invariance import with_fixed_order
from gemmsmith.planning.plan import WORKSPACE_LIMIT, Launch, Mode, Plan
from gemmsmith.planning.schedule import Schedule, ScheduleError, with_implications
from gemmsmith.planning.triton import choice as triton

PLANNERS: dict[str, Any] = {"hopper": hopper, "triton": triton}

_HOPELESS = 2  # Times the best estimate.
_EPILOGUE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.bool, *CODE_DTYPES)


def best_plan(problem: Problem, gpu: Gpu, asked: Schedule, mode: Mode) -> Plan:
    asked, gpu = with_implications(asked, problem.grouping), available(gpu, asked.backend)
    if asked.backend == "reference":
        return _reference_plan(problem, gpu, asked, mode, "the schedule asks for it")
    for backend in (asked.backend,) if asked.backend else gpu.backends or ("triton",):
        if (obstacle := _obstacle(problem, gpu, backend, bool(asked.backend))) is None:
            if mode.reserved_sms >= gpu.sm_count:
                raise ValueError(f"reserve_sms({mode.reserved_sms}) leaves none of the {gpu.name}'s {gpu.sm_count} SMs")
            plan: Plan = PLANNERS[backend].best_plan(problem, gpu, asked, mode)
            return plan
    if asked.backend:
        raise ScheduleError(f"backend={asked.backend!r} cannot run this product: {obstacle}")
    return _reference_plan(problem, gpu, asked, mode, str(obstacle))


def candidate_plans(plan: Plan, asked: Schedule, mode: Mode, count: int) -> list[Plan]:
    """The planner's own choice, and then its next best on that back end: with a taste for different kernels."""
    if plan.schedule.backend not in PLANNERS or plan.dequantized or mode.batch_invariant:
        return [plan]
    planner = PLANNERS[str(plan.schedule.backend)]
    terms = plan.problem, plan.gpu, with_implications(asked, plan.problem.grouping), mode
    designs = [design for design in planner.ranked_designs(*terms) if design[0] < _HOPELESS * plan.estimated_us]
    kernels = [design[1] for design in designs]
    order = sorted(
        range(len(designs)), key=lambda index: designs[index][0] * 1.15 ** kernels[:index].count(kernels[index])
    )
    others = (planner.plan_of(*terms, *designs[index]) for index in order)
    lean = (own for own in others if own.schedule != plan.schedule and own.workspace_bytes < WORKSPACE_LIMIT)
    return [plan, *islice(lean, count - 1)]


def available(gpu: Gpu, backend: str | None) -> Gpu:
    """`gpu`, or the interpreter where it is switched on and asked for."""
    interprets = gpu is HOST and backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    return INTERPRETER if interprets and find_spec("triton") else gpu


def _obstacle(problem: Problem, gpu: Gpu, backend: str, named: bool) -> str | None:
    if gpu is HOST:
        hint = ", and Triton's interpreter needs TRITON_INTERPRET=1" * (named and backend == "triton")
        return f"the tensors are not on a GPU{hint}"
    if backend not in gpu.backends:
        if backend == "hopper":
            return f"the {gpu.name} is not a Hopper GPU"
        return f"there are no kernels for {gpu.architecture}" if find_spec("triton") else "Triton is not installed"
    for layout in problem.inputs + problem.outputs:
        if layout.dtype not in _EPILOGUE_DTYPES and not PLANNERS[backend].obstacle(problem):
            return f"there is no kernel with {dtype_name(layout.dtype)} in its epilogue"
    obstacle: str | None = PLANNERS[backend].obstacle(problem)
    return obstacle


def _reference_plan(problem: Problem, gpu: Gpu, asked: Schedule, mode: Mode, reason: str) -> Plan:
    if mode.batch_invariant:
        asked = with_fixed_order(asked, problem)
    if replace(asked, backend=None, split_k=None) != Schedule():
        # No field is used, but a schedule that no GPU could run should fail on a laptop too.
        (triton if asked.warps else hopper).check_fields(problem, GPUS["h100"], asked, mode)
    return Plan(
        problem,
        gpu,
        replace(asked, backend="reference"),
        () if problem.is_empty else (Launch("PyTorch's own operations"),),
        gpu.floor_us(problem.flops, problem.bytes),
        batch_invariant=mode.batch_invariant,
        notes=(f"runs in plain PyTorch because {reason}",),
    )
