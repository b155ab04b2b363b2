"""Finds where PyTorch would run a kernel now, and sends each call to a binding that was planned for there.

A *green context* is a GPU's primary context with only some of its SMs. The two share modules and memory, so kernels
and counters are loaded once, in the primary one, and only plans and streams differ. The stream decides where a kernel
runs: any stream but 0 belongs to one context, and stream 0 is that of whichever context is current.

The driver is called through ctypes, because the Triton back end must work without `cuda-bindings`.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from ctypes import c_void_p
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from gemmsmith.internals import current_gpu, current_raw_stream, is_in_autograd_function

Run = Callable[[Any, Any], Any]  # Takes a call's tensors and its numbers.
Rebind = Callable[[Any], Run]  # Takes the tensors.

_Handle = ctypes.c_uint64 * 1
_Resource = ctypes.c_uint32 * 256  # Room for a CUdevResource.
_SM_RESOURCE, _SM_COUNT_WORD = 1, 24


class Green(NamedTuple):
    """A green context. The driver may give a destroyed one's handle to a new one, of another size."""

    handle: int
    sm_count: int


def following(device: torch.device, run: Run, rebind: Rebind) -> Run:
    """Returns `run` for any thread and context. It is bound for the caller's, and `rebind` binds for another."""
    return contexts_of(device).following(run, rebind) if device.type == "cuda" else run


@cache
def contexts_of(device: torch.device) -> "Contexts":
    if torch.version.hip:
        return Contexts(device)
    torch.cuda.init()
    return CudaContexts(device, ctypes.PyDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1"))


class Contexts:
    """Stands for a GPU that has only its primary context, as AMD's do."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._threads = device, threading.local()

    def green(self) -> Green | None:
        """Returns the green context that the current stream belongs to, if it belongs to one."""
        return None

    def of_stream_zero(self) -> int:
        """Tells apart the contexts whose stream 0 a launch may be using. The primary one is 0."""
        return 0

    @contextmanager
    def primary(self) -> Iterator[None]:
        """Makes the GPU and its primary context current."""
        with torch.cuda.device(self._device):
            torch.cuda.set_device(self._device)  # A new thread has no context.
            self._threads.known = True
            yield

    def following(self, run: Run, rebind: Rebind) -> Run:
        def follow(tensors: Any, numbers: Any) -> Any:
            if hasattr(self._threads, "known") and current_gpu() == self._device.index:
                return run(tensors, numbers)
            with self.primary():
                return run(tensors, numbers)

        return follow


class CudaContexts(Contexts):
    def __init__(self, device: torch.device, driver: Any) -> None:
        super().__init__(device)
        self._driver, self._current_stream = driver, partial(current_raw_stream, device.index)
        self._primary = self._asked("cuDevicePrimaryCtxRetain", None, device.index)
        self._primary_streams = {0}  # Only those that are never destroyed, so that a handle keeps its meaning.
        self._seen_streams: set[int] = set()
        self._has_seen_green = False

    def green(self) -> Green | None:
        stream, current = self._current_stream(), self._asked("cuCtxGetCurrent", None)
        if stream:
            with nullcontext() if current else self.primary():
                handle = 0 if stream in self._primary_streams else self._green_of(stream)
        elif current in (0, self._primary) or self._asked("cuCtxGetDevice", None) != self._device.index:
            handle = 0
        else:
            handle = self._green_of(0)
        if not handle:
            return None
        resource, self._has_seen_green = _Resource(), True
        self._call("cuGreenCtxGetDevResource", c_void_p(handle), resource, _SM_RESOURCE)
        return Green(handle, resource[_SM_COUNT_WORD])

    def of_stream_zero(self) -> int:
        handle = self._asked("cuCtxGetCurrent", None) if self._has_seen_green else self._primary
        return 0 if handle == self._primary else handle

    @contextmanager
    def primary(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", c_void_p(self._primary))  # `set_device` would drop a green context.
        try:
            yield
        finally:
            self._asked("cuCtxPopCurrent_v2", None)

    def following(self, run: Run, rebind: Rebind) -> Run:
        twins = {self.green(): run}
        get_current, primary = self._driver.cuCtxGetCurrent, self._primary
        current_stream, primary_streams, whole = self._current_stream, self._primary_streams, twins.get(None)

        def follow(tensors: Any, numbers: Any) -> Any:
            nonlocal whole
            get_current(current := _Handle())
            if current[0] == primary and current_stream() in primary_streams and whole:
                return whole(tensors, numbers)
            green = self.green()
            twin = twins.get(green) or twins.setdefault(green, rebind(tensors))
            whole = twins.get(None)
            with self._entered(current[0], green):
                return twin(tensors, numbers)

        return follow

    def _entered(self, current: int, green: Green | None) -> Any:
        """Returns a context manager in which the current stream means what it does to PyTorch."""
        if green and not self._current_stream():
            _refuse_gradients()
        elif not current and current_gpu() == self._device.index:  # A new thread keeps it, as after PyTorch's kernels.
            self._call("cuCtxSetCurrent", c_void_p(self._primary))
        elif current != self._primary:
            return self.primary()
        return nullcontext()

    def _green_of(self, stream: int) -> int:
        """Returns the handle of the stream's green context, or 0. A capture allows this query, unlike most others."""
        owner, green = _Handle(), _Handle()
        if hasattr(self._driver, "cuStreamGetCtx_v2"):
            self._call("cuStreamGetCtx_v2", c_void_p(stream), owner, green)
        else:  # PyTorch makes no green contexts on a driver this old.
            self._call("cuStreamGetCtx", c_void_p(stream), owner)
        if not green[0] and owner[0] != self._primary:
            raise RuntimeError(
                f"the current stream of {self._device} belongs to a CUDA context that PyTorch did not make; "
                "gemmsmith runs only in the primary context and in green contexts, so leave that one first"
            )
        if not green[0] and stream not in self._seen_streams:
            self._seen_streams.add(stream)
            # PyTorch's own streams last for good. Any other has its handle as its id.
            if torch.cuda.current_stream(self._device).stream_id != stream:
                self._primary_streams.add(stream)
        return int(green[0])

    def _asked(self, name: str, *arguments: Any) -> int:
        """Calls the driver, and returns what it writes to the argument that is given as None."""
        answer = _Handle()
        self._call(name, *[answer if argument is None else argument for argument in arguments])
        return int(answer[0])

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"the CUDA driver's {name} failed with error {status}")


def _refuse_gradients() -> None:
    """Autograd's thread would take stream 0 for the primary context's, and nothing orders that with the green one's."""
    if is_in_autograd_function() and torch.autograd.is_multithreading_enabled():
        raise RuntimeError(
            "gradients cannot be recorded inside GreenContext.set_context(), because PyTorch would run the backward "
            "pass outside the context, unordered with the forward pass; use torch.cuda.stream(context.Stream()), "
            "torch.no_grad(), or torch.autograd.set_multithreading_enabled(False) around both passes"
        )
