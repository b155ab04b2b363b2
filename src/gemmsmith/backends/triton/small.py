"""Launches kernel/small.py."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gemmsmith.backends.memory import allocator, scales_allocator
from gemmsmith.backends.triton.compiler import Kernel
from gemmsmith.backends.triton.device import Launch, open_device
from gemmsmith.backends.triton.kernel import small
from gemmsmith.formats.codec import scale_strides
from gemmsmith.formats.table import WHOLE, Format
from gemmsmith.ir.gemm import VECTOR_BYTES, dtype_name
from gemmsmith.planning.gpus import Gpu

Run = Callable[[Sequence[Tensor]], None]

_WIDTH = 1024


@dataclass(frozen=True, slots=True)
class Quantizing:
    dtype: str
    code: str
    is_mx: bool
    block: tuple[int, int]
    tile: tuple[int, int]
    vector: int  # Elements at which every row starts.
    stage: str  # "blocks" or "rows"; for a scale per matrix, "measuring" and then "coding".
    sums: bool  # Whether a row is a token's sum of rows. Only for "blocks".

    @property
    def codes_per_element(self) -> int:
        return 8 if self.code == "e2m1" else 1


def route_kernel(ids: torch.dtype, weights: torch.dtype) -> Kernel:
    return Kernel(small.route, (("i64",) * 6, ("i32",) * 3), (dtype_name(ids), dtype_name(weights), _WIDTH), 8)


def combine_kernel(dtype: torch.dtype, vector: int) -> Kernel:
    return Kernel(small.combine, (("i64",) * 3, ("i32",) * 3), (dtype_name(dtype), vector, _WIDTH), 4)


def quantize_kernels(
    values: torch.dtype, format: Format, dtype: torch.dtype, vector: int, sums: bool = False
) -> list[Kernel]:
    code = "e2m1" if format.codes_per_byte == 2 else dtype_name(dtype)
    stages = {(WHOLE, WHOLE): ("measuring", "coding"), (1, WHOLE): ("rows",)}.get(format.block, ("blocks",))
    tile = (4, _WIDTH) if WHOLE in format.block else (max(8 if sums else 32, format.block[0]), 128)
    types = ("i64",) * 4, (*["i32"] * 5, *["i64"] * 3)
    forms = (
        Quantizing(dtype_name(values), code, format.is_mx, format.block, tile, vector, own, sums) for own in stages
    )
    return [Kernel(small.quantize, types, (form,), 8) for form in forms]


def _bind(kernel: Kernel, blocks: int, numbers: tuple[int, ...], torch_device: torch.device, gpu: Gpu) -> Run:
    device = open_device(torch_device)
    bound: list[Launch] = []

    def run(tensors: Sequence[Tensor]) -> None:
        if not device.is_current():
            return device.run_as_current(run, tensors)
        if not bound:
            bound.append(device.kernel(kernel, blocks, gpu))
        with device.lock:
            bound[0]((tuple(map(Tensor.data_ptr, tensors)), numbers), device.current_stream())

    return run


def _vector(tensor: Tensor) -> int:
    size = tensor.element_size()
    return 1 if (tensor.shape[-1] * size | tensor.data_ptr()) % VECTOR_BYTES else VECTOR_BYTES // size


def bind_route(ids: Tensor, weights: Tensor, experts: int, gpu: Gpu) -> Run:
    numbers = ids.numel(), max(1, ids.shape[-1]), experts
    return _bind(route_kernel(ids.dtype, weights.dtype), experts + 1, numbers, ids.device, gpu)


def bind_combine(values: Tensor, rows: Tensor, gpu: Gpu) -> Run:
    (tokens, top_k), columns = rows.shape, values.shape[1]
    per_token = -(-columns // _WIDTH)
    kernel = combine_kernel(values.dtype, _vector(values))
    return _bind(kernel, tokens * per_token, (top_k, columns, per_token), values.device, gpu)


def bind_quantize(
    tensor: Tensor, choices: Tensor | None, format: Format, dtype: torch.dtype, gpu: Gpu
) -> Callable[..., tuple[Tensor, Tensor]]:
    """Of the tensor, or of each token's sum of the rows that `choices` names."""
    *batch, rows, columns = tensor.shape
    rows, top_k = (rows, 0) if choices is None else choices.shape
    kernels = quantize_kernels(tensor.dtype, format, dtype, _vector(tensor), choices is not None)
    shape = format.scales_shape((*batch, rows, columns))
    tile, matrices, device = kernels[0].constants[0].tile, math.prod(batch), tensor.device
    counts = -(-rows // tile[0]), 1 if WHOLE in format.block else -(-columns // tile[1])
    numbers = rows, columns, *counts, top_k, *(0, *scale_strides(shape, format))[-3:]
    runs = [_bind(kernel, matrices * math.prod(counts), numbers, device, gpu) for kernel in kernels]
    like = torch.empty((*batch, rows, columns // format.codes_per_byte), device="meta")
    new_codes, new_scales = (
        allocator(tuple(like.shape), like.stride(), dtype, device),
        scales_allocator(shape, format, device),
    )

    def run(values: Tensor, choices: Tensor | None = None) -> tuple[Tensor, Tensor]:
        codes, scales = new_codes(), new_scales()
        maxima = torch.zeros(matrices, dtype=torch.int32, device=device) if len(runs) > 1 else scales
        for own in runs:
            own((values, codes, scales, maxima if choices is None else choices))
        return codes, scales

    return run
