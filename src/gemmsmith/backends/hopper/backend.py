"""The Hopper back end as a `Backend`. Its methods import the driver when they need it, since a CPU never does."""

from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import torch

from gemmsmith.backends.hopper import compiler, launcher, simt
from gemmsmith.backends.hopper.planning import planner, traits, widening
from gemmsmith.backends.hopper.small import nodes, routing
from gemmsmith.backends.hopper.source import Source
from gemmsmith.backends.protocol import Backend, Runner, SmallRunner, skeleton_obstacle
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.kernels import Route, SmallKernel
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.plan import Mode, Plan, Request

if TYPE_CHECKING:
    from gemmsmith.backends.hopper.driver import Device


def _open(device: torch.device) -> "Device":
    from gemmsmith.backends.hopper.driver import open_device

    return open_device(device)


class _Launcher(Protocol):
    """The module that configures and launches one of the two kernels of products."""

    def source_of(self, plan: Plan) -> Source: ...

    def sources_of(self, plan: Plan) -> list[Source]: ...

    def bind(self, plan: Plan, device: "Device") -> Runner: ...


def _launcher_of(plan: Plan) -> _Launcher:
    if plan.schedule.pipeline == "simt":
        return simt
    return launcher


class Hopper(Backend):
    def missing(self) -> str | None:
        try:
            compiler.version()
        except RuntimeError as error:
            return str(error)
        return None

    def described(self, gpu: Gpu, device: torch.device) -> Gpu:
        counts = enumerate(_open(device).resident_clusters(gpu.shared_bytes), 1)
        return replace(gpu, resident_clusters=tuple(min(count, gpu.sm_count // size) for size, count in counts))

    def obstacle(self, gemm: Gemm, gpu: Gpu) -> str | None:
        if "hopper" not in gpu.backends:
            return f"the {gpu.name} is not a Hopper GPU"
        if gemm.plain_dtype == torch.float32 and gemm.is_quantized:
            return "there is no kernel for float32 operands beside quantised ones"
        return skeleton_obstacle(gemm)

    def can_list(self, gemm: Gemm, mode: Mode) -> bool:
        return traits.can_list(gemm, mode.batch_invariant)

    def can_join(self, gemm: Gemm, mode: Mode) -> bool:
        has_many = gemm.is_sum or (gemm.members and gemm.m > widening.MOST_DECODED_ROWS)
        would_widen = has_many and widening.can_widen(gemm.segments[0], mode)
        return not would_widen and traits.can_join(gemm, mode.batch_invariant)

    def check_schedule(self, request: Request) -> None:
        planner.check_schedule(request)

    def best_plan(self, request: Request) -> Plan:
        return planner.best_plan(request)

    def rivals(self, request: Request, best: Plan, count: int) -> list[Plan]:
        return planner.rivals(request, best, count)

    def shortlist(self, request: Request, most_tokens: int) -> list[Plan]:
        return planner.shortlist(request, most_tokens)

    def bind(self, plan: Plan, device: torch.device) -> Runner:
        return _launcher_of(plan).bind(plan, _open(device))

    def bind_kernel(self, node: SmallKernel, device: torch.device, gpu: Gpu, mode: Mode) -> SmallRunner:
        return nodes.bind(node, _open(device), mode.dependent_launch)

    def route_launches(self, node: Route) -> list[str]:
        return [launch.name for launch in routing.launches_of(node)]

    def source_text(self, plan: Plan) -> str:
        return "".join(f"// {name}\n{text}" for name, text in _launcher_of(plan).source_of(plan).generated)

    def sources(self, work: Plan | SmallKernel) -> list[Source]:
        return _launcher_of(work).sources_of(work) if isinstance(work, Plan) else nodes.sources_of(work)

    def startup_sources(self) -> list[Source]:
        return [compiler.PROBE]

    def compile(self, source: Source, gpu: Gpu) -> None:
        compiler.cubin_of(source)

    def load(self, source: Source, device: torch.device) -> None:
        _open(device).load(source)


BACKEND = Hopper()
