"""Finds RMSNorm by its dataflow: as a factor for each row of a product's operand, or as the norm of each head.

A row's factor can be applied after the product as well as before. The operand is then ready one kernel sooner, since
the epilogue that makes it need not wait for the row's sum.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from gemmsmith.ir.builder import OWN_KERNEL, Builder
from gemmsmith.ir.program import Node
from gemmsmith.passes.layouts import CASTS

_DEEPEST = 4  # Of the multiplications between a norm and its factor.


class Factor(NamedTuple):
    node: Node
    divides: bool


class RowScaled(NamedTuple):
    """An operand that is a product of `others` and of factors that follow from a sum over each of its rows."""

    value: Node  # The operand before any reshape.
    of_rows: list[Factor]
    others: list[Factor]
    sums: list[Node]  # The "reduce" nodes behind the first kind.


class Normed(NamedTuple):
    """`source * rsqrt(mean(source²) + epsilon) * gain`, over the last dimension."""

    source: Node
    gain: Node | None
    epsilon: Any


def without_casts(node: Node) -> Node:
    while node.operation in CASTS or node.operation == "contiguous":
        node = node.arguments[0]
    return node


def in_dtype(node: Node, dtype: torch.dtype) -> Node | None:
    """Returns the last value in this dtype of those that a chain of casts passes through."""
    while node.dtype != dtype and node.operation in CASTS:
        node = node.arguments[0]
    return node if node.dtype == dtype else None


def _factors_of(value: Node, divides: bool = False, depth: int = _DEEPEST) -> list[Factor]:
    """Takes products and quotients apart, as far as needed to reach the factors that have one column."""
    bare = without_casts(value)
    if bare.operation == "expand" and bare.arguments[0].shape[-1:] == (1,):
        return [Factor(bare.arguments[0], divides)]
    if bare.operation in ("mul", "div") and bare.shape[-1:] != (1,) and depth:
        first, second = bare.arguments
        flips = bare.operation == "div"
        factors = _factors_of(first, divides, depth - 1) + _factors_of(second, divides != flips, depth - 1)
        if any(node.shape[-1:] == (1,) and _sums_behind(node) for node, _ in factors):
            return factors
    return [Factor(value, divides)]


def _sums_behind(value: Node) -> list[Node]:
    """Lists the reductions that a value follows from with no product between."""
    sums, seen, waiting = [], {value}, [value]
    while waiting:
        node = waiting.pop()
        if node.operation == "reduce":
            sums.append(node)
        elif node.is_pointwise or node.operation in ("reshape", "expand"):
            waiting += [argument for argument in node.arguments if argument not in seen]
            seen.update(node.arguments)
    return sums


def row_scaled(operand: Node) -> RowScaled | None:
    """Takes an operand apart into the factors that follow from its rows' sums and the rest, if it has both."""
    value = operand.arguments[0] if operand.regroups_rows else operand
    if value.ndim < 2 or value.shape[-1] == 1 or not value.is_pointwise:
        return None
    factors = _factors_of(value)
    of_rows = [factor for factor in factors if factor.node.shape[-1:] == (1,) and _sums_behind(factor.node)]
    others = [factor for factor in factors if factor not in of_rows]
    sums = list(dict.fromkeys(node for factor in of_rows for node in _sums_behind(factor.node)))
    are_row_sums = all(
        node.attribute.step == "sum"
        and node.attribute.dimensions == (value.ndim - 1,)
        and node.arguments[0].shape == value.shape
        for node in sums
    )
    is_ready = not any(_sums_behind(factor.node) for factor in others)  # That of a centred norm is not.
    has_rows = any(factor.node.shape == value.shape and not factor.divides for factor in others)
    return RowScaled(value, of_rows, others, sums) if sums and are_row_sums and is_ready and has_rows else None


def can_fold(product: Node, found: RowScaled) -> bool:
    """Says whether the rows' factors may move after the product.

    In fp16 they may not if there is a gain, since the value times the gain could overflow without them.
    """
    (a, b), (first, *gains) = product.arguments, found.others
    return b.ndim == 2 and (a.dtype != torch.float16 or (not gains and in_dtype(first.node, a.dtype) is not None))


def folded(builder: Builder, product: Node, found: RowScaled, copies: Mapping[Node, Node]) -> Node:
    """Returns the product with the rows' factors after it. Whatever no epilogue computes gets a kernel of its own."""
    (a, b), shape = product.arguments, found.value.shape

    def multiplied(value: Node, factors: list[Factor], dtype: torch.dtype) -> Node:
        for node, divides in factors:
            value = builder.apply("div" if divides else "mul", value, copies[node], dtype=dtype)
        return value

    first = next(factor for factor in found.others if factor.node.shape == shape and not factor.divides)
    start = in_dtype(first.node, a.dtype) or first.node
    unscaled = multiplied(copies[start], [factor for factor in found.others if factor is not first], a.dtype)
    if unscaled.dtype != a.dtype or unscaled.is_pointwise:
        unscaled = builder.apply("copy", unscaled, dtype=a.dtype, attribute=OWN_KERNEL)
    result = builder.product(builder.reshape(unscaled, a.shape), b, product.dtype, options=product.attribute)
    rows = builder.reshape(result, (*shape[:-1], product.shape[-1]))
    return builder.reshape(multiplied(rows, found.of_rows, product.dtype), product.shape)


def normed(value: Node) -> Normed | None:
    """Returns the parts of an RMSNorm over the last dimension, if the value is one."""
    factors = _factors_of(value)
    roots = [root for factor in factors if (root := _root_mean_square(*factor))]
    if len(roots) != 1:
        return None
    (squared, epsilon), rest = roots[0], [factor for factor in factors if not _root_mean_square(*factor)]
    sources = [node for node, _ in rest if without_casts(node) is squared]
    gains = [node for node, _ in rest if node.ndim and node.shape == (*[1] * (node.ndim - 1), value.shape[-1])]
    gains = [node for node in gains if node not in sources]
    if len(sources) != 1 or len(gains) > 1 or len(rest) > 1 + len(gains) or any(divides for _, divides in rest):
        return None
    if sources[0].shape != value.shape:  # A factor broadcasts it, and a kernel keeps the shape of its heads.
        return None
    return Normed(sources[0], gains[0] if gains else None, epsilon)


def _root_mean_square(node: Node, divides: bool) -> tuple[Node, Any] | None:
    """If the factor is one over the root of a value's mean square plus an epsilon, returns those two."""
    node, epsilon = without_casts(node), 0.0
    if node.operation == "div" and _number(node.arguments[0]) == 1:
        return _root_mean_square(node.arguments[1], not divides)
    if node.operation != ("sqrt" if divides else "rsqrt"):
        return None
    node = without_casts(node.arguments[0])
    if node.operation == "add":
        node, number = sorted(node.arguments, key=lambda term: term.operation == "number")
        node, epsilon = without_casts(node), _number(number)
    squares = _averaged(node)
    if epsilon is None or squares is None or squares.operation != "mul":
        return None
    first, second = map(without_casts, squares.arguments)
    return (first, epsilon) if first is second else None


def _averaged(node: Node) -> Node | None:
    """Returns the value whose mean over the last dimension this is."""
    is_quotient = node.operation == "div"
    total = without_casts(node.arguments[0]) if is_quotient else node
    if total.operation != "reduce" or total.attribute != ("sum" if is_quotient else "mean", (total.ndim - 1,)):
        return None
    (value,) = total.arguments
    return without_casts(value) if not is_quotient or _number(node.arguments[1]) == value.shape[-1] else None


def _number(node: Node) -> Any:
    return node.attribute if node.operation == "number" else None
