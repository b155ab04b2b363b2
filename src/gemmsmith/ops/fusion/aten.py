"""Translates the ATen graph that `make_fx` records into values."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith.formats.table import FORMATS, FP8_DTYPES
from gemmsmith.ir.pointwise import OPERATIONS
from gemmsmith.ops import lists, routes
from gemmsmith.ops.checks import FLOATS, INDEX_DTYPES, Options, check_blocks
from gemmsmith.ops.fusion.rewrites import Builder
from gemmsmith.ops.fusion.values import ROW_WEIGHTS, VIEWS, Coding, Cut, Value, ancestors, unfusable

_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "lift_fresh", "lift_fresh_copy")
_VIEWED_DTYPES = (*INDEX_DTYPES, *FP8_DTYPES, torch.uint8)  # Offsets, as in `ends[1:]`, codes and E8M0 scales.
_OWN_OPERATORS = ("matmul", "list_matmul", "stored", "gather", "weighted_sum", "quantize", "dequantized", "requantized")
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_NUMBER_OPERATIONS = {operator.add: "add", operator.sub: "sub", operator.mul: "mul", operator.truediv: "div",
                      operator.neg: "neg", operator.pow: "pow", operator.abs: "abs"}  # fmt: skip
_POWERS: dict[float, Callable[..., Any]] = {
    1: lambda f, x: f("copy", x),
    2: lambda f, x: f("mul", x, x),
    3: lambda f, x: f("mul", f("mul", x, x), x),
    -1: lambda f, x: f("div", 1, x),
    -2: lambda f, x: f("div", 1, f("mul", x, x)),
    0.5: lambda f, x: f("sqrt", x),
    -0.5: lambda f, x: f("rsqrt", x),
}


def _scaled(f: Any, value: Any, alpha: Any) -> Any:
    return value if alpha == 1 else f("mul", value, alpha)


def _clamp(f: Any, x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else f("clamp_min", x, low)
    return x if high is None else f("clamp_max", x, high)


def _not(f: Any, x: Any) -> Any:
    return f("eq", x, 0)


# Pointwise operations that are written in terms of the table's. Arguments are in the order of ATen's schema.
_SPELLINGS: dict[str, Callable[..., Any]] = {
    "add": lambda f, a, b, alpha: f("add", a, _scaled(f, b, alpha)),
    "sub": lambda f, a, b, alpha: f("sub", a, _scaled(f, b, alpha)),
    "rsub": lambda f, a, b, alpha: f("sub", b, _scaled(f, a, alpha)),
    "addcmul": lambda f, a, b, c, value: f("add", a, _scaled(f, f("mul", b, c), value)),
    "reciprocal": _POWERS[-1],
    "pow": lambda f, x, power: (
        _POWERS[power](f, x) if isinstance(power, int | float) and power in _POWERS else f("pow", x, power)
    ),
    "clamp": _clamp,
    "hardtanh": lambda f, x, low, high: f("where", f("le", x, low), low, f("where", f("ge", x, high), high, x)),
    "gelu": lambda f, x, approximate: f("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "masked_fill": lambda f, x, mask, value: f("where", mask, value, x),
    "isnan": lambda f, x: f("ne", x, x),
    **dict.fromkeys(("logical_not", "bitwise_not"), _not),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda f, a, b: f("where", a, f("ne", b, 0), 0)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda f, a, b: f("where", a, 1, f("ne", b, 0))),
}


class Translator:
    """Each method takes the recorded result, for its shape and dtype, and then the operation's arguments."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.schedules: set[str] = set()
        self._cast_reductions: set[Value] = set()
        self._lists = 0

    def refuse(self, reason: str) -> ValueError:
        return unfusable(self.builder.origin, reason)

    def translate(self, target: Any, result: Any, args: Any, kwargs: Any) -> Any:
        if target is operator.getitem:
            return args[0][args[1]]
        if target in _NUMBER_OPERATIONS:
            return self.builder.apply(_NUMBER_OPERATIONS[target], *args, dtype=torch.float64)
        if not isinstance(target, torch._ops.OpOverload):
            raise self.refuse(f"{getattr(target, '__name__', target)} is not an operation that an epilogue has")
        arguments = [
            args[index] if index < len(args) else kwargs.get(formal.name, formal.default_value)
            for index, formal in enumerate(target._schema.arguments)
        ]
        name = target.overloadpacket.__name__.removesuffix("_")
        tensors = [value for value in (result, *args) if isinstance(value, Tensor | Value)]
        if own := target.namespace == "gemmsmith":
            if name not in _OWN_OPERATORS:
                raise self.refuse("it writes to out, or routes tokens; do that outside the function")
            tensors = []
        elif name in ("slice", "select", *_RESHAPES) and result.dtype in _VIEWED_DTYPES:
            tensors = []
        if target is torch.ops.aten.view.dtype or name in ("mm", "bmm"):
            raise self.refuse("it reinterprets bits" if name == "view" else "write the product with @ or torch.matmul")
        constants = name == "scalar_tensor" or [
            value for value in args if isinstance(value, Value) and value.kind == "constant"
        ]
        for dtype in {tensor.dtype for tensor in tensors if tensor.shape or not constants} - {*FLOATS, torch.bool}:
            raise self.refuse(f"it involves {dtype}, and an epilogue has only floats of 16 bits or more, and bool")
        if name in _RESHAPES:
            return self.builder.reshape(args[0], result.shape)
        if name in _FILLS or name in ("scalar_tensor", "full", "full_like", "new_full"):
            fill = _FILLS.get(name, args[-1])
            if isinstance(fill, Value):
                return self.builder.apply("where", self.builder.constant(1, result.shape), fill, 0, dtype=result.dtype)
            return self.builder.constant(torch.tensor(fill, dtype=result.dtype).item(), result.shape, result.dtype)
        if (method := getattr(self, f"_{name.lstrip('_')}", None)) and (name in _OWN_OPERATORS) == own:
            return method(result, *arguments)
        if name in _SPELLINGS or name in OPERATIONS:
            return self._pointwise(name, result, arguments)
        random = torch.Tag.nondeterministic_seeded in target.tags or name in ("empty_like", "empty")
        raise self.refuse(
            "an epilogue draws no random numbers"
            if random
            else f"{name.strip('_')} is not an operation that an epilogue has"
        )

    def _pointwise(self, name: str, result: Tensor, arguments: list[Any]) -> Value:
        def apply(operation: str, *values: Any) -> Value:
            return self.builder.apply(operation, *values, dtype=result.dtype)

        if name == "div" and len(arguments) == 3 and arguments.pop():
            raise self.refuse("a division that rounds is not an operation that an epilogue has")
        value: Value = _SPELLINGS[name](apply, *arguments) if name in _SPELLINGS else apply(name, *arguments)
        return apply("ne", value, 0) if result.dtype == torch.bool and name == "add" else value

    def _matmul(self, results: Any, *flat: Any) -> list[Value]:
        terms, options = routes.unpacked(flat)
        return self._affine(terms, options, results[0].dtype, None)

    def _list_matmul(self, results: Any, *flat: Any) -> list[Value]:
        members, options = lists.unpacked(flat)
        self._lists += 1
        groups = range(len(members.a))
        return [self._affine(members.member(group), options, results[0].dtype, self._lists)[0] for group in groups]

    def _affine(self, terms: Any, options: Options, dtype: torch.dtype, of_list: int | None) -> list[Value]:
        (a, b, bias, c, offsets, alpha, beta), builder = terms, self.builder
        if dtype not in FLOATS:
            raise self.refuse(f"its operands are {a.dtype}, and an epilogue has only floats")
        self.schedules |= {options.schedule} - {""}

        def apply(operation: str, *values: Any) -> Value:
            return builder.apply(operation, *values, dtype=dtype)

        b = builder.transpose(b) if options.linear else b
        for name, operand, along_k in zip(options.names, (a, b), (False, True), strict=True):
            if operand.kind == "dequantized":
                check_blocks(name, operand.detail.block, operand.detail.transposed == along_k)
        if offsets is None:
            product = builder.product(a, b, dtype, of_list=of_list)
        else:
            product = builder.product(a, b, dtype, offsets)
            bias = bias and builder.group_bias(bias, product)
        value = _scaled(apply, product, alpha)
        if c is not None and beta != 0:
            term = _scaled(apply, c, beta)
            value = apply("add", value, apply("where", beta, term, 0) if isinstance(beta, Value) else term)
        if bias is not None:
            value = apply("add", value, bias)
        return [apply(options.activation, value) if options.activation else value, value]

    def _stored(self, result: Tensor, value: Value, out: Value) -> Value:
        return self.builder.value("stored", (value, out), out.shape, out.dtype)

    def _quantize(self, results: Any, value: Value, format: str, dtype: torch.dtype) -> list[Value]:
        return self.builder.quantized(value, FORMATS[format], dtype)

    def _dequantized(self, result: Tensor, codes: Value, scales: Value, format: str, dtype: torch.dtype) -> Value:
        return self.builder.dequantized([codes, scales], Coding(FORMATS[format], FORMATS[format].block), dtype)

    def _requantized(self, result: Tensor, value: Value, format: str) -> Value:
        own = FORMATS[format]
        return self.builder.dequantized(
            self.builder.quantized(value, own, own.code_dtypes[0]), Coding(own, own.block), value.dtype, value
        )

    def _gather(self, result: Tensor, x: Value, tokens: Value, rows: Value) -> Value:
        return self.builder.routed("gather", x, tokens, rows)

    def _weighted_sum(self, result: Tensor, a: Value, b: Value, bias: Value | None, *rest: Any) -> Value:
        """Each token's sum of `(a @ b + bias) * weights`."""
        (offsets, tokens, rows, weights, dtype), builder = rest, self.builder
        for value in ancestors([a]):
            if value.kind == "reduce" and value.arguments[0].anchor >= 0:
                raise ValueError(f"gate must be pointwise, and has {value.origin}")
        product = builder.product(a, b, dtype, offsets)
        value = builder.value("mul", (product, weights), product.shape, dtype, ROW_WEIGHTS, product.anchor)
        if bias is not None:
            value = builder.apply("add", value, builder.group_bias(bias, product) * weights, dtype=dtype)
        return builder.routed("combine", value, tokens, rows)

    def _to_copy(self, result: Tensor, value: Value, *_: Any) -> Value:
        if result.dtype == torch.bool:
            return self.builder.apply("ne", value, 0, dtype=torch.bool)
        if _is_reduced(value) and value not in self._cast_reductions:  # Its first cast is the one rounding.
            self._cast_reductions.add(cast := self.builder.cast(value, result.dtype))
            return cast
        if result.dtype == torch.float64:
            return self.builder.apply("copy", value, dtype=result.dtype)
        return self.builder.apply(f"to_{str(result.dtype).removeprefix('torch.')}", value, dtype=result.dtype)

    def _clone(self, result: Tensor, value: Value, *_: Any) -> Value:
        return self.builder.apply("copy", value) if value.anchor >= 0 else value

    def _t(self, result: Tensor, value: Value) -> Value:
        return self.builder.transpose(value)

    def _transpose(self, result: Tensor, value: Value, first: int, second: int) -> Value:
        order = list(range(result.ndim))
        if order:
            order[first], order[second] = order[second], order[first]
        return self.builder.permute(value, order)

    def _permute(self, result: Tensor, value: Value, order: list[int]) -> Value:
        return self.builder.permute(value, [index % result.ndim for index in order])

    def _expand(self, result: Tensor, value: Value, *_: Any) -> Value:
        return self.builder.expand(value, result.shape)

    def _slice(self, result: Tensor, value: Value, dimension: int, start: Any, stop: Any, step: int) -> Value:
        size = value.shape[dimension]

        def bound(index: Any, default: int) -> int:
            return default if index is None else max(0, index + size) if index < 0 else size if index >= size else index

        start = bound(start, 0)
        return self.builder.slice(value, Cut(dimension % result.ndim, start, max(start, bound(stop, size)), step))

    def _select(self, result: Tensor, value: Value, dimension: int, index: int) -> Value:
        start = index if index >= 0 else index + value.shape[dimension]
        rank, base = len(value.shape), value.arguments[0] if value.kind == "reshape" else value
        if len(base.shape) == rank - 1 > 0 and base.shape[:-1] == value.shape[:-2] and dimension % rank >= rank - 2:
            width = value.shape[-1]  # The columns were unflattened: into interleaved ones, or into halves.
            interleaved, part = (start, base.shape[-1], width), (start * width, (start + 1) * width, 1)
            return self.builder.slice(base, Cut(rank - 2, *(interleaved if dimension % rank == rank - 1 else part)))
        return self.builder.reshape(self.builder.slice(value, Cut(dimension % rank, start, start + 1, 1)), result.shape)

    def _unbind(self, results: list[Tensor], value: Value, dimension: int) -> list[Value]:
        return [self._select(result, value, dimension, index) for index, result in enumerate(results)]

    def _split(self, results: list[Tensor], value: Value, _: Any, dimension: int) -> list[Value]:
        parts, start = [], 0
        for result in results:
            parts.append(self._slice(result, value, dimension, start, start + result.shape[dimension], 1))
            start += result.shape[dimension]
        return parts

    _split_with_sizes = _split

    def _reduce(self, operation: str, result: Tensor, value: Value, rest: tuple[Any, ...]) -> Value:
        rank = len(value.shape)
        listed = rest[0] if rest and isinstance(rest[0], list | tuple) else None
        dimensions = [index % max(1, rank) for index in listed] if listed and rank else list(range(rank))
        return self.builder.reshape(self.builder.reduce(operation, value, dimensions, result.dtype), result.shape)

    def _sum(self, result: Tensor, value: Value, *rest: Any) -> Value:
        return self._reduce("sum", result, value, rest)

    def _mean(self, result: Tensor, value: Value, *rest: Any) -> Value:
        return self._reduce("mean", result, value, rest)

    def _amax(self, result: Tensor, value: Value, *rest: Any) -> Value:
        return self._reduce("amax", result, value, rest)

    def _max(self, result: Any, value: Value, *rest: Any) -> Value:
        if rest:
            raise self.refuse("an epilogue keeps no indices; use amax")
        return self._reduce("amax", result, value, ())


def _is_reduced(value: Value) -> bool:
    return value.kind == "reduce" or (value.kind in VIEWS and value.arguments[0].kind == "reduce")
