"""Binds a plan to a device, so that a call only gathers addresses and launches."""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemmsmith.backends.memory import allocator
from gemmsmith.backends.triton.compiler import Kernel, graph_function
from gemmsmith.backends.triton.device import Launch, open_device
from gemmsmith.backends.triton.kernel.arguments import MEMBER_WORDS, TENSOR_WORDS, Arguments, Places, Sizes
from gemmsmith.backends.triton.kernel.gemm import finish, gemm
from gemmsmith.ir.gemm import Problem
from gemmsmith.planning.plan import Plan
from gemmsmith.planning.triton.access import oriented_layouts
from gemmsmith.planning.triton.grid import counter_count, workspace_bytes


def kernels_of(plan: Plan, tf32: bool = False) -> list[tuple[Kernel, int]]:
    """Each with its count of blocks."""
    assert plan.triton
    problem, design = plan.problem, replace(plan.triton.design, tf32=tf32)
    tensors, rank = (1, 0) if problem.members else (len(design.traffic.tensors), len(problem.batch))
    types = Arguments(
        ("i64",) * tensors,
        ("fp32",) * max(1, problem.epilogue.count("scalar")),
        Places(*["i64"] * len(Places._fields)),
        Sizes(*["i32"] * len(Sizes._fields)),
        (*[("i64",) * (2 + rank)] * tensors, ("i64",)),
        ("i32",) * len(problem.batch),
    )
    constants, size = (graph_function(problem.epilogue), design), plan.gpu.features.warp_size
    main, *second = (own for own in plan.launches if own.blocks)
    first = Kernel(
        gemm, types, constants, design.warps, design.stages, design.dependent_launch, plan.triton.least_stages
    )
    return [
        (first, main.blocks),
        *((first._replace(function=finish, warps=own.threads // size, stages=1), own.blocks) for own in second),
    ]


def _table_of(problem: Problem, tile: tuple[int, int, int]) -> "array[int]":
    """But for the addresses."""
    tiles = itertools.accumulate(-(-own.m // tile[0]) * -(-own.n // tile[1]) for own in problem.members)
    words = array("q")
    for member, end in zip(problem.members, tiles, strict=True):
        words.extend((end, member.m, member.n, member.k))
        for layout in oriented_layouts(member):
            words.extend((0, layout.row_stride, layout.column_stride))
    return words


def _allows_tf32() -> bool:
    return bool(torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32")


class Launcher:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        assert plan.triton
        problem, (design, grid, _) = plan.problem, plan.triton
        ragged = problem.ragged
        self._plan, self._device, self._count = plan, open_device(device), len(problem.layouts)
        self._table = _table_of(problem, design.tile) if problem.members else None
        strides = [(own.row_stride, own.column_stride, *own.batch_strides) for own in oriented_layouts(problem)]
        self._fixed = (
            Sizes(
                problem.m, problem.n, problem.k, problem.batches, grid.tiling.tiles, grid.splits, grid.whole_tiles,
                grid.band, int(grid.bands_of_columns), (ragged and ragged.gathered_from) or 1,
            ),
            (*([(0, 0)] if problem.members else strides), (ragged.offsets_stride if ragged else 0,)),
            problem.batch,
        )  # fmt: skip
        self._may_use_tf32 = design.traffic.dtype == "float32" and plan.gpu.features.tf32
        self._kernels: dict[bool, list[Launch]] = {}  # By whether they use TF32.
        self._counters = counter_count(design, grid)
        empty = allocator((workspace_bytes(design, grid),), (1,), torch.uint8, device)
        self._new_workspace = design.reduction and (
            (lambda: empty().zero_()) if design.reduction == "atomic" else empty
        )

    def launch(self, tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
        device = self._device
        if not device.is_current():
            return device.run_as_current(self.launch, tensors, scalars)
        tf32, stream = self._may_use_tf32 and _allows_tf32(), device.current_stream()
        kernels = self._kernels.get(tf32) or self._bind(tf32)
        addresses: Any = tuple(map(Tensor.data_ptr, tensors))
        # Scratch memory is freed when this returns, and PyTorch reuses it only later in the stream.
        scratch: list[Tensor] = []
        with device.lock:
            if self._table is None:
                addresses, indices = addresses[: self._count], (*addresses[self._count :], 0, 0)[:2]
            else:
                addresses, indices = (0,), (self._upload(addresses, scratch), 0)
            sums = self._take_workspace(stream, scratch) if self._new_workspace else (0, 0)
            argument = Arguments(addresses, tuple(map(float, scalars)) or (0.0,), Places(*sums, *indices), *self._fixed)
            try:
                for kernel in kernels:
                    kernel(argument, stream)
            except BaseException:
                device.counters.abandon(stream)
                raise

    def _bind(self, tf32: bool) -> list[Launch]:
        kernels = [self._device.kernel(*own, self._plan.gpu) for own in kernels_of(self._plan, tf32)]
        return self._kernels.setdefault(tf32, kernels)

    def _upload(self, addresses: tuple[int, ...], scratch: list[Tensor]) -> int:
        assert self._table
        members = len(addresses) // self._count
        for index in range(self._count):
            place = slice(MEMBER_WORDS.value + TENSOR_WORDS.value * index, None, len(self._table) // members)
            self._table[place] = array("q", addresses[index * members : (index + 1) * members])
        scratch.append(self._device.upload(self._table))
        return scratch[-1].data_ptr()

    def _take_workspace(self, stream: int, scratch: list[Tensor]) -> tuple[int, int]:
        """The addresses of the partial sums and the counters."""
        assert self._new_workspace
        scratch.append(sums := self._new_workspace())
        counters = self._device.counters.take(stream, self._counters) if self._counters else 0
        if counters is None:
            scratch.append(torch.zeros(self._counters, dtype=torch.int32, device=sums.device))
            counters = scratch[-1].data_ptr()
        return sums.data_ptr(), counters
