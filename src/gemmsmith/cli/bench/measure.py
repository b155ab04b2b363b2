"""Checks one case against float64, and then times it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.backends import best_plan
from gemmsmith.cli.bench.workload import Product, Workload
from gemmsmith.planning.plan import Plan
from gemmsmith.runtime import timing


class WrongResultError(RuntimeError):
    pass


@dataclass(frozen=True, slots=True)
class Measurement:
    """Times are microseconds for one call; errors are relative, in the Frobenius norm, against float64."""

    case: str
    family: str
    flops: int
    us: float
    rival_us: float
    spaced_us: float | None  # With a small pointwise kernel between calls, which is included.
    rival_spaced_us: float | None
    plain_us: float | None  # For a fused case with one product: ours with no epilogue.
    host_us: float
    rival_host_us: float
    planning_us: float  # Paid once for each new shape.
    floor_us: float | None
    error: float
    rival_error: float | None  # None for a rival that computes something else.
    schedule: str

    @property
    def ratio(self) -> float:
        return self.rival_us / self.us

    @property
    def spaced_ratio(self) -> float | None:
        return self.rival_spaced_us / self.spaced_us if self.rival_spaced_us and self.spaced_us else None

    @property
    def tflops(self) -> float:
        return self.flops / self.us / 1e6


def _tensors(values: Any) -> list[Tensor]:
    return [values] if isinstance(values, Tensor) else [tensor for value in values for tensor in _tensors(value)]


def _poisoned_results(product: Product, inputs: Sequence[Any]) -> list[Tensor]:
    """Runs a product into poisoned memory: that of a first call's results, which the allocator hands out again."""
    for result in _tensors(product(*inputs)):
        result.fill_(torch.nan)
    del result
    return _tensors(product(*inputs))


def errors(case: Workload, products: Mapping[str, Product], *inputs: Any) -> dict[str, float]:
    """Returns the error of each product's worst result. Raises if one is further off than rounding explains."""
    results = {name: _poisoned_results(product, inputs) for name, product in products.items()}
    count = len(next(iter(results.values())))
    squares, totals = torch.zeros(len(products), count, dtype=torch.float64), torch.zeros(count, dtype=torch.float64)
    for index, subscript, exact in case.exact(inputs):
        totals[index] += float(exact.square().sum())
        for row, outputs in enumerate(results.values()):
            squares[row, index] += float((outputs[index][subscript] - exact).square().sum())
    relative = dict(zip(products, (squares / totals).sqrt().amax(1).tolist(), strict=True))
    # A result of a few values may cancel to nearly nothing, while the errors of its terms do not.
    cancellation = max(1.0, float(case.expected_squares / totals.min()) ** 0.5)
    for name, error in relative.items():
        if name != "rival" and not error <= cancellation * case.tolerance(results[name][0].dtype):
            raise WrongResultError(f"{case}: {name} is wrong, with a relative error of {error:.2g}")
    return relative


def calls_over(products: Mapping[str, Product], sets: Sequence[Sequence[Any]]) -> dict[str, list[timing.Call]]:
    return {name: [partial(product, *inputs) for inputs in sets] for name, product in products.items()}


def input_sets(case: Workload, device: str) -> list[tuple[Any, ...]]:
    first = case.operands(device)
    plans = case.explained(first, None).plans
    count = timing.input_sets(sum(sum(plan.gemm.tensor_bytes[:2]) for plan in plans)) if device == "cuda" else 1
    return [first, *(case.operands(device) for _ in range(count - 1))]


def floor_us(case: Workload, plans: Sequence[Plan]) -> float:
    """Returns the least time that the GPU could take. The case's count of operations covers any backward pass."""
    return max(sum(plan.floor_us for plan in plans), plans[0].arithmetic_us(case.flops))


def peak_bytes(step: Callable[[], Any]) -> int:
    """Returns the most memory that a step adds on the GPU."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def turn_seconds(seconds: float) -> float:
    """Returns the length of a contender's turn under sustained load: a second, and in proportion to a race's."""
    return seconds / timing.RACE_SECONDS


def measure(
    case: Workload, device: str, schedule: gs.Schedule | None, invariant: bool, seconds: float,
    sustained: bool = False, brief: bool = False,
) -> Measurement:  # fmt: skip
    """Checks and times one case. On a CPU, times are the host's.

    A `brief` measurement has no spaced race, and takes as few samples as a median needs.
    """
    products, sets = case.contenders(device, schedule), input_sets(case, device)
    calls, spaced, rival = calls_over(products, sets), None, "rival"
    with gs.batch_invariant(invariant), case.precision():
        plans = case.explained(sets[0], schedule).plans
        error = errors(case, {name: products[name] for name in case.checked}, *sets[0])
        if device == "cpu":
            host = times = timing.host_us(calls, count=1, rounds=3)
        elif brief:
            times = timing.race(calls, seconds, rounds=3)
            host = timing.host_us(calls, count=8 if times["rival"] < 100 else 1, rounds=3)
        else:
            if case.eager:
                times = timing.host_us(calls, rounds=15, until_done=True)
            else:
                times = (
                    timing.sustained(calls, turn_seconds(seconds))
                    if sustained
                    else timing.race(calls, seconds * len(calls) / 2)
                )
                rival = min(times.keys() & {"rival", "compiled"}, key=times.__getitem__)
                finalists = {name: calls[name] for name in (rival, "gemmsmith")}
                spaced = timing.race(_with_kernels_between(finalists), seconds / 2)
            host = timing.host_us(calls, count=20 if times["rival"] < 100 else 4)
        planning = _planning_us(plans, rounds=1 if brief else 3)
    return Measurement(
        str(case), case.family, case.flops, times["gemmsmith"], times[rival],
        spaced["gemmsmith"] if spaced else None, spaced[rival] if spaced else None,
        times.get("plain"), host["gemmsmith"], host["rival"], planning,
        floor_us(case, plans) if device == "cuda" else None, error["gemmsmith"], error.get("rival"),
        "; ".join(repr(plan.schedule) for plan in plans),
    )  # fmt: skip


def _planning_us(plans: Sequence[Plan], rounds: int) -> float:
    """Times the making of these plans again. The planner remembers a weight's shortlist, but no choice."""
    calls = {
        index: [partial(best_plan, plan.gemm, plan.gpu, plan.asked, plan.mode)] for index, plan in enumerate(plans)
    }
    return sum(timing.host_us(calls, count=1, rounds=rounds).values())


def _with_kernels_between(calls: Mapping[str, Sequence[timing.Call]]) -> dict[str, list[timing.Call]]:
    """Puts another kernel between the calls, as a model does, so that none overlaps the product before it."""
    small = torch.zeros(4096, device="cuda")

    def spaced(call: timing.Call) -> None:
        call()
        small.add_(1)

    return {name: [partial(spaced, call) for call in variants] for name, variants in calls.items()}
