"""`explain`: the plans behind a call, without running it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gemmsmith import backends
from gemmsmith.ops import routes
from gemmsmith.ops.calls import plan_product
from gemmsmith.ops.dense import admit, linear, matmul
from gemmsmith.planning.gpus import Gpu, gpu_named
from gemmsmith.planning.plan import Plan

_SIGNATURES: dict[Any, inspect.Signature] = {op: inspect.signature(op) for op in (matmul, linear)}
_ADMITTED = ("bias", "activation", "alpha", "beta", "c", "out", "out_dtype", "schedule")


@dataclass(frozen=True, slots=True, repr=False)
class Report:
    plans: tuple[Plan, ...]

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

    The report prints for a person, and has `.plans`, one for each product, each with a complete
    `.schedule`, its `.launches`, `.estimated_us` and `.workspace_bytes`. With `gpu="h100"` or another
    name, it plans for that GPU from CPU or meta tensors; `gpu="cuda"` names the current one.

    >>> a = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    >>> explain(matmul, a, a, gpu="h100").plans[0].schedule.backend
    'hopper'
    """
    if not callable(op) or op not in _SIGNATURES:
        raise TypeError(f"op must be gemmsmith.matmul or gemmsmith.linear, not {op!r}")
    target = None if gpu is None else _gpu(gpu)
    given = _SIGNATURES[op].bind(*args, **kwargs).arguments
    a, b = list(given.values())[:2]
    given.setdefault("alpha", 1.0)
    a, b, bias, c, alpha, beta, out, options = admit(op is linear, a, b, *(given.get(name) for name in _ADMITTED))
    options = options._replace(keep_preactivation=routes.keeps_preactivation((a, b, bias, c), options.activation))
    return Report((plan_product(a, b, bias, c, alpha, beta, out, options, target),))
