"""Chooses a back end, and has it plan and bind. What is bound to a device once is then called with tensors."""

import contextlib
import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch

from gemmsmith.backends.contexts import Green, contexts_of
from gemmsmith.backends.protocol import Backend
from gemmsmith.backends.protocol import Runner as Runner
from gemmsmith.backends.protocol import SmallRunner as SmallRunner
from gemmsmith.backends.reference import REFERENCE
from gemmsmith.backends.wrappers import after_dequantizing, checking_offsets
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.kernels import Quantize, Route, SmallKernel
from gemmsmith.ir.layout import FLOAT_DTYPES
from gemmsmith.planning.gpus import GPUS, HOST, INTERPRETER, Gpu, described, in_green_context
from gemmsmith.planning.invariance import with_fixed_order
from gemmsmith.planning.limits import check_small_kernel
from gemmsmith.planning.plan import Mode, Plan, Request
from gemmsmith.planning.schedule import Schedule, ScheduleError, to_text, with_implications


@cache
def backend_named(name: str | None) -> Backend:
    """A GPU back end is the `BACKEND` of `backend.py` in the folder of its name, and loads at its first use."""
    return REFERENCE if name == "reference" else import_module(f"{__name__}.{name}.backend").BACKEND  # type: ignore[no-any-return]


def gpu_of(device: torch.device) -> Gpu:
    """Describes the GPU as the caller's context has it, which in a green context is with fewer SMs."""
    return _gpu_in(device, contexts_of(device).green()) if device.type == "cuda" else HOST


@cache
def _gpu_in(device: torch.device, green: Green | None) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    architecture = (
        properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    )
    gpu = described(architecture, properties)
    gpu = in_green_context(gpu, green.sm_count) if green else gpu
    for name in gpu.backends:
        if advice := backend_named(name).missing():
            gpu = replace(gpu, missing=(*gpu.missing, (name, advice)))
        else:
            gpu = backend_named(name).described(gpu, device)
    return gpu


def _missing(name: str, gpu: Gpu, asked: str | None) -> str | None:
    """Says what a back end lacks on this machine. Unless it was asked for, another will run, so this also warns."""
    advice = dict(gpu.missing).get(name)
    if advice and not asked:
        _warn_once(f"gemmsmith runs on a slower back end in place of {name!r}, because {advice}")
    return advice


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _available(gpu: Gpu, asked: str | None) -> Gpu:
    """Returns `gpu`, or Triton's interpreter where that is switched on and asked for."""
    interprets = gpu is HOST and asked == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    return INTERPRETER if interprets and find_spec("triton") else gpu


def _chosen(gemm: Gemm, gpu: Gpu, asked: str | None) -> tuple[str, str | None]:
    """Names the first back end that can run the Gemm, or the reference with the reason why none can."""
    if gpu is HOST and asked != "reference":
        hint = ", and Triton's interpreter needs TRITON_INTERPRET=1" * (asked == "triton")
        return "reference", f"the tensors are not on a GPU{hint}"
    for name in (asked,) if asked else gpu.backends or ("triton",):
        if (obstacle := backend_named(name).obstacle(gemm, gpu) or _missing(name, gpu, asked)) is None:
            return name, None
    return "reference", obstacle


def can_list(gemm: Gemm, gpu: Gpu, asked: Schedule, mode: Mode) -> bool:
    """Says whether the back end that would run this Gemm can take it as a member of a list."""
    return backend_named(_chosen(gemm, _available(gpu, asked.backend), asked.backend)[0]).can_list(gemm, mode)


def can_join(gemm: Gemm, gpu: Gpu, asked: Schedule, mode: Mode) -> bool:
    """Says whether the back end that would run the parts of a joined Gemm takes it whole."""
    name, _ = _chosen(gemm.segments[0], _available(gpu, asked.backend), asked.backend)
    return backend_named(name).can_join(gemm, mode)


def best_plan(gemm: Gemm, gpu: Gpu, asked: Schedule, mode: Mode) -> Plan:
    """Returns the cheapest plan that keeps every field of `asked`, or raises a ScheduleError."""
    gpu = _available(gpu, asked.backend)
    request = Request(gemm, gpu, with_implications(asked, gemm.grouping), mode)
    name, obstacle = _chosen(gemm, gpu, asked.backend)
    if obstacle and asked.backend:
        raise ScheduleError(f"backend={asked.backend!r} cannot run this product: {obstacle}")
    if gemm.exchange and name != "hopper":
        raise ScheduleError(f"only the Hopper back end can {gemm.exchange.kind} in its kernel")
    if name == "reference":
        note = f"runs in plain PyTorch because {obstacle or 'the schedule asks for it'}"
        return replace(REFERENCE.best_plan(_checked_for_a_gpu(request)), asked=asked, notes=(note,))
    if mode.reserved_sms >= gpu.sm_count:
        raise ValueError(f"reserve_sms({mode.reserved_sms}) leaves none of the {gpu.name}'s {gpu.sm_count} SMs")
    plan = _planned(name, request)
    return plan if plan.asked == asked else replace(plan, asked=asked)


def _planned(name: str, request: Request) -> Plan:
    """Plans on this back end. An fp32 product that names none falls back on Triton if only that keeps its schedule."""
    gemm, gpu, asked, _ = request
    try:
        return backend_named(name).best_plan(request)
    except ScheduleError:
        needs_hopper = gemm.is_joined or gemm.exchange
        has_other = name != "triton" and not (asked.backend or needs_hopper or _chosen(gemm, gpu, "triton")[1])
        if has_other and gemm.plain_dtype == torch.float32:
            with contextlib.suppress(ScheduleError):
                return backend_named("triton").best_plan(request)
        raise


def _checked_for_a_gpu(request: Request) -> Request:
    """Raises for a schedule that no GPU could run, so that it fails on a laptop too, where the reference runs."""
    if request.mode.batch_invariant:
        request = request._replace(asked=with_fixed_order(request.asked, request.gemm))
    if to_text(request.asked) and replace(request.asked, backend=None, split_k=None) != Schedule():
        backend_named("triton" if request.asked.warps else "hopper").check_schedule(request._replace(gpu=GPUS["h100"]))
    return request


def candidate_plans(plan: Plan, asked: Schedule, mode: Mode, count: int) -> list[Plan]:
    """Returns the planner's own choice, and then its next best on that back end: `count` plans at most."""
    if plan.gpu.is_green:
        raise ValueError("tune times on its own stream, which has the whole GPU; call it outside the green context")
    needs_tables_or_peers = plan.gemm.rotary or plan.gemm.exchange  # A trial has neither.
    if plan.dequantized or mode.batch_invariant or needs_tables_or_peers:
        return [plan]
    request = Request(plan.gemm, plan.gpu, with_implications(asked, plan.gemm.grouping), mode)
    return [plan, *backend_named(plan.schedule.backend).rivals(request, plan, count - 1)]


def shortlist(plan: Plan, most_tokens: int) -> list[Plan]:
    """Returns a plan for each kernel that the Gemm may get at any size of its `token_axis` up to `most_tokens`.

    The nearest come first. They serve only to compile those kernels.
    """
    gemm, mode = _of_plain_copies(plan).gemm, plan.mode
    asked = with_implications(plan.asked, gemm.grouping)
    request = Request(gemm, plan.gpu, with_fixed_order(asked, gemm) if mode.batch_invariant else asked, mode)
    return backend_named(plan.schedule.backend).shortlist(request, most_tokens)


def source_text(plan: Plan) -> str:
    return backend_named(plan.schedule.backend).source_text(_of_plain_copies(plan))


class Kernel(NamedTuple):
    """One kernel that can be compiled ahead of its use."""

    backend: str
    source: Hashable  # As that back end describes it.
    gpu: Gpu

    def compile(self) -> None:
        """Puts it into the disk cache, from any thread and with no GPU."""
        backend_named(self.backend).compile(self.source, self.gpu)

    def load(self, device: torch.device) -> None:
        backend_named(self.backend).load(self.source, device)


def kernels_of(plan: Plan) -> list[Kernel]:
    """Lists what `bind` would compile."""
    name = str(plan.schedule.backend)
    sources = backend_named(name).sources(_of_plain_copies(plan)) if plan.launches else ()
    return [Kernel(name, source, plan.gpu) for source in sources]


def small_kernels_of(node: SmallKernel, gpu: Gpu, asked: str | None) -> list[Kernel]:
    """Lists what `bind_kernel` would compile."""
    name = _chosen_for_small(node, gpu, asked)
    return [Kernel(name, source, gpu) for source in backend_named(name).sources(node)]


def startup_kernels(gpu: Gpu) -> list[Kernel]:
    """Lists what `gpu_of` would compile."""
    names = gpu.usable_backends
    return [Kernel(name, source, gpu) for name in names for source in backend_named(name).startup_sources()]


def core_count() -> int:
    """Counts the cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compile_kernels(kernels: Iterable[Kernel], advance: Callable[[float], object] = lambda share: None) -> None:
    """Compiles each kernel once, on all cores. `advance` is told the share of the work that each one was."""
    distinct = dict.fromkeys(kernels)
    with ThreadPoolExecutor(core_count()) as pool:
        for _ in pool.map(Kernel.compile, distinct):
            advance(1 / len(distinct))


def compile_all(plans: Iterable[Plan], advance: Callable[[float], object] = lambda share: None) -> None:
    """Compiles the kernels of these plans, as `compile_kernels` does."""
    compile_kernels((kernel for plan in plans for kernel in kernels_of(plan)), advance)


def bind(plan: Plan, device: torch.device) -> Runner:
    """Binds a plan to a device. The result launches in whichever context is current; see `contexts.following`."""
    if device.type == "meta":
        return _do_nothing
    run: Runner = _do_nothing
    if plan.launches:
        plain = _of_plain_copies(plan)
        run = backend_named(plan.schedule.backend).bind(plain, device)
        run = after_dequantizing(run, plan, plain.gemm) if plan.dequantized else run
    return checking_offsets(run, plan) if plan.gemm.ragged else run


def bind_kernel(node: SmallKernel, device: torch.device, asked: str | None, mode: Mode) -> SmallRunner:
    """Binds a small kernel on the back end asked for, or on the next if that cannot run it. Only products refuse."""
    check_small_kernel(node)
    if device.type == "meta":
        return _do_nothing
    gpu = _available(gpu_of(device), asked)
    return backend_named(_chosen_for_small(node, gpu, asked)).bind_kernel(node, device, gpu, mode)


def route_launches(node: Route, gpu: Gpu, asked: str | None) -> Sequence[str]:
    return backend_named(_chosen_for_small(node, gpu, asked)).route_launches(node)


def _chosen_for_small(node: SmallKernel, gpu: Gpu, asked: str | None) -> str:
    has_kernel = not node.is_empty and not (isinstance(node, Quantize) and node.format.is_for_weights)
    names = (*gpu.backends, "reference") if node.dtype in FLOAT_DTYPES and has_kernel else ("reference",)
    return next(name for name in ((asked, *names) if asked in names else names) if not _missing(name, gpu, asked))


def _do_nothing(*arguments: object) -> None:
    pass


def _of_plain_copies(plan: Plan) -> Plan:
    sides = plan.dequantized
    return replace(plan, gemm=plan.gemm.with_dequantized(sides), dequantized="") if sides else plan
