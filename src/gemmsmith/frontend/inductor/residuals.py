"""Keeps a residual stream in fp32 between our kernels.

Inductor seldom stores such a sum: it adds the terms again, unrounded, wherever the sum is used. Our epilogues store
it after every term, and in 16 bits that would nearly double the error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from gemmsmith.frontend.inductor import graphs
from gemmsmith.frontend.inductor.graphs import name_of, tensor_arguments, value_of

_MARK = "gemmsmith_residual"
_DEEPEST = 6  # The operations between a product and the sum, such as a bias, a factor and dropout.


def is_residual(node: fx.Node) -> bool:
    return _MARK in node.meta


def widen_residuals(graph: fx.Graph, is_ours: Callable[[fx.Node], bool]) -> None:
    """Computes each residual sum in fp32. One that is read from memory is not kept wide, as in Inductor."""
    streams: dict[fx.Node, fx.Node] = {}
    for node in [*filter(_is_narrow_sum, graph.nodes)]:
        goes_on = len(node.users) > 1 and any(map(_is_narrow_sum, node.users)) and not graphs.is_read_from_memory(node)
        is_stored = goes_on and any(_is_from_a_product(term, is_ours) for term in tensor_arguments(node))
        if not (is_stored or any(term in streams for term in node.args)):
            continue
        with graph.inserting_before(node):
            terms = [streams.get(term) or _widened(term) for term in tensor_arguments(node)]
            streams[node] = _in_fp32(node, torch.ops.aten.add.Tensor, *terms)
        if is_stored:
            streams[node].meta[_MARK] = True
        node.target, node.args = torch.ops.prims.convert_element_type.default, (streams[node], value_of(node).dtype)


def _is_narrow_sum(node: fx.Node) -> bool:
    if name_of(node) != "add" or node.kwargs or len(node.args) != 2 or len(terms := tensor_arguments(node)) != 2:
        return False
    kinds = {repr((value.shape, value.dtype)) for value in map(value_of, (node, *terms))}
    return len(kinds) == 1 and value_of(node).dtype in (torch.bfloat16, torch.float16)


def _is_from_a_product(node: fx.Node, is_ours: Callable[[fx.Node], bool], depth: int = _DEEPEST) -> bool:
    """Whether an epilogue could make the value. It could not make one that has a factor for each row, as a norm has."""
    arguments = tensor_arguments(node := graphs.viewed(node))
    if graphs.is_product(node):
        return is_ours(node)
    if name_of(node) not in ("add", "mul", "getitem", graphs.CAST) or not depth:
        return False
    widths = [term.shape[-1] for term in map(value_of, arguments) if isinstance(term, Tensor) and term.ndim > 1]
    has_factor = any(isinstance(width, int) and width == 1 for width in widths)
    return not has_factor and any(_is_from_a_product(term, is_ours, depth - 1) for term in arguments)


def _widened(node: fx.Node) -> fx.Node:
    return _in_fp32(node, torch.ops.prims.convert_element_type.default, node, torch.float32)


def _in_fp32(like: fx.Node, operator: Any, *arguments: Any) -> fx.Node:
    node = like.graph.call_function(operator, arguments)
    node.meta["val"] = torch.empty_like(value_of(like), dtype=torch.float32)
    return node
