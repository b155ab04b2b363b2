"""Has an epilogue quantise a tensor whose blocks would run across its lines in memory.

`Quantize` takes only contiguous lines, and so would need a transposed copy. An epilogue writes codes either way round,
and both ways from one read, as FP8 training needs of a gradient. The pass takes a program at its sizes.
"""

from collections.abc import Callable, Mapping

import torch

from gemmsmith.formats.table import WHOLE
from gemmsmith.ir.builder import OWN_KERNEL, Builder, rewritten
from gemmsmith.ir.layout import Strided
from gemmsmith.ir.program import PRODUCTS, Encoding, Node, Program
from gemmsmith.passes.layouts import is_plain_cast


def has_local_scales(encoding: Encoding) -> bool:
    """Whether a kernel that makes the values can quantise them, a block at a time."""
    return WHOLE not in encoding.row.block and not encoding.row.is_for_weights


def without_transposed_copies(program: Program, layout_of: Callable[[Node], Strided]) -> Program:
    nodes = {node for node in program.nodes if node.operation == "quantize" and has_local_scales(node.attribute)}
    has_products = any(node.operation in PRODUCTS for node in program.nodes)
    dtypes = (torch.bfloat16, torch.float16, *[torch.float32] * has_products)  # Alone, fp32 would need Triton.
    across = {
        value
        for node in nodes
        if (value := node.arguments[0]).dtype in dtypes and _is_in_memory(value) and _is_across(node, layout_of(value))
    }

    def rule(builder: Builder, node: Node, copies: Mapping[Node, Node]) -> Node | None:
        if node not in nodes or node.arguments[0] not in across:
            return None
        values = builder.apply("copy", copies[node.arguments[0]], attribute=OWN_KERNEL)
        return builder.node("quantize", [values], node.shape, node.dtype, node.attribute)

    return rewritten(program, rule) if across else program


def _is_in_memory(value: Node) -> bool:
    return is_plain_cast(value) or not (value.is_pointwise or value.operation in PRODUCTS)


def _is_across(node: Node, layout: Strided) -> bool:
    lines = layout.transposed if node.attribute.transposed else layout
    return lines.strides[-2] == 1 and lines.strides[-1] != 1 and min(lines.shape[-2:]) > 1 and 0 not in lines.shape
