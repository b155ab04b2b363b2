"""The `quantize` suite: how near `gs.quantize` comes to the memory's bandwidth."""

from functools import partial
from typing import NamedTuple

import torch

import gemmsmith as gs
from gemmsmith.cli.bench.measure import WrongResultError
from gemmsmith.cli.bench.workload import normal
from gemmsmith.runtime import timing

SIZE = 8192
FORMATS = ("fp8", "fp8_row", "fp8_group", "fp8_block", "mxfp8", "mxfp4", "int8")


class Pass(NamedTuple):
    format: str
    us: float
    bytes: int  # Read and written, by every kernel.
    floor_us: float | None
    error: float


def measure(format: str, size: int, device: str, seconds: float) -> Pass:
    """Times the quantising of a square of bf16 values."""
    first = normal((size, size), device)
    result = gs.quantize(first, format)
    error = float((result.dequantize(torch.float64) - first).norm() / first.double().norm())
    if not error <= (2**-3 if format == "mxfp4" else 2**-5):
        raise WrongResultError(f"quantize is wrong for {format!r}, with a relative error of {error:.2g}")
    nbytes = first.nbytes * (2 if format == "fp8" else 1) + result.codes.nbytes + result.scales.nbytes
    if device == "cpu":
        us = timing.host_us({format: [partial(gs.quantize, first, format)]}, count=1, rounds=3)[format]
        return Pass(format, us, nbytes, None, error)
    sets = [first, *(normal((size, size), device) for _ in range(timing.input_sets(first.nbytes) - 1))]
    us = timing.race({format: [partial(gs.quantize, values, format) for values in sets]}, seconds)[format]
    return Pass(format, us, nbytes, gs.explain(gs.matmul, first, first).plans[0].gpu.floor_us(0, nbytes), error)
