"""`Program`, the one form in which every call runs, and its nodes.

A program is plain data. It holds no tensor, function or address, and its sizes are symbols, so one program serves a
call at every size and can be written down and read back (text.py). builder.py says what each operation means.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from gemmsmith.formats.table import ROWS, Format
from gemmsmith.ir.exchange import Exchange
from gemmsmith.ir.pointwise import OPERATIONS
from gemmsmith.ir.sizes import Shape, Size, Symbolic, Values, evaluate, substitute

VERSION = 1  # Of the text. Exported graphs hold it, so a change of meaning needs a new version and a migration.
PRODUCTS = ("product", "products")  # The second is a sum of them, which only a pass makes.
WRITES = ("store", "put")  # Their second argument is an input, or a view of one.
VIEWS = ("reshape", "permute", "expand", "slice", "contiguous")


class Cut(NamedTuple):
    """A slice along one dimension, with its bounds in range."""

    dimension: int
    start: Size
    stop: Size
    step: int = 1

    def completes(self, other: "Cut", size: int) -> bool:
        """Whether this and `other` are the first and second half, or the even and odd places."""
        half, bounds = size // 2, (self[1:], other[1:])
        pairs = ((0, half, 1), (half, size, 1)), ((0, size, 2), (1, size, 2))
        return self.dimension == other.dimension and size % 2 == 0 and bounds in pairs


class ProductOptions(NamedTuple):
    list_key: tuple[Any, ...] = ()  # Products that share a key are the members of one list, and run as one kernel.
    recipe: str | None = None  # With "fp8_block", the operands of its gradients are quantised too.
    group_multiple: int = 1  # Every offset of a ragged product is a multiple of this.


class Routing(NamedTuple):
    experts: Size
    multiple: int = 1  # Each expert's rows are padded to a multiple of this.


class Decoding(NamedTuple):
    format: str  # The key of a row.
    block: tuple[int, int]  # Before any transposition. It is the format's own, unless rows were picked.
    transposed: bool = False

    @property
    def row(self) -> Format:
        return ROWS[self.format]

    @property
    def blocks(self) -> list[tuple[int, int]]:
        """The rows and columns that an element of each part covers."""
        return [self.block if part is self.row.scales else part.block for part in self.row.parts]


class Encoding(NamedTuple):
    format: str
    dtype: torch.dtype  # Of the codes.
    transposed: bool = False  # Whether the codes are those of the argument's transpose.

    @property
    def row(self) -> Format:
        return ROWS[self.format]


class Reduction(NamedTuple):
    operation: str  # "sum", "mean", "amax", or "logsumexp" of the last dimension alone.
    dimensions: tuple[int, ...]  # They keep size 1.

    @property
    def step(self) -> str:
        """What is done to any part of the values, and then to those results."""
        return "sum" if self.operation == "mean" else self.operation


ORDINARY = ProductOptions()
_RECORDS = Cut, ProductOptions, Routing, Decoding, Encoding, Reduction, Exchange
RECORDS = {record.__name__: record for record in _RECORDS}


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Node:
    """One value of a program: an operation applied to earlier nodes."""

    operation: str
    arguments: tuple["Node", ...]
    shape: Shape
    dtype: torch.dtype
    attribute: Any  # None, a literal, an expression, one of RECORDS, or a tuple of these.
    position: int  # Greater than its arguments'.
    origin: str = ""  # The user's operation and line, for errors. It is no part of the text.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_pointwise(self) -> bool:
        return self.operation in OPERATIONS or self.operation == "number"

    @property
    def is_quantized(self) -> bool:
        return self.operation == "dequantize"

    @property
    def is_transpose(self) -> bool:
        return self.operation == "permute" and is_transposition(self.attribute)

    @property
    def regroups_rows(self) -> bool:
        """Whether it is a reshape that keeps the last dimension."""
        return self.operation == "reshape" and self.arguments[0].shape[-1:] == self.shape[-1:]

    @property
    def before_reshape(self) -> "Node":
        """The node that it is a reshape of, or else itself."""
        return self.arguments[0] if self.operation == "reshape" else self

    @property
    def row_offsets(self) -> "Node | None":
        """The offsets of a product whose rows are ragged."""
        return self.arguments[2] if len(self.arguments) == 3 and self.arguments[1].ndim == 3 else None


class Check(NamedTuple):
    """A condition on sizes. The message, a format string over `values`, is no part of the text."""

    condition: Symbolic
    message: str = ""
    values: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Takes a tensor for each input, an integer for each of `sizes`, and the numbers `n0`, `n1`, ..."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    checks: tuple[Check, ...] = ()
    sizes: tuple[str, ...] = ()  # The symbols that are no dimension of an input.
    name: str = "program"
    schedule: str = ""
    batch_invariant: bool = False
    must_fuse: int = 0  # How many of the first outputs are a user's own, and may have no kernel without a product.
    exchange: Exchange | None = None  # Of its one product. After a scatter, the output has only this rank's rows.

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors((*self.inputs, *self.outputs))

    @cached_property
    def written(self) -> tuple[int, ...]:
        """The index of each input that the program stores into."""
        places = {node: index for index, node in enumerate(self.inputs)}
        return tuple(places[viewed(node.arguments[1])] for node in self.outputs if node.operation in WRITES)

    @cached_property
    def text(self) -> str:
        """The statements on one line, since Inductor copies an operator's arguments into its comments."""
        return "; ".join(self._statements())

    def _statements(self) -> list[str]:
        """Prints the program in Python's syntax. Two programs are equal if they print alike."""
        names = {node: f"v{index}" for index, node in enumerate(dict.fromkeys((*self.inputs, *self.nodes)))}
        fields = ("name", "schedule", "batch_invariant", "must_fuse", "sizes", *["exchange"] * bool(self.exchange))
        lines = [f"program(version={VERSION}, {', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"]
        for node, name in names.items():
            parts = [names[argument] for argument in node.arguments]
            parts += [] if node.attribute is None else [f"attribute={node.attribute!r}"]
            shape = ", ".join(map(repr, node.shape)) or "()"
            lines.append(f"{name}: {node.dtype}[{shape}] = {node.operation}({', '.join(parts)})")
        lines += [f"assert {check.condition}" for check in self.checks]
        return [*lines, f"return [{', '.join(names[output] for output in self.outputs)}]"]

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return "\n".join(self._statements())

    def size_values(self, shapes: Sequence[Sequence[Any]], sizes: Sequence[Any] = ()) -> dict[str, Any]:
        """Gives each size symbol its value in a call whose tensors have these shapes."""
        values = dict(zip(self.sizes, sizes, strict=True))
        for node, shape in zip(self.inputs, shapes, strict=True):
            for size, value in zip(node.shape, shape, strict=True):
                if type(size) is Symbolic and size.operation == "symbol":
                    values.setdefault(size.arguments[0], value)
        return values

    def check(self, values: Values, fails: Callable[[Any], bool] = lambda holds: not holds) -> None:
        """Raises a ValueError for the first check that these sizes fail."""
        for condition, message, shown in self.checks:
            if fails(evaluate(condition, values)):
                shapes = ", ".join(f"{node.attribute} {substitute(node.shape, values)}" for node in self.inputs)
                raise ValueError(
                    message.format(*substitute(shown, values)) or f"{self.name} needs {condition}, and has {shapes}"
                )


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """Returns the roots and all that they depend on, arguments first."""
    seen = set(roots)
    waiting = list(seen)
    while waiting:
        for argument in waiting.pop().arguments:
            if argument not in seen:
                seen.add(argument)
                waiting.append(argument)
    return sorted(seen, key=lambda node: node.position)


def is_transposition(order: Sequence[int]) -> bool:
    return list(order) == [*range(len(order) - 2), len(order) - 1, len(order) - 2]


def viewed(node: Node) -> Node:
    """Returns the node whose memory this one shows."""
    while node.operation in VIEWS:
        node = node.arguments[0]
    return node


def unfusable(origin: str, reason: str) -> ValueError:
    return ValueError(f"cannot fuse {origin}: {reason}")
