"""A GPU that launches nothing, and a compiler that compiles nothing. Each keeps the sources that it was asked for."""

import threading

import pytest
import torch

from gemmsmith import backends
from gemmsmith.backends.counters import CounterPool

CPU = torch.device("cpu")


class IdleGpu:
    """Stands in for either back end's `Device`, under the real launchers."""

    torch_device = CPU

    def __init__(self):
        self.lock, self.counters = threading.Lock(), CounterPool(lambda nbytes: 16, lambda stream: stream)
        self.needed, self.compiled = set(), []

    def current_stream(self):
        return 0

    def kernel(self, source, *_):
        self.needed.add(source)
        return lambda *_: None

    def tensor_map(self, shape, place):
        return lambda address: None

    def missed(self):
        """Describes the kernels that were launched and not compiled ahead."""
        assert self.needed
        return [getattr(source, "name", None) or source.constants[-1] for source in self.needed - set(self.compiled)]


def install(chip, monkeypatch):
    gpu, bind, bind_kernel = IdleGpu(), backends.bind, backends.bind_kernel
    tritons = "triton.launcher", "triton.small", "triton.finishing"
    for name in (*["hopper.driver"] * ("hopper" in chip.backends), *tritons):
        monkeypatch.setattr(pytest.importorskip(f"gemmsmith.backends.{name}"), "open_device", lambda _: gpu)
    monkeypatch.delenv("GEMMSMITH_DEBUG", raising=False)  # It would read the offsets.
    monkeypatch.setattr(backends, "gpu_of", lambda _: chip)
    monkeypatch.setattr(backends, "bind", lambda plan, _: bind(plan, CPU))
    monkeypatch.setattr(backends, "bind_kernel", lambda node, _, *rest: bind_kernel(node, CPU, *rest))
    monkeypatch.setattr(backends.Kernel, "compile", lambda kernel: gpu.compiled.append(kernel.source))
    return gpu
