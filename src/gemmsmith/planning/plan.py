"""A Gemm together with every choice needed to run it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gemmsmith.formats.table import FP8_DTYPES, multiply_as_codes
from gemmsmith.ir.gemm import Gemm
from gemmsmith.planning.gpus import KIB, Gpu
from gemmsmith.planning.grid import Footprint, Grid, Raster
from gemmsmith.planning.schedule import Schedule

FP32_SLOWDOWNS = {"tf32": 2, "split": 6, "ieee": 16}  # The time of the arithmetic, over that of 16-bit operands.


class Mode(NamedTuple):
    """The process-wide settings that a plan depends on."""

    batch_invariant: bool = False
    reserved_sms: int = 0
    allows_tf32: bool = False

    @property
    def dependent_launch(self) -> bool:
        """A kernel that started early would wait on the SMs that are to be left free."""
        return not self.reserved_sms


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


class Request(NamedTuple):
    """All that a plan depends on."""

    gemm: Gemm
    gpu: Gpu
    asked: Schedule
    mode: Mode


class Choice(NamedTuple):
    """A kernel, and how its tiles are dealt."""

    config: Any  # The back end's KernelConfig: all that the kernel is compiled for but its epilogue.
    footprint: Footprint
    grid: Grid
    raster: Raster


@dataclass(frozen=True, slots=True)
class Plan:
    gemm: Gemm
    gpu: Gpu
    schedule: Schedule
    launches: tuple[Launch, ...]
    estimated_us: float
    mode: Mode
    asked: Schedule  # The fields that the caller set.
    workspace_bytes: int = 0  # Partial accumulators and padded copies.
    notes: tuple[str, ...] = ()
    choice: Choice | None = None  # None on a back end that has no kernels.
    dequantized: str = ""  # The sides whose operands the kernel takes as plain copies.

    @property
    def problem(self) -> Gemm:
        """The name of `gemm` in version 0.1.0, kept for code that was written for it."""
        return self.gemm

    @property
    def batch_invariant(self) -> bool:
        return self.mode.batch_invariant

    @property
    def config(self) -> Any:
        return self.choice and self.choice.config

    def arithmetic_us(self, flops: int) -> float:
        """Returns the time of `flops` at the chip's rate for these operands."""
        gemm, (a, b) = self.gemm, (operand.format for operand in self.gemm.operands[:2])
        if gemm.precision:
            return self.gpu.floor_us(flops * FP32_SLOWDOWNS[gemm.precision], 0)
        is_fp8 = gemm.a.dtype in FP8_DTYPES and gemm.b.dtype in FP8_DTYPES
        return self.gpu.floor_us(flops // (2 if is_fp8 or (a and b and multiply_as_codes(a, b, gemm.k)) else 1), 0)

    @property
    def floor_us(self) -> float:
        """The longer of what the arithmetic and the bytes must take."""
        return max(self.arithmetic_us(self.gemm.flops), self.gpu.floor_us(0, self.gemm.bytes))

    def __str__(self) -> str:
        rows = [
            ("epilogue", self.gemm.epilogue),
            ("schedule", self.schedule),
            *(("launch", launch) for launch in self.launches),
            ("workspace", f"{self.workspace_bytes:,} bytes"),
            ("estimate", f"{self.estimated_us:.1f} µs"),
            *(("note", note) for note in self.notes),
        ]
        title = f"{self.gemm} on {self.gpu.name}, {self.schedule.backend} back end"
        return "\n".join([title, *(f"  {name:<10}{value}" for name, value in rows)])


def after_dequantizing(gemm: Gemm, reasons: dict[str, str], plan: Plan) -> Plan:
    """Puts the copies before `plan`, which is for plain copies of the sides that `reasons` names."""
    copies = [operand for operand in plan.gemm.operands if operand.side in reasons]
    copy_bytes = sum(copy.layout.padded_bytes(gemm.batch) for copy in copies)
    notes = (f"{side} is first dequantised into a copy, because {why}" for side, why in reasons.items())
    return replace(
        plan,
        gemm=gemm,
        launches=(*(Launch(f"dequantisation of {copy.side}") for copy in copies if plan.launches), *plan.launches),
        workspace_bytes=plan.workspace_bytes + copy_bytes,
        notes=(*notes, *plan.notes),
        dequantized="".join(reasons),
    )
