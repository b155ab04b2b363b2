"""Gives products that are only added to each other one accumulator, as segments of K.

A gradient with several branches is such a sum, and so is a layer with LoRA. The pass takes a program at its sizes.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping

import torch

from gemmsmith.ir.builder import Builder, rewritten
from gemmsmith.ir.gemm import MOST_SEGMENTS
from gemmsmith.ir.program import ORDINARY, Node, Program


def with_products_summed(program: Program) -> Program:
    if sum(map(_is_plain_product, program.nodes)) < 2:
        return program
    uses = Counter([*program.outputs, *(argument for node in program.nodes for argument in node.arguments)])
    sums, inner = dict[Node, list[Node]](), set[Node]()
    for node in reversed(program.nodes):
        if node.operation == "add" and node not in inner:
            sums[node] = _terms_of(node, uses, inner)
    batches = {node: found for node, terms in sums.items() if (found := _batches_of(node, terms, uses))}

    def rule(builder: Builder, node: Node, copies: Mapping[Node, Node]) -> Node | None:
        if node not in batches:
            return None
        totals = [_summed(builder, [copies[term] for term in batch], node.dtype) for batch in batches[node]]
        others = [copies[term] for term in sums[node] if not any(term in batch for batch in batches[node])]
        return functools.reduce(functools.partial(builder.apply, "add", dtype=node.dtype), totals + others)

    return rewritten(program, rule) if batches else program


def _is_plain_product(node: Node) -> bool:
    if node.operation != "product" or len(node.arguments) > 2 or node.attribute.list_key:
        return False
    a, b = node.arguments
    return a.dtype in (torch.bfloat16, torch.float16) and b.ndim == 2 and not (a.is_quantized or b.is_quantized)


def _terms_of(total: Node, uses: Mapping[Node, int], inner: set[Node]) -> list[Node]:
    """Takes a sum apart as far as nothing else uses its parts, and adds those to `inner`."""
    terms, waiting = [], list(reversed(total.arguments))
    while waiting:
        node = waiting.pop()
        if node.operation in ("add", "copy") and uses[node] == 1 and node.shape == total.shape:
            inner.add(node)
            waiting += reversed(node.arguments)
        else:
            terms.append(node)
    return terms


def _batches_of(total: Node, terms: list[Node], uses: Mapping[Node, int]) -> list[list[Node]]:
    """Lists the terms that can share each accumulator. Their operands have one dtype, so none is rounded for it."""
    alike = defaultdict(list)
    for term in terms:
        product = term.arguments[0] if _has_a_movable_factor(term) else term
        if _is_plain_product(product) and uses[term] == uses[product] == 1 and product.shape == total.shape:
            alike[product.arguments[0].dtype].append(term)
    batches = [found[at : at + MOST_SEGMENTS] for found in alike.values() for at in range(0, len(found), MOST_SEGMENTS)]
    return [batch for batch in batches if len(batch) > 1]


def _has_a_movable_factor(term: Node) -> bool:
    """Whether it is a product times a number, and an earlier epilogue can apply that to the left operand instead.

    That operand must be bf16, whose range no factor is likely to leave.
    """
    if term.operation != "mul" or [node.operation for node in term.arguments] != ["product", "number"]:
        return False
    operand = term.arguments[0].arguments[0]
    return operand.dtype == torch.bfloat16 and _before_reshape(operand).operation == "product"


def _before_reshape(node: Node) -> Node:
    return node.arguments[0] if node.operation == "reshape" else node


def _summed(builder: Builder, terms: list[Node], dtype: torch.dtype) -> Node:
    operands: list[Node] = []
    for term in terms:
        if term.operation == "product":
            operands += term.arguments
        else:
            (a, b), factor = term.arguments[0].arguments, term.arguments[1]
            operands += builder.reshape(builder.apply("mul", _before_reshape(a), factor), a.shape), b
    return builder.node("products", operands, terms[0].shape, dtype, ORDINARY)
