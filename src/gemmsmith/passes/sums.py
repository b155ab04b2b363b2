"""Gives products that are only added to each other one accumulator, as segments of K.

A gradient with several branches is such a sum, and so is a layer with LoRA. The pass takes a program at its sizes.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from gemmsmith.ir.builder import Builder, rewritten
from gemmsmith.ir.gemm import MOST_SEGMENTS
from gemmsmith.ir.layout import FLOAT_DTYPES
from gemmsmith.ir.program import ORDINARY, Node, Program
from gemmsmith.ir.sizes import Shape
from gemmsmith.passes.operands import scales_for_the_epilogue

_LARGEST_RANK = 256  # Of an adapter, whose steps are short and do not overlap.


class _Term(NamedTuple):
    node: Node
    shape: Shape  # As the sum sees it. A reshape on the way may have grouped its rows differently.

    @property
    def product(self) -> Node:
        return self.node.arguments[0] if _has_a_movable_factor(self.node) else self.node


def with_products_summed(program: Program) -> Program:
    if sum(map(can_be_summed, program.nodes)) < 2:
        return program
    uses = Counter([*program.outputs, *(argument for node in program.nodes for argument in node.arguments)])
    sums, inner = dict[Node, list[_Term]](), set[Node]()
    for node in reversed(program.nodes):
        if node.operation == "add" and node not in inner:
            sums[node], opened = _terms_of(node, uses, through_reshapes=True)
            if not all(map(_can_be_reshaped, sums[node])):
                sums[node], opened = _terms_of(node, uses, through_reshapes=False)
            inner.update(opened)
    batches = {node: found for node, terms in sums.items() if (found := _batches_of(node, terms, uses))}

    def rule(builder: Builder, node: Node, copies: Mapping[Node, Node]) -> Node | None:
        if node not in batches:
            return None
        totals = [_summed(builder, [copies[term.node] for term in batch], node) for batch in batches[node]]
        left = [term for term in sums[node] if not any(term in batch for batch in batches[node])]
        others = [builder.reshape(copies[term.node], term.shape) for term in left]
        return functools.reduce(functools.partial(builder.apply, "add", dtype=node.dtype), totals + others)

    return rewritten(program, rule) if batches else program


def can_be_summed(node: Node) -> bool:
    """Says whether a node is a product that can share an accumulator. A scale after it would scale all the terms."""
    if node.operation != "product" or len(node.arguments) > 2 or node.attribute.list_key:
        return False
    a, b = node.arguments
    has_late_scales = scales_for_the_epilogue(a, 0) or scales_for_the_epilogue(b, 1)
    return a.dtype in FLOAT_DTYPES and b.ndim == 2 and not has_late_scales


def _terms_of(total: Node, uses: Mapping[Node, int], through_reshapes: bool) -> tuple[list[_Term], list[Node]]:
    """Takes a sum apart as far as nothing else uses its parts. Returns its terms, and the nodes above them."""
    terms, opened, waiting = [], [], [_Term(total, total.shape)]
    while waiting:
        node, shape = term = waiting.pop()
        is_part = node is total or (uses[node] == 1 and shape == total.shape)
        is_open = node.operation in ("add", "copy") or (through_reshapes and node.operation == "reshape")
        parts = [_part_of(term, argument) for argument in node.arguments] if is_part and is_open else [None]
        if all(parts):
            opened.append(node)
            waiting += filter(None, reversed(parts))
        else:
            terms.append(term)
    return terms, opened


def _part_of(whole: _Term, node: Node) -> _Term | None:
    """Returns an argument as a term, unless a reshape has cut its rows or hidden how it is broadcast."""
    if whole.node.operation == "reshape":
        return _Term(node, whole.shape) if node.shape[-1:] == whole.shape[-1:] != (0,) else None
    if node.shape == whole.node.shape:
        return _Term(node, whole.shape)
    return _Term(node, node.shape) if whole.shape == whole.node.shape or node.ndim <= 1 else None


def _can_be_reshaped(term: _Term) -> bool:
    """Says whether a term can take the sum's shape without being stored first, or having its codes stored."""
    node = term.product
    has_codes = node.operation == "product" and node.arguments[0].is_quantized
    return term.shape == node.shape or not (node.is_pointwise or has_codes)


def _batches_of(total: Node, terms: list[_Term], uses: Mapping[Node, int]) -> list[list[_Term]]:
    """Lists the terms that can share each accumulator. Their operands have one dtype, so none is rounded for it.

    Quantised ones must be alike, and thin plain ones follow them as their adapters.
    """
    alike = defaultdict(list)
    for term in terms:
        product = term.product
        is_whole = term.shape == total.shape and product.shape == term.node.shape
        if can_be_summed(product) and uses[term.node] == uses[product] == 1 and is_whole:
            a, b = product.arguments
            alike[a.dtype, a.is_quantized and a.attribute, b.is_quantized and b.attribute].append(term)
    batches: list[list[_Term]] = []
    for (dtype, *decodings), found in alike.items():
        plain = alike.get((dtype, False, False), []) if decodings.count(False) == 1 else []
        for batch in _in_batches(found) if any(decodings) else ():
            adapters = [term for term in plain if term.product.arguments[1].shape[0] <= _LARGEST_RANK]
            batches.append(batch + adapters[:MOST_SEGMENTS])
            plain[:] = [term for term in plain if term not in batches[-1]]
    batches += [batch for key, found in alike.items() if not any(key[1:]) for batch in _in_batches(found)]
    return [batch for batch in batches if len(batch) > 1]


def _in_batches(terms: list[_Term]) -> list[list[_Term]]:
    return [terms[at : at + MOST_SEGMENTS] for at in range(0, len(terms), MOST_SEGMENTS)]


def _has_a_movable_factor(term: Node) -> bool:
    """Whether it is a product times a number, and an earlier epilogue can apply that to the left operand instead.

    That operand must be bf16, whose range no factor is likely to leave.
    """
    if term.operation != "mul" or [node.operation for node in term.arguments] != ["product", "number"]:
        return False
    operand = term.arguments[0].arguments[0]
    return operand.dtype == torch.bfloat16 and operand.before_reshape.operation == "product"


def _summed(builder: Builder, terms: list[Node], total: Node) -> Node:
    operands: list[Node] = []
    for term in terms:
        product, factor = (term, None) if term.operation == "product" else term.arguments
        a, b = product.arguments
        shape = (*total.shape[:-1], a.shape[-1])
        if factor:  # It may have a shape, which fits the product and not the operand.
            a = builder.apply("mul", a.before_reshape, builder.number(factor.attribute, (), factor.dtype))
        operands += builder.reshape(a, shape), b
    return builder.node("products", operands, total.shape, total.dtype, ORDINARY)
