"""How each value of a program lies in memory. Views follow PyTorch's rules, worked out here with no tensor."""

import math
from collections.abc import Generator, Sequence
from typing import Any

import torch

from gemmsmith.formats import packing
from gemmsmith.formats.table import Format
from gemmsmith.ir.builder import OWN_KERNEL
from gemmsmith.ir.layout import VECTOR_BYTES, Strided
from gemmsmith.ir.program import PRODUCTS, VIEWS, Node, Program
from gemmsmith.ir.recursion import recurse

CASTS = ("to_bfloat16", "to_float16", "to_float32", "copy", "detach")


def is_plain_cast(node: Node) -> bool:
    """Whether it casts a tensor that is in memory, as autocast does to an operand. PyTorch does those."""
    is_cast = node.operation in CASTS and node.attribute != OWN_KERNEL
    return is_cast and not node.arguments[0].is_pointwise and node.arguments[0].operation not in PRODUCTS


def is_alias(node: Node) -> bool:
    """Whether a plain cast needs no copy."""
    return node.operation == "detach" or node.arguments[0].is_quantized


def scales_format(node: Node) -> Format | None:
    """Returns the format whose scales a node is, as they come from quantising."""
    is_scales = node.operation == "part" and node.attribute == 1 and node.arguments[0].operation == "quantize"
    return node.arguments[0].attribute.row if is_scales else None


def promised_strides(output: Node, shape: Sequence[Any]) -> tuple[Any, ...]:
    """Returns the strides that the operator gives an output. They follow from the program's text alone."""
    if format := scales_format(output):
        return packing.scale_strides(tuple(shape), format)
    order = output.attribute if output.operation == "permute" else range(len(shape))
    return _dense_strides(shape, sorted(range(len(shape)), key=order.__getitem__))


class Layouts:
    """Gives the layout of any node of a program, from those of its inputs."""

    def __init__(self, program: Program, inputs: Sequence[Strided | None]) -> None:
        self._known = {node: layout for node, layout in zip(program.inputs, inputs, strict=True) if layout}

    def __call__(self, node: Node) -> Strided:
        return recurse(self._step, node, self._known)

    @staticmethod
    def _step(node: Node) -> Generator[Node, Strided, Strided]:
        follows = node.operation in VIEWS or is_plain_cast(node)
        return _layout_of(node, (yield node.arguments[0]) if follows else None)


def _layout_of(node: Node, argument: Strided | None) -> Strided:
    """Returns a node's layout. `argument` is that of its first argument, if it is a view or a plain cast."""
    if argument and node.operation in VIEWS and (seen := view_of(node, argument)):
        return seen[0]
    if argument and is_plain_cast(node):
        return argument if is_alias(node) else _dense_like(argument, node.dtype)
    if node.operation == "ones":  # So that TMA can start at any of them.
        return Strided(node.shape, (1, VECTOR_BYTES // node.dtype.itemsize), node.dtype, VECTOR_BYTES)
    if format := scales_format(node):
        return Strided(node.shape, packing.scale_strides(node.shape, format), node.dtype, VECTOR_BYTES)
    return Strided.fresh(node.shape, node.dtype)


def view_of(view: Node, base: Strided) -> tuple[Strided, int] | None:
    """Returns a view's layout and its offset in elements, or None if it must be a copy."""
    strides: Any = base.strides
    if view.operation == "slice":
        return sliced(base, view.attribute, view.shape)
    if view.operation == "permute":
        strides = [strides[index] for index in view.attribute]
    elif view.operation == "expand":
        strides = base.broadcast_strides(view.ndim)
    elif view.operation == "reshape":
        strides = _reshaped_strides(base, view.shape)
    elif view.attribute is not None or not is_contiguous(base):
        strides = None
    return None if strides is None else (Strided(view.shape, tuple(strides), base.dtype, base.alignment), 0)


def sliced(base: Strided, cut: Any, shape: tuple[int, ...]) -> tuple[Strided, int]:
    strides, offset = list(base.strides), cut.start * base.strides[cut.dimension] if all(shape) else 0
    strides[cut.dimension] *= cut.step
    return Strided(shape, tuple(strides), base.dtype, math.gcd(base.alignment, offset * base.dtype.itemsize)), offset


def has_strides(layout: Strided, strides: Sequence[int]) -> bool:
    """Ignores the strides that no element uses."""
    pairs = zip(layout.shape, layout.strides, strides, strict=True)
    return 0 in layout.shape or all(size == 1 or stride == wanted for size, stride, wanted in pairs)


def is_contiguous(layout: Strided) -> bool:
    return has_strides(layout, Strided.fresh(layout.shape, layout.dtype).strides)


def _dense_strides(shape: Sequence[Any], outermost_first: Sequence[int]) -> tuple[Any, ...]:
    strides, stride = [0] * len(shape), 1
    for dimension in reversed(outermost_first):
        strides[dimension], stride = stride, stride * torch.sym_max(1, shape[dimension])
    return tuple(strides)


def _dense_like(layout: Strided, dtype: torch.dtype) -> Strided:
    order = sorted(range(len(layout.shape)), key=lambda dimension: -(layout.strides[dimension] or math.inf))
    return Strided(layout.shape, _dense_strides(layout.shape, order), dtype, VECTOR_BYTES)


def _reshaped_strides(base: Strided, shape: tuple[int, ...]) -> Sequence[int] | None:
    """Deals the new dimensions, innermost first, to the runs of old ones that step through memory as one."""
    if 0 in shape:
        return Strided.fresh(shape, base.dtype).strides
    runs: list[list[int]] = []  # The count of elements and the stride of each.
    for size, stride in zip(reversed(base.shape), reversed(base.strides), strict=True):
        if size > 1 and runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= size
        elif size > 1:
            runs.append([size, stride])
    strides, left, stride = [], 1, 1
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = runs.pop(0)
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return strides[::-1]
