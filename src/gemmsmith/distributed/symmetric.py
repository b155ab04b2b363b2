"""The same transfers as copies out of the peers' symmetric memory, which the copy engines can make.

A group's transfers run in order on one stream, through one buffer on each rank. The products that overlap inside their
kernels have a second stream and buffer, so that a transfer may run beside one.
"""

import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gemmsmith import internals
from gemmsmith.distributed.transfers import Wait, as_bytes
from gemmsmith.runtime import copy_engines

_LEAST_BYTES = 2 << 20
_SMS_FOR_BARRIERS = 2


class _Workspace:
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1)
        self.capacity = 0
        self.buffers: list[tuple[Tensor, Any]] = []  # With their handles. A graph or a peer may still use an old one.

    def handle(self, nbytes: int, group: dist.ProcessGroup) -> Any:
        """Returns the handle of a buffer of `nbytes` or more. Every rank asks alike, so all grow together."""
        if nbytes > self.capacity:
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("symmetric memory cannot grow during a capture; make the same call once before it")
            capacity = max(nbytes, 2 * self.capacity, _LEAST_BYTES)
            # A handle keeps some of PyTorch's memory, which this thread may be taking from a CUDA graph's pool.
            with ThreadPoolExecutor(1) as other_thread:
                self.buffers.append(other_thread.submit(self._allocated, capacity, group).result())
            self.capacity = capacity
        return self.buffers[-1][1]

    def _allocated(self, nbytes: int, group: dist.ProcessGroup) -> tuple[Tensor, Any]:
        torch.cuda.set_device(self.stream.device)
        buffer = internals.symmetric_buffer(nbytes, self.stream.device)
        torch.cuda.synchronize()  # The signals must be cleared before a peer raises one.
        return buffer, internals.rendezvous(buffer, group)


_workspaces: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, _Workspace]] = weakref.WeakKeyDictionary()


class Peers:
    """Every rank's buffer, for one product on the current stream, and the stream on which its pieces move."""

    def __init__(self, own: Tensor, handle: Any, stream: torch.cuda.Stream, timeout_ms: int) -> None:
        self.own, self._handle, self._stream, self._timeout_ms = own, handle, stream, timeout_ms

    def addresses(self, offset: int) -> list[int]:
        return [address + offset for address in self._handle.buffer_ptrs]

    def meet(self) -> None:
        """Makes the current stream and the moves wait until every rank has come this far."""
        self._handle.barrier(0, self._timeout_ms)
        self._stream.wait_stream(torch.cuda.current_stream())

    def move(self, moves: Iterable[copy_engines.Move]) -> None:
        copy_engines.enqueue(moves, self._stream.cuda_stream)

    def meet_after_moves(self) -> None:
        """Enqueues a barrier after the moves. It may get no SM until the product ends, so no move may follow it."""
        with torch.cuda.stream(self._stream):
            self._handle.barrier(1, self._timeout_ms)


class SymmetricMemory:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.rank = group, group.rank()

    def sms(self) -> int:
        return _SMS_FOR_BARRIERS

    def timeout_ms(self, device: torch.device) -> int:
        return int(internals.timeout_of(self._group, device).total_seconds() * 1000)

    @contextmanager
    def shared(self, nbytes: int, device: torch.device) -> Iterator[Peers]:
        """Lends the buffers to one product. It follows the last one, whatever that one's stream, and its own moves."""
        with torch.cuda.device(device):
            workspace = self._workspace("products", device)
            handle = workspace.handle(nbytes, self._group)
            _join(workspace.stream)
            try:
                yield Peers(workspace.buffers[-1][0], handle, workspace.stream, self.timeout_ms(device))
            finally:
                _join(workspace.stream)

    def all_gather(self, tensor: Tensor) -> Wait:
        return self._start(tensor, tensor.new_empty((self._group.size(), *tensor.shape)), 0)

    def all_to_all(self, tensor: Tensor) -> Wait:
        return self._start(tensor, tensor.new_empty(tensor.shape), self.rank)

    def _workspace(self, use: str, device: torch.device) -> _Workspace:
        own = _workspaces.setdefault(self._group, {})
        return own.get(use) or own.setdefault(use, _Workspace(device))

    def _start(self, tensor: Tensor, result: Tensor, piece: int) -> Wait:
        """Fills `result[peer]` with that piece of the peer's tensor."""
        if result.numel() == 0:
            return lambda: result
        group, device = self._group, tensor.device
        rank, size = group.rank(), group.size()
        source, targets = as_bytes(tensor), as_bytes(result).view(size, -1)
        start, stop = piece * targets.shape[1], (piece + 1) * targets.shape[1]
        timeout_ms = self.timeout_ms(device)
        with torch.cuda.device(device):
            workspace = self._workspace("transfers", device)
            handle, stream = workspace.handle(len(source), group), workspace.stream
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                handle.get_buffer(rank, source.shape, torch.uint8).copy_(source)
                targets[rank].copy_(source[start:stop])  # It may need an SM, so no copy from a peer waits behind it.
                handle.barrier(0, timeout_ms)
                for step in range(1, size):
                    peer = (rank + step) % size  # So that no two ranks read one peer at once.
                    targets[peer].copy_(handle.get_buffer(peer, source.shape, torch.uint8)[start:stop])
                handle.barrier(1, timeout_ms)  # After it, the buffer may be written again.
                arrived = stream.record_event()
        source.record_stream(stream)
        result.record_stream(stream)

        def wait() -> Tensor:
            torch.cuda.current_stream(device).wait_event(arrived)
            return result

        return wait


def _join(stream: torch.cuda.Stream) -> None:
    """Makes it and the current stream wait for each other. In this order, that works during a capture too."""
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.current_stream().wait_stream(stream)
