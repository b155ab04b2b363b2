"""Turns a program and its tensors' layouts into steps: kernels, and the views and small PyTorch calls between them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.backends import reference
from gemmsmith.backends.memory import allocator
from gemmsmith.epilogue.graph import GraphBuilder
from gemmsmith.formats import codec
from gemmsmith.formats.table import E2M1, FORMATS, WHOLE
from gemmsmith.ops import routing
from gemmsmith.ops.describe import Strided, describe, describe_ragged
from gemmsmith.ops.fusion.partition import Kernel, Partition
from gemmsmith.ops.fusion.steps import KernelStep, Step, TorchStep, with_lists_joined, without_unused_views
from gemmsmith.ops.fusion.values import VIEWS, Coding, Program, Value, ancestors
from gemmsmith.ops.gradients import ones_for_sums
from gemmsmith.ops.quantize import held_parts
from gemmsmith.planning.schedule import Schedule
from gemmsmith.problem import FOLD, VECTOR_BYTES, Fold


class Manner(NamedTuple):
    """How to lower and plan a program."""

    schedule: Schedule
    batch_invariant: bool  # Then sums are finished in float64, where order shows in no fp32 bit.
    strict: bool  # Whether it is a user's program, in which everything must fuse.


class Lowered(NamedTuple):
    steps: list[Step]
    slots: list[Any]  # Constants, and None for the rest.
    outputs: list[int]


class _Place(NamedTuple):
    """Where a tensor is: its slot, its layout, and a slot that starts at the same address and may cost less."""

    slot: int
    layout: Strided
    start: int


class _Output(NamedTuple):
    value: Value
    target: Value  # The value itself, a reduction of it, or the whole that it is a part of.


def lower(program: Program, sources: Sequence[Strided | None], device: torch.device, manner: Manner) -> Lowered:
    """`sources` has None for each number."""
    return _Lowering(program, sources, device, manner).result


def _view_function(view: Value) -> Callable[[Tensor], Tensor]:
    if view.kind == "contiguous":
        return partial(Tensor.clone, memory_format=torch.contiguous_format) if view.detail else Tensor.contiguous
    if view.kind == "slice":
        index = view.detail.subscript()
        return lambda tensor: tensor[index]
    method, argument = getattr(Tensor, view.kind), view.detail if view.kind == "permute" else view.shape
    return lambda tensor: method(tensor, argument)


def _viewed_layout(base: Strided, function: Callable[[Tensor], Tensor]) -> tuple[Strided, int | None]:
    """The result's layout and its offset in elements, or None if it is a copy."""
    example = torch.empty_strided(base.shape, base.strides, dtype=base.dtype, device="meta")
    result = function(example)
    if result.untyped_storage()._cdata != example.untyped_storage()._cdata:
        return Strided(tuple(result.shape), result.stride(), base.dtype, VECTOR_BYTES), None
    offset = int(result.storage_offset())
    return Strided(
        tuple(result.shape), result.stride(), base.dtype, math.gcd(base.alignment, offset * base.dtype.itemsize)
    ), offset


def _fold_of(reduced: Value, kernel: Kernel) -> Fold | None:
    (operation, dimensions), rank = reduced.detail, len(reduced.shape)
    if reduced.arguments[0].dtype == torch.float64 or not {rank - 1, rank - 2} & set(dimensions):
        return None
    if kernel.row_offsets and rank - 1 not in dimensions:  # A group may start inside a fold.
        return None
    return Fold("amax" if operation == "amax" else "sum", rank - 1 not in dimensions)


class _Lowering:
    def __init__(
        self, program: Program, sources: Sequence[Strided | None], device: torch.device, manner: Manner
    ) -> None:
        self._device, self._manner = device, manner
        self._steps: list[Step] = []
        self._slots: list[Any] = [None] * len(sources)
        self._numbers = {source: slot for slot, source in enumerate(program.sources) if sources[slot] is None}
        self._places = {
            source: _Place(slot, layout, slot)
            for slot, (source, layout) in enumerate(zip(program.sources, sources, strict=True))
            if layout
        }
        self._written: dict[_Output, _Place] = {}
        self._live = ancestors(program.outputs)
        self._partition = Partition(program, self._alike, manner.strict)
        self._outputs: dict[Kernel, dict[_Output, None]] = {kernel: {} for kernel in self._partition.kernels}
        self._find_outputs(program)
        for kernel in self._partition.kernels:
            self._emit(kernel)
        outputs = [self._place(output).slot for output in program.outputs]
        self.result = Lowered(with_lists_joined(without_unused_views(self._steps, outputs)), self._slots, outputs)

    def _layout(self, value: Value) -> Strided:
        if value in self._places:
            return self._places[value].layout
        if value.kind in VIEWS:
            return _viewed_layout(self._layout(value.arguments[0]), _view_function(value))[0]
        if value.kind == "scales":
            strides = codec.scale_strides(value.shape, FORMATS[value.arguments[0].detail[0]])
            return Strided(value.shape, strides, value.dtype, VECTOR_BYTES)
        if value.kind == "ones":
            return Strided.of(ones_for_sums(value.shape[1], value.dtype, torch.device("meta")))
        return Strided.fresh(value.shape, value.dtype)

    def _alike(self, first: Value, second: Value) -> bool:
        if "dequantized" in (first.kind, second.kind):
            same = first.kind == second.kind and first.detail == second.detail
            return same and all(map(self._alike, first.arguments[:2], second.arguments[:2]))
        one, other = self._layout(first), self._layout(second)
        return (one.shape, one.dtype, one.steps(len(one.shape))) == (
            other.shape,
            other.dtype,
            other.steps(len(one.shape)),
        )

    def _find_outputs(self, program: Program) -> None:
        """What each kernel stores: whatever is used outside it."""
        home, writer = self._partition.home, self._partition.writer
        wanted = [_Output(output, output) for output in program.outputs]
        for value in self._live:
            for argument in value.arguments:
                if value.kind in ("reduce", "assemble"):
                    wanted.append(_Output(argument, value))
                elif not value.is_pointwise or (argument in home and home[argument] is not home.get(value)):
                    wanted.append(_Output(argument, argument))
        for output in wanted:
            if output.value in writer:
                self._outputs[writer[output.value]][output] = None

    def _call(self, function: Callable[..., Any], arguments: Sequence[int], launch: str | None = None) -> int:
        self._slots.append(None)
        self._steps.append(TorchStep(function, tuple(arguments), len(self._slots) - 1, launch))
        return len(self._slots) - 1

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype, zeroed: bool = False) -> _Place:
        layout = Strided.fresh(shape, dtype)
        make = (
            partial(torch.zeros, shape, dtype=dtype, device=self._device)
            if zeroed
            else allocator(shape, layout.strides, dtype, self._device)
        )
        slot = self._call(make, (), "zeroing" if zeroed else None)
        return _Place(slot, layout, slot)

    def _view(self, base: _Place, function: Callable[[Tensor], Tensor]) -> _Place:
        layout, offset = _viewed_layout(base.layout, function)
        slot = self._call(function, [base.slot], "copy into another layout" if offset is None else None)
        return _Place(slot, layout, base.start if offset == 0 else slot)

    def _part(self, whole: Value, index: int) -> _Place:
        """Where one argument of an "assemble" goes."""
        if _Output(whole, whole) not in self._written:
            self._written[_Output(whole, whole)] = self._allocate(
                whole.shape, whole.dtype, zeroed=len(whole.arguments) == 1
            )
        cut = whole.detail[index].subscript()
        return self._view(self._written[_Output(whole, whole)], lambda tensor: tensor[cut])

    def _place(self, value: Value) -> _Place:
        if value not in self._places:
            self._places[value] = self._compute(value)
        return self._places[value]

    def _compute(self, value: Value) -> _Place:
        if value.kind == "assemble":
            for index, part in enumerate(value.arguments):
                if part not in self._partition.writer:
                    self._call(
                        Tensor.copy_, [self._part(value, index).slot, self._place(part).slot], "copy into a slice"
                    )
                elif (first := value.arguments.index(part)) != index:  # A kernel stores a value in one place.
                    self._call(
                        Tensor.copy_, [self._part(value, own).slot for own in (index, first)], "copy into a slice"
                    )
            return self._written[_Output(value, value)]
        if _Output(value, value) in self._written:
            return self._written[_Output(value, value)]
        if value.kind in ("spread", "gather", "combine", "ones"):
            return self._compute_routed(value)
        if value.kind in ("quantized", "codes", "scales", "dequantized"):
            return self._compute_quantized(value)
        (base,) = value.arguments
        if value.kind in VIEWS:
            return self._view(self._place(base), _view_function(value))
        if value.kind == "reduce":
            partial_results = self._written.get(_Output(base, value)) or self._place(base)
            slot = self._call(
                _finisher(value, self._manner.batch_invariant),
                [partial_results.slot],
                f"the rest of a {value.detail[0]}",
            )
            return _Place(slot, Strided.fresh(value.shape, value.dtype), slot)
        place, dtype = self._place(base), value.dtype
        if place.layout.dtype == dtype:
            return self._view(place, Tensor.detach)
        slot = self._call(lambda tensor: tensor.to(dtype), [place.slot], "cast")
        return _Place(
            slot, _viewed_layout(place.layout, lambda tensor: tensor.to(dtype))[0]._replace(dtype=dtype), slot
        )

    def _compute_routed(self, value: Value) -> _Place:
        slots, layout = [self._place(argument).slot for argument in value.arguments], self._layout(value)
        if value.kind == "spread":
            slot = self._call(partial(_spread, rows=value.shape[0]), slots, "a bias for each row")
        elif value.kind == "gather":
            slot = self._call(_gathered, slots[:2], "gather")
        elif value.kind == "combine":
            slot = self._call(partial(routing.combine, backend=self._manner.schedule.backend), slots[::2], "combine")
        else:
            slot = self._call(partial(ones_for_sums, value.shape[1], value.dtype, self._device), (), "ones")
        return _Place(slot, layout, slot)

    def _compute_quantized(self, value: Value) -> _Place:
        slots = [self._place(argument).slot for argument in value.arguments[:2]]
        if value.kind == "quantized":
            slot = self._call(partial(held_parts, format=value.detail[0], dtype=value.detail[1]), slots, "quantize")
        elif value.kind == "dequantized":
            slot = self._call(partial(_dequantized, coding=value.detail, dtype=value.dtype), slots, "dequantisation")
        else:
            slot = self._call(itemgetter(value.kind == "scales"), slots)
        return _Place(slot, self._layout(value), slot)

    def _target(self, output: _Output, kernel: Kernel) -> _Place:
        value, target = output
        if target.kind == "assemble":
            return self._part(target, target.arguments.index(value))
        if target is value:
            return self._allocate(value.shape, value.dtype)
        fold, shape = _fold_of(target, kernel), list(value.shape)
        if fold:
            shape[-1 - fold.over_rows] = -(-shape[-1 - fold.over_rows] // FOLD)
        place = self._allocate(tuple(shape), torch.promote_types(value.dtype, torch.float32))
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, place.layout.strides, strict=True))
        return place._replace(layout=place.layout._replace(shape=value.shape, strides=strides, fold=fold))

    def _emit(self, kernel: Kernel) -> None:
        home, graph = self._partition.home, GraphBuilder()
        nodes = {product: graph.leaf("product") for product in kernel.products}
        inputs: list[_Place] = []
        scalars: list[int] = []

        def node(value: Value) -> int:
            if value in nodes:
                return nodes[value]
            if value in self._numbers or value.kind == "constant":
                self._slots.append(float(value.detail) if value.kind == "constant" else None)
                scalars.append(self._numbers.get(value, len(self._slots) - 1))
                nodes[value] = graph.leaf("scalar")
            elif value.is_pointwise and home.get(value, kernel) is kernel:
                nodes[value] = graph.apply(value.kind, *map(node, value.arguments))
            elif value.kind == "spread" and value.arguments[1] is kernel.row_offsets:
                place = self._place(value.arguments[0])
                inputs.append(place._replace(layout=place.layout._replace(per_group=True)))
                nodes[value] = graph.leaf("input")
            else:
                inputs.append(self._place(value))
                nodes[value] = graph.leaf("input")
            return nodes[value]

        for product in kernel.products:
            for side, operand in enumerate(product.arguments[:2]):
                if _is_scaled_afterwards(operand, side):
                    inputs.append(self._scales_as_input(operand, side, kernel))
                    nodes[product] = graph.apply("mul", nodes[product], graph.leaf("input"))
        epilogue = graph.finish(*[node(output.value) for output in self._outputs[kernel]])
        operands, scales, indices = self._operands(kernel)
        targets = [self._written.setdefault(output, self._target(output, kernel)) for output in self._outputs[kernel]]
        layouts = [operand.layout for operand in operands[:2]]
        if kernel.twin:
            side = kernel.twin == "b"
            layouts[side] = layouts[side]._replace(alignment=min(layouts[side].alignment, operands[2].layout.alignment))
        described: Any = *layouts, [p.layout for p in inputs], [p.layout for p in targets], epilogue, kernel.twin
        if indices:
            problem = describe_ragged(*described, offsets=indices[0].layout, gathered=len(indices) > 1)
        else:
            problem = describe(*described)
        list_key = None
        if (
            kernel.products
            and not problem.is_quantized
            and all(lists := tuple(product.detail for product in kernel.products))
        ):
            numbers = tuple(slot if self._slots[slot] is None else repr(self._slots[slot]) for slot in scalars)
            kinds = tuple((layout.dtype, layout.fold) for layout in problem.layouts)
            list_key = repr(lists), epilogue, kernel.twin, numbers, kinds
        tensors = tuple(place.start for place in (*operands, *inputs, *targets, *scales, *indices))
        self._steps.append(KernelStep(problem, tensors, tuple(scalars), list_key))

    def _gathers_in_its_loads(self, kernel: Kernel) -> bool:
        """Not where the gathered rows have to be in memory anyway, nor codes that a kernel must expand."""
        a, b = kernel.products[0].arguments[:2]
        if a.kind == "dequantized":
            return a.arguments[0].kind == "gather" and _is_fp8(a, False) and _is_fp8(b, True) and kernel.twin != "a"
        users = (value for value in self._live if a in value.arguments)
        is_ragged = kernel.row_offsets is not None and kernel.twin != "a"
        return a.kind == "gather" and is_ragged and all(value in kernel.products for value in users)

    def _aligned(self, place: _Place, alignment: int = VECTOR_BYTES) -> _Place:
        *others, step = place.layout.steps(len(place.layout.shape))
        contiguous = step == 1 or place.layout.shape[-1] == 1
        if (
            contiguous
            and math.gcd(place.layout.alignment, *(n * place.layout.dtype.itemsize for n in others)) % alignment == 0
        ):
            return place
        return self._view(place, _with_aligned_rows)

    def _scales_as_input(self, operand: Value, side: int, kernel: Kernel) -> _Place:
        """Scales for a row or a matrix, as a column for the first operand and a row for the second."""
        place = self._place(operand.arguments[1])
        layout = _transposed(place.layout) if operand.detail.transposed else place.layout
        if side == 1 and kernel.row_offsets:
            layout = layout._replace(shape=layout.shape[::2], strides=layout.strides[::2], per_group=True)
        return place._replace(layout=layout)

    def _operand(self, value: Value, side: int, gathers: bool) -> tuple[_Place, _Place | None]:
        """And its scales, if the main loop needs them."""
        stored = value.arguments[0] if value.kind == "dequantized" else value
        place = self._aligned(self._place(stored.arguments[0])) if gathers else self._place(stored)
        if value.kind != "dequantized":
            return place, None
        (block, transposed), layout, scales = value.detail, place.layout, None
        if layout.dtype == torch.uint8:
            layout = layout._replace(shape=(*layout.shape[:-1], 2 * layout.shape[-1]), dtype=E2M1)
        if not _is_scaled_afterwards(value, side):
            scales = self._place(value.arguments[1])
            scales = self._aligned(scales, 4) if scales.layout.dtype == torch.uint8 else scales
            layout = layout._replace(scales=scales.layout._replace(block=block))
        return place._replace(layout=_transposed(layout) if transposed else layout), scales

    def _operands(self, kernel: Kernel) -> tuple[list[_Place], list[_Place], list[_Place]]:
        """With their scales; and with any offsets, and any index that gathers the first operand."""
        if kernel.products:
            (a, b, *indices), *second = (product.arguments for product in kernel.products)
            if gathers := self._gathers_in_its_loads(kernel):
                indices.append((a if a.kind == "gather" else a.arguments[0]).arguments[1])
            side = int(kernel.twin == "b")
            pairs = [self._operand(a, 0, gathers), self._operand(b, 1, False)]
            pairs += [self._operand(arguments[side], side, False) for arguments in second]
            return [own for own, _ in pairs], [own for _, own in pairs if own], [*map(self._place, indices)]
        # An empty product, in the dtype that chooses the same back end as the program's real ones.
        dtype = next((value.arguments[0].dtype for value in self._live if value.kind == "product"), None)
        dtype = dtype or next(iter(self._outputs[kernel])).value.dtype
        return [self._allocate((*kernel.shape[:-1], 0), dtype), self._allocate((0, *kernel.shape[-1:]), dtype)], [], []


def _finisher(reduced: Value, wide_sums: bool) -> Callable[[Tensor], Tensor]:
    (operation, dimensions), dtype = reduced.detail, reduced.dtype
    count = math.prod(reduced.arguments[0].shape[index] for index in dimensions)
    wide = torch.float64 if wide_sums else torch.promote_types(dtype, torch.float32)

    def finish(values: Tensor) -> Tensor:
        result = (
            values.amax(dimensions, keepdim=True)
            if operation == "amax"
            else values.sum(dimensions, keepdim=True, dtype=wide)
        )
        return (result / count if operation == "mean" else result).to(dtype).contiguous()

    return finish


def _spread(values: Tensor, offsets: Tensor, rows: int) -> Tensor:
    return reference.spread(values.expand(len(offsets), -1), reference.clamped(offsets, rows), rows)


def _with_aligned_rows(tensor: Tensor) -> Tensor:
    width = tensor.shape[-1]
    padded = tensor.new_empty((*tensor.shape[:-1], width + -width % (VECTOR_BYTES // tensor.element_size())))
    return padded[..., :width].copy_(tensor)


def _gathered(values: Tensor, tokens: Tensor) -> Tensor:
    raw = values.view(torch.uint8) if values.element_size() == 1 else values
    return raw.index_select(0, tokens).view(values.dtype)


def _dequantized(codes: Tensor, scales: Tensor, coding: Coding, dtype: torch.dtype) -> Tensor:
    values = codec.dequantized(codes, scales, coding.block, dtype)
    return (values.mT if coding.transposed else values).contiguous()


def _transposed(layout: Strided) -> Strided:
    def turned(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return *sizes[:-2], sizes[-1], sizes[-2]

    scales, block = layout.scales and _transposed(layout.scales), (layout.block[1], layout.block[0])
    return layout._replace(shape=turned(layout.shape), strides=turned(layout.strides), scales=scales, block=block)


def _is_scaled_afterwards(operand: Value, side: int) -> bool:
    """Whether an operand's scales are the same all along K, so that the epilogue can apply them."""
    return operand.kind == "dequantized" and operand.detail.block[operand.detail.transposed == side] == WHOLE


def _is_fp8(operand: Value, transposed: bool) -> bool:
    """With fp32 scales, and blocks along K."""
    return (
        operand.kind == "dequantized"
        and operand.arguments[1].dtype == torch.float32
        and operand.detail.transposed == transposed
    )
