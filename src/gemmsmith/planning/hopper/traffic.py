"""How each tensor of a problem can travel between global memory and a Hopper block."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gemmsmith.formats.table import E2M1, WHOLE
from gemmsmith.ir.gemm import CODE_DTYPES, VECTOR_BYTES, Coded, Layout, Problem, Scales
from gemmsmith.planning.hopper.quantized import PIECE, loads_can_dequantize, must_dequantize, step_of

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
    clipped: bool = False
    per_group: bool = False
    code: torch.dtype | None = None
    block_depth: int = 0


class Traffic(NamedTuple):
    """All that the design of a block depends on, in the kernel's coordinates, where B is [N, K].

    `access` is "tma" for a matrix that TMA can address.
    """

    operands: tuple[Traits, Traits]
    inputs: tuple[Traits, ...]
    outputs: tuple[Traits, ...]
    batch_rank: int
    twin: int | None = None  # Which operand has one.
    grouping: str | None = None
    scales: tuple[Traits | None, Traits | None] = (None, None)  # With the rows that share one as their `span`.
    output_scales: tuple[Traits, ...] = ()  # Of each coded output.

    @property
    def output_block(self) -> tuple[int, int]:
        """The fewest rows and columns of the result that hold whole blocks of every coded output."""
        rows = columns = 1
        coded = (output for output in self.outputs if output.access == "coded")
        for output, scales in zip(coded, self.output_scales, strict=True):
            down, across = (scales.span, scales.block_depth)[:: 1 if output.row_major else -1]
            rows, columns = max(rows, down), max(columns, across)
        return rows, columns

    def staged_scales(self, side: int) -> Traits | None:
        return None if self.operands[side].access == "dequantized" else self.scales[side]

    @property
    def step(self) -> str | None:
        return step_of(self.operands[0].dtype, self.operands[1].dtype)

    @property
    def products(self) -> int:
        return 1 if self.twin is None else 2


def stored_length(operand: Traits, k: int) -> int:
    return k // 2 if operand.dtype == E2M1 else k


def kernel_layouts(problem: Problem) -> tuple[Layout, ...]:
    """As `Problem.layouts`, where b and its scales have a row for each column of the result."""
    sides = [*problem.operand_names, *[""] * len(problem.inputs + problem.outputs)]
    sides += [name for name in problem.operand_names if problem.scales_of(name)] + [""] * len(problem.coded)
    return tuple(
        (own.transposed if side == "b" else own).stored for own, side in zip(problem.layouts, sides, strict=True)
    )


def tma_can_address(layout: Layout, batch: tuple[int, ...]) -> bool:
    lines = layout.by_lines
    return (
        layout.vector_bytes == VECTOR_BYTES
        and (lines.row_stride > 0 or lines.rows == 1)
        and max(lines.row_stride, layout.layer_stride) * layout.dtype.itemsize < _TMA_STRIDE_LIMIT
        and layout.layers(batch) < _TMA_COORDINATE_LIMIT
    )


def traffic_of(problem: Problem) -> Traffic:
    tensors = _list_traits(problem.members) if problem.members else _traits(problem)
    first_input = len(problem.operand_names)
    first_output, (a_scales, b_scales) = first_input + len(problem.inputs), problem.scales
    return Traffic(
        (tensors[0], tensors[1]),
        tuple(tensors[first_input:first_output]),
        tuple(tensors[first_output:]),
        len(problem.batch),
        "ab".index(problem.twin) if problem.twin else None,
        problem.grouping,
        (a_scales and _scale_traits(a_scales, 0), b_scales and _scale_traits(b_scales, 1)),
        tuple(_scale_traits(Scales(own.scales, own.format.block), 0) for own in problem.coded),
    )


def needs_a_copy(problem: Problem, batch_invariant: bool) -> bool:
    """Of an operand, in a quantised product."""
    names = "".join(must_dequantize(problem, batch_invariant))
    if not loads_can_dequantize(problem, names):
        return True
    return any(operand.access == "threads" for operand in _traits(problem.dequantizing(names))[:2])


def _scale_traits(scales: Scales, side: int) -> Traits:
    rows, depth = (min(scales.block[index], WHOLE - 1) for index in (side, 1 - side))
    return Traits(scales.layout.dtype, True, "scales", 0, rows, block_depth=depth)


def _traits(problem: Problem) -> list[Traits]:
    axis = problem.ragged and problem.ragged.axis

    def moved(layout: Layout, axes: str, stored: bool) -> Traits:
        if layout.fold:
            access = "per_column" if layout.fold.over_rows else "per_row"
            return Traits(layout.dtype, True, access, 0, fold=layout.fold.operation)
        if layout.dtype == torch.bool:
            return Traits(layout.dtype, layout.row_major, "direct", 1)
        if layout.rows * layout.columns == 0:  # Never touched, so any way will do.
            return Traits(layout.dtype, True, "tma", VECTOR_BYTES)
        if axes[layout.row_major] == axis:  # A group starts anywhere along a line.
            return Traits(layout.dtype, layout.row_major, "threads", layout.dtype.itemsize)
        # A TMA store writes whole vectors, even past the end of a line.
        overshoots = stored and layout.by_lines.columns * layout.dtype.itemsize % VECTOR_BYTES
        access = "tma" if tma_can_address(layout, problem.batch) and not overshoots else "threads"
        clipped = stored and axes[not layout.row_major] == axis
        return Traits(layout.dtype, layout.row_major, access, layout.vector_bytes, clipped=clipped)

    def operand(layout: Layout, name: str) -> Traits:
        axes = "mk" if name == "a" else "nk"
        if problem.ragged and problem.ragged.gathered_from is not None and axis == axes[0]:
            return Traits(layout.dtype, True, "gathered", VECTOR_BYTES)
        if name in problem.dequantized:
            return Traits(problem.plain_dtype, layout.row_major, "dequantized", VECTOR_BYTES, code=layout.dtype)
        traits = moved(layout, axes, False)._replace(clipped=axis == "k")
        has_codes = any(getattr(problem, own).dtype in CODE_DTYPES for own in "ab" if own not in problem.dequantized)
        # The quantised steps read only K-major tiles, so any other operand is turned in a copy.
        return traits._replace(access="threads") if has_codes and not traits.row_major else traits

    def read(layout: Layout) -> Traits:
        if layout.row_stride and layout.column_stride:
            traits = moved(layout, "mn", False)
            return traits if traits.access == "tma" else traits._replace(access="direct")
        # A vector's alignment does not matter, and leaving it out saves kernels.
        return Traits(
            layout.dtype, True, "per_row" if layout.row_stride else "per_column", 0, per_group=layout.per_group
        )

    def written(layout: Layout, coded: Coded | None) -> Traits:
        if coded is None:
            return moved(layout, "mn", True)
        whole_pieces = layout.by_lines.columns % PIECE == 0 and layout.vector_bytes == VECTOR_BYTES
        vector_bytes = VECTOR_BYTES if whole_pieces else 1
        return Traits(coded.values, layout.row_major, "coded", vector_bytes, code=layout.dtype)

    return [
        *map(operand, kernel_layouts(problem), problem.operand_names),
        *map(read, problem.inputs),
        *map(written, problem.outputs, map(problem.coded_outputs.get, range(len(problem.outputs)))),
    ]


def _list_traits(members: Sequence[Problem]) -> list[Traits]:
    """For each tensor, a way that serves it in every member."""
    result, first_input = [], len(members[0].operand_names)
    inputs = range(first_input, first_input + len(members[0].inputs))
    for index, ways in enumerate(zip(*map(_traits, members), strict=True)):
        layouts = [kernel_layouts(member)[index] for member in members]
        used = [pair for pair in zip(ways, layouts, strict=True) if pair[1].rows * pair[1].columns]
        if len({way for way, _ in used}) <= 1:
            result.append(used[0][0] if used else ways[0])
            continue
        if ways[0].access == "coded":
            result.append(ways[0]._replace(vector_bytes=1))
            continue
        # Where a matrix has a single row or column, its lines may run either way.
        options = [
            (min((own if own.row_major == row_major else own.turned).vector_bytes for _, own in used), row_major)
            for row_major in (False, True)
        ]
        vector_bytes, row_major = max(options)
        access = "direct" if index in inputs or ways[0].dtype == torch.bool else "threads"
        result.append(Traits(ways[0].dtype, row_major, access, vector_bytes))
    return result


def aligned_traffic(grouping: str | None) -> Traffic:
    """That of `x @ weight.T` in bf16, which every schedule that can run at all can run."""
    tensor = Traits(torch.bfloat16, True, "tma", VECTOR_BYTES)
    return Traffic((tensor, tensor), (), (tensor,), 1, None, grouping)
