"""The `host` suite: what a call costs on the host, when it is repeated and when it has a new token count."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import gemmsmith as gs
from gemmsmith.cli.bench.workload import normal
from gemmsmith.runtime import timing

_TOKENS = 16  # Of a repeated call. Its kernels are then short, so the host never waits for room in the GPU's queue.
_TOP_K, _EXPERTS = 2, 8


class HostTime(NamedTuple):
    case: str
    us: float
    rival_us: float  # Of `F.linear` in bf16, doing as much of the same as it can.

    @property
    def ratio(self) -> float:
        return self.us / self.rival_us


def _routed(tokens: int, width: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    weights, ids = torch.rand(tokens, _EXPERTS, device=device).topk(_TOP_K)
    return normal((tokens, width), device), ids, weights


def _four(linear: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def chain(x: Tensor, *weights: Tensor) -> Tensor:
        for weight in weights:
            x = linear(x, weight)
        return x

    chain.__code__ = chain.__code__.replace()  # Each has compiled graphs of its own.
    return torch.compile(chain, fullgraph=True)


def repeated(width: int, device: str) -> Iterator[HostTime]:
    (x, ids, weights), weight = _routed(_TOKENS, width, device), normal((width, width), device)
    trained, chain = weight.clone().requires_grad_(), [normal((width, width), device) for _ in range(4)]
    gate_up, down = (normal((_EXPERTS, rows, width), device) for rows in (2 * width, width))
    cases: dict[str, tuple[Any, ...]] = {
        "linear": (partial(gs.linear, x, weight), partial(F.linear, x, weight)),
        **{
            f"linear in {format}": (partial(gs.linear, x, gs.quantize(weight, format)), partial(F.linear, x, weight))
            for format in ("mxfp4", "fp8_block")
        },
        "linear, recording a gradient": (partial(gs.linear, x, trained), partial(F.linear, x, trained)),
        "moe": (partial(gs.moe, x, gate_up, down, ids, weights), partial(F.linear, x, weight)),
        "four products, compiled": (partial(_four(gs.linear), x, *chain), partial(_four(F.linear), x, *chain)),
    }
    for name, (ours, rival) in cases.items():
        ours(), rival()
        times = timing.host_us({"ours": [ours], "rival": [rival]}, *((50, 101) if device == "cuda" else (1, 3)))
        yield HostTime(f"repeated {name}", times["ours"], times["rival"])


def new_token_counts(width: int, device: str) -> Iterator[HostTime]:
    """Times the first call at each count. The kernels are compiled, and the counts next to them have loaded most."""
    options: dict[str, Any] = {"device": device, "dtype": torch.bfloat16}
    linear = gs.nn.Linear(width, width, False, **options)
    layers = {
        "linear": linear,
        "linear in mxfp4": gs.nn.Linear(width, width, False, format="mxfp4", **options),
        "GatedMLP": gs.nn.GatedMLP(width, 2 * width, **options),
        "moe": gs.nn.Experts(_EXPERTS, width, width, **options),
    }
    counts = random.Random(0).sample(range(3, width // 2, 2), 40 if device == "cuda" else 3)

    def calls(name: str, tokens: int) -> tuple[Callable[[], Any], ...]:
        x, *routing = _routed(tokens, width, device)
        return partial(layers[name], x, *routing * (name == "moe")), partial(F.linear, x, linear.weight)

    with gs.warm(width // 2), torch.no_grad():
        for name in layers:
            calls(name, width // 2)[0]()
    for name in layers:
        neighbours = [count + 1 for count in counts]
        samples = [[first_call_us(call) for call in calls(name, tokens)] for tokens in neighbours + counts]
        yield HostTime(f"new token count, {name}", *map(statistics.median, zip(*samples[len(counts) :], strict=True)))


@torch.no_grad()
def first_call_us(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1e6
