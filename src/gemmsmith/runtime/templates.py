"""Works out a pure function of sizes once, as a *template* that quickly gives its result at other sizes.

The function runs on stand-ins for its integers, which write down each sum and product that it takes and each comparison
that it makes. Any other use of one, such as hashing it, is written down as a comparison with its value. The template is
those lines, and then the result built from them. Wherever the comparisons come out alike, the function would take the
same path to the same result, so it needs no list of what it depends on. It must only not ask `type(size) is int`.
"""

import dataclasses
import numbers
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from gemmsmith.runtime import cache

Result = TypeVar("Result")
Template = Callable[..., Any]  # Takes the sizes. It returns None where the function would take another path.

_MOST_TEMPLATES = 32  # Of one structure. A function that needs the very value of a size gets one for each value.
_MOST_SIZES = 128  # With more, as in a long list of products, making a template would stall the first call.
_WEIGHT = 4  # In the cache.
_ESCAPED = "the function kept a size from an earlier call, as a cache would"


def templated(function: Callable[..., Result], structure: tuple[Hashable, ...], sizes: Sequence[int]) -> Result:
    """Returns `function(*structure, sizes)`, which is plain data. Calls may share its parts, so none may be changed."""
    templates: list[Template] = cache.cached((function, structure, len(sizes)), list, _WEIGHT)
    for template in templates:
        if (result := template(*sizes)) is not None:
            return result  # type: ignore[no-any-return]
    if len(templates) >= _MOST_TEMPLATES or len(sizes) > _MOST_SIZES:
        return function(*structure, sizes)
    writer = _Writer(sizes)
    templates.append(template := writer.template(function(*structure, writer.sizes)))
    return template(*sizes)  # type: ignore[no-any-return]


def _operation(symbol: str, compute: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: "_Size", other: Any) -> Any:
        assert type(other) is not _Size or other.writer is self.writer, _ESCAPED
        if not isinstance(other, numbers.Number):
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        if not isinstance(other, int):
            return compute(*(int(side) if side is self else side for side in (a, b)))
        return self.writer.computed(f"{_text(a)} {symbol} {_text(b)}", compute(_value(a), _value(b)))

    return method


def _by_value(compute: Callable[..., Any]) -> Any:
    return lambda self, *others: compute(int(self), *others)


def _text(number: Any) -> str:
    return number.name if type(number) is _Size else str(int(number))


def _value(number: Any) -> int:
    return number.value if type(number) is _Size else int(number)


class _Size:
    """Stands in for an integer. It is no subclass of `int`, whose value C code could read unseen."""

    __slots__ = "name", "value", "writer"

    def __init__(self, writer: "_Writer", name: str, value: int) -> None:
        self.writer, self.name, self.value = writer, name, value

    def __index__(self) -> int:
        self.writer.computed(f"{self.name} == {self.value}", True)
        return self.value

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return 0 - self

    __class__ = int  # type: ignore[assignment]  # For `isinstance`.
    __add__, __radd__ = _operation("+", operator.add), _operation("+", operator.add, reflected=True)
    __sub__, __rsub__ = _operation("-", operator.sub), _operation("-", operator.sub, reflected=True)
    __mul__, __rmul__ = _operation("*", operator.mul), _operation("*", operator.mul, reflected=True)
    __mod__, __rmod__ = _operation("%", operator.mod), _operation("%", operator.mod, reflected=True)
    __floordiv__ = _operation("//", operator.floordiv)
    __rfloordiv__ = _operation("//", operator.floordiv, reflected=True)
    __eq__, __ne__ = _operation("==", operator.eq), _operation("!=", operator.ne)
    __lt__, __le__ = _operation("<", operator.lt), _operation("<=", operator.le)
    __gt__, __ge__ = _operation(">", operator.gt), _operation(">=", operator.ge)
    __hash__, __repr__, __format__, __abs__ = _by_value(hash), _by_value(repr), _by_value(format), _by_value(abs)
    __truediv__, __rtruediv__ = _by_value(operator.truediv), _by_value(lambda size, other: other / size)
    __pow__, __rpow__ = _by_value(operator.pow), _by_value(lambda size, other: other**size)


class _Writer:
    """Writes a template's source."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes: list[Any] = [_Size(self, f"s{index}", size) for index, size in enumerate(sizes)]
        self._lines: list[str] = []
        self._known: dict[str, Any] = {}  # By expression.
        self._built: dict[int, str | None] = {}  # By the identity of a part of the result.
        self._constants: dict[str, Any] = {}

    def computed(self, expression: str, value: int) -> Any:
        """Returns the answer to a comparison, which the template will check, or else a stand-in for the value."""
        if expression not in self._known:
            if isinstance(value, bool):
                self._lines.append(f"if {'not ' * value}{expression}: return None")
                self._known[expression] = value
            else:
                self._known[expression] = _Size(self, self._assigned(expression), value)
        return self._known[expression]

    def template(self, result: Any) -> Template:
        returned = self._name(result)
        body = "\n    ".join([*self._lines, f"return {returned}"])
        source = f"def template({', '.join(size.name for size in self.sizes)}):\n    {body}"
        exec(compile(source, "<gemmsmith template>", "exec"), self._constants)
        return self._constants["template"]  # type: ignore[no-any-return]

    def _assigned(self, expression: str) -> str:
        self._lines.append(f"v{len(self._lines)} = {expression}")
        return f"v{len(self._lines) - 1}"

    def _name(self, item: Any) -> str:
        return self._variable(item) or self._constant(item)

    def _constant(self, item: Any) -> str:
        self._constants[name := f"c{id(item)}"] = item
        return name

    def _variable(self, item: Any) -> str | None:
        """Writes the lines that build an item and returns its name, or None if it holds no size."""
        if type(item) is _Size:
            assert item.writer is self, _ESCAPED
            return item.name
        if id(item) not in self._built:
            parts, build = _taken_apart(item)
            self._built[id(item)] = None
            if any(map(self._variable, parts)):
                listed = "".join(f"{self._name(part)}, " for part in parts)
                self._built[id(item)] = self._assigned(
                    f"{self._constant(build)}({self._constant(type(item))}, ({listed}))"
                )
        return self._built[id(item)]


def _taken_apart(item: Any) -> tuple[Sequence[Any], Callable[[Any, Any], Any] | None]:
    """Returns an item's parts, and a function that makes one like it from its type and other parts."""
    if isinstance(item, tuple):
        return item, tuple.__new__
    if type(item) is list:
        return item, operator.call
    if type(item) is dict:
        return [*item.keys(), *item.values()], _new_dict
    if dataclasses.is_dataclass(item):
        return [getattr(item, name) for name in item.__dataclass_fields__], _new_record
    if item is None or isinstance(item, str | numbers.Number | torch.dtype):
        return (), None
    raise TypeError(f"a template cannot hold a {type(item).__name__}, which might hide a size")


def _new_dict(kind: Any, parts: Sequence[Any]) -> Any:
    return kind(zip(parts, parts[len(parts) // 2 :], strict=False))


def _new_record(kind: Any, parts: Sequence[Any]) -> Any:
    """Sets the fields as `copy` would. The template has already done the work of any `__post_init__`."""
    record = object.__new__(kind)
    for name, part in zip(kind.__dataclass_fields__, parts, strict=True):
        object.__setattr__(record, name, part)
    return record
