"""Turns checked tensors into a Problem: broadcasting, vectors and batch dimensions become plain strides."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gemmsmith.formats.table import E2M1, Format
from gemmsmith.ir.epilogue import Graph
from gemmsmith.ir.gemm import FOLD, VECTOR_BYTES, Coded, Fold, Layout, Problem, Ragged, Scales

_LARGEST_DIMENSION = 2**31 - 1


class CodedFrom(NamedTuple):
    """Of a quantised output: `Coded` but for its scales, and which way its blocks run."""

    format: Format
    values: torch.dtype
    row_major: bool


class Strided(NamedTuple):
    """A tensor but for its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    alignment: int
    fold: Fold | None = None  # Then `shape` is the product's, and `strides` those of the folded tensor.
    per_group: bool = False  # Then it broadcasts to [G, N].
    scales: "Strided | None" = None  # Of a quantised tensor, whose `shape` counts codes.
    block: tuple[int, int] = (1, 1)  # Of scales: the rows and columns that share one.
    coded_from: CodedFrom | None = None

    @staticmethod
    def of(tensor: Tensor) -> "Strided":
        real = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
        address = tensor.data_ptr() if real else int(tensor.storage_offset()) * tensor.element_size()
        return Strided(tuple(tensor.shape), tensor.stride(), tensor.dtype, math.gcd(address, VECTOR_BYTES))

    @staticmethod
    def fresh(shape: tuple[int, ...], dtype: torch.dtype) -> "Strided":
        return Strided(
            shape,
            tuple(math.prod(size or 1 for size in shape[index + 1 :]) for index in range(len(shape))),
            dtype,
            VECTOR_BYTES,
        )

    @property
    def reversed(self) -> "Strided":
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])

    @property
    def transposed(self) -> "Strided":
        shape, strides = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (self.shape, self.strides))
        scales, block = self.scales and self.scales.transposed, (self.block[1], self.block[0])
        return self._replace(shape=shape, strides=strides, scales=scales, block=block)

    @property
    def as_codes(self) -> "Strided":
        """Bytes are pairs of E2M1 codes."""
        packed = self.dtype == torch.uint8
        return self._replace(shape=(*self.shape[:-1], 2 * self.shape[-1]), dtype=E2M1) if packed else self

    def steps(self, rank: int) -> list[int]:
        """Strides once broadcast to `rank` dimensions: 0 wherever the size is 1."""
        own = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return [0] * (rank - len(own)) + own


def describe(
    a: Strided,
    b: Strided,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    epilogue: Graph,
    twin: str | None = None,
) -> Problem:
    """`a @ b` by the rules of `torch.matmul`. Every output has the product's shape."""
    has_m, has_n = len(a.shape) > 1, len(b.shape) > 1
    shape = outputs[0].shape
    rank = len(shape) - has_m - has_n
    m, n, k = a.shape[-2] if has_m else 1, b.shape[-1] if has_n else 1, a.shape[-1]

    def with_matrix_dimensions(tensor: Strided, rows: bool, columns: bool) -> list[int]:
        steps = tensor.steps(rank + rows + columns)
        return [*steps[:rank], steps[rank] if rows else 0, steps[-1] if columns else 0]

    strides = [with_matrix_dimensions(a, has_m, True), with_matrix_dimensions(b, True, has_n)]
    strides += [with_matrix_dimensions(tensor, has_m, has_n) for tensor in (*inputs, *outputs)]

    scaled = [operand.scales for operand in (a, b) if operand.scales]
    coded = [output.scales for output in outputs if output.scales]
    strides += [with_matrix_dimensions(tensor, True, True) for tensor in (*coded, *scaled)]

    tensors = (a, b, *inputs, *outputs, *coded, *scaled)
    of_b = {1, len(tensors) - 1} if b.scales else {1}
    # Where one row stands for several, count a batch as if it did not, so that it merges into M only at whole ones.
    spans = [
        FOLD if tensor.fold and tensor.fold.over_rows else 1 if index in of_b else tensor.block[0]
        for index, tensor in enumerate(tensors)
    ]

    # Merge neighbouring dimensions that every tensor steps through as one. M is the innermost, and b ignores it.
    sizes, steps = [m], [[0 if index in of_b else own[-2] for index, own in enumerate(strides)]]
    for dimension in reversed(range(rank)):
        size, step = shape[dimension], [own[dimension] * span for own, span in zip(strides, spans, strict=True)]
        if size == 1:
            continue
        if sizes == [1] and not any(step[index] for index in of_b) and max(spans) == 1:
            sizes, steps = [size], [step]
        elif step == [sizes[0] * inner for inner in steps[0]] and sizes[0] * size <= _LARGEST_DIMENSION:
            sizes[0] *= size
        else:
            sizes, steps = [size, *sizes], [step, *steps]
    *batch, m = sizes

    layouts = []
    for index, (tensor, own) in enumerate(zip(tensors, strides, strict=True)):
        is_scales = index >= len(tensors) - len(scaled)
        rows, columns = (k, n) if index in of_b else (m, k) if index == 0 or is_scales else (m, n)
        rows, columns = -(-rows // tensor.block[0]), -(-columns // tensor.block[1])
        if tensor.fold:
            rows, columns = (-(-m // FOLD), n) if tensor.fold.over_rows else (m, -(-n // FOLD))
        row_stride = own[-2] if index in of_b else steps[-1][index]
        batch_strides = tuple(step[index] // spans[index] for step in steps[:-1]) or (0,)
        layout = Layout.of(tensor.dtype, (rows, columns), (row_stride, own[-1]), batch_strides, tensor.alignment)
        layouts.append(_finished(layout, tensor))
    first_output = 2 + len(inputs)
    first_scales = first_output + len(outputs)
    b_scales = b.scales and Scales(layouts.pop(), b.scales.block)
    a_scales = a.scales and Scales(layouts.pop(), a.scales.block)
    return Problem(
        tuple(batch) or (1,),
        layouts[0],
        layouts[1],
        tuple(layouts[2:first_output]),
        tuple(layouts[first_output:first_scales]),
        epilogue,
        twin,
        scales=(a_scales, b_scales),
        coded=_coded(outputs, layouts[first_scales:]),
    )


def _finished(layout: Layout, tensor: Strided) -> Layout:
    if tensor.coded_from:
        return replace(layout, row_major=tensor.coded_from.row_major)  # Even where a line has one element.
    return replace(layout, fold=tensor.fold) if tensor.fold else layout


def _coded(outputs: Sequence[Strided], scales: Sequence[Layout]) -> tuple[Coded, ...]:
    ways = (output.coded_from for output in outputs if output.coded_from)
    return tuple(
        Coded(way.format, way.values, own if way.row_major else own.transposed)
        for way, own in zip(ways, scales, strict=True)
    )


def describe_ragged(
    a: Strided,
    b: Strided,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    epilogue: Graph,
    twin: str | None,
    *,
    offsets: Strided,
    gathered: bool = False,
) -> Problem:
    """`[T, K]` by `[G, K, N]`, or `[M, T]` by `[T, N]`. If `gathered`, `a` is the matrix whose rows an index picks."""
    axis, (m, n), k = "m" if len(b.shape) == 3 else "k", outputs[0].shape[-2:], a.shape[1]

    def layout(tensor: Strided, rows: int, columns: int) -> Layout:
        group, row, column = tensor.steps(3)
        if tensor.per_group:
            group, row = row, 0
        if tensor.fold:
            rows, columns = (-(-m // FOLD), n) if tensor.fold.over_rows else (m, -(-n // FOLD))
        plain = Layout.of(tensor.dtype, (rows, columns), (row, column), (group,), tensor.alignment)
        return replace(_finished(plain, tensor), per_group=tensor.per_group and axis == "m")

    def scales(operand: Strided) -> Scales | None:
        return (own := operand.scales) and Scales(layout(own, *own.shape[-2:]), own.block)

    return Problem(
        offsets.shape,
        layout(a, m, k),
        layout(b, k, n),
        tuple(layout(tensor, m, n) for tensor in inputs),
        tuple(layout(tensor, m, n) for tensor in outputs),
        epilogue,
        twin,
        Ragged(axis, offsets.dtype, offsets.steps(1)[0], a.shape[0] if gathered else None),
        scales=(scales(a), scales(b)),
        coded=_coded(outputs, [own.layout for own in map(scales, outputs) if own]),
    )
