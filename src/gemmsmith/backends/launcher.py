"""What every launch of a Gemm does, on any GPU back end: take the device's lock, the workspace and the counters."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from gemmsmith.backends.counters import CounterPool
from gemmsmith.backends.memory import allocator
from gemmsmith.planning.grid import counter_count, workspace_bytes
from gemmsmith.planning.plan import Choice

# The addresses of the partial accumulators and of the counters, and what keeps them alive. They are freed when a
# launch returns, and PyTorch reuses them only later in the stream.
Scratch = tuple[int, int, object]


class Device(Protocol):
    torch_device: torch.device
    lock: threading.Lock  # Guards arguments and counters, and keeps the kernels of one call together in their stream.
    counters: CounterPool
    current_stream: Callable[[], int]


class Launcher(ABC):
    def __init__(self, choice: Choice, device: Device) -> None:
        self._device = device
        self._counters = counter_count(choice.footprint, choice.grid)
        self._zeroes = choice.footprint.reduction == "atomic"
        nbytes = workspace_bytes(choice.footprint, choice.grid)
        self._new_workspace = allocator((nbytes,), (1,), torch.uint8, device.torch_device) if nbytes else None

    def launch(self, tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
        """Launches in the current context, which `contexts.py` has seen to."""
        device = self._device
        stream = device.current_stream()
        with device.lock:
            scratch = self._take_scratch(self._new_workspace(), stream) if self._new_workspace else None
            try:
                self._enqueue(tensors, scalars, scratch, stream)
            except BaseException:
                device.counters.abandon(stream)
                raise

    @abstractmethod
    def _enqueue(
        self, tensors: Sequence[Tensor], scalars: Sequence[float], scratch: Scratch | None, stream: int
    ) -> None:
        """Launches the kernels, with the device current and locked."""

    def _take_scratch(self, workspace: Tensor, stream: int) -> Scratch:
        if self._zeroes:
            workspace.zero_()
        counters = self._device.counters.take(stream, self._counters) if self._counters else 0
        if counters is not None:
            return workspace.data_ptr(), counters, workspace
        zeros = torch.zeros(self._counters, dtype=torch.int32, device=workspace.device)
        return workspace.data_ptr(), zeros.data_ptr(), (workspace, zeros)
