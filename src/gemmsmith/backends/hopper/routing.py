"""The two small kernels around a mixture of experts, in kernel/routing/. `backends/routing.py` says what they do."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_uint32, c_uint64

import torch
from torch import Tensor

from gemmsmith.backends.hopper.driver import Device
from gemmsmith.backends.hopper.source import Source, small_source
from gemmsmith.planning.block import WARP
from gemmsmith.planning.plan import Launch
from gemmsmith.problem import VECTOR_BYTES

_ROUTE_THREADS, _COMBINE_THREADS = 512, 128

Run = Callable[[Sequence[Tensor]], None]


def route_source(ids: torch.dtype, weights: torch.dtype) -> Source:
    return small_source("routing/route.cu", weights, THREADS=_ROUTE_THREADS, ID_BYTES=ids.itemsize)


def combine_source(dtype: torch.dtype, width: int) -> Source:
    return small_source("routing/combine.cu", dtype, THREADS=_COMBINE_THREADS, WIDTH=width)


def bind_route(ids: Tensor, weights: Tensor, experts: int, device: Device, dependent: bool) -> Run:
    launch = Launch("route", experts + 1, _ROUTE_THREADS, 1, 8 * _ROUTE_THREADS // WARP)
    numbers = ids.numel(), ids.shape[-1], experts
    return _bind(route_source(ids.dtype, weights.dtype), launch, 6, numbers, device, dependent)


def bind_combine(values: Tensor, rows: Tensor, device: Device, dependent: bool) -> Run:
    (tokens, top_k), columns, size = rows.shape, values.shape[1], values.element_size()
    width = 1 if (columns * size | values.data_ptr()) % VECTOR_BYTES else VECTOR_BYTES // size
    per_token = -(-columns // (width * _COMBINE_THREADS))
    launch = Launch("combine", tokens * per_token, _COMBINE_THREADS)
    return _bind(combine_source(values.dtype, width), launch, 3, (top_k, columns, per_token), device, dependent)


def _bind(
    source: Source, launch: Launch, tensors: int, numbers: tuple[int, ...], device: Device, dependent: bool
) -> Run:
    """For a kernel whose argument is some addresses and then some numbers."""
    fields = [("addresses", c_uint64 * tensors), ("numbers", c_uint32 * len(numbers))]
    arguments = type("Arguments", (ctypes.Structure,), {"_fields_": fields})()
    arguments.numbers[:] = numbers
    addresses, kernel = arguments.addresses, device.kernel(source, launch, ctypes.addressof(arguments), dependent)

    def run(tensors: Sequence[Tensor]) -> None:
        if not device.is_current():
            with device.made_current():
                return run(tensors)
        with device.lock:
            addresses[:] = [tensor.data_ptr() for tensor in tensors]
            kernel(device.current_stream())

    return run
