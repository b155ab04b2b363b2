"""Checks and times plans of one Gemm, on tensors of its own."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gemmsmith import backends
from gemmsmith.backends.contexts import following
from gemmsmith.formats.table import E8M0, SCALE_AND_ZERO, WIDE_SCALE_AND_ZERO
from gemmsmith.ir.gemm import INDEX, OFFSETS, Gemm, GemmTensor
from gemmsmith.ir.layout import VECTOR_BYTES, Layout
from gemmsmith.planning.plan import Plan
from gemmsmith.runtime import timing

_SECONDS = 0.4
_WRITTEN = ("output", "output scales")
_SCALES_OF_ONE = {  # As they are held, and with a zero point of 8.
    E8M0: 127,
    torch.float8_e4m3fn: 0x38,
    SCALE_AND_ZERO: 0x3F800008,
    WIDE_SCALE_AND_ZERO: 0x8_3F800000,
}
_INDICES = {OFFSETS: None, INDEX: None}

_log = logging.getLogger("gemmsmith")


class Trial:
    def __init__(self, gemm: Gemm, device: torch.device, offsets: Tensor | None) -> None:
        """Without `offsets`, groups have random sizes."""
        self._gemm, self._device = gemm, device
        self._random = torch.Generator(device).manual_seed(0)  # The user's own stream of numbers must not move.
        members = gemm.members or (gemm,)
        named = [{tensor.name: (member, tensor) for tensor in member.tensors} | _INDICES for member in members]
        self._places = [place for place in gemm.in_launch_order(*named) if place]
        self._indices = self._indices_like(offsets)
        self._scalars = [0.5] * gemm.scalar_count * (len(members) if gemm.joined_along else 1)

    def right_ones(self, plans: Sequence[Plan]) -> list[Plan]:
        """Keeps the plans that give the first one's results. Small integers sum exactly in any order."""
        given, expected, right = [self._filled(*place, exact=True) for place in self._places], None, []
        for plan in plans:
            tensors = self._refilled(given, _WRITTEN, exact=True)
            self._bound(plan)([*tensors, *self._indices], self._scalars)
            results = self._with_role(tensors, _WRITTEN)
            expected = expected or results
            if all(map(_same, results, expected)):
                right.append(plan)
            else:
                _log.warning("%s gives other results than the planner's choice for %s", plan.schedule, plan.gemm)
        return right

    def times(self, plans: Sequence[Plan]) -> list[float]:
        first = [self._filled(*place, exact=False) for place in self._places]
        on_gpu = self._device.type == "cuda"
        read = sum(tensor.nbytes for tensor in self._with_role(first, ("operand",)))
        further = min(timing.input_sets(read), 32) - 1 if on_gpu else 0
        sets = [first, *(self._refilled(first, ("operand",), exact=False) for _ in range(further))]
        runs = [self._bound(plan) for plan in plans]
        calls = {
            index: [partial(run, [*tensors, *self._indices], self._scalars) for tensors in sets]
            for index, run in enumerate(runs)
        }
        return list((timing.race(calls, _SECONDS, rounds=5) if on_gpu else timing.host_us(calls, 1, 1)).values())

    def _bound(self, plan: Plan) -> backends.Runner:
        run = backends.bind(plan, self._device)
        return following(self._device, run, lambda _: run)

    def _with_role(self, tensors: list[Tensor], roles: Sequence[str]) -> list[Tensor]:
        return [tensor for tensor, place in zip(tensors, self._places, strict=True) if place[1].role in roles]

    def _refilled(self, tensors: list[Tensor], roles: Sequence[str], exact: bool) -> list[Tensor]:
        pairs = zip(tensors, self._places, strict=True)
        return [self._filled(*place, exact) if place[1].role in roles else tensor for tensor, place in pairs]

    def _filled(self, gemm: Gemm, tensor: GemmTensor, exact: bool) -> Tensor:
        """Fills all the memory that a tensor spans, and poisons an output. Zeros would draw too little power."""
        layout, role, dtype = gemm.layout_in_memory(tensor), tensor.role, tensor.layout.dtype
        if tensor.format:
            part = tensor.format.scales if role.endswith("scales") else tensor.format.codes
            dtype = part.dtypes[0] if part.encoding == dtype else dtype
        skipped, count = layout.alignment % VECTOR_BYTES // dtype.itemsize, _span(layout, gemm.batch) + VECTOR_BYTES
        memory = torch.empty(skipped + count, dtype=dtype, device=self._device)[skipped:]
        if role in _WRITTEN:
            memory.view(torch.uint8).fill_(0xFF)
        elif role == "operand scales":
            memory.fill_(_SCALES_OF_ONE.get(layout.dtype, 1))
        elif dtype == torch.int8:
            memory.random_(*(-1, 2) if exact else (-128, 128), generator=self._random)
        elif not dtype.is_floating_point:
            memory.random_(generator=self._random)
        else:
            values = memory if dtype.itemsize > 1 else memory.new_empty(count, dtype=torch.float16)
            memory.copy_(
                values.random_(-1, 2, generator=self._random) if exact else values.normal_(generator=self._random)
            )
        return memory

    def _indices_like(self, given: Tensor | None) -> list[Tensor]:
        gemm, ragged = self._gemm, self._gemm.ragged
        if ragged is None:
            return []
        size, draw = getattr(gemm, ragged.axis), partial(torch.randint, generator=self._random, device=self._device)
        if given is None or given.shape != (gemm.batches,):
            given = draw(size + 1, (gemm.batches,)).sort().values
            given[-1] = size
        offsets = given.to(self._device, ragged.offsets_dtype).repeat_interleave(max(1, ragged.offsets_stride))
        return [offsets] + ([] if ragged.gathered_from is None else [draw(max(1, ragged.gathered_from), (size,)).int()])


def _span(layout: Layout, batch: tuple[int, ...]) -> int:
    sizes, strides = (
        (*batch, layout.stored.rows, layout.stored.columns),
        (*layout.batch_strides, layout.row_stride, layout.column_stride),
    )
    return 1 + sum(max(0, size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def _same(result: Tensor, expected: Tensor) -> bool:
    if result.element_size() == 1:
        return torch.equal(result.view(torch.uint8), expected.view(torch.uint8))
    return bool(((result == expected) | (result.isnan() & expected.isnan())).all())
