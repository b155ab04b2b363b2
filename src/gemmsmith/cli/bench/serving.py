"""The `requests` suite: prompts of ever new lengths through an eager model, from a cold cache and after `gs.warm`.

Each contender has a process of its own, so none finds a kernel or a plan that another has left.
"""

import copy
import gc
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import gemmsmith as gs
from gemmsmith.cli.bench import architectures, isolation
from gemmsmith.cli.bench.host import first_call_us
from gemmsmith.cli.bench.workload import normal

MODEL = "Llama-3-8B"
FORMATS = (None, "mxfp4")

# cuDNN's attention plans anew for each length. Its stalls would hide ours, in the stock model's worst request.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_LAYERS = {"self_attn.q_proj": 1, "self_attn.k_proj": 1, "mlp": 2}  # One of each shape, with its count of kernels.
_NEW_COUNTS = 40


class Prompts(NamedTuple):
    lengths: Sequence[int]
    longest: int  # That any might have been.

    @staticmethod
    def drawn(count: int, longest: int, seed: int) -> "Prompts":
        generator = random.Random(seed)
        return Prompts([1 + int(generator.random() * longest) for _ in range(count)], longest)


class Service(NamedTuple):
    """What one process saw."""

    seconds: list[float]  # Of each request, until the GPU is done.
    compiles: int  # Kernels that entered the cache during the requests, from the background too.
    warm_seconds: float | None = None
    warm_compiles: int | None = None
    new_count_us: dict[str, float] | None = None  # By layer: the host's time for a product at a new token count.


class Row(NamedTuple):
    """One line of the report. Its ratios are our time over the stock model's, so below 1 we are faster."""

    case: str
    total_seconds: float
    median_ms: float
    worst_ms: float
    total_ratio: float
    median_ratio: float
    worst_ratio: float
    worst_prompt_ratio: float  # The largest ratio of the two times of one prompt.
    waiting_seconds: float | None  # From a cold cache: what the same requests take longer than after warming.
    compiles: int
    warm_seconds: float | None
    warm_compiles: int | None
    new_count_us: dict[str, float] | None
    seconds: list[float]


def rows(prompts: Prompts, device: str) -> Iterator[Row]:
    """On a CPU nothing is compiled, so one process serves."""

    def served(**options: Any) -> Service:
        job = partial(serve, prompts, device, **options)
        with isolation.compiling_in_background(True):
            return isolation.from_a_cold_cache(job) if device == "cuda" else job()

    stock = served(converted=False)
    yield row_of("stock", stock, stock)
    for format in FORMATS:
        warmed, cold = served(format=format, warmed=True), served(format=format)
        yield row_of(f"{format or 'bf16'}, warmed", warmed, stock)
        yield row_of(f"{format or 'bf16'}, cold", cold, stock, sum(cold.seconds) - sum(warmed.seconds))


def row_of(case: str, service: Service, stock: Service, waiting_seconds: float | None = None) -> Row:
    summaries: tuple[Callable[[list[float]], float], ...] = sum, statistics.median, max
    total, median, worst = (summary(service.seconds) for summary in summaries)
    total_ratio, median_ratio, worst_ratio = (
        summary(service.seconds) / summary(stock.seconds) for summary in summaries
    )
    worst_prompt_ratio = max(ours / theirs for ours, theirs in zip(service.seconds, stock.seconds, strict=True))
    return Row(
        case, total, median * 1e3, worst * 1e3, total_ratio, median_ratio, worst_ratio, worst_prompt_ratio,
        waiting_seconds, **service._asdict(),
    )  # fmt: skip


@torch.no_grad()
def serve(
    prompts: Prompts, device: str, converted: bool = True, format: str | None = None, warmed: bool = False
) -> Service:
    from gemmsmith.compat.transformers import convert

    torch.manual_seed(0)
    stock = architectures.build(MODEL, device).eval()
    tokens = normal((1, prompts.longest, stock.config.hidden_size), device)
    with sdpa_kernel(_ATTENTION):
        for power in range(prompts.longest.bit_length()):  # Everyone starts with PyTorch's own kernels loaded.
            _answer(stock, tokens[:, : prompts.longest >> power])
        if not converted:
            return Service(*_requests(stock, tokens, prompts))
        ours = convert(copy.deepcopy(stock), format)
        warm_seconds, warm_compiles = _warm(ours, tokens) if warmed else (None, None)
        seconds, compiles = _requests(ours, tokens, prompts)
        new_count_us = _new_count_us(ours, tokens, prompts) if warmed else None
        _check(ours, stock, tokens[:, : prompts.lengths[0]])
    return Service(seconds, compiles, warm_seconds, warm_compiles, new_count_us)


def _answer(server: Any, prompt: Tensor) -> Tensor:
    hidden: Tensor = server(inputs_embeds=prompt, use_cache=False).last_hidden_state
    if hidden.is_cuda:
        torch.cuda.synchronize()
    return hidden


def _warm(ours: Any, tokens: Tensor) -> tuple[float, int]:
    """Returns the seconds that warming takes, its one request included, and how many kernels it compiles."""
    before, started = isolation.cached_kernels(), time.perf_counter()
    with gs.warm(tokens.shape[1]):
        _answer(ours, tokens)
    return time.perf_counter() - started, len(isolation.cached_kernels() - before)


def _requests(server: Any, tokens: Tensor, prompts: Prompts) -> tuple[list[float], int]:
    """Returns the seconds of each request, and how many kernels were compiled meanwhile."""
    gc.collect()  # Otherwise a full collection that the imports have made due would fall on some request.
    before, seconds = isolation.cached_kernels(), []
    for length in prompts.lengths:
        prompt = tokens[:, :length].clone()
        started = time.perf_counter()
        _answer(server, prompt)
        seconds.append(time.perf_counter() - started)
    return seconds, len(isolation.cached_kernels() - before)


def _new_count_us(ours: Any, tokens: Tensor, prompts: Prompts) -> dict[str, float]:
    """Returns the median first call, at counts that no request had."""
    unseen = sorted(set(range(1, prompts.longest)) - set(prompts.lengths))
    counts = random.Random(0).sample(unseen, min(_NEW_COUNTS, len(unseen)))
    figures = {}
    for name, kernels in _LAYERS.items():
        layer = ours.layers[0].get_submodule(name)
        figures[name] = statistics.median(first_call_us(partial(layer, tokens[:, :n])) for n in counts) / kernels
    return figures


def _check(ours: Any, stock: Any, prompt: Tensor) -> None:
    """Gives the stock model our rounded weights, and compares. This comes last, since it would compile kernels."""
    for name, weight in ours.named_parameters():
        if isinstance(weight, gs.QuantizedTensor):
            stock.get_parameter(name).copy_(weight.dequantize(torch.bfloat16))
    architectures.check(f"{MODEL}, a request", _answer(ours, prompt), _answer(stock, prompt))
