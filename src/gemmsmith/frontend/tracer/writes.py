"""Stores into an argument at positions that a tensor holds, as into a static KV cache.

Kernels run in an order of their own, so a function that writes a tensor may not also read it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith.frontend.products import INDEX_DTYPES
from gemmsmith.frontend.recording import Recording, Traced
from gemmsmith.frontend.tracer.arithmetic import dimension_of
from gemmsmith.ir.program import Node, ancestors, unfusable, viewed


def index_copy(recording: Recording, input: Traced, dim: Any, index: Any, source: Any) -> Traced:
    if isinstance(index, Traced) and index.dtype != torch.int64:
        raise recording.refuse(f"its index is {index.dtype}, and must be torch.int64")
    put(recording, input, dimension_of(input.node, recording.ask(recording.nodes_of(dim))), index, source)
    return input


def put(
    recording: Recording, target: Traced, dimension: int, positions: Any, values: Any, broadcasts: bool = False
) -> None:
    out, index, value = map(recording.nodes_of, (target, positions, values))
    if not target.memory.is_input or target.may_be_copy or not _is_surely_a_view_of_an_input(out):
        raise recording.refuse("it can store only into a plain tensor that the function is given, or a slice of one")
    if viewed(out) in recording.puts:
        raise recording.refuse("it stores into one tensor twice; pass its parts in as tensors of their own")
    if not isinstance(index, Node) or index.dtype not in INDEX_DTYPES or index.ndim != 1 or not out.ndim:
        raise recording.refuse("its positions must be a tensor of int32 or int64, with one dimension")
    if not isinstance(value, Node) or value.is_quantized or value.dtype != out.dtype:
        raise recording.refuse(f"its values must be a plain tensor of {out.dtype}, as is the one that it stores into")
    with recording.about(f"cannot fuse {recording.origin}: ".replace("{", "{{").replace("}", "}}")):
        if broadcasts:
            value = recording.expand(value, (*out.shape[:dimension], *index.shape, *out.shape[dimension + 1 :]))
        recording.puts[viewed(out)] = recording.put(value, out, index, dimension)


def _is_surely_a_view_of_an_input(node: Node) -> bool:
    """Any reshape but one that adds or drops sizes of 1 may be a copy, by its argument's strides."""
    while node.operation in ("slice", "permute", "reshape"):
        shapes = {tuple(size for size in one.shape if size != 1) for one in (node, *node.arguments)}
        if node.operation == "reshape" and len(shapes) > 1:
            return False
        (node,) = node.arguments
    return node.operation == "input"


def with_puts(recording: Recording, tensors: Sequence[Traced], nodes: Sequence[Node]) -> list[Node]:
    """Returns the outputs `nodes` with a "put" for each tensor that was stored into, and then the other puts."""
    outputs, unreturned = list(nodes), dict(recording.puts)
    for index, tensor in enumerate(tensors):
        if tensor.memory.is_input and not tensor.may_be_copy and tensor.node in unreturned:
            outputs[index] = unreturned.pop(tensor.node)
    outputs += unreturned.values()
    needed = [part for node in outputs for part in (node.arguments[::2] if node.operation == "put" else [node])]
    for node in ancestors(needed) if recording.puts else ():
        if node in recording.puts:
            reason = (
                "the function also reads the tensor that it stores into; return that whole, once, and read it outside"
            )
            raise unfusable(recording.puts[node].origin, reason)
    return outputs
