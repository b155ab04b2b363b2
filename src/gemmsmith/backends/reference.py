"""The reference back end: any plan in plain PyTorch, on any device. It uses no field of the schedule."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from gemmsmith.planning.plan import Plan
from gemmsmith.problem import FOLD, Fold, Layout

_INVARIANT_ROWS = 64


def view(tensor: Tensor, layout: Layout, batch: tuple[int, ...]) -> Tensor:
    """A tensor's memory as the problem sees it, with size 1 along the batch dimensions where it is broadcast."""
    sizes = [size if stride else 1 for size, stride in zip(batch, layout.batch_strides, strict=True)]
    strides = (*layout.batch_strides, layout.row_stride, layout.column_stride)
    return tensor.as_strided((*sizes, layout.rows, layout.columns), strides, tensor.storage_offset())


def bind(plan: Plan) -> Callable[[Sequence[Tensor], Sequence[float]], None]:
    problem = plan.problem
    wide = problem.a.dtype
    if wide.is_floating_point:
        # PyTorch's fp32 results change in the last bit with an element's position. In float64 that is rounded away.
        wide = torch.float64 if plan.batch_invariant else torch.promote_types(wide, torch.float32)
    multiply = _multiply_in_fixed_blocks if plan.batch_invariant else torch.matmul

    def run(tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
        device = tensors[0].device.type
        no_autocast = (
            torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext()
        )
        with torch.no_grad(), no_autocast:
            views = [
                view(tensor, layout, problem.batch) for tensor, layout in zip(tensors, problem.layouts, strict=True)
            ]
            a, b, *inputs = (tensor.to(wide) for tensor in views[: -len(problem.outputs)])
            products = [multiply(a, b)]
            if problem.twin:
                twin = inputs.pop(0)
                products.append(multiply(twin, b) if problem.twin == "a" else multiply(a, twin))
            results = problem.epilogue.evaluate(products, inputs, [a.new_full((), scalar) for scalar in scalars])
            for output, layout, result in zip(views[-len(results) :], problem.outputs, results, strict=True):
                whole = result.expand(*output.shape[:-2], problem.m, problem.n)
                output.copy_(_folded(whole, layout.fold) if layout.fold else whole)

    return run


def _folded(values: Tensor, fold: Fold) -> Tensor:
    values = values.mT if fold.over_rows else values
    padded = torch.nn.functional.pad(
        values, (0, -values.shape[-1] % FOLD), value=0 if fold.operation == "sum" else -torch.inf
    )
    folded: Tensor = getattr(torch, fold.operation)(padded.unflatten(-1, (-1, FOLD)), -1)
    return folded.mT if fold.over_rows else folded


def _multiply_in_fixed_blocks(a: Tensor, b: Tensor) -> Tensor:
    """Gives BLAS the same shape and layout for every M and batch, so that it picks the same kernel."""
    batch, (m, k) = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:]
    a, b = a.expand(*batch, m, k), b.contiguous().expand(*batch, *b.shape[-2:])
    product, rows = a.new_empty((*batch, m, b.shape[-1])), a.new_zeros((_INVARIANT_ROWS, k))
    for index in itertools.product(*map(range, batch)):
        for source, target in zip(a[index].split(_INVARIANT_ROWS), product[index].split(_INVARIANT_ROWS), strict=True):
            rows[: len(source)] = source
            target.copy_((rows @ b[index])[: len(source)])
    return product
