"""The kernel configs that the planner weighs: a short table of tiles, overlaid with what the user asked for."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import product
from typing import Any

from gemmsmith.backends.hopper.planning.config import (
    MOST_CLUSTER_BLOCKS,
    MOST_CONSUMERS,
    KernelConfig,
    complete_config,
    held_registers,
    oriented,
)
from gemmsmith.backends.hopper.planning.quantized import SCALED_K
from gemmsmith.backends.hopper.planning.tables import TileConfig, table_for
from gemmsmith.backends.hopper.planning.traits import GemmTraits
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, STREAM_REDUCTIONS, Schedule, ScheduleError


def candidate_configs(
    both_traits: tuple[GemmTraits, GemmTraits], asked: Schedule, gpu: Gpu, in_order: bool
) -> tuple[KernelConfig, ...]:
    """Lists the configs that keep all of `asked`, given the traits without and with `swap`. Raises if there is none.

    With `in_order`, a split of K is summed by any reduction that adds the splits one after another.
    """
    configs: dict[KernelConfig, None] = {}
    errors = []
    for schedule in dict.fromkeys(_schedules(both_traits, asked, in_order)):
        try:
            configs[complete_config(both_traits[bool(schedule.swap)], schedule, gpu)] = None
        except ScheduleError as error:
            errors.append(error.with_traceback(None))  # Its frames would keep the caller's tensors alive.
    if not configs:
        raise errors[0]  # From the plainest config, so it speaks of what the user set.
    roomy = [config for config in configs if not _is_cramped(config, both_traits[config.swap])]
    return tuple(roomy or configs)


def _is_cramped(config: KernelConfig, traits: GemmTraits) -> bool:
    """A tile that has grown to hold a quantised result's blocks may leave too short a ring, or too few registers."""
    if not config.output_scales:
        return False
    spare = (
        72
        if config.main_loop == "mixed_input" and config.warp_tile[0] > 64
        else 32
        if config.main_loop == "fp8"
        else 56
    )
    return (
        config.shared.stages < 3 or held_registers(config.warp_tile, traits) + spare > config.threads.consumer_registers
    )


def _schedules(both_traits: tuple[GemmTraits, GemmTraits], asked: Schedule, in_order: bool) -> Iterator[Schedule]:
    addressable = all(operand.access != "threads" for operand in both_traits[0].operands)
    loads = (
        [asked.load]
        if asked.load
        else ["tma"]
        if addressable or both_traits[0].main_loop != "plain"
        else ["tma", "threads"]
    )
    given = asdict(asked)
    for row, swap, load in product(table_for(both_traits), _swaps(asked, both_traits), loads):
        if not asked.tile and _would_spill(row, both_traits[swap]):
            continue
        fields: dict[str, Any] = given | {
            "tile": asked.tile or _tile(row, swap, both_traits[swap], asked),
            "swap": swap,
            "pipeline": asked.pipeline or row.pipeline,
            "cluster": asked.cluster or oriented(row.cluster, swap),
            "stages": asked.stages or (None if asked.tile or asked.prefetch_gap else row.stages),
            "load": load,
            "store": asked.store or (None if asked.tile or both_traits[0].output_scales else row.store),
        }
        for reduction, on_chip_splits in _sharings(row, asked, in_order):
            fields.update(reduction=reduction, on_chip_splits=on_chip_splits)
            yield Schedule(**fields)


def _would_spill(row: TileConfig, traits: GemmTraits) -> bool:
    """The largest warp tiles leave no registers for many tensors, or for any that threads must address."""
    m, n, _ = row.tile
    accumulators = n // 2 * (m // 64 if row.pipeline == "pingpong" else 2 if m == 256 else 1)
    accumulators += n // 2 * (traits.main_loop == "fp8")
    tensors = traits.inputs + traits.outputs
    crowded = accumulators > 192 and sum(tensor.dtype.itemsize for tensor in tensors) > 8
    crowded |= m == 192 and accumulators >= 96 and any(operand.access == "dequantized" for operand in traits.operands)
    return crowded or (accumulators > 128 and any(tensor.access in ("direct", "threads") for tensor in tensors))


def _swaps(asked: Schedule, both_traits: tuple[GemmTraits, GemmTraits]) -> tuple[bool, ...]:
    if asked.swap is not None:
        return (asked.swap,)
    if not all(traits.main_loop for traits in both_traits):
        return (both_traits[0].main_loop is None,)
    sides = asked.tile or asked.warp_tile
    return (True, False) if sides and sides[0] % 64 and not sides[1] % 64 else (False, True)


def _tile(row: TileConfig, swap: bool, traits: GemmTraits, asked: Schedule) -> tuple[int, int, int]:
    (m, n, _), dual_side = row.tile, traits.dual_side
    # Two products share the tile between them, where it is wide enough.
    m, n = m // 2 if dual_side == 0 and m >= 128 else m, n // 2 if dual_side == 1 and n >= 32 else n
    m, n = oriented([-(-side // block) * block for side, block in zip((m, n), traits.output_block, strict=True)], swap)
    if asked.warp_tile:
        m, n = (max(1, side // warp) * warp for side, warp in zip((m, n), asked.warp_tile, strict=True))
    # A ring that the user wants deep must have shallow stages.
    return m, n, row.tile[2] if (asked.stages or 0) <= 8 else 32 if traits.main_loop == "plain" else SCALED_K


def _sharings(row: TileConfig, asked: Schedule, in_order: bool) -> Iterator[tuple[str | None, int | None]]:
    """Yields the ways to share K, each a reduction with its on-chip splits."""
    splits, reduction = asked.split_k, asked.reduction
    if reduction in ON_CHIP_REDUCTIONS:
        if asked.on_chip_splits or splits:
            yield reduction, asked.on_chip_splits or _on_chip_splits(splits or 1, reduction, asked)
        else:
            yield from ((reduction, count) for count in (2, 4, 8))
    elif reduction:
        yield reduction, None
    elif asked.distribution == "stream_k":
        yield from ((name, None) for name in STREAM_REDUCTIONS)
    elif splits and splits > 1:
        yield from (("last_arrival", None), ("serial", None))
        on_chip = _on_chip_splits(splits, "cluster", asked)
        if asked.distribution != "persistent" and (on_chip == splits or not in_order):
            yield "cluster", on_chip
    else:
        for way in row.sharing:
            if way == 1:
                yield None, None
            elif way == "local":
                # Its teams each hold a stage, so it is only for the row's own deep ring.
                if not (splits or asked.tile or asked.stages) and asked.distribution != "persistent":
                    yield "local", MOST_CONSUMERS
            elif isinstance(way, str):
                if not (asked.distribution or in_order) if way in STREAM_REDUCTIONS else not splits:
                    yield way, None
            elif not splits and asked.distribution != "persistent":
                yield "cluster", way


def _on_chip_splits(splits: int, reduction: str | None, asked: Schedule) -> int:
    """Spreads the splits evenly over as few workers as can hold them. The count depends on nothing but `asked`."""
    if reduction == "cluster":
        cluster = asked.cluster or (1, 1)
        most = MOST_CLUSTER_BLOCKS // (cluster[0] * cluster[1])
    elif asked.tile:
        tile, warp_tile = asked.tile, asked.warp_tile or asked.tile
        team = tile[0] * tile[1] // (warp_tile[0] * warp_tile[1])
        most = MOST_CONSUMERS // max(1, team, tile[0] * tile[1] // (64 * 128))
    else:
        most = MOST_CONSUMERS
    peers = -(-splits // max(2, most))
    return -(-splits // peers)
