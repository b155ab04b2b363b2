"""Makes a region's program, and puts one call of it into the graph in place of the region."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gemmsmith import internals
from gemmsmith.frontend.inductor import graphs
from gemmsmith.frontend.inductor.graphs import added, name_of, value_of
from gemmsmith.frontend.inductor.hints import hint, memory_order, stand_in
from gemmsmith.frontend.inductor.lifting import Lifter, Unliftable, fold_size
from gemmsmith.frontend.inductor.regions import Region
from gemmsmith.frontend.operator import program_of, text_of
from gemmsmith.ir.program import Program
from gemmsmith.planning.gpus import Gpu


class Call(NamedTuple):
    """A program with stand-ins for its arguments, at the sizes that are being compiled."""

    program: Program
    tensors: list[Tensor]
    sizes: list[int]
    gpu: Gpu
    absorbed: tuple[str, ...]  # The names of the graph's operations that it does, views aside.


def call_in(node: fx.Node, gpu: Gpu) -> Call:
    """Describes a call of ours that the graph already holds."""
    arguments: Any = fx.map_arg(node.args, value_of)
    text, tensors, sizes, _ = arguments
    return Call(program_of(text), [*map(stand_in, tensors)], [*map(hint, sizes)], gpu, (graphs.OURS,))


class Sizes:
    """Gives the nodes that compute a symbolic size, from the graph's arguments and from what a region reads."""

    def __init__(self, graph: fx.Graph, inputs: Sequence[fx.Node]) -> None:
        self._graph, self._givers = graph, dict[Any, tuple[fx.Node, int | None]]()
        for node in (*inputs, *graph.find_nodes(op="placeholder")):
            if isinstance(value := value_of(node), torch.SymInt):
                self._givers[internals.size_expression(value)] = node, None
            for dimension, size in enumerate(value.shape if isinstance(value, Tensor) else ()):
                self._givers.setdefault(internals.size_expression(size), (node, dimension))

    def check(self, size: Any) -> None:
        if fold_size(internals.size_expression(size), self._givers.get, lambda *parts: parts) is None:
            raise Unliftable("no argument gives one of its sizes")

    def node_for(self, size: Any) -> Any:
        def given(expression: Any) -> fx.Node | None:
            node, dimension = self._givers.get(expression, (None, None))
            return node if dimension is None else added(self._graph, torch.ops.aten.sym_size.int, node, dimension)

        def apply(operation: str, *parts: Any) -> fx.Node:
            return added(self._graph, getattr(operator, operation), *parts)

        return fold_size(internals.size_expression(size), given, apply)


class Replacement:
    """A region's program. Its outputs lie in memory as the graph's values do, so that nothing after them changes."""

    def __init__(self, region: Region, order: Mapping[fx.Node, int], batch_invariant: bool) -> None:
        self._region, lifter = region, Lifter()
        self._inputs = sorted(region.inputs, key=order.__getitem__)
        self._members = sorted(region.members, key=order.__getitem__)
        for node in self._inputs:
            lifter.take_as_input(node)
        for node in self._members:
            lifter.lift(node)
        self._writes = any(name_of(node) == "index_put" for node in region.outputs)
        self._orders = [memory_order(value_of(node)) for node in region.outputs]
        self._fresh: dict[int, Tensor] = {}  # By its place among the inputs, each tensor that is made to be written.
        outputs = [self._output(lifter, *pair) for pair in zip(region.outputs, self._orders, strict=True)]
        self.program = lifter.program(outputs, name="compiled", batch_invariant=batch_invariant)
        self._sizes = [lifter.symbols[name] for name in self.program.sizes]
        self._givers = Sizes(region.outputs[0].graph, self._inputs)
        for size in (*self._sizes, *(size for tensor in self._fresh.values() for size in tensor.shape)):
            self._givers.check(size)

    def _output(self, lifter: Lifter, node: fx.Node, order: list[int]) -> Any:
        if name_of(node) == "index_put":
            return lifter.values[node]
        value = lifter.permute(lifter.values[node], order)
        if not self._writes:
            return lifter.contiguous(value)
        # PyTorch can functionalise an operator that writes only if it returns no list, so all its results are written.
        self._fresh[len(lifter.inputs)] = _dense_like(value_of(node), order)
        return lifter.store(value, lifter.input(f"t{len(lifter.inputs)}", value.shape, value.dtype))

    def call_for(self, gpu: Gpu) -> Call:
        tensors = [stand_in(tensor) for tensor in (*map(value_of, self._inputs), *self._fresh.values())]
        names = [
            name_of(node) for node in self._members if not (graphs.is_view(node) or node.target is operator.getitem)
        ]
        absorbed = tuple(dict.fromkeys("cast" if name == graphs.CAST else name for name in names))
        return Call(self.program, tensors, [*map(hint, self._sizes)], gpu, absorbed)

    def insert(self, replaced: dict[fx.Node, fx.Node]) -> None:
        """Puts the call into the graph.

        `replaced` has what earlier calls give in place of their outputs, and gets this one's.
        """
        region, first = self._region, self._region.products[0]
        graph, inputs = first.graph, [replaced.get(node, node) for node in self._inputs]
        _move_before(inputs, first)
        givers = Sizes(graph, inputs)
        with graph.inserting_before(first), value_of(region.outputs[0]).fake_mode:
            sizes = [givers.node_for(size) for size in self._sizes]
            call = (self._writing_call if self._writes else self._call)(graph, inputs, sizes, givers)
            for index, (node, order) in enumerate(zip(region.outputs, self._orders, strict=True)):
                result = added(graph, operator.getitem, call, index + self._writes)
                if order != sorted(order) and name_of(node) != "index_put":
                    result = added(graph, torch.ops.aten.permute.default, result, [*map(order.index, sorted(order))])
                result.meta["val"] = value_of(node)  # Inductor knows a value's views by their fake memory.
                node.replace_all_uses_with(replaced.setdefault(node, result))

    def _call(self, graph: fx.Graph, inputs: list[fx.Node], sizes: list[Any], _: Sizes) -> fx.Node:
        call = graph.call_function(torch.ops.gemmsmith.run.default, (text_of(self.program), inputs, sizes, []))
        pairs = zip(self._region.outputs, self._orders, strict=True)
        call.meta["val"] = [_dense_like(value_of(node), order) for node, order in pairs]
        call.meta["eager_input_vals"] = fx.map_arg(call.args, value_of), {}  # Inductor then keeps these strides.
        return call

    def _writing_call(self, graph: fx.Graph, inputs: list[fx.Node], sizes: list[Any], givers: Sizes) -> fx.Node:
        empty = torch.ops.aten.empty.memory_format
        inputs = inputs + [
            added(graph, empty, [*map(givers.node_for, tensor.shape)], dtype=tensor.dtype, device=tensor.device)
            for tensor in self._fresh.values()
        ]
        outs = [inputs[index] for index in self.program.written]
        read = [node for index, node in enumerate(inputs) if index not in self.program.written]
        arguments = {"program": text_of(self.program), "tensors": read, "sizes": sizes, "numbers": []}
        call: fx.Node = internals.as_functional(graph, torch.ops.gemmsmith.run_into.default, "outs", outs, **arguments)
        call.meta["val"] = None, *(torch.empty_like(value_of(out)) for out in outs)
        return call


def _dense_like(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.new_empty([tensor.shape[index] for index in order])


def _move_before(nodes: Sequence[fx.Node], place: fx.Node) -> None:
    """Moves those of the nodes that stand later, with whatever they need."""
    late, waiting = set[fx.Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in late and node > place:
            late.add(node)
            waiting += node.all_input_nodes
    for node in sorted(late):
        place.prepend(node)
