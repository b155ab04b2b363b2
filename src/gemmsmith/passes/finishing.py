"""Lowers the work that finishes a kernel's results: the rest of a reduction, and the norm and rotation of heads."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith.ir.kernels import HEAD_MULTIPLE, LARGEST_HEAD, HeadForm, Reduce, Rotary
from gemmsmith.ir.layout import FLOAT_DTYPES, Strided
from gemmsmith.ir.program import Node
from gemmsmith.passes.steps import Launch, Place, Script


def reduced(script: Script, node: Node, values: Place, is_from_a_kernel: bool, in_any_order: bool) -> Place:
    """Finishes a "reduce" node, by `Reduce` kernels where it can and otherwise in PyTorch.

    If the values are from a kernel, they are contiguous, and may be its partial results.
    """
    (operation, dimensions), shape = node.attribute, list(node.arguments[0].shape)
    count, layout = math.prod(shape[index] for index in dimensions), Strided.fresh(node.shape, node.dtype)
    if not is_from_a_kernel or values.layout.dtype != torch.float32 or node.dtype not in FLOAT_DTYPES or 0 in shape:
        options = operation, dimensions, count, node.dtype, in_any_order
        return script.call("reduce", layout, [values], f"the rest of a {operation}", *options)
    if partial := values.layout.partial:
        shape = list(partial.shape_for(shape))
    runs = _runs(dimensions, len(shape))
    for first, end in runs:
        sizes = math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])
        shape[first:end], is_last = [1] * (end - first), (first, end) == runs[-1]
        dtype, divisor = node.dtype if is_last else torch.float32, count if is_last and operation == "mean" else 1
        result = script.allocate(Strided.fresh(tuple(shape), dtype))
        kernel = Reduce(node.attribute.step, sizes, dtype, divisor)
        script.steps.append(Launch(kernel, (values.start, result.slot), (result.slot,)))
        values = result
    return values


def _runs(dimensions: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """Joins neighbouring dimensions, innermost first. The last stays alone, so that many blocks share a whole sum."""
    runs: list[tuple[int, int]] = []
    for index in reversed(dimensions):
        if runs and runs[-1][0] == index + 1 and runs[-1][1] < rank:
            runs[-1] = index, runs[-1][1]
        else:
            runs.append((index, index + 1))
    return runs


def takes_heads(value: Node, target: Place, positions: Sequence[Place]) -> bool:
    """Says whether a `Rotary` kernel can write this value there."""
    if (
        value.ndim != 4
        or value.dtype != target.layout.dtype
        or value.dtype not in FLOAT_DTYPES
        or 0 in target.layout.shape
    ):
        return False
    is_head = value.shape[-1] % HEAD_MULTIPLE == 0 and value.shape[-1] <= LARGEST_HEAD
    return is_head and target.is_aligned() and all(place.layout.dtype == torch.int64 for place in positions)


def rotated(
    script: Script, form: HeadForm, epsilon: Any, arguments: Sequence[Place], target: Place, positions: Place | None
) -> Place:
    """Adds a `Rotary` kernel that writes finished heads into `target`.

    `arguments` are the values, then cos and sin if the form rotates, and then any gain.
    """
    values, *others = script.aligned(script.contiguous(arguments[0])), *map(script.aligned, arguments[1:])
    cos, sin = others[:2] if form.rotation else (target, target)
    gain = others[-1] if form.norm and form.norm.gain_dtype else target
    strides = tuple([tuple(place.layout.broadcast_strides(4)[:3]) for place in (target, cos, sin)])
    shape, length = values.layout.shape, positions and target.layout.shape[1]
    kernel = Rotary((shape[0], shape[1], shape[2]), values.layout.dtype, form, strides, length)
    places = values, cos, sin, gain, script.contiguous(positions) if positions else target, target
    script.steps.append(Launch(kernel, tuple([place.start for place in places]), (target.start,), (epsilon,)))
    return target
