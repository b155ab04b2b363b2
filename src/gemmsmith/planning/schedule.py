"""The choices that turn a product into a kernel, and the rules that hold whatever the product."""

import ast
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

SPLIT_REDUCTIONS = ("atomic", "buffers", "counted", "last_arrival", "serial", "cluster", "local")
STREAM_REDUCTIONS = ("linear", "tree")
ON_CHIP_REDUCTIONS = ("cluster", "local")
SECOND_KERNEL_REDUCTIONS = ("buffers", "counted")
PRECISIONS = ("ieee", "split", "tf32")

_NAMES = {
    "backend": ("hopper", "triton", "reference"),
    "pipeline": ("cooperative", "pingpong", "unspecialized", "simt"),
    "distribution": ("tile", "persistent", "stream_k"),
    "raster": ("row", "column"),
    "reduction": SPLIT_REDUCTIONS + STREAM_REDUCTIONS,
    "memory_order": ("relaxed", "release", "acquire", "acq_rel"),
    "load": ("tma", "threads"),
    "store": ("tma", "direct", "threads"),
    "tensormap_update": ("shared", "global"),
    "precision": PRECISIONS,
}
_LEAST = {
    "warps": 1,
    "stages": 1,
    "prefetch_gap": 0,
    "blocks": 1,
    "swizzle": 1,
    "split_k": 1,
    "on_chip_splits": 1,
    "whole_waves": 0,
}
_AXES = {"tile": "mnk", "warp_tile": "mn", "cluster": "mn"}
_LARGEST = 2**31 - 1


class ScheduleError(ValueError):
    """A schedule that cannot run. The message names the field and the limit."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Schedule:
    """How to run a product. Every field is optional, and the planner fills in the rest.

    `tile`, `warp_tile`, `cluster` and `raster` are in the caller's M and N, also under `swap`.
    docs/schedules.md describes each field.

    >>> Schedule(tile=(128, 256, 64), cluster=(2, 1))
    Schedule(tile=(128, 256, 64), cluster=(2, 1))
    """

    backend: str | None = None
    tile: tuple[int, int, int] | None = None
    warp_tile: tuple[int, int] | None = None
    pipeline: str | None = None
    stages: int | None = None
    prefetch_gap: int | None = None
    cluster: tuple[int, int] | None = None
    swap: bool | None = None
    distribution: str | None = None
    blocks: int | None = None
    raster: str | None = None
    swizzle: int | None = None
    split_k: int | None = None
    reduction: str | None = None
    memory_order: str | None = None
    on_chip_splits: int | None = None
    whole_waves: int | None = None
    load: str | None = None
    store: str | None = None
    tensormap_update: str | None = None
    warps: int | None = None
    precision: str | None = None

    def __post_init__(self) -> None:
        parts = []
        for name in _FIELDS:
            value = getattr(self, name)
            if value is not None:
                value = _checked(name, value)
                object.__setattr__(self, name, value)
                parts.append(f"{name}={value!r}")
        # A string crosses torch.library, and torch.compile guards on it as one constant.
        object.__setattr__(self, "_text", ", ".join(parts))

    def __repr__(self) -> str:
        return f"Schedule({to_text(self)})"


_FIELDS = tuple(Schedule.__annotations__)


def _is_count(value: Any, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and least <= value <= _LARGEST


def _checked(name: str, value: Any) -> Any:
    if name in _AXES:
        axes = _AXES[name]
        if isinstance(value, tuple | list) and len(value) == len(axes) and all(_is_count(size, 1) for size in value):
            return tuple(value)
        expected = f"positive integers ({', '.join(axes)})"
    elif name in _LEAST:
        if _is_count(value, _LEAST[name]):
            return value
        expected = f"an integer from {_LEAST[name]} to {_LARGEST}"
    elif name in _NAMES:
        if isinstance(value, str) and value in _NAMES[name]:
            return value
        expected = f"one of {', '.join(map(repr, _NAMES[name]))}"
    elif isinstance(value, bool):
        return value
    else:
        expected = "True or False"
    raise ScheduleError(f"{name}={value!r} must be {expected}")


def unchecked_schedule(**fields: Any) -> Schedule:
    """Builds a schedule from the planner's own values, in a fraction of the time that checking them takes."""
    schedule, values = object.__new__(Schedule), dict.fromkeys(_FIELDS) | fields
    vars(schedule).update(
        values, _text=", ".join([f"{name}={value!r}" for name, value in values.items() if value is not None])
    )
    return schedule


def overlaid(schedule: Schedule, **fields: Any) -> Schedule:
    """Returns the schedule with some of the planner's own values in it."""
    return unchecked_schedule(**{name: getattr(schedule, name) for name in _FIELDS} | fields)


def to_text(schedule: Schedule) -> str:
    text: str = schedule._text  # type: ignore[attr-defined]
    return text


@lru_cache(maxsize=256)
def from_text(text: str) -> Schedule:
    """The inverse of `to_text`: keyword arguments as they are written in Python."""
    try:
        call = ast.parse(f"Schedule({text})", mode="eval").body
        if not isinstance(call, ast.Call) or call.args:
            raise ValueError
        fields = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError):
        raise ScheduleError(f"schedule {text!r} must read like \"tile=(128, 128, 64), store='tma'\"") from None
    for name in fields.keys() - set(_FIELDS):
        raise ScheduleError(f"schedule has no field {name!r}; it has {', '.join(_FIELDS)}")
    return Schedule(**fields)


def for_gradients(schedule: Schedule) -> Schedule:
    """Gradients keep a precision, and a back end but for Hopper's, which is the default and may not run them."""
    return Schedule(backend=None if schedule.backend == "hopper" else schedule.backend, precision=schedule.precision)


@lru_cache(maxsize=256)
def with_implications(asked: Schedule, grouping: str | None) -> Schedule:
    """Adds the distribution that the other fields imply. Raises where fields contradict each other."""
    reduction, splits = asked.reduction, asked.split_k
    if asked.tensormap_update and grouping != "list":
        raise ScheduleError("tensormap_update is for the list form of grouped products: no other rewrites a tensor map")
    if asked.memory_order and reduction != "atomic":
        raise ScheduleError(f"memory_order needs reduction='atomic', not {reduction!r}")
    if asked.on_chip_splits and reduction not in ON_CHIP_REDUCTIONS:
        raise ScheduleError(f"on_chip_splits needs reduction='cluster' or 'local', not {reduction!r}")
    if asked.on_chip_splits and splits and asked.on_chip_splits > splits:
        raise ScheduleError(f"on_chip_splits={asked.on_chip_splits} must be at most split_k={splits}")
    if asked.stages and asked.prefetch_gap and asked.prefetch_gap >= asked.stages:
        raise ScheduleError(f"prefetch_gap={asked.prefetch_gap} must be less than stages={asked.stages}")

    needs: dict[str, tuple[str, ...]] = {}
    if reduction in STREAM_REDUCTIONS:
        needs[f"reduction={reduction!r}"] = ("stream_k",)
    if asked.whole_waves is not None:
        needs[f"whole_waves={asked.whole_waves}"] = ("stream_k",)
    if splits and splits > 1:
        needs[f"split_k={splits}"] = ("tile", "persistent")
    if reduction in SPLIT_REDUCTIONS:
        needs[f"reduction={reduction!r}"] = ("tile",) if reduction in ON_CHIP_REDUCTIONS else ("tile", "persistent")
    implied = [allowed[0] for allowed in needs.values() if len(allowed) == 1]
    distribution = asked.distribution or next(iter(implied), None)
    for field, allowed in needs.items():
        if distribution and distribution not in allowed:
            raise ScheduleError(f"{field} needs distribution={' or '.join(map(repr, allowed))}, not {distribution!r}")
    return replace(asked, distribution=distribution)
