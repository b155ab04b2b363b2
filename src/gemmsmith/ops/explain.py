"""`explain`: the plans behind a call, without running it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from gemmsmith import backends
from gemmsmith.ops import lists, routes
from gemmsmith.ops.activated import as_activated, function_for
from gemmsmith.ops.admission import admit
from gemmsmith.ops.calls import plan_problem, problem_of
from gemmsmith.ops.dense import linear, matmul
from gemmsmith.ops.fuse import Fused, as_fused
from gemmsmith.ops.fusion import calls
from gemmsmith.ops.fusion.steps import TorchStep
from gemmsmith.ops.grouped import grouped_matmul, is_list
from gemmsmith.ops.moe import as_experts, moe
from gemmsmith.ops.quantize import dtype_and_format
from gemmsmith.planning.gpus import Gpu, gpu_named
from gemmsmith.planning.plan import Launch, Plan

_ADMITTED = ("bias", "activation", "alpha", "beta", "c", "out", "out_dtype", "schedule")


@dataclass(frozen=True, slots=True, repr=False)
class Report:
    plans: tuple[Plan, ...]

    @property
    def source(self) -> str:
        """The source that is generated for each kernel: its constants and its epilogue."""
        return "\n".join(backends.source_text(plan) for plan in self.plans)

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.plans))


def _gpu(name: str) -> Gpu:
    if name != "cuda":
        return gpu_named(name)
    if not torch.cuda.is_available():
        raise ValueError("gpu='cuda' means this machine's GPU, and it has none; name one, such as 'h100'")
    return backends.gpu_of(torch.device("cuda", torch.cuda.current_device()))


def explain(op: Callable[..., Any], /, *args: Any, gpu: str | None = None, **kwargs: Any) -> Report:
    """What `op(*args, **kwargs)` would launch. Nothing is run.

    The report prints for a person, and has `.plans`, one for each kernel's products, each with a complete
    `.schedule`, its `.launches`, `.estimated_us` and `.workspace_bytes`; and `.source`. With `gpu="h100"` or another
    name, it plans for that GPU from CPU or meta tensors; `gpu="cuda"` names the current one.

    >>> a = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    >>> explain(matmul, a, a, gpu="h100").plans[0].schedule.backend
    'hopper'
    """
    target = None if gpu is None else _gpu(gpu)
    if fused := as_fused(op, args, kwargs):
        return _explain_fused(fused, target)
    if op not in (matmul, linear, grouped_matmul, moe):
        raise TypeError(
            f"op must be gemmsmith's matmul, linear, grouped_matmul or moe, or a function from its fuse, not {op!r}"
        )
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    if op is not moe:
        return _explain_product(op, bound.arguments, target)
    first, *others = _explain_fused(as_experts(**bound.arguments), target).plans
    return Report((replace(first, launches=(Launch("route"), *first.launches)), *others))


def _explain_product(op: Any, given: dict[str, Any], gpu: Gpu | None) -> Report:
    (a, b), offsets = list(given.values())[:2], given.get("offsets")
    given["out_dtype"], format = dtype_and_format(given["out_dtype"], given.get("out"))
    function = function_for(given["activation"], a, b, format)
    given["activation"] = None if callable(given["activation"]) else given["activation"]
    rest = [given.get(name, 1.0 if name == "alpha" else None) for name in _ADMITTED]
    if op is grouped_matmul and is_list(a, offsets):
        members, outs, options = lists.admit_lists(a, b, *rest)
        if not a:
            return Report(())
        if function:
            return _explain_fused(as_activated(function, members, outs, options, format), gpu)
        options = routes.with_preactivation(options, routes.route_of(members.tensors)[1])
        problem, device = lists.problem_of(members, outs, options), a[0].device
    else:
        terms, out, options = admit(op is linear, a, b, *rest, offsets=offsets)
        if function:
            return _explain_fused(as_activated(function, terms, () if out is None else (out,), options, format), gpu)
        options = routes.with_preactivation(options, routes.route_of(terms[:4])[1])
        problem, device = problem_of(terms, out, options), a.device
    return Report((plan_problem(problem, options, gpu or backends.gpu_of(device)),))


def _explain_fused(fused: Fused, gpu: Gpu | None) -> Report:
    """What PyTorch launches between kernels is listed with the kernel before it, or with the first."""
    values = fused.call.values
    traced, manner = fused.fusion.trace(fused.call)
    lowered, plans = calls.planned(traced.program, values, manner, gpu)
    if any(needs := calls.needs_of(values)):
        forward = calls.Training(traced.program, needs, manner).forward
        lowered, plans = calls.planned(forward, values, manner._replace(strict=False), gpu)
    for index, step in enumerate(lowered.steps):
        if plans and isinstance(step, TorchStep) and step.launch:
            owner = max((kernel for kernel in plans if kernel < index), default=min(plans))
            launches = list(plans[owner].launches)
            launches.insert(len(launches) if owner < index else 0, Launch(step.launch))
            plans[owner] = replace(plans[owner], launches=tuple(launches))
    return Report(tuple(plans.values()))
