"""The `reductions` suite: every way of sharing K, over the deep sweep."""

from functools import partial

import torch

import gemmsmith as gs
from gemmsmith.bench import measure, timing
from gemmsmith.bench.cases import Case
from gemmsmith.bench.workload import Product

RIVAL = "cuBLAS"

SCHEDULES = {
    "planner": None,
    **{
        name: gs.Schedule(reduction=name)
        for name in ("buffers", "counted", "last_arrival", "serial", "cluster", "local", "linear", "tree")
    },
    **{
        f"atomic, {order}": gs.Schedule(reduction="atomic", memory_order=order)
        for order in ("relaxed", "release", "acquire", "acq_rel")
    },
}


def tflops(case: Case, device: str, seconds: float) -> dict[str, float]:
    """Of each reduction, with the planner's choice of everything else."""
    products: dict[str, Product] = {"rival": torch.matmul}
    products |= {name: partial(gs.matmul, schedule=schedule) for name, schedule in SCHEDULES.items()}
    sets = measure.input_sets(case, device)
    measure.errors(case, products, *sets[0])
    calls = measure.calls_over(products, sets)
    times = timing.race(calls, seconds) if device == "cuda" else timing.host_us(calls, count=1, rounds=1)
    rival = RIVAL if device == "cuda" else "PyTorch"
    return {rival if name == "rival" else name: case.flops / us / 1e6 for name, us in times.items()}
