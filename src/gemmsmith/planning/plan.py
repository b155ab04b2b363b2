"""A problem together with every choice needed to run it."""

from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.formats.table import FP8_DTYPES
from gemmsmith.planning.block import Block
from gemmsmith.planning.gpus import KIB, Gpu
from gemmsmith.planning.grid import Grid, Raster
from gemmsmith.planning.schedule import Schedule
from gemmsmith.problem import Problem


class Launch(NamedTuple):
    """One kernel. Those that PyTorch launches for us have only a name."""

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
    dequantized: str = ""  # The operands that the kernel takes as plain copies.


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

    @property
    def floor_us(self) -> float:
        """The longer of what the arithmetic and the bytes must take."""
        fp8 = self.problem.a.dtype in FP8_DTYPES and self.problem.b.dtype in FP8_DTYPES
        return self.gpu.floor_us(self.problem.flops // (2 if fp8 else 1), self.problem.bytes)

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
