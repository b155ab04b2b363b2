"""`tune`, which times the planner's best candidates for a call and stores the winner."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gemmsmith import backends
from gemmsmith.api.explain import calls_of, plans_of
from gemmsmith.backends import best_plan, candidate_plans
from gemmsmith.planning.plan import Plan
from gemmsmith.planning.schedule import Schedule
from gemmsmith.runtime import tuning as store
from gemmsmith.runtime.executable import device_of
from gemmsmith.runtime.settings import settings
from gemmsmith.runtime.trial import Trial

CANDIDATES = 12
_NOISE = 1.01  # The planner's choice stays unless another is faster by more.


def tune(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Schedule:
    """Times the best few schedules for `op(*args, **kwargs)`, remembers the winner and returns it.

    `op` is any function or module that `explain` takes, but for a compiled model. It is not called: the trials have
    tensors of their own. Later calls with these shapes, layouts and dtypes use the winner, in this process and in
    those that start later. Where a call has several kernels, each is tuned, and the result is the schedule of the
    slowest. Under `batch_invariant()`, and where the reference back end runs, there is nothing to choose.
    docs/tuning.md has the rest.

    >>> from gemmsmith import matmul
    >>> tune(matmul, torch.ones(8, 8), torch.ones(8, 8))
    Schedule(backend='reference')
    """
    calls, now = [] if "gpu" in kwargs else calls_of(op, args, kwargs), settings.read()
    if "gpu" in kwargs or (device := device_of([tensor for _, tensors in calls for tensor in tensors])).type == "meta":
        raise ValueError("tune times the GPU that the tensors are on; for meta tensors or gpu=, use explain")
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise ValueError("tune waits for the GPU, which a capture forbids; call it before")
    plans = [plan for call in calls for plan in plans_of(*call, now, None) if plan.launches]
    with torch.no_grad(), torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        winners = [_tuned(plan, device, kwargs.get("offsets")) for plan in plans]
    return max(winners, key=lambda winner: winner[0], default=(0, Schedule()))[1]


def _tuned(plan: Plan, device: torch.device, offsets: Tensor | None) -> tuple[float, Schedule]:
    """Times each candidate, and returns the fastest schedule after its time in µs."""
    mode, asked = plan.mode, plan.asked
    plans = candidate_plans(best_plan(plan.gemm, plan.gpu, asked, mode), asked, mode, CANDIDATES)
    if len(plans) == 1:
        backends.compile_all([plan])
        return plan.estimated_us, plan.schedule
    from rich.console import Console  # `import gemmsmith` stays light.
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(str(plan.gemm), total=3)
        backends.compile_all(plans, partial(progress.advance, task))
        trial = Trial(plan.gemm, device, offsets)
        plans = trial.right_ones(plans)
        progress.advance(task)
        times = trial.times(plans)
    best = min(range(len(plans)), key=lambda index: times[index] * (_NOISE if index else 1))
    store.record(plans[best], asked, mode, times[best], times[0])
    settings.epoch += 1
    return times[best], plans[best].schedule
