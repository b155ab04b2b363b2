"""Prints an epilogue graph as a Triton function. It needs no Triton."""

from gemmsmith.ir.epilogue import LEAVES, Graph
from gemmsmith.ir.pointwise import OPERATIONS

_LEAF_FORMS = {"product": "products[{}]", "input": "inputs[{}]", "scalar": "tl.full((1, 1), scalars[{}], tl.float32)"}


def epilogue_text(graph: Graph) -> str:
    lines = ["def graph(products, inputs, scalars):"]
    for index, node in enumerate(graph.nodes):
        if node.operation in LEAVES:
            expression = _LEAF_FORMS[node.operation].format(*node.arguments)
        else:
            expression = OPERATIONS[node.operation].triton.format(*(f"v{argument}" for argument in node.arguments))
        lines.append(f"    v{index} = {expression}")
    lines.append(f"    return ({''.join(f'v{index}, ' for index in graph.outputs)})")
    return "\n".join(lines) + "\n"
