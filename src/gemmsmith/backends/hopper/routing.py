"""The two small kernels around a mixture of experts, in kernel/routing/. `backends/routing.py` says what they do."""

import torch
from torch import Tensor

from gemmsmith.backends.hopper.driver import Device
from gemmsmith.backends.hopper.small import Run, bind_small
from gemmsmith.backends.hopper.source import Source, small_source
from gemmsmith.ir.gemm import VECTOR_BYTES
from gemmsmith.planning.hopper.block import WARP
from gemmsmith.planning.plan import Launch

_ROUTE_THREADS, _COMBINE_THREADS = 512, 128


def route_source(ids: torch.dtype, weights: torch.dtype) -> Source:
    return small_source("routing/route.cu", {"TYPE": weights}, THREADS=_ROUTE_THREADS, ID_BYTES=ids.itemsize)


def combine_source(dtype: torch.dtype, width: int) -> Source:
    return small_source("routing/combine.cu", {"TYPE": dtype}, THREADS=_COMBINE_THREADS, WIDTH=width)


def bind_route(ids: Tensor, weights: Tensor, experts: int, device: Device, dependent: bool) -> Run:
    launch = Launch("route", experts + 1, _ROUTE_THREADS, 1, 8 * _ROUTE_THREADS // WARP)
    numbers = ids.numel(), ids.shape[-1], experts
    return bind_small(route_source(ids.dtype, weights.dtype), launch, 6, numbers, device, dependent)


def bind_combine(values: Tensor, rows: Tensor, device: Device, dependent: bool) -> Run:
    (tokens, top_k), columns, size = rows.shape, values.shape[1], values.element_size()
    width = 1 if (columns * size | values.data_ptr()) % VECTOR_BYTES else VECTOR_BYTES // size
    per_token = -(-columns // (width * _COMBINE_THREADS))
    launch = Launch("combine", tokens * per_token, _COMBINE_THREADS)
    return bind_small(combine_source(values.dtype, width), launch, 3, (top_k, columns, per_token), device, dependent)
