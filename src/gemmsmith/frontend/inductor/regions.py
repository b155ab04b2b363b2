"""Finds the regions of a graph: each is some products, with the work that their kernels can take in.

Regions are numbered in the order in which they will run, and a node is *ready* after the last one that it depends on.
A region takes only inputs that are ready before it, so replacing it by one call makes no cycle.
"""

import enum
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import fx

from gemmsmith.frontend.inductor import graphs
from gemmsmith.frontend.inductor.graphs import name_of, tensor_arguments, value_of
from gemmsmith.frontend.inductor.lifting import LiftedGraph
from gemmsmith.frontend.inductor.patterns import Patterns, sums_of_products
from gemmsmith.frontend.inductor.residuals import is_residual
from gemmsmith.ir.gemm import MOST_SEGMENTS
from gemmsmith.ir.program import Node
from gemmsmith.passes.rotations import is_run_of_columns, sliced_for

_MOST_READ = 4  # The tensors from which an epilogue computes one of its arguments again.
_MOST_RECOMPUTED = 32  # And the operations.


class Reach(enum.IntEnum):
    """How much a product's region may take in. It gets less each time that its program turns out to need copies."""

    NOTHING = 0  # It stays with PyTorch.
    ITSELF = 1
    POINTWISE = 2
    ALL = 3


@dataclass(eq=False)
class Region:
    number: int
    reach: Reach
    products: list[fx.Node] = field(default_factory=list)  # It runs where the first stood.
    allowed: set[fx.Node] = field(default_factory=set)  # All that it may compute,
    loaded: set[fx.Node] = field(default_factory=set)  # but for these, which kernels must find in memory.
    members: set[fx.Node] = field(default_factory=set)
    outputs: list[fx.Node] = field(default_factory=list)
    inputs: set[fx.Node] = field(default_factory=set)

    def add_output(self, output: fx.Node) -> None:
        self.outputs.insert(0, output)
        waiting = [output]
        while waiting:
            node = waiting.pop()
            if node in self.allowed and node not in self.loaded and node not in self.members:
                self.members.add(node)
                waiting += tensor_arguments(node)
            elif node not in self.members:
                self.inputs.add(node)


class Carving:
    """Cuts a graph into regions, each within its product's reach.

    `regions` has those that are used, and `stranded` the products that waited for a sum which no region makes.
    """

    def __init__(
        self, graph: fx.Graph, lifted: LiftedGraph, patterns: Patterns, reach: Mapping[fx.Node, Reach]
    ) -> None:
        self._lifted, self._patterns, self._reach = lifted, patterns, reach
        self._numbered: list[Region | None] = []  # A barrier has a number too.
        self._ready: dict[fx.Node, int] = {}
        self._home: dict[fx.Node, Region] = {}
        self._final: set[fx.Node] = set()  # No epilogue goes on from these.
        self._sharers: dict[Node, list[Region]] = {}  # Of each left operand.
        self._joined_projections: set[Node | None] = set()  # Products of which some columns are rotated.
        self._barrier = -1
        self._early, self._summing = sums_of_products(graph, lifted, lambda product: reach.get(product) == Reach.ALL)
        for node in graph.nodes:
            self._visit(node)
        self._choose_outputs(graph)
        self.regions = [region for region in self._numbered if region and region.outputs]
        taken = {node for region in self.regions for node in region.members}
        self.stranded = [node for node in self._early if graphs.is_product(node) and node not in taken]

    def _visit(self, node: fx.Node) -> None:
        ready = max([self._ready[argument] for argument in node.all_input_nodes], default=-1)
        self._ready[node] = ready = -1 if node.op != "call_function" else max(ready, self._barrier)
        if graphs.is_barrier(node):
            self._ready[node] = self._barrier = len(self._numbered)
            self._numbered.append(None)
        elif node in self._early or self._reach.get(node) == Reach.NOTHING:
            pass
        elif graphs.is_product(node):
            self._place_product(node)
        elif ready >= 0 and (region := self._numbered[ready]) and self._lifted.has(node):
            self._place_after(node, region)

    def _settle(self, node: fx.Node, region: Region, is_final: bool = False) -> None:
        self._home[node], self._ready[node] = region, region.number
        region.allowed.add(node)
        if is_final:
            self._final.add(node)

    # Products.

    def _place_product(self, product: fx.Node) -> None:
        reach, left = self._reach[product], self._patterns.left_operand(product)
        may_move = reach == Reach.ALL and product not in self._summing
        sharers = self._sharers.setdefault(left, []) if left and may_move else []
        region = self._behind_its_norm(product) if may_move else None
        if region is None:
            if sharers and sharers[-1].number > self._ready_again(product) and len(sharers) % MOST_SEGMENTS:
                region = sharers[-1]
            else:
                self._numbered.append(region := Region(len(self._numbered), reach))
                sharers.clear()
        sharers.append(region)
        self._add_product(product, region)
        self._settle(product, region)

    def _ready_again(self, product: fx.Node, but_for: Iterable[fx.Node] = ()) -> int:
        """Returns when a product's arguments are ready. Views of them take no time, wherever they stand."""
        bases = (graphs.viewed(argument) for argument in tensor_arguments(product) if argument not in but_for)
        sizes = (argument for argument in product.all_input_nodes if argument not in tensor_arguments(product))
        return max([self._barrier, *(self._ready[node] for node in (*bases, *sizes))])

    def _add_product(self, product: fx.Node, region: Region) -> None:
        region.products.append(product)
        region.allowed.add(product)
        for argument in tensor_arguments(product):
            if argument not in region.allowed:
                self._load(argument, region)

    def _load(self, node: fx.Node, region: Region) -> None:
        views, base = self._views_of(node)
        region.allowed.update(views)
        if self._home.get(base) is not region:
            region.loaded.add(base)

    def _views_of(self, node: fx.Node) -> tuple[list[fx.Node], fx.Node]:
        """Returns the views that a region can take itself, and what they are of."""
        views = []
        while graphs.is_view(node) and self._lifted.has(node):
            if not (graphs.is_reshape(node) or name_of(node) == "permute" or graphs.is_in_memory(node.args[0])):  # type: ignore[arg-type]
                break
            views.append(node)
            (node,) = tensor_arguments(node)
        return views, node

    def _behind_its_norm(self, product: fx.Node) -> Region | None:
        """Returns the region that makes what the product's operand is the norm of, if the product can join it."""
        if not (norm := self._patterns.norm_before(product)) or any(user in self._early for user in norm.products):
            return None
        region = self._home.get(norm.source)
        if not region or region.reach < Reach.ALL or norm.source in self._final or self._barrier > region.number:
            return None
        if not all(map(self._reach.get, norm.products)) or self._ready_again(product, norm.nodes) >= region.number:
            return None
        inside = {*norm.nodes, norm.source}
        others = [read for node in norm.nodes for read in tensor_arguments(node) if read not in inside]
        if any(self._ready[other] >= region.number and self._home.get(other) is not region for other in others):
            return None
        region.allowed.update(norm.nodes)
        for other in others:
            self._take_argument(other, region)
        for total in norm.sums:
            self._settle(total, region, is_final=True)
        return region

    # What follows them.

    def _place_after(self, node: fx.Node, region: Region) -> None:
        arguments, name = tensor_arguments(node), name_of(node)
        inside = [argument for argument in arguments if self._home.get(argument) is region]
        if region.reach == Reach.ALL and self._place_rotation(node, region):
            return
        if not inside or any(self._ready[read] == region.number and read not in inside for read in arguments):
            return
        if node.target is operator.getitem and graphs.is_product(inside[0]):
            return self._settle(node, region, is_final=not self._patterns.has_open_epilogue(node))
        if graphs.is_view(node) and name != "expand":
            if region.reach >= (Reach.POINTWISE if graphs.is_reshape(node) else Reach.ALL):
                self._settle(node, region, inside[0] in self._final)
        elif region.reach == Reach.ALL and self._patterns.is_store_into_a_cache(node):
            self._settle(node, region, is_final=True)
            self._load(node.args[1][-1], region)  # type: ignore[arg-type, index]
        elif region.reach < Reach.POINTWISE or not self._final.isdisjoint(inside):
            return
        elif self._lifted.is_pointwise(node) and all(self._shape(value) == self._shape(node) for value in inside):
            self._settle(node, region)
            for argument in arguments:
                self._take_argument(argument, region)
        elif region.reach == Reach.ALL and inside == arguments:
            if self._patterns.joins_halves(node):
                self._settle(node, region)
            elif self._patterns.is_a_bias_gradient(node):
                self._settle(node, region, is_final=True)

    def _shape(self, node: fx.Node) -> tuple[object, ...]:
        return self._lifted.values[node].shape  # type: ignore[no-any-return]

    def _place_rotation(self, node: fx.Node, region: Region) -> bool:
        rotation = self._patterns.rotation_at(node)
        if not rotation or self._home.get(rotation.source) is not region or rotation.source in self._final:
            return False
        if any(self._ready[table] >= region.number for table in rotation.tables):
            return False
        region.allowed.update(rotation.nodes)
        self._joined_projections.add(sliced_for(self._lifted.values[rotation.source]))
        for table in rotation.tables:
            self._load(table, region)
        self._settle(node, region, is_final=True)
        return True

    def _take_argument(self, node: fx.Node, region: Region) -> None:
        """Lets an epilogue compute an argument itself, as far as it then reads only what is in memory anyway."""
        if self._home.get(node) is region:
            return
        if node in self._early and region.reach == Reach.ALL:
            if graphs.is_product(node):
                return self._add_product(node, region)
            region.allowed.add(node)
            for argument in tensor_arguments(node):
                self._take_argument(argument, region)
        else:
            recomputed = self._recomputed(node, may_store=False) or self._recomputed(node, may_store=True)
            region.allowed.update(recomputed or self._views_of(node)[0])

    def _recomputed(self, argument: fx.Node, may_store: bool) -> set[fx.Node] | None:
        """Returns the nodes from which an epilogue can compute an argument again, if they are few.

        With `may_store`, an earlier region may be made to store a value for this.
        """
        nodes, read, waiting = set[fx.Node](), set[fx.Node](), [argument]
        while waiting and len(nodes) <= _MOST_RECOMPUTED:
            views, node = self._views_of(waiting.pop())
            if graphs.is_read_from_memory(node) or (may_store if node in self._home else graphs.is_in_memory(node)):
                read.add(node)
            elif views or node in self._early or not self._lifted.is_pointwise(node):
                return None
            elif node not in nodes:
                nodes.add(node)
                waiting += tensor_arguments(node)
            nodes.update(views)
        return None if waiting or len(read) > _MOST_READ else nodes

    # What they store.

    def _choose_outputs(self, graph: fx.Graph) -> None:
        """Goes back from the graph's results. What no region stores is left to Inductor, which needs its arguments."""
        needed, loaded = set[fx.Node](), set[fx.Node]()
        for node in reversed(graph.nodes):
            if not (node in needed or node.op == "output" or graphs.is_barrier(node)):
                continue
            if (region := self._home.get(node)) and (self._is_worth_storing(node, region) or node in loaded):
                region.add_output(node)
                needed |= region.inputs
                loaded |= {read for read in region.inputs if not graphs.is_view(read)}
            else:
                needed.update(node.all_input_nodes)

    def _is_worth_storing(self, node: fx.Node, region: Region) -> bool:
        """Says whether a region should store a node.

        Inductor computes pointwise work for nothing on its way to something else, so storing that must add no bytes.
        """
        if graphs.is_view(node):
            value = self._lifted.values[node]
            is_a_projection = isinstance(value, Node) and is_run_of_columns(value) and graphs.is_slice(node)
            if is_a_projection and value.arguments[0] in self._joined_projections:
                return not graphs.is_read_by_strides(node)
            return bool(node in self._final and self._patterns.rotation_at(node))
        if graphs.is_product(node) or node.target is operator.getitem or graphs.is_read_from_memory(node):
            return True
        if node in self._final or is_residual(node):
            return True
        before, waiting = set[fx.Node](), [node]
        while waiting:
            fresh = {read for read in tensor_arguments(waiting.pop()) if self._ready[read] == region.number} - before
            before |= fresh
            waiting += [earlier for earlier in fresh if not graphs.is_product(earlier)]
        is_all_that_is_used = all(user in before or user is node for earlier in before for user in earlier.users)
        results = [earlier for earlier in before if name_of(earlier) in (*graphs.PRODUCTS, "getitem")]
        return is_all_that_is_used and any(value_of(node).itemsize <= value_of(earlier).itemsize for earlier in results)
