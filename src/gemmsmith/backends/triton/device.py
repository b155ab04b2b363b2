"""Launches compiled kernels on one GPU through Triton's own driver, or interprets them on the CPU."""

import contextvars
import threading
import warnings
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from gemmsmith.backends.contexts import Contexts, contexts_of
from gemmsmith.backends.counters import CounterPool
from gemmsmith.backends.triton.compiler import Kernel, compiled
from gemmsmith.backends.triton.kernel.numbers import INTERPRETED
from gemmsmith.internals import current_gpu, current_raw_stream, is_capturing
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.schedule import ScheduleError

Launch = Callable[[Any, int], None]  # Takes the kernel's argument and a stream.

_devices: dict[torch.device, "Device"] = {}
_opening = threading.Lock()


def open_device(device: torch.device) -> "Device":
    if bool(INTERPRETED.value) != (device.type == "cpu"):
        raise ScheduleError(
            "backend='triton' takes CPU tensors if TRITON_INTERPRET=1 was set before Triton was imported, "
            f"and otherwise GPU tensors; these are on {device}"
        )
    with _opening:
        if device not in _devices:
            _devices[device] = (Interpreter if INTERPRETED.value else Device)(device)
        return _devices[device]


class Device:
    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self.lock = threading.Lock()
        self.current_stream: Callable[[], int] = (
            partial(current_raw_stream, device.index) if device.type == "cuda" else lambda: 0
        )
        self.counters = CounterPool(self._permanent_zeros, self._identify)
        self._contexts = contexts_of(device) if device.type == "cuda" else Contexts(device)
        self._kept: list[Tensor] = []
        self._compiled: dict[tuple[Kernel, Gpu], Any] = {}
        # Triton asks for the memory of descriptors through a context variable, which may be the user's to set.
        self._context = contextvars.Context()
        self._context.run(triton.set_allocator, lambda size, *_: torch.empty(size, dtype=torch.uint8, device=device))

    def is_capturing(self) -> bool:
        if current_gpu() == self.torch_device.index:
            return bool(is_capturing())
        with torch.cuda.device(self.torch_device):
            return bool(is_capturing())

    def _identify(self, stream: int) -> int | None:
        return None if self.is_capturing() else stream or -self._contexts.of_stream_zero()

    def kernel(self, kernel: Kernel, blocks: int, gpu: Gpu) -> Launch:
        """Compiles the kernel, and loads it in the primary context, which outlives any green one."""
        if (binary := self._compiled.get((kernel, gpu))) is None:
            binary = self._compiled[kernel, gpu] = compiled(kernel, gpu)
        constants = kernel.constants
        try:
            with self._contexts.primary():
                run = binary[blocks, 1, 1]
        except triton.OutOfResources as error:
            raise ScheduleError(f"the schedule's tile and stages do not fit the {gpu.name}: {error}") from None
        if getattr(binary.metadata, "global_scratch_size", 0):
            return lambda argument, stream: self._context.copy().run(run, argument, *constants, stream=stream)
        return lambda argument, stream: run(argument, *constants, stream=stream)

    def upload(self, table: "array[int]") -> Tensor:
        """Copies the table for the stream's next kernel. A graph copies at each replay, so it keeps the original."""
        original = torch.frombuffer(table, dtype=torch.int64)
        original = torch.empty(len(table), dtype=torch.int64, device="cpu", pin_memory=True).copy_(original)
        if self.is_capturing():
            self._kept.append(original)
        return original.to(self.torch_device, non_blocking=True)

    def _permanent_zeros(self, nbytes: int) -> int:
        """Allocates on a new thread and stream, so that the zeros are in no graph's pool and wait for no work."""

        def allocate() -> Tensor:
            with torch.cuda.stream(torch.cuda.Stream(self.torch_device, priority=-1)):
                zeros, done = torch.zeros(nbytes, dtype=torch.uint8, device=self.torch_device), torch.cuda.Event()
                done.record()
                while not done.query():
                    pass
                return zeros

        if self.is_capturing():
            return 0
        with ThreadPoolExecutor(1) as thread:
            self._kept.append(thread.submit(allocate).result())
        return self._kept[-1].data_ptr()


class Interpreter(Device):
    """Programs run one after another, in the order of their numbers."""

    def is_capturing(self) -> bool:
        return False

    def kernel(self, kernel: Kernel, blocks: int, gpu: Gpu) -> Launch:
        def run(argument: Any, stream: int) -> None:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NumPy's, of NaN and overflow.
                kernel.function[(blocks,)](argument, *kernel.constants)

        return run

    def upload(self, table: "array[int]") -> Tensor:
        return torch.frombuffer(table, dtype=torch.int64)

    def _permanent_zeros(self, nbytes: int) -> int:
        self._kept.append(torch.zeros(nbytes, dtype=torch.uint8, device="cpu"))
        return self._kept[-1].data_ptr()
