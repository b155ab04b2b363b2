"""The same transfers as copies out of the peers' symmetric memory, which the copy engines can make.

A group's transfers run in order on one stream, through one buffer on each rank.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gemmsmith import internals
from gemmsmith.distributed.transfers import Wait, as_bytes

_LEAST_BYTES = 2 << 20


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
            buffer = internals.symmetric_buffer(capacity, self.stream.device)
            torch.cuda.synchronize()  # The signals must be cleared before a peer raises one.
            self.buffers.append((buffer, internals.rendezvous(buffer, group)))
            self.capacity = capacity
        return self.buffers[-1][1]


_workspaces: weakref.WeakKeyDictionary[dist.ProcessGroup, _Workspace] = weakref.WeakKeyDictionary()


class SymmetricMemory:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def all_gather(self, tensor: Tensor) -> Wait:
        return self._start(tensor, tensor.new_empty((self._group.size(), *tensor.shape)), 0)

    def all_to_all(self, tensor: Tensor) -> Wait:
        return self._start(tensor, tensor.new_empty(tensor.shape), self._group.rank())

    def _start(self, tensor: Tensor, result: Tensor, piece: int) -> Wait:
        """Fills `result[peer]` with that piece of the peer's tensor."""
        if result.numel() == 0:
            return lambda: result
        group, device = self._group, tensor.device
        rank, size = group.rank(), group.size()
        source, targets = as_bytes(tensor), as_bytes(result).view(size, -1)
        start, stop = piece * targets.shape[1], (piece + 1) * targets.shape[1]
        timeout_ms = int(internals.timeout_of(group, device).total_seconds() * 1000)
        with torch.cuda.device(device):
            workspace = _workspaces.get(group) or _workspaces.setdefault(group, _Workspace(device))
            handle, stream = workspace.handle(len(source), group), workspace.stream
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                handle.get_buffer(rank, source.shape, torch.uint8).copy_(source)
                handle.barrier(0, timeout_ms)
                for step in range(size):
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
