"""Turns nodes of Inductor's graphs into a program's, with the tracer's tables.

As in Inductor's own kernels, a value is rounded only where it is stored. Each of the compiler's symbolic sizes becomes
one term, so sizes that it knows to be equal are equal here too.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gemmsmith import internals
from gemmsmith.formats.table import FP8_DTYPES, ROWS, WHOLE
from gemmsmith.frontend.inductor import graphs
from gemmsmith.frontend.inductor.graphs import name_of, value_of
from gemmsmith.frontend.operator import program_of
from gemmsmith.frontend.recording import Recording
from gemmsmith.frontend.tracer.arithmetic import SPELLINGS
from gemmsmith.ir.layout import FLOAT_DTYPES
from gemmsmith.ir.program import Cut, Decoding, Node
from gemmsmith.ir.sizes import Shape, Size, compute, substitute, symbol
from gemmsmith.passes.norms import without_casts

POINTWISE = {
    *("add", "sub", "rsub", "mul", "div", "neg", "abs", "pow", "reciprocal", "exp", "log", "sqrt", "rsqrt", "erf"),
    *("tanh", "sigmoid", "relu", "silu", "gelu", "maximum", "minimum", "clamp_min", "clamp_max", "where"),
    *("eq", "ne", "lt", "le", "gt", "ge", "logical_not", "logical_and", "logical_or", "bitwise_and", "bitwise_or"),
    *("full", "scalar_tensor", graphs.CAST),
}

_EPILOGUE_DTYPES = (*FLOAT_DTYPES, torch.bool)
_SYMPY_OPERATIONS = {"Add": "add", "Mul": "mul", "FloorDiv": "floordiv"}


class Unliftable(ValueError):
    """A program has no such operation. The message says why, in the words of a reason to leave a product."""


def _never(question: Any) -> Any:
    raise Unliftable("it needs the value of a size that changes")


def fold_size(expression: Any, known: Callable[[Any], Any], apply: Callable[..., Any]) -> Any:
    """Builds one of SymPy's expressions from the parts that are `known`, and returns None if it cannot."""
    if isinstance(expression, int) or expression.is_Integer:
        return int(expression)
    if (found := known(expression)) is not None:
        return found
    if not (operation := _SYMPY_OPERATIONS.get(type(expression).__name__)):
        return None
    parts = [fold_size(part, known, apply) for part in expression.args]
    return None if any(part is None for part in parts) else functools.reduce(functools.partial(apply, operation), parts)


class Lifter(Recording):
    """Builds a program from a graph. `values` has the node, or the list of nodes, that each of the graph's became."""

    def __init__(self) -> None:
        super().__init__((), _never, concrete=False)
        self.values: dict[fx.Node, Any] = {}
        self.symbols: dict[str, torch.SymInt] = {}  # The compiler's size behind each of ours.
        self._terms: dict[Any, Size] = {}

    def size(self, size: Any, as_a_symbol: bool = False) -> Size:
        if isinstance(expression := internals.size_expression(size), int):
            return expression
        if expression not in self._terms:
            term = None if as_a_symbol else fold_size(expression, self._terms.get, compute)
            if term is None:
                self.symbols[name := f"s{len(self.symbols)}"] = size
                term = symbol(name)
            self._terms[expression] = term
        return self._terms[expression]

    def shape_of(self, node: fx.Node) -> Shape:
        return tuple(map(self.size, value_of(node).shape))

    def take_as_input(self, node: fx.Node) -> None:
        shape = tuple(self.size(size, as_a_symbol=True) for size in value_of(node).shape)
        self.values[node] = self.input(f"t{len(self.inputs)}", shape, value_of(node).dtype)

    def lift(self, node: fx.Node) -> Any:
        """Lifts a node whose arguments have values already, or raises `Unliftable`."""
        name, tensors = name_of(node), [value_of(argument) for argument in (node, *node.all_input_nodes)]
        rule = _RULES.get(name, _pointwise if name in POINTWISE else None)
        if rule is None or len({tensor.device for tensor in tensors if isinstance(tensor, Tensor)}) > 1:
            raise Unliftable(f"gemmsmith has no {name} with these arguments")
        try:
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._argument)
            lifted = rule(self, node, *[list(arg) if isinstance(arg, list) else arg for arg in args], **kwargs)
        except Unliftable:
            raise
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise Unliftable(f"gemmsmith has no {name} with these arguments") from error
        self.values[node] = self._as_the_graph_has(node, lifted) if isinstance(lifted, Node) else lifted
        return self.values[node]

    def _argument(self, node: fx.Node) -> Any:
        return value_of(node) if isinstance(value_of(node), torch.SymInt | int) else self.values[node]

    def _as_the_graph_has(self, node: fx.Node, lifted: Node) -> Node:
        if (shape := self.shape_of(node)) != lifted.shape:
            if lifted.is_pointwise or len(shape) != lifted.ndim:
                raise Unliftable("its sizes are not known to be alike")
            lifted = self.reshape(lifted, shape)
        return self.cast(lifted, value_of(node).dtype)


def _plain(*arguments: Any) -> None:
    if any(isinstance(argument, torch.SymInt) for argument in arguments):
        _never(arguments)


def _pointwise(lifter: Lifter, node: fx.Node, *args: Any, **kwargs: Any) -> Node:
    name, dtype = name_of(node), value_of(node).dtype
    if name in ("full", "scalar_tensor") and dtype in _EPILOGUE_DTYPES:
        return SPELLINGS["full"](lifter, lifter.shape_of(node), args[name == "full"], dtype=dtype)  # type: ignore[no-any-return]
    _plain(*args, *kwargs.values())
    if not {dtype, *(argument.dtype for argument in args if isinstance(argument, Node))} <= {*_EPILOGUE_DTYPES}:
        raise Unliftable("an epilogue has only floats of 16 and 32 bits, and masks")
    if name == graphs.CAST:
        return lifter.apply("ne", args[0], 0.0, dtype=dtype) if dtype == torch.bool else lifter.cast(args[0], dtype)
    return _shortened(lifter, SPELLINGS[name](lifter, *args, **kwargs))


def _shortened(lifter: Lifter, value: Node) -> Node:
    """Puts together again the activations that Inductor took apart, for which an epilogue needs fewer instructions."""
    if value.operation == "div" and (exponential := _plus_one(value.arguments[1], "exp")):
        (negated,), above = exponential.arguments, value.arguments[0]
        if negated.operation == "neg" and negated.arguments == (above,):
            return lifter.apply("silu", above)
        if negated.operation == "neg" and _is_one(above):
            return lifter.apply("sigmoid", *negated.arguments)
    if value.operation == "sub" and _is_one(value.arguments[0]) and (square := value.arguments[1]).operation == "mul":
        first, second = square.arguments
        if first is second and first.operation == "tanh":  # The slope of a tanh, which the next rule also takes.
            sigmoid = lifter.apply("sigmoid", lifter.apply("mul", *first.arguments, 2.0))
            return lifter.apply("mul", lifter.apply("mul", sigmoid, lifter.apply("sub", 1.0, sigmoid)), 4.0)
    if error := _plus_one(value, "erf"):
        return lifter.apply("mul", lifter.apply("ndtr", lifter.apply("mul", *error.arguments, math.sqrt(2))), 2.0)
    if tangent := _plus_one(value, "tanh"):
        return lifter.apply("mul", lifter.apply("sigmoid", lifter.apply("mul", *tangent.arguments, 2.0)), 2.0)
    return value


def _is_one(value: Node) -> bool:
    return (value.operation, value.shape, value.attribute) == ("number", (), 1)


def _plus_one(value: Node, operation: str) -> Node | None:
    """Returns the first argument, if the value adds 1 to the result of this operation."""
    if value.operation != "add" or not _is_one(value.arguments[1]):
        return None
    first = without_casts(value.arguments[0])
    return first if first.operation == operation and first.shape == value.shape else None


def _reshape(lifter: Lifter, node: fx.Node, value: Node, *_: Any, **__: Any) -> Node:
    if value.dtype != value_of(node).dtype:
        raise Unliftable("it reinterprets bits")
    return lifter.reshape(value, lifter.shape_of(node))


def _slice(
    lifter: Lifter, _: fx.Node, value: Node, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Node:
    _plain(start, end, step)
    first, last, step = slice(start, end, step).indices(lifter.ask(value.shape[dim]))
    return lifter.slice(value, Cut(dim % value.ndim, first, max(first, last), step))


def _select(lifter: Lifter, node: fx.Node, value: Node, dim: int, index: int) -> Node:
    _plain(index)
    return lifter.reshape(_slice(lifter, node, value, dim, index, index + 1 or None), lifter.shape_of(node))


def _split(lifter: Lifter, node: fx.Node, value: Node, _: Any, dim: int = 0) -> list[Node]:
    parts, start = [], 0
    for part in value_of(node):
        parts.append(_slice(lifter, node, value, dim, start, start := start + lifter.ask(lifter.size(part.shape[dim]))))
    return parts


def _unbind(lifter: Lifter, node: fx.Node, value: Node, dim: int = 0) -> list[Node]:
    parts = [_slice(lifter, node, value, dim, index, index + 1) for index in range(len(value_of(node)))]
    return [lifter.reshape(part, tuple(map(lifter.size, value_of(node)[0].shape))) for part in parts]


def _index_put(
    lifter: Lifter, _: fx.Node, cache: Node, indices: Sequence[Any], values: Node, accumulate: bool = False
) -> Node:
    *skipped, positions = indices
    if accumulate or any(skipped) or (positions.ndim, positions.dtype, values.ndim) != (1, torch.int64, cache.ndim):
        raise Unliftable("it is no store at some positions")
    return lifter.put(values, cache, positions, len(skipped))


def _product(lifter: Lifter, node: fx.Node, a: Node, b: Node, *_: Any, **__: Any) -> Node:
    if not a.dtype.is_floating_point or a.dtype != b.dtype:
        raise Unliftable(f"its operands are {a.dtype}")
    return lifter.product(a, b, value_of(node).dtype)


def _added_product(
    lifter: Lifter, node: fx.Node, c: Node, a: Node, b: Node, *_: Any, beta: Any = 1, alpha: Any = 1
) -> Node:
    _plain(alpha, beta)
    value = _product(lifter, node, a, b)
    value = value if alpha == 1 else lifter.apply("mul", value, float(alpha))
    addend = c if beta == 1 else lifter.apply("mul", c, float(beta))
    return value if beta == 0 else lifter.apply("add", value, addend, dtype=value.dtype)


def _grouped(
    lifter: Lifter, node: fx.Node, a: Node, b: Node, offs: Node | None = None, bias: None = None, out_dtype: Any = None
) -> Node:
    if bias or (a.ndim == 3) != (offs is None):
        raise Unliftable("its groups cut the columns")
    return lifter.product(a, b, value_of(node).dtype, offs) if offs else _product(lifter, node, a, b)


def _scaled(
    lifter: Lifter, node: fx.Node, a: Node, b: Node, scale_a: Node, scale_b: Node, bias: Node | None = None,
    scale_result: None = None, out_dtype: Any = None, use_fast_accum: bool = False,
) -> Node:  # fmt: skip
    dtype = value_of(node).dtype
    if scale_result or dtype not in _EPILOGUE_DTYPES or a.dtype not in FP8_DTYPES or scale_a.dtype != torch.float32:
        raise Unliftable("gemmsmith takes it only with FP8 operands, fp32 scales and a wider result")
    weight = _with_scales(lifter, lifter.transpose(b), lifter.transpose(scale_b))
    value = lifter.product(_with_scales(lifter, a, scale_a), lifter.transpose(weight), dtype)
    return lifter.apply("add", value, bias, dtype=dtype) if bias else value


def _with_scales(lifter: Lifter, codes: Node, scales: Node) -> Node:
    if all(size == 1 for size in scales.shape):
        scales = lifter.reshape(scales, (1, 1))
    for format in (ROWS[key] for key in ("fp8", "fp8_row", "fp8_group", "fp8_block")):
        # PyTorch pads each line of a weight's block scales to a multiple of four.
        is_padded = format.block[1] != WHOLE and lifter.ask(codes.shape[1]) % (4 * format.block[1])
        if scales.shape == format.scales_shape(codes.shape) and not is_padded:
            return lifter.dequantize([codes, scales], Decoding(format.key, format.block), torch.bfloat16)
    raise Unliftable("its scales are in none of gemmsmith's formats")


def _inlined(
    lifter: Lifter, _: fx.Node, text: str, tensors: Sequence[Node], sizes: Sequence[Any], numbers: Sequence[Any]
) -> list[Node]:
    program = program_of(text)
    has_lists = any(node.operation == "product" and node.attribute.list_key for node in program.nodes)
    if program.schedule or has_lists or not all(isinstance(number, int | float) for number in numbers):
        raise Unliftable("it has a schedule, a list or a number that changes")
    values = program.size_values([tensor.shape for tensor in tensors], [*map(lifter.size, sizes)])
    values |= {f"n{index}": number for index, number in enumerate(numbers)}
    copies: dict[Node, Any] = dict(zip(program.inputs, tensors, strict=True))
    for node in program.nodes:
        if node not in copies:
            shape, attribute = substitute((node.shape, node.attribute), values)
            copies[node] = lifter.rebuild(node, [copies[argument] for argument in node.arguments], shape, attribute)
    for condition, message, shown in program.checks:
        lifter.require(substitute(condition, values), message, *substitute(shown, values))
    return [copies[output] for output in program.outputs]


def _spelled(lifter: Lifter, node: fx.Node, *args: Any, **kwargs: Any) -> Any:
    if value_of(node).dtype not in FLOAT_DTYPES:
        raise Unliftable("an epilogue has only floats of 16 and 32 bits")
    return SPELLINGS[name_of(node)](lifter, *args, **kwargs)


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*graphs.RESHAPES, "clone"), _reshape),
    "permute": lambda lifter, _, value, order: lifter.permute(value, [index % value.ndim for index in order]),
    "expand": lambda lifter, node, value, *_, **__: lifter.expand(value, lifter.shape_of(node)),
    "slice": _slice,
    "select": _select,
    "unbind": _unbind,
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    "getitem": lambda _, __, parts, index: operator.getitem(parts, index),
    **dict.fromkeys(("cat", *graphs.REDUCTIONS), _spelled),
    "index_put": _index_put,
    **dict.fromkeys(("mm", "bmm"), _product),
    **dict.fromkeys(("addmm", "baddbmm"), _added_product),
    "_grouped_mm": _grouped,
    "_scaled_mm": _scaled,
    graphs.OURS: _inlined,
}


class LiftedGraph:
    """A whole graph, in which each tensor that cannot be lifted is an input. It serves to look for patterns."""

    def __init__(self, graph: fx.Graph) -> None:
        lifter = Lifter()
        self.values = lifter.values
        self.refusals: dict[fx.Node, str] = {}
        for node in graph.nodes:
            try:
                lifter.lift(node)
            except Unliftable as error:
                self.refusals[node] = str(error)
                if isinstance(value_of(node), Tensor):
                    lifter.values[node] = lifter.input(node.name, lifter.shape_of(node), value_of(node).dtype)

    def has(self, node: fx.Node) -> bool:
        return node not in self.refusals

    def is_pointwise(self, node: fx.Node) -> bool:
        return self.has(node) and name_of(node) in POINTWISE and not graphs.is_view(node)
