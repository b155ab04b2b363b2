"""Triton's part of the search: its configs, its cost model, and the copies that operands need."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import torch

from gemmsmith.backends.triton.planning.candidates import candidate_configs, check_honoured
from gemmsmith.backends.triton.planning.config import KernelConfig
from gemmsmith.backends.triton.planning.cost import estimate_us
from gemmsmith.backends.triton.planning.traits import GemmTraits, can_be_native, must_dequantize, traits_of
from gemmsmith.planning.extent import Tiling
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.grid import Footprint, Grid, Raster, grids
from gemmsmith.planning.invariance import with_fixed_order
from gemmsmith.planning.plan import Launch, Mode, Plan, Request, after_dequantizing
from gemmsmith.planning.schedule import SECOND_KERNEL_REDUCTIONS, STREAM_REDUCTIONS, Schedule, ScheduleError
from gemmsmith.planning.search import Details, Option, Search

FINISH_WARPS = 4


def best_plan(request: Request) -> Plan:
    gemm, gpu, asked, mode = request
    check_honoured(asked, gpu)
    if gemm.grouping and asked.distribution == "stream_k":
        raise ScheduleError("the Triton back end cannot honour distribution='stream_k' for groups; use split_k")
    if reasons := must_dequantize(gemm):
        return after_dequantizing(
            gemm, reasons, best_plan(request._replace(gemm=gemm.with_dequantized("".join(reasons))))
        )
    if mode.batch_invariant:
        request = request._replace(asked=with_fixed_order(asked, gemm))
    return TritonSearch(request._replace(gemm=gemm.in_precision(_precision_of(request)))).best_plan()


def _precision_of(request: Request) -> str | None:
    gemm, gpu, asked, mode = request
    if gemm.plain_dtype != torch.float32:
        return None
    if asked.precision == "split":
        raise ScheduleError("the Triton back end cannot honour precision='split'; use 'ieee' or 'tf32'")
    if asked.precision == "tf32" and not gpu.features.tf32:
        raise ScheduleError(f"precision='tf32' needs an instruction that the {gpu.name} lacks; use 'ieee'")
    return asked.precision or ("tf32" if mode.allows_tf32 and gpu.features.tf32 else "ieee")


class TritonSearch(Search):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        gemm, features, options = request.gemm, request.gpu.features, None
        tf32 = gemm.precision == "tf32"
        if can_be_native(gemm, features):
            with contextlib.suppress(ScheduleError):  # A tile too small for the instruction converts the codes.
                options = _options(traits_of(gemm, features, True), tf32, *request[1:])
        self._options = options or _options(traits_of(gemm, features, False), tf32, *request[1:])
        self._bytes = gemm.bytes

    def options(self, count: int) -> Sequence[Option]:
        return self._options

    def shortlisted(self) -> Sequence[Option]:
        return self._options  # The table is short enough to serve every size.

    def shortlisted_up_to(self, most_tokens: int) -> Iterable[Option]:
        return self._options

    def grids(self, footprint: Footprint, tiling: Tiling) -> Iterator[Grid]:
        _, _, asked, mode = self.request
        return grids(footprint, tiling, asked, mode.reserved_sms, self._counts(footprint, tiling))

    def _counts(self, footprint: Footprint, tiling: Tiling) -> Iterable[int]:
        """Lists the counts of Stream-K's workers, or of splits, that about fill the GPU."""
        sms, resident = self.request.gpu.sm_count, footprint.resident
        if footprint.reduction in STREAM_REDUCTIONS:
            return (min(resident, sms),)
        fillings = (
            blocks // max(1, tiling.likely_tiles) for blocks in (sms // 2, sms, 2 * sms, resident, 2 * resident)
        )
        return {max(2, min(filling, tiling.k_steps // 2, 64)) for filling in fillings}

    def estimate_us(self, option: Option, grid: Grid) -> float:
        return estimate_us(option.config, grid, self._bytes, self.request.gpu)

    def details(self, config: KernelConfig, grid: Grid) -> Details:
        gpu, size = self.request.gpu, self.request.gpu.features.warp_size
        raster = _raster(config, grid, self.request.asked, gpu)
        notes = [
            f"{'ab'[operand.side]} is dequantised as it is loaded, because its blocks do not run along an uncut K"
            for operand in config.traits.operands[:2]
            if operand.scaling == "loaded"
        ]
        fields = {
            "backend": "triton",
            "tile": config.tile,
            "warps": config.warps,
            "pipeline": "cooperative" if config.specialized else "unspecialized",
            "stages": config.stages,
            "cluster": (1, 1),
            "swap": config.swap,
            "swizzle": raster.band,
            "memory_order": config.memory_order,
            "load": "tma" if config.descriptors else "threads",
            "store": "threads",
        }
        main = Launch("gemm", grid.workers, config.warps * size, 1, config.shared_bytes)
        return Details(raster, fields, main, Launch("finish", 0, FINISH_WARPS * size), notes=notes)


@lru_cache(maxsize=512)
def _options(traits: GemmTraits, tf32: bool, gpu: Gpu, asked: Schedule, mode: Mode) -> Sequence[Option]:
    configs = [replace(config, tf32=tf32) for config in candidate_configs(traits, asked, gpu, mode)]
    return [Option(config, _footprint(config, gpu, mode.reserved_sms)) for config in configs]


def _footprint(config: KernelConfig, gpu: Gpu, reserved_sms: int) -> Footprint:
    return Footprint(
        tile=config.tile,
        transposed=False,  # The main loop alone swaps.
        reduction=config.reduction,
        # Where SMs are reserved, a second block might land on one of them.
        resident=gpu.sm_count - reserved_sms if reserved_sms else gpu.sm_count * config.blocks_per_sm(gpu),
        slot_bytes=config.products * config.tile[0] * config.tile[1] * 4,
        finish_blocks=config.tile[0] // config.finish_rows * (config.reduction in SECOND_KERNEL_REDUCTIONS),
        distribution="persistent" if config.loops else "tile",
    )


def _raster(config: KernelConfig, grid: Grid, asked: Schedule, gpu: Gpu) -> Raster:
    """Chooses bands about as wide as one wave is long."""
    m, n, _ = config.tile
    narrow = not config.traits.grouping and grid.tile_columns * n < grid.tile_rows * m
    by_columns = asked.raster == "column" if asked.raster else narrow
    wave = min(grid.workers, gpu.sm_count * config.blocks_per_sm(gpu)) / grid.splits
    return Raster(asked.swizzle or max(1, round(math.sqrt(wave * (m / n if by_columns else n / m)))), by_columns)
