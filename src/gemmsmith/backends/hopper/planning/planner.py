"""Hopper's part of the search: its kernels, its cost model, and the copies that operands need."""

import contextlib
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise

import torch

from gemmsmith.backends.hopper.planning import simt
from gemmsmith.backends.hopper.planning.axes import Axes
from gemmsmith.backends.hopper.planning.choosing import Weight, favourites, winners_of
from gemmsmith.backends.hopper.planning.config import KernelConfig
from gemmsmith.backends.hopper.planning.cost.model import CostModel
from gemmsmith.backends.hopper.planning.cost.rates import rates_of
from gemmsmith.backends.hopper.planning.cost.traffic import Traffic
from gemmsmith.backends.hopper.planning.fp32 import precision_of
from gemmsmith.backends.hopper.planning.geometry import WARPGROUP, oriented
from gemmsmith.backends.hopper.planning.quantized import loads_can_dequantize, must_dequantize
from gemmsmith.backends.hopper.planning.shifts import shifts_of
from gemmsmith.backends.hopper.planning.space import Space
from gemmsmith.backends.hopper.planning.traits import GemmTraits, aligned_traits, both_traits_of
from gemmsmith.backends.hopper.planning.widening import MOST_DECODED_ROWS, can_widen, weights_of, widened
from gemmsmith.planning.extent import Extent, Tiling
from gemmsmith.planning.gpus import GPUS
from gemmsmith.planning.grid import Footprint, Grid, Raster
from gemmsmith.planning.invariance import with_fixed_order
from gemmsmith.planning.limits import INDEX_LIMIT, check_copy
from gemmsmith.planning.plan import Launch, Plan, Request, after_dequantizing
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, Schedule, ScheduleError
from gemmsmith.planning.search import Details, Option, Search
from gemmsmith.planning.shortlist import Band, band_of, bands_up_to, rounded, without_tokens

_WAVE_SMS = GPUS["h100"].sm_count  # Bands are sized for this many, on any Hopper.


def best_plan(request: Request) -> Plan:
    gemm, gpu, asked, mode = request
    if asked.warps:
        raise ScheduleError("warps is for backend='triton'; the Hopper back end takes warp_tile")
    if gemm.exchange and gemm.exchange.scatters and mode.reserved_sms:
        raise ScheduleError(f"a scatter's late workers would take the SMs of reserve_sms({mode.reserved_sms})")
    if asked.pipeline == "simt":
        return simt.best_plan(request)
    if simt.is_wanted(request):
        plan = simt.best_plan(request)
        if max(gemm.m, gemm.n) <= simt.THIN:
            return plan
        return min(plan, HopperSearch(request).best_plan(), key=lambda plan: plan.estimated_us)
    if mode.batch_invariant:
        asked = with_fixed_order(asked, gemm)
    reasons = must_dequantize(gemm, mode.batch_invariant)
    if not reasons or gemm.dequantized:
        return HopperSearch(Request(gemm, gpu, asked, mode)).best_plan()
    sides = "".join(reasons)
    if not loads_can_dequantize(gemm, sides):
        if gemm.exchange and not gemm.exchange.scatters and "a" in sides:
            raise ScheduleError(f"rows that are still arriving cannot first be dequantised, as {reasons['a']}")
        return after_dequantizing(gemm, reasons, best_plan(Request(gemm.with_dequantized(sides), gpu, asked, mode)))
    plan = best_plan(Request(gemm.dequantizing(sides), gpu, asked, mode))
    notes = (f"{side} is dequantised as it is loaded, because {why}" for side, why in reasons.items())
    return replace(plan, notes=(*notes, *plan.notes))


def check_schedule(request: Request) -> None:
    """Raises if no product at all could run with this schedule."""
    gemm, gpu, asked, mode = request
    if asked.pipeline == "simt":
        return simt.check_schedule(request)
    aligned, extent = aligned_traits(gemm.grouping), Extent(1, 1, 1, 1)

    def check(traits: GemmTraits) -> None:
        Space(Axes((traits, traits), asked, gpu, mode), Traffic.of(gemm, traits, "m"), extent, extent)

    if gemm.plain_dtype == torch.float32:
        operand = aligned.operands[0]._replace(dtype=torch.float32)
        with contextlib.suppress(ScheduleError):
            return check(aligned._replace(operands=(operand, operand), precision=asked.precision or "ieee"))
    return check(aligned)


def rivals(request: Request, best: Plan, count: int) -> list[Plan]:
    if request.asked.pipeline == "simt":
        return simt.SimtSearch(request).rivals(best, count)
    thin = simt.SimtSearch(request).rivals(best, count // 2) if simt.is_wanted(request) else []
    return thin + HopperSearch(request).rivals(best, count - len(thin))


def shortlist(request: Request, most_tokens: int) -> list[Plan]:
    if request.asked.pipeline == "simt":
        return simt.SimtSearch(request).shortlist(most_tokens)
    thin = simt.SimtSearch(request).shortlist(most_tokens) if simt.is_wanted(request, 1) else []
    return HopperSearch(request).shortlist(most_tokens) + thin


class HopperSearch(Search):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        gemm, gpu, _, mode = request
        self._sizes = self.extent.as_ragged(gemm.token_axis) if self.extent.members else self.extent
        self._tokens, self._can_widen = getattr(self._sizes, gemm.token_axis), can_widen(gemm, mode)
        self.request = request._replace(gemm=gemm.in_precision(self._precision_at(self._tokens)))
        self._weight = self._weight_at(self._tokens)
        self._axes = self._weight.axes
        self._model = CostModel.of(self._weight.traffic, self.extent, gpu, rates_of(gpu))

    def _widens(self, tokens: int) -> bool:
        return self._can_widen and tokens > MOST_DECODED_ROWS

    def _precision_at(self, tokens: int) -> str | None:
        """Returns the precision at a token count. Counts that round alike have one, but for a single token."""
        size = rounded(tokens) if tokens > 1 else 1
        return precision_of(self.request, self._sizes.resized(self.request.gemm.token_axis, size))

    def _weight_at(self, tokens: int) -> Weight:
        gemm, gpu, asked, mode = self.request
        axis = gemm.token_axis
        gemm = widened(gemm) if self._widens(tokens) else gemm.in_precision(self._precision_at(tokens))
        both_traits = both_traits_of(gemm)
        traffic = Traffic.of(gemm, both_traits[0], axis)
        axes = Axes(both_traits, asked, gpu, mode)
        return Weight(axes, traffic, without_tokens(self._sizes, axis), axis, self._can_widen)

    def _parts_of(self, band: Band) -> list[Band]:
        """Cuts a band where widening starts, or where the precision changes."""
        cuts = [MOST_DECODED_ROWS] * self._can_widen
        if self.request.gemm.precision:
            points = band.points
            last = self._precision_at(band.last)
            change = bisect_left(points, True, key=lambda point: self._precision_at(point) == last)
            cuts = points[change - 1 : change]
        edges = [band.after, *[cut for cut in cuts if band.after < cut < band.last], band.last]
        return [Band(band.number, *pair) for pair in pairwise(edges)]

    def options(self, count: int) -> Sequence[Option]:
        return favourites(self._axes, self._model.traffic, self.extent, count)

    def shortlisted(self) -> Sequence[Option]:
        tokens = rounded(self._tokens)
        winners = winners_of(
            self._weight, next(part for part in self._parts_of(band_of(tokens)) if tokens <= part.last)
        )
        if self.extent.members:  # The winners are those of ragged groups, which a list is only about like.
            return list({option.config: option for option in winners.values()}.values())
        return [winner] if (winner := winners.get(tokens)) else []

    def shortlisted_up_to(self, most_tokens: int) -> Iterable[Option]:
        bands = [part for band in bands_up_to(most_tokens) for part in self._parts_of(band)]
        winners: list[tuple[int, Option]] = []
        for band in bands:
            with contextlib.suppress(ScheduleError):  # The schedule may suit only one part's main loop.
                winners += winners_of(self._weight_at(band.last), band).items()
        if bands and self._precision_at(1) != self._precision_at(2):
            with contextlib.suppress(ScheduleError):
                winners += islice(winners_of(self._weight_at(1), bands[0]).items(), 1)
        winners.sort(key=lambda pair: abs(math.log(pair[0] / rounded(self._tokens))))
        return [option for tokens, option in winners if tokens <= rounded(most_tokens) or self.extent.members]

    def grids(self, footprint: Footprint, tiling: Tiling) -> Iterator[Grid]:
        return self._axes.grids(footprint, tiling)

    def estimate_us(self, option: Option, grid: Grid) -> float:
        time, gemm = float(self._model.estimate_us(option.cost, option.footprint, grid)), self.request.gemm
        if self._widens(self._tokens):  # The pass reads half as much as it writes.
            moving = 1.5 * gemm.n * gemm.k / self.request.gpu.bytes_per_us
            time += len(weights_of(gemm)) * (self._model.rates.copy_launch + moving)
        return time

    def details(self, config: KernelConfig, grid: Grid) -> Details:
        gemm, asked = self.request.gemm, self.request.asked
        raster, copied, size = _raster(config, grid, asked), config.copied_operands(gemm), config.cluster_blocks
        for operand in copied:
            check_copy(operand.side, operand.layout.padded_bytes(gemm.batch))
        why = "{} is not aligned and K-major" if copied and gemm.is_quantized else "TMA cannot address {}"
        fields = {
            "backend": "hopper",
            "tile": (*oriented(config.tile, config.swap), config.tile[2]),
            "warp_tile": oriented(config.warp_tile, config.swap),
            "pipeline": config.pipeline,
            "stages": config.shared.stages,
            "prefetch_gap": config.prefetch_gap,
            "cluster": oriented(config.cluster, config.swap),
            "swap": config.swap,
            "swizzle": asked.swizzle or raster.band * config.cluster[raster.bands_of_columns],
            "memory_order": config.memory_order,
            "on_chip_splits": config.on_chip_splits if config.reduction in ON_CHIP_REDUCTIONS else None,
            "load": config.load,
            "store": config.store,
            "tensormap_update": config.tensormap_update,
        }
        copies = [Launch(f"copy of {operand.side}") for operand in copied]
        nbytes = sum(operand.layout.padded_bytes(gemm.batch) for operand in copied)
        nbytes += grid.workers * config.map_slot_bytes
        notes = [f"{why.format(operand.side)}, so it is first copied into padded lines" for operand in copied]
        if config.widens(gemm):
            copies = [Launch("widening of b")] * len(weights_of(gemm)) + copies
            nbytes += sum(part.layout.bytes(gemm.batch) for part in widened(gemm).tensors if part.side == "b")
            notes.append(f"b is first widened into FP8, exactly, because there are over {MOST_DECODED_ROWS} rows")
        shifts = shifts_of(gemm, grid)
        return Details(
            raster,
            fields,
            Launch(
                "gemm",
                (shifts.early_workers + shifts.late_workers) * size,
                config.threads.total,
                size,
                config.shared.bytes,
            ),
            Launch("finish", 0, WARPGROUP, 1, config.shared.epilogue_bytes),
            copies,
            nbytes,
            notes,
        )


def _raster(config: KernelConfig, grid: Grid, asked: Schedule) -> Raster:
    """Chooses bands about as wide as one wave is long, in the direction that reads the least again."""
    counts, sides = (grid.tile_rows, grid.tile_columns), config.cluster_tile
    wave = min(grid.workers, _WAVE_SMS // config.multicast_blocks) / grid.peers
    options = []
    for axis in (0, 1):
        if asked.raster and (asked.raster == "column") != (axis != config.swap):
            continue
        square = max(1.0, math.sqrt(wave * sides[1 - axis] / sides[axis]))
        band = -(-counts[axis] // max(1, round(counts[axis] / square)))
        if config.grouping == "mn"[axis]:  # However many rows a group has, they should read its weights together.
            band = math.ceil(1.5 * square)
        band = -(-asked.swizzle // config.cluster[axis]) if asked.swizzle else band
        band = max(1, min(band, INDEX_LIMIT // max(1, grid.tiles) if config.grouping else counts[axis]))
        elements = counts[axis] * sides[axis] + -(-counts[axis] // band) * counts[1 - axis] * sides[1 - axis]
        options.append((0 if config.grouping == "mn"[axis] else elements, Raster(band, axis == 1)))
    return min(options)[1]
