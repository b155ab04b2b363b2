"""Replaces the norms and rotations in a program by forms that fuse. It runs before any view has been moved."""

from collections.abc import Iterable, Mapping

from gemmsmith.ir.builder import OWN_KERNEL, Builder, rewritten
from gemmsmith.ir.program import PRODUCTS, Node, Program
from gemmsmith.ir.sizes import Values, substitute
from gemmsmith.passes.norms import can_fold, folded, row_scaled
from gemmsmith.passes.rotations import as_rotary, rotated


def latest_products(nodes: Iterable[Node], known: dict[Node, int]) -> dict[Node, int]:
    """Adds to `known` the position of the last product that each node depends on, or -1."""
    for node in nodes:
        earlier = max([known[argument] for argument in node.arguments], default=-1)
        known[node] = node.position if node.operation in PRODUCTS else earlier
    return known


def with_patterns_replaced(program: Program, values: Values) -> Program:
    operations = {node.operation for node in program.nodes}
    if operations.isdisjoint(("assemble", "reduce")) or "product" not in operations:
        return program

    def sized(builder: Builder, node: Node, copies: Mapping[Node, Node]) -> Node:
        shape, attribute = substitute((node.shape, node.attribute), values)
        return builder.node(node.operation, copies[node].arguments, shape, node.dtype, attribute)

    with_sizes = rewritten(program, sized, lambda shape: substitute(shape, values))
    result = _with_norms_folded(_with_rotations(with_sizes) if "assemble" in operations else with_sizes)
    return program if result is with_sizes else result


def _with_rotations(program: Program) -> Program:
    latest = latest_products(program.nodes, {}).__getitem__
    found = {node: rotation for node in program.nodes if (rotation := rotated(node, latest))}

    def rule(builder: Builder, node: Node, copies: Mapping[Node, Node]) -> Node | None:
        return as_rotary(builder, found[node], copies) if node in found else None

    return rewritten(program, rule) if found else program


def _with_norms_folded(program: Program) -> Program:
    dense = [node for node in program.nodes if node.operation == "product" and len(node.arguments) == 2]
    found = {node: scaled for node in dense if (scaled := row_scaled(node.arguments[0]))}
    sums = {node for scaled in found.values() for node in scaled.sums}
    operands = {scaled.value for scaled in found.values()}

    def rule(builder: Builder, node: Node, copies: Mapping[Node, Node]) -> Node | None:
        if node in sums and node.arguments[0].is_pointwise:
            squares = builder.apply("copy", copies[node.arguments[0]], attribute=OWN_KERNEL)
            return builder.node("reduce", [squares], node.shape, node.dtype, node.attribute)
        if node in operands:  # A gradient needs it, and so does a product that cannot be folded.
            return builder.apply("copy", copies[node], attribute=OWN_KERNEL)
        if node in found and can_fold(node, found[node]):
            return folded(builder, copies[node], found[node], copies)
        return None

    return rewritten(program, rule) if found else program
