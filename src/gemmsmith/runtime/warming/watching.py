"""Sees each call as it is bound, and hands it to `warm` or, at its second token count, to the background."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from gemmsmith import backends
from gemmsmith.ir.layout import Strided
from gemmsmith.ir.program import Program
from gemmsmith.planning.gpus import INTERPRETER
from gemmsmith.planning.plan import Mode, Plan
from gemmsmith.runtime import cache
from gemmsmith.runtime.settings import settings
from gemmsmith.runtime.warming import background
from gemmsmith.runtime.warming.recorded import RecordedCall

Watched = dict[RecordedCall, set[torch.device]]  # In the order of their first calls, with where they ran.

_SEEN_TO = -1  # In place of a product's first token count, once `warm` or the background has it.

_watchers: dict[int, Watched] = {}  # They are the process's, because autograd calls from threads of its own.


@contextlib.contextmanager
def watching() -> Iterator[Watched]:
    """Collects the calls that any thread makes in the block."""
    calls: Watched = {}
    _watchers[id(calls)] = calls
    settings.epoch += 1
    try:
        yield calls
    finally:
        del _watchers[id(calls)]


def note(
    program: Program, tensors: Sequence[Tensor], sizes: Sequence[int], device: torch.device, mode: Mode,
    own_memory: bool, stores_directly: bool, plans: Collection[Plan],
) -> None:  # fmt: skip
    """Takes what a call is being bound for, and the plans of its Gemms."""
    watchers = list(_watchers.values())
    is_due = _is_second_count(program, plans, is_warmed=bool(watchers))
    if not (watchers or is_due):
        return
    inputs = tuple(Strided.of(tensor) if tensor.device == device else None for tensor in tensors)
    gpu = backends.gpu_of(device)
    call = RecordedCall(
        program.text, inputs, tuple(sizes), gpu, mode.reserved_sms, own_memory, stores_directly, mode.allows_tf32
    )
    for calls in watchers:
        calls.setdefault(call, set()).add(device)
    if is_due:
        background.submit(call)


def _is_second_count(program: Program, plans: Collection[Plan], is_warmed: bool) -> bool:
    """Says whether a product now has its second token count. That is true once, and never after `warm` has seen it."""
    plan = next((plan for plan in plans if plan.choice and plan.launches and plan.gemm.k), None)
    if plan is None or plan.gpu is INTERPRETER:
        return False
    gemm = plan.gemm
    sizes = {"m": gemm.m, "n": gemm.n, "k": gemm.k}
    count = sizes.pop(gemm.token_axis)
    key = _is_second_count, program, plan.mode, gemm.b.row_major, *sizes.items()
    first = cache.entries.get(key, count)
    cache.remember(key, first if first == count and not is_warmed else _SEEN_TO)
    return first not in (count, _SEEN_TO) and not is_warmed
