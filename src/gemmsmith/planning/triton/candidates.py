"""The Triton designs that the planner weighs: a short menu, overlaid with whatever the user asked for."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.plan import Mode
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, STREAM_REDUCTIONS, Schedule, ScheduleError
from gemmsmith.planning.triton.access import Traffic
from gemmsmith.planning.triton.design import Design, check_tile, least_tile


class Dish(NamedTuple):
    """The first side of the tile is the matrix instruction's M, so under `swap` it is the caller's N."""

    tile: tuple[int, int, int]
    warps: int
    stages: int  # Or as many as fit.
    swap: bool = False
    sharing: tuple[str | None, ...] = (None, "buffers", "last_arrival")


MENU = (
    Dish((64, 64, 64), 4, 7),
    Dish((64, 16, 128), 4, 5, swap=True),
    Dish((64, 32, 128), 4, 4, swap=True),
    Dish((64, 32, 256), 4, 4),
    Dish((64, 64, 128), 4, 5),
    Dish((64, 128, 128), 8, 4),
    Dish((128, 64, 128), 8, 4),
    Dish((128, 128, 64), 4, 3, sharing=(None,)),
    Dish((128, 128, 64), 8, 5),
    Dish((128, 192, 64), 8, 5, sharing=(None,)),
    Dish((128, 256, 64), 8, 4, sharing=(None, "buffers")),
)

# Codes that are expanded in registers are best the instruction's first operand.
EXPANDED_MENU = (
    Dish((64, 16, 256), 4, 3, swap=True),
    Dish((128, 64, 128), 8, 3, swap=True),
    Dish((128, 128, 128), 8, 3, swap=True, sharing=(None,)),
    Dish((64, 64, 64), 4, 3, swap=True),
)

FP32_MENU = (
    Dish((64, 64, 32), 4, 3),
    Dish((16, 64, 64), 4, 3),
    Dish((128, 128, 16), 8, 3, sharing=(None,)),
)

INVARIANT_DISH = Dish((128, 128, 64), 8, 4)


def check_honoured(asked: Schedule, gpu: Gpu) -> None:
    features = gpu.features
    honoured = {
        "warp_tile": (),
        "prefetch_gap": (),
        "on_chip_splits": (),
        "tensormap_update": (),
        "cluster": ((1, 1),),
        "pipeline": ("unspecialized", *["cooperative"] * features.specializes_warps),
        "load": ("threads", *["tma"] * features.descriptors),
        "store": ("threads",),
    }
    for field, values in honoured.items():
        if (value := getattr(asked, field)) not in (None, *values):
            way = f"use {' or '.join(map(repr, values))}" if values else "leave it out"
            raise ScheduleError(f"the Triton back end cannot honour {field}={value!r} on the {gpu.name}; {way}")
    if asked.reduction in ON_CHIP_REDUCTIONS:
        raise ScheduleError(f"the Triton back end cannot honour reduction={asked.reduction!r}; use 'last_arrival'")


@lru_cache(maxsize=512)
def candidate_designs(traffic: Traffic, asked: Schedule, gpu: Gpu, mode: Mode) -> tuple[Design, ...]:
    """Every design that keeps all of `asked`. Raises if there is none."""
    designs: dict[Design, None] = {}
    errors = []
    for dish in _menu(traffic, mode):
        for design in _variants(dish, traffic, asked, gpu, mode):
            try:
                designs[_fitted(design, asked, gpu)] = None
            except ScheduleError as error:
                errors.append(error.with_traceback(None))  # Its frames would keep the caller's tensors alive.
    if not designs:
        raise errors[0]
    return tuple(designs)


def _menu(traffic: Traffic, mode: Mode) -> tuple[Dish, ...]:
    if traffic.dtype == "float32":
        return FP32_MENU[:1] if mode.batch_invariant else FP32_MENU
    expands_b = traffic.dtype in ("bfloat16", "float16") and traffic.tensors[1].dtype != traffic.dtype
    if mode.batch_invariant:
        return (INVARIANT_DISH._replace(swap=expands_b),)
    return EXPANDED_MENU if expands_b else MENU


def _variants(dish: Dish, traffic: Traffic, asked: Schedule, gpu: Gpu, mode: Mode) -> Iterator[Design]:
    features = gpu.features
    swap = asked.swap if asked.swap is not None else dish.swap and not asked.tile
    tile = asked.tile or _tile(dish, swap, traffic, gpu)
    sums = (len(traffic.operands) - 1) * tile[0] * tile[1]
    as_listed = not asked.tile and not _is_heavy(traffic) and sums <= 128 * 128
    warps = dish.warps if as_listed else 8 if sums >= 128 * 128 else 4
    addressable = [traffic.tensors[own.index].addressable for own in traffic.operands]
    if asked.load == "tma" and not any(addressable):
        raise ScheduleError("load='tma' needs an operand with 16-byte aligned lines on the Triton back end")
    if asked.load or asked.pipeline == "cooperative":
        loads = [asked.load != "threads"]
    else:
        loads = descriptor_choices(traffic, sums, gpu) if features.descriptors and any(addressable) else [False]
    for descriptors, reduction in product(loads, _reductions(dish, traffic, asked)):
        persistent = bool(asked.blocks or mode.reserved_sms or descriptors or reduction in STREAM_REDUCTIONS)
        loops = asked.distribution != "tile" if asked.distribution else persistent
        can_specialize = features.specializes_warps and descriptors and all(addressable) and loops and not reduction
        can_specialize &= (
            traffic.dtype in ("bfloat16", "float16")
            and traffic.tensors[0].dtype == traffic.tensors[1].dtype == traffic.dtype
        )
        can_specialize &= (
            not _is_heavy(traffic) and len(traffic.operands) == 2 and (not asked.tile or tile[1].bit_count() == 1)
        )
        if asked.pipeline == "cooperative" and not can_specialize:
            raise ScheduleError(
                "pipeline='cooperative' on the Triton back end needs one product of aligned 16-bit operands, "
                "load='tma', distribution='persistent', no reduction, and no matrix in the epilogue but one result"
            )
        yield Design(
            traffic, tile, asked.warps or warps, asked.stages or dish.stages, swap, descriptors,
            can_specialize and asked.pipeline != "unspecialized", loops, reduction,
            (asked.memory_order or "relaxed") if reduction == "atomic" else None,
            features.dependent_launch and not mode.reserved_sms, features.fp8 == "ocp", features.specializes_warps,
            gpu.architecture == "sm_90",
        )  # fmt: skip


def descriptor_choices(traffic: Traffic, sums: int, gpu: Gpu) -> list[bool]:
    """A small tile does not pay for making descriptors, and fp32 spills with them."""
    if sums < 128 * 128 or traffic.dtype == "float32":
        return [False]
    return [True] if gpu.features.specializes_warps else [False, True]


def _is_heavy(traffic: Traffic) -> bool:
    """Whether a thread holds a second set of sums, inputs or results."""
    matrices = traffic.tensors[len(traffic.operands) :][: traffic.inputs + traffic.outputs]
    return (
        bool(traffic.step_depth or traffic.has_coded_output)
        or sum(own.row_varies and own.column_varies for own in matrices) > 1
    )


def _tile(dish: Dish, swap: bool, traffic: Traffic, gpu: Gpu) -> tuple[int, int, int]:
    m, n, k = dish.tile
    sides = [n, m] if swap else [m, n]
    if _is_heavy(traffic) and m * n > 128 * 128:
        sides = [128, 128]
    if len(traffic.operands) == 3:
        sides[traffic.operands[2].side] //= 2
    if traffic.dtype in ("ocp", "fnuz", "mx"):
        k *= 2
    least = least_tile(traffic, gpu, swap)
    return max(sides[0], least[0]), max(sides[1], least[1]), max(min(k, traffic.step_depth or k), least[2])


def _reductions(dish: Dish, traffic: Traffic, asked: Schedule) -> tuple[str | None, ...]:
    if asked.reduction:
        return (asked.reduction,)
    if asked.distribution == "stream_k":
        return ("tree",)
    one_launch = traffic.grouping or traffic.has_coded_output
    if asked.split_k:
        return (None,) if asked.split_k == 1 else ("last_arrival",) if one_launch else ("buffers", "last_arrival")
    return tuple(way for way in dish.sharing if way != "buffers" or not one_launch)


def _fitted(design: Design, asked: Schedule, gpu: Gpu) -> Design:
    """With as many of its stages as fit, and then with a shallower tile."""
    # Triton 3.8 takes a CDNA4 loop of four stages and two products for attention's, and fails on FP8 and MX operands.
    if gpu.architecture == "gfx950" and design.products == 2 and design.traffic.dtype in ("ocp", "mx"):
        if asked.stages == 4:
            raise ScheduleError(
                f"the Triton back end cannot honour stages=4 for these products on the {gpu.name}; use 3"
            )
        design = replace(design, stages=asked.stages or min(design.stages, 3))
    while design.shared_bytes > gpu.shared_bytes:
        m, n, k = design.tile
        if design.stages > 3 and not asked.stages:
            design = replace(design, stages=design.stages - 1)
        elif not asked.tile and k > max(32, least_tile(design.traffic, gpu, design.swap)[2]):
            design = replace(design, tile=(m, n, k // 2))
        elif design.stages > 1 and not asked.stages:
            design = replace(design, stages=design.stages - 1)
        else:
            break
    check_tile(design, gpu)
    return design
