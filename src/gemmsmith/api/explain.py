"""`explain`: the plans behind a call, without running it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gemmsmith import backends, internals
from gemmsmith.api.dense import linear, matmul
from gemmsmith.api.grouped import grouped_matmul
from gemmsmith.api.moe import moe
from gemmsmith.frontend.arguments import ORIGINAL
from gemmsmith.frontend.autograd import training_of
from gemmsmith.frontend.recording import thread
from gemmsmith.ir.kernels import Quantize, QuantizeColumns, Route
from gemmsmith.ir.program import Program
from gemmsmith.passes import steps
from gemmsmith.planning.gpus import Gpu, gpu_named
from gemmsmith.planning.plan import Launch, Plan
from gemmsmith.planning.schedule import from_text
from gemmsmith.runtime.executable import planned
from gemmsmith.runtime.settings import Settings, settings


@dataclass(frozen=True, slots=True, repr=False)
class Report:
    plans: tuple[Plan, ...]

    @property
    def source(self) -> str:
        """The source that is generated for each kernel: its constants and its epilogue."""
        return "\n".join(backends.source_text(plan) for plan in self.plans)

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.plans))


@dataclass(frozen=True, slots=True, repr=False)
class ModelReport(Report):
    absorbed: tuple[tuple[str, ...], ...]  # For each plan, the operations of PyTorch's that its call replaces.
    left: tuple[tuple[str, str], ...]  # Each product that stays with PyTorch, and why.

    def __repr__(self) -> str:
        """Alike kernels, as of a model's layers, are printed once."""
        kernels = (
            f"{plan}\n  absorbed  {', '.join(names)}" for plan, names in zip(self.plans, self.absorbed, strict=True)
        )
        left = (f"{product} is left to PyTorch, because {reason}" for product, reason in self.left)
        parts = [f"{count} × {text}" if count > 1 else text for text, count in Counter([*kernels, *left]).items()]
        return "\n\n".join(parts) or "The graphs hold no product."


def explain(op: Callable[..., Any], /, *args: Any, gpu: str | None = None, **kwargs: Any) -> Report:
    """Says what `op(*args, **kwargs)` would launch. None of our kernels is run.

    The report prints for a person, and has `.plans`, one for each kernel's products, each with a complete
    `.schedule`, its `.launches`, `.estimated_us` and `.workspace_bytes`; and `.source`. With `gpu="h100"` or another
    name, it plans for that GPU from CPU or meta tensors; `gpu="cuda"` names the current one.

    For a compiled model or function, the report covers its forward and backward graphs. It also has `.absorbed`, the
    operations behind each plan, and `.left`, each product that stays with PyTorch and why. To find those graphs, the
    model is called once, in plain PyTorch, with whatever effects that has.

    >>> a = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    >>> explain(matmul, a, a, gpu="h100").plans[0].schedule.backend
    'hopper'
    """
    target = None if gpu is None else target_gpu(gpu)
    if model := None if hasattr(op, ORIGINAL) else internals.uncompiled(op):
        return _of_model(model, args, kwargs, target)
    calls = calls_of(op, args, kwargs)
    return Report(tuple(plan for call in calls for plan in plans_of(*call, settings.read(), target)))


def _of_model(model: Callable[..., Any], args: Any, kwargs: Any, gpu: Gpu | None) -> ModelReport:
    from gemmsmith.frontend.inductor.backend import findings_of  # It loads Dynamo and Inductor.

    plans, absorbed, findings = [], [], findings_of(model, args, kwargs, gpu)
    for call in findings.calls:
        found = plans_of(call.program, call.tensors, settings.read(), call.gpu, call.sizes, own_memory=True)
        plans += found
        absorbed += [call.absorbed] * len(found)
    return ModelReport(tuple(plans), tuple(absorbed), tuple(findings.left))


def target_gpu(name: str) -> Gpu:
    if name != "cuda":
        return gpu_named(name)
    if not torch.cuda.is_available():
        raise ValueError("gpu='cuda' means this machine's GPU, and it has none; name one, such as 'h100'")
    return backends.gpu_of(torch.device("cuda", torch.cuda.current_device()))


def calls_of(op: Callable[..., Any], args: Any, kwargs: Any) -> list[tuple[Program, Sequence[Tensor]]]:
    """Returns the program that `op` would run, with its tensors. An empty list of groups has none."""
    if op not in (matmul, linear, grouped_matmul, moe) and not hasattr(op, ORIGINAL):
        raise TypeError(
            f"op must be gemmsmith's matmul, linear, grouped_matmul or moe, a function from its fuse, or, for explain, "
            f"a compiled model, not {op!r}"
        )
    calls = []
    thread.interceptor = lambda program, tensors: calls.append((program, tensors))
    try:
        op(*args, **kwargs)
    finally:
        thread.interceptor = None
    return calls


def plans_of(
    program: Program, tensors: Sequence[Tensor], settings: Settings, gpu: Gpu | None, sizes: Sequence[int] = (),
    own_memory: bool = False,
) -> list[Plan]:  # fmt: skip
    """Returns the plan of each Gemm. Any other launch is listed under the Gemm before it, or else the first."""
    training = None if program.written else training_of(program, tensors)
    lowered, plans = planned(training.forward if training else program, tensors, sizes, settings, gpu, own_memory)
    leading = 0
    for index, step in enumerate(lowered.steps):
        if not plans or index in plans:
            continue
        owner = max((kernel for kernel in plans if kernel < index), default=min(plans))
        for label in _labels(step, plans[owner].gpu, from_text(program.schedule).backend):
            launches = list(plans[owner].launches)
            launches.insert(len(launches) if owner < index else leading, Launch(label))
            plans[owner], leading = replace(plans[owner], launches=tuple(launches)), leading + 1
    return list(plans.values())


def _labels(step: steps.Step, gpu: Gpu, asked: str | None) -> Sequence[str]:
    if not isinstance(step, steps.Launch):
        return [step.label] if isinstance(step, steps.TorchCall) and step.label else []
    if isinstance(step.kernel, Route):
        return backends.route_launches(step.kernel, gpu, asked)
    if isinstance(step.kernel, QuantizeColumns):
        return ["quantize_columns"]
    sums = isinstance(step.kernel, Quantize) and step.kernel.top_k is not None
    return ["coded_combine" if sums else type(step.kernel).__name__.lower()]
