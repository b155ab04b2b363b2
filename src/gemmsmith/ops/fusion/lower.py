"""Turns a program and its tensors' layouts into steps: kernels, and the views and small PyTorch calls between them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.backends import reference
from gemmsmith.backends.memory import allocator
from gemmsmith.epilogue.graph import GraphBuilder
from gemmsmith.ops import routing
from gemmsmith.ops.describe import Strided, describe, describe_ragged
from gemmsmith.ops.fusion.partition import Kernel, Partition
from gemmsmith.ops.fusion.steps import KernelStep, Step, TorchStep, with_lists_joined, without_unused_views
from gemmsmith.ops.fusion.values import VIEWS, Program, Value, ancestors
from gemmsmith.ops.gradients import ones_for_sums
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
        if value.kind == "ones":
            return Strided.of(ones_for_sums(value.shape[1], value.dtype, torch.device("meta")))
        return Strided.fresh(value.shape, value.dtype)

    def _alike(self, first: Value, second: Value) -> bool:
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
            slot = self._call(lambda values, tokens: values.index_select(0, tokens), slots[:2], "gather")
        elif value.kind == "combine":
            slot = self._call(partial(routing.combine, backend=self._manner.schedule.backend), slots[::2], "combine")
        else:
            slot = self._call(partial(ones_for_sums, value.shape[1], value.dtype, self._device), (), "ones")
        return _Place(slot, layout, slot)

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

        epilogue = graph.finish(*[node(output.value) for output in self._outputs[kernel]])
        operands, indices = self._operands(kernel)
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
        if kernel.products and all(lists := tuple(product.detail for product in kernel.products)):
            numbers = tuple(slot if self._slots[slot] is None else repr(self._slots[slot]) for slot in scalars)
            kinds = tuple((layout.dtype, layout.fold) for layout in problem.layouts)
            list_key = repr(lists), epilogue, kernel.twin, numbers, kinds
        tensors = tuple(place.start for place in (*operands, *inputs, *targets, *indices))
        self._steps.append(KernelStep(problem, tensors, tuple(scalars), list_key))

    def _gathers_in_its_loads(self, kernel: Kernel) -> bool:
        """Not where the gathered rows have to be in memory anyway."""
        a = kernel.products[0].arguments[0]
        return (
            a.kind == "gather"
            and all(value in kernel.products for value in self._live if a in value.arguments)
            and (kernel.row_offsets is not None and kernel.twin != "a")
        )

    def _aligned(self, place: _Place) -> _Place:
        pitch, step = place.layout.steps(2)
        if step == 1 and math.gcd(place.layout.alignment, pitch * place.layout.dtype.itemsize) == VECTOR_BYTES:
            return place
        return self._view(place, _with_aligned_rows)

    def _operands(self, kernel: Kernel) -> tuple[list[_Place], list[_Place]]:
        """With any offsets, and any index that gathers the first operand."""
        if kernel.products:
            (a, b, *indices), *second = (product.arguments for product in kernel.products)
            if self._gathers_in_its_loads(kernel):
                first, indices = self._aligned(self._place(a.arguments[0])), [*indices, a.arguments[1]]
            else:
                first = self._place(a)
            others = [b, *(arguments[kernel.twin == "b"] for arguments in second)]
            return [first, *map(self._place, others)], [*map(self._place, indices)]
        # An empty product, in the dtype that chooses the same back end as the program's real ones.
        dtype = next((value.arguments[0].dtype for value in self._live if value.kind == "product"), None)
        dtype = dtype or next(iter(self._outputs[kernel])).value.dtype
        return [self._allocate((*kernel.shape[:-1], 0), dtype), self._allocate((0, *kernel.shape[-1:]), dtype)], []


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


def _with_aligned_rows(matrix: Tensor) -> Tensor:
    pitch = matrix.shape[1] + -matrix.shape[1] % (VECTOR_BYTES // matrix.element_size())
    return matrix.new_empty_strided(matrix.shape, (pitch, 1)).copy_(matrix)
