"""Builds the program of one call, and has the stand-ins for tensors and numbers that a user's function is given.

A stand-in records what is done to it and holds no value. Where Python needs one, to branch for instance, the recording
asks for it, and the answer becomes a *guard*: the program then serves every call that gives the same answers.
"""

import contextlib
import linecache
import math
import numbers
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from gemmsmith import internals
from gemmsmith.frontend import closures
from gemmsmith.frontend.quantized import Form, QuantizedTensor
from gemmsmith.ir.builder import Builder
from gemmsmith.ir.exchange import Exchange
from gemmsmith.ir.program import Decoding, Node, unfusable
from gemmsmith.ir.sizes import Symbolic, compute, element_count, substitute, symbol, symbols_in, term_count
from gemmsmith.planning.schedule import Schedule, ScheduleError, to_text

_MOST_TERMS = 64  # Of an expression. A longer one is asked for its value, so that the text stays short.
_NOWHERE = torch.device("meta")
_DEVICE_TYPES = ("cuda", "cpu", "meta", "mps", "xpu")
_ADVICE = {
    "sharded": ". Only linear, matmul and their modules take DTensors, as all of a call's tensors; pass .to_local()",
    "nested": ". Only the input of linear, matmul and their modules may be nested, in torch.jagged; pass .values()",
}

Build = Callable[..., Any]  # Takes a Recording and a call's arguments, with a node for each tensor.


class _Thread(threading.local):
    recording: "Recording | None" = None  # While a user's function is being traced.
    interceptor: Callable[..., None] | None = None  # While `explain` looks at a call.


thread = _Thread()


class Description(NamedTuple):
    """All that a program may know of a tensor."""

    dtype: torch.dtype
    ndim: int
    device: torch.device
    layout: str  # "strided", or what else it is.


@dataclass(eq=False)
class Memory:
    """What eager PyTorch would have allocated, which a tensor shares with its views."""

    is_input: bool = False
    version: int = 0
    last_change: str = ""


def check_schedule(schedule: Any) -> None:
    if not (schedule is None or isinstance(schedule, Schedule)):
        raise TypeError(f"schedule must be a gemmsmith.Schedule, not {schedule.__class__.__name__}")


class Recording(Builder):
    def __init__(self, descriptions: Sequence[Description], answer: Callable[[Symbolic], Any], concrete: bool) -> None:
        """With `concrete`, a user's function is given real numbers and sizes."""
        super().__init__()
        self.guards: dict[Symbolic, Any] = {}
        self.devices: dict[Node, torch.device] = {}
        self.device = next((tensor.device for tensor in descriptions if tensor.ndim), torch.device("cpu"))
        self.grad_enabled = torch.is_grad_enabled()
        self.input_name = self._subject = ""
        self.has_traced = self.has_symbols = False  # Whether a user's function has run, and has been given any symbol.
        self.name = ""  # Of the program, if not that of the function that builds it.
        self.exchange: Exchange | None = None
        self.operation_count = self.list_count = 0
        self.in_float64 = ""  # The origin of some arithmetic of the user's in float64.
        self.rounded_sums: set[Node] = set()
        self.puts: dict[Node, Node] = {}  # By the input that each stores into.
        self._descriptions, self._answer, self._concrete = iter(descriptions), answer, concrete
        self._schedules: set[str] = set()
        self._sizes = self._numbers = 0

    def ask(self, number: Any) -> Any:
        """Returns the value of an expression in this call, and guards on it."""
        if type(number) is not Symbolic:
            return number
        if number not in self.guards:
            self.guards[number] = self._answer(number)
        return self.guards[number]

    def require(self, condition: Any, message: str, *values: Any) -> None:
        if condition is False:  # It fails at any size. The message is that of the first failure at this call's sizes.
            failed = (check for check in self.checks.values() if not self.ask(check.condition))
            _, message, values = next(failed, (None, message, values))
            message = message.removeprefix(self._subject)
            values = substitute(values, {name: self.ask(symbol(name)) for name in symbols_in(values)})
        super().require(condition, message if condition is False else self._subject + message, *values)

    @contextlib.contextmanager
    def about(self, subject: str) -> Iterator[None]:
        """Starts the message of every error inside, and of every check, with `subject`."""
        outer, self._subject = self._subject, subject
        try:
            yield
        except (TypeError, ValueError) as error:
            raise type(error)(f"{subject}{error}") from None
        finally:
            self._subject = outer

    def refuse(self, reason: str) -> ValueError:
        return unfusable(self.origin, reason)

    def use_schedule(self, schedule: Any) -> None:
        check_schedule(schedule)
        if schedule is not None:
            self._schedules |= {to_text(schedule)} - {""}
        if len(self._schedules) > 1:
            given = sorted(self._schedules)
            raise ScheduleError(f"a fused function has one schedule for all its products, and was given {given}")

    @property
    def schedule(self) -> str:
        return "".join(self._schedules)

    def device_of(self, node: Node) -> torch.device:
        return self.devices.get(node.arguments[0] if node.is_quantized else node, self.device)

    # The leaves of the call's arguments.

    def tensor(self, suffix: str = "") -> "Traced":
        dtype, ndim, device, layout = next(self._descriptions)
        if layout != "strided":
            advice = _ADVICE.get(layout, "")
            raise TypeError(f"{self.input_name} must be a dense tensor, not a {layout} one{advice}")
        node = self.input(
            self.input_name + suffix, tuple(symbol(f"s{self._sizes + index}") for index in range(ndim)), dtype
        )
        self._sizes += ndim
        self.devices[node] = device
        return self.traced(node, Memory(is_input=True), "sliced")

    def quantized_tensor(self, form: Form) -> "Traced":
        parts = [self.tensor().node, *(self.tensor(f"'s {part.name}").node for part in form.row.parts[1:])]
        decoding = Decoding(form.format, form.row.block, form.transposed)
        return self.traced(self.dequantize(parts, decoding, form.dtype), Memory(is_input=True), "sliced")

    def python_float(self) -> Any:
        self._numbers += 1
        return self.traced_number(symbol(f"n{self._numbers - 1}"), TracedFloat)

    # Between nodes and stand-ins.

    def traced(self, node: Node, memory: Memory | None = None, layout: str = "dense") -> "Traced":
        kind = TracedQuantized if node.is_quantized else Traced
        tensor: Traced = internals.make_wrapper(kind, (1,) * node.ndim, dtype=node.dtype, device=_NOWHERE)
        tensor.recording, tensor.memory, tensor.order = self, memory or Memory(), layout
        tensor.become(node)
        return tensor

    def traced_number(self, number: Any, kind: type["TracedNumber"]) -> Any:
        if type(number) is not Symbolic or self._concrete or term_count(number) > _MOST_TERMS:
            return self.ask(number)
        self.has_symbols = True
        return kind(self, number)

    def nodes_of(self, item: Any) -> Any:
        """Replaces a stand-in, or those that a list or tuple holds itself, by nodes and expressions."""
        if type(item) in (tuple, list, Shape, torch.Size):
            return (list if type(item) is list else tuple)(map(self._node_of, item))
        return self._node_of(item)

    def _node_of(self, item: Any) -> Any:
        if isinstance(item, TracedNumber):
            return _term(item, self)
        if isinstance(item, numbers.Real) and not isinstance(item, int | float):  # One of NumPy's.
            return int(item) if isinstance(item, numbers.Integral) else float(item)
        if isinstance(item, Tensor) and getattr(item, "recording", None) is not self:
            raise self.refuse("it uses a tensor that the function does not name itself; pass it in as an argument")
        return item.node if isinstance(item, Traced) else item

    def run(self, build: Build, arguments: Sequence[Any]) -> Any:
        """Adds an operation's nodes, and returns its result with stand-ins for them."""
        result = build(self, *map(self.nodes_of, arguments))
        if type(result) is list:
            return [self.traced(item) if isinstance(item, Node) else item for item in result]
        return self.traced(result) if isinstance(result, Node) else result

    @contextlib.contextmanager
    def at_users_line(self, name: str) -> Iterator[None]:
        """Notes, on the nodes that are made inside, the operation and the line of the user's that calls it."""
        frame: Any = sys._getframe(2)
        while frame and closures.is_library_file(frame.f_code.co_filename) and frame.f_code.co_name != "trace":
            frame = frame.f_back
        outer, self.origin = self.origin, f"{name} in the activation"
        if frame and not closures.is_library_file(path := frame.f_code.co_filename):
            self.origin = (
                f"{name} at {path}, line {frame.f_lineno} (`{linecache.getline(path, frame.f_lineno).strip()}`)"
            )
        try:
            yield
        finally:
            self.origin = outer


class Shape(tuple[Any, ...]):
    """Stands for a `torch.Size`, whose own methods would need the sizes' values."""

    __slots__ = ()

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        return Shape(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return torch.Size


class Traced(Tensor):
    """Stands for a tensor. tracer/trace.py gives it its operations."""

    recording: Recording
    memory: Memory
    order: str  # Whether eager PyTorch's tensor would be "dense", "permuted" or "sliced".
    may_be_copy = False  # Whether eager PyTorch's tensor may have left `memory`, through `contiguous`.

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return Tensor

    def become(self, node: Node) -> None:
        self._node, self._seen = node, self.memory.version

    @property
    def node(self) -> Node:
        if self._seen != self.memory.version:
            raise unfusable(self.memory.last_change, "it changes memory that another view shows; write it out of place")
        return self._node

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return Shape(self.recording.traced_number(size, TracedInt) for size in self._node.shape)

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> Any:
        return self.recording.traced_number(element_count(self._node.shape), TracedInt)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not self.memory.is_input:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        with self.recording.at_users_line(name):  # The real tensor may have it, and `hasattr` must not say no.
            raise self.recording.refuse("it reads an attribute that was set on a tensor; pass its value in")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<traced {self._node.dtype}{list(self._node.shape)}>"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise ValueError(f"cannot fuse {func}: it was given a tensor from inside a fused function, which has no values")


def _is_parameter(tensor: Traced) -> bool:
    if tensor.memory.is_input:  # One program serves parameters and other tensors.
        with tensor.recording.at_users_line("isinstance"):
            raise tensor.recording.refuse("it asks whether an argument is a Parameter; ask outside")
    return False


_PROPERTIES: dict[str, Callable[[Any], Any]] = {
    "dtype": lambda self: self._node.dtype,
    "ndim": lambda self: self._node.ndim,
    "itemsize": lambda self: self._node.dtype.itemsize,
    "device": lambda self: self.recording.device_of(self._node),
    "layout": lambda self: torch.strided,
    "nbytes": lambda self: self.numel() * self.itemsize,
    **dict.fromkeys(("is_nested", "is_sparse", "is_quantized"), lambda self: False),
    internals.PARAMETER_FLAG: _is_parameter,
    **{f"is_{kind}": lambda self, kind=kind: self.device.type == kind for kind in _DEVICE_TYPES},  # type: ignore[misc]
}
for _name, _read in _PROPERTIES.items():
    setattr(Traced, _name, property(_read))
Traced.dim = Traced.ndimension = _PROPERTIES["ndim"]  # type: ignore[method-assign, assignment]
Traced.element_size, Traced.nelement = _PROPERTIES["itemsize"], Traced.numel  # type: ignore[method-assign, assignment]


class TracedQuantized(Traced):
    """Stands for a `QuantizedTensor`."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return QuantizedTensor

    @property
    def format(self) -> str:
        return str(self.node.attribute.row.name)

    @property
    def _form(self) -> Form:
        return Form(self.node.attribute.format, self.node.attribute.transposed, self.dtype)

    @property
    def _parts(self) -> list[Traced]:
        return [self.recording.traced(part, self.memory, "sliced") for part in self.node.arguments]


class TracedNumber:
    """Stands for a Python number. It is one of PyTorch's symbols too, so that PyTorch's functions take it."""

    plain: ClassVar[type]

    def __init__(self, recording: Recording, expression: Symbolic) -> None:
        self.recording, self.expression = recording, expression

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return self.plain

    @property
    def value(self) -> Any:
        return self.recording.ask(self.expression)

    def __hash__(self) -> int:
        if self.recording is thread.recording:  # The function is then traced with values, which a cache may keep.
            raise TypeError("a size or a float of a fused function cannot be a key")
        return hash(self.value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Gives PyTorch the value of a number that was kept after its trace, which it would otherwise read as NaN."""
        return func(*_values(args), **{name: _values(item) for name, item in (kwargs or {}).items()})

    def _compute(self, operation: str, *operands: Any) -> Any:
        if self.recording is not thread.recording:
            return getattr(operator, operation)(*(self.value if item is self else item for item in operands))
        if not all(isinstance(operand, int | float) for operand in operands):
            return NotImplemented
        is_float = operation == "truediv" or any(isinstance(operand, float) for operand in operands)
        if operation == "pow" and not is_float:  # The sign of the power decides the result's type.
            return operator.pow(*map(int, operands))
        terms = [_term(operand, self.recording) for operand in operands]
        if operation not in _COMPARISONS:
            return self.recording.traced_number(compute(operation, *terms), TracedFloat if is_float else TracedInt)
        if not is_float and terms[0] == terms[1]:
            return compute(operation, 0, 0)
        return self.recording.ask(compute(operation, *terms))


def _values(item: Any) -> Any:
    if type(item) in (tuple, list, Shape):
        return (list if type(item) is list else tuple)(map(_values, item))
    return item.value if isinstance(item, TracedNumber) else item


def _term(number: Any, recording: Recording) -> Any:
    if isinstance(number, TracedNumber):  # The symbols of another trace mean other things in this one.
        return number.expression if number.recording is recording else number.value
    return float(number) if isinstance(number, float) else int(number)  # A subclass would print as something else.


def _arithmetic(operation: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: operands[0]._compute(operation, *(operands[::-1] if reflected else operands))


def _of_the_value(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self.value, name)(*arguments)


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(TracedNumber, f"__r{_name}__", _arithmetic(_name, reflected=True))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "abs", *_COMPARISONS):
    setattr(TracedNumber, f"__{_name}__", _arithmetic(_name))
for _name in ("int", "float", "repr", "str", "format", "round", "floor", "ceil", "trunc", "pos"):
    setattr(TracedNumber, f"__{_name}__", _of_the_value(f"__{_name}__"))
TracedNumber.__bool__ = lambda self: self != 0  # type: ignore[attr-defined]


class TracedInt(TracedNumber, torch.SymInt):  # type: ignore[misc]
    plain = int
    __index__ = _of_the_value("__index__")


class TracedFloat(TracedNumber, torch.SymFloat):  # type: ignore[misc]
    plain = float
