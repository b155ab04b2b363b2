"""How a kernel takes its products' operands: as they are, gathered, or as codes and scales."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gemmsmith.formats.codec import SCALE_WORD
from gemmsmith.formats.table import WHOLE
from gemmsmith.ir.gemm import INDEX, OFFSETS, Product, scales_name
from gemmsmith.ir.layout import Strided
from gemmsmith.ops.fusion.partition import Kernel
from gemmsmith.ops.fusion.places import Place, Script
from gemmsmith.ops.fusion.values import Value
from gemmsmith.passes.describe import Quantized

Locate = Callable[[Value], Place]


class Operands(NamedTuple):
    tensors: dict[str, Strided | Quantized]
    products: list[Product]
    places: dict[str, Place]  # Also of the scales that the main loop needs, and of any OFFSETS and INDEX.


def operands_of(kernel: Kernel, live: Sequence[Value], locate: Locate, script: Script) -> Operands:
    operands = Operands({}, [], {})
    gathered = _gathers_in_its_loads(kernel, live)

    def operand(value: Value, side: int, number: int) -> str:
        name, stored = "ab"[side] + str(number if kernel.twin == "ab"[side] else 0), _stored(value)
        if name in operands.tensors:  # Both products share it.
            return name
        place = script.aligned(locate(stored.arguments[0])) if gathered and side == 0 else locate(stored)
        operands.places[name], operands.tensors[name] = place, place.layout
        if stored is not value:
            (format, block, transposed), scales = value.detail, None
            if not is_scaled_afterwards(value, side):
                scales = locate(value.arguments[1])
                scales = script.aligned(scales, SCALE_WORD) if format.is_mx else scales
                operands.places[scales_name(name)] = scales
            operands.tensors[name] = Quantized(format, place.layout, scales and scales.layout, block, transposed)
        return name

    for number, product in enumerate(kernel.products):
        a, b = product.arguments[:2]
        operands.products.append(Product(operand(a, 0, number), operand(b, 1, number), number))
    first, _, *offsets = kernel.products[0].arguments
    if offsets:
        operands.places[OFFSETS] = locate(offsets[0])
    if gathered:
        operands.places[INDEX] = locate(_stored(first).arguments[1])
    return operands


def is_scaled_afterwards(operand: Value, side: int) -> bool:
    """Whether an operand's scales are the same all along K, so that the epilogue can apply them."""
    return operand.kind == "dequantized" and operand.detail.block[operand.detail.transposed == side] == WHOLE


def scales_as_input(operand: Value, side: int, kernel: Kernel, locate: Locate) -> Place:
    """Such scales, as a column for the first operand and a row for the second."""
    place = locate(operand.arguments[1])
    layout = place.layout.transposed if operand.detail.transposed else place.layout
    if side == 1 and kernel.row_offsets:
        layout = layout._replace(shape=layout.shape[::2], strides=layout.strides[::2], per_group=True)
    return place._replace(layout=layout)


def _stored(operand: Value) -> Value:
    return operand.arguments[0] if operand.kind == "dequantized" else operand


def _gathers_in_its_loads(kernel: Kernel, live: Sequence[Value]) -> bool:
    """Not where the gathered rows have to be in memory anyway, nor codes that a kernel must expand."""
    a, b = kernel.products[0].arguments[:2]
    if _stored(a).kind != "gather" or kernel.row_offsets is None or kernel.twin == "a":
        return False
    if a.kind == "dequantized":
        return _is_fp8(a, False) and _is_fp8(b, True)
    return all(value in kernel.products for value in live if a in value.arguments)


def _is_fp8(operand: Value, transposed: bool) -> bool:
    """With fp32 scales, and blocks along K."""
    return operand.kind == "dequantized" and not operand.detail.format.is_mx and operand.detail.transposed == transposed
