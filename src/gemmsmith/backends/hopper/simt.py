"""Configures and launches `simt.cu`, whose arguments it mirrors."""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int64, c_uint32, c_uint64
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gemmsmith.backends.hopper.arguments import struct_of
from gemmsmith.backends.hopper.planning.cost.simt import THREADS
from gemmsmith.backends.hopper.planning.geometry import oriented
from gemmsmith.backends.hopper.source import Source, expression_source
from gemmsmith.backends.launcher import Launcher, Scratch
from gemmsmith.backends.naming import kernel_name, operation_words
from gemmsmith.backends.protocol import Runner
from gemmsmith.ir.epilogue import Graph
from gemmsmith.planning.plan import Plan

if TYPE_CHECKING:
    from gemmsmith.backends.hopper.driver import Device

_AXES = ("batch", "m", "n", "k")


@lru_cache(maxsize=256)
def _arguments_type(tensors: int, batch_rank: int, scalars: int) -> Any:
    tensor = struct_of("Tensor", [("data", c_uint64), ("strides", c_int64 * (2 + batch_rank))])
    fields = [
        *((axis, c_uint32 * 6) for axis in _AXES),
        ("split_depth", c_uint32),
        ("batch_sizes", c_uint32 * batch_rank),
        ("scalars", c_float * max(1, scalars)),
        ("partials", c_uint64),
        ("counters", c_uint64),
        ("tensors", tensor * tensors),
    ]
    return struct_of("Arguments", fields)


def source_of(plan: Plan) -> Source:
    gemm, config = plan.gemm, plan.config
    dtypes = tuple([tensor.layout.dtype for tensor in gemm.tensors])  # Both operands have the same.
    sides = oriented(config.thread_tile, config.swap)
    return _source(sides, config.run, config.sum_bytes, dtypes, len(gemm.batch), gemm.epilogue)


def sources_of(plan: Plan) -> list[Source]:
    return [source_of(plan)]


def bind(plan: Plan, device: "Device") -> Runner:
    return SimtLauncher(plan, device).launch


@lru_cache(maxsize=256)
def _source(
    sides: tuple[int, int], run: int, sum_bytes: int, dtypes: tuple[torch.dtype, ...], rank: int, epilogue: Graph
) -> Source:
    name = kernel_name("simt", dtypes[0], "{}x{}".format(*sides), *operation_words(epilogue))
    scalars = epilogue.count("scalar")
    return expression_source(
        "simt.cu", name, dtypes, epilogue, THREADS=THREADS, ROWS=sides[0], COLUMNS=sides[1], RUN=run, BATCH_RANK=rank,
        INPUTS=epilogue.count("input"), OUTPUTS=len(epilogue.outputs), SCALARS=scalars, SUM_BYTES=sum_bytes,
        ARGUMENT_BYTES=ctypes.sizeof(_arguments_type(len(dtypes), rank, scalars)),
    )  # fmt: skip


class SimtLauncher(Launcher):
    """Under `swap` the kernel is handed the transposed Gemm, and never knows."""

    def __init__(self, plan: Plan, device: "Device") -> None:
        assert plan.choice
        super().__init__(plan.choice, device)
        gemm, (config, _, grid, _) = plan.gemm, plan.choice
        seen = gemm.transposed if config.swap else gemm
        self._arguments = arguments = _arguments_type(len(gemm.tensors), len(gemm.batch), gemm.scalar_count)()
        sizes = gemm.batches, gemm.m, gemm.n, gemm.k
        tiles = grid.tiles // (grid.tile_rows * grid.tile_columns), grid.tile_rows, grid.tile_columns, grid.splits
        kernel_axes = ("batch", "n", "m", "k") if config.swap else _AXES
        for axis, own, size, count in zip(_AXES, kernel_axes, sizes, tiles, strict=True):
            shift = 31 + (count - 1).bit_length()
            getattr(arguments, own)[:] = size, count, *config.fields[axis], -(-(1 << shift) // count), shift
        arguments.split_depth = -(-grid.k_steps // grid.splits) * config.step
        arguments.batch_sizes[:] = gemm.batch
        for argument, layout in zip(arguments.tensors, seen.oriented_layouts, strict=True):
            strides = layout.row_stride, layout.column_stride, *layout.batch_strides
            argument.strides[:] = [stride * layout.dtype.itemsize for stride in strides]
        self._tensors = [arguments.tensors[seen.names.index(name)] for name in gemm.names]
        launch = plan.launches[-1]  # Any others dequantise an operand.
        self._kernel = device.kernel(source_of(plan), launch, ctypes.addressof(arguments), plan.mode.dependent_launch)

    def _enqueue(
        self, tensors: Sequence[Tensor], scalars: Sequence[float], scratch: Scratch | None, stream: int
    ) -> None:
        for tensor, argument in zip(tensors, self._tensors):  # noqa: B905  # `strict` would cost 0.1 µs.
            argument.data = tensor.data_ptr()
        if scalars:
            self._arguments.scalars[:] = scalars
        if scratch:
            self._arguments.partials, self._arguments.counters, _ = scratch
        self._kernel(stream)
