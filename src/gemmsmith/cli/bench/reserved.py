"""The `reserved` suite: what a large product loses when another kernel holds the SMs that it leaves free."""

import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.cli.bench.measure import calls_over, errors, input_sets
from gemmsmith.cli.bench.workload import Product, Workload
from gemmsmith.runtime import timing

HELD_SMS = 16

# The ring fills an SM's shared memory, while products of 8×8 take little of the power or of L2's bandwidth.
HOLDING = gs.Schedule(
    backend="hopper", tile=(64, 8, 256), stages=6, cluster=(1, 1), distribution="persistent", blocks=HELD_SMS
)
_HOLDING_SHAPE = (2048 * HELD_SMS, 8, 65536)  # Keeps them for about a tenth of a second.


class Slowdown(NamedTuple):
    case: str
    alone_us: float
    held_us: float

    @property
    def ratio(self) -> float:
        return self.held_us / self.alone_us


def holding_operands(device: str) -> tuple[Tensor, Tensor]:
    zeros = torch.zeros(_HOLDING_SHAPE[1:], dtype=torch.bfloat16, device=device).expand(_HOLDING_SHAPE)
    return zeros, zeros.mT


def _reserving(a: Tensor, b: Tensor) -> object:
    with gs.reserve_sms(HELD_SMS):
        return gs.matmul(a, b)


def measure(case: Workload, device: str, seconds: float) -> Slowdown:
    """Times a case alone and beside a kernel that holds SMs. On a CPU, times are the host's and nothing is held."""
    products: dict[str, Product] = {"alone": gs.matmul, "held": _reserving}
    sets = input_sets(case, device)
    errors(case, products, *sets[0])
    calls = calls_over(products, sets)
    if device == "cpu":
        return Slowdown(str(case), *timing.host_us(calls, count=1, rounds=3).values())
    return Slowdown(str(case), *_race(calls["alone"], calls["held"], seconds))


def _race(alone_calls: Sequence[timing.Call], held_calls: Sequence[timing.Call], seconds: float) -> tuple[float, float]:
    """Samples for as long as the other kernel runs, then as many with the whole GPU, in turn."""
    hold = partial(gs.matmul, *holding_operands("cuda"), schedule=HOLDING)
    hold()
    torch.cuda.synchronize()
    alone_graph, held_graph, stream = timing.capture(alone_calls), timing.capture(held_calls), torch.cuda.Stream()
    alone: list[float] = []
    held: list[float] = []
    deadline = time.perf_counter() + seconds
    while not held or time.perf_counter() < deadline:
        with torch.cuda.stream(stream):
            hold()
        samples = []
        while not stream.query():
            samples.append(timing.replay_us(held_graph))
        if len(samples) < 2:
            raise RuntimeError(f"the product did not run beside the kernel that held {HELD_SMS} SMs")
        held += samples[:-1]  # The last one outlived that kernel.
        alone += [timing.replay_us(alone_graph) for _ in samples]
    return statistics.median(alone) / len(alone_calls), statistics.median(held) / len(held_calls)
