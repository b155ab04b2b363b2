"""What a Triton kernel knows of a Gemm when it is compiled, whatever its tile. It holds no size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from gemmsmith.formats.table import E2M1, E8M0, FOUR_BIT_TYPES, FP8_DTYPES, INT8_DEPTH_LIMIT, WHOLE
from gemmsmith.ir.gemm import Gemm, GemmTensor
from gemmsmith.ir.layout import VECTOR_BYTES, Layout, dtype_name
from gemmsmith.planning.gpus import Features

MX_BLOCK = 32
WORD_BYTES = 4  # Four-bit codes are loaded as words of eight.
PACKED = ("e2m1", "uint4")

_DEEPEST_STEP = 128  # Under one scale.
_LONGEST_SEGMENTS = 2**30  # In all. Each is padded to whole tiles, and the sum must fit int32.


@dataclass(frozen=True, slots=True)
class TensorTraits:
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
    partial: str | None = None
    partial_over_rows: bool = False
    per_group: bool = False
    rounded_to: str | None = None  # Of a quantised output: what its values are rounded to first,
    scales: int = 0  # and the index of its scales.


@dataclass(frozen=True, slots=True)
class Operand:
    """An operand of the main loop. `scaling` says where its scales apply.

    "promoted": to each step's product. "exact": to E2M1 codes, exactly. "native": in the matrix instruction.
    "loaded": to every code, with a rounding, since its blocks do not run along K.
    """

    index: int  # Among the tensors.
    side: int  # 0 for a, and 1 for b.
    scaling: str | None = None
    scales: int = 0  # Their index.


@dataclass(frozen=True, slots=True)
class GemmTraits:
    tensors: tuple[TensorTraits, ...]
    operands: tuple[Operand, ...]
    inputs: int
    outputs: int
    dtype: str  # What the matrix instruction takes: a float's name, "int8", or the encoding of FP8 codes.
    size_multiples: tuple[int, int, int]  # Of M, N and K, where lines run along them.
    has_depth: bool  # Whether every tile has some of K.
    grouping: str | None
    group_slots: int  # A power of two above the count of groups.
    gathered: int | None  # The operand whose lines along the ragged axis an index picks.
    offsets_dtype: str | None
    output_block: tuple[int, int]  # The fewest rows and columns that hold whole blocks of every quantised output.
    segment_axis: str = ""  # Segments of "k" each have two of `operands`. Those of "n" each have all of `tensors`.
    segments: int = 1

    @property
    def step_operands(self) -> tuple[Operand, ...]:
        """The operands that one step loads. Those of further segments of K are like them."""
        return self.operands[:2] if self.segment_axis == "k" else self.operands

    @property
    def has_quantized_output(self) -> bool:
        return self.output_block != (1, 1)

    @property
    def step_depth(self) -> int | None:
        """The most of K that one step may take, where scales or FP8's short sums limit it."""
        depths = [self.tensors[operand.scales].block[1] for operand in self.operands if operand.scaling == "promoted"]
        return min(depths + [128] * (self.dtype in ("ocp", "fnuz")), default=None)


def type_name(dtype: torch.dtype) -> str:
    return {E2M1: "e2m1", E8M0: "e8m0"}.get(dtype) or dtype_name(dtype)


def kernel_layouts(gemm: Gemm) -> list[Layout]:
    """Returns the layouts that `TensorTraits` describes, in which strides of four-bit codes count words."""
    return [_in_words(layout) if layout.dtype in FOUR_BIT_TYPES else layout for layout in gemm.oriented_layouts]


def _in_words(layout: Layout) -> Layout:
    row, column, *batch = (
        stride if stride == 1 else stride // WORD_BYTES
        for stride in (layout.row_stride, layout.column_stride, *layout.batch_strides)
    )
    return layout._replace(row_stride=row, column_stride=column, batch_strides=tuple(batch))


def must_dequantize(gemm: Gemm) -> dict[str, str]:
    """Names the sides whose operands need a plain copy, each with the reason."""
    reasons = {}
    for side, layout in (("a", gemm.a), ("b", gemm.b)):
        if layout.dtype in FOUR_BIT_TYPES and gemm.k:
            if ("mk" if side == "a" else "kn")[layout.row_major] == gemm.grouping:
                reasons[side] = "groups cut its blocks"
            elif layout.vector_bytes < WORD_BYTES:
                reasons[side] = "its codes are not aligned"
    return reasons


def traits_of(gemm: Gemm, features: Features, native: bool) -> GemmTraits:
    """Reduces a Gemm to its traits. With `native`, MX operands go to the block-scaled instruction."""
    members, segments, names, ragged = gemm.members or (gemm,), gemm.segments, gemm.names, gemm.ragged
    gathered = next((index for index, operand in enumerate(gemm.operands) if gemm.gathered_dimension(operand)), None)
    layouts = zip(*map(kernel_layouts, members), strict=True)
    tensors = [_traits(each, tensor.role == "input") for tensor, each in zip(gemm.tensors, layouts, strict=True)]
    operands = []
    for index, operand in enumerate(gemm.operands):
        side, scales = int(operand.side == "b"), gemm.scales_of(operand)
        if ("mn"[side] + "k")[tensors[index].row_major] == gemm.grouping or index == gathered:
            tensors[index] = replace(tensors[index], addressable=False)
        operands.append(Operand(index, side))
        if scales:
            place = names.index(scales.name)
            rows, depth = (_DEEPEST_STEP if size == WHOLE else size for size in scales.block[:: -1 if side else 1])
            tensors[place] = replace(tensors[place], block=(rows, depth))
            if index == 2:  # The second operand's scales have the strides of the first's, but may start at any word.
                multiple = min(tensors[place].line_multiple, WORD_BYTES // scales.layout.dtype.itemsize)
                tensors[place] = replace(tensors[place], line_multiple=multiple)
            operands[-1] = Operand(index, side, "native" if native else _scaling(gemm, operand, scales), place)
    for output in gemm.outputs:
        if output.rounded_to and (scales := gemm.scales_of(output)):
            index, place = names.index(output.name), names.index(scales.name)
            tensors[index] = replace(tensors[index], rounded_to=dtype_name(output.rounded_to), scales=place)
            tensors[place] = replace(tensors[place], block=scales.block)
    block_rows, block_columns = map(max, zip((1, 1), *gemm.output_blocks, strict=True))
    return GemmTraits(
        tuple(tensors),
        tuple(operands),
        len(gemm.inputs),
        len(gemm.outputs),
        "mx" if native else _instruction_dtype(gemm, operands, features),
        _size_multiples(gemm.members or segments, tensors, operands, len(gemm.operands + gemm.inputs + gemm.outputs)),
        gemm.k > 0 and not gemm.grouping,
        gemm.grouping,
        _group_slots(gemm.batches) if gemm.grouping else 0,
        gathered,
        ragged and dtype_name(ragged.offsets_dtype),
        (block_rows, block_columns),
        gemm.segment_axis,
        len(segments),
    )


def can_join(gemm: Gemm, batch_invariant: bool) -> bool:
    """Says whether the kernel takes a joined Gemm whole. Segments share a kernel, so they must be alike.

    Under batch invariance it takes none, since their count would decide the splits.
    """
    axis, segments = gemm.segment_axis, gemm.segments
    if axis not in ("k", "n") or batch_invariant or gemm.batches > 1 or gemm.plain_dtype.itemsize != 2:
        return False
    if any(part.rotary or part.has_row_sums or not part.flops or must_dequantize(part) for part in segments):
        return False
    if (axis == "k" and gemm.is_quantized) or sum(getattr(part, axis) for part in segments) > _LONGEST_SEGMENTS:
        return False
    return len({tuple(map(_traits_alone, part.tensors, kernel_layouts(part))) for part in segments}) == 1


def _traits_alone(tensor: GemmTensor, layout: Layout) -> TensorTraits:
    return _traits([layout], tensor.role == "input")


def _group_slots(groups: int) -> int:
    """Rounds up to one of a few sizes, so that kernels are few while slots cost few registers."""
    return next((slots for slots in (16, 256) if groups < slots), 1 << groups.bit_length())


def can_be_native(gemm: Gemm, features: Features) -> bool:
    """Says whether the chip's block-scaled instruction can take the operands. All must have MX scales along K."""
    along_k = all(
        scales and scales.layout.dtype == E8M0 and scales.block[scales.side == "a"] == MX_BLOCK
        for scales in map(gemm.scales_of, gemm.operands)
    )
    return along_k and features.block_scaled_rows > 0 and gemm.grouping != "k"


def _scaling(gemm: Gemm, operand: GemmTensor, scales: GemmTensor) -> str:
    assert operand.format
    if gemm.grouping == "k" or scales.block[operand.side == "a"] != operand.format.block[1]:
        return "loaded"
    is_exact = gemm.plain_dtype == torch.bfloat16 or not operand.format.is_mx
    return "exact" if operand.layout.dtype == E2M1 and is_exact else "promoted"


def _instruction_dtype(gemm: Gemm, operands: Sequence[Operand], features: Features) -> str:
    dtypes = {gemm.a.dtype, gemm.b.dtype}
    if dtypes == {torch.int8} and gemm.k < INT8_DEPTH_LIMIT and not any(operand.scaling for operand in operands):
        return "int8"
    # CDNA3's E5M2 has no infinity.
    taken = {"ocp": set(FP8_DTYPES), "fnuz": {torch.float8_e4m3fn}, None: set()}[features.fp8]
    as_codes = dtypes <= taken and all(operand.scaling != "loaded" for operand in operands)
    return str(features.fp8) if as_codes else dtype_name(gemm.plain_dtype)


def _traits(layouts: Sequence[Layout], is_input: bool) -> TensorTraits:
    """Finds what holds for this tensor in every member."""
    first = max(layouts, key=lambda layout: min(layout.rows, layout.columns))  # A vector's lines may run either way.
    lines = [layout if first.row_major else layout.transposed for layout in layouts]
    size = WORD_BYTES if first.dtype in FOUR_BIT_TYPES else first.dtype.itemsize
    contiguous = all(layout.column_stride == 1 or layout.columns <= 1 for layout in lines)
    common = math.gcd(
        *(math.gcd(layout.alignment, layout.row_stride * size, layout.layer_stride * size) for layout in lines)
    )
    return TensorTraits(
        type_name(first.dtype),
        first.row_major,
        contiguous,
        max(1, common // size) if contiguous else 1,
        not is_input or any(layout.row_stride for layout in layouts),
        not is_input or any(layout.column_stride for layout in layouts),
        any(first.batch_strides),
        contiguous
        and common == VECTOR_BYTES
        and all(layout.row_stride >= layout.stored.columns * layout.dtype.itemsize / size > 0 for layout in lines),
        partial=first.partial and first.partial.operation,
        partial_over_rows=bool(first.partial and first.partial.over_rows),
        per_group=first.per_group,
    )


def _size_multiples(
    members: Sequence[Gemm], tensors: Sequence[TensorTraits], operands: Sequence[Operand], end: int
) -> tuple[int, int, int]:
    """Finds the multiples of M, N and K that vector accesses need. Leaving the others out saves kernels."""
    sides = [("mn"[operand.side], "k") for operand in operands] + [("m", "n")] * (end - len(operands))
    vectors = {
        axes[tensor.row_major]
        for axes, tensor in zip(sides, tensors, strict=False)
        if tensor.line_multiple > 1 and (tensor.column_varies if tensor.row_major else tensor.row_varies)
    }
    most = (
        32
        if any(tensor.dtype in PACKED for tensor in tensors)
        else 16
        if members[0].is_quantized or members[0].quantized_outputs
        else 8
    )
    m, n, k = (
        math.gcd(most, *(getattr(member, axis) for member in members)) if axis in vectors else 1 for axis in "mnk"
    )
    return m, n, k
