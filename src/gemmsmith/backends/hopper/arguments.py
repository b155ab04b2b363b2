"""The kernel's argument struct, mirrored from arguments.cuh, which asserts that the sizes agree."""

import ctypes
from array import array
from collections.abc import Iterable, Iterator, Sequence
from ctypes import c_float, c_int64, c_uint32, c_uint64
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from gemmsmith.backends.hopper.planning.config import KernelConfig
from gemmsmith.backends.hopper.planning.geometry import WGMMA_M
from gemmsmith.backends.hopper.planning.shifts import shifts_of
from gemmsmith.backends.hopper.planning.traits import TensorTraits, kernel_layouts
from gemmsmith.ir.epilogue import Graph
from gemmsmith.ir.exchange import Exchange
from gemmsmith.ir.gemm import MOST_SEGMENTS, Gemm
from gemmsmith.ir.kernels import Rotary
from gemmsmith.ir.layout import VECTOR_BYTES, Layout
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.plan import Plan
from gemmsmith.planning.schedule import PRECISIONS

FAR_LINE = 2**30

_MAP_ALIGNMENT = 64
_PREFETCH_DEPTH = 192  # Of K. About what device memory delivers between two kernels.
_GRID_FIELDS = (
    "tile_rows", "tile_columns", "tiles", "k_steps", "workers", "band", "bands_of_columns", "splits", "peers",
    "whole_tiles",
)  # fmt: skip


class MapShape(NamedTuple):
    """A tensor map but for its address. Its first dimensions are a position along a line, a line and a layer."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    stride_bytes: tuple[int, ...]
    box: tuple[int, ...]
    span: int
    rounds_to_tf32: bool = False


class Address(ctypes.Structure):
    """Stands over one pointer of the arguments."""

    _fields_ = (("data", c_uint64),)


class HeadArguments(ctypes.Structure):
    """Mirrors the struct of that name in finish/head.cuh."""

    _fields_ = (
        ("inputs", Address * len(Rotary.INPUTS)),
        ("strides", c_int64 * 3 * 3),
        *((name, c_uint32) for name in ("tokens", "length", "normalizes", "rotates")),
    )

    def describe(self, node: Rotary) -> None:
        for strides, given in zip(self.strides, node.strides, strict=True):
            strides[:] = given
        self.tokens, self.length = node.shape[1], node.length or 0
        self.normalizes, self.rotates = bool(node.form.norm), bool(node.form.rotation)


class ExchangeArguments(ctypes.Structure):
    """Mirrors the struct of that name in arguments.cuh."""

    _fields_ = (
        ("buffers", Address * 3),
        ("slot_bytes", c_uint64),
        ("timeout_ns", c_uint64),
        *((name, c_uint32) for name in ("pieces", "chunks", "inputs_arrive")),
    )

    def describe(self, gemm: Gemm, exchange: Exchange) -> None:
        self.slot_bytes, self.timeout_ns = exchange.slot_bytes(gemm.m, gemm.n), exchange.timeout_ms * 10**6
        self.pieces, self.chunks = exchange.pieces, exchange.chunks
        self.inputs_arrive = any(tensor.layout.layer_stride for tensor in gemm.inputs)


def struct_of(name: str, fields: Sequence[tuple[str, Any]]) -> type[ctypes.Structure]:
    return type(name, (ctypes.Structure,), {"_fields_": fields})


@lru_cache(maxsize=256)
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
        ("segment_sizes", c_uint32 * MOST_SEGMENTS),
        *((name, c_uint32) for name in ("first_batch", "early_tiles", "late_workers")),
    ]
    fields = [
        ("prefetch_steps", c_uint32),
        ("batch_sizes", c_uint32 * batch_rank),
        ("grid", struct_of("TileGrid", grid)),
        ("partials", c_uint64),
        ("counters", c_uint64),
        ("sources", Address),
        ("map_slots", c_uint64),
        ("tensors", struct_of("Tensor", tensor) * (tensors + scales)),
        ("scalars", c_float * max(1, scalars)),
        ("partial_count", c_uint32),
        ("partial_divisor", c_float),
        ("heads", HeadArguments),
        ("exchange", ExchangeArguments),
        ("end", c_uint64 * 0),
    ]
    padding = ctypes.c_char * (-ctypes.sizeof(struct_of("Head", fields)) % _MAP_ALIGNMENT)
    maps = [("maps", c_uint64 * 16 * tensors), ("edge_maps", c_uint64 * 16 * operands)]
    return struct_of("Arguments", [*fields, ("padding", padding), *maps])


def _prefetch_steps(config: KernelConfig, gpu: Gpu) -> int:
    """Counts the K steps that a block prefetches into L2 while it waits for the kernel before.

    Codes take fewer bytes, so they go deeper, but not where a block may start beside that kernel and slow it.
    """
    deep = config.main_loop == "mixed_input" and 2 * config.shared.bytes > gpu.shared_bytes
    depth = 2 * _PREFETCH_DEPTH if deep else _PREFETCH_DEPTH // 2 if config.main_loop in PRECISIONS else _PREFETCH_DEPTH
    return -(-depth // config.tile[2])


def arguments_type_of(config: KernelConfig, epilogue: Graph) -> type[ctypes.Structure]:
    scalars = epilogue.count("scalar") + bool(config.heads)
    return arguments_type(
        1 + config.products, len(config.tensors), len(config.scale_tensors), config.batch_rank, scalars
    )


def new_arguments(gemm: Gemm, plan: Plan) -> Any:
    """Builds the arguments of each segment and then each adapter of a Gemm in the kernel's coordinates.

    A launch fills in addresses, maps and scalars.
    """
    segments, adapters = gemm.segments, gemm.adapters
    kind = arguments_type_of(plan.config, gemm.epilogue) * len(segments + adapters)
    memory = ctypes.create_string_buffer(ctypes.sizeof(kind) + _MAP_ALIGNMENT)
    of_each = kind.from_buffer(memory, -ctypes.addressof(memory) % _MAP_ALIGNMENT)
    for arguments, segment in zip(of_each, segments + adapters, strict=True):
        _describe(arguments, segment, plan)
    if axis := gemm.segment_axis:
        of_each[0].grid.segment_sizes[: len(segments)] = [getattr(segment, axis) for segment in segments]
    return of_each


def _describe(arguments: Any, gemm: Gemm, plan: Plan) -> None:
    assert plan.choice
    (config, _, dealt, raster), layouts = plan.choice, kernel_layouts(gemm)
    for tensor, layout in zip(arguments.tensors, layouts, strict=False):  # An adapter has no scales.
        tensor.row_stride, tensor.column_stride = layout.row_stride, layout.column_stride
        if layer_stride := layout.layer_stride:
            tensor.layer_stride = layer_stride
            tensor.layers_per_index[:] = [stride // layer_stride for stride in layout.batch_strides]
    grid = arguments.grid
    grid.m, grid.n, grid.k, grid.k_steps = gemm.m, gemm.n, gemm.k, dealt.k_steps
    grid.tile_rows, grid.tile_columns, grid.tiles = dealt.tile_rows, dealt.tile_columns, dealt.tiles
    grid.workers, grid.splits, grid.peers, grid.whole_tiles = (
        dealt.workers,
        dealt.splits,
        dealt.peers,
        dealt.whole_tiles,
    )
    grid.band, grid.bands_of_columns = raster
    if gemm.grouping:
        grid.group_count = gemm.batches
    if gemm.ragged:
        size = gemm.ragged.offsets_dtype.itemsize
        grid.offset_stride, grid.wide_offsets = gemm.ragged.offsets_stride * size, size == 8
    arguments.prefetch_steps = _prefetch_steps(config, plan.gpu)
    arguments.batch_sizes[:] = gemm.batch
    if (sums := gemm.partial_input) and (partial := sums.layout.partial):
        arguments.partial_count, arguments.partial_divisor = sums.layout.line[0], partial.divisor
    if gemm.rotary:
        arguments.heads.describe(gemm.rotary)
    if gemm.exchange:
        arguments.exchange.describe(gemm, gemm.exchange)
        grid.first_batch = gemm.exchange.piece_at(0)
        grid.early_tiles, grid.workers, grid.late_workers = shifts_of(gemm, dealt)


def map_shapes(gemm: Gemm, config: KernelConfig) -> Iterator[tuple[int, bool, MapShape]]:
    """Yields each tensor map of a Gemm in the kernel's coordinates, as (tensor's place, is an edge map, shape)."""
    (m, n, k), (cluster_m, cluster_n), layouts = config.tile, config.cluster, kernel_layouts(gemm)
    boxes = {"a": (m, k, cluster_n, "m"), "b": (n, k, cluster_m, "n"), "": (WGMMA_M, config.shared.chunk_n, 1, "")}
    for place, traits in enumerate(config.tensors):
        layout, (rows, columns, sharers, axis) = layouts[place], boxes[gemm.tensors[place].side]
        box_lines = (rows if traits.row_major else columns) // sharers
        if gemm.members:  # A pattern, of the least size.
            layout = Layout(layout.dtype, 1, 1, 0, 0, (0,), VECTOR_BYTES, True)
        if traits.access != "tma" or layout.rows * layout.columns == 0:
            continue
        whole, rest, rounds = 1, 0, bool(axis) and config.main_loop == "tf32"
        if axis and traits.row_major and gemm.grouping not in (axis, "list"):
            whole, rest = divmod(layout.rows, box_lines)
        if whole:
            yield place, False, _map_shape(layout.by_lines, gemm, traits, box_lines, rounds)
        if rest:
            yield place, True, _map_shape(layout.by_lines, gemm, traits, rest, rounds)


def _map_shape(lines: Layout, gemm: Gemm, traits: TensorTraits, box_lines: int, rounds_to_tf32: bool) -> MapShape:
    size = lines.dtype.itemsize
    pitch, layer = lines.row_stride * size or VECTOR_BYTES, lines.layer_stride * size or VECTOR_BYTES  # Unused where 0.
    sizes, strides = [lines.columns, lines.rows, lines.layers(gemm.batch)], [pitch, layer]
    if traits.clipped:  # See `Matrix::box`.
        sizes, strides = [lines.columns, FAR_LINE, lines.rows + 1], [pitch, pitch]
    if gemm.ragged:
        whole_turn = 2**64 // FAR_LINE  # The stride that FAR_LINE steps bring back to the same address.
        sizes.append(FAR_LINE + 1)
        strides.append(whole_turn - pitch % whole_turn * traits.clipped)
    box = (traits.span // size, box_lines, 1, 1)[: len(sizes)]
    return MapShape(lines.dtype, tuple(sizes), tuple(strides), box, traits.span, rounds_to_tf32)


class ListTable:
    """The `ListEntry`s of a list in the kernel's coordinates, as 64-bit words."""

    _HEAD, _VIEW = 3, 3

    def __init__(self, gemm: Gemm, config: KernelConfig) -> None:
        members, (tile_m, tile_n, _) = gemm.members, config.cluster_tile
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
