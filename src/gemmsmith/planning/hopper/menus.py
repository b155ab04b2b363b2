"""The tiles that the planner weighs.

A menu is short so that few kernels serve all sizes. It depends on layouts and dtypes, never on sizes.
"""

from typing import NamedTuple

from gemmsmith.planning.hopper.traffic import Traffic


class Dish(NamedTuple):
    """One row of the menu, in the kernel's coordinates."""

    tile: tuple[int, int, int]
    cluster: tuple[int, int] = (1, 1)
    pipeline: str = "cooperative"
    sharing: tuple[int | str, ...] = (1,)  # Ways to share K: a count of splits over a cluster, or a reduction.
    stages: int | None = None
    store: str | None = None


# Errors come from the first, which is the plainest.
MENU = (
    Dish((64, 64, 64), stages=6, store="direct"),
    Dish((64, 16, 128), stages=5, store="direct"),
    Dish((64, 16, 256), sharing=(2, 8), store="direct"),
    Dish((64, 16, 256), (1, 2), sharing=("buffers",), store="direct"),
    Dish((64, 32, 128), (1, 2), store="direct"),
    Dish((64, 32, 256), sharing=(8,), store="direct"),
    Dish((64, 48, 128), (1, 2), sharing=(4,), store="direct"),
    Dish((64, 48, 128), (1, 4)),
    Dish((64, 48, 128), (2, 2)),
    Dish((64, 64, 64), (1, 1), "pingpong", stages=6),
    Dish((64, 64, 128), (1, 4)),
    Dish((64, 64, 128), (2, 2), sharing=(2,), store="direct"),
    Dish((64, 80, 128), (1, 2), sharing=(4,), store="direct"),
    Dish((64, 96, 128), (1, 2)),
    Dish((64, 128, 64), stages=3),
    Dish((64, 128, 64), (2, 2)),
    Dish((64, 128, 64), (4, 1), sharing=("buffers",), store="direct"),
    Dish((64, 160, 64), (4, 1)),
    Dish((64, 176, 64), (4, 1), sharing=("buffers",), store="direct"),
    Dish((64, 192, 64), (4, 1), sharing=(1, 2)),
    Dish((128, 128, 64), (2, 2), sharing=(1, 2)),
    Dish((128, 128, 64), (2, 2), sharing=("buffers",), store="direct"),
    Dish((128, 144, 64), (2, 2), sharing=(2,)),
    Dish((128, 160, 64), (2, 2), sharing=(1, "tree")),
    Dish((192, 112, 64), sharing=(3,)),
    Dish((192, 112, 64), (1, 4), sharing=("buffers",), store="direct"),
    Dish((128, 192, 64), (1, 2), "pingpong"),
    Dish((128, 192, 64), (2, 1), "pingpong"),
    Dish((128, 192, 64), (4, 1)),
    Dish((192, 128, 64), (1, 2)),
    Dish((128, 208, 64), (2, 1), "pingpong"),
    Dish((128, 208, 64), (2, 2), sharing=("tree",)),
    Dish((128, 224, 64), (2, 1)),
    Dish((192, 160, 64), (1, 2)),
    Dish((192, 160, 64), (2, 1)),
    Dish((128, 256, 64)),
    Dish((128, 256, 64), (2, 1), sharing=(1, "tree")),
    Dish((192, 176, 64), (1, 2), sharing=("tree",)),
    Dish((192, 192, 64)),
    Dish((256, 144, 64), (1, 2), sharing=("tree",)),
    # For a tiny K, or batches of tiny products.
    Dish((64, 32, 32), (1, 1), "pingpong", stages=4),
    Dish((256, 16, 32), stages=4),
    Dish((64, 128, 16), stages=6),
    Dish((128, 256, 16), stages=6),
)

# Groups are mostly many tiles of which few are full, so these are persistent and seldom share rows.
# Every one is a single launch.
GROUPED_MENU = (
    Dish((64, 64, 64), sharing=(1, "last_arrival"), stages=6, store="direct"),
    Dish((64, 16, 256), sharing=(1, "last_arrival"), store="direct"),
    Dish((128, 16, 128), sharing=(1, "last_arrival"), store="direct"),
    Dish((128, 32, 128), store="direct"),
    Dish((128, 64, 64)),
    Dish((128, 128, 64), sharing=(1, "last_arrival")),
    Dish((128, 128, 64), (2, 1)),
    Dish((128, 128, 64), (1, 1), "pingpong"),
    Dish((128, 192, 64), (1, 1), "pingpong"),
    Dish((128, 192, 64), (2, 1), "pingpong"),
    Dish((256, 128, 64)),
    Dish((128, 256, 64), (2, 1)),
)

FP8_MENU = (
    Dish((64, 16, 256), sharing=(1, 2, 4, "buffers"), store="direct"),
    Dish((64, 32, 256), sharing=(1, 2), store="direct"),
    Dish((64, 48, 256), store="direct"),
    Dish((64, 64, 256), sharing=(1, 2, 3, "buffers"), store="direct"),
    Dish((64, 64, 256), (1, 2), store="direct"),
    Dish((64, 64, 256), (2, 1), sharing=(1, 2), store="direct"),
    Dish((128, 40, 256), sharing=(1, 2), store="direct"),
    Dish((128, 48, 256), store="direct"),
    Dish((128, 64, 256), sharing=(1, 2, 3, 4), store="direct"),
    Dish((128, 64, 128), sharing=(1, 2)),
    Dish((64, 128, 128), (2, 1)),
    Dish((128, 96, 128), (1, 2)),
    Dish((128, 128, 128), sharing=(1, 2, 3)),
    Dish((128, 128, 128), (2, 1)),
    Dish((128, 128, 256), (2, 1)),
    Dish((128, 192, 128), (2, 1)),
    Dish((192, 128, 128), (1, 2), sharing=(1, "tree")),
    Dish((256, 128, 128)),
)

# The quantised operand is the first. Expanding takes instructions, so several warpgroups share an SM.
# A deep ring delays its first stage. But one under half of shared memory lets two blocks land on an SM while another
# SM idles, which the splits of "buffers" cannot afford.
EXPANDED_MENU = (
    Dish((64, 16, 256), sharing=(1, 2, 4, "buffers"), stages=6, store="direct"),
    Dish((64, 16, 256), sharing=("local",), stages=9, store="direct"),
    Dish((128, 16, 256), sharing=(1, 2, 3, 4), stages=3, store="direct"),
    Dish((128, 16, 256), sharing=("buffers",), stages=5, store="direct"),
    Dish((192, 16, 256), store="direct"),
    Dish((256, 8, 256), stages=3, store="direct"),
    Dish((256, 16, 256), stages=3, store="direct"),
    Dish((128, 32, 256), sharing=(1, 2), store="direct"),
    Dish((128, 64, 256), sharing=(1, 2, 3, 4, "buffers")),
    Dish((256, 64, 128)),
    Dish((128, 128, 128), sharing=(1, 2)),
    Dish((128, 128, 128), (2, 1)),
    Dish((128, 192, 128), (2, 1)),
    Dish((128, 256, 128), (2, 1)),
    Dish((256, 128, 128)),  # The two products of a gate halve a dish, and this one still has two warpgroups.
)

GROUPED_FP8_MENU = tuple(dish._replace(sharing=(1,)) for dish in FP8_MENU)

GROUPED_EXPANDED_MENU = (
    Dish((64, 16, 256), stages=6, store="direct"),
    Dish((128, 16, 256), stages=3, store="direct"),
    Dish((128, 16, 256), stages=4, store="direct"),
    Dish((192, 16, 256), store="direct"),
    Dish((256, 8, 256), store="direct"),
    Dish((256, 16, 256), store="direct"),
    *(dish._replace(sharing=(1,)) for dish in EXPANDED_MENU if dish.tile[1] > 16),
    Dish((128, 192, 128)),  # Gathered rows cannot be multicast.
)

_MENUS = {
    "plain": (MENU, GROUPED_MENU),
    "fp8": (FP8_MENU, GROUPED_FP8_MENU),
    "expanded": (EXPANDED_MENU, GROUPED_EXPANDED_MENU),
}


def menu_for(traffics: tuple[Traffic, Traffic]) -> tuple[Dish, ...]:
    step = traffics[0].step or traffics[1].step
    assert step
    return _MENUS[step][bool(traffics[0].grouping)]
