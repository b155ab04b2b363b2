"""Turns the scatters of experts' routing into gathers.

Autograd cannot know that an index is a permutation, so it adds each row into a buffer of zeros. The inverse
permutation needs no buffer and no atomics, and Inductor fuses it into the next kernel.
"""

from typing import Any

import torch
from torch import fx

from gemmsmith.frontend.inductor import graphs
from gemmsmith.frontend.inductor.graphs import name_of, value_of
from gemmsmith.frontend.inductor.hints import is_row_major

aten, prims = torch.ops.aten, torch.ops.prims


def gather_in_place_of_scatters(graph: fx.Graph) -> None:
    """Rewrites `zeros.index_put([order // k], rows, accumulate=True)`, and `anything.index_put([order], rows)`."""
    for scatter in graph.find_nodes(op="call_function", target=aten.index_put.default):
        arguments: Any = scatter.args
        base, (index, *others), rows, *accumulates = arguments
        if others or not value_of(rows).is_floating_point() or value_of(rows).dtype != value_of(base).dtype:
            continue
        (order, each), (tokens, *sizes) = _as_quotient(index), value_of(base).shape
        is_fresh = name_of(base) == "full" and base.args[1] == 0 if any(accumulates) else each == 1
        covers = _has_shape(order, tokens * each) and _has_shape(rows, tokens * each, *sizes)
        if is_fresh and covers and is_row_major(value_of(scatter)) and _is_permutation(order):
            _gather(scatter, rows, order, each)


def _gather(scatter: fx.Node, rows: fx.Node, order: fx.Node, each: int) -> None:
    with graphs.adding_for(scatter) as add:
        (count,), device = value_of(order).shape, value_of(order).device
        count = add(aten.sym_size.int, order, 0) if isinstance(count, torch.SymInt) else count
        places = add(prims.iota.default, count, start=0, step=1, dtype=torch.int64, device=device, requires_grad=False)
        inverse = add(aten.index_put.default, add(aten.neg.default, places), [order], places)  # It writes them all.
        if each == 1:  # FP8 has no sum.
            gathered = add(aten.index.Tensor, rows, [inverse])
            result = add(aten.clone.default, gathered, memory_format=torch.contiguous_format)
        else:
            gathered = add(aten.index.Tensor, rows, [add(aten.reshape.default, inverse, [-1, each])])
            result = add(aten.sum.dim_IntList, gathered, [1])
        scatter.replace_all_uses_with(result)
    scatter.graph.erase_node(scatter)


def _has_shape(node: Any, *shape: Any) -> bool:
    """Symbolic sizes are compared as text, which adds no guard."""
    return repr(tuple(value_of(node).shape)) == repr(shape)


def _as_quotient(index: Any) -> tuple[fx.Node, int]:
    is_floored = name_of(index) == "div" and index.kwargs.get("rounding_mode") in ("floor", "trunc")
    return index.args if is_floored and type(index.args[1]) is int and index.args[1] > 0 else (index, 1)  # type: ignore[no-any-return]


def _is_permutation(node: Any) -> bool:
    """Whether it is the order that sorts a vector, or the inverse of a permutation."""
    if value_of(node).ndim != 1:
        return False
    if name_of(node) == "getitem":
        return bool(name_of(node.args[0]) == "sort" and node.args[1] == 1)
    if name_of(node) != "index_put" or any(node.args[3:]):
        return False
    (_, (order,), places), (count,) = node.args[:3], value_of(node).shape
    counts_up = name_of(places) == "iota" and (places.kwargs["start"], places.kwargs["step"]) == (0, 1)
    return counts_up and _is_permutation(order) and _has_shape(order, count) and _has_shape(places, count)
