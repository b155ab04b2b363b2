"""Builds a graph in which no view lies between a product and the pointwise operations on it.

A reshape or a permutation is moved after the operation, and its other arguments are viewed the other way.
A slice of the last dimension is moved before the product, onto the weight: that is how a gate over one
weight becomes two products. Equal values are built once.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith.formats.table import WHOLE, Format
from gemmsmith.ops.checks import broadcast_shape, product_shape, ragged_shape
from gemmsmith.ops.fusion.values import VIEWS, Coding, Cut, Program, Quantizing, Shape, Value, ancestors


class Builder:
    def __init__(self) -> None:
        self.origin = "a gradient"
        self._values: dict[tuple[Any, ...], Value] = {}
        self._moved_slices: dict[Value, Value] = {}
        self.wholes: dict[Value, tuple[Value, Cut]] = {}  # For a product made of a slice: what it is a slice of.

    def value(
        self,
        kind: str,
        arguments: Sequence[Value],
        shape: Shape,
        dtype: torch.dtype,
        detail: Any = None,
        anchor: int = -1,
    ) -> Value:
        key = (
            kind,
            tuple(arguments),
            dtype,
            repr(shape),
            detail if isinstance(detail, Value) else repr(detail),
        )  # Symbols have no hash.
        if key not in self._values:
            self._values[key] = Value(
                kind, key[1], tuple(shape), dtype, detail, len(self._values), self.origin, self, anchor
            )
        return self._values[key]

    def constant(self, number: float, shape: Shape = (), dtype: torch.dtype = torch.float64) -> Value:
        return self.value("constant", (), shape, dtype, number)

    def product(self, a: Value, b: Value, dtype: torch.dtype, *offsets: Value, of_list: Any = None) -> Value:
        """By the rules of `torch.matmul`, or with offsets those of `grouped_matmul`."""
        if offsets:
            return self._product((a, b, *offsets), dtype, None, len(self._values))
        shape = product_shape(a.shape, b.shape, False, ("a", "b"))
        a = self.reshape(a, (1, *a.shape)) if len(a.shape) == 1 else a
        b = self.reshape(b, (*b.shape, 1)) if len(b.shape) == 1 else b
        return self.reshape(self._product((a, b), dtype, of_list, len(self._values)), shape)

    def _product(self, arguments: tuple[Value, ...], dtype: torch.dtype, of_list: Any, anchor: int) -> Value:
        a, b, *offsets = (argument.shape for argument in arguments)
        shape = ragged_shape(a, b, offsets[0][0]) if offsets else product_shape(a, b, False, ("a", "b"))
        return self.value("product", arguments, shape, dtype, of_list, anchor)

    def dequantized(self, parts: Sequence[Value], coding: Coding, dtype: torch.dtype, *original: Value) -> Value:
        *batch, rows, width = parts[0].shape
        columns = width * coding.format.codes_per_byte
        shape = (*batch, columns, rows) if coding.transposed else (*batch, rows, columns)
        return self.value("dequantized", (*parts, *original), shape, dtype, coding)

    def quantized(self, value: Value, format: Format, dtype: torch.dtype) -> list[Value]:
        """Codes and scales."""
        if value.kind == "permute" and value.anchor >= 0 and _is_transposition(value.detail):
            how = Quantizing(format, dtype, transposed=True)  # An epilogue can code columns too.
            return self.parts_of(self.value("quantized", value.arguments, (), torch.uint8, how))
        base = value.arguments[0] if value.kind == "reshape" and value.anchor >= 0 else value
        if base is value or format.block[0] > 1 or len(base.shape) < 2 or base.shape[-1] != value.shape[-1]:
            return self.parts_of(self.value("quantized", (value,), (), torch.uint8, Quantizing(format, dtype)))
        parts = self.quantized(base, format, dtype)  # The same rows, where an epilogue has them.
        return [self.reshape(part, (*value.shape[:-1], part.shape[-1])) for part in parts]

    def parts_of(self, quantized: Value) -> list[Value]:
        shape, (format, dtype, transposed) = quantized.arguments[0].shape, quantized.detail
        shape = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        return [
            self.value("codes", (quantized,), (*shape[:-1], shape[-1] // format.codes_per_byte), dtype),
            self.value("scales", (quantized,), format.scales_shape(shape), format.scale_dtype),
        ]

    def _rows_of_codes(self, value: Value, cut: Cut) -> Value | None:
        """A slice that leaves every row whole, as of its codes and scales."""
        (codes, scales), (_, block, transposed), rank = value.arguments, value.detail, len(value.shape)
        if cut.dimension < rank - 2:
            return self.dequantized([self.slice(codes, cut), self.slice(scales, cut)], value.detail, value.dtype)
        if cut.dimension != rank - 2 + transposed:
            return None
        cut, side = cut._replace(dimension=rank - 2), block[0]
        ends_with_a_block = cut.stop % side == 0 or cut.stop == codes.shape[-2]
        if side == WHOLE:
            pass
        elif side % cut.step == 0 and cut.start % side < cut.step and ends_with_a_block:  # Of every step-th row.
            scales = self.slice(scales, Cut(rank - 2, cut.start // side, (cut.stop + side - 1) // side, 1))
            side //= cut.step
        else:
            scales, side = self.slice(self._for_each_row(scales, side), cut), 1
        return self.dequantized(
            [self.slice(codes, cut), scales], value.detail._replace(block=(side, block[1])), value.dtype
        )

    def _for_each_row(self, scales: Value, side: int) -> Value:
        """With some rows to spare, if the last block is partial."""
        *batch, blocks, width = scales.shape
        each = self.expand(self.reshape(scales, (*batch, blocks, 1, width)), (*batch, blocks, side, width))
        return self.reshape(each, (*batch, blocks * side, width))

    def group_bias(self, bias: Value, product: Value) -> Value:
        """One that broadcasts to [G, N], made to broadcast to a ragged product."""
        groups, width = (1, 1, *bias.shape)[-2:]
        if product.row_offsets is None:
            return self.reshape(bias, (groups, 1, width))
        return self.spread(self.reshape(bias, (groups, width)), product.row_offsets, product.shape[0])

    def spread(self, values: Value, offsets: Value, rows: int) -> Value:
        return self.value("spread", (values, offsets), (rows, values.shape[1]), values.dtype)

    def routed(self, kind: str, values: Value, tokens: Value, rows: Value) -> Value:
        """A "gather" or a "combine"."""
        if values.kind == "dequantized" and not values.detail.transposed:
            (codes, scales, *original), (side, length) = values.arguments, values.detail.block
            if side != WHOLE:
                scales, side = self.routed(kind, self._for_each_row(scales, side), tokens, rows), 1
            codes, *original = (self.routed(kind, part, tokens, rows) for part in (codes, *original))
            return self.dequantized(
                [codes, scales], values.detail._replace(block=(side, length)), values.dtype, *original
            )
        count = (tokens if kind == "gather" else rows).shape[0]
        return self.value(kind, (values, tokens, rows), (count, values.shape[1]), values.dtype)

    def apply(self, operation: str, *given: Value | float, dtype: torch.dtype | None = None) -> Value:
        """With no `dtype`, the result has the widest of its tensors'."""
        arguments = [value if isinstance(value, Value) else self.constant(value) for value in given]
        shape = functools.reduce(broadcast_shape, (value.shape for value in arguments))
        tensors = [value for value in arguments if value.kind not in ("number", "constant")] or arguments
        dtype = dtype or functools.reduce(torch.promote_types, (value.dtype for value in tensors))
        arguments = [
            self.reshape(value, shape) if value.anchor >= 0 and _same_size(value.shape, shape) else value
            for value in arguments
        ]
        anchor = max((value.anchor for value in arguments if value.shape == shape), default=-1)
        if anchor >= 0:
            arguments = [self._without_slice(value) if value.anchor == anchor else value for value in arguments]
            leader = max((value for value in arguments if value.shape == shape), key=lambda value: value.anchor)
            if leader.kind in ("reshape", "permute"):
                inner = [self._seen_before(leader, value) for value in arguments]
                return self._view_like(leader, self.apply(operation, *inner, dtype=dtype))
            anchor = -1 if leader.kind in VIEWS else anchor
        return self.value(operation, arguments, shape, dtype, None, anchor)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        """Changes how a value is stored, and does not round it on the way to further operations."""
        if value.dtype == dtype:
            return value
        if value.kind == "reduce":
            return self.value("reduce", value.arguments, value.shape, dtype, value.detail)
        if value.kind == "reshape" and value.arguments[0].kind == "reduce":
            return self.reshape(self.cast(value.arguments[0], dtype), value.shape)
        return self.apply("copy", value, dtype=dtype)

    def reshape(self, value: Value, shape: Shape) -> Value:
        base = value.arguments[0] if value.kind == "reshape" else value
        if tuple(shape) == base.shape:
            return base
        return self.value("reshape", (base,), tuple(shape), base.dtype, None, base.anchor)

    def permute(self, value: Value, order: Sequence[int]) -> Value:
        if value.kind == "permute":
            value, order = value.arguments[0], [value.detail[index] for index in order]
        if list(order) == sorted(order):
            return value
        if value.kind == "dequantized" and _is_transposition(order):
            coding = value.detail._replace(transposed=not value.detail.transposed)
            return self.dequantized(value.arguments[:2], coding, value.dtype, *map(self.transpose, value.arguments[2:]))
        return self.value(
            "permute", (value,), tuple(value.shape[index] for index in order), value.dtype, tuple(order), value.anchor
        )

    def unpermute(self, value: Value, order: Sequence[int]) -> Value:
        return self.permute(value, sorted(range(len(order)), key=order.__getitem__))

    def transpose(self, value: Value) -> Value:
        rank = len(value.shape)
        return self.permute(value, [*range(rank - 2), rank - 1, rank - 2]) if rank > 1 else value

    def expand(self, value: Value, shape: Shape) -> Value:
        if _same_size(value.shape, shape):
            return self.reshape(value, shape)
        return value if value.shape == tuple(shape) else self.value("expand", (value,), tuple(shape), value.dtype)

    def contiguous(self, value: Value) -> Value:
        return self.value("contiguous", (value,), value.shape, value.dtype) if value.kind in VIEWS else value

    def slice(self, value: Value, cut: Cut) -> Value:
        shape = list(value.shape)
        shape[cut.dimension] = (cut.stop - cut.start + cut.step - 1) // cut.step
        if shape[cut.dimension] == value.shape[cut.dimension]:
            return value
        if value.kind == "dequantized" and len(value.arguments) == 2 and (part := self._rows_of_codes(value, cut)):
            return part
        return self.value("slice", (value,), tuple(shape), value.dtype, cut, value.anchor)

    def reduce(self, operation: str, value: Value, dimensions: Sequence[int], dtype: torch.dtype) -> Value:
        shape = tuple(1 if index in dimensions else size for index, size in enumerate(value.shape))
        if value.kind in ("reshape", "permute") and value.anchor >= 0:
            base = value.arguments[0]
            inner = _dimensions_before(value, dimensions)
            if inner is not None:
                reduced = self.reduce(operation, base, inner, dtype)
                return self.permute(reduced, value.detail) if value.kind == "permute" else self.reshape(reduced, shape)
        return self.value("reduce", (value,), shape, dtype, (operation, tuple(sorted(dimensions))))

    def assemble(self, parts: Sequence[Value], cuts: Sequence[Cut], shape: Shape) -> Value:
        order = parts[0].detail
        if all(part.kind == "permute" and part.detail == order for part in parts):  # So that kernels write in place.
            inner = [cut._replace(dimension=order[cut.dimension]) for cut in cuts]
            before = tuple(shape[order.index(index)] for index in range(len(shape)))
            return self.permute(self.assemble([part.arguments[0] for part in parts], inner, before), order)
        return self.value("assemble", parts, shape, parts[0].dtype, tuple(cuts))

    def program(self, sources: Sequence[Value], outputs: Sequence[Value]) -> Program:
        return Program(tuple(sources), tuple(self._from_moved_slices(output, ancestors(outputs)) for output in outputs))

    def _from_moved_slices(self, output: Value, live: list[Value]) -> Value:
        """Where a gate has computed the parts of a product, they serve for its slices and for the whole."""
        moved = {
            view: part
            for view, part in self._moved_slices.items()
            if set(ancestors([part])) & set(live) - set(ancestors([view]))
        }
        whole = output.kind not in VIEWS
        views = [v for v in moved if whole and (v.anchor, v.arguments[0].shape) == (output.anchor, output.shape)]
        for first in views:
            for second in views:
                if first.detail.completes(second.detail, output.shape[-1]):
                    cuts = [first.detail, second.detail]
                    return self.assemble([self._sliced(output, cut, output.anchor) for cut in cuts], cuts, output.shape)
        return moved.get(output, output)

    def _view_like(self, view: Value, value: Value) -> Value:
        return self.reshape(value, view.shape) if view.kind == "reshape" else self.permute(value, view.detail)

    def _seen_before(self, view: Value, value: Value) -> Value:
        """`value`, which broadcasts to a view's shape, made to broadcast to what that is a view of."""
        before = view.arguments[0].shape
        if view.kind == "reshape" and value.anchor >= 0 and value.shape == view.shape:
            return self.reshape(value, before)
        if value.kind in ("number", "constant") or not value.shape:
            return self.constant(value.detail, (), value.dtype) if value.kind == "constant" else value
        if value.is_pointwise and value.anchor < 0:
            return self.apply(
                value.kind, *(self._seen_before(view, inner) for inner in value.arguments), dtype=value.dtype
            )
        padded = self.reshape(value, (1,) * (len(view.shape) - len(value.shape)) + value.shape)
        if view.kind == "permute":
            return self.unpermute(padded, view.detail)
        if view.shape[-1:] == before[-1:] and all(size == 1 for size in value.shape[:-1]):
            return self.reshape(value, value.shape[-1:])
        return self.reshape(self.expand(padded, view.shape), before)

    def _without_slice(self, value: Value) -> Value:
        if value.kind == "reshape":
            return self.reshape(self._without_slice(value.arguments[0]), value.shape)
        if value.kind == "slice" and value.detail.dimension == len(value.shape) - 1 and value.shape[-1] > 0:
            return self._moved_slices.setdefault(value, self._sliced(value.arguments[0], value.detail, value.anchor))
        return value

    def _sliced(self, value: Value, cut: Cut, anchor: int) -> Value:
        """The cut of a value's last dimension, as early in the graph as it can be made."""
        if not value.shape or value.shape[-1] == 1:
            return value
        view = self.slice(value, cut._replace(dimension=len(value.shape) - 1))
        if value.kind == "product" and value.anchor == anchor:
            a, b, *offsets = value.arguments
            columns = self.slice(b, cut._replace(dimension=len(b.shape) - 1))
            part = self._product(
                (a, columns, *offsets), value.dtype, value.detail and (value.detail, cut.start == 0), anchor
            )
            self.wholes[part] = value, view.detail
            return part
        if value.kind == "spread":
            return self.spread(self._sliced(value.arguments[0], cut, anchor), value.arguments[1], value.shape[0])
        if value.kind == "constant":
            return self.constant(value.detail, view.shape, value.dtype)
        if value.is_pointwise and value.anchor in (anchor, -1):
            return self.apply(
                value.kind, *(self._sliced(inner, cut, anchor) for inner in value.arguments), dtype=value.dtype
            )
        if value.kind == "reshape" and value.anchor == anchor and value.arguments[0].shape[-1:] == value.shape[-1:]:
            return self.reshape(self._sliced(value.arguments[0], cut, anchor), view.shape)
        return view


def _is_transposition(order: Sequence[int]) -> bool:
    return list(order) == [*range(len(order) - 2), len(order) - 1, len(order) - 2]


def _same_size(shape: Shape, other: Shape) -> bool:
    return math.prod(shape) == math.prod(other) != 0


def _dimensions_before(view: Value, dimensions: Sequence[int]) -> list[int] | None:
    """The same reduction on what `view` is a view of, where there is one."""
    rank, before = len(view.shape), view.arguments[0].shape
    if view.kind == "permute":
        return [view.detail[index] for index in dimensions]
    if len(dimensions) == rank:
        return list(range(len(before)))
    if view.shape[-1:] == before[-1:] and sorted(dimensions) == list(range(rank - 1)) and len(before) > 1:
        return list(range(len(before) - 1))
    return [len(before) - 1] if view.shape[-1:] == before[-1:] and list(dimensions) == [rank - 1] else None
