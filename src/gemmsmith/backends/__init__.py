"""Runs plans. A back end binds a plan to a device once, and the result is then called with tensors."""

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch

from gemmsmith.backends import reference
from gemmsmith.planning.gpus import GPUS, HOST, Gpu
from gemmsmith.planning.plan import Plan

# Takes the tensors in the order that `Problem` gives, and the epilogue's scalars.
Runner = Callable[[Sequence[torch.Tensor], Sequence[float]], None]


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return HOST
    properties = torch.cuda.get_device_properties(device)
    architecture = (
        properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    )
    relatives = [gpu for gpu in GPUS.values() if gpu.architecture == architecture] or [GPUS["a100"]]
    model = next((gpu for gpu in relatives if gpu.name in properties.name), relatives[0])
    gpu = replace(
        model,
        name=model.name if model.name in properties.name else properties.name,
        architecture=architecture,
        sm_count=properties.multi_processor_count,
        l2_bytes=properties.L2_cache_size,
        flops_per_us=model.flops_per_us * properties.multi_processor_count / model.sm_count,
    )
    if not gpu.is_hopper:
        return gpu
    from gemmsmith.backends.hopper.driver import open_device  # Loads cuda-bindings, which a CPU does not need.

    return replace(gpu, resident_clusters=open_device(device).resident_clusters(gpu.shared_bytes))


def source_text(plan: Plan) -> str:
    if plan.hopper is None:
        return f"// The reference back end evaluates: {plan.problem.epilogue}\n"
    from gemmsmith.backends.hopper.source import gemm_source

    return "".join(
        f"// {name}\n{text}" for name, text in gemm_source(plan.hopper.block, plan.problem.epilogue).generated
    )


def bind(plan: Plan, device: torch.device) -> Runner:
    if device.type == "meta":
        return _do_nothing
    if not plan.launches:
        run: Runner = _do_nothing
    elif plan.hopper is None:
        run = reference.bind(plan)
    else:
        from gemmsmith.backends.hopper import driver, launcher

        run = launcher.bind(plan, driver.open_device(device))
    return _checking_offsets(run, plan) if plan.problem.ragged else run


def _do_nothing(tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> None:
    pass


def _checking_offsets(run: Runner, plan: Plan) -> Runner:
    """Where the host cannot read the offsets for free, the back end clamps them."""
    problem = plan.problem
    assert problem.ragged
    index, size = len(problem.layouts), getattr(problem, problem.ragged.axis)

    def check_and_run(tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> None:
        offsets = tensors[index]
        debug = os.environ.get("GEMMSMITH_DEBUG") == "1"
        if plan.gpu is HOST or (debug and not (offsets.is_cuda and torch.cuda.is_current_stream_capturing())):
            ends = reference.offsets_of(offsets, problem).tolist()
            for group, (begin, end) in enumerate(itertools.pairwise([0, *ends])):
                if not begin <= end <= size:
                    raise ValueError(
                        f"offsets[{group}] is {end} and must be from {begin} to {size}: offsets are cumulative ends"
                    )
        run(tensors, scalars)

    return check_and_run
