"""Checks one case against float64, and then times it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.bench import timing
from gemmsmith.bench.cases import Case

Product = Callable[..., Tensor]  # Takes a, b and optionally `out`.

_CHECKED_ELEMENTS = 1 << 24  # Of float64 at a time.


class WrongResultError(RuntimeError):
    pass


@dataclass(frozen=True, slots=True)
class Measurement:
    """Times are microseconds for one call; errors are relative, in the Frobenius norm, against float64."""

    case: str
    flops: int
    us: float
    rival_us: float
    spaced_us: float | None  # With a small pointwise kernel between calls, which is included.
    rival_spaced_us: float | None
    host_us: float
    rival_host_us: float
    floor_us: float | None
    error: float
    rival_error: float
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


def errors(case: Case, products: Mapping[str, Product], a: Tensor, b: Tensor) -> dict[str, float]:
    """Of each product, on a poisoned output. Raises if one is further off than rounding explains."""
    results = {name: a.new_full((*a.shape[:-1], case.n), torch.nan) for name in products}
    for name, product in products.items():
        product(a, b, out=results[name])
    squares, total = dict.fromkeys(products, 0.0), 0.0
    rows, wide_b = max(1, _CHECKED_ELEMENTS // (case.batches * max(case.n, case.k))), b.double()
    for first in range(0, case.m, rows):
        exact = a[..., first : first + rows, :].double() @ wide_b
        total += float(exact.square().sum())
        for name, result in results.items():
            squares[name] += float((result[..., first : first + rows, :] - exact).square().sum())
    relative = {name: float((square / total) ** 0.5) for name, square in squares.items()}
    for name, error in relative.items():
        if name != "rival" and not error <= torch.finfo(case.dtype).eps:
            raise WrongResultError(f"{case}: {name} is wrong, with a relative error of {error:.2g}")
    return relative


def calls_over(products: Mapping[str, Product], sets: Sequence[tuple[Tensor, Tensor]]) -> dict[str, list[timing.Call]]:
    return {name: [partial(product, a, b) for a, b in sets] for name, product in products.items()}


def input_sets(case: Case, device: str) -> list[tuple[Tensor, Tensor]]:
    return [case.operands(device) for _ in range(timing.input_sets(case.operand_bytes) if device == "cuda" else 1)]


def measure(case: Case, device: str, schedule: gs.Schedule | None, invariant: bool, seconds: float) -> Measurement:
    """Against `torch.matmul`. On a CPU, times are the host's."""
    products: dict[str, Product] = {"rival": torch.matmul, "gemmsmith": partial(gs.matmul, schedule=schedule)}
    sets = input_sets(case, device)
    calls = calls_over(products, sets)
    spaced: Mapping[str, float | None] = dict.fromkeys(products)
    with gs.batch_invariant() if invariant else nullcontext():
        plan = gs.explain(gs.matmul, *sets[0], schedule=schedule).plans[0]
        error = errors(case, products, *sets[0])
        if device == "cuda":
            times = timing.race(calls, seconds)
            spaced = timing.race(_with_kernels_between(calls), seconds / 2)
            host = timing.host_us(calls, count=20 if times["rival"] < 100 else 4)
        else:
            times = host = timing.host_us(calls, count=1, rounds=3)
    return Measurement(
        str(case), case.flops, times["gemmsmith"], times["rival"], spaced["gemmsmith"], spaced["rival"],
        host["gemmsmith"], host["rival"], plan.floor_us if device == "cuda" else None,
        error["gemmsmith"], error["rival"], repr(plan.schedule),
    )  # fmt: skip


def _with_kernels_between(calls: Mapping[str, Sequence[timing.Call]]) -> dict[str, list[timing.Call]]:
    """So that a launch cannot overlap the product before it, as in a model."""
    small = torch.zeros(4096, device="cuda")

    def spaced(call: timing.Call) -> None:
        call()
        small.add_(1)

    return {name: [partial(spaced, call) for call in own] for name, own in calls.items()}
