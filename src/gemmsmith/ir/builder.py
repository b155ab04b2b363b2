"""Makes nodes, and so defines every operation of a program: its arguments, its shape and what it demands of sizes.

Equal nodes are made once. A demand on known sizes raises at once, and one on symbols becomes a check of the program.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from gemmsmith.formats.table import ROWS
from gemmsmith.ir.kernels import HeadForm, padded_rows
from gemmsmith.ir.pointwise import OPERATIONS
from gemmsmith.ir.program import (
    ORDINARY,
    Check,
    Cut,
    Decoding,
    Encoding,
    Node,
    ProductOptions,
    Program,
    Reduction,
    Routing,
    is_transposition,
)
from gemmsmith.ir.sizes import Shape, Size, Symbolic, compute, either, element_count, equal, symbols_in

LARGEST_SIZE = 2**31 - 1

# Attributes of a "mul" for which gradients.py has a cheaper rule. Its first argument is then a product or, with
# ROW_WEIGHTS, the bias of each group.
ALPHA, ROW_WEIGHTS = "alpha", "row weights"
CAST = "cast"  # The attribute of a "copy" that only changes how a value is stored.
OWN_KERNEL = "own kernel"  # That of a "copy" which may have a kernel with no product, even in a fused function.


class Builder:
    def __init__(self) -> None:
        self.origin = ""
        self.inputs: list[Node] = []
        self._nodes: dict[tuple[Any, ...], list[Node]] = {}  # By all but their shapes.
        self._positions = itertools.count()
        self.checks: dict[Symbolic, Check] = {}
        self._fits: set[tuple[Size, Size]] = set()  # The first of each pair is known to broadcast to the second.

    def node(
        self, operation: str, arguments: Sequence[Node], shape: Shape, dtype: torch.dtype, attribute: Any = None
    ) -> Node:
        arguments, shape = tuple(arguments), tuple(shape)
        # As keys, 0.0 and -0.0 would be one number, and NaN none.
        key = operation, arguments, dtype, repr(attribute) if operation == "number" else attribute
        for node in (alike := self._nodes.setdefault(key, [])):
            if node.shape == shape:  # Hashing a size would tie a template to its value (runtime/templates.py).
                return node
        alike.append(Node(operation, arguments, shape, dtype, attribute, next(self._positions), self.origin))
        return alike[-1]

    def program(self, outputs: Sequence[Node], inputs: Sequence[Node] | None = None, **fields: Any) -> Program:
        inputs = self.inputs if inputs is None else inputs
        program = Program(tuple(inputs), tuple(outputs), tuple(self.checks.values()), **fields)
        mentions = (*self.checks, *((node.shape, node.attribute) for node in program.nodes))
        given = {size.arguments[0] for node in inputs for size in node.shape if type(size) is Symbolic}
        others = (name for name in symbols_in(mentions) if name[0] == "s" and name not in given)
        return replace(program, sizes=tuple(dict.fromkeys(others)))

    # Demands on sizes.

    def require(self, condition: Any, message: str, *values: Any) -> None:
        """`message` is a format string over `values`, which may be sizes or shapes."""
        if condition is False:
            raise ValueError(message.format(*values))
        if condition is not True:
            self.checks.setdefault(condition, Check(condition, message, values))

    def require_shape(self, shape: Shape, wanted: Shape, message: str, *values: Any) -> None:
        self.require(len(shape) == len(wanted), message, *values)
        for size, other in zip(shape, wanted, strict=True):
            if size != other:
                self.require(equal(size, other), message, *values)
                self._fits |= {(size, other), (other, size)}

    def require_broadcast(self, shape: Shape, target: Shape, message: str, *values: Any) -> None:
        self.require(len(shape) <= len(target), message, *values)
        for size, wanted in zip(reversed(shape), reversed(target), strict=False):
            if size not in (1, wanted):
                self.require(either(equal(size, wanted), equal(size, 1)), message, *values)
                self._fits.add((size, wanted))

    def broadcast(self, a: Shape, b: Shape, message: str = "", *values: Any) -> Shape:
        if a == b or not b:
            return a
        rank, sizes = max(len(a), len(b)), []
        for first, second in zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True):
            if second in (1, first) or self._is_known_to_fit(second, first):
                sizes.append(first)
            elif first == 1 or self._is_known_to_fit(first, second):
                sizes.append(second)
            else:
                fits = either(equal(first, second), equal(first, 1), equal(second, 1))
                self.require(fits, *((message, *values) if message else ("shapes {} and {} do not broadcast", a, b)))
                sizes.append(compute("broadcast", first, second))
                self._fits |= {(first, sizes[-1]), (second, sizes[-1])}
        return tuple(sizes)

    def _is_known_to_fit(self, size: Size, target: Size) -> bool:
        return Symbolic in (type(size), type(target)) and (size, target) in self._fits

    # Leaves.

    def input(self, name: str, shape: Shape, dtype: torch.dtype) -> Node:
        node = Node("input", (), tuple(shape), dtype, name, next(self._positions), self.origin)
        self.inputs.append(node)
        return node

    def number(self, value: Any, shape: Shape = (), dtype: torch.dtype = torch.float64) -> Node:
        """Returns a tensor that is one number or expression everywhere. Kernels take that as a run-time argument."""
        return self.node("number", (), shape, dtype, value)

    def ones(self, length: Size, dtype: torch.dtype) -> Node:
        """Returns a row of ones that, unlike a `number`, is in memory and can be an operand."""
        return self.node("ones", (), (1, length), dtype)

    # Arithmetic.

    def apply(self, operation: str, *given: Any, dtype: torch.dtype | None = None, attribute: Any = None) -> Node:
        """Applies a pointwise operation to nodes and numbers. By default the result has its tensors' widest dtype."""
        arguments = [value if isinstance(value, Node) else self.number(value) for value in given]
        shape = functools.reduce(self.broadcast, [argument.shape for argument in arguments])
        if dtype is None:
            tensors = [argument for argument in arguments if argument.operation != "number"] or arguments
            dtype = functools.reduce(torch.promote_types, [argument.dtype for argument in tensors])
        return self._pointwise(operation, arguments, shape, dtype, attribute)

    def _pointwise(self, operation: str, arguments: list[Node], shape: Shape, dtype: torch.dtype, mark: Any) -> Node:
        """Makes the node of `apply`. The pass that moves views overrides this."""
        return self.node(operation, arguments, shape, dtype, mark)

    def cast(self, value: Node, dtype: torch.dtype) -> Node:
        """Changes how a value is stored, and does not round it on the way to further operations."""
        if value.dtype == dtype:
            return value
        if value.operation == "reduce":
            return self.node("reduce", value.arguments, value.shape, dtype, value.attribute)
        if value.operation == "reshape" and value.arguments[0].operation == "reduce":
            return self.reshape(self.cast(value.arguments[0], dtype), value.shape)
        return self.apply("copy", value, dtype=dtype, attribute=CAST)

    def conjugate(self, value: Node) -> Node:
        return self.node("conjugate", (value,), value.shape, value.dtype) if value.dtype.is_complex else value

    def product(self, a: Node, b: Node, dtype: torch.dtype, *offsets: Node, options: ProductOptions = ORDINARY) -> Node:
        """`a @ b`, both of two dimensions or more. With offsets it is a ragged product, as in `grouped_matmul`."""
        self.require(min(a.ndim, b.ndim) >= 2, "operands of shapes {} and {} must be matrices", a.shape, b.shape)
        inner = "operands have shapes {} and {}: their inner sizes must be equal"
        self.require_shape(a.shape[-1:], b.shape[-2:-1], inner, a.shape, b.shape)
        check_limit("an operand", a.shape)
        batch = self.broadcast(a.shape[:-2], b.shape[:-2])
        if offsets:
            groups, ranks = offsets[0].shape, (a.ndim, b.ndim, offsets[0].ndim)
            self.require(ranks in ((2, 2, 1), (2, 3, 1)), "a ragged product cannot have {} dimensions", ranks)
            self.require_shape(batch or groups, groups, "offsets has shape {}, and b has shape {}", groups, b.shape)
            batch = () if batch else groups
        return self.node("product", (a, b, *offsets), (*batch, a.shape[-2], b.shape[-1]), dtype, options)

    def reduce(self, operation: str, value: Node, dimensions: Sequence[int], dtype: torch.dtype) -> Node:
        self.require(operation != "logsumexp" or [*dimensions] == [value.ndim - 1], "logsumexp is of rows only")
        shape = tuple(1 if index in dimensions else size for index, size in enumerate(value.shape))
        return self.node("reduce", (value,), shape, dtype, Reduction(operation, tuple(sorted(dimensions))))

    def sum_to(self, value: Node, shape: Shape, dtype: torch.dtype) -> Node:
        """Undoes broadcasting: sums over whichever dimensions turn out to be 1 in `shape`."""
        return value if value.shape == shape else self.node("sum_to", (value,), shape, dtype)

    # Views.

    def reshape(self, value: Node, shape: Shape) -> Node:
        base, shape = value.before_reshape, tuple(shape)
        if shape == base.shape:
            return base
        if [size for size in shape if size != 1] != [size for size in base.shape if size != 1]:
            same = equal(element_count(shape), element_count(base.shape))
            self.require(same, "a tensor of shape {} cannot be reshaped to {}", value.shape, shape)
        return self.node("reshape", (base,), shape, base.dtype)

    def permute(self, value: Node, order: Sequence[int]) -> Node:
        if value.operation == "permute":
            value, order = value.arguments[0], [value.attribute[index] for index in order]
        self.require(sorted(order) == list(range(value.ndim)), "{} is no order of {} dimensions", order, value.ndim)
        if list(order) == sorted(order):
            return value
        if value.is_quantized and is_transposition(order):
            decoding = value.attribute._replace(transposed=not value.attribute.transposed)
            return self.dequantize(value.arguments, decoding, value.dtype)
        return self.node("permute", (value,), tuple(value.shape[index] for index in order), value.dtype, tuple(order))

    def unpermute(self, value: Node, order: Sequence[int]) -> Node:
        return self.permute(value, sorted(range(len(order)), key=order.__getitem__))

    def transpose(self, value: Node) -> Node:
        rank = value.ndim
        return self.permute(value, [*range(rank - 2), rank - 1, rank - 2]) if rank > 1 else value

    def expand(self, value: Node, shape: Shape) -> Node:
        self.require_broadcast(value.shape, shape, "shape {} cannot be expanded to {}", value.shape, shape)
        return value if value.shape == tuple(shape) else self.node("expand", (value,), shape, value.dtype)

    def slice(self, value: Node, cut: Cut) -> Node:
        shape, size = list(value.shape), value.shape[cut.dimension]
        if Symbolic not in map(type, (*cut, size)):
            self.require(0 <= cut.start <= cut.stop <= size, "{} lies outside shape {}", cut, value.shape)
        shape[cut.dimension] = (cut.stop - cut.start + (cut.step - 1)) // cut.step
        return value if shape[cut.dimension] == size else self.node("slice", (value,), tuple(shape), value.dtype, cut)

    def contiguous(self, value: Node, copy: int | None = None) -> Node:
        """The value in row-major order. Each different `copy` has memory of its own."""
        return self.node("contiguous", (value,), value.shape, value.dtype, copy)

    def assemble(self, parts: Sequence[Node], cuts: Sequence[Cut], shape: Shape, dtype: torch.dtype) -> Node:
        """Zeros, to which each part is added in its cut."""
        return self.node("assemble", parts, shape, dtype, tuple(cuts))

    def store(self, value: Node, out: Node) -> Node:
        """Writes a value into an input."""
        self.require_shape(out.shape, value.shape, "out has shape {} and the result has {}", out.shape, value.shape)
        return self.node("store", (value, out), out.shape, out.dtype)

    def put(self, value: Node, out: Node, positions: Node, dimension: int) -> Node:
        """Writes a value into an input, at these positions along one dimension, as `index_copy_` does."""
        wanted = (*out.shape[:dimension], *positions.shape, *out.shape[dimension + 1 :])
        self.require_shape(value.shape, wanted, "the values have shape {} and must have {}", value.shape, wanted)
        return self.node("put", (value, out, positions), out.shape, out.dtype, dimension)

    # These two have their first argument's value, and differ only in their gradients.

    def straight_through(self, rounded: Node, original: Node, *kept: Node) -> Node:
        """The gradient goes to `original`. The backward pass reads that too, unless a quantised copy is `kept`."""
        return self.node("straight_through", (rounded, original, *kept), original.shape, rounded.dtype)

    def ignoring(self, value: Node, unread: Node) -> Node:
        """Returns `value`, and gives `unread` a gradient of zeros in place of none."""
        return self.node("ignoring", (value, unread), value.shape, value.dtype)

    # Quantised tensors.

    def quantize(self, value: Node, encoding: Encoding, *fixed_scale: Node) -> list[Node]:
        """Returns the parts of the format. No gradient passes."""
        return self.parts(self.node("quantize", (value, *fixed_scale), (), torch.uint8, encoding))

    def dequantize(self, parts: Sequence[Node], decoding: Decoding, dtype: torch.dtype) -> Node:
        *batch, rows, width = parts[0].shape
        columns = width * decoding.row.codes_per_byte
        shape = (*batch, columns, rows) if decoding.transposed else (*batch, rows, columns)
        return self.node("dequantize", parts, shape, dtype, decoding)

    def quantized(self, value: Node, format: str, codes: torch.dtype | None = None, *fixed_scale: Node) -> Node:
        """The value as it is after quantising."""
        row = ROWS[format]
        parts = self.quantize(value, Encoding(format, codes or row.code_dtypes[0]), *fixed_scale)
        return self.dequantize(parts, Decoding(format, row.block), value.dtype)

    def rounded(self, value: Node, format: str, dtype: torch.dtype, *fixed_scale: Node) -> Node:
        """The value as it is after quantising, as an operand in `dtype`. Its gradient passes unchanged."""
        quantized = self.quantized(value, format, None, *fixed_scale)
        return self.straight_through(self.dequantize(quantized.arguments, quantized.attribute, dtype), value)

    # Groups and experts.

    def spread(self, values: Node, offsets: Node, rows: Size) -> Node:
        """Each group's row of values, repeated for each of the group's rows, and then zeros."""
        return self.node("spread", (values, offsets), (rows, values.shape[1]), values.dtype)

    def route(self, ids: Node, weights: Node, routing: Routing) -> list[Node]:
        """Sorts the tokens' choices by expert. Returns the parts of a `Route` kernel."""
        rows = padded_rows(choices := element_count(ids.shape), *routing)
        if isinstance(rows, int) and rows > LARGEST_SIZE:
            raise ValueError(f"expert_ids has {choices} choices, and may have at most 2^31 - 1")
        self.require_shape(weights.shape, ids.shape, "weights have shape {} and ids {}", weights.shape, ids.shape)
        dtype = torch.promote_types(weights.dtype, torch.float32)
        return self.parts(self.node("route", (ids, weights), (rows, 1), dtype, routing))

    def routed(self, operation: str, values: Node, tokens: Node, rows: Node) -> Node:
        """Gives each row its token's values with "gather", and each token the sum of its rows with "combine"."""
        count = (tokens if operation == "gather" else rows).shape[0]
        return self.node(operation, (values, tokens, rows), (count, values.shape[1]), values.dtype)

    def reorder(self, operation: str, values: Node, rows: Node, shape: Shape) -> Node:
        """Moves a column with a value for each row to the rows' choices with "unsort", and back with "sort"."""
        return self.node(operation, (values, rows), shape, values.dtype)

    def parts(self, node: Node) -> list[Node]:
        """The tensors that a "quantize" or a "route" makes."""
        shape = node.arguments[0].shape
        if node.operation == "route":
            kinds = [(size, torch.int32) for size in ((node.attribute.experts,), node.shape[:1], shape)]
            kinds.append((node.shape, node.dtype))
        else:
            format = node.attribute.row
            shape = (*shape[:-2], shape[-1], shape[-2]) if node.attribute.transposed else shape
            kinds = [((*shape[:-1], shape[-1] // format.codes_per_byte), node.attribute.dtype)]
            kinds += [(part.shape_for(shape), part.dtypes[0]) for part in format.parts[1:]]
        return [self.node("part", (node,), shape, dtype, index) for index, (shape, dtype) in enumerate(kinds)]

    def rebuild(self, node: Node, arguments: Sequence[Node], shape: Shape, attribute: Any) -> Any:
        """Makes `node` again over other arguments. For an operation with parts, it returns the list of them."""
        operation, dtype = node.operation, node.dtype
        if operation in OPERATIONS:
            if attribute == CAST:
                return self.cast(*arguments, dtype)  # type: ignore[call-arg, arg-type]
            return self.apply(operation, *arguments, dtype=dtype, attribute=attribute)
        match operation, arguments:
            case "input", []:
                return self.input(attribute, shape, dtype)
            case "number", []:
                return self.number(attribute, shape, dtype)
            case "product", [a, b, *offsets]:
                return self.product(a, b, dtype, *offsets, options=attribute)
            case "reshape" | "expand", [value]:
                return getattr(self, operation)(value, shape)
            case "permute" | "slice" | "contiguous", [value]:
                return getattr(self, operation)(value, attribute)
            case "quantize", [value, *fixed_scale] if len(fixed_scale) <= (attribute.format == "fp8"):
                return self.quantize(value, attribute, *fixed_scale)
            case ("conjugate", [_]) | ("store" | "ignoring", [_, _]) | ("straight_through", [_, _] | [_, _, _]):
                return getattr(self, operation)(*arguments)
            case "dequantize", _ if len(arguments) == len(attribute.row.parts):
                return self.dequantize(arguments, attribute, dtype)
            case "part", [parts]:
                return parts[attribute]  # type: ignore[index]
            case "reduce", [value]:
                return self.reduce(attribute.operation, value, attribute.dimensions, dtype)
            case "put", [value, out, positions]:
                return self.put(value, out, positions, attribute)
            case "rotary", [_, *_] if isinstance(attribute[0], HeadForm):  # Only a pass makes one, and no text.
                return self.node(operation, arguments, node.shape, dtype, attribute)
            case "sum_to", [value]:
                return self.sum_to(value, shape, dtype)
            case "assemble", _:
                return self.assemble(arguments, attribute, shape, dtype)
            case "ones", []:
                return self.ones(shape[1], dtype)
            case "spread", [values, groups]:
                return self.spread(values, groups, shape[0])
            case "route", [ids, weights]:
                return self.route(ids, weights, attribute)
            case "gather" | "combine", [values, tokens, rows]:
                return self.routed(operation, values, tokens, rows)
            case "sort" | "unsort", [values, rows]:
                return self.reorder(operation, values, rows, shape)
        raise ValueError(f"no operation is called {operation} and takes {len(arguments)} arguments")


Rule = Callable[[Builder, Node, Mapping[Node, Node]], Node | None]


def rewritten(program: Program, rule: Rule, input_shape: Callable[[Shape], Shape] = tuple) -> Program:
    """Copies a program node by node. `rule(builder, node, copies)` may return another node in place of a copy."""
    builder, copies = Builder(), dict[Node, Node]()
    copies |= {node: builder.input(node.attribute, input_shape(node.shape), node.dtype) for node in program.inputs}
    for node in program.nodes:
        if node not in copies:
            builder.origin, arguments = node.origin, [copies[argument] for argument in node.arguments]
            copies[node] = builder.node(node.operation, arguments, node.shape, node.dtype, node.attribute)
            copies[node] = rule(builder, node, copies) or copies[node]
    return replace(program, inputs=tuple(builder.inputs), outputs=tuple(copies[node] for node in program.outputs))


def check_limit(name: str, shape: Shape) -> None:
    if any(isinstance(size, int) and size > LARGEST_SIZE for size in shape):
        raise ValueError(f"{name} has shape {shape}, and a dimension may be at most 2^31 - 1")
