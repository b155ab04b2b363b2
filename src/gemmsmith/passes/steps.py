"""The steps of a lowered program, and the `Script` that collects them.

A step is plain data. It reads and writes numbered slots, of which the first hold the program's inputs.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gemmsmith.formats.table import Format
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.kernels import SmallKernel
from gemmsmith.ir.layout import VECTOR_BYTES, Strided
from gemmsmith.passes.layouts import has_strides


class Allocate(NamedTuple):
    slot: int
    layout: Strided
    scales_of: Format | None = None  # Then the memory may have to end on a whole word.


class View(NamedTuple):
    slot: int
    base: int
    layout: Strided
    offset: int


class TorchCall(NamedTuple):
    """Work that PyTorch does between kernels. runtime/between.py has the function of each operation."""

    slot: int
    operation: str
    arguments: tuple[int, ...]
    options: tuple[Any, ...]
    label: str | None  # What `explain` calls its launch, if it has one.


class Launch(NamedTuple):
    kernel: Gemm | SmallKernel
    tensors: Any  # Slots: by name for a Gemm, with a mapping for each member of a list; otherwise in order.
    written: tuple[int, ...]
    scalars: tuple[Any, ...] = ()  # Each is a number, an expression, or a HostScalar.
    quantized: tuple[int, ...] = ()  # The positions of the "quantize" nodes that a Gemm's epilogue makes.
    list_key: Any = None  # Launches that share one can be the members of one list.

    @property
    def slots(self) -> Sequence[int]:
        return self.kernel.in_launch_order(*self.tensors) if isinstance(self.kernel, Gemm) else self.tensors  # type: ignore[no-any-return]


class HostScalar(NamedTuple):
    """An input with no dimensions that is on the CPU, while the others are not."""

    slot: int


Step = Allocate | View | TorchCall | Launch


def slots_read(step: Step) -> Sequence[int]:
    if isinstance(step, Launch):
        return step.slots
    return step.arguments if isinstance(step, TorchCall) else (step.base,) if isinstance(step, View) else ()


class Place(NamedTuple):
    """Where a tensor is."""

    slot: int
    layout: Strided
    start: int  # A slot with the same address. A kernel needs no more, so most views are never made.
    root: int  # The slot whose memory it shows.

    def seen_as(self, **fields: Any) -> "Place":
        return self._replace(layout=self.layout._replace(**fields))

    def is_aligned(self, alignment: int = VECTOR_BYTES) -> bool:
        """Says whether its rows are contiguous, and start at multiples of `alignment`."""
        shape, _, dtype, start, *_ = self.layout
        *others, along = self.layout.broadcast_strides(len(shape))
        starts = math.gcd(start, *(stride * dtype.itemsize for stride in others))
        return (along == 1 or shape[-1] == 1) and starts % alignment == 0


class Script:
    """Collects steps, and hands out their slots."""

    def __init__(self, inputs: int) -> None:
        self.steps: list[Step] = []
        self._slots = inputs

    def _fresh(self, layout: Strided) -> Place:
        self._slots += 1
        return Place(self._slots - 1, layout, self._slots - 1, self._slots - 1)

    def allocate(self, layout: Strided, scales_of: Format | None = None) -> Place:
        self.steps.append(Allocate((place := self._fresh(layout)).slot, layout, scales_of))
        return place

    def call(
        self, operation: str, layout: Strided, arguments: Sequence[Place], label: str | None, *options: Any
    ) -> Place:
        place = self._fresh(layout)
        self.steps.append(TorchCall(place.slot, operation, tuple(item.slot for item in arguments), options, label))
        return place

    def launch(self, kernel: SmallKernel, inputs: Sequence[Place], outputs: list[Place]) -> list[Place]:
        """Has a small kernel fill `outputs`, and returns them."""
        written = tuple([place.slot for place in outputs])
        self.steps.append(Launch(kernel, (*[place.slot for place in inputs], *written), written))
        return outputs

    def view(self, base: Place, layout: Strided, offset: int) -> Place:
        if offset == 0 and layout == base.layout:
            return base
        self.steps.append(View(slot := self._fresh(layout).slot, base.slot, layout, offset))
        return Place(slot, layout, slot if offset else base.start, base.root)

    def copy(self, target: Place, source: Place, label: str = "copy into another layout") -> Place:
        self.call("copy", target.layout, (target, source), label)
        return target

    def contiguous(self, place: Place) -> Place:
        fresh = Strided.fresh(place.layout.shape, place.layout.dtype)
        return place if has_strides(place.layout, fresh.strides) else self.copy(self.allocate(fresh), place)

    def aligned(self, place: Place, alignment: int = VECTOR_BYTES) -> Place:
        """Returns the tensor if it `is_aligned`, and otherwise a copy that is."""
        if place.is_aligned(alignment):
            return place
        shape, _, dtype, *_ = place.layout
        pitch = shape[-1] + -shape[-1] % (VECTOR_BYTES // dtype.itemsize)
        padded = self.allocate(Strided.fresh((*shape[:-1], pitch), dtype))
        return self.copy(self.view(padded, padded.layout._replace(shape=shape), 0), place)


def _writes(step: Step) -> bool:
    return isinstance(step, TorchCall) and step.operation in ("copy", "put")


def without_unused(steps: list[Step], outputs: Sequence[int]) -> list[Step]:
    used, kept = set(outputs), []
    for step in reversed(steps):
        if isinstance(step, Launch) or step.slot in used or _writes(step):
            used.update(slots_read(step))
            kept.append(step)
    return kept[::-1]
