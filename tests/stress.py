"""Mixes operations, formats and schedules on several streams, beside a kernel that hogs SMs, and checks every result.

PYTHONPATH=src python -m tests.stress --calls 100000 --seed 0
"""

import argparse
import contextlib
import random
from dataclasses import replace
from functools import partial

import torch

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.planning.schedule import PRECISIONS, SPLIT_REDUCTIONS, STREAM_REDUCTIONS
from tests.api.test_quantized import DIRECT, operand, values
from tests.support import LAYOUTS, Backend, ends, exact, exact_groups


@gs.fuse
def gated(x, first, second):
    wide = partial(gs.linear, x, out_dtype=torch.float32)
    return wide(first).relu() + wide(second)


def memory_of(tensor):
    """As bytes, with its guard bands."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Case:
    """A call, and the bytes that it must leave."""

    def __init__(self, backend, expected, op, *args, **kwargs):
        self.name = f"{op.__name__} to {tuple(expected.shape)} with {kwargs.get('schedule')}"
        self.plans = gs.explain(op, *args, **kwargs).plans
        self._call, self._takes_out = partial(op, *args, **kwargs), op in (gs.matmul, gs.grouped_matmul)
        self._new_out = partial(backend.poisoned, expected.shape)
        wanted = self._new_out().copy_(expected) if self._takes_out else expected.float().contiguous()
        self._wanted, self.wrong = memory_of(wanted), torch.zeros((), dtype=torch.bool, device=backend.device)

    def run(self):
        result = self._call(out=self._new_out()) if self._takes_out else self._call()
        self.wrong.masked_fill_((memory_of(result.add_(0)) != self._wanted).any(), True)  # Adding makes -0 into 0.


def schedules(draw, grouped):
    names = SPLIT_REDUCTIONS + (() if grouped else STREAM_REDUCTIONS)
    for name in (None, *names):
        count = {"blocks": draw.randint(2, 140)} if name in STREAM_REDUCTIONS else {"split_k": draw.randint(2, 9)}
        yield name and gs.Schedule(tile=(64, 64, 128), cluster=(1, 1), reduction=name, **count)


def recipes(backend, draw, largest):
    """The arguments of each case."""

    def sizes():
        return draw.randint(1, largest), 32 * draw.randint(1, largest // 16), 32 * draw.randint(1, largest // 4)

    wide = {"out_dtype": torch.float32}
    for schedule in schedules(draw, False):
        (m, n, k), multiple = sizes(), draw.choice([8, 8, 1])
        a, b = backend.operands(
            m, n - draw.randrange(8), k - draw.randrange(8), draw.choice(LAYOUTS), multiple=multiple
        )
        yield exact(a, b), gs.matmul, (a, b), {"schedule": schedule, **wide}
        first, second = draw.choice(DIRECT)
        x, weight = operand(backend, first, m, k), operand(backend, second, n, k)
        yield exact(values(x), values(weight).T), gs.matmul, (x, weight.T), {"schedule": schedule, **wide}
    for schedule in schedules(draw, False):
        precision, thin = draw.choice(PRECISIONS), gs.Schedule(pipeline="simt", split_k=draw.randint(1, 9))
        a, b = backend.operands(*sizes(), draw.choice(LAYOUTS), torch.float32, multiple=draw.choice([8, 8, 1]))
        schedule = replace(schedule, tile=(64, 64, 32)) if schedule else gs.Schedule()
        yield exact(a, b), gs.matmul, (a, b), {"schedule": replace(schedule, precision=precision)}
        yield exact(a[:3], b), gs.matmul, (a[:3], b), {"schedule": thin}
    for schedule in schedules(draw, True):
        m, n, k = sizes()
        offsets = ends(backend, *(draw.randint(0, m // 5) for _ in range(5)))
        for a, b in (
            (backend.integers(m, k), backend.integers(5, k, n)),
            (backend.integers(m, 72).T, backend.integers(m, n)),
        ):
            yield (
                exact_groups(a, b, offsets),
                gs.grouped_matmul,
                (a, b),
                {"offsets": offsets, "schedule": schedule, **wide},
            )
    for _ in range(3):
        m, n, k = sizes()
        x, first, second = (backend.integers(rows, k) for rows in (m, n, n))
        yield exact(x, first.T).relu() + exact(x, second.T), gated, (x, first, second), {}
        x, gate_up, down = (backend.integers(*shape).sign() for shape in ((m, 64), (4, 128, 64), (4, 64, 64)))
        ids, weights = torch.randint(4, (m, 2), device=backend.device), backend.integers(m, 2)
        hidden = torch.minimum(*torch.einsum("tkih,th->tki", gate_up.double()[ids], x.double()).chunk(2, -1))
        expected = torch.einsum("tkhi,tki,tk->th", down.double()[ids], hidden, weights.double())
        yield expected, gs.moe, (x, gate_up, down, ids, weights), {"gate": torch.minimum, **wide}


def stress(device, calls, seed, largest=400):
    """The names of the cases that ever went wrong, and the count of kernels launched."""
    draw, backend, cases = random.Random(seed), Backend("stressed", device), []
    torch.manual_seed(seed)
    for expected, op, args, kwargs in recipes(backend, draw, largest):
        with contextlib.suppress(gs.ScheduleError):  # Not every back end has every reduction.
            cases.append(Case(backend, expected + 0, op, *args, **kwargs))
    backends.compile_all(plan for case in cases for plan in case.plans)
    module, launches = torch.get_device_module(device), 0
    hog_stream, *streams = (module.Stream() for _ in range(5))
    big = backend.normal(*[4096 if device == "cuda" else 8] * 2)
    half = gs.Schedule(tile=(128, 256, 64), cluster=(1, 1), blocks=66, distribution="persistent")
    module.synchronize()
    for number in range(calls):
        if number % 8 == 0:
            with module.stream(hog_stream):
                gs.matmul(big, big, schedule=half)
        case = cases[number] if number < len(cases) else draw.choice(cases)
        with module.stream(draw.choice(streams)):
            case.run()
        launches += sum(len(plan.launches) for plan in case.plans)
    module.synchronize()
    return [case.name for case in cases if case.wrong], launches


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    wrong, launches = stress("cuda", given.calls, given.seed)
    print(f"{given.calls} calls, {launches} launches; wrong: {wrong or 'none'}")
    raise SystemExit(bool(wrong))
