"""Divides an SM's registers among a block's producer and consumers, and says how many blocks then fit."""

from typing import NamedTuple

from gemmsmith.backends.hopper.planning.fp32 import converted_bytes, is_tf32_as_loaded
from gemmsmith.backends.hopper.planning.geometry import MOST_CONSUMERS, WARP, WARPGROUP, WGMMA_M, oriented
from gemmsmith.backends.hopper.planning.quantized import UNSCALED_LOOPS
from gemmsmith.backends.hopper.planning.shared_memory import SharedMemory, half_of_an_sm
from gemmsmith.backends.hopper.planning.traits import GemmTraits, promoted_depth
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, Schedule, ScheduleError

_FRAGMENT_REGISTERS = {"mixed_input": 32, "split": 32, "tf32": 16, "ieee": 16}
_QUANTIZING_REGISTERS, _TREE_REGISTERS = 32, 8
_CHUNKS_TO_SCATTER = 2  # The sum, and what is being loaded of the other ranks'.
_SPARE_REGISTERS, _COMFORTABLE_REGISTERS = 32, 56  # Further ones: the least, and enough never to spill.


class Threads(NamedTuple):
    total: int
    blocks_per_sm: int
    consumer_registers: int
    producer_registers: int  # What the producer keeps of the registers that it gives up; 0 if it gives up none.


def held_registers(warp_tile: tuple[int, int], traits: GemmTraits) -> int:
    """Counts what a consumer holds through the main loop: accumulators, any to be promoted, and decoded values."""
    promotes = bool(promoted_depth(traits.operands[1], traits.staged_scales(0)))
    accumulators = traits.products * warp_tile[0] * warp_tile[1] // WARPGROUP
    accumulators *= 2 if traits.main_loop in ("split", "ieee") else 1
    fragments = _FRAGMENT_REGISTERS.get(traits.main_loop or "", 0)
    if traits.main_loop in ("tf32", "ieee"):  # These hold all their rows at once.
        is_held = not is_tf32_as_loaded(traits.main_loop, traits.operands[0])
        fragments *= traits.products * warp_tile[0] // WGMMA_M * is_held
    return accumulators + promotes * warp_tile[1] // 2 + fragments


def _register_limit(threads: int, blocks_per_sm: int = 1) -> int:
    """Each quarter of an SM has 512 registers for each lane, and takes whole warps."""
    warps = -(-threads // WARP * blocks_per_sm // 4)
    return min(255, 512 // warps // 8 * 8)


def _producer_registers(accumulators: int, traits: GemmTraits, consumers: int, shared: SharedMemory) -> int:
    """Counts the registers that a producer warpgroup keeps when it gives the rest to the consumers."""
    operands = shared.tensors[:2]
    if any(operand.access != "tma" for operand in operands):
        if consumers > 2 or (accumulators > 184 and traits.main_loop == "fp8"):
            return 56
        if {operand.access for operand in operands} == {"gathered", "tma"} and len(traits.inputs + traits.outputs) > 4:
            return 56  # The gradient of a gate needs the rest.
        by_registers = any(operand.vector_bytes < 4 for operand in operands)
        plenty = 120 if traits.grouping == "list" else 136  # A list's kernels spill at 136.
        return plenty if by_registers and accumulators <= 128 else 72
    if all(traits.scales) and traits.main_loop == "mixed_input" and consumers == MOST_CONSUMERS:
        return 64
    if any(traits.scales) and consumers == 2 and accumulators <= 160:
        return 56
    return 24 if accumulators > 192 and traits.main_loop in UNSCALED_LOOPS else 40 if consumers == 2 else 32


def _converter_registers(tile: tuple[int, int, int], traits: GemmTraits, shared: SharedMemory) -> int:
    """Counts the registers of a producer that holds all of a stage's b as it converts it, or returns 0."""
    if not converted_bytes(traits.main_loop, shared.tensors[1]):
        return 0
    is_plain = all(operand.access == "tma" for operand in shared.tensors[:2]) and not traits.grouping
    return -(-tile[1] * tile[2] // (8 * WARPGROUP)) * 8 + (40 + 8 * (tile[1].bit_count() > 2) if is_plain else 72)


def threads_of(
    tile: tuple[int, int, int], warp_tile: tuple[int, int], traits: GemmTraits, consumers: int, shared: SharedMemory,
    asked: Schedule, gpu: Gpu,
) -> Threads:  # fmt: skip
    accumulators, products = held_registers(warp_tile, traits), traits.products
    converting = _converter_registers(tile, traits, shared)
    by_threads = converting or any(operand.access != "tma" for operand in shared.tensors[:2])
    producers = 0 if asked.pipeline == "unspecialized" else WARPGROUP if by_threads else WARP
    count = consumers * WARPGROUP + producers
    chunks_held = products * (asked.reduction in ON_CHIP_REDUCTIONS) + len(shared.tensors) - products - 2
    chunks_held += _CHUNKS_TO_SCATTER * traits.scatters
    wanted = accumulators + _COMFORTABLE_REGISTERS + chunks_held * shared.chunk_n // 2
    wanted += _QUANTIZING_REGISTERS * bool(traits.bundled_outputs) + _TREE_REGISTERS * (asked.reduction == "tree")

    if shared.bytes <= half_of_an_sm(gpu) and max(wanted, converting) <= _register_limit(count, 2):
        return Threads(count, 2, _register_limit(count, 2), 0)
    threads = Threads(count, 1, _register_limit(count), 0)
    if converting > threads.consumer_registers:
        raise ScheduleError(
            f"tile={asked.tile} needs {converting} registers for each thread that converts an operand and can have "
            f"{threads.consumer_registers}; use a smaller tile"
        )
    if producers and consumers > 1 and wanted > threads.consumer_registers:
        count = (consumers + 1) * WARPGROUP
        kept = converting or _producer_registers(accumulators, traits, consumers, shared)
        pool = _register_limit(count) * (consumers + 1)
        threads = Threads(count, 1, (pool - kept) // consumers // 8 * 8, kept)
    if accumulators + _SPARE_REGISTERS > threads.consumer_registers:
        raise ScheduleError(
            f"tile={asked.tile} with warp_tile={oriented(warp_tile, asked.swap)} and pipeline={asked.pipeline!r} needs "
            f"{accumulators + _SPARE_REGISTERS} registers for each thread and can have {threads.consumer_registers}; "
            "use a smaller tile"
        )
    # The assembler fits each wgmma into the registers that the block starts with.
    widest = (_register_limit(threads.total) - _SPARE_REGISTERS) * 2
    if warp_tile[1] > widest:
        raise ScheduleError(
            f"tile={asked.tile} needs {consumers} consumer warpgroups, whose registers allow a warp_tile "
            f"at most {widest} wide; use a smaller tile"
        )
    return threads
