"""A call without its tensors, and the same call at other sizes.

A program has a symbol for each dimension of each input. Those of one tensor's tokens and another's are equal only
because an operation demands it, so a symbol is changed together with all that the operations tie to it.
"""

import itertools
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from gemmsmith.formats.packing import scale_strides
from gemmsmith.formats.table import Format
from gemmsmith.ir import text
from gemmsmith.ir.layout import VECTOR_BYTES, Strided, meta_tensor
from gemmsmith.ir.program import Node, Program
from gemmsmith.ir.sizes import Size, Symbolic, evaluate, substitute, symbols_in
from gemmsmith.planning.gpus import Gpu

_ELEMENTWISE = ("sum_to", "expand", "store", "straight_through", "ignoring")  # Beside the pointwise table.

_parse = lru_cache(maxsize=64)(text.parse)


class RecordedCall(NamedTuple):
    """All that a call's kernels depend on. It is plain data, so another process can take it."""

    text: str  # Of the program.
    inputs: tuple[Strided | None, ...]  # None for a number on the host.
    sizes: tuple[int, ...]
    gpu: Gpu
    reserved_sms: int
    own_memory: bool
    stores_directly: bool
    allows_tf32: bool = False

    @property
    def program(self) -> Program:
        return _parse(self.text)

    @property
    def values(self) -> dict[str, int]:
        """The value of each size symbol."""
        return self.program.size_values([layout.shape if layout else () for layout in self.inputs], self.sizes)

    def tensors(self) -> list[Tensor]:
        """Returns stand-ins for the inputs, which have no memory."""
        pairs = zip(self.inputs, self.program.inputs, strict=True)
        return [_meta(layout) if layout else torch.empty((), dtype=node.dtype, device="cpu") for layout, node in pairs]

    def following(self, changes: Mapping[str, int]) -> dict[str, int]:
        """Returns `changes` to size symbols, together with the changes that follow from them."""
        values, changed = self.values, dict(changes)
        ties = [(name, size) for name, size in _ties(self.program) if values[name] == evaluate(size, values)]
        while tie := next((t for t in ties if t[0] not in changed and changed.keys() & symbols_in(t[1])), None):
            changed[tie[0]] = evaluate(tie[1], values | changed)
        return changed

    def resized(self, changes: Mapping[str, int]) -> "RecordedCall":
        values, program = self.values | self.following(changes), self.program
        scales = {node.arguments[1]: node.attribute.row for node in program.nodes if node.is_quantized}
        pairs = zip(self.inputs, program.inputs, strict=True)
        inputs = tuple(old and _stretched(old, substitute(node.shape, values), scales.get(node)) for old, node in pairs)
        return self._replace(inputs=inputs, sizes=tuple(values[name] for name in program.sizes))


@lru_cache(maxsize=64)
def _ties(program: Program) -> list[tuple[str, Size]]:
    """Pairs symbols with the sizes that they meet. Other symbols come first, since expressions are made of them."""
    ties = {
        (symbol.arguments[0], size): None
        for node in program.nodes
        for pair in _meeting_sizes(node)
        for symbol, size in itertools.permutations([side for size in pair for side in _sides(size)], 2)
        if _is_symbol(symbol) and type(size) is Symbolic
    }
    return sorted(ties, key=lambda tie: not _is_symbol(tie[1]))


def _meeting_sizes(node: Node) -> Iterator[tuple[Size, Size]]:
    """Yields the pairs of sizes that the operation needs to be equal, unless one is broadcast."""
    shapes = [argument.shape for argument in node.arguments]
    if node.is_pointwise or node.operation in _ELEMENTWISE:
        for shape in shapes:
            yield from zip(reversed(shape), reversed(node.shape), strict=False)
    elif node.operation == "product":
        yield shapes[0][-1], shapes[1][-2]
    elif node.operation == "route":
        yield from zip(*shapes, strict=True)
    elif node.operation == "gather":
        yield shapes[0][0], shapes[2][0]
    elif node.is_quantized:
        *batch, rows, columns = node.shape
        held = (columns, rows) if node.attribute.transposed else (rows, columns)
        for shape, block in zip(shapes[1:], node.attribute.blocks[1:], strict=True):
            counts = ((size + (side - 1)) // side for size, side in zip(held, block, strict=True))
            yield from zip(shape, (*batch, *counts), strict=False)


def _sides(size: Size) -> list[Size]:
    """Lists the sizes that were broadcast to make this one."""
    is_broadcast = type(size) is Symbolic and size.operation == "broadcast"
    return [side for argument in size.arguments for side in _sides(argument)] if is_broadcast else [size]


def _is_symbol(size: Size) -> bool:
    return type(size) is Symbolic and size.operation == "symbol"


def _stretched(layout: Strided, shape: tuple[int, ...], scales_of: Format | None) -> Strided:
    """Gives a tensor another shape. Its dimensions keep their order, and stay packed or keep their gaps' alignment."""
    if shape == layout.shape:
        return layout
    if scales_of and layout.strides == scale_strides(layout.shape, scales_of):
        return layout._replace(shape=shape, strides=scale_strides(shape, scales_of))
    strides, old_span, span = list(layout.strides), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: (layout.strides[axis], layout.shape[axis] > 1, -axis)):
        if stride := layout.strides[axis]:
            strides[axis] = span if stride == old_span else stride * -(-span // max(stride, old_span))
            old_span, span = stride * max(1, layout.shape[axis]), strides[axis] * shape[axis]
    return layout._replace(shape=shape, strides=tuple(strides))


def _meta(layout: Strided) -> Tensor:
    shape, strides, dtype, alignment, *_ = layout
    return meta_tensor(shape, strides, dtype, alignment % VECTOR_BYTES // dtype.itemsize)
