"""Copies that wait for a kernel's count or set its flag. They need no SM, and so run beside a kernel that has all."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from gemmsmith import backends


class Copy(NamedTuple):
    target: int
    source: int
    nbytes: int


class Move(NamedTuple):
    """Once the word at `counter`, if any, has reached `least`, it makes the copies and then sets the word at `flag`."""

    copies: Sequence[Copy]
    flag: int
    counter: int = 0
    least: int = 0


def can_meet_kernels(device: torch.device) -> bool:
    """Says whether kernels there can wait and signal.

    In a green context the moves' stream would be another context's. After a blocking launch they would be too late.
    """
    gpu = backends.gpu_of(device)
    return gpu.runs_hopper and not gpu.is_green and os.environ.get("CUDA_LAUNCH_BLOCKING") != "1"


def enqueue(moves: Iterable[Move], stream: int) -> None:
    """Never waits for the GPU and loads no module, so it may follow the launch of a kernel that waits for the moves."""
    from cuda.bindings import driver

    at_least = driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ
    for copies, flag, counter, least in moves:
        if counter:
            _check(driver.cuStreamWaitValue32(stream, counter, least, at_least))
        for copy in copies:
            _check(driver.cuMemcpyAsync(*copy, stream))
        _check(driver.cuStreamWriteValue32(stream, flag, 1, 0))  # With no flags, it is fenced behind the copies.


def _check(result: tuple[Any, ...]) -> None:
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {result[0].name}")
