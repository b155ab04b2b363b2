"""The Triton back end as a `Backend`. Its methods import Triton when they need it, since planning never does."""

import os
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from gemmsmith.backends.hopper.planning.traits import can_list
from gemmsmith.backends.protocol import Backend, Runner, SmallRunner, skeleton_obstacle
from gemmsmith.backends.triton.planning import planner, traits
from gemmsmith.backends.triton.planning.candidates import check_honoured
from gemmsmith.backends.triton.source import epilogue_text
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.kernels import SmallKernel
from gemmsmith.planning.gpus import INTERPRETER, Gpu
from gemmsmith.planning.plan import Mode, Plan, Request

if TYPE_CHECKING:
    from gemmsmith.backends.triton.compiler import Kernel


def _has_python_headers() -> bool:
    """Looks where Triton does, and then where the user has told the compiler to."""
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    named = [folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in os.environ.get(name, "").split(os.pathsep)]
    return any(os.path.exists(os.path.join(at, "Python.h")) for at in (sysconfig.get_path("include", scheme), *named))


class Triton(Backend):
    def missing(self) -> str | None:
        """Triton builds a C module before its first launch, unless it is on Windows or has been given a builder."""
        if not find_spec("triton"):
            return "Triton is not installed; it comes with PyTorch's CUDA and ROCm builds for Linux"
        if os.name == "nt" or ((knobs := sys.modules.get("triton.knobs")) and knobs.build.impl):
            return None
        if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
            return "Triton needs a C compiler; install gcc or clang, or set CC to the path of one"
        if not _has_python_headers():
            package = f"python3.{sys.version_info.minor}-dev"
            return f"Triton needs Python's headers; install them, as {package} on Debian or python3-devel on Fedora"
        return None

    def obstacle(self, gemm: Gemm, gpu: Gpu) -> str | None:
        if "triton" not in gpu.backends:
            return f"there are no kernels for {gpu.architecture}"
        return skeleton_obstacle(gemm)

    def can_list(self, gemm: Gemm, mode: Mode) -> bool:
        """Keeps to Hopper's rule. This kernel needs less, but its quantised lists are tested only within that rule."""
        return can_list(gemm, mode.batch_invariant)

    def can_join(self, gemm: Gemm, mode: Mode) -> bool:
        return traits.can_join(gemm, mode.batch_invariant)

    def check_schedule(self, request: Request) -> None:
        check_honoured(request.asked, request.gpu)

    def best_plan(self, request: Request) -> Plan:
        return planner.best_plan(request)

    def rivals(self, request: Request, best: Plan, count: int) -> list[Plan]:
        return planner.TritonSearch(request).rivals(best, count)

    def shortlist(self, request: Request, most_tokens: int) -> list[Plan]:
        return planner.TritonSearch(request).shortlist(most_tokens)

    def bind(self, plan: Plan, device: torch.device) -> Runner:
        from gemmsmith.backends.triton.launcher import TritonLauncher

        return TritonLauncher(plan, device).launch

    def bind_kernel(self, node: SmallKernel, device: torch.device, gpu: Gpu, mode: Mode) -> SmallRunner:
        from gemmsmith.backends.triton.small import bind

        return bind(node, device, gpu)

    def source_text(self, plan: Plan) -> str:
        return f"# {plan.config}\n{epilogue_text(plan.gemm.epilogue)}"

    def sources(self, work: Plan | SmallKernel) -> list["Kernel"]:
        from gemmsmith.backends.triton import launcher, small

        if not isinstance(work, Plan):
            return small.kernels_of(work)
        return [kernel for kernel, _ in launcher.kernels_of(work)]

    def compile(self, source: "Kernel", gpu: Gpu) -> None:
        from gemmsmith.backends.triton.compiler import compiled

        if gpu is not INTERPRETER:
            compiled(source, gpu)


BACKEND = Triton()
