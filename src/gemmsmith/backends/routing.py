"""The two steps around a mixture of experts, on the back end that suits their tensors, which are contiguous.

A token makes `top_k` *choices*, and each becomes one *row* of the grouped products.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from gemmsmith import backends
from gemmsmith.backends.quantizing import Run as CodingRun
from gemmsmith.formats import codec
from gemmsmith.formats.table import Format
from gemmsmith.planning.gpus import Gpu

Run = Callable[[Sequence[Tensor]], None]

_KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _backend(tensor: Tensor, asked: str | None) -> tuple[str, Gpu]:
    backend, gpu = backends.backend_for(tensor.device, asked)
    return backend if tensor.dtype in _KERNEL_DTYPES else "reference", gpu


def bind_route(ids: Tensor, weights: Tensor, experts: int, backend: str | None, dependent: bool) -> Run:
    """Takes ids and weights, and fills the experts' offsets, the token of each row, the row of each choice, and the
    weight of each row. A choice of no expert has row -1, and leaves a row of weight zero past the last offset.
    """
    backend, gpu = _backend(weights, backend)
    if backend == "reference":
        return partial(_route, experts)
    if backend == "triton":
        from gemmsmith.backends.triton import small

        return small.bind_route(ids, weights, experts, gpu)
    from gemmsmith.backends.hopper import driver, routing

    return routing.bind_route(ids, weights, experts, driver.open_device(ids.device), dependent)


def bind_combine(values: Tensor, rows: Tensor, backend: str | None, dependent: bool) -> Run:
    """Takes values and the rows of each token, and fills each token's sum."""
    backend, gpu = _backend(values, backend)
    if backend == "reference" or values.numel() == 0:
        return _combine
    if backend == "triton":
        from gemmsmith.backends.triton import small

        return small.bind_combine(values, rows, gpu)
    from gemmsmith.backends.hopper import driver, routing

    return routing.bind_combine(values, rows, driver.open_device(values.device), dependent)


def bind_coded_combine(
    values: Tensor, rows: Tensor, format: Format, dtype: torch.dtype, backend: str | None, dependent: bool
) -> CodingRun:
    """Takes fp32 values and the rows of each token, and quantises the tokens' sums into a format with blocks."""
    backend, gpu = _backend(values, backend)
    if backend == "reference" or values.numel() == 0:
        return partial(_coded_combine, format, dtype)
    if backend == "triton":
        from gemmsmith.backends.triton import small

        return small.bind_quantize(values, rows, format, dtype, gpu)
    from gemmsmith.backends.hopper import driver, quantizing

    return quantizing.bind(values, rows, format, dtype, driver.open_device(values.device), dependent)


def _route(experts: int, tensors: Sequence[Tensor]) -> None:
    ids, weights, offsets, tokens, rows, sorted_weights = (tensor.detach().flatten() for tensor in tensors)
    exists = (ids >= 0) & (ids < experts)
    sorted_ids, choices = torch.where(exists, ids, experts).sort(stable=True)
    offsets.copy_(torch.searchsorted(sorted_ids, torch.arange(experts, device=ids.device), right=True))
    tokens.copy_(choices // max(1, tensors[0].shape[-1]))
    rows.copy_(torch.where(exists, choices.argsort(), -1))
    sorted_weights.copy_(torch.where(exists, weights, 0)[choices])


def _combine(tensors: Sequence[Tensor]) -> None:
    values, rows, sums = (tensor.detach() for tensor in tensors)
    total = torch.zeros_like(sums, dtype=torch.promote_types(sums.dtype, torch.float32))
    for own in rows.unbind(1):
        total += torch.where(own[:, None] >= 0, values[own], 0)
    sums.copy_(total)


def _coded_combine(format: Format, dtype: torch.dtype, values: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    sums = values.new_empty((rows.shape[0], values.shape[1]))
    _combine((values, rows, sums))
    return codec.quantized(sums, format, dtype)
