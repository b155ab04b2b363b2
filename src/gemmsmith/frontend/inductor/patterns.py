"""Finds, in Inductor's graphs, the nodes behind the patterns that lowering fuses.

The lowering passes recognise each pattern, on the lifted graph. A wrong answer here can cost speed but no correctness,
since a region's program computes its nodes whatever they are.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import fx

from gemmsmith.frontend.inductor import graphs
from gemmsmith.frontend.inductor.graphs import name_of, tensor_arguments, value_of
from gemmsmith.frontend.inductor.lifting import LiftedGraph
from gemmsmith.ir.program import Node, ancestors
from gemmsmith.passes.norms import can_fold, in_dtype, row_scaled, without_casts
from gemmsmith.passes.patterns import latest_products
from gemmsmith.passes.rotations import rotated
from gemmsmith.passes.sums import can_be_summed

_MOST_NODES = 64  # Of one pattern.
_BEFORE_A_SUM = ("add", "getitem", graphs.CAST)


class Norm(NamedTuple):
    source: fx.Node
    nodes: list[fx.Node]  # From after the source to the products' operands.
    sums: list[fx.Node]
    products: list[fx.Node]  # All that read it.


class Rotation(NamedTuple):
    source: fx.Node
    nodes: list[fx.Node]
    tables: list[fx.Node]  # And any gain.


class Patterns:
    def __init__(self, lifted: LiftedGraph) -> None:
        self._lifted = lifted
        values = [part for value in lifted.values.values() for part in (value if isinstance(value, list) else [value])]
        self._latest = latest_products(ancestors(values), {})
        self._rotations: dict[fx.Node, Rotation | None] = {}

    def _product_in(self, node: fx.Node) -> Node | None:
        """Returns the one dense product that a node of the graph computes, if it has no other."""
        result = self._value(node)
        while result.operation != "product":
            if not (result.is_pointwise or result.operation == "reshape") or not result.arguments:
                return None
            result = max(result.arguments, key=self._latest.__getitem__)
        given = {self._lifted.values[argument] for argument in tensor_arguments(node)}
        a = result.arguments[0]
        return result if a in given or a.before_reshape in given else None

    def left_operand(self, node: fx.Node) -> Node | None:
        return product.arguments[0] if (product := self._product_in(node)) else None

    def has_open_epilogue(self, result: fx.Node) -> bool:
        """Whether one of our own calls gives this result straight from an epilogue."""
        value = self._lifted.values[result].before_reshape
        return bool(value.operation == "product" or (value.is_pointwise and self._latest[value] >= 0))

    def norm_before(self, node: fx.Node, ignored: Collection[fx.Node] = ()) -> Norm | None:
        """Returns the norm that makes a product's left operand, if only products that can fold it read it."""
        product = self._product_in(node)
        if not product or len(product.arguments) > 2:
            return None
        if not (found := row_scaled(product.arguments[0])) or len(found.sums) > 1 or not can_fold(product, found):
            return None
        squares = without_casts(found.sums[0].arguments[0])
        source = in_dtype(squares.arguments[0] if squares.operation == "mul" else squares, found.value.dtype)
        operands = [operand for operand in tensor_arguments(node) if self._value(graphs.viewed(operand)) is found.value]
        if not operands or not source or not (between := self._between(operands[0], source)):
            return None
        start, nodes = between
        products = [reader for reader in graphs.readers(graphs.viewed(operands[0])) if reader not in ignored]
        if not all(
            graphs.is_product(reader) and self._lifted.has(reader) and self._folds(reader, found.value)
            for reader in products
        ):
            return None
        return Norm(start, nodes, [inner for inner in nodes if name_of(inner) in graphs.REDUCTIONS], products)

    def _folds(self, node: fx.Node, normed: Node) -> bool:
        a = self.left_operand(node)
        return a is not None and normed in (a, a.before_reshape)

    def _value(self, node: fx.Node) -> Node:
        value = self._lifted.values[node]
        return value[0] if isinstance(value, list) else value  # type: ignore[no-any-return]

    def _between(self, end: fx.Node, source: Node) -> tuple[fx.Node, list[fx.Node]] | None:
        """Returns the source that a pattern's last node follows from, and the nodes that depend on it on the way."""
        depends: dict[fx.Node, bool] = {}
        sources = []

        def visit(node: fx.Node, budget: int) -> bool:
            if node not in depends:
                depends[node] = False
                if self._lifted.values.get(node) is source:
                    sources.append(node)
                    depends[node] = True
                elif budget and self._lifted.has(node) and not graphs.is_product(node):
                    depends[node] = any([visit(argument, budget - 1) for argument in tensor_arguments(node)])  # noqa: C419
            return depends[node]

        if not visit(end, _MOST_NODES // 2) or len(sources) != 1:
            return None
        return sources[0], [node for node, is_inside in depends.items() if is_inside and node is not sources[0]]

    def rotation_at(self, node: fx.Node) -> Rotation | None:
        if node not in self._rotations:
            self._rotations[node] = self._find_rotation(node)
        return self._rotations[node]

    def _find_rotation(self, node: fx.Node) -> Rotation | None:
        value = self._lifted.values[node]
        if isinstance(value, list) or not (found := rotated(value, self._latest.__getitem__)):
            return None
        if not (between := self._between(node, found.source)):
            return None
        (start, nodes), leaves, tables = between, set(found.leaves[1:]), []
        waiting = [read for inner in nodes for read in tensor_arguments(inner) if read not in (*nodes, start)]
        while waiting:  # Slices, signs and casts of the tables belong to the pattern too.
            if self._value(other := waiting.pop()) in leaves and not isinstance(value_of(other), list):
                tables.append(other)
            elif not self._lifted.has(other) or graphs.is_product(other) or len(nodes) > _MOST_NODES:
                return None
            else:
                nodes.append(other)
                waiting += tensor_arguments(other)
        return Rotation(start, nodes, tables)

    def is_store_into_a_cache(self, node: fx.Node) -> bool:
        """Whether it puts heads into an argument of the graph, which nothing reads as it was before."""
        if (
            name_of(node) != "index_put"
            or self._lifted.values[node].attribute not in (1, 2)
            or value_of(node).ndim != 4
        ):
            return False
        cache, *_ = tensor_arguments(node)
        others = [user for user in cache.users if user is not node and name_of(user) != "sym_size"]
        return cache.op == "placeholder" and [(name_of(user), *user.args) for user in others] == [
            ("copy_", cache, node)
        ]

    def joins_halves(self, node: fx.Node) -> bool:
        """Whether it joins two equal runs of columns, as the gradient of a gate over one weight does."""
        if name_of(node) != "cat" or (value := self._lifted.values[node]).operation != "assemble":
            return False
        first, *others = value.attribute
        return len(others) == 1 and first.dimension == value.ndim - 1 and bool(first.stop * 2 == value.shape[-1])

    def is_a_bias_gradient(self, node: fx.Node) -> bool:
        """Whether it sums the rows of a value that is stored anyway."""
        if name_of(node) != "sum":
            return False
        total = self._lifted.values[node].before_reshape
        is_over_rows = total.operation == "reduce" and total.attribute.dimensions == tuple(range(total.ndim - 1))
        return is_over_rows and graphs.is_read_from_memory(graphs.viewed(tensor_arguments(node)[0]))


def sums_of_products(
    graph: fx.Graph, lifted: LiftedGraph, may_wait: Callable[[fx.Node], bool]
) -> tuple[set[fx.Node], set[fx.Node]]:
    """Returns the products that are only added to a later one, with the nodes on the way, and those later ones."""
    paths: dict[fx.Node, list[fx.Node]] = {}  # From the last product in a value to that value.
    early, last = set[fx.Node](), set[fx.Node]()
    for node in graph.nodes:
        name, arguments = name_of(node), tensor_arguments(node)
        if graphs.is_barrier(node):
            paths.clear()
        elif graphs.is_product(node):
            if may_wait(node) and _is_one_term(node, lifted):
                paths[node] = [node]
        elif lifted.has(node) and (name in _BEFORE_A_SUM or graphs.is_reshape(node) or is_scaling(node)):
            if name == "add":
                arguments = [term for term in arguments if lifted.values[term].shape == lifted.values[node].shape]
            if found := sorted(paths[term] for term in arguments if term in paths and len(term.users) == 1):
                early.update(*found[:-1])
                last.update(found[-1][: len(found) > 1])
                paths[node] = [*found[-1], node]
    return early, last


def _is_one_term(product: fx.Node, lifted: LiftedGraph) -> bool:
    """Whether it is one product that can share an accumulator, with nothing but a bias after it."""
    lifted_values = lifted.values[product]
    value, *others = lifted_values if isinstance(lifted_values, list) else [lifted_values]
    while value.operation in ("add", "copy", "reshape", "contiguous"):
        value = value.arguments[0]
    return not others and can_be_summed(value)


def is_scaling(node: fx.Node) -> bool:
    return name_of(node) == "mul" and isinstance(node.args[1], int | float)
