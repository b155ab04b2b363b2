"""Turns a program and its tensors' layouts into steps: kernels, and the views and small PyTorch calls between them."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.backends.memory import scales_allocator
from gemmsmith.formats import codec
from gemmsmith.formats.table import WHOLE
from gemmsmith.ir.epilogue import Graph, GraphBuilder
from gemmsmith.ir.gemm import INDEX, OFFSETS, Gemm, Product, scales_name
from gemmsmith.ir.layout import PARTIAL_SIZE, VECTOR_BYTES, PartialReduction, Strided
from gemmsmith.ops.fusion import between
from gemmsmith.ops.fusion.operands import Operands, is_scaled_afterwards, operands_of, scales_as_input
from gemmsmith.ops.fusion.partition import Kernel, Partition
from gemmsmith.ops.fusion.places import Place, Script, view_function, viewed_layout
from gemmsmith.ops.fusion.steps import KernelStep, Step, with_lists_joined, without_unused_views
from gemmsmith.ops.fusion.values import VIEWS, Program, Value, ancestors
from gemmsmith.ops.gradients import ones_for_sums
from gemmsmith.passes.describe import Quantized, describe
from gemmsmith.planning.schedule import Schedule


class Manner(NamedTuple):
    """How to lower and plan a program."""

    schedule: Schedule
    batch_invariant: bool  # Then sums are finished in float64, where order shows in no fp32 bit.
    strict: bool  # Whether it is a user's program, in which everything must fuse.


class Lowered(NamedTuple):
    steps: list[Step]
    slots: list[Any]  # Constants, and None for the rest.
    outputs: list[int]


class _Output(NamedTuple):
    value: Value
    target: Value  # The value itself, or what a kernel can make of it as it stores it.


def lower(
    program: Program,
    sources: Sequence[Strided | None],
    device: torch.device,
    manner: Manner,
    apart: Container[Value],
    can_list: Callable[[Gemm], bool],
) -> Lowered:
    """`sources` has None for each number. The "quantized" values in `apart` get a pass of their own."""
    return _Lowering(program, sources, device, manner, apart, can_list).result


def _fold_of(reduced: Value, kernel: Kernel) -> PartialReduction | None:
    (operation, dimensions), rank = reduced.detail, len(reduced.shape)
    if reduced.arguments[0].dtype == torch.float64 or not {rank - 1, rank - 2} & set(dimensions):
        return None
    if kernel.row_offsets and rank - 1 not in dimensions:  # A group may start inside a fold.
        return None
    return PartialReduction("amax" if operation == "amax" else "sum", rank - 1 not in dimensions)


def _can_code(quantized: Value, kernel: Kernel) -> bool:
    """Whether a tile can hold whole blocks. A group may start inside one that has several rows."""
    format, _, transposed = quantized.detail
    block, wide = format.block_of(not transposed), quantized.arguments[0].dtype == torch.float64
    return not wide and WHOLE not in block and not (kernel.row_offsets and block[0] > 1)


class _Lowering:
    def __init__(
        self,
        program: Program,
        sources: Sequence[Strided | None],
        device: torch.device,
        manner: Manner,
        apart: Container[Value],
        can_list: Callable[[Gemm], bool],
    ) -> None:
        self._can_list = can_list
        self._script, self._manner = Script(len(sources), device), manner
        self._numbers = {source: slot for slot, source in enumerate(program.sources) if sources[slot] is None}
        self._places = {
            source: Place(slot, layout, slot)
            for slot, (source, layout) in enumerate(zip(program.sources, sources, strict=True))
            if layout
        }
        self._written: dict[_Output, Place] = {}
        self._live = ancestors(program.outputs)
        self._partition = Partition(program, self._alike, manner.strict)
        self._outputs: dict[Kernel, dict[_Output, None]] = {kernel: {} for kernel in self._partition.kernels}
        self._find_outputs(program, apart)
        for kernel in self._partition.kernels:
            self._emit(kernel)
        outputs = [self._place(output).slot for output in program.outputs]
        steps = with_lists_joined(without_unused_views(self._script.steps, outputs))
        self.result = Lowered(steps, self._script.slots, outputs)

    def _layout(self, value: Value) -> Strided:
        if value in self._places:
            return self._places[value].layout
        if value.kind in VIEWS:
            return viewed_layout(self._layout(value.arguments[0]), view_function(value))[0]
        if value.kind == "scales":
            strides = codec.scale_strides(value.shape, value.arguments[0].detail.format)
            return Strided(value.shape, strides, value.dtype, VECTOR_BYTES)
        if value.kind == "ones":
            return Strided.of(ones_for_sums(value.shape[1], value.dtype, torch.device("meta")))
        return Strided.fresh(value.shape, value.dtype)

    def _alike(self, first: Value, second: Value) -> bool:
        if "dequantized" in (first.kind, second.kind):
            same = first.kind == second.kind and first.detail[1:] == second.detail[1:]
            return same and all(map(self._alike, first.arguments[:2], second.arguments[:2]))
        one, other = self._layout(first), self._layout(second)
        rank = len(one.shape)
        return (one.shape, one.dtype, one.broadcast_strides(rank)) == (
            other.shape,
            other.dtype,
            other.broadcast_strides(rank),
        )

    def _find_outputs(self, program: Program, apart: Container[Value]) -> None:
        """What each kernel stores: whatever is used outside it."""
        home, writer = self._partition.home, self._partition.writer
        wanted = [_Output(output, output) for output in program.outputs]
        for value in self._live:
            for argument in value.arguments[:2] if value.kind == "dequantized" else value.arguments:
                kernel = writer.get(argument)
                coded = kernel and value.kind == "quantized" and value not in apart and _can_code(value, kernel)
                if coded or value.kind in ("reduce", "assemble", "stored"):
                    wanted.append(_Output(argument, value))
                elif not value.is_pointwise or (argument in home and home[argument] is not home.get(value)):
                    wanted.append(_Output(argument, argument))
        for output in wanted:
            if output.value in writer:
                self._outputs[writer[output.value]][output] = None

    def _place(self, value: Value) -> Place:
        if value not in self._places:
            self._places[value] = self._compute(value)
        return self._places[value]

    def _compute(self, value: Value) -> Place:
        script = self._script
        if value.kind == "assemble":
            return self._assemble(value)
        if _Output(value, value) in self._written:
            return self._written[_Output(value, value)]
        if value.kind in VIEWS:
            return script.view(self._place(value.arguments[0]), view_function(value))
        if value.is_pointwise:
            place, dtype = self._place(value.arguments[0]), value.dtype
            return script.view(place, lambda tensor: tensor.detach().to(dtype), "cast")
        if value.kind == "stored":
            result, out = value.arguments
            if result not in self._partition.writer:
                script.call(Tensor.copy_, [self._place(out).slot, self._place(result).slot], "copy into out")
            return self._place(out)
        if value.kind == "reduce":
            folds = self._written.get(_Output(value.arguments[0], value)) or self._place(value.arguments[0])
            finish = between.finisher(value, self._manner.batch_invariant)
            slot = script.call(finish, [folds.slot], f"the rest of a {value.detail[0]}")
        else:
            function, arguments, launch = between.call_for(value, script.device, self._manner.schedule.backend)
            slot = script.call(function, [self._place(argument).slot for argument in arguments], launch)
        return Place(slot, self._layout(value), slot)

    def _assemble(self, whole: Value) -> Place:
        for index, part in enumerate(whole.arguments):
            first = whole.arguments.index(part)  # A kernel stores a value in one place.
            if part not in self._partition.writer or first != index:
                source = self._part(whole, first) if part in self._partition.writer else self._place(part)
                self._script.call(Tensor.copy_, [self._part(whole, index).slot, source.slot], "copy into a slice")
        return self._written[_Output(whole, whole)]

    def _part(self, whole: Value, index: int) -> Place:
        """Where one argument of an "assemble" goes."""
        if _Output(whole, whole) not in self._written:
            make = self._script.zeros if len(whole.arguments) == 1 else self._script.allocate
            self._written[_Output(whole, whole)] = make(self._layout(whole))
        cut = whole.detail[index].subscript()
        return self._script.view(self._written[_Output(whole, whole)], lambda tensor: tensor[cut])

    def _target(self, output: _Output, kernel: Kernel) -> Place:
        value, target = output
        if target is value:
            return self._script.allocate(self._layout(value))
        if target.kind == "assemble":
            return self._part(target, target.arguments.index(value))
        if target.kind == "stored":
            return self._place(target.arguments[1])
        if target.kind == "quantized":
            (codes, scales), format = value.builder.parts_of(target), target.detail.format
            self._places[codes] = self._script.allocate(self._layout(codes))
            slot = self._script.call(scales_allocator(scales.shape, format, self._script.device), ())
            self._places[scales] = Place(slot, self._layout(scales), slot)
            return self._places[codes]
        fold, shape = _fold_of(target, kernel), list(value.shape)
        if fold:
            shape[-1 - fold.over_rows] = -(-shape[-1 - fold.over_rows] // PARTIAL_SIZE)
        place = self._script.allocate(Strided.fresh(tuple(shape), torch.promote_types(value.dtype, torch.float32)))
        return place.seen_as(shape=value.shape, strides=tuple(place.layout.broadcast_strides(len(shape))), partial=fold)

    def _epilogue(self, kernel: Kernel) -> tuple[Graph, list[Place], list[int]]:
        """With its inputs, and the slots of its scalars."""
        home, graph = self._partition.home, GraphBuilder()
        nodes = {product: graph.leaf("product") for product in kernel.products}
        inputs: list[Place] = []
        scalars: list[int] = []

        def read(place: Place) -> int:
            inputs.append(place)
            return graph.leaf("input")

        def node(value: Value) -> int:
            if value in nodes:
                return nodes[value]
            if value in self._numbers or value.kind == "constant":
                given = value in self._numbers
                scalars.append(self._numbers[value] if given else self._script.new_slot(float(value.detail)))
                nodes[value] = graph.leaf("scalar")
            elif value.is_pointwise and home.get(value, kernel) is kernel:
                nodes[value] = graph.apply(value.kind, *map(node, value.arguments))
            elif value.kind == "spread" and value.arguments[1] is kernel.row_offsets:
                nodes[value] = read(self._place(value.arguments[0]).seen_as(per_group=True))
            else:
                nodes[value] = read(self._place(value))
            return nodes[value]

        for product in kernel.products:
            for side, operand in enumerate(product.arguments[:2]):
                if is_scaled_afterwards(operand, side):
                    scales = read(scales_as_input(operand, side, kernel, self._place))
                    nodes[product] = graph.apply("mul", nodes[product], scales)
        return graph.finish(*[node(output.value) for output in self._outputs[kernel]]), inputs, scalars

    def _operands(self, kernel: Kernel) -> Operands:
        if kernel.products:
            return operands_of(kernel, self._live, self._place, self._script)
        # An empty product, in the dtype that chooses the same back end as the program's real ones.
        dtype = next((value.arguments[0].dtype for value in self._live if value.kind == "product"), None)
        dtype = dtype or next(iter(self._outputs[kernel])).value.dtype
        shapes = (*kernel.shape[:-1], 0), (0, *kernel.shape[-1:])
        places = {
            name: self._script.allocate(Strided.fresh(shape, dtype)) for name, shape in zip("ab", shapes, strict=True)
        }
        return Operands({name: place.layout for name, place in places.items()}, [Product("a", "b")], places)

    def _emit(self, kernel: Kernel) -> None:
        epilogue, read, scalars = self._epilogue(kernel)
        operands, products, places = self._operands(kernel)
        inputs = {f"input{number}": place for number, place in enumerate(read)}
        outputs: dict[str, Strided | Quantized] = {}
        written: dict[str, Place] = {}
        for number, output in enumerate(self._outputs[kernel]):
            name, target = f"output{number}", output.target
            written[name] = place = self._written.setdefault(output, self._target(output, kernel))
            outputs[name] = place.layout
            if target.kind == "quantized":
                format, _, transposed = target.detail
                written[scales_name(name)] = scales = self._places[target.builder.parts_of(target)[1]]
                outputs[name] = Quantized(
                    format, place.layout, scales.layout, format.block, transposed, output.value.dtype
                )
        offsets, index = (places[name].layout if name in places else None for name in (OFFSETS, INDEX))
        layouts = {name: place.layout for name, place in inputs.items()}
        gemm = describe(operands, products, layouts, outputs, epilogue, offsets=offsets, index=index)
        lists, list_key, slots = [product.detail for product in kernel.products], None, self._script.slots
        if lists and all(lists) and self._can_list(gemm):
            numbers = tuple(slot if slots[slot] is None else repr(slots[slot]) for slot in scalars)
            list_key = repr(lists), gemm.list_kind, numbers
        starts = {name: place.start for name, place in (places | inputs | written).items()}
        coded = tuple(output.target for output in self._outputs[kernel] if output.target.kind == "quantized")
        self._script.steps.append(
            KernelStep(gemm, (starts,), tuple(scalars), tuple(starts[name] for name in written), coded, list_key)
        )
