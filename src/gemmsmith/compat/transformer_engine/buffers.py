"""`UserBuffer`, which stands where TransformerEngine has a `CommOverlap` or a `CommOverlapP2P`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.compat.transformer_engine.checks import FLOATS, check_flags
from gemmsmith.distributed import Communicator


class UserBuffer:
    """The memory of one gathered or scattered matrix, and the communicator that sends it. It is a product's `ub`.

    `shape` is `[rows of all ranks, width]`. `dtype` is bf16, fp16 or fp32, or uint8 for FP8 codes. The buffer lies on
    `device`, by default the current GPU if there is one. Each rank owns an equal run of it, its local chunk.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        communicator: Communicator,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(communicator, Communicator):
            raise TypeError(f"communicator must be a gs.distributed.Communicator, not {type(communicator).__name__}")
        if dtype not in (*FLOATS, torch.uint8):
            raise TypeError(f"dtype is {dtype!r} and must be torch.bfloat16, float16 or float32, or uint8 for FP8")
        if len(shape := _checked_shape(shape)) != 2 or shape[0] % communicator.size:
            raise ValueError(f"shape is {shape} and must be a matrix whose rows the {communicator.size} ranks divide")
        self.communicator = communicator
        with torch.inference_mode(False):
            device = device or ("cuda" if torch.cuda.is_available() else "cpu")
            self._whole = torch.zeros(shape, dtype=dtype, device=device)
            rows = shape[0] // communicator.size
            self._local = self._whole.narrow(0, communicator.rank * rows, rows)

    def copy_into_buffer(self, input: Tensor, local_chunk: bool = False) -> None:
        """Copies a tensor with as many elements into the buffer, or into this rank's chunk."""
        if not isinstance(input, Tensor):
            raise TypeError(f"input must be a tensor, not {type(input).__name__}")
        if input.dtype != self._whole.dtype and not (self.is_fp8_ubuf() and input.dtype.itemsize == 1):
            raise TypeError(f"input is {input.dtype} and the buffer is {self._whole.dtype}; they must agree")
        self._view("input's shape", local_chunk, input.shape).copy_(input.detach().view(self._whole.dtype))

    def get_buffer(self, local_chunk: bool = False, shape: Sequence[int] | None = None) -> Tensor:
        """Returns a tensor over the buffer, or over this rank's chunk, in any shape with as many elements."""
        return self._view("shape", local_chunk, None if shape is None else _checked_shape(shape))

    def is_fp8_ubuf(self) -> bool:
        return self._whole.dtype == torch.uint8

    def is_p2p_overlap(self) -> bool:
        return False

    def is_atomic_gemm(self) -> bool:
        return False

    def with_cublasmp(self) -> bool:
        return False

    def get_communication_stream(self) -> tuple[Any, Any]:
        """Returns the current stream twice, or None twice on a CPU. Every transfer starts and ends on that stream."""
        stream = torch.cuda.current_stream(self._whole.device) if self._whole.is_cuda else None
        return stream, stream

    def _view(self, name: str, local_chunk: bool, shape: Sequence[int] | None) -> Tensor:
        check_flags(local_chunk=local_chunk)
        part = self._local if local_chunk else self._whole
        if shape is not None and math.prod(shape) != part.numel():
            whose = "this rank's chunk of the buffer" if local_chunk else "the buffer"
            raise ValueError(f"{name} is {tuple(shape)}, and {whose} has the {part.numel()} of {tuple(part.shape)}")
        # Modules free a tensor by assigning to it and save one for autograd, so it shares nothing but memory.
        return (part if shape is None else part.view(shape)).data


def fills(tensor: Tensor, buffer: UserBuffer) -> bool:
    """Returns whether a matrix is the whole of the buffer's memory, in either orientation."""
    whole = buffer._whole
    is_dense = tensor.is_contiguous() or tensor.T.is_contiguous()
    same = (tensor.data_ptr(), tensor.numel(), tensor.itemsize) == (whole.data_ptr(), whole.numel(), whole.itemsize)
    return same and is_dense


def lies_in(tensor: Tensor, buffer: UserBuffer) -> bool:
    return tensor.numel() > 0 and tensor.untyped_storage().data_ptr() == buffer._whole.data_ptr()


def start_gather(buffer: UserBuffer) -> Callable[[], Tensor]:
    """Starts to fill in the other ranks' chunks. The function returned waits until they are there."""
    wait = buffer.communicator.all_gather(buffer._local)
    return lambda: buffer._whole.copy_(wait())


def start_scatter(buffer: UserBuffer) -> Callable[[], Tensor]:
    """Starts to sum the ranks' buffers. The function returned waits until this rank's chunk holds its share."""
    wait = buffer.communicator.reduce_scatter(buffer._whole)
    return lambda: buffer._local.copy_(wait())


def _checked_shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple) or not all(isinstance(size, int) and size >= 0 for size in shape):
        raise TypeError(f"shape must be a sequence of sizes, not {shape!r}")
    return tuple(shape)
