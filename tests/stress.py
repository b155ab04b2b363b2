"""Mixes operations, formats and schedules on several streams, beside a kernel that hogs SMs, and checks every result.

PYTHONPATH=src python -m tests.stress --calls 200000 --seed 0

Start it on an empty GEMMSMITH_CACHE_DIR, so that kernels compile in the background as it runs.
"""

import argparse
import contextlib
import itertools
import random
import time
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.distributed import pieces
from gemmsmith.distributed.epilogue import Epilogue
from gemmsmith.ir.exchange import Exchange
from gemmsmith.planning.schedule import PRECISIONS, SPLIT_REDUCTIONS, STREAM_REDUCTIONS
from gemmsmith.runtime import copy_engines
from tests.api.test_quantized import DIRECT, operand, values
from tests.api.test_weight_products import PAIRS
from tests.passes import test_joining as joining
from tests.support import LAYOUTS, Backend, ends, exact, exact_groups, relative_error


@gs.fuse
def gated(x, first, second):
    wide = partial(gs.linear, x, out_dtype=torch.float32)
    return wide(first).relu() + wide(second)


def memory_of(tensor):
    """As bytes, with its guard bands."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Case:
    """A call, and the bytes that it must leave."""

    stream = None  # Any will do.

    def __init__(self, backend, expected, op, *args, **kwargs):
        self.name = f"{op.__name__} to {tuple(expected.shape)} with {kwargs.get('schedule')}"
        self.plans = gs.explain(op, *args, **kwargs).plans
        self.launches = sum(len(plan.launches) for plan in self.plans)
        self._call, self._takes_out = partial(op, *args, **kwargs), op in (gs.matmul, gs.grouped_matmul)
        self._new_out = partial(backend.poisoned, expected.shape)
        wanted = self._new_out().copy_(expected) if self._takes_out else expected.float().contiguous()
        self._wanted, self.wrong = memory_of(wanted), torch.zeros((), dtype=torch.bool, device=backend.device)

    def run(self):
        result = self._call(out=self._new_out()) if self._takes_out else self._call()
        self.wrong.masked_fill_((memory_of(result.add_(0)) != self._wanted).any(), True)  # Adding makes -0 into 0.


class Repeated:
    """A call whose first results must be near the expected ones, and whose later ones must have the same bits.

    One that has memory of its own keeps to one stream.
    """

    def __init__(self, name, call, expected, launches=1, tolerance=0.0, stream=None, plans=()):
        self.name, self.launches, self.stream, self.plans = name, launches, stream, plans
        self._call, self._expected, self._tolerance, self._first = call, tree_leaves(expected), tolerance, []
        self.wrong = torch.tensor(False, device=self._expected[0].device)

    def run(self):
        results = tree_leaves(self._call())
        if not self._first:
            self._first = [result.detach().clone() for result in results]
            errors = [relative_error(*pair) for pair in zip(self._first, self._expected, strict=True)]
            self.wrong.fill_(not all(error <= self._tolerance for error in errors))
            torch.get_device_module(self.wrong.device).synchronize()
        for result, first in zip(results, self._first, strict=True):
            self.wrong.masked_fill_((result != first).any(), True)


class AnyTokens:
    """A product at ever other counts of tokens, whose kernels the background compiles meanwhile."""

    name, plans, launches, stream = "a product at any count of tokens", (), 1, None

    def __init__(self, backend, draw, most):
        self._x, self._weight, self._draw = backend.integers(most, 520), backend.integers(264, 520), draw
        self._wanted, self.wrong = exact(self._x, self._weight.T).float(), torch.tensor(False, device=backend.device)

    def run(self):
        tokens = self._draw.randint(1, len(self._x))
        result = gs.linear(self._x[:tokens], self._weight, out_dtype=torch.float32)
        self.wrong.masked_fill_((result != self._wanted[:tokens]).any(), True)


def widened(arguments):
    return tree_map_only(torch.Tensor, lambda one: values(one).double() if one.is_floating_point() else one, arguments)


def fused(name, function, *arguments, tolerance=0.02):
    call = gs.fuse(function)
    plans = gs.explain(call, *arguments).plans
    launches = sum(len(plan.launches) for plan in plans)
    return Repeated(name, partial(call, *arguments), function(*widened(arguments)), launches, tolerance, plans=plans)


def with_gradients(function, *arguments):
    leaves = [one.detach().requires_grad_(one.is_floating_point()) for one in arguments]
    result = function(*leaves)
    return result, *torch.autograd.grad(result.sum(), [one for one in leaves if one.requires_grad])


def joined_cases(backend, draw, largest):
    """Segments, adapters, norms, heads and the loss."""
    for tokens in (draw.randint(1, 16), draw.randint(largest // 2, largest)):
        x, widths = backend.integers(tokens, 256), (200, 72, 136)
        weights, biases = [backend.integers(n, 256) for n in widths], [backend.integers(n) for n in widths]
        yield fused("segments of N", joining.projections, x, weights, biases, tolerance=2**-8)
        lefts = [backend.integers(tokens, k) for k in widths]
        yield fused("segments of K", joining.branches, lefts, weights, x[0].float(), tolerance=2**-8)
        adapter = backend.normal(16, 256), backend.normal(200, 16)
        yield fused("an adapter", joining.lora, x, operand(backend, "int4", 200, 256), *adapter, 0.5)
        shapes = (tokens, 64), (tokens, 160), (160, 64), (160,), (200, 160), (200, 160)
        yield fused("a norm", joining.around(joining.as_llama), *(backend.normal(*shape) / 4 for shape in shapes))
        heads = joining.attention_tensors(backend.normal, 64, tokens=tokens)
        yield fused("normed and rotated heads", joining.attention_inputs(joining.half_split, 64, True), *heads)
        head = x / 8, backend.normal(1001, 256) / 8, torch.randint(1001, (tokens,), device=backend.device)
        expected = with_gradients(lambda x, weight, target: F.cross_entropy(x @ weight.T, target), *widened(head))
        yield Repeated("the loss", partial(with_gradients, gs.linear_cross_entropy, *head), expected, 4, 0.02)


def graph_cases(backend, largest):
    """A compiled block with its gradients, and a CUDA graph of products that split K."""
    shapes = (largest, 64), (largest, 160), (160, 64), (160,), (200, 160), (200, 160)
    tensors, block = [backend.normal(*shape) / 4 for shape in shapes], joining.around(joining.as_llama)

    def second_result(*tensors):
        return block(*tensors)[1]

    call = partial(with_gradients, gs.compile(second_result, fullgraph=True), *tensors)
    yield Repeated("a compiled block", call, with_gradients(second_result, *widened(tensors)), 6, 0.03)
    (a, b), graph = backend.operands(70, 136, 2000), torch.cuda.CUDAGraph()
    splits = [gs.Schedule(tile=(64, 64, 64), reduction=name, split_k=5) for name in ("counted", "last_arrival")]
    for context in (contextlib.nullcontext(), torch.cuda.graph(graph)):
        with context:
            results = [gs.matmul(a, b, out_dtype=torch.float32, schedule=split) for split in splits]

    def replay(kept=(a, b)):
        torch._foreach_zero_(results)
        graph.replay()
        return results

    yield Repeated("a CUDA graph", replay, [exact(a, b)] * 2, 3, stream=torch.cuda.Stream())


def exchange_case(backend, draw, kind, largest):
    """The host feeds a gather. A scatter's pieces leave for the host and come back, as if from equal ranks."""
    ranks, chunks, rows, columns = draw.randint(2, 4), draw.randint(1, 2), draw.randint(8, largest), 264
    exchange = Exchange(kind, ranks, draw.randrange(ranks), chunks, 20_000, torch.float16)
    a, weight = backend.integers(exchange.pieces * rows, 136), backend.integers(columns, 136)
    epilogue, mover = Epilogue(torch.bfloat16, torch.float32), torch.cuda.Stream(priority=-1)
    signals, expected = torch.zeros(exchange.signal_count, dtype=torch.int32, device="cuda"), exact(a, weight.T)
    if exchange.scatters:
        boxes = signals.new_empty(2, len(exchange.foreign_turns) * exchange.slot_bytes(rows, columns) // 4)
        host, poisoned, expected = boxes[0].cpu().pin_memory(), [boxes], expected.unflatten(0, (ranks, -1)).sum(0)
        addresses = boxes[0].data_ptr(), [host.data_ptr()] * ranks, [signals.data_ptr()] * ranks
        moves = pieces.scattering_moves(exchange, rows, columns, *addresses)
        for sent in (move.copies for move in moves):
            back = boxes[1].data_ptr() + sent[0].target - host.data_ptr()
            sent.append(copy_engines.Copy(back, sent[0].target, sent[0].nbytes))
        launch = partial(pieces.multiply_departing, exchange, a, weight.T, None, epilogue, (signals, *boxes))
    else:
        host, size = a.cpu().pin_memory(), a.nbytes // exchange.pieces
        poisoned = [shard.view(torch.int32) for rank, shard in enumerate(a.chunk(ranks)) if rank != exchange.rank]
        shards = [shard.data_ptr() for shard in host.chunk(ranks)]
        moves = pieces.gathering_moves(exchange, signals.data_ptr(), [(a.data_ptr(), shards, size)])
        launch = partial(pieces.multiply_arriving, exchange, a, weight.T, epilogue, signals)

    def call(kept=host):
        for tensor in poisoned:
            tensor.fill_(-1)
        signals.zero_()
        mover.wait_stream(torch.cuda.current_stream())
        result = launch()
        copy_engines.enqueue(moves, mover.cuda_stream)
        torch.cuda.current_stream().wait_stream(mover)
        return result

    return Repeated(f"a {kind} over {ranks} ranks", call, expected, stream=torch.cuda.Stream())


def schedules(draw, grouped):
    names = SPLIT_REDUCTIONS + (() if grouped else STREAM_REDUCTIONS)
    for name in (None, *names):
        count = {"blocks": draw.randint(2, 140)} if name in STREAM_REDUCTIONS else {"split_k": draw.randint(2, 9)}
        yield name and gs.Schedule(tile=(64, 64, 128), cluster=(1, 1), reduction=name, **count)


def recipes(backend, draw, largest):
    """The arguments of each case."""

    def sizes():
        return draw.randint(1, largest), 32 * draw.randint(1, largest // 16), 32 * draw.randint(1, largest // 4)

    wide, weight_formats = {"out_dtype": torch.float32}, itertools.cycle(PAIRS)
    for schedule in schedules(draw, False):
        (m, n, k), multiple = sizes(), draw.choice([8, 8, 1])
        a, b = backend.operands(
            m, n - draw.randrange(8), k - draw.randrange(8), draw.choice(LAYOUTS), multiple=multiple
        )
        yield exact(a, b), gs.matmul, (a, b), {"schedule": schedule, **wide}
        for (first, second), depth in ((draw.choice(DIRECT), k), (next(weight_formats), k + -k % 128)):
            x, weight = operand(backend, first, m, depth), operand(backend, second, n, depth)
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
    """The names of the cases that ever went wrong, and the least count of kernels launched."""
    draw, backend, cases = random.Random(seed), Backend("stressed", device), []
    torch.manual_seed(seed)
    start = time.monotonic()
    for expected, op, args, kwargs in recipes(backend, draw, largest):
        with contextlib.suppress(gs.ScheduleError):  # Not every back end has every reduction.
            cases.append(Case(backend, expected + 0, op, *args, **kwargs))
    cases += [*joined_cases(backend, draw, largest), AnyTokens(backend, draw, largest)]
    cases += graph_cases(backend, largest) if device == "cuda" else ()
    if copy_engines.can_meet_kernels(torch.device(device, 0)):
        cases += [exchange_case(backend, draw, kind, largest) for kind in ("gather", "scatter") * 2]
    backends.compile_all(plan for case in cases for plan in case.plans)
    module, launches = torch.get_device_module(device), 0
    hog_stream, *streams = (module.Stream() for _ in range(5))
    big = backend.normal(*[4096 if device == "cuda" else 8] * 2)
    half = gs.Schedule(tile=(128, 256, 64), cluster=(1, 1), blocks=66, distribution="persistent")
    module.synchronize()
    for number in range(max(calls, len(cases))):
        if number % 8 == 0:
            with module.stream(hog_stream):
                gs.matmul(big, big, schedule=half)
        case = cases[number] if number < len(cases) else draw.choice(cases)
        with module.stream(case.stream or draw.choice(streams)):
            case.run()
        launches += case.launches
        if number % 20_000 == len(cases):
            print(f"{number} calls, {launches} launches, {time.monotonic() - start:.0f} s", flush=True)
    module.synchronize()
    return [case.name for case in cases if case.wrong], launches


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    wrong, launches = stress("cuda", given.calls, given.seed)
    print(f"{given.calls} calls, {launches} launches; wrong: {wrong or 'none'}")
    raise SystemExit(bool(wrong))
