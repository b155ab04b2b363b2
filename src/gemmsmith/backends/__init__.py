"""Runs plans. A back end binds a plan to a device once, and the result is then called with tensors."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import torch

from gemmsmith.backends import reference
from gemmsmith.planning.gpus import HOST, INTERPRETER, Gpu, model_for
from gemmsmith.planning.plan import Plan
from gemmsmith.planning.planner import available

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
    model = model_for(architecture, properties.name)
    gpu = replace(
        model,
        name=model.name if model.name in properties.name else properties.name,
        architecture=architecture,
        sm_count=properties.multi_processor_count,
        shared_bytes=min(model.shared_bytes, getattr(properties, "shared_memory_per_block_optin", model.shared_bytes)),
        l2_bytes=properties.L2_cache_size,
        flops_per_us=model.flops_per_us * properties.multi_processor_count / model.sm_count,
        backends=tuple(name for name in model.backends if name != "triton" or find_spec("triton")),
    )
    if "hopper" not in gpu.backends:
        return gpu
    from gemmsmith.backends.hopper.driver import open_device  # Loads cuda-bindings, which a CPU does not need.

    return replace(gpu, resident_clusters=open_device(device).resident_clusters(gpu.shared_bytes))


def backend_for(device: torch.device, asked: str | None) -> tuple[str, Gpu]:
    """For the kernels that are no product. If the one asked for cannot run, the products say so."""
    gpu = HOST if device.type == "meta" else available(gpu_of(device), asked)
    choices = (*gpu.backends, "reference") if device.type != "meta" else ("reference",)
    return str(asked) if asked in choices else choices[0], gpu


def source_text(plan: Plan) -> str:
    if plan.triton:
        from gemmsmith.backends.triton.source import epilogue_text

        return f"# {plan.triton.design}\n{epilogue_text(plan.problem.epilogue)}"
    if plan.hopper is None:
        return f"// The reference back end evaluates: {plan.problem.epilogue}\n"
    from gemmsmith.backends.hopper.source import gemm_source

    return "".join(
        f"// {name}\n{text}" for name, text in gemm_source(plan.hopper.block, plan.problem.epilogue).generated
    )


def compile_ahead(plan: Plan) -> None:
    """Into the caches, from any thread."""
    if plan.dequantized:
        plan = replace(plan, problem=plan.problem.with_dequantized(plan.dequantized))
    if plan.hopper and plan.launches:
        from gemmsmith.backends.hopper import compiler, launcher

        for source in launcher.sources_of(plan):
            compiler.cubin_of(source)
    elif plan.triton and plan.launches and plan.gpu is not INTERPRETER:
        from gemmsmith.backends.triton.compiler import compiled
        from gemmsmith.backends.triton.launcher import kernels_of

        for kernel, _ in kernels_of(plan):
            compiled(kernel, plan.gpu)


def compile_all(plans: Iterable[Plan], advance: Callable[[float], object] = lambda share: None) -> None:
    """Each kernel once, side by side. `advance` is told the share of the work that each one was."""
    kernels = {(plan.problem.epilogue, (plan.hopper or plan.triton or (None,))[0]): plan for plan in plans}
    with ThreadPoolExecutor() as pool:
        for _ in pool.map(compile_ahead, kernels.values()):
            advance(1 / len(kernels))


def bind(plan: Plan, device: torch.device) -> Runner:
    if device.type == "meta":
        return _do_nothing
    run = _bind_kernels(plan, device)
    return _checking_offsets(run, plan) if plan.problem.ragged else run


def _bind_kernels(plan: Plan, device: torch.device) -> Runner:
    if not plan.launches:
        return _do_nothing
    if plan.dequantized:
        return _bind_dequantizing(plan, device)
    if plan.hopper:
        from gemmsmith.backends.hopper import driver, launcher

        return launcher.bind(plan, driver.open_device(device))
    if plan.triton:
        from gemmsmith.backends.triton.launcher import Launcher

        return Launcher(plan, device).launch
    return reference.bind(plan)


def _bind_dequantizing(plan: Plan, device: torch.device) -> Runner:
    problem, names = plan.problem, plan.dequantized
    plain = problem.with_dequantized(names)
    launch = _bind_kernels(replace(plan, problem=plain, dequantized=""), device)
    copied = [index for index, name in enumerate(problem.operand_names) if name in names]
    dropped = {problem.scales_index(index) for index in copied if problem.scales_of(problem.operand_names[index])}

    def dequantize_and_launch(tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> None:
        kept = [tensor for index, tensor in enumerate(tensors) if index not in dropped]
        for index in copied:
            layout, values = plain.layouts[index], reference.values_of(problem, tensors, index, problem.plain_dtype)
            kept[index] = values.new_empty(layout.padded_bytes(problem.batch) // layout.dtype.itemsize)
            reference.view(kept[index], layout, problem.batch).copy_(values)
        launch(kept, scalars)

    return dequantize_and_launch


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
        if plan.gpu in (HOST, INTERPRETER) or (
            debug and not (offsets.is_cuda and torch.cuda.is_current_stream_capturing())
        ):
            ends = reference.offsets_of(offsets, problem).tolist()
            for group, (begin, end) in enumerate(itertools.pairwise([0, *ends])):
                if not begin <= end <= size:
                    raise ValueError(
                        f"offsets[{group}] is {end} and must be from {begin} to {size}: offsets are cumulative ends"
                    )
        run(tensors, scalars)

    return check_and_run
