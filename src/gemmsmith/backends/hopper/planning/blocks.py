"""Completes a tile into the blocks that are worth weighing: with which ring, which store, and room for what cluster."""

from functools import lru_cache
from typing import NamedTuple

from gemmsmith.backends.hopper.planning.axes import Axes, Sharing, Tile
from gemmsmith.backends.hopper.planning.completion import complete_config, most_sharers
from gemmsmith.backends.hopper.planning.config import KernelConfig
from gemmsmith.backends.hopper.planning.geometry import MOST_CONSUMERS, WARPGROUP, oriented
from gemmsmith.backends.hopper.planning.quantized import SCALED_K, UNSCALED_LOOPS
from gemmsmith.backends.hopper.planning.registers import held_registers
from gemmsmith.backends.hopper.planning.shared_memory import half_of_an_sm
from gemmsmith.backends.hopper.planning.traits import GemmTraits
from gemmsmith.formats.table import E2M1
from gemmsmith.planning.schedule import SECOND_KERNEL_REDUCTIONS, STREAM_REDUCTIONS, ScheduleError, overlaid

_DIRECT_COLUMNS = 32  # So few are stored sooner than they are staged.
_SHALLOWEST_RING = 3


class Block(NamedTuple):
    """A tile with its ring. `config` has it in the plainest cluster, with the sharing that it was completed for."""

    tile: Tile
    stages: int | None  # None for as many as fit.
    config: KernelConfig
    largest_cluster: tuple[int, int]
    is_cramped: bool  # Then it is weighed only if all are.


def config_of(axes: Axes, tile: Tile, stages: int | None, cluster: tuple[int, int], sharing: Sharing) -> KernelConfig:
    """Completes a tile into a config, or raises if it cannot run."""
    asked, traits = axes.asked, axes.both_traits[tile.swap]
    direct = oriented(tile.sides, tile.swap)[1] <= _DIRECT_COLUMNS or sharing.reduction in SECOND_KERNEL_REDUCTIONS
    store = asked.store or ("direct" if direct and not asked.tile and not traits.bundled_outputs else None)
    schedule = overlaid(
        asked, tile=tile.sides, swap=tile.swap, pipeline=tile.pipeline, load=tile.load, stages=stages, store=store,
        cluster=cluster, reduction=sharing.reduction, on_chip_splits=sharing.on_chip_splits,
    )  # fmt: skip
    return complete_config(traits, schedule, axes.gpu)


class Blocks:
    """The blocks of one space, each completed when it is first needed."""

    def __init__(self, axes: Axes) -> None:
        self._axes, self._cluster = axes, axes.clusters()[0]
        self._completed: dict[tuple[Tile, Sharing], list[Block]] = {}

    def of(self, tile: Tile, sharing: Sharing) -> list[Block]:
        if (blocks := self._completed.get((tile, sharing))) is None:
            try:
                blocks = self.completed(tile, sharing)
            except ScheduleError:
                blocks = []
            self._completed[tile, sharing] = blocks
        return blocks

    def completed(self, tile: Tile, sharing: Sharing) -> list[Block]:
        """Returns the tile with its deepest ring, and with any shorter one that pays. Raises if it cannot run."""
        asked = self._axes.asked
        deepest = self._block(tile, asked.stages, sharing)
        config = deepest.config
        shared, decodes = config.shared, config.main_loop == "mixed_input"
        if asked.stages or asked.tile or asked.prefetch_gap or sharing.reduction == "local":
            return [deepest]
        # The widest tiles that decode fit only two stages, and are still the quickest.
        ahead = shared.stages - config.prefetch_gap * (config.main_loop in UNSCALED_LOOPS)
        if ahead < _SHALLOWEST_RING - (decodes and tile.sides[2] == SCALED_K):
            return [deepest._replace(is_cramped=True)]
        if (
            config.main_loop == "fp8"
            and shared.stages == _SHALLOWEST_RING + 1
            and shared.staging_buffers < config.chunks
        ):
            return [deepest, self._block(tile, _SHALLOWEST_RING, sharing)]  # Its stores then overlap the next tile.
        half = shared._replace(staging_buffers=1).most_stages(half_of_an_sm(self._axes.gpu))
        # A deep ring delays its first stage, which a main loop that decodes never makes up for.
        stages = max(half, _SHALLOWEST_RING) if decodes else half
        if not _SHALLOWEST_RING <= stages < shared.stages:
            return [deepest]
        shallow = self._block(tile, stages, sharing)
        return [deepest, shallow] if decodes or shallow.config.threads.blocks_per_sm == 2 else [deepest]

    def _block(self, tile: Tile, stages: int | None, sharing: Sharing) -> Block:
        config = config_of(self._axes, tile, stages, self._cluster, sharing)
        a, b = (most_sharers(config.tensors[side], config.tile[side], config.tile[2]) for side in (0, 1))
        return Block(
            tile, stages, config, oriented((b, a), tile.swap), is_cramped(config, self._axes.both_traits[tile.swap])
        )


@lru_cache(maxsize=256)
def blocks_of(axes: Axes) -> Blocks:
    return Blocks(axes)


def is_cramped(config: KernelConfig, traits: GemmTraits) -> bool:
    """Says whether a block would spill registers, or has too short a ring beside a quantised result."""
    (m, _, _), (warp_m, warp_n), tensors = config.tile, config.warp_tile, traits.inputs + traits.outputs
    accumulators = config.products * warp_m * warp_n // WARPGROUP + warp_n // 2 * (config.main_loop == "fp8")
    if accumulators > 192 and sum(tensor.dtype.itemsize for tensor in tensors) > 8:
        return True
    if accumulators > 160 and any(output.partial for output in traits.outputs) and len(traits.outputs) > 2:
        return True
    if accumulators > 144 and sum(tensor.access == "tma" for tensor in tensors) > 3:
        return True  # As in a gate's gradient, which then takes half as long again.
    if accumulators > 128 and any(tensor.access in ("direct", "threads") for tensor in tensors):
        return True
    if config.grouping and config.store == "direct" and warp_n >= _DIRECT_COLUMNS and len(tensors) > 4:
        return True  # As in the gradient of experts' gate.
    if m == 192 and accumulators >= 96 and any(operand.access == "dequantized" for operand in traits.operands):
        return True
    by_registers = any(operand.access == "threads" and operand.vector_bytes < 4 for operand in config.tensors[:2])
    if by_registers and 0 < config.threads.producer_registers < 120:
        return True  # With few loads in flight, a list took over three times as long.
    spare = config.threads.consumer_registers - held_registers(config.warp_tile, traits)
    if traits.scatters and spare < 64 + config.shared.chunk_n // 2 * (1 + len(traits.inputs) // 2):
        return True
    if config.grouping and config.reduction in STREAM_REDUCTIONS and spare < 80:
        return True  # A group's ranges and Stream-K's state both stay in registers.
    is_fp8_by_mxfp4 = traits.operands[0].dtype == E2M1 and traits.operands[1].dtype.itemsize == 1
    if is_fp8_by_mxfp4 and (config.reduction == "cluster" or config.grouping) and spare < 96:
        return True  # It has two ways to decode, which keep many masks.
    if all(config.scales) and config.main_loop == "mixed_input" and config.consumers in (2, 3):
        wanted = 40 if config.consumers == 3 else 88 if config.reduction == "tree" else 64
        return spare < wanted and config.threads.producer_registers > 0
    if config.main_loop in ("split", "ieee") and not traits.bundled_outputs:
        extras = bool(traits.inputs) + (config.reduction in STREAM_REDUCTIONS) + (config.load == "threads")
        return spare < 48 + 8 * extras + 16 * bool(config.grouping)
    if traits.heads:
        return spare < 96
    if not traits.bundled_outputs:
        gated_tree = config.reduction == "tree" and config.products == 2 and config.main_loop == "fp8"
        return spare < (72 if gated_tree else 40 if config.consumers == MOST_CONSUMERS else 0)
    wanted = {"fp8": 32, "mixed_input": 72 if warp_m > 64 else 56}.get(config.main_loop, 64)
    return spare < wanted or config.shared.stages < _SHALLOWEST_RING
