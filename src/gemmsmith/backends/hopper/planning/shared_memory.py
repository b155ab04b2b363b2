"""Divides a block's shared memory between the ring and the epilogue.

shared_memory.cuh lays it out, and asserts when it is compiled that the totals here are its own.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from gemmsmith.backends.hopper.planning.fp32 import converted_bytes
from gemmsmith.backends.hopper.planning.quantized import SCALED_K
from gemmsmith.backends.hopper.planning.traits import (
    BUNDLED,
    GemmTraits,
    TensorTraits,
    round_words,
    stored_length,
    stored_rows,
)
from gemmsmith.planning.gpus import KIB, Gpu
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, SECOND_KERNEL_REDUCTIONS, Schedule, ScheduleError

MARKS = 128  # Of where ragged groups start.
MAP_BYTES = 128

_SWIZZLE_PERIOD = 1024
_CHUNK_ROWS = _WIDEST_CHUNK = 64
_MAXIMA_BYTES = _WARP_SUMS_BYTES = 16  # A float for each warp.
_STAGED = ("tma", "threads")
_MODEST_EPILOGUE_BYTES = 35 * KIB  # What four of the largest stages leave.
_ENOUGH_STAGES = 5
_MOST_STAGES = 16  # By choice: more hide no more latency.


class SharedMemory(NamedTuple):
    tensors: tuple[TensorTraits, ...]
    store: str
    stages: int
    stage_bytes: int
    chunk_n: int
    bundle: tuple[int, int]
    crew: int  # How many warpgroups, one above the other, hold a block of a quantised result.
    staging_buffers: int
    consumers: int
    staging_bytes: int  # These four are for each consumer; this one is for each buffer too.
    bundle_bytes: int
    vector_bytes: int
    inbox_bytes: int
    group_bytes: int
    staging_run: int = 1  # How many chunks are staged between one pair of barriers.
    stage_barriers: int = 2

    @property
    def epilogue_bytes(self) -> int:
        buffer_bytes = self.staging_bytes + 8  # With its barrier.
        consumer_bytes = self.staging_buffers * buffer_bytes + self.bundle_bytes + self.vector_bytes
        return self.group_bytes + self.consumers * consumer_bytes

    @property
    def bytes(self) -> int:
        return self._bytes_with(self.stages)

    def _bytes_with(self, stages: int) -> int:
        barriers = 8 * (self.stage_barriers * stages + 2 + self.consumers + 1)
        ring = max(stages * self.stage_bytes, self.consumers * self.inbox_bytes)
        return _round_up(self.epilogue_bytes + barriers, _SWIZZLE_PERIOD) + ring

    def most_stages(self, room: int) -> int:
        stages = max(0, (room - self.epilogue_bytes) // self.stage_bytes)
        while stages and self._bytes_with(stages) > room:
            stages -= 1
        return stages


class _Storing(NamedTuple):
    """The fields of a schedule that its epilogue depends on."""

    store: str | None
    reduction: str | None
    on_chip_splits: int | None


def half_of_an_sm(gpu: Gpu) -> int:
    """Returns the most shared memory that leaves room for a second block. Each block costs a further KiB."""
    return (gpu.shared_bytes + KIB) // 2 - KIB


def fit_shared_memory(
    traits: GemmTraits,
    pair: tuple[TensorTraits, TensorTraits],
    tile: tuple[int, int, int],
    warp_tile: tuple[int, int],
    consumers: int,
    asked: Schedule,
    gpu: Gpu,
) -> SharedMemory:
    """Picks the deepest ring that leaves room for a modest epilogue, and then the best epilogue that fits.

    `pair` has the operands as this tile loads them.
    """
    sides = [0, 1] if traits.dual_side is None else [0, 1, traits.dual_side]
    operands = [pair[side] for side in sides]
    scale_words = sum([tile[side] * tile[2] // SCALED_K * round_words(traits.staged_scales(side)) for side in sides])
    stage_bytes = _round_up(4 * scale_words, _SWIZZLE_PERIOD)
    converted = _round_up(tile[1] * tile[2] * converted_bytes(traits.main_loop, pair[1]), _SWIZZLE_PERIOD)
    for operand, side in zip(operands, sides, strict=True):
        loaded = _tile_bytes(operand, stored_rows(operand, tile[side]), stored_length(operand, tile[2]))
        stage_bytes += max(loaded, converted * side)
    storing = _Storing(asked.store, asked.reduction, asked.on_chip_splits)
    epilogues = _epilogues(traits, warp_tile, consumers, storing)

    def with_ring(stages: int) -> Iterator[SharedMemory]:
        for epilogue in epilogues:
            tensors, barriers = (*operands, *epilogue.tensors), 2 + bool(converted)
            yield SharedMemory(tensors, epilogue.store, stages, stage_bytes, *epilogue[4:-1], barriers)

    least_stages = asked.stages or (asked.prefetch_gap or 0) + 1
    for modest in with_ring(least_stages):
        optional_bytes = modest.epilogue_bytes - consumers * modest.bundle_bytes
        if modest.chunk_n <= 32 and (
            optional_bytes <= _MODEST_EPILOGUE_BYTES or modest.most_stages(gpu.shared_bytes) >= _ENOUGH_STAGES
        ):
            break
    stages = asked.stages or max(least_stages, min(_MOST_STAGES, modest.most_stages(gpu.shared_bytes)))
    fitting = next((option for option in with_ring(stages) if option.bytes <= gpu.shared_bytes), None)
    if fitting is None:
        smallest = min(with_ring(stages), key=lambda option: option.bytes)
        most = smallest.most_stages(gpu.shared_bytes)
        raise ScheduleError(
            f"tile={asked.tile} with stages={stages} needs {smallest.bytes // KIB} KiB of shared memory and the "
            f"{gpu.name} has {gpu.shared_bytes // KIB}; use {f'stages={most} or ' if most else ''}a smaller tile"
        )
    # Further buffers let the next tile start sooner, but must not cost room for a second block.
    room = half_of_an_sm(gpu) if fitting.bytes <= half_of_an_sm(gpu) else gpu.shared_bytes
    most_buffers = _chunks_stored(traits, warp_tile, fitting.chunk_n, storing) if fitting.staging_bytes else 0
    while fitting.staging_buffers < most_buffers:
        roomier = fitting._replace(staging_buffers=fitting.staging_buffers + 1)
        if roomier.bytes > room:
            break
        fitting = roomier
    return fitting._replace(staging_run=_staging_run(fitting, traits, most_buffers, asked.reduction))


def _staging_run(shared: SharedMemory, traits: GemmTraits, chunks: int, reduction: str | None) -> int:
    """Counts the chunks that are staged between one pair of barriers.

    More than one needs a warpgroup that stores all its chunks in order, with no input that waits for their buffers.
    """
    streams_inputs = any(
        tensor.access in _STAGED for tensor in shared.tensors[1 + traits.products : -len(traits.outputs)]
    )
    if shared.store != "tma" or streams_inputs or reduction in (*ON_CHIP_REDUCTIONS, *SECOND_KERNEL_REDUCTIONS):
        return 1
    room = chunks if shared.staging_buffers >= chunks else shared.staging_buffers // 2  # One fills as one leaves.
    return max(1, min(room, _WIDEST_CHUNK // shared.chunk_n))


@lru_cache(maxsize=4096)
def _epilogues(traits: GemmTraits, warp_tile: tuple[int, int], consumers: int, asked: _Storing) -> list[SharedMemory]:
    """Lists the ways to store, best first and with no ring. Many tiles have the same."""
    lengths, epilogues = {"per_row": warp_tile[0], "per_column": warp_tile[1]}, []
    vector_bytes = sum(4 * lengths.get(tensor.access, 0) for tensor in traits.inputs)
    vector_bytes += _MAXIMA_BYTES * len(traits.output_scales)
    group_bytes = (1 + consumers) * MAP_BYTES if traits.grouping == "list" else 8 * (MARKS + 1) * bool(traits.grouping)
    stores, crew = _stores(traits, asked), crew_of(traits, warp_tile)
    for (store, read, buffers), chunk_n in product(stores, _chunk_widths(traits, warp_tile, asked)):
        tensors = [_chunked(tensor, read, chunk_n) for tensor in traits.inputs]
        tensors += [_chunked(tensor, store, chunk_n) for tensor in traits.outputs]
        staging = sum(_tile_bytes(tensor, _CHUNK_ROWS, chunk_n) for tensor in tensors if tensor.access in _STAGED)
        bundle, stored = _bundle(traits, warp_tile, chunk_n), _chunks_stored(traits, warp_tile, chunk_n, asked)
        quantized = sum(_tile_bytes(tensor, _CHUNK_ROWS, chunk_n) for tensor in tensors if tensor.access in BUNDLED)
        sums = sum(_WARP_SUMS_BYTES * chunk_n for output in traits.row_sums if output.access == "per_column")
        inbox = 0
        if asked.reduction in ON_CHIP_REDUCTIONS:
            inbox = stored * (asked.on_chip_splits or 1) * traits.products * _CHUNK_ROWS * chunk_n * 4
        epilogues.append(SharedMemory(
            tuple(tensors), store, 0, 0, chunk_n, bundle, crew, min(buffers, stored) if staging else 1, consumers,
            staging, quantized * _chunks(bundle, chunk_n), vector_bytes + sums, inbox, group_bytes,
        ))  # fmt: skip
    return epilogues


def _stores(traits: GemmTraits, asked: _Storing) -> list[tuple[str, str, int]]:
    """Lists each store that may be used, with its way to read input matrices and its count of staging buffers."""
    if all(output.access in BUNDLED for output in traits.outputs):
        if asked.store not in (None, "threads"):
            raise ScheduleError(f"store={asked.store!r} cannot store a quantised result; use store='threads'")
        asked = asked._replace(store="threads")
    addressable = all(output.access != "threads" for output in traits.outputs)
    if asked.store == "tma" and not addressable:
        raise ScheduleError(
            "store='tma' needs the output's address, strides and line length to be multiples of 16 bytes; "
            "use store='threads' or 'direct'"
        )
    if traits.grouping == "list" and asked.reduction in SECOND_KERNEL_REDUCTIONS:
        if asked.store == "tma":
            raise ScheduleError(
                f"the second kernel of reduction={asked.reduction!r} rewrites no tensor map, so a list needs "
                "store='threads' or 'direct'"
            )
        return [(asked.store or "direct", "direct", 1)]
    store = asked.store or ("tma" if addressable else "threads")
    return [(store, "tma", 2), (store, "tma", 1), (asked.store or "direct", "direct", 1)]


def _chunk_widths(traits: GemmTraits, warp_tile: tuple[int, int], asked: _Storing) -> list[int]:
    tensors = traits.inputs + traits.outputs
    matrices = [tensor for tensor in tensors if tensor.access != "per_row"]
    # A chunk of each tensor is in registers beside the accumulators.
    spare = 232 - traits.products * warp_tile[0] * warp_tile[1] // 128
    widest = max(16, min(_WIDEST_CHUNK, 2 * spare // (len(matrices) + 1)))
    if asked.reduction:
        widest = min(widest, 32 // traits.products)  # So that several slots can be in flight.
    if any(
        tensor.dtype.itemsize == 4 and tensor.row_major and tensor.access in (*_STAGED, *BUNDLED) for tensor in tensors
    ):
        widest = min(widest, 32)  # A 128-byte line of fp32.
    if asked.reduction in SECOND_KERNEL_REDUCTIONS:
        widest = min(widest, max(8, traits.output_block[1]))  # The second kernel has a block for each bundle.
    narrowest = 16 if any(output.access == "per_row" for output in traits.row_sums) else 8
    widths = [width for width in (64, 32, 16, 8) if narrowest <= width <= widest and warp_tile[1] % width == 0]
    if asked.reduction not in ON_CHIP_REDUCTIONS:
        return widths
    return sorted(widths, key=lambda width: width * _chunks_stored(traits, warp_tile, width, asked))


def _chunked(tensor: TensorTraits, way: str, chunk_n: int) -> TensorTraits:
    line_bytes = (chunk_n if tensor.row_major else _CHUNK_ROWS) * tensor.dtype.itemsize
    return tensor._replace(
        access=way if tensor.access in _STAGED else tensor.access, span=max(16, min(128, line_bytes))
    )


def _chunks(warp_tile: tuple[int, int], chunk_n: int) -> int:
    return warp_tile[0] // _CHUNK_ROWS * warp_tile[1] // chunk_n


def crew_of(traits: GemmTraits, warp_tile: tuple[int, int]) -> int:
    return max(1, traits.output_block[0] // warp_tile[0])


def _bundle(traits: GemmTraits, warp_tile: tuple[int, int], chunk_n: int) -> tuple[int, int]:
    rows, columns = traits.output_block
    return max(rows // crew_of(traits, warp_tile), _CHUNK_ROWS), max(columns, chunk_n)


def _chunks_stored(traits: GemmTraits, warp_tile: tuple[int, int], chunk_n: int, asked: _Storing) -> int:
    """Returns the most chunks that one warpgroup stores for one tile."""
    bundled = _chunks(_bundle(traits, warp_tile, chunk_n), chunk_n)
    if asked.reduction in SECOND_KERNEL_REDUCTIONS:
        return bundled
    return _round_up(-(-_chunks(warp_tile, chunk_n) // (asked.on_chip_splits or 1)), bundled)


def _tile_bytes(tensor: TensorTraits, rows: int, columns: int) -> int:
    lines, length = (rows, columns) if tensor.row_major else (columns, rows)
    return _round_up(lines * _round_up(length * tensor.dtype.itemsize, tensor.span), _SWIZZLE_PERIOD)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
