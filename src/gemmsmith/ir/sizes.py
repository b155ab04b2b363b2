"""Sizes and numbers that are known only when a program runs.

The symbols `s0`, `s1`, ... stand for sizes, and `n0`, `n1`, ... for a call's Python numbers. An expression over them
is plain data. Every function here takes plain numbers too, and then simply computes.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from gemmsmith import internals

Size = Any  # An int, or a Symbolic that gives one.
Shape = tuple[Size, ...]
Values = Mapping[str, Any]  # Each symbol's value. Under torch.compile that may be one of PyTorch's own symbols.


def _broadcast(a: Any, b: Any) -> Any:
    if internals.is_surely(a == 1):
        return b
    if not (isinstance(a, int) and isinstance(b, int)) and not internals.is_surely(b == 1):
        internals.assume(a == b)  # As PyTorch does for sizes that depend on data.
    return a


def _clamp_index(index: Any, size: Any) -> Any:
    return torch.sym_max(0, index + size) if index < 0 else torch.sym_min(index, size)


class Arithmetic(NamedTuple):
    compute: Callable[..., Any]
    infix: str | None = None  # How the text spells it, if not as a call.


ARITHMETIC = {
    "add": Arithmetic(operator.add, "+"),
    "sub": Arithmetic(operator.sub, "-"),
    "mul": Arithmetic(operator.mul, "*"),
    "truediv": Arithmetic(operator.truediv, "/"),
    "floordiv": Arithmetic(operator.floordiv, "//"),
    "mod": Arithmetic(operator.mod, "%"),
    "pow": Arithmetic(operator.pow, "**"),
    "or_": Arithmetic(operator.or_, "|"),
    "eq": Arithmetic(operator.eq, "=="),
    "ne": Arithmetic(operator.ne, "!="),
    "lt": Arithmetic(operator.lt, "<"),
    "le": Arithmetic(operator.le, "<="),
    "gt": Arithmetic(operator.gt, ">"),
    "ge": Arithmetic(operator.ge, ">="),
    "neg": Arithmetic(operator.neg),
    "abs": Arithmetic(operator.abs),
    "max": Arithmetic(torch.sym_max),
    "min": Arithmetic(torch.sym_min),
    "broadcast": Arithmetic(_broadcast),
    "clamp_index": Arithmetic(_clamp_index),  # A slice's bound, which may count from the end, brought into range.
}


class Symbolic(NamedTuple):
    """A symbol, whose one argument is its name, or a row of ARITHMETIC applied to numbers and other expressions.

    `==` compares the expressions themselves, so it holds only where two sizes are certain to be equal.
    """

    operation: str
    arguments: tuple[Any, ...]

    def __add__(self, other: Any) -> Any:
        return self if other == 0 else compute("add", self, other)

    def __mul__(self, other: Any) -> Any:
        return self if other == 1 else compute("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__  # type: ignore[misc]

    def __sub__(self, other: Any) -> Any:
        return self if other == 0 else 0 if other == self else compute("sub", self, other)

    def __rsub__(self, other: Any) -> Any:
        return compute("sub", other, self)

    def __floordiv__(self, other: Any) -> Any:
        return self if other == 1 else compute("floordiv", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return compute("floordiv", other, self)

    def __mod__(self, other: Any) -> Any:
        return 0 if other == 1 else compute("mod", self, other)

    def __bool__(self, *_: Any) -> bool:
        raise TypeError(f"{self} is not known until the program runs")

    __lt__ = __le__ = __gt__ = __ge__ = __bool__  # type: ignore[misc]

    def __repr__(self) -> str:
        if self.operation == "symbol":
            return str(self.arguments[0])
        if (infix := ARITHMETIC[self.operation].infix) is None:
            return f"{self.operation}({', '.join(map(repr, self.arguments))})"
        return f" {infix} ".join(f"({side!r})" if _needs_brackets(side) else repr(side) for side in self.arguments)


def _needs_brackets(number: Any) -> bool:
    if isinstance(number, Symbolic):
        return number.operation != "symbol" and ARITHMETIC[number.operation].infix is not None
    return repr(number).startswith("-")


def symbol(name: str) -> Symbolic:
    return Symbolic("symbol", (name,))


def compute(operation: str, *arguments: Any) -> Any:
    """Applies a row of ARITHMETIC: at once if every argument is known, and otherwise as an expression."""
    if Symbolic in map(type, arguments):
        return Symbolic(operation, arguments)
    return ARITHMETIC[operation].compute(*arguments)


def equal(a: Size, b: Size) -> Any:
    return a == b or compute("eq", a, b)


def either(*conditions: Any) -> Any:
    if any(condition is True for condition in conditions):
        return True
    open_ones = [condition for condition in conditions if condition is not False]
    return functools.reduce(functools.partial(compute, "or_"), open_ones) if open_ones else False


def element_count(shape: Iterable[Size]) -> Size:
    return math.prod(shape)


def evaluate(number: Any, values: Values) -> Any:
    """Returns the value of a number or an expression. The expression may be made of plain tuples."""
    if not isinstance(number, tuple):
        return number
    operation, arguments = number
    if operation == "symbol":
        return values[arguments[0]]
    return ARITHMETIC[operation].compute(*[evaluate(argument, values) for argument in arguments])


def substitute(item: Any, values: Values) -> Any:
    """Replaces the symbols that `values` has, in an expression or in tuples and records that hold some."""
    if not isinstance(item, tuple):
        return item
    if type(item) is Symbolic:
        if item.operation == "symbol":
            return values.get(item.arguments[0], item)
        return compute(item.operation, *[substitute(argument, values) for argument in item.arguments])
    parts = [substitute(part, values) for part in item]
    return tuple(parts) if type(item) is tuple else type(item)(*parts)


def symbols_in(item: Any) -> Iterator[str]:
    """Yields a symbol's name each time that it occurs in an expression, or in tuples that hold some."""
    if type(item) is Symbolic and item.operation == "symbol":
        yield item.arguments[0]
    elif isinstance(item, tuple):
        for part in item:
            yield from symbols_in(part)


def term_count(number: Any) -> int:
    return 1 + sum(map(term_count, number.arguments)) if type(number) is Symbolic else 1
