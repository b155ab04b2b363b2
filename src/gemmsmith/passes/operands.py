"""How a kernel takes its products' operands: as they are, gathered, or as codes and scales."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gemmsmith.formats.codec import SCALE_WORD
from gemmsmith.formats.table import FORMATS, WHOLE
from gemmsmith.ir.gemm import INDEX, OFFSETS, Product, scales_name
from gemmsmith.ir.program import Node
from gemmsmith.passes.describe import Quantized
from gemmsmith.passes.partition import Kernel
from gemmsmith.passes.steps import Place, Script

Locate = Callable[[Node], Place]


class Operands(NamedTuple):
    described: dict[str, Any]  # By name, as `describe` takes them.
    products: list[Product]
    places: dict[str, Place]  # Of those, and of their scales, offsets and index.


def operands_of(kernel: Kernel, live: Sequence[Node], locate: Locate, script: Script) -> Operands:
    operands, (a, b, *offsets) = Operands({}, [], {}), kernel.products[0].arguments
    gathers = _gathers_in_its_loads(kernel, live)

    def add(name: str, node: Node, side: int) -> str:
        stored = _stored(node)
        place = script.aligned(locate(stored.arguments[0])) if gathers and side == 0 else locate(stored)
        if node.is_quantized and place.layout.strides[-1] != 1:  # Strides say which way the blocks and packing run.
            place = script.contiguous(place)
        operands.places[name], operands.described[name] = place, place.layout
        if node.is_quantized:
            format, (_, block, transposed), scales = FORMATS[node.attribute.format], node.attribute, None
            if not is_scaled_afterwards(node, side):
                scales = locate(node.arguments[1])
                scales = operands.places[scales_name(name)] = (
                    script.aligned(scales, SCALE_WORD) if format.is_mx else scales
                )
            operands.described[name] = Quantized(format, place.layout, scales and scales.layout, block, transposed)
        return name

    operands.products.append(Product(add("a", a, 0), add("b", b, 1)))
    for other_a, other_b, *_ in (product.arguments for product in kernel.products[1:]):
        names = ("a", add("b2", other_b, 1)) if other_a is a else (add("a2", other_a, 0), "b")
        operands.products.append(Product(*names, accumulator=1))
    indices = [*offsets, _stored(a).arguments[1]] if gathers else offsets
    operands.places.update(zip((OFFSETS, INDEX), map(locate, indices), strict=False))
    return operands


def is_scaled_afterwards(operand: Node, side: int) -> bool:
    """Whether an operand's scales are the same all along K, so that the epilogue can apply them."""
    return operand.is_quantized and operand.attribute.block[operand.attribute.transposed == side] == WHOLE


def scales_as_input(operand: Node, side: int, kernel: Kernel, locate: Locate) -> Place:
    """Returns such scales as a column for the first operand, and as a row for the second."""
    place = locate(operand.arguments[1])
    layout = place.layout.transposed if operand.attribute.transposed else place.layout
    if side == 1 and kernel.row_offsets:
        layout = layout._replace(shape=layout.shape[::2], strides=layout.strides[::2], per_group=True)
    return place._replace(layout=layout)


def _stored(operand: Node) -> Node:
    return operand.arguments[0] if operand.is_quantized else operand


def _gathers_in_its_loads(kernel: Kernel, live: Sequence[Node]) -> bool:
    """It does not where the gathered rows have to be in memory anyway, nor for codes that it must decode."""
    a, b = kernel.products[0].arguments[:2]
    if _stored(a).operation != "gather" or kernel.row_offsets is None or kernel.products[-1].arguments[0] is not a:
        return False
    if a.is_quantized:
        return _is_fp8(a, False) and _is_fp8(b, True)
    return all(node in kernel.products for node in live if a in node.arguments)


def _is_fp8(operand: Node, transposed: bool) -> bool:
    """Whether it has fp32 scales, and blocks along K."""
    return (
        operand.is_quantized
        and not FORMATS[operand.attribute.format].is_mx
        and operand.attribute.transposed == transposed
    )
