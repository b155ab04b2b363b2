"""What a Hopper kernel knows of a Gemm at compile time: how each tensor can move between memory and a block."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from gemmsmith.backends.hopper.planning.quantized import (
    PIECE,
    SCALED_K,
    has_groups_of_rounds,
    loads_can_dequantize,
    main_loop_of,
    must_dequantize,
)
from gemmsmith.formats.table import FOUR_BIT_TYPES, FP8_DTYPES, WHOLE
from gemmsmith.ir.gemm import Gemm, GemmTensor
from gemmsmith.ir.kernels import HeadForm
from gemmsmith.ir.layout import ROW_SUM_SIZE, VECTOR_BYTES, Layout

BUNDLED = ("quantized", "heads")  # The ways of the outputs that wait in shared memory.

_HALVES = (torch.bfloat16, torch.float16)
_HEAD_SIZES = (32, 64, 128)  # Those that tiles hold a whole number of.
_MOST_QUANTIZED_ROWS_WITH_HEADS = 63  # The wide tiles that more rows need have no registers left for them.
_TMA_STRIDE_LIMIT = 2**40
_TMA_COORDINATE_LIMIT = 2**31


class TensorTraits(NamedTuple):
    """What a kernel knows of a tensor at compile time. Mirrors `TensorTraits` in types.cuh."""

    dtype: torch.dtype
    row_major: bool
    access: str
    vector_bytes: int
    span: int = 0
    partial: str | None = None
    clipped: bool = False
    per_group: bool = False
    code: torch.dtype | None = None
    block_depth: int = 0


class ExchangeTraits(NamedTuple):
    kind: str
    partial_dtype: torch.dtype


class GemmTraits(NamedTuple):
    """All that a kernel config depends on, in the kernel's coordinates, where B is [N, K].

    `access` is "tma" for a matrix that TMA can address.
    """

    operands: tuple[TensorTraits, TensorTraits]
    inputs: tuple[TensorTraits, ...]
    outputs: tuple[TensorTraits, ...]
    batch_rank: int
    dual_side: int | None = None  # Which side of a dual GEMM has two operands.
    grouping: str | None = None
    scales: tuple[TensorTraits | None, TensorTraits | None] = None, None  # Their `span` is the rows that share one.
    output_scales: tuple[TensorTraits, ...] = ()  # Of each quantised output.
    segment_axis: str = ""
    segments: int = 1
    heads: HeadForm | None = None  # Of the last output, if it passes through a rotary.
    adapters: tuple[tuple[TensorTraits, TensorTraits], ...] = ()  # The operands of each.
    precision: str | None = None
    exchange: ExchangeTraits | None = None

    @property
    def scatters(self) -> bool:
        return bool(self.exchange and self.exchange.kind == "scatter")

    @property
    def bundled_outputs(self) -> int:
        """How many outputs wait in shared memory until a block of them, or a head, is whole."""
        return len(self.output_scales) + bool(self.heads)

    @property
    def row_sums(self) -> list[TensorTraits]:
        """The outputs that the next epilogue finishes."""
        return [output for output in self.outputs if output.partial == "row_sum"]

    @property
    def output_block(self) -> tuple[int, int]:
        """The fewest rows and columns of the result that hold whole blocks of quantised outputs, a head or a sum."""
        rows = columns = 1
        if sums := self.row_sums:
            return (1, ROW_SUM_SIZE) if sums[0].access == "per_row" else (ROW_SUM_SIZE, 1)
        if self.heads:
            return (1, self.heads.size) if self.outputs[-1].row_major else (self.heads.size, 1)
        if not self.output_scales:
            return rows, columns
        quantized = (output for output in self.outputs if output.access == "quantized")
        for output, scales in zip(quantized, self.output_scales, strict=True):
            down, across = (scales.span, scales.block_depth)[:: 1 if output.row_major else -1]
            rows, columns = max(rows, down), max(columns, across)
        return rows, columns

    def staged_scales(self, side: int) -> TensorTraits | None:
        return None if self.operands[side].access == "dequantized" else self.scales[side]

    @property
    def main_loop(self) -> str | None:
        return self.precision or main_loop_of(self.operands[0].dtype, self.operands[1].dtype)

    @property
    def products(self) -> int:
        return 1 if self.dual_side is None else 2


def round_words(scales: TensorTraits | None) -> int:
    """Counts the words that hold the scales of SCALED_K codes of a line."""
    length = scales and (scales.span if scales.block_depth == 1 else scales.block_depth)
    return -(-SCALED_K // length) * scales.dtype.itemsize // 4 if scales and length else 0


def promoted_depth(b: TensorTraits, a_scales: TensorTraits | None) -> int | None:
    """Returns how much of K is summed before it is scaled and added in fp32, or None if no sums are."""
    if a_scales and a_scales.dtype.itemsize > 1 and a_scales.block_depth > 1:
        return min(SCALED_K, a_scales.block_depth)
    return SCALED_K if b.dtype in FP8_DTYPES else None


def stored_length(operand: TensorTraits, k: int) -> int:
    return k // 2 if operand.dtype in FOUR_BIT_TYPES and operand.row_major else k


def stored_rows(operand: TensorTraits, rows: int) -> int:
    return rows // 2 if is_turned(operand) else rows


def is_turned(operand: TensorTraits) -> bool:
    """Says whether an operand's four-bit codes and their blocks run across K."""
    return operand.dtype in FOUR_BIT_TYPES and not operand.row_major


def kernel_layouts(gemm: Gemm) -> list[Layout]:
    return [layout.stored for layout in gemm.oriented_layouts]


def tma_can_address(layout: Layout, batch: tuple[int, ...]) -> bool:
    pitch, lines = layout.line[2], layout.rows if layout.row_major else layout.columns
    return (
        layout.vector_bytes == VECTOR_BYTES
        and (pitch > 0 or lines == 1)
        and max(pitch, layout.layer_stride) * layout.dtype.itemsize < _TMA_STRIDE_LIMIT
        and layout.layers(batch) < _TMA_COORDINATE_LIMIT
    )


def traits_of(whole: Gemm) -> GemmTraits:
    gemm, *others = segments = whole.segments
    tensors = _list_traits(gemm.members) if gemm.members else _traits(gemm)
    first_input, first_output = len(gemm.operands), len(tensors) - len(gemm.outputs)
    a_scales, b_scales = gemm.scales_on("a"), gemm.scales_on("b")
    return GemmTraits(
        (tensors[0], tensors[1]),
        tuple(tensors[first_input:first_output]),
        tuple(tensors[first_output:]),
        len(gemm.batch),
        "ab".index(gemm.operands[2].side) if first_input > 2 else None,
        gemm.grouping,
        (a_scales and _scale_traits(a_scales), b_scales and _scale_traits(b_scales)),
        tuple([_scale_traits(tensor) for tensor in gemm.tensors if tensor.role == "output scales"]),
        whole.segment_axis,
        1 + len(others),
        _heads_of(segments),
        tuple([traits_of(adapter).operands for adapter in whole.adapters]),
        whole.precision,
        ExchangeTraits(whole.exchange.kind, whole.exchange.partial_dtype) if whole.exchange else None,
    )


def _heads_of(segments: Sequence[Gemm]) -> HeadForm | None:
    return HeadForm.covering([gemm.rotary.form for gemm in segments if gemm.rotary]) if segments[0].rotary else None


def can_join(gemm: Gemm, batch_invariant: bool) -> bool:
    """Says whether the kernel takes a joined Gemm whole. Segments share a kernel, so they must be alike.

    Under batch invariance, their count would decide the splits, and a batch whose rows do not merge would have its
    sums finished by `Reduce`, in another order.
    """
    first, *others = segments = gemm.segments
    has_kernel = first.plain_dtype in _HALVES or (first.plain_dtype == torch.float32 and not first.is_quantized)
    if not has_kernel or gemm.batches > 1 or not _can_adapt(first, gemm.adapters):
        return False
    if any(must_dequantize(segment, batch_invariant) for segment in segments):
        return False
    traits = traits_of(first)
    if traits.row_sums and (len(traits.row_sums) > 1 or traits.bundled_outputs or batch_invariant):
        return False
    if first.rotary:
        fits = first.rotary.form.size in _HEAD_SIZES and first.rotary.dtype in _HALVES and first.plain_dtype in _HALVES
        fits &= not first.is_quantized or first.m <= _MOST_QUANTIZED_ROWS_WITH_HEADS
        if not fits or first.quantized_outputs or len(first.products) > 1 or not _heads_of(segments):
            return False
    are_addressable = all(operand.access == "tma" for operand in traits.operands)
    are_alike = all(traits_of(other)._replace(heads=None) == traits._replace(heads=None) for other in others)
    return not (others or gemm.adapters) or (are_addressable and are_alike and not batch_invariant)


def _can_adapt(base: Gemm, adapters: Sequence[Gemm]) -> bool:
    """Says whether adapters can share the base's accumulator. They need a main loop that decodes into 16 bits."""
    if not adapters:
        return True
    first, *others = {traits_of(adapter).operands for adapter in adapters}
    decodes = base.k > 0 and not all(operand.format for operand in base.operands)
    are_addressable = all((operand.access, operand.dtype) == ("tma", base.plain_dtype) for operand in first)
    return decodes and are_addressable and not others and all(adapter.k for adapter in adapters)


def both_traits_of(gemm: Gemm) -> tuple[GemmTraits, GemmTraits]:
    """Returns the traits without and with `swap`. The second mostly follow from the first, which saves time."""
    traits = traits_of(gemm)
    if gemm.members or gemm.is_empty or gemm.is_joined:
        return traits, traits_of(gemm.transposed)
    varying = tuple([bool(tensor.layout.row_stride or tensor.layout.column_stride) for tensor in gemm.inputs])
    return traits, _swapped(traits, varying)


@lru_cache(maxsize=512)
def _swapped(traits: GemmTraits, varying_inputs: tuple[bool, ...]) -> GemmTraits:
    def turned(tensor: TensorTraits) -> TensorTraits:
        other = {"per_row": "per_column", "per_column": "per_row"}.get(tensor.access)
        return tensor._replace(access=other) if other else tensor._replace(row_major=not tensor.row_major)

    inputs = zip(traits.inputs, varying_inputs, strict=True)
    return traits._replace(
        operands=(traits.operands[1], traits.operands[0]),
        inputs=tuple(turned(tensor) if varies else tensor for tensor, varies in inputs),
        outputs=tuple(map(turned, traits.outputs)),
        dual_side=None if traits.dual_side is None else 1 - traits.dual_side,
        grouping={"m": "n", "n": "m"}.get(traits.grouping or "", traits.grouping),
        scales=(traits.scales[1], traits.scales[0]),
    )


def can_list(gemm: Gemm, batch_invariant: bool) -> bool:
    """Says whether a Gemm can be a member of a list. A list makes no copies, so one that needs a copy cannot."""
    if not gemm.is_quantized:
        return True
    sides = "".join(must_dequantize(gemm, batch_invariant))
    return loads_can_dequantize(gemm, sides) and all(
        operand.access != "threads" for operand in _traits(gemm.dequantizing(sides))[:2]
    )


def _scale_traits(scales: GemmTensor) -> TensorTraits:
    rows, depth = scales.block[::-1] if scales.side == "b" else scales.block
    return TensorTraits(scales.layout.dtype, True, "scales", 0, min(rows, WHOLE - 1), block_depth=min(depth, WHOLE - 1))


def _traits(gemm: Gemm) -> list[TensorTraits]:
    """Lists the traits of the operands, inputs and outputs."""
    axis = gemm.ragged and not has_groups_of_rounds(gemm) and gemm.ragged.axis  # Where a group may end inside a tile.

    def moved(layout: Layout, axes: str, stored: bool, clipped: bool = False) -> TensorTraits:
        if layout.partial:
            access = "per_column" if layout.partial.over_rows else "per_row"
            return TensorTraits(layout.dtype, True, access, 0, partial=layout.partial.operation)
        if layout.dtype == torch.bool:
            return TensorTraits(layout.dtype, layout.row_major, "direct", 1)
        if layout.rows * layout.columns == 0:  # Never touched, so any way will do.
            return TensorTraits(layout.dtype, True, "tma", VECTOR_BYTES, clipped=clipped)
        if axes[layout.row_major] == axis:  # A group starts anywhere along a line.
            return TensorTraits(layout.dtype, layout.row_major, "threads", layout.dtype.itemsize, clipped=clipped)
        # A TMA store writes whole vectors, even past the end of a line.
        overshoots = stored and layout.line[0] * layout.dtype.itemsize % VECTOR_BYTES
        clipped = clipped or (stored and axes[not layout.row_major] == axis)
        if not overshoots and tma_can_address(layout, gemm.batch):
            return TensorTraits(layout.dtype, layout.row_major, "tma", VECTOR_BYTES, 0, None, clipped)
        return TensorTraits(layout.dtype, layout.row_major, "threads", layout.vector_bytes, 0, None, clipped)

    def loaded(operand: GemmTensor) -> TensorTraits:
        layout, axes = (operand.layout, "mk") if operand.side == "a" else (operand.layout.transposed, "nk")
        if gemm.gathered_dimension(operand):
            return TensorTraits(layout.dtype, axis != "k", "gathered", VECTOR_BYTES)
        if operand.side in gemm.dequantized:
            return TensorTraits(gemm.plain_dtype, layout.row_major, "dequantized", VECTOR_BYTES, code=layout.dtype)
        traits = moved(layout.stored, axes, False, axis == "k")
        # The main loops of codes read K-major tiles or four-bit ones, so any other operand is turned in a copy.
        has_codes = any(other.format for other in gemm.operands if other.side not in gemm.dequantized)
        if has_codes and not traits.row_major and not is_turned(traits):
            return traits._replace(access="threads")
        return traits

    def read(tensor: GemmTensor) -> TensorTraits:
        layout = tensor.layout
        if layout.partial:
            return moved(layout, "mn", False)
        if layout.row_stride and layout.column_stride:
            traits = moved(layout, "mn", False)
            return traits if traits.access == "tma" else traits._replace(access="direct")
        # A vector's alignment does not matter, and leaving it out saves kernels.
        access = "per_row" if layout.row_stride else "per_column"
        return TensorTraits(layout.dtype, True, access, 0, per_group=layout.per_group)

    def written(output: GemmTensor) -> TensorTraits:
        layout = output.layout
        if gemm.rotary and output is gemm.outputs[-1]:
            return TensorTraits(layout.dtype, layout.row_major, "heads", VECTOR_BYTES)
        if output.rounded_to is None:
            return moved(layout, "mn", True)
        whole_pieces = layout.line[0] % PIECE == 0 and layout.vector_bytes == VECTOR_BYTES
        vector_bytes = VECTOR_BYTES if whole_pieces else 1
        return TensorTraits(output.rounded_to, layout.row_major, "quantized", vector_bytes, code=layout.dtype)

    return [*map(loaded, gemm.operands), *map(read, gemm.inputs), *map(written, gemm.outputs)]


def _list_traits(members: Sequence[Gemm]) -> list[TensorTraits]:
    """Finds for each tensor a way that serves it in every member."""
    result, first_input = [], len(members[0].operands)
    inputs = range(first_input, first_input + len(members[0].inputs))
    all_ways, all_layouts = zip(*map(_traits, members), strict=True), zip(*map(kernel_layouts, members), strict=True)
    for index, (ways, layouts) in enumerate(zip(all_ways, all_layouts, strict=False)):
        used = [pair for pair in zip(ways, layouts, strict=True) if pair[1].rows * pair[1].columns]
        if len({way for way, _ in used}) <= 1:
            result.append(used[0][0] if used else ways[0])
            continue
        if ways[0].access == "quantized":
            result.append(ways[0]._replace(vector_bytes=1))
            continue
        # Where a matrix has a single row or column, its lines may run either way. A tie goes to most of the elements.
        options = [
            (
                min((layout if layout.row_major == row_major else layout.turned).vector_bytes for _, layout in used),
                sum(layout.rows * layout.columns for _, layout in used if layout.row_major == row_major),
                row_major,
            )
            for row_major in (False, True)
        ]
        vector_bytes, _, row_major = max(options)
        access = "direct" if index in inputs or ways[0].dtype == torch.bool else "threads"
        result.append(TensorTraits(ways[0].dtype, row_major, access, vector_bytes))
    return result


def aligned_traits(grouping: str | None) -> GemmTraits:
    """Returns the traits of `x @ weight.T` in bf16, which every schedule that can run at all can run."""
    tensor = TensorTraits(torch.bfloat16, True, "tma", VECTOR_BYTES)
    return GemmTraits((tensor, tensor), (), (tensor,), 1, None, grouping)
