"""One function's traces and bound calls. A repeated call is one look-up and its launches."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.frontend.quantized import QuantizedTensor
from gemmsmith.ops.calls import remember
from gemmsmith.ops.checks import check_dense
from gemmsmith.ops.fusion import calls, names
from gemmsmith.ops.fusion.lower import Manner
from gemmsmith.planning.schedule import ScheduleError, from_text
from gemmsmith.runtime.settings import settings

_NEEDS_NUMBERS = object()  # The key must have the numbers' values as well.

Function = names.Function
Adapter = Callable[[Function, Any, Any], Any]  # Takes the function, and a call's args and kwargs.


class Invocation(NamedTuple):
    """A call, split into what a kernel takes at run time and what a trace is specific to."""

    function: Function
    values: list[Any]  # Tensors and floats, from the arguments and then from what the function names.
    skeleton: tuple[Any, ...]  # Of (args, kwargs, named), with a Hole for each of `values`.
    batch_invariant: bool
    autocast: torch.dtype | None


class Hole:
    """Stands for a tensor or a float."""


def split(item: Any, values: list[Any], nested: bool = True) -> Any:
    """A hashable picture of `item`, whose tensors and floats are appended to `values`."""
    if isinstance(item, Tensor | float) and type(item) is not QuantizedTensor:
        values.append(item)
        return Hole
    kind = type(item)
    if kind is QuantizedTensor:
        values += (item._codes, item._scales)
        return kind, item._form
    if nested and (kind is tuple or kind is list):
        return kind, tuple([split(part, values) for part in item])
    if nested and isinstance(item, tuple) and hasattr(kind, "_make"):
        return kind, tuple([split(part, values) for part in item]), None
    if nested and kind is dict:
        return kind, tuple([split(part, values) for part in item.values()]), tuple(item)
    if isinstance(item, int | str) or item is None or isinstance(item, torch.dtype):
        return kind, item  # With its type, since True == 1.
    return (_Same(item),)


def join(picture: Any, values: Any) -> Any:
    """The inverse of `split`, from an iterator."""
    if picture is Hole:
        return next(values)
    if isinstance(picture[0], _Same):
        return picture[0].item
    if picture[0] is QuantizedTensor:
        return QuantizedTensor(next(values), next(values), picture[1])
    if picture[0] in (tuple, list, dict):
        parts = [join(part, values) for part in picture[1]]
        return dict(zip(picture[2], parts, strict=True)) if picture[0] is dict else picture[0](parts)
    return picture[0](*[join(part, values) for part in picture[1]]) if len(picture) == 3 else picture[1]


class _Same:
    """Equal where the object is the very same, whatever it thinks of equality and hashing."""

    __slots__ = ("item",)

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.item is self.item


def autocast_dtype(values: Sequence[Any]) -> torch.dtype | None:
    if not torch._C._is_any_autocast_enabled():
        return None
    device = calls.device_of(values).type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


class Fusion:
    """Serves every function with the same code, since each call reads its closure and globals anew."""

    def __init__(self, function: Function, adapter: Adapter, schedule: str) -> None:
        self.names = names.global_names(function)
        self._adapter, self._schedule = adapter, schedule
        self._bound: dict[Any, Any] = {}

    def invocation(self, function: Function, args: Any, kwargs: Any, named: Sequence[Any] | None = None) -> Invocation:
        values: list[Any] = []
        named = names.read(function, self.names) if named is None else named
        skeleton = (
            tuple([split(item, values) for item in args]),
            split(kwargs, values) if kwargs else None,
            tuple([split(item, values, nested=False) for item in named]),
        )
        return Invocation(function, values, skeleton, settings.batch_invariant, autocast_dtype(values))

    def trace(self, call: Invocation) -> tuple[Any, Manner]:
        from gemmsmith.ops.fusion.trace import trace  # Loads much of torch.fx.

        def with_values(*values: Any) -> Any:
            remaining, (args, kwargs, named) = iter(values), call.skeleton
            args, kwargs = [join(item, remaining) for item in args], join(kwargs, remaining) if kwargs else {}
            function = names.rebound(call.function, self.names, (join(item, remaining) for item in named))
            return self._adapter(function, args, kwargs)

        calls.device_of(call.values)
        # A symbolic number is not a float, which a function that asks would notice.
        traced = trace(with_values, call.values, call.autocast, not {"isinstance", "type"} & set(self.names))
        schedules = traced.schedules | {self._schedule} - {""}
        if len(schedules) > 1:
            raise ScheduleError(
                f"a fused function has one schedule for all its products, and was given {sorted(schedules)}"
            )
        return traced, Manner(from_text("".join(schedules)), call.batch_invariant, True)

    def remembered(self, call: Invocation, purpose: Any, make: Callable[[Any, Manner], Any]) -> Any:
        """What `make` makes of the call's trace, made once for all calls that trace alike."""
        try:
            key = purpose, calls.key_of(call.values), *call[2:], settings.reserved_sms, settings.tunings
        except RuntimeError:  # A sparse or nested tensor has no strides.
            for value in call.values:
                if isinstance(value, Tensor):
                    check_dense("an argument", value)
            raise
        found = self._bound.get(key)
        if found is None or found is _NEEDS_NUMBERS:
            numbered = key, tuple([repr(value) for value in call.values if not isinstance(value, Tensor)])
            if (found := self._bound.get(numbered)) is None:
                traced, manner = self.trace(call)
                found = make(traced, manner)
                remember(self._bound, key, found if traced.serves_all_numbers else _NEEDS_NUMBERS)
                if not traced.serves_all_numbers:
                    remember(self._bound, numbered, found)
        return found

    def run(self, call: Invocation) -> Any:
        run, rebuild = self.remembered(
            call,
            None,
            lambda traced, manner: (calls.bind_with_gradients(traced.program, call.values, manner), traced.rebuild),
        )
        return rebuild(run(call.values))
