"""How each tensor of a problem can travel between global memory and a Hopper block."""

from typing import NamedTuple

import torch

from gemmsmith.problem import VECTOR_BYTES, Layout, Problem

_TMA_STRIDE_LIMIT = 2**40
_TMA_COORDINATE_LIMIT = 2**31


class Traits(NamedTuple):
    """What a kernel knows of a tensor at compile time. Mirrors `TensorTraits` in types.cuh."""

    dtype: torch.dtype
    row_major: bool
    access: str
    vector_bytes: int
    span: int = 0
    fold: str | None = None


class Traffic(NamedTuple):
    """All that the design of a block depends on, in the kernel's coordinates, where B is [N, K].

    `access` is "tma" for a matrix that TMA can address.
    """

    operands: tuple[Traits, Traits]
    inputs: tuple[Traits, ...]
    outputs: tuple[Traits, ...]
    batch_rank: int
    twin: int | None = None  # Which operand has one.

    @property
    def products(self) -> int:
        return 1 if self.twin is None else 2


def kernel_layouts(problem: Problem) -> tuple[Layout, ...]:
    operands = {"a": problem.a, "b": problem.b.transposed}
    return (*(operands[name] for name in problem.operand_names), *problem.inputs, *problem.outputs)


def tma_can_address(layout: Layout, batch: tuple[int, ...]) -> bool:
    lines = layout.by_lines
    return (
        layout.vector_bytes == VECTOR_BYTES
        and (lines.row_stride > 0 or lines.rows == 1)
        and max(lines.row_stride, layout.layer_stride) * layout.dtype.itemsize < _TMA_STRIDE_LIMIT
        and layout.layers(batch) < _TMA_COORDINATE_LIMIT
    )


def traffic_of(problem: Problem) -> Traffic:
    def moved(layout: Layout, stored: bool) -> Traits:
        if layout.fold:
            access = "per_column" if layout.fold.over_rows else "per_row"
            return Traits(layout.dtype, True, access, 0, fold=layout.fold.operation)
        if layout.dtype == torch.bool:
            return Traits(layout.dtype, layout.row_major, "direct", 1)
        if layout.rows * layout.columns == 0:  # Never touched, so any way will do.
            return Traits(layout.dtype, True, "tma", VECTOR_BYTES)
        # A TMA store writes whole vectors, even past the end of a line.
        overshoots = stored and layout.by_lines.columns * layout.dtype.itemsize % VECTOR_BYTES
        access = "tma" if tma_can_address(layout, problem.batch) and not overshoots else "threads"
        return Traits(layout.dtype, layout.row_major, access, layout.vector_bytes)

    def read(layout: Layout) -> Traits:
        if layout.row_stride and layout.column_stride:
            traits = moved(layout, False)
            return traits if traits.access == "tma" else traits._replace(access="direct")
        # A vector's alignment does not matter, and leaving it out saves kernels.
        return Traits(layout.dtype, True, "per_row" if layout.row_stride else "per_column", 0)

    return Traffic(
        (moved(problem.a, False), moved(problem.b.transposed, False)),
        tuple(map(read, problem.inputs)),
        tuple(moved(layout, True) for layout in problem.outputs),
        len(problem.batch),
        "ab".index(problem.twin) if problem.twin else None,
    )


def aligned_traffic() -> Traffic:
    """That of `x @ weight.T` in bf16, which every schedule that can run at all can run."""
    tensor = Traits(torch.bfloat16, True, "tma", VECTOR_BYTES)
    return Traffic((tensor, tensor), (), (tensor,), 1)
