"""The two steps around a mixture of experts, on the back end that suits their tensors, which are contiguous.

A token makes `top_k` *choices*, and each becomes one *row* of the grouped products.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from gemmsmith import backends

Run = Callable[[Sequence[Tensor]], None]

_KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _has_kernel(tensor: Tensor, backend: str | None) -> bool:
    return backend != "reference" and tensor.dtype in _KERNEL_DTYPES and backends.gpu_of(tensor.device).is_hopper


def bind_route(ids: Tensor, weights: Tensor, experts: int, backend: str | None, dependent: bool) -> Run:
    """Takes ids and weights, and fills the experts' offsets, the token of each row, the row of each choice, and the
    weight of each row. A choice of no expert has row -1, and leaves a row of weight zero past the last offset.
    """
    if not _has_kernel(weights, backend):
        return partial(_route, experts)
    from gemmsmith.backends.hopper import driver, routing

    return routing.bind_route(ids, weights, experts, driver.open_device(ids.device), dependent)


def bind_combine(values: Tensor, rows: Tensor, backend: str | None, dependent: bool) -> Run:
    """Takes values and the rows of each token, and fills each token's sum."""
    if not _has_kernel(values, backend) or values.numel() == 0:
        return _combine
    from gemmsmith.backends.hopper import driver, routing

    return routing.bind_combine(values, rows, driver.open_device(values.device), dependent)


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
