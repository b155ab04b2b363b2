"""The reference back end: any plan in plain PyTorch, on any device. It uses no field of the schedule."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from gemmsmith.formats import codec
from gemmsmith.ir.gemm import CODE_DTYPES, FOLD, Fold, Layout, Problem
from gemmsmith.planning.plan import Plan

Multiply = Callable[[Tensor, Tensor], Tensor]

_INVARIANT_ROWS = 64


def view(tensor: Tensor, layout: Layout, batch: tuple[int, ...]) -> Tensor:
    """A tensor's memory as the problem sees it, with size 1 along the batch dimensions where it is broadcast."""
    sizes = [size if stride else 1 for size, stride in zip(batch, layout.batch_strides, strict=True)]
    strides = (*layout.batch_strides, layout.row_stride, layout.column_stride)
    return tensor.as_strided((*sizes, layout.rows, layout.columns), strides, tensor.storage_offset())


def offsets_of(tensor: Tensor, problem: Problem) -> Tensor:
    assert problem.ragged
    return tensor.as_strided(problem.batch, (problem.ragged.offsets_stride,), tensor.storage_offset())


def bind(plan: Plan) -> Callable[[Sequence[Tensor], Sequence[float]], None]:
    wide = plan.problem.plain_dtype
    if wide.is_floating_point:
        # PyTorch's fp32 results change in the last bit with an element's position. In float64 that is rounded away.
        wide = torch.float64 if plan.batch_invariant else torch.promote_types(wide, torch.float32)
    multiply = _multiply_in_fixed_blocks if plan.batch_invariant else torch.matmul
    members = plan.problem.members or (plan.problem,)

    def run(tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
        device = tensors[0].device.type
        no_autocast = (
            torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext()
        )
        with torch.no_grad(), no_autocast:
            for index, member in enumerate(members):
                _run(member, tensors[index :: len(members)], scalars, wide, multiply)

    return run


def values_of(problem: Problem, tensors: Sequence[Tensor], index: int, dtype: torch.dtype) -> Tensor:
    """Of one operand, dequantised if it is quantised, and gathered if it is that."""
    name, layout = problem.operand_names[index], problem.layouts[index]
    if problem.k == 0:  # Its strides then say nothing of which way codes are packed.
        return tensors[index].new_empty((*(1 for _ in problem.batch), layout.rows, layout.columns), dtype=dtype)
    if index == 0 and problem.ragged and problem.ragged.gathered_from is not None:
        source = view(tensors[0], replace(layout, rows=problem.ragged.gathered_from), problem.batch)
        operand = (source.to(dtype) if layout.dtype in CODE_DTYPES else source)[:, tensors[len(problem.layouts) + 1]]
    else:
        operand = view(tensors[index], layout.stored, problem.batch)
    if (scales := problem.scales_of(name)) is None:
        return operand.to(dtype) if layout.dtype in CODE_DTYPES else operand
    factors = view(tensors[problem.scales_index(index)], scales.layout, problem.batch)
    if layout.row_major:
        return codec.dequantized(operand, factors, scales.block, dtype)
    return codec.dequantized(operand.mT, factors.mT, scales.transposed.block, dtype).mT


def _run(
    problem: Problem, tensors: Sequence[Tensor], scalars: Sequence[float], wide: torch.dtype, multiply: Multiply
) -> None:
    ragged, count, first_input = problem.ragged, len(problem.layouts), len(problem.operand_names)
    # A scale may take a code past fp32, and still leave the product inside it.
    exact = torch.float64 if any(own and own.layout.dtype == torch.uint8 for own in problem.scales) else wide
    operands = [values_of(problem, tensors, index, exact) for index in range(first_input)]
    views = [
        view(tensor, layout.stored, problem.batch)
        for tensor, layout in zip(tensors[first_input:], problem.inputs + problem.outputs, strict=False)
    ]
    outputs = views[len(problem.inputs) :]
    inputs = [tensor.to(wide) for tensor in views[: len(problem.inputs)]]
    pairs = [(operands[0], operands[1])]
    if problem.twin:
        pairs.append((operands[2], operands[1]) if problem.twin == "a" else (operands[0], operands[2]))
    if ragged:
        ends = clamped(offsets_of(tensors[count], problem), getattr(problem, ragged.axis))
        products = [_multiply_groups(a, b, ends, ragged.axis, exact, multiply).to(wide) for a, b in pairs]
        for index, layout in enumerate(problem.inputs):
            if layout.per_group:
                inputs[index] = spread(inputs[index][:, 0].expand(len(ends), -1), ends, problem.m)
    else:
        products = [multiply(a.to(exact), b.to(exact)).to(wide) for a, b in pairs]
    results = problem.epilogue.evaluate(products, inputs, [products[0].new_full((), scalar) for scalar in scalars])
    coded, new_scales = problem.coded_outputs, iter(tensors[count - len(problem.coded) :])
    for number, (output, layout, result) in enumerate(zip(outputs, problem.outputs, results, strict=True)):
        whole = result.expand(*output.shape[:-2], problem.m, problem.n)
        if number in coded:
            format, dtype, scales = coded[number]
            codes, factors = codec.quantized((whole if layout.row_major else whole.mT).to(dtype), format, output.dtype)
            whole = codes if layout.row_major else codes.mT
            view(next(new_scales), scales, problem.batch).copy_(factors)
        output.copy_(_folded(whole, layout.fold) if layout.fold else whole)


def clamped(offsets: Tensor, size: int) -> Tensor:
    return offsets.clamp(0, size).cummax(0).values


def spread(values: Tensor, ends: Tensor, rows: int) -> Tensor:
    """Each group's row of `values`, repeated for the group's rows, and then zeros."""
    groups = torch.searchsorted(ends, torch.arange(rows, device=ends.device), right=True)
    return torch.nn.functional.pad(values, (0, 0, 0, 1))[groups]


def _multiply_groups(a: Tensor, b: Tensor, ends: Tensor, axis: str, wide: torch.dtype, multiply: Multiply) -> Tensor:
    a, b, size = a[0].to(wide), b.expand(len(ends), -1, -1), a.shape[1 if axis == "m" else 2]
    result = a.new_zeros((1 if axis == "m" else len(ends), a.shape[0], b.shape[-1]))
    if ends.is_cpu:
        for group, (begin, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
            if axis == "k":
                result[group] = multiply(a[:, begin:end], b[group, begin:end].to(wide))
            elif begin < end:
                result[0, begin:end] = multiply(a[begin:end], b[group].to(wide))
        return result
    # The host must not wait for the offsets, so each group multiplies everything and keeps its own part.
    groups = torch.searchsorted(ends, torch.arange(size, device=ends.device), right=True)
    for group, weight in enumerate(b):
        own = (groups == group)[:, None]
        if axis == "k":
            result[group] = multiply(a.where(own.T, 0), weight.to(wide).where(own, 0))
        else:
            result[0] = multiply(a, weight.to(wide)).where(own, result[0])
    return result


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
