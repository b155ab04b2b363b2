"""The block designs that the planner weighs: a short menu, overlaid with whatever the user asked for."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import product
from typing import Any

from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.hopper.block import (
    MOST_CLUSTER_BLOCKS,
    MOST_CONSUMERS,
    Block,
    design_block,
    held_registers,
    oriented,
)
from gemmsmith.planning.hopper.menus import Dish, menu_for
from gemmsmith.planning.hopper.quantized import SCALED_K
from gemmsmith.planning.hopper.traffic import Traffic
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, STREAM_REDUCTIONS, Schedule, ScheduleError


def candidate_blocks(traffics: tuple[Traffic, Traffic], asked: Schedule, gpu: Gpu, in_order: bool) -> tuple[Block, ...]:
    """Every design that keeps all of `asked`, given the traffic without and with `swap`. Raises if there is none.

    With `in_order`, a split of K is summed by any reduction that adds the splits one after another.
    """
    blocks: dict[Block, None] = {}
    errors = []
    for schedule in dict.fromkeys(_schedules(traffics, asked, in_order)):
        try:
            blocks[design_block(traffics[bool(schedule.swap)], schedule, gpu)] = None
        except ScheduleError as error:
            errors.append(error.with_traceback(None))  # Its frames would keep the caller's tensors alive.
    if not blocks:
        raise errors[0]  # From the plainest design, so it speaks of what the user set.
    roomy = [block for block in blocks if not _is_cramped(block, traffics[block.swap])]
    return tuple(roomy or blocks)


def _is_cramped(block: Block, traffic: Traffic) -> bool:
    """A dish that has grown to hold a quantised result's blocks may leave too short a ring, or too few registers."""
    if not block.output_scales:
        return False
    spare = 72 if block.step == "expanded" and block.warp_tile[0] > 64 else 32 if block.step == "fp8" else 56
    return (
        block.shared.stages < 3 or held_registers(block.warp_tile, traffic) + spare > block.threads.consumer_registers
    )


def _schedules(traffics: tuple[Traffic, Traffic], asked: Schedule, in_order: bool) -> Iterator[Schedule]:
    addressable = all(operand.access != "threads" for operand in traffics[0].operands)
    loads = (
        [asked.load] if asked.load else ["tma"] if addressable or traffics[0].step != "plain" else ["tma", "threads"]
    )
    given = asdict(asked)
    for dish, swap, load in product(menu_for(traffics), _swaps(asked, traffics), loads):
        if not asked.tile and _would_spill(dish, traffics[swap]):
            continue
        fields: dict[str, Any] = given | {
            "tile": asked.tile or _tile(dish, swap, traffics[swap], asked),
            "swap": swap,
            "pipeline": asked.pipeline or dish.pipeline,
            "cluster": asked.cluster or oriented(dish.cluster, swap),
            "stages": asked.stages or (None if asked.tile or asked.prefetch_gap else dish.stages),
            "load": load,
            "store": asked.store or (None if asked.tile or traffics[0].output_scales else dish.store),
        }
        for reduction, on_chip_splits in _sharings(dish, asked, in_order):
            fields.update(reduction=reduction, on_chip_splits=on_chip_splits)
            yield Schedule(**fields)


def _would_spill(dish: Dish, traffic: Traffic) -> bool:
    """The largest warp tiles leave no registers for many tensors, or for any that threads must address."""
    m, n, _ = dish.tile
    sums = n // 2 * (m // 64 if dish.pipeline == "pingpong" else 2 if m == 256 else 1)
    sums += n // 2 * (traffic.step == "fp8")
    tensors = traffic.inputs + traffic.outputs
    crowded = sums > 192 and sum(tensor.dtype.itemsize for tensor in tensors) > 8
    crowded |= m == 192 and sums >= 96 and any(operand.access == "dequantized" for operand in traffic.operands)
    return crowded or (sums > 128 and any(tensor.access in ("direct", "threads") for tensor in tensors))


def _swaps(asked: Schedule, traffics: tuple[Traffic, Traffic]) -> tuple[bool, ...]:
    if asked.swap is not None:
        return (asked.swap,)
    if not all(traffic.step for traffic in traffics):
        return (traffics[0].step is None,)
    sides = asked.tile or asked.warp_tile
    return (True, False) if sides and sides[0] % 64 and not sides[1] % 64 else (False, True)


def _tile(dish: Dish, swap: bool, traffic: Traffic, asked: Schedule) -> tuple[int, int, int]:
    (m, n, _), twin = dish.tile, traffic.twin
    # Two products share the dish between them, where it is wide enough.
    m, n = m // 2 if twin == 0 and m >= 128 else m, n // 2 if twin == 1 and n >= 32 else n
    m, n = oriented([-(-side // block) * block for side, block in zip((m, n), traffic.output_block, strict=True)], swap)
    if asked.warp_tile:
        m, n = (max(1, side // warp) * warp for side, warp in zip((m, n), asked.warp_tile, strict=True))
    # A ring that the user wants deep must have shallow stages.
    return m, n, dish.tile[2] if (asked.stages or 0) <= 8 else 32 if traffic.step == "plain" else SCALED_K


def _sharings(dish: Dish, asked: Schedule, in_order: bool) -> Iterator[tuple[str | None, int | None]]:
    """Pairs of a reduction and its on-chip splits."""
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
        for way in dish.sharing:
            if way == 1:
                yield None, None
            elif way == "local":
                # Its teams each hold a stage, so it is only for the dish's own deep ring.
                if not (splits or asked.tile or asked.stages) and asked.distribution != "persistent":
                    yield "local", MOST_CONSUMERS
            elif isinstance(way, str):
                if not (asked.distribution or in_order) if way in STREAM_REDUCTIONS else not splits:
                    yield way, None
            elif not splits and asked.distribution != "persistent":
                yield "cluster", way


def _on_chip_splits(splits: int, reduction: str | None, asked: Schedule) -> int:
    """As few workers for a tile as can hold the splits, evenly filled. It depends on nothing but `asked`."""
    if reduction == "cluster":
        cluster = asked.cluster or (1, 1)
        most = MOST_CLUSTER_BLOCKS // (cluster[0] * cluster[1])
    elif asked.tile:
        tile, warp_tile = asked.tile, asked.warp_tile or asked.tile
        team = tile[0] * tile[1] // (warp_tile[0] * warp_tile[1])
        most = MOST_CONSUMERS // max(1, team, tile[0] * tile[1] // (64 * 128))
    else:
        most = MOST_CONSUMERS
    parties = -(-splits // max(2, most))
    return -(-splits // parties)
