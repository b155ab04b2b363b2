"""A problem together with every choice needed to run it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith.formats.table import FP8_DTYPES
from gemmsmith.ir.gemm import Problem
from gemmsmith.planning.gpus import KIB, MIB, Gpu
from gemmsmith.planning.hopper.block import Block
from gemmsmith.planning.hopper.grid import Grid, Raster
from gemmsmith.planning.schedule import Schedule
from gemmsmith.planning.triton.design import Design
from gemmsmith.planning.triton.grid import Grid as TritonGrid

WORKSPACE_LIMIT = 64 * MIB


class Mode(NamedTuple):
    """The process-wide settings that a plan depends on."""

    batch_invariant: bool = False
    reserved_sms: int = 0


class Launch(NamedTuple):
    """One kernel. Those that only prepare an operand or the workspace have only a name."""

    name: str
    blocks: int = 0
    threads: int = 0
    cluster_blocks: int = 1
    shared_bytes: int = 0

    def __str__(self) -> str:
        if not self.blocks:
            return self.name
        clusters = f" in clusters of {self.cluster_blocks}" if self.cluster_blocks > 1 else ""
        return (
            f"{self.name}: {self.blocks} blocks{clusters}, {self.threads} threads, "
            f"{self.shared_bytes / KIB:.0f} KiB of shared memory"
        )


class HopperDetails(NamedTuple):
    """What the Hopper back end needs beyond the schedule."""

    block: Block
    grid: Grid
    raster: Raster
    dependent_launch: bool
    prefetch_steps: int


class TritonDetails(NamedTuple):
    design: Design
    grid: TritonGrid
    least_stages: int


@dataclass(frozen=True, slots=True)
class Plan:
    problem: Problem
    gpu: Gpu
    schedule: Schedule
    launches: tuple[Launch, ...]
    estimated_us: float
    workspace_bytes: int = 0  # Partial sums and padded copies.
    batch_invariant: bool = False
    notes: tuple[str, ...] = ()
    hopper: HopperDetails | None = None
    triton: TritonDetails | None = None
    dequantized: str = ""  # The operands that the kernel takes as plain copies.
    asked: Schedule = Schedule()  # noqa: RUF009  # The fields that the caller set.

    def arithmetic_us(self, flops: int) -> float:
        """At the tensor cores' rate for these operands."""
        fp8 = self.problem.a.dtype in FP8_DTYPES and self.problem.b.dtype in FP8_DTYPES
        return self.gpu.floor_us(flops // (2 if fp8 else 1), 0)

    @property
    def floor_us(self) -> float:
        """The longer of what the arithmetic and the bytes must take."""
        return max(self.arithmetic_us(self.problem.flops), self.gpu.floor_us(0, self.problem.bytes))

    def __str__(self) -> str:
        rows = [
            ("epilogue", self.problem.epilogue),
            ("schedule", self.schedule),
            *(("launch", launch) for launch in self.launches),
            ("workspace", f"{self.workspace_bytes:,} bytes"),
            ("estimate", f"{self.estimated_us:.1f} µs"),
            *(("note", note) for note in self.notes),
        ]
        title = f"{self.problem} on {self.gpu.name}, {self.schedule.backend} back end"
        return "\n".join([title, *(f"  {name:<10}{value}" for name, value in rows)])


def after_dequantizing(problem: Problem, reasons: dict[str, str], plan: Plan) -> Plan:
    """`plan` is for plain copies of the operands that `reasons` names."""
    names = [name for name in problem.operand_names if name in reasons]
    copy_bytes = sum(getattr(plan.problem, name).padded_bytes(problem.batch) for name in names)
    notes = (f"{name} is first dequantised into a copy, because {why}" for name, why in reasons.items())
    return replace(
        plan,
        problem=problem,
        launches=(*(Launch(f"dequantisation of {name}") for name in names if plan.launches), *plan.launches),
        workspace_bytes=plan.workspace_bytes + copy_bytes,
        notes=(*notes, *plan.notes),
        dequantized="".join(reasons),
    )
