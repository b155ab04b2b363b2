"""The sweeps: every way of sharing K over the deep sweep, and four of them over split counts on MXFP4."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import gemmsmith as gs
from gemmsmith.cli.bench import measure
from gemmsmith.cli.bench.cases import DEEP_SWEEP, Case
from gemmsmith.cli.bench.quantized import QuantizedCase
from gemmsmith.cli.bench.workload import Workload
from gemmsmith.planning.plan import Plan
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS
from gemmsmith.runtime import timing


class Point(NamedTuple):
    position: int
    case: Workload
    schedules: Mapping[str, gs.Schedule | None]  # The planner chooses all else.


class Sweep(NamedTuple):
    title: str
    axis: str
    rival: str
    points: Sequence[Point]


def _over_k(small: bool) -> Sweep:
    names = ("buffers", "counted", "last_arrival", "serial", "cluster", "local", "linear", "tree")
    orders = ("relaxed", "release", "acquire", "acq_rel")
    schedules = {
        "planner": None,
        **{name: gs.Schedule(reduction=name) for name in names},
        **{f"atomic, {order}": gs.Schedule(reduction="atomic", memory_order=order) for order in orders},
    }
    cases = [Case(32, 32, case.k) for case in DEEP_SWEEP[:3]] if small else DEEP_SWEEP
    points = [Point(case.k, case, schedules) for case in cases]
    return Sweep(f"{cases[0].m}x{cases[0].n}xK", "K", "PyTorch" if small else "cuBLAS", points)


def _over_splits(small: bool) -> Sweep:
    case, tile = QuantizedCase(16, 128 if small else 4096, 1024 if small else 14336, None, "mxfp4"), (16, 128, 256)

    def schedules(splits: int) -> dict[str, gs.Schedule | None]:
        names, sharers = ("buffers", "counted", "last_arrival"), case.n // tile[1] * splits
        return {
            "planner": None,
            **{name: gs.Schedule(reduction=name, tile=tile, split_k=splits) for name in names},
            "tree": gs.Schedule(reduction="tree", tile=tile, cluster=(1, 1), blocks=sharers, whole_waves=0),
        }

    points = [Point(splits, case, schedules(splits)) for splits in (1, 2, 3, 4, 5, 7, 8, 14)]
    return Sweep(str(case), "splits", "bf16", points)


SWEEPS: dict[str, Callable[[bool], Sweep]] = {"reductions": _over_k, "mxfp4-reductions": _over_splits}


def on_backend(point: Point, backend: str | None) -> Point:
    """Returns the point with its schedules on `backend`, less the reductions that this lacks."""
    schedules = {
        name: replace(schedule or gs.Schedule(), backend=backend)
        for name, schedule in point.schedules.items()
        if backend != "triton" or name not in ON_CHIP_REDUCTIONS
    }
    return point._replace(schedules=schedules)


def plans(point: Point, gpu: str) -> list[Plan]:
    case, operands = point.case, point.case.operands("meta")
    return [plan for schedule in point.schedules.values() for plan in case.explained(operands, schedule, gpu).plans]


def tflops(point: Point, rival: str, device: str, seconds: float) -> dict[str, float]:
    case = point.case
    products = {"rival": case.contenders(device, None)["rival"]}
    products |= {name: case.contenders(device, schedule)["gemmsmith"] for name, schedule in point.schedules.items()}
    sets = measure.input_sets(case, device)
    measure.errors(case, products, *sets[0])
    calls = measure.calls_over(products, sets)
    times = timing.race(calls, seconds) if device == "cuda" else timing.host_us(calls, count=1, rounds=1)
    return {rival if name == "rival" else name: case.flops / us / 1e6 for name, us in times.items()}
