"""Turns a program and its inputs' layouts into steps: kernels, and the memory and views between them."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import torch

from gemmsmith.ir.epilogue import Graph, GraphBuilder
from gemmsmith.ir.gemm import INDEX, OFFSETS, Gemm, Product, scales_name
from gemmsmith.ir.kernels import Combine, Dequantize, HeadForm, Quantize, Route
from gemmsmith.ir.layout import VECTOR_BYTES, PartialReduction, Strided
from gemmsmith.ir.program import PRODUCTS, VIEWS, WRITES, Node, Program, ancestors, unfusable, viewed
from gemmsmith.ir.recursion import each, recurse
from gemmsmith.passes import finishing, layouts, quantizing
from gemmsmith.passes.describe import Quantized, describe
from gemmsmith.passes.joining import with_launches_joined, with_lists_joined
from gemmsmith.passes.operands import Operands, operands_of, scales_as_input, scales_for_the_epilogue
from gemmsmith.passes.partition import Kernel, Partition
from gemmsmith.passes.printing import Printed, printed
from gemmsmith.passes.steps import HostScalar, Launch, Place, Script, Step, without_unused
from gemmsmith.passes.sums import with_products_summed
from gemmsmith.passes.views import at_sizes

# The most that one epilogue may have: in a user's function, and in any other program. The second leaves room for the
# gradients of the first. A tensor takes about 180 bytes of a kernel's 32 KiB of arguments.
EPILOGUE_LIMITS = {"input tensors": (64, 82), "output tensors": (16, 66), "numbers": (256, 768)}

_LABELS = {"spread": "a bias for each row", "conjugate": "conjugation"}

Placing = Generator[Node, Any, Any]


class Choices(NamedTuple):
    """What lowering depends on besides the program and its inputs."""

    apart: frozenset[int] = frozenset()  # The "quantize" nodes that get a pass of their own, as a Launch names them.
    own_memory: bool = False  # Whether outputs share none, and have the strides that the operator promises.
    stores_directly: bool = True  # Otherwise a result is copied into `out` when every kernel has run.
    sums_products: bool = True  # Whether products that are added share an accumulator.


class Lowered(NamedTuple):
    steps: list[Step]
    inputs: int  # How many of the first slots they take.
    outputs: list[int]
    printed: Printed

    @staticmethod
    def of(steps: list[Step], inputs: int, outputs: list[int]) -> "Lowered":
        return Lowered(steps, inputs, outputs, printed(steps, inputs, outputs))

    def joined(self, can_list: Callable[[Gemm], bool], can_join: Callable[[Gemm], bool]) -> "Lowered":
        """Makes one launch of several, as far as the back end takes them so."""
        steps = with_launches_joined(with_lists_joined(self.steps, can_list), self.outputs, can_join)
        return self if steps is self.steps else Lowered.of(steps, self.inputs, self.outputs)


class _Output(NamedTuple):
    node: Node
    target: Node  # The node itself, or what a kernel can make of it as it stores it.


def lower(program: Program, inputs: Sequence[Strided | None], sizes: Sequence[int], choices: Choices) -> Lowered:
    """Returns the steps of a program for inputs of these layouts. An input that is a HostScalar has None.

    Nothing is joined yet, so each member of a list is a launch of its own.
    """
    shapes = [layout.shape if layout else () for layout in inputs]
    contiguous = [at in program.written and layouts.is_contiguous(layout) for at, layout in enumerate(inputs)]  # type: ignore[arg-type]
    sized = at_sizes(program, shapes, program.size_values(shapes, sizes), contiguous)
    sized = with_products_summed(sized) if choices.sums_products else sized
    outputs = zip(program.outputs, sized.outputs, strict=True)
    promised = [layouts.promised_strides(given, node.shape) for given, node in outputs] if choices.own_memory else None
    return _Lowering(sized, inputs, choices).lowered(promised)


def _partial_reduction(reduced: Node, kernel: Kernel) -> PartialReduction | None:
    """Says what part of a "reduce" node the kernel's epilogue can do, if any."""
    dimensions, rank = reduced.attribute.dimensions, reduced.ndim
    if reduced.arguments[0].dtype.itemsize > 4 or not {rank - 1, rank - 2} & set(dimensions):
        return None
    if kernel.row_offsets and rank - 1 not in dimensions:  # A group may start inside the rows of one partial result.
        return None
    return PartialReduction(reduced.attribute.step, rank - 1 not in dimensions)


class _Lowering:
    def __init__(self, program: Program, inputs: Sequence[Strided | None], choices: Choices) -> None:
        self._program, self._choices, self._script = program, choices, Script(len(inputs))
        given = list(enumerate(zip(program.inputs, inputs, strict=True)))
        self._host_scalars = {node: HostScalar(slot) for slot, (node, layout) in given if not layout}
        self._places: dict[Node, Any] = {
            node: Place(slot, layout, slot, slot) for slot, (node, layout) in given if layout
        }
        self._layout = layouts.Layouts(program, inputs)
        self._written: dict[_Output, Place] = {}
        if 0 < program.must_fuse < len(program.outputs):  # What is saved for the gradients may have kernels of its own.
            results = program.outputs[: program.must_fuse]
            Partition(ancestors(results), results, self._alike, strict=True)
        strict = program.must_fuse == len(program.outputs)
        self._partition = Partition(program.nodes, program.outputs, self._alike, strict)

    def lowered(self, promised: Sequence[Sequence[int]] | None) -> Lowered:
        for kernel, outputs in self._kernel_outputs().items():
            self._emit(kernel, outputs)
        places = [self._place(output) for output in self._program.outputs]
        slots = self._output_slots(places, promised)
        return Lowered.of(without_unused(self._script.steps, slots), len(self._program.inputs), slots)

    def _output_slots(self, places: list[Place], promised: Sequence[Sequence[int]] | None) -> list[int]:
        """Returns the outputs' slots. With `promised` strides, it copies any that lacks them or shares memory."""
        script, program = self._script, self._program
        owners = dict.fromkeys(range(len(program.inputs)), 2)  # How many outputs show each allocation.
        for index, (node, place) in enumerate(zip(program.outputs, places, strict=True)):
            owners[place.root] = owners.get(place.root, 0) + 1
            if promised and node.operation not in WRITES:
                is_own = owners[place.root] == 1 and place.start == place.root
                if not (is_own and layouts.has_strides(place.layout, promised[index])):
                    layout = Strided(node.shape, tuple(promised[index]), node.dtype, VECTOR_BYTES)
                    places[index] = script.copy(script.allocate(layout, layouts.scales_format(node)), place)
        # Autograd forbids changing a view that a custom function made. That is needed only where two share memory.
        return [
            script.call("detach", place.layout, [place], None).slot
            if place.slot != place.root and owners.get(place.root) == 1
            else place.slot
            for place in places
        ]

    def _alike(self, first: Node, second: Node) -> bool:
        if first.is_quantized or second.is_quantized:
            same = (first.operation, first.attribute) == (second.operation, second.attribute)
            return same and all(map(self._alike, first.arguments, second.arguments))
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        return self._layout(first).broadcast_strides(first.ndim) == self._layout(second).broadcast_strides(first.ndim)

    def _kernel_outputs(self) -> dict[Kernel, dict[_Output, None]]:
        """Finds what each kernel stores: whatever is used outside it."""
        home, writer = self._partition.home, self._partition.writer
        wanted = [_Output(output, output) for output in self._program.outputs]
        by_halves = [node for node in self._program.nodes if self._is_made_by_halves(node)]
        wanted += [_Output(half, node) for node in by_halves for half in quantizing.halves_of(node)]
        read = {argument for node in self._program.nodes if node not in by_halves for argument in node.arguments}
        never_whole = {node.arguments[0] for node in by_halves}.difference(read, self._program.outputs)
        for node in self._program.nodes:
            for argument in () if node in never_whole else node.arguments:
                if kernel := writer.get(argument):
                    if self._is_made_as_it_is_stored(node, kernel):
                        wanted.append(_Output(argument, node))
                    elif not node.is_pointwise or (argument in home and kernel is not home.get(node)):
                        wanted.append(_Output(argument, argument))
        outputs: dict[Kernel, dict[_Output, None]] = {kernel: {} for kernel in self._partition.kernels}
        for output in wanted:
            if output.node in writer:
                outputs[writer[output.node]][output] = None
        return outputs

    def _is_made_as_it_is_stored(self, node: Node, kernel: Kernel) -> bool:
        if node.operation == "quantize":
            return node.position not in self._choices.apart and quantizing.tile_can_quantize(node, kernel)
        return node.operation in ("reduce", "assemble") or (node.operation == "store" and self._choices.stores_directly)

    def _is_made_by_halves(self, node: Node) -> bool:
        kernels = {self._partition.writer.get(half) for half in quantizing.halves_of(node)}
        return len(kernels) == 1 and any(kernel and self._is_made_as_it_is_stored(node, kernel) for kernel in kernels)

    # Nodes that no kernel computes.

    def _place(self, node: Node) -> Any:
        """Returns where a node is, or a list of places if it has parts. The steps that put it there come first."""
        return recurse(self._placing, node, self._places)

    def _placing(self, node: Node) -> Placing:
        script, operation, layout = self._script, node.operation, self._layout(node)
        if operation == "assemble":
            return (yield from self._assembling(node))
        if place := self._written.get(_Output(node, node)):
            return place
        if operation == "input":
            return script.call("to_device", layout, [Place(self._host_scalars[node].slot, layout, 0, 0)], "fill")
        if operation == "quantize" and (together := self._read_together(node)):
            yield from self._quantizing_columns(together)
            return self._places[node]
        if operation in ("route", "combine", "quantize"):
            return (yield from self._launching(node))
        if operation == "dequantize":
            return self._dequantized(node, (yield from each(node.arguments)))
        if operation == "rotary":
            return (yield from self._rotating(node, script.allocate(layout)))
        if operation == "contiguous" and _is_permuted_heads(node.arguments[0]):
            (heads,), order = node.arguments[0].arguments, node.arguments[0].attribute
            whole = script.allocate(Strided.fresh(node.shape, node.dtype))
            strides = tuple(whole.layout.strides[order.index(index)] for index in range(4))
            yield from self._rotating(
                heads, script.view(whole, whole.layout._replace(shape=heads.shape, strides=strides), 0)
            )
            return whole
        if operation in WRITES and (yield from self._writing_heads(node)):
            return (yield viewed(node.arguments[1]))
        if operation == "put":
            script.call(
                "put", layout, (yield from each(node.arguments[1::-1] + node.arguments[2:])), "put", node.attribute
            )
            return (yield viewed(node.arguments[1]))
        if operation == "store":
            if _Output(node.arguments[0], node) not in self._written:
                script.copy((yield node.arguments[1]), (yield node.arguments[0]), "copy into out")
            return (yield viewed(node.arguments[1]))
        if operation == "reduce":
            stored = self._written.get(_Output(node.arguments[0], node))
            values = stored or (yield node.arguments[0])
            return finishing.reduced(script, node, values, bool(stored), self._program.batch_invariant)
        arguments = yield from each(node.arguments[:2])
        if operation == "part":
            return arguments[0][node.attribute]
        if operation in VIEWS and (seen := layouts.view_of(node, arguments[0].layout)):
            return script.view(arguments[0], *seen)
        if operation in VIEWS:
            packed = script.allocate(Strided.fresh(node.arguments[0].shape, node.dtype))
            return script.view(script.copy(packed, arguments[0]), layout, 0)
        if node.is_pointwise and layouts.is_alias(node):
            return arguments[0]
        if node.is_pointwise:
            return script.copy(script.allocate(layout), arguments[0], "cast")
        return script.call(operation, layout, arguments, _LABELS.get(operation, operation), layout, node.attribute)

    def _launching(self, node: Node) -> Placing:
        """Places the result of a small kernel."""
        script, sums = self._script, node if node.operation == "combine" else quantizing.quantized_combine(node)
        inputs = yield from each(sums.arguments[::2] if sums else node.arguments)
        if node.operation == "quantize" and node.attribute.transposed:
            inputs = [script.view(inputs[0], inputs[0].layout.transposed, 0)]
        inputs = [script.contiguous(place) for place in inputs]
        first, last = inputs[0].layout, inputs[-1].layout
        if node.operation == "route":
            (tokens, top_k), (experts, multiple) = first.shape, node.attribute
            kernel: Route | Combine | Quantize = Route(tokens, top_k, experts, first.dtype, last.dtype, multiple)
        elif node.operation == "combine":
            kernel = Combine(last.shape[0], last.shape[1], first.shape[1], first.dtype, first.alignment)
        else:
            kernel = quantizing.kernel_for_rows(node, first.alignment, last.shape[1] if sums else None)
        outputs = script.launch(kernel, inputs, self._allocate_outputs(kernel))
        return outputs[0] if node.operation == "combine" else outputs

    def _read_together(self, node: Node) -> list[Node]:
        nodes = self._program.nodes
        waiting = [other for other in nodes if other.operation == "quantize" and other not in self._places]
        return quantizing.read_together(node, self._layout(node.arguments[0]), waiting)

    def _quantizing_columns(self, nodes: list[Node]) -> Placing:
        (value,) = nodes[0].arguments
        values, index = (yield from each(value.arguments[:2])) if value.operation == "gather" else ((yield value), None)
        self._places.update(zip(nodes, quantizing.quantized_columns(self._script, nodes, values, index), strict=True))

    def _rotating(self, value: Node, target: Place, positions: Place | None = None) -> Placing:
        """Has a `Rotary` kernel write `value` into `target`. Unless that is a "rotary" node, it only copies."""
        is_fresh = value.operation == "rotary" and value not in self._places
        places = yield from each(value.arguments if is_fresh else [value])
        form, epsilon = value.attribute if is_fresh else (HeadForm(value.shape[-1]), 0.0)
        return finishing.rotated(self._script, form, epsilon, places, target, positions)

    def _writing_heads(self, write: Node) -> Placing:
        """Has a `Rotary` kernel do a "put", or the "store" of its own result. Returns whether it can."""
        value, out, *indices = write.arguments
        if not self._choices.stores_directly or not (indices or value.operation == "rotary"):
            return False
        target, *positions = yield from each([out, *indices])
        if (indices and write.attribute != 1) or not finishing.takes_heads(value, target, positions):
            return False
        yield from self._rotating(value, target, *positions)
        return True

    def _dequantized(self, node: Node, parts: list[Place]) -> Place:
        script, decoding, (*batch, rows, columns) = self._script, node.attribute, node.shape
        parts = [part if part.layout.layer_strides else script.contiguous(part) for part in parts]
        parts[0] = script.aligned(parts[0])
        shape = (*batch, columns, rows) if decoding.transposed else node.shape
        strides = tuple(part.layout.layer_strides or (0, 0, 0) for part in parts)
        kernel = Dequantize(shape, node.dtype, decoding.row, decoding.block, parts[0].layout.dtype, strides)
        (values,) = script.launch(kernel, parts, self._allocate_outputs(kernel))
        return script.contiguous(script.view(values, values.layout.transposed, 0)) if decoding.transposed else values

    def _allocate_outputs(self, kernel: Route | Combine | Quantize | Dequantize) -> list[Place]:
        formats = {1: kernel.format} if isinstance(kernel, Quantize) else {}
        return [self._script.allocate(layout, formats.get(index)) for index, layout in enumerate(kernel.outputs)]

    def _assembling(self, whole: Node) -> Placing:
        writer = self._partition.writer
        for index, part in enumerate(whole.arguments):
            first = whole.arguments.index(part)  # A kernel stores a node in one place.
            if part not in writer or first != index:
                source = self._part(whole, first) if part in writer else (yield part)
                self._script.copy(self._part(whole, index), source, "copy into a slice")
        return self._whole(whole)

    def _whole(self, whole: Node) -> Place:
        if (key := _Output(whole, whole)) not in self._written:
            layout, script = self._layout(whole), self._script
            covered = len(whole.arguments) > 1
            self._written[key] = (
                script.allocate(layout) if covered else script.call("zeros", layout, (), "zeroing", layout)
            )
        return self._written[key]

    def _part(self, whole: Node, index: int) -> Place:
        """Returns where one argument of an "assemble" goes."""
        place = self._whole(whole)
        return self._script.view(
            place, *layouts.sliced(place.layout, whole.attribute[index], whole.arguments[index].shape)
        )

    # Kernels.

    def _target(self, output: _Output, kernel: Kernel) -> Place:
        node, target = output
        if target is node:
            return self._script.allocate(self._layout(node))
        if target.operation == "assemble":
            return self._part(target, target.arguments.index(node))
        if target.operation == "store":
            return self._place(target.arguments[1])  # type: ignore[no-any-return]
        partial = _partial_reduction(target, kernel)
        shape = partial.shape_for(node.shape) if partial else node.shape
        place = self._script.allocate(Strided.fresh(shape, torch.promote_types(node.dtype, torch.float32)))
        strides = tuple(place.layout.broadcast_strides(len(shape)))
        return place.seen_as(shape=node.shape, strides=strides, partial=partial)

    def _epilogue(self, kernel: Kernel, outputs: Sequence[Node]) -> tuple[Graph, list[Place], list[Any]]:
        """Returns the graph, its inputs and its scalars."""
        home, graph = self._partition.home, GraphBuilder()
        known = {product: graph.leaf("product") for product in kernel.products}
        inputs: list[Place] = []
        leaves: list[int] = []
        scalars: list[Any] = []

        def read(place: Place) -> int:
            """Returns the leaf of an input. Views that lie alike share one, as two slices of a broadcast value do."""
            same = [at for at, other in enumerate(inputs) if (other.start, other.layout) == (place.start, place.layout)]
            if not same:
                inputs.append(place)
                leaves.append(graph.leaf("input"))
            return leaves[same[0] if same else -1]

        def step(node: Node) -> Generator[Node, int, int]:
            if node.operation == "number" or node in self._host_scalars:
                scalars.append(self._host_scalars.get(node, node.attribute))
                return graph.leaf("scalar")
            if node.is_pointwise and home.get(node, kernel) is kernel:
                return graph.apply(node.operation, *(yield from each(node.arguments)))
            if node.operation == "spread" and node.arguments[1] is kernel.row_offsets:
                return read(self._place(node.arguments[0]).seen_as(per_group=True))
            return read(self._place(node))

        for product in kernel.products:
            for side, operand in enumerate(product.arguments[:2]):
                for part in scales_for_the_epilogue(operand, side):
                    scales = read(scales_as_input(part, operand, side, kernel, self._place))
                    known[product] = graph.apply("mul", known[product], scales)
        return graph.finish(*[recurse(step, output, known) for output in outputs]), inputs, scalars

    def _no_operands(self, kernel: Kernel, dtype: torch.dtype) -> Operands:
        """Makes an empty product, in the dtype that chooses the same back end as the program's real ones."""
        dtype = next((node.arguments[0].dtype for node in self._program.nodes if node.operation in PRODUCTS), dtype)
        shapes = {"a": (*kernel.shape[:-1], 0), "b": (0, *kernel.shape[-1:])}
        places = {name: self._script.allocate(Strided.fresh(shape, dtype)) for name, shape in shapes.items()}
        return Operands({name: place.layout for name, place in places.items()}, [Product("a", "b")], places)

    def _emit(self, kernel: Kernel, outputs: dict[_Output, None]) -> None:
        """Adds the launch of a kernel's Gemm, after the steps that its tensors need."""
        nodes = [output.node for output in outputs]
        epilogue, read, scalars = self._epilogue(kernel, nodes)
        for (what, limits), used in zip(EPILOGUE_LIMITS.items(), (read, outputs, scalars), strict=True):
            if len(used) > (most := limits[not self._program.must_fuse]):
                reason = f"one epilogue may have at most {most} {what}, and this has {len(used)}; fuse it in parts"
                raise unfusable(nodes[0].origin or "the gradients", reason)
        if kernel.products:
            operands, products, places = operands_of(kernel, self._program.nodes, self._place, self._script)
        else:
            operands, products, places = self._no_operands(kernel, nodes[0].dtype)
        inputs = {f"input{index}": place for index, place in enumerate(read)}
        stored: dict[str, Any] = {}
        targets: dict[str, Place] = {}
        for number, output in enumerate(outputs):
            name, (node, target) = f"output{number}", output
            if target.operation == "quantize" and target is not node:
                small = quantizing.kernel_for_rows(target)
                self._places[target] = self._places.get(target) or self._allocate_outputs(small)
                codes, scales = quantizing.share_of(self._script, self._places[target], target, node)
                targets[name], targets[scales_name(name)] = codes, scales
                parts = small.format, codes.layout, scales.layout, small.format.block
                stored[name] = Quantized(*parts, target.attribute.transposed, node.dtype)
            else:
                targets[name] = self._written[output] = self._target(output, kernel)
                stored[name] = targets[name].layout
        offsets, index = (places[name].layout if name in places else None for name in (OFFSETS, INDEX))
        given = {name: place.layout for name, place in inputs.items()}
        gemm = describe(
            operands, products, given, stored, epilogue, offsets=offsets, index=index, multiple=kernel.group_multiple
        )
        keys = tuple(product.attribute.list_key for product in kernel.products)
        self._script.steps.append(
            Launch(
                gemm,
                ({name: place.start for name, place in (places | inputs | targets).items()},),
                tuple(place.start for place in targets.values()),
                tuple(scalars),
                tuple(output.target.position for output in outputs if output.target.operation == "quantize"),
                keys if all(keys) else None,
            )
        )


def _is_permuted_heads(node: Node) -> bool:
    return node.operation == "permute" and node.arguments[0].operation == "rotary" and node.attribute[-1] == 3
