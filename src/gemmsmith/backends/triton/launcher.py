"""Binds a plan to a device, so that a call only gathers addresses and launches."""

import itertools
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from gemmsmith.backends.launcher import Launcher, Scratch
from gemmsmith.backends.naming import gemm_name
from gemmsmith.backends.triton.compiler import Kernel, graph_function
from gemmsmith.backends.triton.device import open_device
from gemmsmith.backends.triton.kernel import gemm as skeleton
from gemmsmith.backends.triton.kernel.arguments import MEMBER_WORDS, TENSOR_WORDS, Arguments, Places, Sizes
from gemmsmith.backends.triton.planning.config import KernelConfig
from gemmsmith.backends.triton.planning.traits import kernel_layouts
from gemmsmith.ir.gemm import Gemm
from gemmsmith.planning.extent import Extent
from gemmsmith.planning.plan import Plan


def kernels_of(plan: Plan) -> list[tuple[Kernel, int]]:
    """Lists the plan's kernels, each with its count of blocks."""
    config: KernelConfig = plan.config
    gemm, traits = plan.gemm, config.traits
    strides, copies = _strides_of(gemm), traits.segments if gemm.joined_along else 1
    types = Arguments(
        ("i64",) * len(strides) * copies,
        ("fp32",) * max(1, gemm.epilogue.count("scalar")) * copies,
        Places(*["i64"] * len(Places._fields)),
        Sizes(*["i32"] * len(Sizes._fields)),
        (*[("i64",) * len(each) for each in strides], ("i64",)),
        ("i32",) * len(_batch_of(gemm)),
    )
    name = gemm_name(
        ["tf32" if config.tf32 else operand.dtype for operand in traits.tensors[:2]],
        config.tile,
        [operand.row_major for operand in traits.tensors[:2]],
        traits.grouping,
        config.reduction,
        gemm.epilogue,
        (tensor.dtype for tensor in traits.tensors if tensor.rounded_to),
    )
    graph, (main, *second) = graph_function(gemm.epilogue), (launch for launch in plan.launches if launch.blocks)
    first = Kernel(
        skeleton.gemm, types, (graph, config, name), config.warps, config.stages, config.dependent_launch,
        plan.asked.stages or 1,
    )  # fmt: skip
    finish = first._replace(function=skeleton.finish, constants=(graph, config, f"{name}_finish"), stages=1)
    size = plan.gpu.features.warp_size
    return [
        (first, main.blocks),
        *((finish._replace(warps=launch.threads // size), launch.blocks) for launch in second),
    ]


def _strides_of(gemm: Gemm) -> list[tuple[int, ...]]:
    """Lists each tensor's strides as `Arguments` has them. Those of a list are in its table."""
    if gemm.grouping == "list":
        return [(0, 0)]
    if gemm.joined_along:
        tensors = zip(*map(kernel_layouts, gemm.members), strict=True)
        return [(*[one.row_stride for one in each], *[one.column_stride for one in each]) for each in tensors]
    return [(layout.row_stride, layout.column_stride, *layout.batch_strides) for layout in kernel_layouts(gemm)]


def _batch_of(gemm: Gemm) -> tuple[int, ...]:
    return Extent.of(gemm).segments or gemm.batch


def _table_of(gemm: Gemm, tile: tuple[int, int, int]) -> "array[int]":
    """Builds a list's table. A launch fills in the tensors' addresses."""
    tiles = itertools.accumulate(-(-member.m // tile[0]) * -(-member.n // tile[1]) for member in gemm.members)
    words = array("q")
    for member, end in zip(gemm.members, tiles, strict=True):
        words.extend((end, member.m, member.n, member.k))
        for layout in kernel_layouts(member):
            words.extend((0, layout.row_stride, layout.column_stride))
    return words


class TritonLauncher(Launcher):
    def __init__(self, plan: Plan, device: torch.device) -> None:
        assert plan.choice
        self._triton = open_device(device)
        super().__init__(plan.choice, self._triton)
        gemm, ragged, (config, _, grid, raster) = plan.gemm, plan.gemm.ragged, plan.choice
        self._side_by_side = len(gemm.members) if gemm.joined_along else 0
        self._count = len(gemm.tensors) * max(1, self._side_by_side)
        self._table = _table_of(gemm, config.tile) if gemm.grouping == "list" else None
        n = grid.tile_columns * config.tile[1] if gemm.segment_axis == "n" else gemm.n
        k = grid.k_steps * config.tile[2] if gemm.segment_axis == "k" else gemm.k
        self._fixed = (
            Sizes(
                gemm.m, n, k, gemm.batches, grid.tiles, grid.splits, grid.whole_tiles, raster.band,
                int(raster.bands_of_columns), (ragged and ragged.gathered_from) or 1,
            ),
            (*_strides_of(gemm), (ragged.offsets_stride if ragged else 0,)),
            _batch_of(gemm),
        )  # fmt: skip
        self._kernels = [self._triton.kernel(*kernel, plan.gpu) for kernel in kernels_of(plan)]

    def _enqueue(
        self, tensors: Sequence[Tensor], scalars: Sequence[float], scratch: Scratch | None, stream: int
    ) -> None:
        addresses = tuple(map(Tensor.data_ptr, tensors))
        if self._table is None:
            addresses, indices = addresses[: self._count], (*addresses[self._count :], 0, 0)[:2]
        else:
            table = self._upload(self._table, addresses)  # It lives until the launch.
            addresses, indices = (0,), (table.data_ptr(), 0)
        if members := self._side_by_side:  # The kernel takes a scalar of every member, and then the next.
            each = len(scalars) // members
            scalars = [scalar for index in range(each) for scalar in scalars[index::each]] or [0.0] * members
        places = Places(*(scratch[:2] if scratch else (0, 0)), *indices)
        argument = Arguments(addresses, tuple(map(float, scalars)) or (0.0,), places, *self._fixed)
        for kernel in self._kernels:
            kernel(argument, stream)

    def _upload(self, table: "array[int]", addresses: tuple[int, ...]) -> Tensor:
        members = len(addresses) // self._count
        for index in range(self._count):
            place = slice(MEMBER_WORDS.value + TENSOR_WORDS.value * index, None, len(table) // members)
            table[place] = array("q", addresses[index * members : (index + 1) * members])
        return self._triton.upload(table)
