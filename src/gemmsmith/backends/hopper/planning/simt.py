"""Plans `simt.cu`: which products it may take, and how a block's threads are dealt among the batch, M, N and K."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace

import torch

from gemmsmith.backends.hopper.planning.cost.simt import RATES, THREAD_BITS, THREADS, WARP_BITS, SimtConfig, estimate_us
from gemmsmith.backends.hopper.planning.traits import tma_can_address
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.layout import FLOAT_DTYPES
from gemmsmith.planning.extent import Extent, Tiling
from gemmsmith.planning.grid import Footprint, Grid, Raster, grids
from gemmsmith.planning.limits import INDEX_LIMIT
from gemmsmith.planning.plan import Launch, Plan, Request
from gemmsmith.planning.schedule import Schedule, ScheduleError
from gemmsmith.planning.search import Details, Option, Search

THIN, SMALL = 8, 32  # A product is worth weighing with one size up to the first, or with M and N up to the second.

_USUAL_SIDE, _LONGEST_SIDE, _MOST_SUMS = 4, 6, 24  # Of a thread's tile.
_FIXED_FIELDS = {"reduction": "last_arrival", "distribution": "tile", "precision": "ieee"}
_FREE_FIELDS = ("backend", "pipeline", "tile", "warp_tile", "split_k", "blocks", "raster")


def obstacle(request: Request) -> str | None:
    gemm, mode = request.gemm, request.mode
    if mode.batch_invariant:
        return "its order of summation depends on M, which batch_invariant() forbids"
    if gemm.grouping or gemm.is_joined or gemm.exchange or len(gemm.products) > 1 or gemm.batches >= INDEX_LIMIT:
        return "it takes one dense product, or a batch of fewer than 2^31"
    if any(tensor.layout.partial or tensor.layout.dtype not in (*FLOAT_DTYPES, torch.bool) for tensor in gemm.tensors):
        return "it takes no quantised tensor, and no reduction in its epilogue"
    return None


def is_wanted(request: Request, tokens: int | None = None) -> bool:
    """Says whether it is weighed against the tensor cores, at the Gemm's own size or with so many tokens."""
    gemm, _, asked, mode = request
    sizes = {"m": gemm.m, "n": gemm.n, "k": gemm.k} | ({gemm.token_axis: tokens} if tokens else {})
    is_small = max(sizes["m"], sizes["n"]) <= SMALL
    if not (is_small or min(sizes.values()) <= THIN) or not gemm.flops or mode.reserved_sms or obstacle(request):
        return False
    if asked.precision not in (None, "ieee") and gemm.plain_dtype == torch.float32:
        return False
    if asked != Schedule(backend=asked.backend, precision=asked.precision):
        return False
    # A model's own 16-bit weights stream fastest by TMA, however few the tokens.
    is_aligned = all(tma_can_address(operand.layout, gemm.batch) for operand in gemm.operands)
    is_short = sizes["k"] <= THIN and (gemm.token_axis != "k" or min(gemm.m, gemm.n) <= SMALL)
    return is_small or is_short or gemm.batches > 1 or not is_aligned or gemm.plain_dtype == torch.float32


def best_plan(request: Request) -> Plan:
    if reason := obstacle(request):
        raise ScheduleError(f"pipeline='simt' cannot run this product: {reason}")
    return SimtSearch(request).best_plan()


def check_schedule(request: Request) -> None:
    asked = request.asked if request.gemm.plain_dtype == torch.float32 else replace(request.asked, precision=None)
    for name in (field.name for field in fields(asked) if field.name not in _FREE_FIELDS):
        if (value := getattr(asked, name)) not in (None, _FIXED_FIELDS.get(name)):
            way = f"use {_FIXED_FIELDS[name]!r}" if name in _FIXED_FIELDS else "leave it out"
            raise ScheduleError(f"pipeline='simt' cannot honour {name}={value!r}; {way}")
    if asked.warp_tile and (max(asked.warp_tile) > _LONGEST_SIDE or math.prod(asked.warp_tile) > _MOST_SUMS):
        raise ScheduleError(
            f"warp_tile={asked.warp_tile} is one thread's with pipeline='simt', so it has sides of at most "
            f"{_LONGEST_SIDE} and at most {_MOST_SUMS} sums"
        )
    if asked.tile and _asked_bits(asked.tile, asked.warp_tile or _fullest(*asked.tile[:2])) is None:
        raise ScheduleError(
            f"tile={asked.tile} with pipeline='simt' must be warp_tile times powers of two, for at most "
            f"{THREADS} threads; its k counts the threads that share a sum"
        )


class SimtSearch(Search):
    def __init__(self, request: Request) -> None:
        gemm = request.gemm
        is_fp32 = gemm.plain_dtype == torch.float32
        super().__init__(request._replace(gemm=gemm.in_precision("ieee" if is_fp32 else None)))
        check_schedule(request)
        self._order, self._sum_bytes = _lane_order(gemm), 8 if is_fp32 and request.gpu.has_quick_fp64 else 4

    def options(self, count: int) -> Sequence[Option]:
        gemm, asked = self.request.gemm, self.request.asked
        if asked.tile:
            sides = asked.warp_tile or _fullest(*asked.tile[:2])
            return self._options(sides, _asked_bits(asked.tile, sides) or (0, 0, 0), self.extent)
        return [
            option
            for sides in self._thread_tiles(gemm.m, gemm.n)
            for k_bits in range(min(THREAD_BITS, _bits_for(gemm.k)) + 1)
            for option in self._options(sides, self._dealt(sides, k_bits), self.extent)
        ]

    def shortlisted(self) -> Sequence[Option]:
        return self.options(1)

    def shortlisted_up_to(self, most_tokens: int) -> Iterable[Option]:
        """Only a thread's tile and run are compiled in, and no count past SMALL has new ones."""
        for tokens in range(1, min(most_tokens, SMALL + 1) + 1):
            extent = self.extent.resized(self.request.gemm.token_axis, tokens)
            for sides in self._thread_tiles(extent.m, extent.n):
                yield from self._options(sides, (0, 0, 0), extent)

    def _thread_tiles(self, m: int, n: int) -> Iterable[tuple[int, int]]:
        """A full one loads the least, a fitted side pads the least, and the smallest has the most threads."""
        if asked := self.request.asked.warp_tile:
            return [asked]
        (rows, columns), is_batch = _fullest(m, n), self.extent.batches > 1
        return dict.fromkeys([(rows, columns), (rows, _fitted(n)), (_fitted(m) if is_batch else rows, columns), (1, 1)])

    def _dealt(self, sides: tuple[int, int], k_bits: int) -> tuple[int, int, int]:
        """Fills a warp along the innermost axis, and then covers the thinner of M and N, so that it is loaded once."""
        gemm, left, bits = self.request.gemm, THREAD_BITS - k_bits, {"m": 0, "n": 0}
        wanted = {"m": _bits_for(-(-gemm.m // sides[0])), "n": _bits_for(-(-gemm.n // sides[1]))}
        turns = [(axis, THREAD_BITS) for axis in sorted(bits, key=wanted.__getitem__)]
        for axis, most in [(self._order[0], WARP_BITS)] * (self._order[0] != "k") + turns:
            taken = min(left, min(most, wanted[axis]) - bits[axis])
            bits[axis], left = bits[axis] + taken, left - taken
        return bits["m"], bits["n"], k_bits

    def _options(self, sides: tuple[int, int], bits: tuple[int, int, int], extent: Extent) -> list[Option]:
        gemm, gpu, asked, mode = self.request
        swap = asked.raster == "column" if asked.raster else extent.n < extent.m
        run = 1 if extent.k <= 2 else 8 if sum(sides) <= 3 else 4
        config = SimtConfig(swap, sides, run, bits, self._order, self._sum_bytes)
        whole = Footprint(
            tile=(*config.tile[:2], config.step), transposed=False, reduction=None,
            resident=gpu.sm_count - mode.reserved_sms, slot_bytes=config.shared_bytes >> bits[2], finish_blocks=0,
            distribution="tile",
        )  # fmt: skip
        split = Option(config, whole._replace(reduction="last_arrival"))
        if asked.reduction or (asked.split_k or 1) > 1:
            return [split]
        return [Option(config, whole), *[split] * (not asked.split_k and gemm.k >= 8 * config.step)]

    def _tiling(self, footprint: Footprint) -> Tiling:
        rows, columns, _ = footprint.tile
        products = footprint.slot_bytes // (self._sum_bytes * rows * columns)  # Of one block.
        return self.extent._replace(batches=-(-self.extent.batches // products)).tiling(*footprint.tile)

    def grids(self, footprint: Footprint, tiling: Tiling) -> Iterator[Grid]:
        _, gpu, asked, mode = self.request
        if (asked.split_k or 1) * footprint.tile[2] >= INDEX_LIMIT:
            raise ScheduleError(f"split_k={asked.split_k} with pipeline='simt' would start a split past 2^31 of K")
        fillings = (blocks * gpu.sm_count // max(1, tiling.tiles) for blocks in (1, 4))
        counts = {max(2, min(filling, tiling.k_steps // 2)) for filling in fillings}
        return grids(footprint, tiling, asked, mode.reserved_sms, sorted(counts))

    def estimate_us(self, option: Option, grid: Grid) -> float:
        return estimate_us(option.config, grid, self.request.gemm, self.request.gpu, RATES)

    def details(self, config: SimtConfig, grid: Grid) -> Details:
        fields = {"backend": "hopper", "pipeline": "simt", "tile": config.tile, "warp_tile": config.thread_tile}
        main = Launch("gemm", grid.workers, THREADS, 1, config.shared_bytes)
        return Details(Raster(1, config.swap), fields, main, main)


def _bits_for(count: int) -> int:
    return max(0, count - 1).bit_length()


def _fullest(m: int, n: int) -> tuple[int, int]:
    return min(_USUAL_SIDE, 1 << _bits_for(m)), min(_USUAL_SIDE, 1 << _bits_for(n))


def _fitted(size: int) -> int:
    """Returns the side with which the fewest threads cover a small size."""
    return max(1, -(-size >> _bits_for(-(-size // _LONGEST_SIDE)))) if size <= SMALL else _USUAL_SIDE


def _asked_bits(tile: tuple[int, int, int], sides: tuple[int, int]) -> tuple[int, int, int] | None:
    m, n, k = (_bits_for(size // side) for size, side in zip(tile, (*sides, 1), strict=True))
    is_valid = tile == (sides[0] << m, sides[1] << n, 1 << k) and m + n + k <= THREAD_BITS
    return (m, n, k) if is_valid else None


def _lane_order(gemm: Gemm) -> str:
    """Lists the axes from a thread index's lowest bits up, so that a warp reads or writes along the largest tensor."""
    tensors = zip((gemm.a, gemm.b, gemm.outputs[0].layout), map(tuple, ("mkn", "knm", "mnk")), strict=True)
    layout, (rows, columns, other) = max(tensors, key=lambda pair: pair[0].bytes(gemm.batch))
    along_rows = layout.rows == 1 or (layout.columns > 1 and layout.row_major)
    return (columns + rows if along_rows else rows + columns) + other
