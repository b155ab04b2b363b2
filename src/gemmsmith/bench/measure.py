"""Checks one case against float64, and then times it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.bench import timing
from gemmsmith.bench.cases import Case
from gemmsmith.bench.fused import FusedCase

AnyCase = Case | FusedCase
Product = Callable[..., Any]  # Takes a case's operands.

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
    plain_us: float | None  # For a fused case with one product: ours with no epilogue.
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


def _poisoned_results(case: AnyCase, product: Product, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    def poison() -> Tensor:
        return inputs[0].new_full((*inputs[0].shape[:-1], case.n), torch.nan)

    if isinstance(case, Case):
        product(*inputs, out=(out := poison()))
        return [out]
    poison(), poison(), poison()  # Freed together, for the allocator to hand out again.
    results: Sequence[Tensor] = product(*inputs)
    return results


def errors(case: AnyCase, products: Mapping[str, Product], a: Tensor, *others: Tensor) -> dict[str, float]:
    """Of each product, on poisoned outputs. Raises if one is further off than rounding explains."""
    results = {name: _poisoned_results(case, product, (a, *others)) for name, product in products.items()}
    squares, total, wide = dict.fromkeys(products, 0.0), 0.0, [tensor.double() for tensor in others]
    count = max(1, _CHECKED_ELEMENTS // (math.prod(a.shape[:-2]) * max(case.n, case.k)))
    for first in range(0, case.m, count):
        rows = ..., slice(first, first + count), slice(None)
        if isinstance(case, Case):
            exacts = [a[rows].double() @ wide[0]]
        else:
            exacts = case.function(a[rows].double(), wide[0], wide[1][rows] if case.third == "matrix" else wide[1])
        for index, exact in enumerate(exacts):
            total += float(exact.square().sum())
            for name, result in results.items():
                squares[name] += float((result[index][rows] - exact).square().sum())
    relative = {name: float((square / total) ** 0.5) for name, square in squares.items()}
    for name, error in relative.items():
        if name != "rival" and not error <= torch.finfo(a.dtype).eps:
            raise WrongResultError(f"{case}: {name} is wrong, with a relative error of {error:.2g}")
    return relative


def calls_over(products: Mapping[str, Product], sets: Sequence[Sequence[Tensor]]) -> dict[str, list[timing.Call]]:
    return {name: [partial(product, *inputs) for inputs in sets] for name, product in products.items()}


def input_sets(case: AnyCase, device: str) -> list[tuple[Tensor, ...]]:
    return [case.operands(device) for _ in range(timing.input_sets(case.operand_bytes) if device == "cuda" else 1)]


def explained(case: AnyCase, inputs: Sequence[Tensor], schedule: gs.Schedule | None, gpu: str | None = None) -> Any:
    if isinstance(case, FusedCase):
        return gs.explain(gs.fuse(case.function, schedule=schedule), *inputs, gpu=gpu)
    return gs.explain(gs.matmul, *inputs, schedule=schedule, gpu=gpu)


def _contenders(case: AnyCase, device: str, schedule: gs.Schedule | None) -> dict[str, Product]:
    if isinstance(case, Case):
        return {"rival": torch.matmul, "gemmsmith": partial(gs.matmul, schedule=schedule)}
    contenders: dict[str, Product] = {"rival": case.function, "gemmsmith": gs.fuse(case.function, schedule=schedule)}
    if device == "cuda":
        contenders["compiled"] = torch.compile(case.function, dynamic=False)
    return contenders | ({} if case.third == "weight" else {"plain": lambda x, w, _: gs.linear(x, w)})


def measure(case: AnyCase, device: str, schedule: gs.Schedule | None, invariant: bool, seconds: float) -> Measurement:
    """On a CPU, times are the host's."""
    products, sets = _contenders(case, device, schedule), input_sets(case, device)
    calls, spaced = calls_over(products, sets), None
    with gs.batch_invariant(invariant):
        (plan,) = explained(case, sets[0], schedule).plans
        error = errors(case, {name: products[name] for name in ("rival", "gemmsmith")}, *sets[0])
        if device == "cuda":
            times = timing.race(calls, seconds * len(calls) / 2)
            rival = min(times.keys() & {"rival", "compiled"}, key=times.__getitem__)
            spaced = timing.race(
                _with_kernels_between({name: calls[name] for name in (rival, "gemmsmith")}), seconds / 2
            )
            host = timing.host_us(calls, count=20 if times["rival"] < 100 else 4)
        else:
            times, rival = timing.host_us(calls, count=1, rounds=3), "rival"
            host = times
    return Measurement(
        str(case), case.flops, times["gemmsmith"], times[rival], spaced["gemmsmith"] if spaced else None,
        spaced[rival] if spaced else None, times.get("plain"), host["gemmsmith"], host["rival"],
        plan.floor_us if device == "cuda" else None, error["gemmsmith"], error["rival"], repr(plan.schedule),
    )  # fmt: skip


def _with_kernels_between(calls: Mapping[str, Sequence[timing.Call]]) -> dict[str, list[timing.Call]]:
    """So that a launch cannot overlap the product before it, as in a model."""
    small = torch.zeros(4096, device="cuda")

    def spaced(call: timing.Call) -> None:
        call()
        small.add_(1)

    return {name: [partial(spaced, call) for call in own] for name, own in calls.items()}
