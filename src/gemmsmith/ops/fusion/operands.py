"""How a kernel takes its products' operands: as they are, gathered, or as codes and scales."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from gemmsmith.formats.codec import SCALE_WORD
from gemmsmith.formats.table import WHOLE
from gemmsmith.ops.fusion.partition import Kernel
from gemmsmith.ops.fusion.places import Place, Script
from gemmsmith.ops.fusion.values import Value
from gemmsmith.passes.describe import Strided

Locate = Callable[[Value], Place]


class Operands(NamedTuple):
    matrices: Sequence[Place]
    scales: Sequence[Place] = ()  # Those that the main loop needs.
    indices: Sequence[Place] = ()  # Any offsets, and then any index that gathers the first operand.

    def layouts(self, twin: str | None) -> list[Strided]:
        """Of a and b. One that has a twin stands for both."""
        layouts = [place.layout for place in self.matrices[:2]]
        if twin:
            own, other = layouts[twin == "b"], self.matrices[2].layout
            layouts[twin == "b"] = own._replace(alignment=min(own.alignment, other.alignment))
        return layouts


def operands_of(kernel: Kernel, live: Sequence[Value], locate: Locate, script: Script) -> Operands:
    def operand(value: Value, side: int, gathered: bool = False) -> tuple[Place, Place | None]:
        stored = _stored(value)
        place = script.aligned(locate(stored.arguments[0])) if gathered else locate(stored)
        if stored is value:
            return place, None
        layout, scales = place.layout.as_codes, None
        if not is_scaled_afterwards(value, side):
            scales = locate(value.arguments[1])
            scales = script.aligned(scales, SCALE_WORD) if scales.layout.dtype == torch.uint8 else scales
            layout = layout._replace(scales=scales.layout._replace(block=value.detail.block))
        return place._replace(layout=layout.transposed if value.detail.transposed else layout), scales

    (a, b, *indices), *second = (product.arguments for product in kernel.products)
    if gathered := _gathers_in_its_loads(kernel, live):
        indices.append(_stored(a).arguments[1])
    side = int(kernel.twin == "b")
    pairs = [operand(a, 0, gathered), operand(b, 1), *(operand(arguments[side], side) for arguments in second)]
    return Operands([own for own, _ in pairs], [own for _, own in pairs if own], [*map(locate, indices)])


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
    return (
        operand.kind == "dequantized"
        and operand.arguments[1].dtype == torch.float32
        and operand.detail.transposed == transposed
    )
