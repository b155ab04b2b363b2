"""What a back end offers. The rest of the library knows one only by this and by its name."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from gemmsmith.formats.table import CODE_TYPES
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.kernels import Route, SmallKernel
from gemmsmith.ir.layout import FLOAT_DTYPES, dtype_name
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.plan import Mode, Plan, Request

Runner = Callable[[Sequence[Tensor], Sequence[float]], None]  # Takes `Gemm.in_launch_order`, and the scalars.
SmallRunner = Callable[..., None]  # Takes a small kernel's inputs and then its outputs, and any scalars.

_EPILOGUE_DTYPES = (*FLOAT_DTYPES, torch.bool, *CODE_TYPES)


class Backend(Protocol):
    """Plans, compiles and binds kernels.

    Only `missing`, `described`, `load` and the methods that bind may open a driver. Planning loads no compiler.
    """

    def missing(self) -> str | None:
        """Says what this machine lacks for the back end, and how to install it."""
        return None

    def described(self, gpu: Gpu, device: torch.device) -> Gpu:
        """Adds to a real GPU's description what only this back end can ask of it."""
        return gpu

    def obstacle(self, gemm: Gemm, gpu: Gpu) -> str | None:
        """Says why the back end cannot run this Gemm there, if it cannot."""

    def can_list(self, gemm: Gemm, mode: Mode) -> bool:
        """Says whether this Gemm can be a member of a list."""

    def can_join(self, gemm: Gemm, mode: Mode) -> bool:
        """Says whether it takes a Gemm that `is_joined`. If not, it is given the parts as launches of their own."""
        return False

    def check_schedule(self, request: Request) -> None:
        """Raises if no Gemm of this kind could keep the schedule's fields."""

    def best_plan(self, request: Request) -> Plan:
        """Returns the cheapest plan that keeps every field that the user set."""

    def rivals(self, request: Request, best: Plan, count: int) -> list[Plan]:
        """Returns up to `count` other plans that are worth timing."""

    def shortlist(self, request: Request, most_tokens: int) -> list[Plan]:
        """Returns a plan for each kernel that may be chosen at up to this many tokens, nearest first."""
        return []

    def bind(self, plan: Plan, device: torch.device) -> Runner: ...

    def bind_kernel(self, node: SmallKernel, device: torch.device, gpu: Gpu, mode: Mode) -> SmallRunner: ...

    def route_launches(self, node: Route) -> Sequence[str]:
        """Names the launches that sort these choices."""
        return ("route",)

    def source_text(self, plan: Plan) -> str:
        """Returns what is generated for the plan's kernel."""

    def sources(self, work: Plan | SmallKernel) -> Sequence[Hashable]:
        """Lists all that binding this would compile. Equal sources are one kernel."""
        return ()

    def startup_sources(self) -> Sequence[Hashable]:
        """Lists what `described` would compile."""
        return ()

    def compile(self, source: Any, gpu: Gpu) -> None:
        """Puts a kernel into the disk cache, from any thread and with no GPU."""

    def load(self, source: Any, device: torch.device) -> None:
        """Takes a compiled kernel to a GPU, if the back end can do that before it binds."""
        return None


def skeleton_obstacle(gemm: Gemm) -> str | None:
    """Says what the kernel skeleton, which both GPU back ends have, lacks for this Gemm."""
    if gemm.plain_dtype not in FLOAT_DTYPES:
        return f"there is no kernel for {dtype_name(gemm.plain_dtype)} operands"
    for tensor in gemm.inputs + gemm.outputs:
        if tensor.layout.dtype not in _EPILOGUE_DTYPES:
            return f"there is no kernel with {dtype_name(tensor.layout.dtype)} in its epilogue"
    is_dual = len(gemm.products) > 1 and not gemm.is_sum
    if is_dual and not all(member.dual_side for member in gemm.members or (gemm,)):
        return "a kernel takes a sum of products, or two with an accumulator each that share an operand and lie alike"
    return None
