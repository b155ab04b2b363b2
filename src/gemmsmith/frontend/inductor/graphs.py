"""What kind of work each node of Inductor's graphs is, and whether Inductor would keep its value in memory."""

import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from gemmsmith import internals

OURS = "gemmsmith.run"
PRODUCTS = (
    "mm",
    "addmm",
    "bmm",
    "baddbmm",
    "_scaled_mm",
    "_scaled_mm_v2",
    "_grouped_mm",
    "_scaled_grouped_mm",
    "_int_mm",
)
RESHAPES = ("reshape", "view", "_unsafe_view", "unsqueeze", "squeeze", "alias")
SLICES = ("slice", "select", "split", "split_with_sizes", "unbind")
REDUCTIONS = ("sum", "mean", "amax")
CAST = "convert_element_type"

_MOST_SEARCHED = 32  # Nodes, by `follows`.
_LIBRARY_CALLS = ("scaled_dot_product", "flash_attention", "efficient_attention", "cudnn", "convolution")


def name_of(node: Node) -> str:
    """Returns the name of ATen's operator, that of any other with its namespace, or the kind of node."""
    if node.op != "call_function":
        return str(node.op)
    target: Any = node.target
    namespace, name = getattr(target, "namespace", ""), getattr(target, "overloadpacket", target).__name__
    if not namespace:  # It is Python's, such as arithmetic on sizes.
        return name if node.target is operator.getitem else f"<{name}>"
    return name if namespace in ("aten", "prims") else f"{namespace}.{name}"


def value_of(node: Any) -> Any:
    """Returns the fake tensor, or size, that stands for a node's value."""
    return node.meta.get("val") if isinstance(node, Node) else node


def added(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a call, with its fake value."""
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = target(*map_arg(args, value_of), **kwargs)
    return node


@contextmanager
def adding_for(replaced: Node) -> Iterator[Callable[..., Node]]:
    """Gives a function that adds calls before a node. They take its marks, such as those of a checkpoint."""

    def add(target: Any, *args: Any, **kwargs: Any) -> Node:
        node = added(replaced.graph, target, *args, **kwargs)
        node.meta = {key: mark for key, mark in replaced.meta.items() if key != "tensor_meta"} | node.meta
        return node

    with replaced.graph.inserting_before(replaced), value_of(replaced).fake_mode:
        yield add


def tensor_arguments(node: Node) -> list[Node]:
    return [argument for argument in node.all_input_nodes if isinstance(value_of(argument), Tensor | list | tuple)]


def is_product(node: Node) -> bool:
    return name_of(node) in (*PRODUCTS, OURS)


def operands_of(product: Node) -> list[Any]:
    """Returns the left and the right operand of one of PyTorch's products."""
    return list(product.args[1:3] if name_of(product) in ("addmm", "baddbmm") else product.args[:2])


def is_reshape(node: Node) -> bool:
    if name_of(node) == "view" or name_of(node) == CAST:
        return bool(value_of(node).dtype == value_of(node.args[0]).dtype)
    return name_of(node) in RESHAPES


def is_slice(node: Node) -> bool:
    base = node.args[0] if node.target is operator.getitem else node
    return isinstance(base, Node) and name_of(base) in SLICES


def is_view(node: Node) -> bool:
    return is_reshape(node) or is_slice(node) or name_of(node) in ("permute", "expand")


def viewed(node: Node) -> Node:
    while is_view(node):
        (node,) = tensor_arguments(node)
    return node


def readers(node: Node) -> Iterator[Node]:
    """Yields the users of a value and of its views, but not the views themselves."""
    for user in node.users:
        yield from readers(user) if is_view(user) else [user]


def is_read_by_strides(node: Node) -> bool:
    """Whether a reader depends on how the value lies in memory, and on what lies between its elements."""
    return any(name_of(reader).startswith("as_strided") for reader in readers(node))


def is_opaque(node: Node) -> bool:
    """Whether Inductor calls it as it is, so that its arguments and results are in memory."""
    name = name_of(node)
    return name == "output" or "." in name or is_product(node) or any(part in name for part in _LIBRARY_CALLS)


def is_read_from_memory(node: Node) -> bool:
    return any(map(is_opaque, readers(node)))


def is_in_memory(node: Node) -> bool:
    """Whether reading the value costs nothing more. A mask counts, since it is smaller than what it is made from."""
    node = viewed(node)
    is_given = node.op in ("placeholder", "get_attr") or node.target is operator.getitem
    is_small = name_of(node) in REDUCTIONS or value_of(node).dtype == torch.bool
    return is_given or is_small or is_opaque(node) or is_read_from_memory(node)


def follows(node: Node, is_wanted: Callable[[Node], bool]) -> bool:
    """Whether a wanted product is among the nearest nodes that a value is computed from."""
    found = [node]
    for earlier in itertools.islice(found, _MOST_SEARCHED):
        if is_product(earlier) and is_wanted(earlier):
            return True
        found += [] if is_opaque(earlier) else tensor_arguments(earlier)
    return False


def is_barrier(node: Node) -> bool:
    """Whether nothing may be moved across it: it writes, draws random numbers, or is unknown, as a collective is."""
    if node.op != "call_function" or name_of(node) == OURS:
        return False
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_seeded = name_of(node).startswith("inductor_")  # Inductor's own draws take their seed as an argument.
    return "." in name_of(node) or internals.changes_its_arguments(node.target) or (is_random and not is_seeded)
