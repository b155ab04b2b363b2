"""What a Triton kernel knows of a problem when it is compiled, whatever its tile. It holds no size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from gemmsmith.formats.table import E2M1, FP8_DTYPES, WHOLE
from gemmsmith.ir.gemm import VECTOR_BYTES, Layout, Problem, dtype_name
from gemmsmith.planning.gpus import Features

MX_BLOCK = 32
WORD_BYTES = 4  # E2M1 codes are loaded as words of eight.

_DEPTHS_OF_BLOCKS = (MX_BLOCK, 128)


@dataclass(frozen=True, slots=True)
class Access:
    """One tensor. Operands and their scales have K along their columns: b is transposed."""

    dtype: str
    row_major: bool
    contiguous: bool  # Along its lines.
    line_multiple: int  # Of elements, at which every line starts.
    row_varies: bool  # An input that does not is loaded as a vector or a number.
    column_varies: bool
    batched: bool
    addressable: bool  # By TMA.
    block: tuple[int, int] = (1, 1)  # Of scales: the rows and columns that share one.
    fold: str | None = None
    fold_over_rows: bool = False
    per_group: bool = False
    coded_from: str | None = None  # Of a quantised output: what its values are rounded to first,
    scales: int = 0  # and the index of its scales.


@dataclass(frozen=True, slots=True)
class Operand:
    """`scaling` says where its scales apply.

    "promoted": to each step's sums. "folded": to E2M1 codes, exactly, in bf16. "native": in the matrix instruction.
    "loaded": to every code, with a rounding, since its blocks do not run along K.
    """

    index: int  # Among the tensors.
    side: int  # 0 for a, and 1 for b.
    scaling: str | None = None
    scales: int = 0  # Their index.


@dataclass(frozen=True, slots=True)
class Traffic:
    tensors: tuple[Access, ...]
    operands: tuple[Operand, ...]
    inputs: int
    outputs: int
    dtype: str  # What the matrix instruction takes: a float's name, or the encoding of FP8 codes.
    size_multiples: tuple[int, int, int]  # Of M, N and K, where lines run along them.
    has_depth: bool  # Whether every tile has some of K.
    grouping: str | None
    group_slots: int  # A power of two above the count of groups.
    gathered: bool
    offsets_dtype: str | None
    output_block: tuple[int, int]  # The fewest rows and columns that hold whole blocks of every quantised output.

    @property
    def has_coded_output(self) -> bool:
        return self.output_block != (1, 1)

    @property
    def step_depth(self) -> int | None:
        """The most of K that one step may take, where scales or FP8's short sums limit it."""
        depths = [self.tensors[own.scales].block[1] for own in self.operands if own.scaling == "promoted"]
        return min(depths + [128] * (self.dtype in ("ocp", "fnuz")), default=None)


def oriented_layouts(problem: Problem) -> list[Layout]:
    """`problem.layouts`, as `Access` describes them. E2M1 strides count words."""
    names, layouts = problem.operand_names, list(problem.layouts)
    for index, name in enumerate(names):
        for place in [index, *([problem.scales_index(index)] if problem.scales_of(name) else [])] * (name == "b"):
            layouts[place] = layouts[place].transposed
    return [_in_words(own) if own.dtype == E2M1 else own for own in layouts]


def _in_words(layout: Layout) -> Layout:
    row, column, *batch = (
        own if own == 1 else own // WORD_BYTES
        for own in (layout.row_stride, layout.column_stride, *layout.batch_strides)
    )
    return replace(layout, row_stride=row, column_stride=column, batch_strides=tuple(batch))


def must_dequantize(problem: Problem) -> dict[str, str]:
    """The operands that need a plain copy, each with the reason."""
    reasons = {}
    for name in "ab":
        layout = getattr(problem, name)
        if layout.dtype == E2M1 and problem.k:
            if ("mk" if name == "a" else "kn")[layout.row_major] == problem.grouping:
                reasons[name] = "groups cut its blocks"
            elif layout.vector_bytes < WORD_BYTES:
                reasons[name] = "its codes are not aligned"
    return reasons


def traffic_of(problem: Problem, features: Features, native: bool) -> Traffic:
    """With `native`, MX operands go to the block-scaled instruction. `can_be_native` says when."""
    members, names = problem.members or (problem,), problem.operand_names
    count, first_output = len(names), len(names) + len(problem.inputs)
    layouts = list(zip(*map(oriented_layouts, members), strict=True))
    tensors = [_access(own, count <= index < first_output) for index, own in enumerate(layouts)]
    operands = []
    for index, name in enumerate(names):
        side, scales = int(name == "b"), problem.scales_of(name)
        along = "mnk"[side] + "k"
        cut = along[tensors[index].row_major] == problem.grouping
        gathered = index == 0 and problem.ragged is not None and problem.ragged.gathered_from is not None
        tensors[index] = replace(tensors[index], addressable=tensors[index].addressable and not cut and not gathered)
        operands.append(Operand(index, side))
        if scales:
            place, block = problem.scales_index(index), scales.block[:: -1 if side else 1]
            rows, depth = (1 if own == WHOLE else own for own in block)
            tensors[place] = replace(tensors[place], block=(rows, depth))
            if index == 2:  # A twin's scales have the strides of the first's, but may start at any word.
                multiple = min(tensors[place].line_multiple, WORD_BYTES // scales.layout.dtype.itemsize)
                tensors[place] = replace(tensors[place], line_multiple=multiple)
            operands[-1] = Operand(index, side, "native" if native else _scaling(problem, name), place)
    for place, (number, coded) in enumerate(problem.coded_outputs.items(), len(tensors) - len(problem.coded)):
        index = first_output + number
        tensors[index] = replace(tensors[index], coded_from=dtype_name(coded.values), scales=place)
        tensors[place] = replace(tensors[place], block=coded.format.block)
    block_rows, block_columns = map(max, zip((1, 1), *problem.coded_blocks, strict=True))
    ragged = problem.ragged
    return Traffic(
        tuple(tensors),
        tuple(operands),
        len(problem.inputs),
        len(problem.outputs),
        "mx" if native else _instruction_dtype(problem, operands, features),
        _size_multiples(members, tensors, operands, first_output + len(problem.outputs)),
        problem.k > 0 and not problem.grouping,
        problem.grouping,
        _group_slots(problem.batches) if problem.grouping else 0,
        ragged is not None and ragged.gathered_from is not None,
        ragged and dtype_name(ragged.offsets_dtype),
        (block_rows, block_columns),
    )


def _group_slots(groups: int) -> int:
    """Few sizes, and so few kernels, while they cost few registers."""
    return next((slots for slots in (16, 256) if groups < slots), 1 << groups.bit_length())


def can_be_native(problem: Problem, features: Features) -> bool:
    """No chip multiplies a 16-bit operand by a block-scaled one."""
    along_k = all(
        own and own.layout.dtype == torch.uint8 and own.block[1 - side] == MX_BLOCK
        for side, own in enumerate(problem.scales)
    )
    return along_k and features.block_scaled_rows > 0 and problem.grouping != "k"


def _scaling(problem: Problem, name: str) -> str:
    scales = problem.scales_of(name)
    assert scales
    if problem.grouping == "k" or scales.block[name == "a"] not in _DEPTHS_OF_BLOCKS:
        return "loaded"
    return "folded" if getattr(problem, name).dtype == E2M1 and problem.plain_dtype == torch.bfloat16 else "promoted"


def _instruction_dtype(problem: Problem, operands: Sequence[Operand], features: Features) -> str:
    dtypes = {problem.a.dtype, problem.b.dtype}
    # CDNA3's E5M2 has no infinity.
    taken = {"ocp": set(FP8_DTYPES), "fnuz": {torch.float8_e4m3fn}, None: set()}[features.fp8]
    as_codes = dtypes <= taken and all(own.scaling != "loaded" for own in operands)
    return str(features.fp8) if as_codes else dtype_name(problem.plain_dtype)


def _access(layouts: Sequence[Layout], is_input: bool) -> Access:
    """What holds for this tensor of every member."""
    first = max(layouts, key=lambda own: min(own.rows, own.columns))  # A vector's lines may run either way.
    lines = [own if first.row_major else own.transposed for own in layouts]
    size = WORD_BYTES if first.dtype == E2M1 else first.dtype.itemsize
    contiguous = all(own.column_stride == 1 or own.columns <= 1 for own in lines)
    common = math.gcd(*(math.gcd(own.alignment, own.row_stride * size, own.layer_stride * size) for own in lines))
    return Access(
        "e2m1" if first.dtype == E2M1 else dtype_name(first.dtype),
        first.row_major,
        contiguous,
        max(1, common // size) if contiguous else 1,
        not is_input or any(own.row_stride for own in layouts),
        not is_input or any(own.column_stride for own in layouts),
        any(first.batch_strides),
        contiguous
        and common == VECTOR_BYTES
        and all(own.row_stride >= own.stored.columns * own.dtype.itemsize / size > 0 for own in lines),
        fold=first.fold and first.fold.operation,
        fold_over_rows=bool(first.fold and first.fold.over_rows),
        per_group=first.per_group,
    )


def _size_multiples(
    members: Sequence[Problem], tensors: Sequence[Access], operands: Sequence[Operand], end: int
) -> tuple[int, int, int]:
    """Vector accesses need them. Leaving the others out saves kernels."""
    sides = [("mn"[own.side], "k") for own in operands] + [("m", "n")] * (end - len(operands))
    vectors = {
        axes[own.row_major]
        for axes, own in zip(sides, tensors, strict=False)
        if own.line_multiple > 1 and (own.column_varies if own.row_major else own.row_varies)
    }
    most = (
        32 if any(own.dtype == "e2m1" for own in tensors) else 16 if members[0].is_quantized or members[0].coded else 8
    )
    m, n, k = (math.gcd(most, *(getattr(own, axis) for own in members)) if axis in vectors else 1 for axis in "mnk")
    return m, n, k
