"""The two transfers that everything is made of, as a process group's collectives.

Both move bytes, because not every back end knows FP8. Both return at once, with a function that waits for the result.
There is no reduction here: the receiver sums in the order of the ranks, so the bits do not depend on the back end.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], Tensor]

_NCCL_SMS = 32  # On eight H100s it takes 24 for an all-gather, and 32 for an all-to-all.


class Transfers(Protocol):
    def sms(self) -> int:
        """Counts the SMs that a transfer may hold."""

    def all_gather(self, tensor: Tensor) -> Wait:
        """Starts to stack every rank's tensor."""

    def all_to_all(self, tensor: Tensor) -> Wait:
        """Starts to stack every rank's `tensor[this rank]`."""


def as_bytes(tensor: Tensor) -> Tensor:
    """Returns the tensor's bytes as a vector, which is a view if the tensor is contiguous."""
    return tensor.detach().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Collectives:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def sms(self) -> int:
        """Counts NCCL's SMs generously, since a product that finds one fewer than it planned takes a second wave."""
        return int(limit) if (limit := os.environ.get("NCCL_MAX_CTAS", "")).isdecimal() else _NCCL_SMS

    def all_gather(self, tensor: Tensor) -> Wait:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # Its name in PyTorch 2.11.
        return self._start(gather, tensor, (self._group.size(), *tensor.shape))

    def all_to_all(self, tensor: Tensor) -> Wait:
        return self._start(dist.all_to_all_single, tensor, tensor.shape)

    def exchange_rows(self, out: Tensor, tensor: Tensor, arriving: Sequence[int], leaving: Sequence[int]) -> None:
        """Runs an all-to-all with a different number of rows from and to each rank."""
        width = tensor.shape[1] * tensor.dtype.itemsize
        splits = ([count * width for count in counts] for counts in (arriving, leaving))
        dist.all_to_all_single(as_bytes(out), as_bytes(tensor), *splits, group=self._group)  # type: ignore[misc, arg-type]

    def _start(self, collective: Callable[..., Any], tensor: Tensor, shape: Sequence[int]) -> Wait:
        result = tensor.new_empty(shape)
        if result.numel() == 0:
            return lambda: result
        work = collective(as_bytes(result), as_bytes(tensor), group=self._group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return result

        return wait
