"""Checks and times plans of one problem, on tensors of its own."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gemmsmith import backends
from gemmsmith.formats.table import E2M1
from gemmsmith.ir.gemm import VECTOR_BYTES, Layout, Problem
from gemmsmith.planning.plan import Plan
from gemmsmith.runtime import timing

_SECONDS = 0.4
_E8M0_ONE = 127

_log = logging.getLogger("gemmsmith")


class Trial:
    def __init__(self, problem: Problem, device: torch.device, offsets: Tensor | None) -> None:
        """Without `offsets`, groups have random sizes."""
        self._problem, self._device = problem, device
        self._random = torch.Generator(device).manual_seed(0)  # The user's own stream of numbers must not move.
        members = problem.members or (problem,)
        operands, inputs = len(problem.operand_names), len(problem.inputs)
        roles = ["operand"] * operands + ["input"] * inputs + ["output"] * len(problem.outputs)
        roles += ["scales"] * (len(problem.layouts) - len(roles) - len(problem.coded))
        roles += ["output"] * len(problem.coded)
        self._places = [(role, member, index) for index, role in enumerate(roles) for member in members]
        self._indices = self._indices_like(offsets)
        self._scalars = [0.5] * problem.epilogue.count("scalar")

    def right_ones(self, plans: Sequence[Plan]) -> list[Plan]:
        """Those that give the first one's results on poisoned outputs. Small integers sum exactly in any order."""
        given, expected, right = [self._filled(*place, exact=True) for place in self._places], None, []
        for plan in plans:
            tensors = [
                self._filled(*place, exact=True) if place[0] == "output" else own
                for place, own in zip(self._places, given, strict=True)
            ]
            backends.bind(plan, self._device)([*tensors, *self._indices], self._scalars)
            results = [own for place, own in zip(self._places, tensors, strict=True) if place[0] == "output"]
            expected = expected or results
            if all(map(_same, results, expected)):
                right.append(plan)
            else:
                _log.warning("%s gives other results than the planner's choice for %s", plan.schedule, plan.problem)
        return right

    def times(self, plans: Sequence[Plan]) -> list[float]:
        first = [self._filled(*place, exact=False) for place in self._places]
        on_gpu, roles = self._device.type == "cuda", [place[0] for place in self._places]
        read = sum(own.nbytes for role, own in zip(roles, first, strict=True) if role == "operand")
        sets = [first] + [
            [
                self._filled(*place, exact=False) if place[0] == "operand" else own
                for place, own in zip(self._places, first, strict=True)
            ]
            for _ in range(min(timing.input_sets(read), 32) - 1 if on_gpu else 0)
        ]
        runs = [backends.bind(plan, self._device) for plan in plans]
        calls = {
            index: [partial(run, [*own, *self._indices], self._scalars) for own in sets]
            for index, run in enumerate(runs)
        }
        return list((timing.race(calls, _SECONDS, rounds=5) if on_gpu else timing.host_us(calls, 1, 1)).values())

    def _filled(self, role: str, problem: Problem, index: int, exact: bool) -> Tensor:
        """All the memory that the layout spans, with its alignment. Zeros would draw less power than real values."""
        layout = problem.layouts[index]
        if index == 0 and problem.ragged and problem.ragged.gathered_from is not None:
            layout = replace(layout, rows=problem.ragged.gathered_from)
        dtype = torch.uint8 if layout.dtype == E2M1 else layout.dtype
        skipped, count = layout.alignment % VECTOR_BYTES // dtype.itemsize, _span(layout, problem.batch) + VECTOR_BYTES
        memory = torch.empty(skipped + count, dtype=dtype, device=self._device)[skipped:]
        if role == "output":
            memory.view(torch.uint8).fill_(0xFF)
        elif role == "scales":
            memory.fill_(_E8M0_ONE if dtype == torch.uint8 else 1)
        elif not dtype.is_floating_point:
            memory.random_(generator=self._random)
        else:
            values = memory if dtype.itemsize > 1 else memory.new_empty(count, dtype=torch.float16)
            memory.copy_(
                values.random_(-1, 2, generator=self._random) if exact else values.normal_(generator=self._random)
            )
        return memory

    def _indices_like(self, given: Tensor | None) -> list[Tensor]:
        problem, ragged = self._problem, self._problem.ragged
        if ragged is None:
            return []
        size, draw = getattr(problem, ragged.axis), partial(torch.randint, generator=self._random, device=self._device)
        if given is None or given.shape != (problem.batches,):
            given = draw(size + 1, (problem.batches,)).sort().values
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
