"""The kernel's argument struct, mirrored from arguments.cuh, which asserts that the sizes agree."""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int64, c_uint32, c_uint64
from functools import cache
from typing import Any, NamedTuple

import torch

from gemmsmith.planning.block import WGMMA_M, Block
from gemmsmith.planning.plan import HopperDetails
from gemmsmith.planning.traffic import kernel_layouts
from gemmsmith.problem import VECTOR_BYTES, Layout, Problem

_MAP_ALIGNMENT = 64
_GRID_FIELDS = (
    "tile_rows", "tile_columns", "tiles", "k_steps", "workers", "band", "bands_of_columns", "splits", "parties",
    "whole_tiles",
)  # fmt: skip


class MapShape(NamedTuple):
    """A tensor map but for its address. Dimensions are a position along a line, a line and a layer."""

    dtype: torch.dtype
    sizes: tuple[int, int, int]
    stride_bytes: tuple[int, int]
    box: tuple[int, int, int]
    span: int


def _struct(name: str, fields: Sequence[tuple[str, Any]], multiple: int = 1) -> type[ctypes.Structure]:
    unpadded = type(name, (ctypes.Structure,), {"_fields_": fields})
    padding = ("padding", ctypes.c_char * (-ctypes.sizeof(unpadded) % multiple))
    return type(name, (ctypes.Structure,), {"_fields_": [*fields, padding]})


@cache
def arguments_type(tensors: int, batch_rank: int, scalars: int) -> type[ctypes.Structure]:
    tensor = [
        ("map", c_uint64 * 16),
        ("data", c_uint64),
        *((name, c_int64) for name in ("row_stride", "column_stride", "layer_stride")),
        ("layers_per_index", c_int64 * batch_rank),
    ]
    fields = [
        ("tensors", _struct("Tensor", tensor, _MAP_ALIGNMENT) * tensors),
        ("partial_sums", c_uint64),
        ("counters", c_uint64),
        ("grid", _struct("WorkGrid", [(name, c_uint32) for name in _GRID_FIELDS])),
        *((name, c_uint32) for name in ("m", "n", "k", "prefetch_steps")),
        ("batch_sizes", c_uint32 * batch_rank),
        ("scalars", c_float * max(1, scalars)),
    ]
    return _struct("Arguments", fields, _MAP_ALIGNMENT)


def new_arguments(problem: Problem, details: HopperDetails) -> Any:
    """Everything but addresses, tensor maps and scalars, for a problem in the kernel's coordinates."""
    layouts = kernel_layouts(problem)
    kind = arguments_type(len(layouts), len(problem.batch), problem.epilogue.count("scalar"))
    memory = ctypes.create_string_buffer(ctypes.sizeof(kind) + _MAP_ALIGNMENT)
    arguments = kind.from_buffer(memory, -ctypes.addressof(memory) % _MAP_ALIGNMENT)
    for tensor, layout in zip(arguments.tensors, layouts, strict=True):
        tensor.row_stride, tensor.column_stride = layout.row_stride, layout.column_stride
        tensor.layer_stride = layout.layer_stride
        tensor.layers_per_index[:] = [stride // (layout.layer_stride or 1) for stride in layout.batch_strides]
    numbers = details.grid._asdict() | details.raster._asdict()
    for name in _GRID_FIELDS:
        setattr(arguments.grid, name, numbers[name])
    arguments.m, arguments.n, arguments.k = problem.m, problem.n, problem.k
    arguments.prefetch_steps = details.prefetch_steps
    arguments.batch_sizes[:] = problem.batch
    return arguments


def map_shapes(problem: Problem, block: Block) -> list[MapShape | None]:
    """For each tensor of a problem in the kernel's coordinates; None where TMA does not touch it."""
    (m, n, k), (cluster_m, cluster_n) = block.tile, block.cluster
    boxes = [{"a": (m, k, cluster_n), "b": (n, k, cluster_m)}[name] for name in problem.operand_names]
    boxes += [(WGMMA_M, block.shared.chunk_n, 1)] * (len(block.tensors) - len(boxes))
    shapes: list[MapShape | None] = []
    for layout, traits, (rows, columns, sharers) in zip(kernel_layouts(problem), block.tensors, boxes, strict=True):
        if traits.access != "tma" or layout.rows * layout.columns == 0:
            shapes.append(None)
        else:
            box_lines = (rows if traits.row_major else columns) // sharers
            shapes.append(_map_shape(layout.by_lines, problem.batch, box_lines, traits.span))
    return shapes


def _map_shape(lines: Layout, batch: tuple[int, ...], box_lines: int, span: int) -> MapShape:
    size = lines.dtype.itemsize
    strides = lines.row_stride * size or VECTOR_BYTES, lines.layer_stride * size or VECTOR_BYTES  # Unused where 0.
    sizes = lines.columns, lines.rows, lines.layers(batch)
    return MapShape(lines.dtype, sizes, strides, (span // size, box_lines, 1), span)
