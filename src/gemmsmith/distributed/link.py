"""A communicator's `Options`, and the `Link` that they make on one device."""

from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gemmsmith import internals
from gemmsmith.distributed.agreement import agreement
from gemmsmith.distributed.symmetric import SymmetricMemory
from gemmsmith.distributed.transfers import Collectives, Transfers
from gemmsmith.runtime.settings import for_this_call

_TILE_ROWS = 128
_MOST_CHUNKS, _LEAST_CHUNK_ROWS = 4, 256  # By default.


class Link(NamedTuple):
    """A communicator's settings, with the defaults for one device."""

    transfers: Transfers
    size: int
    chunks: int | None
    reserved_sms: int
    partial_dtype: torch.dtype | None

    def cuts(self, rows: int) -> list[slice]:
        """Returns the ranges of one shard's rows that travel together, in whole tiles where there are enough."""
        count = self.chunks or (min(_MOST_CHUNKS, rows // _LEAST_CHUNK_ROWS) if self.size > 1 else 1)
        count = max(1, min(count, rows))
        unit = _TILE_ROWS if rows >= count * _TILE_ROWS else 1
        starts = [rows // unit * index // count * unit for index in range(count)]
        return [slice(*pair) for pair in pairwise([*starts, rows])]

    def leaving_room(self, in_flight: bool = True) -> AbstractContextManager[None]:
        return for_this_call(reserved_sms=self.reserved_sms) if in_flight else nullcontext()

    def by_rank(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 0, (self.size, len(tensor) // self.size))

    def chunk(self, tensor: Tensor, cut: slice) -> Tensor:
        """Returns that range of every rank's rows. A lone chunk stays a matrix, so that small shards fill a tile."""
        return tensor if (cut.stop - cut.start) * self.size == len(tensor) else self.by_rank(tensor)[:, cut]


class Options(NamedTuple):
    """The keywords of `Communicator`."""

    chunks: int | None = None
    reserved_sms: int | None = None
    check: bool = True
    symmetric_memory: bool = False
    partial_dtype: torch.dtype | None = None

    def agreement(self, group: dist.ProcessGroup, call: str, operand: Any) -> AbstractContextManager[dict[str, Any]]:
        shared = {name: getattr(self, name) for name in ("chunks", "symmetric_memory", "partial_dtype")}
        return agreement(group, self.check, call, operand, shared)

    def link(self, group: dist.ProcessGroup, name: str, device: torch.device) -> Link:
        """Returns the link on the device of an operand, which an error calls `name`."""
        if self.symmetric_memory and device.type != "cuda":
            raise ValueError(f"symmetric_memory=True needs a GPU, and {name} is on {device}")
        if self.symmetric_memory and internals.symmetric_backend(device) == "NVSHMEM":
            raise ValueError(
                "symmetric_memory=True needs a barrier, and PyTorch's NVSHMEM back end for symmetric memory has none; "
                "use its CUDA back end, or symmetric_memory=False"
            )
        transfers, reserved = SymmetricMemory(group) if self.symmetric_memory else Collectives(group), self.reserved_sms
        if reserved is None and device.type == "cuda" and group.size() > 1:
            reserved = min(transfers.sms(), torch.cuda.get_device_properties(device).multi_processor_count // 2)
        return Link(transfers, group.size(), self.chunks, reserved or 0, self.partial_dtype)
