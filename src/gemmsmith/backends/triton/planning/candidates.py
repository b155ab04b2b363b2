"""The kernel configs that the planner weighs: a short table of tiles, overlaid with what the user asked for."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from gemmsmith.backends.triton.planning.config import KernelConfig, check_tile, least_tile
from gemmsmith.backends.triton.planning.traits import GemmTraits
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.plan import Mode
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, STREAM_REDUCTIONS, Schedule, ScheduleError


class TileConfig(NamedTuple):
    """The first side of the tile is the matrix instruction's M, so under `swap` it is the caller's N."""

    tile: tuple[int, int, int]
    warps: int
    stages: int  # Or as many as fit.
    swap: bool = False
    sharing: tuple[str | None, ...] = (None, "buffers", "last_arrival")


TABLE = (
    TileConfig((64, 64, 64), 4, 7),
    TileConfig((64, 16, 128), 4, 5, swap=True),
    TileConfig((64, 32, 128), 4, 4, swap=True),
    TileConfig((64, 32, 256), 4, 4),
    TileConfig((64, 64, 128), 4, 5),
    TileConfig((64, 128, 128), 8, 4),
    TileConfig((128, 64, 128), 8, 4),
    TileConfig((128, 128, 64), 4, 3, sharing=(None,)),
    TileConfig((128, 128, 64), 8, 5),
    TileConfig((128, 192, 64), 8, 5, sharing=(None,)),
    TileConfig((128, 256, 64), 8, 4, sharing=(None, "buffers")),
)

# Codes that are decoded in registers are best the instruction's first operand.
MIXED_INPUT_TABLE = (
    TileConfig((64, 16, 256), 4, 3, swap=True),
    TileConfig((128, 64, 128), 8, 3, swap=True),
    TileConfig((128, 128, 128), 8, 3, swap=True, sharing=(None,)),
    TileConfig((64, 64, 64), 4, 3, swap=True),
)

FP32_TABLE = (
    TileConfig((64, 64, 32), 4, 3),
    TileConfig((16, 64, 64), 4, 3),
    TileConfig((128, 128, 16), 8, 3, sharing=(None,)),
)

INVARIANT_TILE = TileConfig((128, 128, 64), 8, 4)


def check_honoured(asked: Schedule, gpu: Gpu) -> None:
    features = gpu.features
    honoured = {
        "warp_tile": (),
        "prefetch_gap": (),
        "on_chip_splits": (),
        "tensormap_update": (),
        "cluster": ((1, 1),),
        "pipeline": ("unspecialized", *["cooperative"] * features.specializes_warps),
        "load": ("threads", *["tma"] * features.descriptors),
        "store": ("threads",),
    }
    for field, values in honoured.items():
        if (value := getattr(asked, field)) not in (None, *values):
            way = f"use {' or '.join(map(repr, values))}" if values else "leave it out"
            raise ScheduleError(f"the Triton back end cannot honour {field}={value!r} on the {gpu.name}; {way}")
    if asked.reduction in ON_CHIP_REDUCTIONS:
        raise ScheduleError(f"the Triton back end cannot honour reduction={asked.reduction!r}; use 'last_arrival'")


def candidate_configs(traits: GemmTraits, asked: Schedule, gpu: Gpu, mode: Mode) -> tuple[KernelConfig, ...]:
    """Lists the configs that keep all of `asked`. Raises if there is none."""
    configs: dict[KernelConfig, None] = {}
    errors = []
    for row in _table(traits, mode):
        for config in _variants(row, traits, asked, gpu, mode):
            try:
                configs[_fitted(config, asked, gpu)] = None
            except ScheduleError as error:
                errors.append(error.with_traceback(None))  # Its frames would keep the caller's tensors alive.
    if not configs:
        raise errors[0]
    return tuple(configs)


def _table(traits: GemmTraits, mode: Mode) -> tuple[TileConfig, ...]:
    if traits.dtype == "float32":
        return FP32_TABLE[:1] if mode.batch_invariant else FP32_TABLE
    decodes_b = traits.dtype in ("bfloat16", "float16") and traits.tensors[1].dtype != traits.dtype
    if mode.batch_invariant:
        return (INVARIANT_TILE._replace(swap=decodes_b),)
    return MIXED_INPUT_TABLE if decodes_b else TABLE


def _variants(row: TileConfig, traits: GemmTraits, asked: Schedule, gpu: Gpu, mode: Mode) -> Iterator[KernelConfig]:
    features = gpu.features
    swap = asked.swap if asked.swap is not None else row.swap and not asked.tile
    tile = asked.tile or _tile(row, swap, traits, gpu)
    accumulators = (len(traits.step_operands) - 1) * tile[0] * tile[1]
    as_listed = not asked.tile and not _is_heavy(traits) and accumulators <= 128 * 128
    warps = row.warps if as_listed else 8 if accumulators >= 128 * 128 else 4
    addressable = [traits.tensors[operand.index].addressable for operand in traits.operands]
    if asked.load == "tma" and not any(addressable):
        raise ScheduleError("load='tma' needs an operand with 16-byte aligned lines on the Triton back end")
    if asked.load or asked.pipeline == "cooperative":
        loads = [asked.load != "threads"]
    else:
        loads = descriptor_choices(traits, accumulators, gpu) if features.descriptors and any(addressable) else [False]
    for descriptors, reduction in product(loads, _reductions(row, traits, asked)):
        persistent = bool(asked.blocks or mode.reserved_sms or descriptors or reduction in STREAM_REDUCTIONS)
        loops = asked.distribution != "tile" if asked.distribution else persistent
        can_specialize = features.specializes_warps and descriptors and all(addressable) and loops and not reduction
        can_specialize &= (
            traits.dtype in ("bfloat16", "float16")
            and traits.tensors[0].dtype == traits.tensors[1].dtype == traits.dtype
        )
        can_specialize &= (
            not _is_heavy(traits) and len(traits.operands) == 2 and (not asked.tile or tile[1].bit_count() == 1)
        )
        if asked.pipeline == "cooperative" and not can_specialize:
            raise ScheduleError(
                "pipeline='cooperative' on the Triton back end needs one product of aligned 16-bit operands, "
                "load='tma', distribution='persistent', no reduction, and no matrix in the epilogue but one result"
            )
        yield KernelConfig(
            traits, tile, asked.warps or warps, asked.stages or row.stages, swap, descriptors,
            can_specialize and asked.pipeline != "unspecialized", loops, reduction,
            (asked.memory_order or "relaxed") if reduction == "atomic" else None,
            features.dependent_launch and mode.dependent_launch, features.fp8 == "ocp", features.specializes_warps,
            gpu.architecture == "sm_90", gpu.architecture.startswith("gfx"),
        )  # fmt: skip


def descriptor_choices(traits: GemmTraits, accumulators: int, gpu: Gpu) -> list[bool]:
    """Lists whether to load by descriptors. A small tile does not pay for making them, and fp32 spills with them."""
    if accumulators < 128 * 128 or traits.dtype == "float32":
        return [False]
    return [True] if gpu.features.specializes_warps else [False, True]


def _is_heavy(traits: GemmTraits) -> bool:
    """Says whether a thread holds a second set of accumulators, inputs or results."""
    matrices = traits.tensors[len(traits.operands) :][: traits.inputs + traits.outputs]
    return (
        bool(traits.step_depth or traits.has_quantized_output)
        or sum(matrix.row_varies and matrix.column_varies for matrix in matrices) > 1
    )


def _tile(row: TileConfig, swap: bool, traits: GemmTraits, gpu: Gpu) -> tuple[int, int, int]:
    m, n, k = row.tile
    sides = [n, m] if swap else [m, n]
    if _is_heavy(traits) and m * n > 128 * 128:
        sides = [128, 128]
    if len(traits.step_operands) == 3:
        sides[traits.operands[2].side] //= 2
    if traits.dtype in ("ocp", "fnuz", "mx", "int8"):
        k *= 2
    least = least_tile(traits, gpu, swap)
    return max(sides[0], least[0]), max(sides[1], least[1]), max(min(k, traits.step_depth or k), least[2])


def _reductions(row: TileConfig, traits: GemmTraits, asked: Schedule) -> tuple[str | None, ...]:
    if asked.reduction:
        return (asked.reduction,)
    if asked.distribution == "stream_k":
        return ("tree",)
    one_launch = traits.grouping or traits.has_quantized_output
    if asked.split_k:
        return (None,) if asked.split_k == 1 else ("last_arrival",) if one_launch else ("buffers", "last_arrival")
    return tuple(way for way in row.sharing if way != "buffers" or not one_launch)


def _fitted(config: KernelConfig, asked: Schedule, gpu: Gpu) -> KernelConfig:
    """Drops stages, and then makes the tile shallower, until the config fits in shared memory."""
    # Triton 3.8 takes a CDNA4 loop of four stages and two products for attention's, and fails on FP8 and MX operands.
    if gpu.architecture == "gfx950" and config.products == 2 and config.traits.dtype in ("ocp", "mx"):
        if asked.stages == 4:
            raise ScheduleError(
                f"the Triton back end cannot honour stages=4 for these products on the {gpu.name}; use 3"
            )
        config = replace(config, stages=asked.stages or min(config.stages, 3))
    while config.shared_bytes > gpu.shared_bytes:
        m, n, k = config.tile
        if config.stages > 3 and not asked.stages:
            config = replace(config, stages=config.stages - 1)
        elif not asked.tile and k > max(32, least_tile(config.traits, gpu, config.swap)[2]):
            config = replace(config, tile=(m, n, k // 2))
        elif config.stages > 1 and not asked.stages:
            config = replace(config, stages=config.stages - 1)
        else:
            break
    check_tile(config, gpu)
    return config
