"""The reference back end: any plan in plain PyTorch, on any device. It uses no field of the schedule."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmsmith.backends.protocol import Backend, Runner, SmallRunner
from gemmsmith.formats import codec
from gemmsmith.ir.gemm import INDEX, OFFSETS, Gemm, GemmTensor
from gemmsmith.ir.kernels import Combine, Dequantize, Quantize, QuantizeColumns, Reduce, Rotary, Route, SmallKernel
from gemmsmith.ir.layout import PARTIAL_SIZE, Layout, PartialReduction
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.plan import Launch, Mode, Plan, Request
from gemmsmith.planning.schedule import Schedule

Multiply = Callable[[Tensor, Tensor], Tensor]

_INVARIANT_ROWS = 64


def view(tensor: Tensor, layout: Layout, batch: tuple[int, ...]) -> Tensor:
    """Views a tensor's memory as the Gemm sees it, with size 1 along the batch dimensions where it is broadcast."""
    sizes = [size if stride else 1 for size, stride in zip(batch, layout.batch_strides, strict=True)]
    strides = (*layout.batch_strides, layout.row_stride, layout.column_stride)
    return tensor.as_strided((*sizes, layout.rows, layout.columns), strides, tensor.storage_offset())


def offsets_of(tensor: Tensor, gemm: Gemm) -> Tensor:
    assert gemm.ragged
    return tensor.as_strided(gemm.batch, (gemm.ragged.offsets_stride,), tensor.storage_offset())


class Reference(Backend):
    def obstacle(self, gemm: Gemm, gpu: Gpu) -> str | None:
        return None

    def can_list(self, gemm: Gemm, mode: Mode) -> bool:
        return True

    def can_join(self, gemm: Gemm, mode: Mode) -> bool:
        return gemm.is_sum and not (gemm.rotary or gemm.has_row_sums)

    def check_schedule(self, request: Request) -> None:
        pass

    def best_plan(self, request: Request) -> Plan:
        gemm, gpu, asked, mode = request
        launches = () if gemm.is_empty else (Launch("PyTorch's own operations"),)
        return Plan(gemm, gpu, _on_the_reference(asked), launches, gpu.floor_us(gemm.flops, gemm.bytes), mode, asked)

    def rivals(self, request: Request, best: Plan, count: int) -> list[Plan]:
        return []

    def bind(self, plan: Plan, device: torch.device) -> Runner:
        wide = plan.gemm.plain_dtype
        if wide.is_floating_point:
            # PyTorch's fp32 results change in the last bit with an element's position. float64 rounds that away.
            wide = torch.float64 if plan.batch_invariant else torch.promote_types(wide, torch.float32)
        multiply = _multiply_in_fixed_blocks if plan.batch_invariant else torch.matmul
        members = [(member, member.names) for member in plan.gemm.members or (plan.gemm,)]
        has_autocast = torch.amp.is_autocast_available(device.type)

        def run(tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
            with torch.no_grad(), torch.autocast(device.type, enabled=False) if has_autocast else nullcontext():
                for place, (member, names) in enumerate(members):
                    _run(member, dict(zip(names, tensors[place :: len(members)], strict=True)), scalars, wide, multiply)

        return run

    def bind_kernel(self, node: SmallKernel, device: torch.device, gpu: Gpu, mode: Mode) -> SmallRunner:
        return _combine if isinstance(node, Combine) else partial(_SMALL_KERNELS[type(node)], node)

    def source_text(self, plan: Plan) -> str:
        return f"// The reference back end evaluates: {plan.gemm.epilogue}\n"

    def compile(self, source: object, gpu: Gpu) -> None:
        pass


REFERENCE = Reference()


@lru_cache(maxsize=64)
def _on_the_reference(asked: Schedule) -> Schedule:
    return replace(asked, backend="reference")


def values_of(gemm: Gemm, named: Mapping[str, Tensor], operand: GemmTensor, dtype: torch.dtype) -> Tensor:
    """Returns one operand's values: dequantised to `dtype` if it is quantised, and gathered if an index picks them."""
    tensor, layout, format = named[operand.name], operand.layout, operand.format
    if (layout.columns if operand.side == "a" else layout.rows) == 0:  # Strides then do not show the packing.
        return tensor.new_empty((*(1 for _ in gemm.batch), layout.rows, layout.columns), dtype=dtype)
    if dimension := gemm.gathered_dimension(operand):
        source = view(tensor, gemm.layout_in_memory(operand), gemm.batch)
        source = source.to(dtype) if format else source
        values = source[:, named[INDEX]] if dimension == "rows" else source.mT[:, named[INDEX]].mT
    else:
        values = view(tensor, layout.stored, gemm.batch)
    if format is None or (scales := gemm.scales_of(operand)) is None:
        return values.to(dtype) if format else values
    factors = view(named[scales.name], scales.layout, gemm.batch)
    if layout.row_major:
        return codec.dequantized((values, factors), format, scales.block, dtype)
    return codec.dequantized((values.mT, factors.mT), format, scales.transposed.block, dtype).mT


def _run(
    gemm: Gemm, named: Mapping[str, Tensor], scalars: Sequence[float], wide: torch.dtype, multiply: Multiply
) -> None:
    # A scale may take a code past fp32, and still leave the product inside it. Sums of int8 codes are exact.
    formats = [operand.format for operand in gemm.operands]
    is_mx = any(format and format.is_mx for format in formats)
    is_int8 = all(format and format.key == "int8" for format in formats)
    exact = torch.float64 if is_mx or is_int8 else wide
    operands = {operand.name: values_of(gemm, named, operand, exact) for operand in gemm.operands}
    inputs = [view(named[tensor.name], tensor.layout, gemm.batch).to(wide) for tensor in gemm.inputs]
    if ragged := gemm.ragged:
        ends = clamped(offsets_of(named[OFFSETS], gemm), getattr(gemm, ragged.axis))
        for place, tensor in enumerate(gemm.inputs):
            if tensor.layout.per_group:
                inputs[place] = spread(inputs[place][:, 0].expand(len(ends), -1), ends, gemm.m)
    totals: dict[int, Tensor] = {}
    for a, b, number in gemm.products:
        if ragged:
            product = _multiply_groups(operands[a], operands[b], ends, ragged.axis, exact, multiply)
        else:
            product = multiply(operands[a].to(exact), operands[b].to(exact))
        totals[number] = totals[number] + product if number in totals else product
    accumulators = [totals[number].to(wide) for number in range(len(totals))]
    results = gemm.epilogue.evaluate(accumulators, inputs, [accumulators[0].new_full((), scalar) for scalar in scalars])
    for output, result in zip(gemm.outputs, results, strict=True):
        layout, target = output.layout, view(named[output.name], output.layout.stored, gemm.batch)
        whole = result.expand(*target.shape[:-2], gemm.m, gemm.n)
        if output.format and (scales := gemm.scales_of(output)):
            lines = (whole if layout.row_major else whole.mT).to(output.rounded_to)
            codes, factors = codec.quantized(lines, output.format, target.dtype)
            whole = codes if layout.row_major else codes.mT
            view(named[scales.name], scales.layout, gemm.batch).copy_(factors)
        target.copy_(_partly_reduced(whole, layout.partial) if layout.partial else whole)


def clamped(offsets: Tensor, size: int) -> Tensor:
    return offsets.clamp(0, size).cummax(0).values


def spread(values: Tensor, ends: Tensor, rows: int) -> Tensor:
    """Repeats each group's row of `values` for the group's rows, and gives zeros past the last group."""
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
        inside = (groups == group)[:, None]
        if axis == "k":
            result[group] = multiply(a.where(inside.T, 0), weight.to(wide).where(inside, 0))
        else:
            result[0] = multiply(a, weight.to(wide)).where(inside, result[0])
    return result


def _partly_reduced(values: Tensor, how: PartialReduction) -> Tensor:
    values = values.mT if how.over_rows else values
    neutral = 0 if how.operation == "sum" else -torch.inf
    padded = torch.nn.functional.pad(values, (0, -values.shape[-1] % PARTIAL_SIZE), value=neutral)
    reduced: Tensor = getattr(torch, how.operation)(padded.unflatten(-1, (-1, PARTIAL_SIZE)), -1)
    return reduced.mT if how.over_rows else reduced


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


def _route(node: Route, tensors: Sequence[Tensor]) -> None:
    ids, weights, offsets, tokens, rows, sorted_weights = (tensor.detach().flatten() for tensor in tensors)
    exists = (ids >= 0) & (ids < node.experts)
    sorted_ids, choices = torch.where(exists, ids, node.experts).sort(stable=True)
    # The choices of no expert are a last group. `bounds` count choices, and `starts` count rows.
    bounds = torch.searchsorted(sorted_ids, torch.arange(node.experts + 2, device=ids.device))
    counts = bounds.diff()
    padded = -(-counts // node.multiple) * node.multiple
    starts = padded.cumsum(0) - padded
    offsets.copy_(starts[1:])
    rows.copy_(torch.where(exists, choices.argsort() + (starts - bounds[:-1])[torch.where(exists, ids, 0)], -1))

    row = torch.arange(node.rows, device=ids.device)
    group = torch.searchsorted(starts[1:], row, right=True)
    place, last = row - starts[group] + bounds[group], bounds[group + 1] - 1
    source = torch.where(group < node.experts, place.minimum(last), place.clamp(max=len(ids)))
    tokens.copy_(F.pad(choices // max(1, node.top_k), (0, 1))[source])
    sorted_weights.copy_(torch.where(place <= last, F.pad(torch.where(exists, weights, 0)[choices], (0, 1))[source], 0))


def _combine(tensors: Sequence[Tensor]) -> None:
    values, rows, sums = (tensor.detach() for tensor in tensors)
    total = torch.zeros_like(sums, dtype=torch.promote_types(sums.dtype, torch.float32))
    for chosen in rows.unbind(1):
        total += torch.where(chosen[:, None] >= 0, values[chosen], 0)
    sums.copy_(total)


def _quantize(node: Quantize, tensors: Sequence[Tensor]) -> None:
    values = tensors[0]
    if node.top_k is not None:
        values = values.new_empty(node.shape)
        _combine((*tensors[:2], values))
    parts = codec.quantized(values, node.format, node.code_dtype, tensors[1].detach() if node.is_fixed else None)
    for target, part in zip(tensors[-len(parts) :], parts, strict=True):
        target.copy_(part)


def _quantize_columns(node: QuantizeColumns, tensors: Sequence[Tensor]) -> None:
    values = tensors[0][tensors[1]] if node.is_gathered else tensors[0]
    ways = [values] * node.has_rows + [values.mT]
    parts = [part for lines in ways for part in codec.quantized(lines, node.format, node.code_dtype)]
    for target, part in zip(tensors[-len(parts) :], parts, strict=True):
        target.copy_(part)


def _reduce(node: Reduce, tensors: Sequence[Tensor]) -> None:
    """In float64, the order of a sum shows in no fp32 bit."""
    values, result = (tensor.detach() for tensor in tensors)
    total = getattr(values.view(node.shape).double(), node.operation)(1)
    result.view(total.shape).copy_(total / node.divisor)


def _rotary(node: Rotary, tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
    values, cos, sin, gain, positions, target = (tensor.detach() for tensor in tensors)
    (size, norm, rotation), wide = node.form, torch.promote_types(node.dtype, torch.float32)
    heads = values.as_strided((math.prod(node.shape) * size,), (1,)).view(*node.shape, size).to(wide, copy=True)
    if norm:
        heads *= (heads.double().square().mean(-1, keepdim=True) + scalars[0]).rsqrt().to(wide)
        heads *= gain.as_strided((size,), (1,)) if norm.gain_dtype else 1
    if rotation:
        width, half = rotation.width, rotation.width // 2
        cuts = (slice(0, width, 2), slice(1, width, 2)) if rotation.interleaved else (slice(half), slice(half, width))
        shape, before = (*node.shape, half if rotation.half_tables else width), heads.clone()
        tables = [table.as_strided(shape, (*at, 1)) for table, at in zip((cos, sin), node.strides[1:], strict=True)]
        for cut, other, sign in zip(cuts, cuts[::-1], rotation.signs, strict=True):
            cosines, sines = tables if rotation.half_tables else (table[..., cut] for table in tables)
            heads[..., cut] = before[..., cut] * cosines + sign * before[..., other] * sines
    sequences, tokens, count = node.shape
    lines = target.as_strided((sequences, node.length or tokens, count, size), (*node.strides[0], 1))
    lines[:, positions.as_strided((tokens,), (1,)) if node.length else slice(None)] = heads.to(node.dtype)


def _dequantize(node: Dequantize, tensors: Sequence[Tensor]) -> None:
    tensors[-1].copy_(codec.dequantized(tensors[:-1], node.format, node.block, node.dtype))


_SMALL_KERNELS: dict[type, Callable[..., None]] = {
    Route: _route,
    Quantize: _quantize,
    QuantizeColumns: _quantize_columns,
    Dequantize: _dequantize,
    Reduce: _reduce,
    Rotary: _rotary,
}
