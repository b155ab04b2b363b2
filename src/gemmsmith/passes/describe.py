"""Turns checked tensors into a Gemm: broadcasting, vectors and batch dimensions become plain strides."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import torch

from gemmsmith.formats.table import Format
from gemmsmith.ir.builder import LARGEST_SIZE
from gemmsmith.ir.epilogue import Graph
from gemmsmith.ir.gemm import Gemm, GemmTensor, Product, Ragged, scales_name
from gemmsmith.ir.layout import PARTIAL_SIZE, Layout, Strided


class Quantized(NamedTuple):
    """A quantised operand or output, by its parts as they are stored: with blocks along their last dimension."""

    format: Format
    codes: Strided
    scales: Strided | None  # None for an operand whose scales the epilogue applies.
    block: tuple[int, int]  # The format's, unless a slice of an operand's rows has cut it.
    transposed: bool = False  # Whether the Gemm sees the transpose of what is stored.
    rounded_to: torch.dtype | None = None  # For an output: what its values are rounded to first.


class GatheredAlongK(NamedTuple):
    """An operand whose lines along a ragged K the index picks, from a matrix that has `lines` of them."""

    strided: Strided  # With the operand's shape, and that matrix's strides.
    lines: int


class _Tensor(NamedTuple):
    """A GemmTensor whose batch dimensions are still its own."""

    name: str
    role: str
    strided: Strided
    side: str = ""
    format: Format | None = None
    block: tuple[int, int] = (1, 1)
    rounded_to: torch.dtype | None = None
    transposed: bool = False


def describe(
    operands: Mapping[str, Strided | Quantized | GatheredAlongK],
    products: Sequence[Product],
    inputs: Mapping[str, Strided],
    outputs: Mapping[str, Strided | Quantized],
    epilogue: Graph,
    *,
    offsets: Strided | None = None,
    index: Strided | None = None,
    multiple: int = 1,
) -> Gemm:
    """Builds the Gemm of `products`, each by the rules of `torch.matmul`. Every output has the products' shape.

    `inputs` and `outputs` are in the epilogue's order. An operand is on one side of all its products, and scales are
    named by `scales_name`. With `offsets`, a product is [T, K] by [G, K, N], or [M, T] by [T, N]. With `index` as
    well, `a` is the matrix whose rows it picks, or one operand is `GatheredAlongK`.
    """
    tensors: list[_Tensor] = []
    for side, names in zip("ab", zip(*products, strict=True), strict=False):
        parts = [part for name in dict.fromkeys(names) for part in _parts(name, "operand", operands[name], side)]
        tensors += _aligned_alike(parts)
    tensors += [_Tensor(name, "input", strided) for name, strided in inputs.items()]
    tensors += [part for name, output in outputs.items() for part in _parts(name, "output", output)]
    a, b = (next(tensor.strided for tensor in tensors if tensor.side == side) for side in "ab")
    shape = next(tensor.strided.shape for tensor in tensors if tensor.role == "output")
    if offsets is None:
        return Gemm(*_batched(tensors, shape, len(a.shape) > 1, len(b.shape) > 1), tuple(products), epilogue)

    axis, described = "m" if len(b.shape) == 3 else "k", []
    for tensor in tensors:
        group, row, column = tensor.strided.broadcast_strides(3)
        if tensor.strided.per_group:
            group, row = row, 0
        described.append(_finished(tensor, shape[-2], shape[-1], (row, column), (group,), axis))
    gathered = index and a.shape[0], "a" * bool(index)
    ragged = Ragged(axis, offsets.dtype, offsets.broadcast_strides(1)[0], *gathered, multiple)
    for side, name in (("a", products[0].a), ("b", products[0].b)):
        if isinstance(given := operands[name], GatheredAlongK):
            ragged = ragged._replace(gathered_from=given.lines, gathered_side=side)
    return Gemm(offsets.shape, tuple(described), tuple(products), epilogue, ragged)


def _parts(name: str, role: str, given: Strided | Quantized | GatheredAlongK, side: str = "") -> Iterator[_Tensor]:
    """Yields a tensor and any scales, oriented as the product sees them. The shape of codes counts codes."""
    if not isinstance(given, Quantized):
        yield _Tensor(name, role, given if isinstance(given, Strided) else given.strided, side)
        return
    format, codes, scales, block, transposed, rounded_to = given
    shape = (*codes.shape[:-1], codes.shape[-1] * format.codes_per_byte)
    codes = Strided(shape, codes.strides, format.codes.element_type(codes.dtype), codes.alignment)
    yield _Tensor(name, role, codes.transposed if transposed else codes, side, format, (1, 1), rounded_to, transposed)
    if scales:
        scales = Strided(scales.shape, scales.strides, format.scales.element_type(scales.dtype), scales.alignment)
        scales, block = (scales.transposed, (block[1], block[0])) if transposed else (scales, block)
        yield _Tensor(scales_name(name), f"{role} scales", scales, side, format, block, None, transposed)


def _aligned_alike(side: list[_Tensor]) -> list[_Tensor]:
    """Gives the operands of one side the least of their alignments, since one piece of code loads them all."""
    least = min(tensor.strided.alignment for tensor in side if tensor.role == "operand")
    return [
        tensor._replace(strided=tensor.strided._replace(alignment=least))
        if tensor.role == "operand" and tensor.strided.alignment != least
        else tensor
        for tensor in side
    ]


def _batched(
    tensors: Sequence[_Tensor], shape: tuple[int, ...], has_m: bool, has_n: bool
) -> tuple[tuple[int, ...], tuple[GemmTensor, ...]]:
    """Merges neighbouring dimensions that every tensor steps through as one, and returns the batch that is left."""
    rank = len(shape) - has_m - has_n
    m, n = shape[rank] if has_m else 1, shape[-1] if has_n else 1
    strides, spans, of_b = [], [], [tensor.side == "b" for tensor in tensors]
    for tensor in tensors:
        is_scales, partial = tensor.role.endswith("scales"), tensor.strided.partial
        rows, columns = has_m or is_scales or tensor.side == "b", has_n or is_scales or tensor.side == "a"
        given = tensor.strided.broadcast_strides(rank + rows + columns)
        strides.append([*given[:rank], given[rank] if rows else 0, given[-1] if columns else 0])
        # Where one row stands for several, count a batch as if it did not, so that it merges into M only at whole ones.
        spans.append(PARTIAL_SIZE if partial and partial.over_rows else 1 if tensor.side == "b" else tensor.block[0])

    # M is the innermost dimension, and b ignores it.
    sizes, merged = [m], [[0 if is_b else given[-2] for is_b, given in zip(of_b, strides, strict=True)]]
    for dimension in reversed(range(rank)):
        if (size := shape[dimension]) == 1:
            continue
        along = [given[dimension] * span for given, span in zip(strides, spans, strict=True)]
        if sizes == [1] and not any(compress(along, of_b)) and max(spans) == 1:
            sizes, merged = [size], [along]
        elif along == [sizes[0] * inner for inner in merged[0]] and sizes[0] * size <= LARGEST_SIZE:
            sizes[0] *= size
        else:
            sizes, merged = [size, *sizes], [along, *merged]
    *batch, m = sizes

    described = []
    for place, (tensor, given) in enumerate(zip(tensors, strides, strict=True)):
        row_stride = given[-2] if of_b[place] else merged[-1][place]
        batch_strides = tuple([along[place] // spans[place] for along in merged[:-1]]) or (0,)
        described.append(_finished(tensor, m, n, (row_stride, given[-1]), batch_strides))
    return tuple(batch) or (1,), tuple(described)


def _finished(
    tensor: _Tensor, m: int, n: int, strides: tuple[int, int], batch_strides: tuple[int, ...], axis: str | None = None
) -> GemmTensor:
    name, role, strided, side, format, block, rounded_to, transposed = tensor
    rows, columns = -(-m // block[0]), -(-n // block[1])
    if side == "a":
        columns = strided.shape[-1]
    elif side == "b":
        rows = strided.shape[-2:][0]
    if axis and role.endswith("scales"):  # Those of gathered rows count the rows that are stored.
        rows, columns = strided.shape[-2:]
    if partial := strided.partial:
        rows, columns = partial.shape_for((m, n))
    layout = Layout.of(strided.dtype, (rows, columns), strides, batch_strides, strided.alignment)
    if partial or strided.per_group:
        layout = layout._replace(partial=partial, per_group=strided.per_group and axis == "m")
    if format and role == "output":
        layout = layout._replace(row_major=not transposed)  # Even where a line has one element.
    elif transposed and role == "output scales":
        layout, block = layout.transposed, (block[1], block[0])
    return GemmTensor(name, role, layout, side, format, block, rounded_to)
