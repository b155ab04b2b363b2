"""A pointwise expression graph over a Gemm's accumulators, its input tensors and run-time scalars."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from gemmsmith.ir.pointwise import OPERATIONS

LEAVES = ("product", "input", "scalar")


class Node(NamedTuple):
    """An operation on earlier nodes, or a leaf, whose one argument says which of its kind it is."""

    operation: str
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def count(self, leaf: str) -> int:
        return [node.operation for node in self.nodes].count(leaf)

    @cached_property
    def instructions(self) -> int:
        return sum(OPERATIONS[node.operation].instructions for node in self.nodes if node.operation not in LEAVES)

    def evaluate(self, products: Sequence[Tensor], inputs: Sequence[Tensor], scalars: Sequence[Tensor]) -> list[Tensor]:
        leaves: dict[str, Sequence[Any]] = {"product": products, "input": inputs, "scalar": scalars}
        values: list[Any] = []
        for node in self.nodes:
            if node.operation in leaves:
                values.append(leaves[node.operation][node.arguments[0]])
            else:
                values.append(OPERATIONS[node.operation].evaluate(*(values[index] for index in node.arguments)))
        return [values[index] for index in self.outputs]

    def __str__(self) -> str:
        """Prints the expression, with a name for each operation that is used more than once."""
        uses = Counter(
            [*self.outputs, *(i for node in self.nodes if node.operation not in LEAVES for i in node.arguments)]
        )
        texts: list[str] = []
        named: list[str] = []
        for index, node in enumerate(self.nodes):
            if node.operation in LEAVES:
                texts.append(f"{node.operation}{node.arguments[0]}")
                continue
            texts.append(f"{node.operation}({', '.join(texts[argument] for argument in node.arguments)})")
            if uses[index] > 1:
                named.append(f"t{len(named)} = {texts[index]}")
                texts[index] = f"t{len(named) - 1}"
        return "; ".join([*named, ", ".join(texts[index] for index in self.outputs)])


class GraphBuilder:
    def __init__(self) -> None:
        self._nodes: list[Node] = []

    def leaf(self, kind: str) -> int:
        """Adds the next product, input or scalar."""
        return self.apply(kind, sum(node.operation == kind for node in self._nodes))

    def apply(self, operation: str, *arguments: int) -> int:
        self._nodes.append(Node(operation, arguments))
        return len(self._nodes) - 1

    def finish(self, *outputs: int) -> Graph:
        return Graph(tuple(self._nodes), outputs)
