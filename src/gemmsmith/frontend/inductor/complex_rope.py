"""Spells RoPE by complex numbers in real ones, since an epilogue has no others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from gemmsmith.frontend.inductor import graphs
from gemmsmith.frontend.inductor.graphs import name_of, value_of
from gemmsmith.frontend.inductor.hints import is_row_major

aten = torch.ops.aten


def in_real_numbers(graph: fx.Graph, is_wanted: Callable[[fx.Node], bool]) -> None:
    """Rewrites `view_as_real(view_as_complex(pairs) * turns)` wherever the pairs are wanted."""
    tables: dict[Any, list[fx.Node]] = {}
    for result in graph.find_nodes(op="call_function", target=aten.view_as_real.default):
        (product,) = graphs.tensor_arguments(result)
        if name_of(product) != "mul" or len(factors := graphs.tensor_arguments(product)) != 2:
            continue
        heads, turns = sorted(factors, key=lambda factor: name_of(factor) != "view_as_complex" or not is_wanted(factor))
        table = value_of(turns)
        is_plain = table.dtype == value_of(heads).dtype == torch.complex64 and not table.is_conj()
        if name_of(heads) != "view_as_complex" or not is_wanted(heads) or not is_plain:
            continue
        if not is_row_major(value_of(result)) and _layout_shows(result):  # The rewritten one is row-major.
            continue
        with graphs.adding_for(result) as add:
            # Every layer takes its own view of one table, and Inductor would split each.
            key = graphs.viewed(turns), repr((table.shape, table.stride(), table.storage_offset()))
            if key not in tables:
                parts = _parts(add, add(aten.view_as_real.default, turns))
                tables[key] = [add(aten.clone.default, part, memory_format=torch.contiguous_format) for part in parts]
            result.replace_all_uses_with(_rotated(add, *_parts(add, heads.args[0]), *tables[key]))
        graph.erase_node(result)


def _layout_shows(node: fx.Node) -> bool:
    """Whether it is returned, or anything is read by its strides, which pointwise work would inherit."""
    is_returned = any(name_of(reader) == "output" for reader in graphs.readers(node))
    return is_returned or any(name_of(other).startswith("as_strided") for other in node.graph.nodes)


def _parts(add: Callable[..., fx.Node], pairs: Any) -> list[fx.Node]:
    return [add(aten.select.int, pairs, -1, index) for index in range(2)]


def _rotated(add: Callable[..., fx.Node], real: fx.Node, imaginary: fx.Node, cos: fx.Node, sin: fx.Node) -> fx.Node:
    first = add(aten.sub.Tensor, add(aten.mul.Tensor, real, cos), add(aten.mul.Tensor, imaginary, sin))
    second = add(aten.add.Tensor, add(aten.mul.Tensor, imaginary, cos), add(aten.mul.Tensor, real, sin))
    return add(aten.cat.default, [add(aten.unsqueeze.default, part, -1) for part in (first, second)], -1)
