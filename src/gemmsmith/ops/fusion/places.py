"""Where a lowered program's tensors are, and the steps that allocate and view them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.backends.memory import allocator
from gemmsmith.ir.layout import VECTOR_BYTES, Strided
from gemmsmith.ops.fusion.steps import Step, TorchStep
from gemmsmith.ops.fusion.values import Value

View = Callable[[Tensor], Tensor]


class Place(NamedTuple):
    """A tensor's slot, its layout, and a slot that starts at the same address and may cost less."""

    slot: int
    layout: Strided
    start: int

    def seen_as(self, **fields: Any) -> "Place":
        return self._replace(layout=self.layout._replace(**fields))


def view_function(view: Value) -> View:
    if view.kind == "contiguous":
        return partial(Tensor.clone, memory_format=torch.contiguous_format) if view.detail else Tensor.contiguous
    if view.kind == "slice":
        index = view.detail.subscript()
        return lambda tensor: tensor[index]
    method, argument = getattr(Tensor, view.kind), view.detail if view.kind == "permute" else view.shape
    return lambda tensor: method(tensor, argument)


def viewed_layout(base: Strided, function: View) -> tuple[Strided, int | None]:
    """The result's layout and its offset in elements, or None if it is a copy."""
    example = torch.empty_strided(base.shape, base.strides, dtype=base.dtype, device="meta")
    result = function(example)
    layout = Strided(tuple(result.shape), result.stride(), result.dtype, VECTOR_BYTES)
    if result.untyped_storage()._cdata != example.untyped_storage()._cdata:
        return layout, None
    offset = int(result.storage_offset())
    return layout._replace(alignment=math.gcd(base.alignment, offset * base.dtype.itemsize)), offset


class Script:
    """The steps so far, and the slots that they fill."""

    def __init__(self, sources: int, device: torch.device) -> None:
        self.device = device
        self.steps: list[Step] = []
        self.slots: list[Any] = [None] * sources

    def new_slot(self, constant: float | None = None) -> int:
        self.slots.append(constant)
        return len(self.slots) - 1

    def call(self, function: Callable[..., Any], arguments: Sequence[int], launch: str | None = None) -> int:
        slot = self.new_slot()
        self.steps.append(TorchStep(function, tuple(arguments), slot, launch))
        return slot

    def allocate(self, layout: Strided) -> Place:
        slot = self.call(allocator(layout.shape, layout.strides, layout.dtype, self.device), ())
        return Place(slot, layout, slot)

    def zeros(self, layout: Strided) -> Place:
        slot = self.call(partial(torch.zeros, layout.shape, dtype=layout.dtype, device=self.device), (), "zeroing")
        return Place(slot, layout, slot)

    def view(self, base: Place, function: View, copy: str = "copy into another layout") -> Place:
        layout, offset = viewed_layout(base.layout, function)
        slot = self.call(function, [base.slot], copy if offset is None else None)
        return Place(slot, layout, base.start if offset == 0 else slot)

    def aligned(self, place: Place, alignment: int = VECTOR_BYTES) -> Place:
        """With contiguous rows that start at multiples of `alignment`."""
        layout = place.layout
        *others, step = layout.broadcast_strides(len(layout.shape))
        common = math.gcd(layout.alignment, *(stride * layout.dtype.itemsize for stride in others))
        fits = (step == 1 or layout.shape[-1] == 1) and common % alignment == 0
        return place if fits else self.view(place, _with_aligned_rows)


def _with_aligned_rows(tensor: Tensor) -> Tensor:
    width = tensor.shape[-1]
    padded = tensor.new_empty((*tensor.shape[:-1], width + -width % (VECTOR_BYTES // tensor.element_size())))
    return padded[..., :width].copy_(tensor)
