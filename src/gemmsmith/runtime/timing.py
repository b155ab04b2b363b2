"""Times contenders side by side: graph replays over cold inputs, interleaved in short samples."""

import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import TypeVar

import torch

Call = Callable[[], object]
Name = TypeVar("Name", bound=Hashable)

_SAMPLE_US = 500  # Long samples beat against the power limiter, and short ones measure the replay itself.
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


def race(contenders: Mapping[Name, Sequence[Call]], seconds: float = 0.6, rounds: int = 9) -> dict[Name, float]:
    """Returns the median µs of a call on the GPU. Each contender gives one call for each set of inputs."""
    torch.cuda.synchronize()
    first = next(iter(contenders.values()))
    repeats = max(1, min(_MOST_CALLS // len(first), round(_SAMPLE_US / replay_us(capture(first)))))
    graphs = {name: capture(list(calls) * repeats) for name, calls in contenders.items()}
    samples: dict[Name, list[float]] = {name: [] for name in graphs}
    order, shuffler, deadline = list(graphs), random.Random(0), time.perf_counter() + seconds
    while len(samples[order[0]]) < rounds or time.perf_counter() < deadline:
        shuffler.shuffle(order)  # The card slows as it heats, so nobody may always go first.
        for name in order:
            samples[name].append(replay_us(graphs[name]) / (repeats * len(contenders[name])))
    return {name: statistics.median(times) for name, times in samples.items()}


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
