"""`explain`: the plans behind a call, without running it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from gemmsmith import backends
from gemmsmith.ops import routes
from gemmsmith.ops.admission import admit
from gemmsmith.ops.calls import plan_product
from gemmsmith.ops.dense import linear, matmul
from gemmsmith.ops.fuse import Fused, as_activated, as_fused
from gemmsmith.ops.fusion import calls
from gemmsmith.ops.fusion.lower import TorchStep
from gemmsmith.planning.gpus import Gpu, gpu_named
from gemmsmith.planning.plan import Launch, Plan

_SIGNATURES: dict[Any, inspect.Signature] = {op: inspect.signature(op) for op in (matmul, linear)}
_ADMITTED = ("bias", "activation", "alpha", "beta", "c", "out", "out_dtype", "schedule")


@dataclass(frozen=True, slots=True, repr=False)
class Report:
    plans: tuple[Plan, ...]

    @property
    def source(self) -> str:
        """The CUDA C++ that is generated for each kernel: its constants and its epilogue."""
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
    if op not in (matmul, linear):
        raise TypeError(f"op must be gemmsmith.matmul, gemmsmith.linear or a function from gemmsmith.fuse, not {op!r}")
    given = _SIGNATURES[op].bind(*args, **kwargs).arguments
    a, b = list(given.values())[:2]
    given.setdefault("alpha", 1.0)
    function = given.pop("activation") if callable(given.get("activation")) else None
    admitted = admit(op is linear, a, b, *(given.get(name) for name in _ADMITTED))
    if function:
        return _explain_fused(as_activated(function, admitted), target)
    a, b, bias, c, alpha, beta, out, options = admitted
    options = options._replace(keep_preactivation=routes.keeps_preactivation((a, b, bias, c), options.activation))
    return Report((plan_product(a, b, bias, c, alpha, beta, out, options, target),))


def _explain_fused(fused: Fused, gpu: Gpu | None) -> Report:
    """What PyTorch launches between kernels is listed with the kernel before it, or with the first."""
    values = fused.call.values
    traced, terms = fused.fusion.trace(fused.call)
    lowered, plans = calls.planned(traced.program, values, terms, gpu)
    if any(needs := calls.needs_of(values)):
        forward = calls.Training(traced.program, needs, terms).forward
        lowered, plans = calls.planned(forward, values, terms._replace(strict=False), gpu)
    for index, step in enumerate(lowered.steps):
        if plans and isinstance(step, TorchStep) and step.launch:
            owner = max((kernel for kernel in plans if kernel < index), default=min(plans))
            launches = list(plans[owner].launches)
            launches.insert(len(launches) if owner < index else 0, Launch(step.launch))
            plans[owner] = replace(plans[owner], launches=tuple(launches))
    return Report(tuple(plans.values()))
