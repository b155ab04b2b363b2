"""A pass of `gs.compile`: a gather before a product, or a reduce-scatter after one, becomes one of our operators.

DTensor's collectives work on the first dimension, so views and a shuffle of rows may stand between them and the
product. A product treats all rows alike, and so those steps move to its other side.

Each rank compiles alone, and the operators make other transfers than the collectives that they replace. So the pass
keeps to groups whose ranks must have the same graph.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from gemmsmith.distributed.link import Options
from gemmsmith.distributed.operators import Call
from gemmsmith.frontend.inductor import graphs
from gemmsmith.frontend.inductor.graphs import name_of, value_of
from gemmsmith.frontend.inductor.hints import hint
from gemmsmith.frontend.sharded import is_dtensor

_GATHER, _SCATTER, _WAIT = (
    f"_c10d_functional.{name}" for name in ("all_gather_into_tensor", "reduce_scatter_tensor", "wait_tensor")
)
_aten = torch.ops.aten


class Overlap(NamedTuple):
    """The pass for one of Dynamo's graphs. Its `repr` is a part of the key in Inductor's cache."""

    groups: tuple[str, ...]
    symmetric_memory: bool

    @staticmethod
    def of(graph: Graph, symmetric_memory: bool) -> "Overlap":
        """Takes the groups over which two DTensors are multiplied, unless some DTensor's shards differ in size."""
        values = {node: value for node in graph.nodes if is_dtensor(value := node.meta.get("example_value"))}
        meshes = [value.device_mesh for node, value in values.items() if _is_product(node)]
        names = {mesh.get_group(axis).group_name for mesh in meshes for axis in range(mesh.ndim)}
        return Overlap(tuple(sorted(names)) if all(map(_is_even, values.values())) else (), symmetric_memory)

    def __call__(self, graph: Graph, is_ours: Callable[[Node], bool]) -> None:
        """Rewrites the graph in place. `is_ours` says whether a product would run on our kernels anyway."""
        for node in list(graph.nodes) if self.groups else ():
            if name_of(node) in ("mm", "addmm") and node.users and _can_overlap(node) and is_ours(node):
                _gather_in(node, self)
            elif name_of(node) == _SCATTER and node.args[3] in self.groups:
                _scatter_in(node, is_ours, self.symmetric_memory)


def _is_product(node: Node) -> bool:
    return getattr(node.target, "__name__", node.target) in ("linear", "matmul", "mm", "addmm")


def _is_even(tensor: Any) -> bool:
    shards = [
        (one.dim, tensor.device_mesh.size(axis)) for axis, one in enumerate(tensor.placements) if hasattr(one, "dim")
    ]
    counts = [math.prod(count for dimension, count in shards if dimension == at) for at in range(tensor.ndim)]
    return all(hint(size) % count == 0 for size, count in zip(tensor.shape, counts, strict=True))


def _can_overlap(product: Node) -> bool:
    b = value_of(graphs.operands_of(product)[1])
    has_bias = name_of(product) == "addmm"
    is_plain = not has_bias or (not product.kwargs and value_of(product.args[0]).shape == b.shape[1:])
    is_static = all(type(size) is int for size in b.shape)
    return is_plain and is_static and len(product.args) == 2 + has_bias and b.is_floating_point()


def _source_of_rows(node: Node) -> tuple[Node, list[Node]]:
    """Follows back the steps that only reshape or shuffle whole rows. Returns their source, and them in order."""
    steps: list[Node] = []
    while source := _rearranged(node):
        node, steps = source, [node, *steps]
    return node, steps


def _rearranged(node: Node) -> Any:
    """Returns the tensor of whose rows this node is a reshape, or the slices joined another way."""
    source: Any = node.args[0] if node.args else None
    if name_of(node) == "cat":
        split = source[0].args[0] if name_of(source[0]) == "getitem" else None
        if split is None or name_of(split) != "split":
            return None
        slices = [("getitem", split, at) for at in range(len(value_of(split)))]
        in_order = [(name_of(one), *one.args) for one in source] == slices
        source, rank = split.args[0], value_of(node).ndim
        if not in_order or rank - 1 in (_dimension(split, 2) % rank, _dimension(node, 1) % rank):
            return None
    elif name_of(node) not in ("view", "reshape", "_unsafe_view") or not graphs.is_reshape(node):
        return None
    widths = [value_of(one).shape[-1] if value_of(one).ndim > 1 else None for one in (source, node)]
    return source if type(widths[0]) is type(widths[1]) is int and widths[0] == widths[1] else None


def _dimension(node: Node, place: int) -> int:
    dimension: Any = node.args[place] if len(node.args) > place else node.kwargs.get("dim", 0)
    return int(dimension)


def _replayed(add: Callable[..., Node], steps: Sequence[Node], rows: Node) -> Node:
    """Applies the steps to rows of another width."""
    for step in steps:
        given: Any = step.args
        if name_of(step) != "cat":
            rows = add(_aten.reshape.default, rows, [*given[1][:-1], value_of(rows).shape[-1]])
            continue
        split = given[0][0].args[0]
        slices = add(split.target, rows, split.args[1], _dimension(split, 2))
        rows = add(step.target, [add(one.target, slices, one.args[1]) for one in given[0]], _dimension(step, 1))
    return rows


def _reshaped(add: Callable[..., Node], matrix: Node, like: Node) -> Node:
    """Gives a matrix the middle sizes of `like`."""
    shape = value_of(like).shape
    middle = [size if type(size) is int else add(_aten.sym_size.int, like, at) for at, size in enumerate(shape)][1:-1]
    return add(_aten.reshape.default, matrix, [-1, *middle, value_of(matrix).shape[-1]])


def _arguments(add: Callable[..., Node], a: Node, product: Node, collective: Node, options: Options, keep: bool) -> Any:
    b, (ranks, group) = graphs.operands_of(product)[1], collective.args[-2:]
    bias = product.args[0] if name_of(product) == "addmm" else None
    (depth, columns), dtype = value_of(b).shape, value_of(b).dtype
    call = Call(str(group), int(ranks), options, dtype, dtype, keep)  # type: ignore[arg-type]
    return add(_aten.reshape.default, a, [-1, depth]), None, b, None, None, bias, depth, columns, 1.0, call.text


def _gather_in(product: Node, overlap: Overlap) -> None:
    wait, steps = _source_of_rows(graphs.operands_of(product)[0])
    gather: Any = wait.args[0] if name_of(wait) == _WAIT else None
    if gather is None or name_of(gather) != _GATHER or len(gather.users) > 1 or gather.args[2] not in overlap.groups:
        return
    early = _readers_before(wait, product)
    if early is None:
        return
    shard = gather.args[0]
    keep = any(user is not product for user in _final_readers(wait, _with_slices(steps)))
    with graphs.adding_for(product) as add:
        arguments = _arguments(add, shard, product, gather, Options(None, None, False, overlap.symmetric_memory), keep)
        results = add(torch.ops.gemmsmith.all_gather_matmul.default, *arguments)
        result, gathered = (add(operator.getitem, results, at) for at in (0, 1))
        if keep:
            wait.replace_all_uses_with(_reshaped(add, gathered, shard))
        for node in early:
            product.prepend(node)
        product.replace_all_uses_with(_replayed(add, steps, _reshaped(add, result, shard)))
    _erase_unused([product, *reversed(early), wait, gather])


def _readers_before(value: Node, product: Node) -> list[Node] | None:
    """Lists what depends on the value and precedes the product, or returns None if those cannot wait for it."""
    found, node = {value: None}, value.next
    while node is not product:
        is_reader = any(argument in found for argument in node.all_input_nodes)
        is_collective = name_of(node).startswith("_c10d_functional.")
        if graphs.is_barrier(node) and (is_reader or not is_collective):
            return None
        found |= {node: None} if is_reader else {}
        node = node.next
    others = [argument for at, argument in enumerate(product.args) if at != len(product.args) - 2]
    return None if any(argument in found for argument in others) else list(found)[1:]


def _with_slices(steps: Sequence[Node]) -> set[Node]:
    slices = [one for step in steps if name_of(step) == "cat" for one in step.all_input_nodes]
    return {*steps, *slices, *(one.all_input_nodes[0] for one in slices)}


def _final_readers(value: Node, between: set[Node]) -> list[Node]:
    return [user for node in (value, *between) for user in node.users if user not in between]


def _scatter_in(scatter: Node, is_ours: Callable[[Node], bool], symmetric_memory: bool) -> None:
    whole: Any = scatter.args[0]
    (product, steps), waits = _source_of_rows(whole), list(scatter.users)
    is_sum = scatter.args[1] == "sum" and [*map(name_of, waits)] == [_WAIT]
    if not (is_sum and name_of(product) == "mm" and _can_overlap(product) and is_ours(product)):
        return
    between = _with_slices(steps)
    if _final_readers(product, between) != [scatter] or _writes_between(product, scatter):
        return
    # The graph would have sent sums in the product's dtype too.
    options = Options(None, None, False, symmetric_memory, value_of(product).dtype)
    with graphs.adding_for(scatter) as add:
        a = _replayed(add, steps, graphs.operands_of(product)[0])
        arguments = _arguments(add, a, product, scatter, options, False)
        result = add(torch.ops.gemmsmith.matmul_reduce_scatter.default, *arguments)
        waits[0].replace_all_uses_with(_reshaped(add, result, a))
    order = {node: place for place, node in enumerate(product.graph.nodes)}
    _erase_unused([waits[0], scatter, *sorted(between, key=order.__getitem__, reverse=True), product])


def _writes_between(first: Node, last: Node) -> bool:
    while (first := first.next) is not last:
        if graphs.is_barrier(first) and not name_of(first).startswith("_c10d_functional."):
            return True
    return False


def _erase_unused(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if not node.users:
            node.graph.erase_node(node)
