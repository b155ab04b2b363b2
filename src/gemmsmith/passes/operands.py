"""How a kernel takes its products' operands: as they are, gathered, or as codes and scales."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from gemmsmith.formats.packing import SCALE_WORD
from gemmsmith.formats.table import WHOLE, multiply_as_codes
from gemmsmith.ir.gemm import INDEX, OFFSETS, Product, scales_name
from gemmsmith.ir.layout import Strided
from gemmsmith.ir.program import Node
from gemmsmith.passes.describe import GatheredAlongK, Quantized
from gemmsmith.passes.partition import Kernel
from gemmsmith.passes.steps import Place, Script

Locate = Callable[[Node], Place]

# Each tile along the other operand gathers the same lines again, and slower than TMA would load a copy of them.
_WIDEST_BESIDE_A_GATHER = 2048


class Operands(NamedTuple):
    described: dict[str, Any]  # By name, as `describe` takes them.
    products: list[Product]
    places: dict[str, Place]  # Of those, and of their scales, offsets and index.


def operands_of(kernel: Kernel, live: Sequence[Node], locate: Locate, script: Script) -> Operands:
    operands, (a, b, *offsets) = Operands({}, [], {}), kernel.products[0].arguments
    gathers, along_k = _gathers_in_its_loads(kernel, live), _side_gathered_along_k(kernel, live)
    summed, offsets = (offsets, []) if kernel.products[0].operation == "products" else ([], offsets)

    def add(name: str, node: Node, side: int) -> str:
        if side == along_k:
            values, index, _ = _untransposed(node).arguments
            place = script.aligned(locate(values))
            layout = (place.layout if side else place.layout.transposed)._replace(shape=node.shape)
            operands.places.update({name: place, INDEX: locate(index)})
            operands.described[name] = GatheredAlongK(layout, values.shape[0])
            return name
        stored = _stored(node)
        place = script.aligned(locate(stored.arguments[0])) if gathers and side == 0 else locate(stored)
        if node.is_quantized and place.layout.strides[-1] != 1:  # Strides say which way the blocks and packing run.
            place = script.contiguous(place)
        operands.places[name], operands.described[name] = place, place.layout
        if node.is_quantized:
            format, (_, block, transposed) = node.attribute.row, node.attribute
            if scales := _scales_along_k(node, side, locate, script):
                operands.places[scales_name(name)] = scales
            operands.described[name] = Quantized(format, place.layout, scales and scales.layout, block, transposed)
        return name

    operands.products.append(Product(add("a", a, 0), add("b", b, 1)))
    for number, (left, right) in enumerate(zip(summed[::2], summed[1::2], strict=True), 2):
        operands.products.append(Product(add(f"a{number}", left, 0), add(f"b{number}", right, 1)))
    for other_a, other_b, *_ in (product.arguments for product in kernel.products[1:]):
        names = ("a", add("b2", other_b, 1)) if other_a is a else (add("a2", other_a, 0), "b")
        operands.products.append(Product(*names, accumulator=1))
    indices = [*offsets, _stored(a).arguments[1]] if gathers else offsets
    operands.places.update(zip((OFFSETS, INDEX), map(locate, indices), strict=False))
    return operands


def scales_for_the_epilogue(operand: Node, side: int) -> list[Node]:
    """Lists an operand's scales that are the same all along K. One that is held with a zero point never is."""
    if not operand.is_quantized or operand.attribute.row.stored_scales:
        return []
    pairs = zip(operand.arguments[1:], operand.attribute.blocks[1:], strict=True)
    return [part for part, block in pairs if block[operand.attribute.transposed == side] == WHOLE]


def _scales_along_k(operand: Node, side: int, locate: Locate, script: Script) -> Place | None:
    """Returns an operand's scales that vary along K. A kernel takes one level of them, so two are first multiplied."""
    format, later = operand.attribute.row, scales_for_the_epilogue(operand, side)
    levels = [locate(part) for part in operand.arguments[1:] if part not in later]
    if len(levels) == 2:
        layout = Strided.fresh(levels[0].layout.shape, torch.float32)
        return script.call("merge_scales", layout, levels, "the product of two levels of scales", format)
    return next((script.aligned(level, SCALE_WORD) if format.has_byte_scales else level for level in levels), None)


def scales_as_input(scales: Node, operand: Node, side: int, kernel: Kernel, locate: Locate) -> Place:
    """Returns scales for the epilogue as a column for the first operand, and as a row for the second."""
    place = locate(scales)
    layout = place.layout.transposed if operand.attribute.transposed else place.layout
    if side == 1 and kernel.row_offsets:
        layout = layout._replace(shape=layout.shape[::2], strides=layout.strides[::2], per_group=True)
    return place._replace(layout=layout)


def _stored(operand: Node) -> Node:
    return operand.arguments[0] if operand.is_quantized else operand


def _gathers_in_its_loads(kernel: Kernel, live: Sequence[Node]) -> bool:
    """Says whether a kernel gathers the rows of `a` itself.

    It does not where those rows have to be in memory anyway, nor for codes that it must decode.
    """
    a, b = kernel.products[0].arguments[:2]
    if _stored(a).operation != "gather" or kernel.row_offsets is None or kernel.products[-1].arguments[0] is not a:
        return False
    if a.is_quantized:
        return _multiply_as_codes(a, b)
    return _is_only_loaded(a, live)


def _side_gathered_along_k(kernel: Kernel, live: Sequence[Node]) -> int | None:
    """Says which operand of a weight's gradient the kernel gathers itself: rows as `b`, or their transpose as `a`."""
    (product, *others), side = kernel.products, _gathering_side(kernel.products[0])
    if others or side is None or product.row_offsets:
        return None
    return side if _is_only_loaded(_untransposed(product.arguments[side]), live) else None


def _gathering_side(product: Node) -> int | None:
    """Says which operand of a ragged product its loads could gather. There is one index, so one at most."""
    if product.operation != "product" or len(product.arguments) != 3:
        return None
    a, b, _ = product.arguments
    if product.row_offsets:
        return 0 if a.operation == "gather" else None
    if a.is_quantized or b.is_quantized:
        return None
    side = 1 if b.operation == "gather" else 0 if a is not _untransposed(a) else None
    return side if side is not None and product.shape[-1 - side] <= _WIDEST_BESIDE_A_GATHER else None


def _untransposed(node: Node) -> Node:
    """Returns the gathered rows that a node is the transpose of, or else the node."""
    return node.arguments[0] if node.is_transpose and node.arguments[0].operation == "gather" else node


def _is_only_loaded(rows: Node, live: Sequence[Node]) -> bool:
    """Whether all that reads these gathered rows, or their transpose, is loads that can gather them."""
    return all(
        _untransposed(node) is rows or _gathering_side(node) == place
        for node in live
        for place, argument in enumerate(node.arguments)
        if _untransposed(argument) is rows
    )


def _multiply_as_codes(a: Node, b: Node) -> bool:
    """Whether tensor cores take the codes of `a` as they lie."""
    if not b.is_quantized or a.attribute.transposed or not b.attribute.transposed:
        return False
    return a.attribute.row.codes_per_byte == 1 and multiply_as_codes(a.attribute.row, b.attribute.row, a.shape[-1])
