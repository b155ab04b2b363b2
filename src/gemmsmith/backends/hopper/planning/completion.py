"""Completes a schedule into a `KernelConfig`, or says which of its fields no kernel can keep."""

from gemmsmith.backends.hopper.planning.config import KernelConfig
from gemmsmith.backends.hopper.planning.fp32 import FP32_K, IEEE_K, converted_bytes, is_tf32_as_loaded
from gemmsmith.backends.hopper.planning.geometry import (
    LONGEST_SIDE,
    MOST_CLUSTER_BLOCKS,
    MOST_CONSUMERS,
    WGMMA_K,
    WGMMA_M,
    oriented,
)
from gemmsmith.backends.hopper.planning.quantized import ADAPTER_K, CODED_LOOPS, SCALED_K, UNSCALED_LOOPS
from gemmsmith.backends.hopper.planning.registers import held_registers, threads_of
from gemmsmith.backends.hopper.planning.shared_memory import (
    SharedMemory,
    crew_of,
    fit_shared_memory,
)
from gemmsmith.backends.hopper.planning.traits import (
    GemmTraits,
    TensorTraits,
    is_turned,
    promoted_depth,
    stored_length,
)
from gemmsmith.ir.layout import VECTOR_BYTES
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.schedule import SECOND_KERNEL_REDUCTIONS, Schedule, ScheduleError

_MOST_HELD_REGISTERS, _MOST_HELD_WITH_MIXED_INPUT = 192, 160  # By a warpgroup that then quantises.


def complete_config(traits: GemmTraits, asked: Schedule, gpu: Gpu) -> KernelConfig:
    """Completes a schedule that has `tile`, `swap`, `pipeline` and `cluster`. Raises if it cannot run."""
    assert asked.tile and asked.pipeline and asked.cluster
    tile = (*oriented(asked.tile, asked.swap), asked.tile[2])
    cluster = oriented(asked.cluster, asked.swap)
    splits = asked.on_chip_splits or 1
    teams = 2 if asked.pipeline == "pingpong" else splits if asked.reduction == "local" else 1
    if traits.main_loop is None:
        raise ScheduleError(f"swap={asked.swap} would make an operand that must be decoded wgmma's second")
    _check_tile(tile, IEEE_K if traits.main_loop == "ieee" else WGMMA_K, asked)
    if traits.main_loop in CODED_LOOPS:
        _check_quantized(asked)
        if traits.grouping == "k" and tile[2] != SCALED_K:
            raise ScheduleError(f"tile={asked.tile} must be {SCALED_K} deep, or it would read the next group's codes")
    _check_cluster(asked)
    warp_tile = _warp_tile(tile, teams, traits, asked)
    if traits.main_loop == "int8" and warp_tile[1] > 32 and warp_tile[1] % 16:
        raise ScheduleError(f"tile={asked.tile} needs a wgmma {warp_tile[1]} wide; past 32, int8 has multiples of 16")
    _check_quantized_outputs(tile, warp_tile, traits, asked)
    consumers = teams * tile[0] * tile[1] // (warp_tile[0] * warp_tile[1])
    if consumers > MOST_CONSUMERS:
        raise ScheduleError(
            f"tile={asked.tile} in warp tiles of {oriented(warp_tile, asked.swap)}, for {teams} team(s), needs "
            f"{consumers} consumer warpgroups and a block has at most {MOST_CONSUMERS}; use a larger warp_tile"
        )
    if traits.segments > 1 and asked.load == "threads":
        raise ScheduleError("load='threads' cannot load segments")
    operands, padded = _operands(traits, tile, warp_tile, cluster, asked)
    if traits.exchange:
        _check_exchange(traits, padded, asked)
    if traits.precision:
        _check_fp32(traits.precision, operands, asked, gpu)
    adapter_operands: tuple[TensorTraits, ...] = ()
    if traits.adapters:
        plain = traits._replace(operands=traits.adapters[0])
        adapter_operands, _ = _operands(plain, (*tile[:2], ADAPTER_K), warp_tile, cluster, asked)
    shared = fit_shared_memory(traits, operands, tile, warp_tile, consumers, asked, gpu)
    crowded = len(traits.output_scales) > 1 or shared.crew > 1
    if crowded and shared.stages == 1 and not asked.stages:  # A second pass costs less.
        raise ScheduleError(f"tile={asked.tile} leaves room for only one stage beside the quantised results")
    gap = asked.prefetch_gap
    if gap is None:
        gap = int(_gap_pays(traits, warp_tile, shared, asked))
    threads = threads_of(tile, warp_tile, traits, consumers, shared, asked, gpu)
    order = (asked.memory_order or "relaxed") if asked.reduction == "atomic" else None
    update = (asked.tensormap_update or "shared") if traits.grouping == "list" else None
    return KernelConfig(
        bool(asked.swap), tile, warp_tile, asked.pipeline, gap, cluster, asked.reduction, order, splits, padded,
        traits.batch_rank, traits.dual_side, traits.grouping, update, traits.main_loop, traits.scales,
        traits.output_scales, consumers, threads, shared, traits.segment_axis, traits.segments, traits.heads,
        len(traits.adapters), adapter_operands, traits.exchange,
    )  # fmt: skip


def _gap_pays(traits: GemmTraits, warp_tile: tuple[int, int], shared: SharedMemory, asked: Schedule) -> bool:
    """Says whether to leave wgmmas in flight. That holds a stage longer, so with codes the loads must be well ahead."""
    stages = shared.stages
    if traits.precision and not is_tf32_as_loaded(traits.precision, shared.tensors[0]):
        return False
    if traits.main_loop in UNSCALED_LOOPS:
        return stages > 1 and not (traits.main_loop == "int8" and asked.reduction == "local")
    if stages < 3 or asked.reduction == "local":
        return False
    if traits.main_loop == "fp8":
        return traits.products * warp_tile[0] > WGMMA_M and warp_tile[1] > 64
    if promoted_depth(traits.operands[1], traits.scales[0]):
        return True  # The last group is promoted while the next stage is decoded.
    return warp_tile[1] < 160  # Wider wgmmas hide the decoding as it is.


def _check_tile(tile: tuple[int, int, int], least_k: int, asked: Schedule) -> None:
    for size, multiple, axis in zip(tile, (WGMMA_M, 8, least_k), "nmk" if asked.swap else "mnk", strict=True):
        if size % multiple or size > LONGEST_SIDE:
            raise ScheduleError(
                f"tile={asked.tile} with swap={asked.swap} needs its {axis} to be a multiple of {multiple}, "
                f"up to {LONGEST_SIDE}"
            )


def _check_quantized(asked: Schedule) -> None:
    assert asked.tile
    if asked.tile[2] % SCALED_K:
        raise ScheduleError(f"tile={asked.tile} needs its k to be a multiple of {SCALED_K} with a quantised operand")
    if (asked.prefetch_gap or 0) > (asked.reduction != "local"):
        raise ScheduleError("prefetch_gap must be 0 or 1 with a quantised operand, and 0 with reduction='local'")
    if asked.load == "threads":
        raise ScheduleError("load='threads' is for 16-bit operands, and cannot be used with a quantised one")


def _check_fp32(precision: str, operands: tuple[TensorTraits, TensorTraits], asked: Schedule, gpu: Gpu) -> None:
    assert asked.tile
    if precision == "ieee" and not gpu.has_quick_fp64:
        raise ScheduleError(f"precision='ieee' needs fp64, at which the {gpu.name} is slow; use backend='triton'")
    if precision != "ieee" and asked.tile[2] % FP32_K:
        raise ScheduleError(f"tile={asked.tile} needs its k to be a multiple of {FP32_K} with precision={precision!r}")
    if asked.prefetch_gap and not is_tf32_as_loaded(precision, operands[0]):
        raise ScheduleError("prefetch_gap must be 0 where an fp32 operand passes through registers")
    if asked.pipeline == "unspecialized" and converted_bytes(precision, operands[1]):
        raise ScheduleError(f"precision={precision!r} needs a producer to convert an operand; use another pipeline")


def _check_exchange(traits: GemmTraits, padded: tuple[bool, bool], asked: Schedule) -> None:
    if traits.scatters and asked.reduction:
        raise ScheduleError(f"a scatter in the kernel cannot split K, as reduction={asked.reduction!r} does")
    if asked.reduction in SECOND_KERNEL_REDUCTIONS:  # In a shared hardware queue, that would hold back the moves.
        raise ScheduleError(f"a gather in the kernel cannot have the second kernel of reduction={asked.reduction!r}")
    if not traits.scatters and padded[bool(asked.swap)]:
        raise ScheduleError("rows that are still arriving cannot first be copied; use load='threads'")


def _check_quantized_outputs(
    tile: tuple[int, int, int], warp_tile: tuple[int, int], traits: GemmTraits, asked: Schedule
) -> None:
    crew = crew_of(traits, warp_tile)
    sides = *tile[:2], crew * warp_tile[0], warp_tile[1]
    if any(side % block for side, block in zip(sides, traits.output_block * 2, strict=True)):
        raise ScheduleError(f"tile={asked.tile} must be in warp tiles that hold whole blocks of the quantised result")
    if crew > 1 and asked.reduction in SECOND_KERNEL_REDUCTIONS:
        raise ScheduleError(
            f"the second kernel of reduction={asked.reduction!r} has one warpgroup, and a block of the quantised "
            "result needs two; use reduction='last_arrival'"
        )


def _check_cluster(asked: Schedule) -> None:
    assert asked.cluster
    if not set(asked.cluster) <= {1, 2, 4} or asked.cluster == (4, 4):
        raise ScheduleError(
            f"cluster={asked.cluster} must have sides of 1, 2 or 4, and at most {MOST_CLUSTER_BLOCKS} blocks"
        )
    blocks = asked.cluster[0] * asked.cluster[1] * (asked.on_chip_splits or 1)
    if asked.reduction == "cluster" and blocks > MOST_CLUSTER_BLOCKS:
        raise ScheduleError(
            f"cluster={asked.cluster} with on_chip_splits={asked.on_chip_splits} needs {blocks} blocks "
            f"and a cluster has at most {MOST_CLUSTER_BLOCKS}"
        )
    if asked.reduction == "local" and asked.pipeline == "pingpong":
        raise ScheduleError("reduction='local' needs all warpgroups on one tile, so pipeline cannot be 'pingpong'")


def _warp_tile(tile: tuple[int, int, int], teams: int, traits: GemmTraits, asked: Schedule) -> tuple[int, int]:
    m, n, _ = tile
    if asked.warp_tile:
        warp_m, warp_n = oriented(asked.warp_tile, asked.swap)
        if warp_m % WGMMA_M or warp_n % 8 or m % warp_m or n % warp_n:
            raise ScheduleError(
                f"warp_tile={asked.warp_tile} must divide tile={asked.tile}, in multiples of "
                f"{oriented((WGMMA_M, 8), asked.swap)}"
            )
        return warp_m, warp_n
    if teams > 1:
        return m, n
    if traits.main_loop == "fp8" and (m, n) == (2 * WGMMA_M, LONGEST_SIDE):  # Too wide to promote, so it is cut across.
        return m, n // 2
    latency_bound = traits.main_loop == "mixed_input" and n <= 64  # Then more warpgroups are better than fuller ones.
    least = WGMMA_M if _wants_a_crew(n, traits, asked) else traits.output_block[0]
    return max(least, 2 * WGMMA_M if m == LONGEST_SIDE and not latency_bound else WGMMA_M), n


def _wants_a_crew(n: int, traits: GemmTraits, asked: Schedule) -> bool:
    """Says whether a block of the quantised results is too much for one warpgroup to hold, or to quantise again."""
    if asked.reduction in SECOND_KERNEL_REDUCTIONS:
        return False
    if len(traits.output_scales) > 1 or (traits.heads and traits.main_loop == "mixed_input"):
        return True
    if traits.main_loop == "mixed_input":  # Its `swap` is fixed, so a tile that is too wide has no other way round.
        return held_registers((traits.output_block[0], n), traits) > _MOST_HELD_WITH_MIXED_INPUT
    return held_registers(traits.output_block, traits) > _MOST_HELD_REGISTERS


def _operands(
    traits: GemmTraits,
    tile: tuple[int, int, int],
    warp_tile: tuple[int, int],
    cluster: tuple[int, int],
    asked: Schedule,
) -> tuple[tuple[TensorTraits, TensorTraits], tuple[bool, bool]]:
    # Asked for threads, we use them for what TMA cannot address, or for everything if there is no such operand.
    all_addressable = all(operand.access != "threads" for operand in traits.operands)
    operands, padded = [], []
    sides = zip(traits.operands, (("m", "k"), ("n", "k")), tile, warp_tile, reversed(cluster), strict=False)
    for operand, axes, rows, warp_rows, sharers in sides:
        by_threads = asked.load == "threads" and (all_addressable or operand.access != "tma")
        copied = operand.access == "threads" and not by_threads
        if operand.access not in ("gathered", "dequantized"):
            access, vector_bytes = ("threads", operand.vector_bytes) if by_threads else ("tma", VECTOR_BYTES)
            operand = operand._replace(access=access, vector_bytes=vector_bytes)
        if copied and traits.grouping == "list":
            raise ScheduleError("load='tma' needs every address and stride of a list to be a multiple of 16 bytes")
        # The copy has a line for each index of a ragged axis, and is K-major for a main loop of codes.
        if copied and (traits.grouping in axes or traits.main_loop in CODED_LOOPS):
            operand = operand._replace(row_major=traits.grouping != "k")
        if operand.access != "tma" and sharers > 1:
            reason = "load='threads'" if by_threads else f"a load of {operand.access} rows"
            raise ScheduleError(f"cluster={asked.cluster} multicasts an operand, which {reason} cannot do")
        if is_turned(operand):
            if rows % SCALED_K:
                raise ScheduleError(f"tile={asked.tile} must be in multiples of {SCALED_K} along blocks that cross K")
            rows = warp_rows = rows // 2  # No wgmma reads them, so a line is the whole tile's.
        line_bytes = operand.dtype.itemsize * (stored_length(operand, tile[2]) if operand.row_major else warp_rows)
        span = _span(line_bytes)
        if not operand.row_major and operand.access == "tma" and warp_rows == rows:
            span = _covering_span(line_bytes)
        if not operand.row_major and warp_rows < rows and max(2, operand.dtype.itemsize) * warp_rows % span:
            raise ScheduleError(f"warp_tile={asked.warp_tile} must be in multiples of 16 for this operand layout")
        operand = operand._replace(span=span)
        if sharers > most_sharers(operand, rows, tile[2]):
            raise ScheduleError(f"cluster={asked.cluster} cannot share out tile={asked.tile} on 128-byte boundaries")
        if operand.access == "dequantized" and (tile[2] if operand.row_major else rows) % 32:
            raise ScheduleError(
                f"tile={asked.tile} must be in multiples of 32 along the blocks of a dequantised operand"
            )
        padded.append(copied)
        operands.append(operand)
    return (operands[0], operands[1]), (padded[0], padded[1])


def most_sharers(operand: TensorTraits, rows: int, k: int) -> int:
    """Counts the blocks that can each load a part of an operand's stage for all of them."""
    lines = rows if operand.row_major else k
    return next(
        count
        for count in (4, 2, 1)
        if count == 1 or (operand.access == "tma" and lines // count * operand.span % 128 == 0)
    )


def _span(line_bytes: int) -> int:
    """Returns the widest swizzle that cuts a line evenly. The narrowest pads it."""
    return next((span for span in (128, 64) if line_bytes % span == 0), 32)


def _covering_span(line_bytes: int) -> int:
    """Returns the narrowest swizzle that covers a line, since TMA's time goes by lines more than by bytes."""
    return next((span for span in (32, 64) if line_bytes <= span), 128)
