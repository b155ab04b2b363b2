"""Decides which kernel makes each "quantize" node, and lowers those that no epilogue makes.

`Quantize` takes lines that are contiguous. Where they run across memory, `QuantizeColumns` takes them with no
transposed copy, and from the same read the lines that run along it, as FP8 training needs of an input or a gradient.
"""

from collections.abc import Sequence

import torch

from gemmsmith.formats.table import WHOLE
from gemmsmith.ir.kernels import Quantize, QuantizeColumns
from gemmsmith.ir.layout import VECTOR_BYTES, Strided
from gemmsmith.ir.program import Cut, Encoding, Node
from gemmsmith.passes.layouts import sliced
from gemmsmith.passes.partition import Kernel
from gemmsmith.passes.steps import Place, Script


def has_local_scales(encoding: Encoding) -> bool:
    """Whether a kernel that makes the values can quantise them, a block at a time."""
    return WHOLE not in encoding.row.block and not encoding.row.is_for_weights


def tile_can_quantize(node: Node, kernel: Kernel) -> bool:
    """Whether a tile can hold whole blocks. A group may start inside one that has several rows, unless it is padded."""
    rows, _ = node.attribute.row.block_of(not node.attribute.transposed)
    is_local = has_local_scales(node.attribute) and not (kernel.row_offsets and kernel.group_multiple % rows)
    return is_local and node.arguments[0].dtype != torch.float64


def halves_of(node: Node) -> Sequence[Node]:
    """Lists the halves of what a node quantises, such as a gate's two gradients, if they share no block."""
    if node.operation != "quantize" or (whole := node.arguments[0]).operation != "assemble":
        return ()
    if len(set(whole.arguments)) != 2 or any(half.dtype != whole.dtype for half in whole.arguments):
        return ()
    first, second = whole.attribute
    are_halves = (
        first.dimension in (-1, whole.ndim - 1) and first.step == 1 and first.completes(second, whole.shape[-1])
    )
    return whole.arguments if are_halves and second.start % max(node.attribute.row.block) == 0 else ()


def share_of(script: Script, parts: list[Place], node: Node, values: Node) -> list[Place]:
    """Returns where the codes and scales of a node's values go, or those of one of its `halves_of`."""
    if values is node.arguments[0]:
        return parts
    number, dimension, shares = halves_of(node).index(values), -1 - node.attribute.transposed, []
    for part in parts:
        shape = list(part.layout.shape)
        size = shape[dimension] = shape[dimension] // 2
        cut = Cut(dimension, number * size, (number + 1) * size)
        shares.append(script.view(part, *sliced(part.layout, cut, tuple(shape))))
    return shares


def quantized_combine(node: Node) -> Node | None:
    """Returns the "combine" that a node quantises, if one kernel can do both."""
    sums = node.arguments[0]
    is_fit = node.operation == "quantize" and sums.operation == "combine" and sums.dtype == torch.float32
    return sums if is_fit and has_local_scales(node.attribute) and not node.attribute.transposed else None


def kernel_for_rows(node: Node, alignment: int = VECTOR_BYTES, top_k: int | None = None) -> Quantize:
    (*batch, rows, columns), (_, dtype, transposed) = node.arguments[0].shape, node.attribute
    shape = (*batch, columns, rows) if transposed else (*batch, rows, columns)
    return Quantize(
        shape, node.arguments[0].dtype, node.attribute.row, dtype, alignment, top_k, len(node.arguments) > 1
    )


def read_together(node: Node, layout: Strided, waiting: Sequence[Node]) -> list[Node]:
    """Lists the nodes that one `QuantizeColumns` would make with this one, in the order of its outputs, if any.

    `layout` is that of the node's values, and `waiting` has the "quantize" nodes that are not made yet.
    """
    if not has_local_scales(node.attribute) or min(layout.shape[-2:]) < 2 or 0 in layout.shape:
        return []
    other_way = node.attribute._replace(transposed=not node.attribute.transposed)
    twins = [other for other in waiting if (other.arguments, other.attribute) == (node.arguments, other_way)]
    nodes = [node, *twins[:1]]
    nodes.sort(key=lambda member: member.attribute.transposed != _is_column_major(layout))
    return nodes if nodes[-1].attribute.transposed != _is_column_major(layout) else []


def quantized_columns(script: Script, nodes: Sequence[Node], values: Place, index: Place | None) -> list[list[Place]]:
    """Returns the parts of each of the nodes that are `read_together`. With an `index`, their values are gathered."""
    (_, code_dtype, transposed), format = nodes[-1].attribute, nodes[-1].attribute.row
    if not transposed:
        values = script.view(values, values.layout.transposed, 0)
    if values.layout.strides[-1] != 1 or not values.layout.layer_strides:
        values = script.contiguous(values)
    (shape, _, dtype, alignment, *_), strides = values.layout, values.layout.layer_strides
    assert strides
    shape = (*index.layout.shape, shape[1]) if index else shape
    kernel = QuantizeColumns(shape, dtype, format, code_dtype, strides[:2], alignment, len(nodes) > 1, bool(index))
    places = [script.allocate(layout, format if at % 2 else None) for at, layout in enumerate(kernel.outputs)]
    script.launch(kernel, [values, index] if index else [values], places)
    return [places[:2], places[2:]][: len(nodes)]


def _is_column_major(layout: Strided) -> bool:
    return layout.strides[-2] == 1 and layout.strides[-1] != 1
