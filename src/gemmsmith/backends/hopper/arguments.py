"""The kernel's argument struct, mirrored from arguments.cuh, which asserts that the sizes agree."""

import ctypes
from array import array
from collections.abc import Iterable, Sequence
from ctypes import c_float, c_int64, c_uint32, c_uint64
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from gemmsmith.ir.gemm import VECTOR_BYTES, Layout, Problem
from gemmsmith.planning.hopper.block import WGMMA_M, Block
from gemmsmith.planning.hopper.traffic import Traits, kernel_layouts
from gemmsmith.planning.plan import HopperDetails

FAR_LINE = 2**30

_MAP_ALIGNMENT = 64
_GRID_FIELDS = (
    "tile_rows", "tile_columns", "tiles", "k_steps", "workers", "band", "bands_of_columns", "splits", "parties",
    "whole_tiles",
)  # fmt: skip


class MapShape(NamedTuple):
    """A tensor map but for its address. Its first dimensions are a position along a line, a line and a layer."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    stride_bytes: tuple[int, ...]
    box: tuple[int, ...]
    span: int


class Address(ctypes.Structure):
    """Stands over one pointer of the arguments."""

    _fields_ = (("data", c_uint64),)


def _struct(name: str, fields: Sequence[tuple[str, Any]]) -> type[ctypes.Structure]:
    return type(name, (ctypes.Structure,), {"_fields_": fields})


@cache
def arguments_type(operands: int, tensors: int, scales: int, batch_rank: int, scalars: int) -> type[ctypes.Structure]:
    tensor = [
        ("data", c_uint64),
        *((name, c_int64) for name in ("row_stride", "column_stride", "layer_stride")),
        ("layers_per_index", c_int64 * batch_rank),
    ]
    grid = [
        *((name, c_uint32) for name in ("m", "n", "k", *_GRID_FIELDS, "group_count")),
        ("groups", Address),
        ("offset_stride", c_int64),
        ("wide_offsets", c_uint32),
    ]
    fields = [
        ("prefetch_steps", c_uint32),
        ("batch_sizes", c_uint32 * batch_rank),
        ("grid", _struct("WorkGrid", grid)),
        ("partial_sums", c_uint64),
        ("counters", c_uint64),
        ("sources", Address),
        ("map_slots", c_uint64),
        ("tensors", _struct("Tensor", tensor) * (tensors + scales)),
        ("scalars", c_float * max(1, scalars)),
        ("end", c_uint64 * 0),
    ]
    padding = ctypes.c_char * (-ctypes.sizeof(_struct("Head", fields)) % _MAP_ALIGNMENT)
    maps = [("maps", c_uint64 * 16 * tensors), ("edge_maps", c_uint64 * 16 * operands)]
    return _struct("Arguments", [*fields, ("padding", padding), *maps])


def new_arguments(problem: Problem, details: HopperDetails) -> Any:
    """Everything but addresses, tensor maps and scalars, for a problem in the kernel's coordinates."""
    layouts = kernel_layouts(problem)
    kind = arguments_type(
        len(problem.operand_names),
        len(details.block.tensors),
        len(details.block.scale_tensors),
        len(problem.batch),
        problem.epilogue.count("scalar"),
    )
    memory = ctypes.create_string_buffer(ctypes.sizeof(kind) + _MAP_ALIGNMENT)
    arguments = kind.from_buffer(memory, -ctypes.addressof(memory) % _MAP_ALIGNMENT)
    for tensor, layout in zip(arguments.tensors, layouts, strict=True):
        tensor.row_stride, tensor.column_stride = layout.row_stride, layout.column_stride
        tensor.layer_stride = layout.layer_stride
        tensor.layers_per_index[:] = [stride // (layout.layer_stride or 1) for stride in layout.batch_strides]
    grid, numbers = arguments.grid, details.grid._asdict() | details.raster._asdict()
    for name in _GRID_FIELDS:
        setattr(grid, name, numbers[name])
    grid.m, grid.n, grid.k = problem.m, problem.n, problem.k
    if problem.grouping:
        grid.group_count = problem.batches
    if problem.ragged:
        size = problem.ragged.offsets_dtype.itemsize
        grid.offset_stride, grid.wide_offsets = problem.ragged.offsets_stride * size, size == 8
    arguments.prefetch_steps = details.prefetch_steps
    arguments.batch_sizes[:] = problem.batch
    return arguments


def map_shapes(problem: Problem, block: Block) -> list[tuple[MapShape | None, MapShape | None]]:
    """For each tensor of a problem in the kernel's coordinates, its map and its edge map, where it needs them."""
    (m, n, k), (cluster_m, cluster_n) = block.tile, block.cluster
    boxes = [{"a": (m, k, cluster_n, "m"), "b": (n, k, cluster_m, "n")}[name] for name in problem.operand_names]
    boxes += [(WGMMA_M, block.shared.chunk_n, 1, "")] * (len(block.tensors) - len(boxes))
    shapes: list[tuple[MapShape | None, MapShape | None]] = []
    for layout, traits, (rows, columns, sharers, axis) in zip(
        kernel_layouts(problem), block.tensors, boxes, strict=False
    ):
        box_lines = (rows if traits.row_major else columns) // sharers
        if problem.members:  # A pattern, of the least size.
            layout = Layout(layout.dtype, 1, 1, 0, 0, (0,), VECTOR_BYTES, True)
        shape = partial(_map_shape, layout.by_lines, problem, traits)
        if traits.access != "tma" or layout.rows * layout.columns == 0:
            shapes.append((None, None))
        elif axis and traits.row_major and problem.grouping not in (axis, "list"):
            whole, rest = divmod(layout.rows, box_lines)
            shapes.append((shape(box_lines) if whole else None, shape(rest) if rest else None))
        else:
            shapes.append((shape(box_lines), None))
    return shapes


def _map_shape(lines: Layout, problem: Problem, traits: Traits, box_lines: int) -> MapShape:
    size = lines.dtype.itemsize
    pitch, layer = lines.row_stride * size or VECTOR_BYTES, lines.layer_stride * size or VECTOR_BYTES  # Unused where 0.
    sizes, strides = [lines.columns, lines.rows, lines.layers(problem.batch)], [pitch, layer]
    if traits.clipped:  # See `Matrix::box`.
        sizes, strides = [lines.columns, FAR_LINE, lines.rows + 1], [pitch, pitch]
    if problem.ragged:
        whole_turn = 2**64 // FAR_LINE  # The stride that FAR_LINE steps bring back to the same address.
        sizes.append(FAR_LINE + 1)
        strides.append(whole_turn - pitch % whole_turn * traits.clipped)
    return MapShape(
        lines.dtype, tuple(sizes), tuple(strides), (traits.span // size, box_lines, 1, 1)[: len(sizes)], traits.span
    )


class ListTable:
    """The `ListEntry`s of a list in the kernel's coordinates, as 64-bit words."""

    _HEAD, _VIEW = 3, 3

    def __init__(self, problem: Problem, block: Block) -> None:
        members, (tile_m, tile_n, _) = problem.members, block.cluster_tile
        turns = sorted(range(len(members)), key=lambda group: -members[group].k)
        self.words, first_tile = array("q"), 0
        for member, group in zip(members, turns, strict=True):
            self.words.extend((group | first_tile << 32, member.m | member.n << 32, member.k))
            for layout in kernel_layouts(member):
                self.words.extend((0, layout.row_stride, layout.column_stride))
            first_tile += -(-members[group].m // tile_m) * -(-members[group].n // tile_n)
        self._entry = len(self.words) // len(members)

    def point(self, tensor: int, addresses: Iterable[int]) -> None:
        """Sets one tensor's address in every entry."""
        self.words[self._HEAD + tensor * self._VIEW :: self._entry] = array("q", addresses)
