"""Runs plans. A back end binds a plan to a device once, and the result is then called with tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch

from gemmsmith.backends import reference
from gemmsmith.planning.gpus import GPUS, HOST, Gpu
from gemmsmith.planning.plan import Plan

# Takes the tensors in the order of `Problem.layouts`, and the epilogue's scalars.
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
    if not plan.launches or device.type == "meta":
        return lambda tensors, scalars: None
    if plan.hopper is None:
        return reference.bind(plan)
    from gemmsmith.backends.hopper import driver, launcher

    return launcher.bind(plan, driver.open_device(device))
