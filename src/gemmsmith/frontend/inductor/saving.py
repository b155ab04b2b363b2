"""The pass on the joint graph, before PyTorch decides what the forward graph saves for the backward one.

A value that is saved has to be stored. So this asks for those to be saved that our epilogues store anyway, and for the
inside of a pattern to be computed again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from gemmsmith.frontend.inductor import graphs
from gemmsmith.frontend.inductor.carving import Target, give_up
from gemmsmith.frontend.inductor.complex_rope import in_real_numbers
from gemmsmith.frontend.inductor.graphs import name_of, tensor_arguments, value_of
from gemmsmith.frontend.inductor.lifting import LiftedGraph
from gemmsmith.frontend.inductor.patterns import Patterns, is_scaling
from gemmsmith.frontend.inductor.permutations import gather_in_place_of_scatters

_EXTREMES = ("amax", "amin", "max", "min", "median")


def prepare(graph: fx.Graph, target: Target) -> None:
    """Rewrites the joint graph so that more of it fuses, and marks what to save and what to compute again."""
    if target.keeps_roundings or not any(map(graphs.is_product, graph.nodes)):
        return
    try:
        backward = _after_the_gradients(graph)
        in_real_numbers(graph, lambda pairs: pairs not in backward and graphs.follows(pairs, target.would_win))
        if any(name_of(node) == "_grouped_mm" and target.would_win(node) for node in graph.nodes):
            gather_in_place_of_scatters(graph)
        lifted = LiftedGraph(graph)
        ours = {node for node in graph.nodes if graphs.is_product(node) and not target.why_left(node, lifted)}
        if ours and backward:
            _choose_what_is_saved(graph, lifted, ours - backward, backward)
    except Exception as error:  # The graph still computes what it did.
        return give_up(error, target)
    for node in list(graph.nodes):
        if is_scaling(node) and value_of(node).dtype == torch.bfloat16:  # Its range is too wide for a factor to matter.
            if ours.issuperset(graphs.readers(node)):
                # If it is saved, its operand would be instead, which the model may change before the backward pass.
                if node in backward or backward.isdisjoint(graphs.readers(node)):
                    _scale_the_results(node)
            elif [name_of(reader) for reader in graphs.readers(node)] == ["add"]:
                _scale_the_operand(node, ours)


def _after_the_gradients(graph: fx.Graph) -> set[fx.Node]:
    found = {node for node in graph.find_nodes(op="placeholder") if node.name.startswith("tangents")}
    for node in graph.nodes if found else ():
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _from_changed_inputs(graph: fx.Graph) -> set[fx.Node]:
    """Returns the values that would come out differently if the backward pass computed them again."""
    found = {tensor_arguments(node)[0] for node in graph.nodes if name_of(node) == "copy_"}
    for node in graph.nodes if found else ():
        if not (found.isdisjoint(node.all_input_nodes) or graphs.is_opaque(node)):
            found.add(node)
    return found


def _choose_what_is_saved(graph: fx.Graph, lifted: LiftedGraph, products: set[fx.Node], backward: set[fx.Node]) -> None:
    patterns, from_ours = Patterns(lifted), set(products)
    changed = _from_changed_inputs(graph)

    def ask(policy: CheckpointPolicy, nodes: list[fx.Node]) -> None:
        for node in nodes if changed.isdisjoint(nodes) else ():
            node.meta.setdefault("recompute", policy)  # The user's own checkpoints come first.

    for node in graph.nodes:
        if name_of(node) in _EXTREMES and node not in backward and _is_looked_for(node):
            # An epilogue works on a product before it is rounded, so no value that is computed again would equal it.
            ask(CheckpointPolicy.MUST_SAVE, [value for value in _searched(node) if value in from_ours])
        if node in backward or not lifted.has(node):
            continue
        fused = [argument for argument in tensor_arguments(node) if argument in from_ours]
        if fused and (graphs.is_view(node) or name_of(node) == "getitem" or lifted.is_pointwise(node)):
            from_ours.add(node)
        if name_of(node) == "add" and any(_is_only_added(term, products) for term in fused):
            ask(CheckpointPolicy.MUST_SAVE, [node])  # A residual, in place of its product.
        if node in products and (norm := patterns.norm_before(node, backward)) and norm.source in from_ours:
            ask(CheckpointPolicy.MUST_RECOMPUTE, norm.nodes)
        elif (rotation := patterns.rotation_at(node)) and rotation.source in from_ours:
            inside = [inner for inner in rotation.nodes if inner is not node and not isinstance(value_of(inner), list)]
            ask(CheckpointPolicy.MUST_RECOMPUTE, inside * any(name_of(inner) in graphs.REDUCTIONS for inner in inside))


def _is_looked_for(node: fx.Node) -> bool:
    """Whether a value is compared for equality, as a maximum is by its gradient."""
    readers = graphs.readers(node)
    return any(name_of(user) == "eq" or (name_of(user) == graphs.CAST and _is_looked_for(user)) for user in readers)


def _searched(extreme: fx.Node) -> Iterator[fx.Node]:
    """Yields the values that an extreme is one of, but for its sign and dtype."""
    yield (node := graphs.viewed(tensor_arguments(extreme)[0]))
    if name_of(node) in ("abs", graphs.CAST):
        yield from _searched(node)


def _is_only_added(node: fx.Node, products: set[fx.Node]) -> bool:
    return (product := graphs.viewed(node)) in products and len(list(graphs.readers(product))) == 1


def _scale_the_results(scaled: fx.Node) -> None:
    """Moves a factor from an operand, where it would take a pass over memory, to the epilogues of its products.

    LoRA's backward pass has one on every gradient.
    """
    (operand, factor), graph, products = scaled.args, scaled.graph, list(graphs.readers(scaled))
    assert isinstance(operand, fx.Node)
    is_once_in_each = len(set(products)) == len(products) and all(len(mm.all_input_nodes) == 2 for mm in products)
    lies_alike = repr(value_of(operand).stride()) == repr(value_of(scaled).stride())
    if not (is_once_in_each and lies_alike and value_of(operand).dtype == torch.bfloat16):
        return
    if not graphs.is_in_memory(operand) or any(name_of(mm) not in ("mm", "bmm") for mm in products):
        return
    scaled.replace_all_uses_with(operand)
    graph.erase_node(scaled)
    for product in products:
        with graph.inserting_after(product):
            result = _times(product, factor)
        product.replace_all_uses_with(result, lambda user, result=result: user is not result)  # type: ignore[misc]


def _scale_the_operand(scaled: fx.Node, ours: set[fx.Node]) -> None:
    """Moves a factor from a product that is to share an accumulator to the epilogue that makes its left operand."""
    result, factor = scaled.args
    assert isinstance(result, fx.Node)
    if name_of(product := graphs.viewed(result)) != "mm" or not _is_only_added(product, ours):
        return
    left = graphs.operands_of(product)[0]
    if graphs.viewed(left) in ours and value_of(left).dtype == value_of(result).dtype == torch.bfloat16:
        with scaled.graph.inserting_before(product):
            product.update_arg(0, _times(left, factor))
        scaled.replace_all_uses_with(result)
        scaled.graph.erase_node(scaled)


def _times(node: fx.Node, factor: Any) -> fx.Node:
    scaled = node.graph.call_function(torch.ops.aten.mul.Tensor, (node, factor))
    scaled.meta = node.meta | {"val": torch.empty_like(value_of(node))}
    return scaled
