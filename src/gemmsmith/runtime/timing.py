"""Times contenders side by side, over cold inputs: interleaved in short samples, or each alone for long.

In a `race` all contenders share one clock, so it counts cycles. Under `sustained` load the GPU is limited by power and
gives each the clock that it can afford, so that counts joules, as a training run does.
"""

import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import TypeVar

import torch

Call = Callable[[], object]
Name = TypeVar("Name", bound=Hashable)

RACE_SECONDS = 0.6

_SAMPLE_US = 500  # Long samples beat against the power limiter, and short ones measure the replay itself.
_BACKLOG_US = 5000  # Of a sustained replay, so that the GPU has work while the host is held up.
_MOST_CALLS = 256


def input_sets(nbytes: int) -> int:
    """Counts the sets of inputs to rotate through so that none is still in L2 on its next use."""
    l2_bytes: int = torch.cuda.get_device_properties().L2_cache_size
    return max(2, min(_MOST_CALLS, -(-4 * l2_bytes // max(1, nbytes))))


@cache
def _capture_context(device: int) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream, and a graph that keeps one memory pool alive. Graphs replay one at a time, so they can share it."""
    anchor = torch.cuda.CUDAGraph()
    with torch.cuda.graph(anchor, stream=torch.cuda.Stream()):
        torch.zeros(1, device="cuda")
    return torch.cuda.Stream(), anchor


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    stream, anchor = _capture_context(torch.cuda.current_device())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        calls[0]()
        stream.synchronize()
        graph.capture_begin(anchor.pool())
        for call in calls:
            call()
        graph.capture_end()
    return graph


def replay_us(graph: torch.cuda.CUDAGraph) -> float:
    """Waits for the current stream alone."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # Keeps the GPU busy while the timed replay is enqueued.
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def _graphs(contenders: Mapping[Name, Sequence[Call]], us: float) -> tuple[dict[Name, torch.cuda.CUDAGraph], int]:
    """Captures each contender's calls as often as fills about `us` for the first, and says how often that is."""
    torch.cuda.synchronize()
    first = next(iter(contenders.values()))
    repeats = max(1, min(_MOST_CALLS // len(first), round(us / replay_us(capture(first)))))
    return {name: capture(list(calls) * repeats) for name, calls in contenders.items()}, repeats


def race(
    contenders: Mapping[Name, Sequence[Call]], seconds: float = RACE_SECONDS, rounds: int = 9
) -> dict[Name, float]:
    """Returns the median µs of a call on the GPU. Each contender gives one call for each set of inputs."""
    graphs, repeats = _graphs(contenders, _SAMPLE_US)
    samples: dict[Name, list[float]] = {name: [] for name in graphs}
    order, shuffler, deadline = list(graphs), random.Random(0), time.perf_counter() + seconds
    while len(samples[order[0]]) < rounds or time.perf_counter() < deadline:
        shuffler.shuffle(order)  # The card slows as it heats, so nobody may always go first.
        for name in order:
            samples[name].append(replay_us(graphs[name]) / (repeats * len(contenders[name])))
    return {name: statistics.median(times) for name, times in samples.items()}


def sustained(
    contenders: Mapping[Name, Sequence[Call]], seconds: float = 1.0, rounds: int = 3, eager: bool = False
) -> dict[Name, float]:
    """Returns the median µs of a call while its contender has the GPU to itself. It takes contenders as `race` does.

    In each round, every contender runs for `seconds`, of which the second half is timed. The calls are replayed from a
    graph unless they are `eager`, and then they must have run before.
    """
    if eager:
        runs: dict[Name, Call] = {name: partial(_call_each, calls) for name, calls in contenders.items()}
        repeats = 1
    else:
        graphs, repeats = _graphs(contenders, _BACKLOG_US)
        runs = {name: graph.replay for name, graph in graphs.items()}
    samples: dict[Name, list[float]] = {name: [] for name in runs}
    shuffler = random.Random()  # The order moves a figure by 2%, so one seed would tilt every case the same way.
    for _ in range(rounds):
        for name in shuffler.sample(list(runs), len(runs)):
            _, halfway = _keep_busy(runs[name], seconds / 2)
            count, end = _keep_busy(runs[name], seconds / 2)
            end.synchronize()
            samples[name].append(halfway.elapsed_time(end) * 1e3 / (count * repeats * len(contenders[name])))
    return {name: statistics.median(times) for name, times in samples.items()}


def _call_each(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def _keep_busy(run: Call, seconds: float) -> tuple[int, torch.cuda.Event]:
    """Repeats `run`, and returns the count and an event after the last one, which is then still running."""
    count, latest, deadline = 0, _event(), time.perf_counter() + seconds
    while not count or time.perf_counter() < deadline:
        run()
        count, before, latest = count + 1, latest, _event()
        before.synchronize()  # The host stays one run ahead: the GPU never waits, and the two clocks agree.
    return count, latest


def _event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def host_us(
    contenders: Mapping[Name, Sequence[Call]], count: int = 20, rounds: int = 7, until_done: bool = False
) -> dict[Name, float]:
    """Returns the median µs that an eager call takes on the host, and with `until_done` on the GPU as well."""
    samples: dict[Name, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, calls in contenders.items():
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            started = time.perf_counter()
            for index in range(count):
                calls[index % len(calls)]()
            if until_done:
                torch.cuda.synchronize()
            samples[name].append((time.perf_counter() - started) * 1e6 / count)
    return {name: statistics.median(times) for name, times in samples.items()}
