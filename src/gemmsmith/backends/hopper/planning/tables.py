"""The tiles that the planner weighs.

A table is short so that few kernels serve all sizes. It depends on layouts and dtypes, never on sizes.
"""

from typing import NamedTuple

from gemmsmith.backends.hopper.planning.traits import GemmTraits


class TileConfig(NamedTuple):
    """One row of a table, in the kernel's coordinates."""

    tile: tuple[int, int, int]
    cluster: tuple[int, int] = (1, 1)
    pipeline: str = "cooperative"
    sharing: tuple[int | str, ...] = (1,)  # Ways to share K: a count of splits over a cluster, or a reduction.
    stages: int | None = None
    store: str | None = None


# Errors come from the first, which is the plainest.
TABLE = (
    TileConfig((64, 64, 64), stages=6, store="direct"),
    TileConfig((64, 16, 128), stages=5, store="direct"),
    TileConfig((64, 16, 256), sharing=(2, 8), store="direct"),
    TileConfig((64, 16, 256), (1, 2), sharing=("buffers",), store="direct"),
    TileConfig((64, 32, 128), (1, 2), store="direct"),
    TileConfig((64, 32, 256), sharing=(8,), store="direct"),
    TileConfig((64, 48, 128), (1, 2), sharing=(4,), store="direct"),
    TileConfig((64, 48, 128), (1, 4)),
    TileConfig((64, 48, 128), (2, 2)),
    TileConfig((64, 64, 64), (1, 1), "pingpong", stages=6),
    TileConfig((64, 64, 128), (1, 4)),
    TileConfig((64, 64, 128), (2, 2), sharing=(2,), store="direct"),
    TileConfig((64, 80, 128), (1, 2), sharing=(4,), store="direct"),
    TileConfig((64, 96, 128), (1, 2)),
    TileConfig((64, 128, 64), stages=3),
    TileConfig((64, 128, 64), (2, 2)),
    TileConfig((64, 128, 64), (4, 1), sharing=("buffers",), store="direct"),
    TileConfig((64, 160, 64), (4, 1)),
    TileConfig((64, 176, 64), (4, 1), sharing=("buffers",), store="direct"),
    TileConfig((64, 192, 64), (4, 1), sharing=(1, 2)),
    TileConfig((128, 128, 64), (2, 2), sharing=(1, 2)),
    TileConfig((128, 128, 64), (2, 2), sharing=("buffers",), store="direct"),
    TileConfig((128, 144, 64), (2, 2), sharing=(2,)),
    TileConfig((128, 160, 64), (2, 2), sharing=(1, "tree")),
    TileConfig((192, 112, 64), sharing=(3,)),
    TileConfig((192, 112, 64), (1, 4), sharing=("buffers",), store="direct"),
    TileConfig((128, 192, 64), (1, 2), "pingpong"),
    TileConfig((128, 192, 64), (2, 1), "pingpong"),
    TileConfig((128, 192, 64), (4, 1)),
    TileConfig((192, 128, 64), (1, 2)),
    TileConfig((128, 208, 64), (2, 1), "pingpong"),
    TileConfig((128, 208, 64), (2, 2), sharing=("tree",)),
    TileConfig((128, 224, 64), (2, 1)),
    TileConfig((192, 160, 64), (1, 2)),
    TileConfig((192, 160, 64), (2, 1)),
    TileConfig((128, 256, 64)),
    TileConfig((128, 256, 64), (2, 1), sharing=(1, "tree")),
    TileConfig((192, 176, 64), (1, 2), sharing=("tree",)),
    TileConfig((192, 192, 64)),
    TileConfig((256, 144, 64), (1, 2), sharing=("tree",)),
    # For a tiny K, or batches of tiny products.
    TileConfig((64, 32, 32), (1, 1), "pingpong", stages=4),
    TileConfig((256, 16, 32), stages=4),
    TileConfig((64, 128, 16), stages=6),
    TileConfig((128, 256, 16), stages=6),
)

# Groups are mostly many tiles of which few are full, so these are persistent and seldom share rows.
# Every one is a single launch.
GROUPED_TABLE = (
    TileConfig((64, 64, 64), sharing=(1, "last_arrival"), stages=6, store="direct"),
    TileConfig((64, 16, 256), sharing=(1, "last_arrival"), store="direct"),
    TileConfig((128, 16, 128), sharing=(1, "last_arrival"), store="direct"),
    TileConfig((128, 32, 128), store="direct"),
    TileConfig((128, 64, 64)),
    TileConfig((128, 128, 64), sharing=(1, "last_arrival")),
    TileConfig((128, 128, 64), (2, 1)),
    TileConfig((128, 128, 64), (1, 1), "pingpong"),
    TileConfig((128, 192, 64), (1, 1), "pingpong"),
    TileConfig((128, 192, 64), (2, 1), "pingpong"),
    TileConfig((256, 128, 64)),
    TileConfig((128, 256, 64), (2, 1)),
)

FP8_TABLE = (
    TileConfig((64, 16, 256), sharing=(1, 2, 4, "buffers"), store="direct"),
    TileConfig((64, 32, 256), sharing=(1, 2), store="direct"),
    TileConfig((64, 48, 256), store="direct"),
    TileConfig((64, 64, 256), sharing=(1, 2, 3, "buffers"), store="direct"),
    TileConfig((64, 64, 256), (1, 2), store="direct"),
    TileConfig((64, 64, 256), (2, 1), sharing=(1, 2), store="direct"),
    TileConfig((128, 40, 256), sharing=(1, 2), store="direct"),
    TileConfig((128, 48, 256), store="direct"),
    TileConfig((128, 64, 256), sharing=(1, 2, 3, 4), store="direct"),
    TileConfig((128, 64, 128), sharing=(1, 2)),
    TileConfig((64, 128, 128), (2, 1)),
    TileConfig((128, 96, 128), (1, 2)),
    TileConfig((128, 128, 128), sharing=(1, 2, 3)),
    TileConfig((128, 128, 128), (2, 1)),
    TileConfig((128, 128, 256), (2, 1)),
    TileConfig((128, 192, 128), (2, 1)),
    TileConfig((192, 128, 128), (1, 2), sharing=(1, "tree")),
    TileConfig((256, 128, 128)),
)

# The quantised operand is the first. Decoding takes instructions, so several warpgroups share an SM.
# A deep ring delays its first stage. But one under half of shared memory lets two blocks land on an SM while another
# SM idles, which the splits of "buffers" cannot afford.
MIXED_INPUT_TABLE = (
    TileConfig((64, 16, 256), sharing=(1, 2, 4, "buffers"), stages=6, store="direct"),
    TileConfig((64, 16, 256), sharing=("local",), stages=9, store="direct"),
    TileConfig((128, 16, 256), sharing=(1, 2, 3, 4), stages=3, store="direct"),
    TileConfig((128, 16, 256), sharing=("buffers",), stages=5, store="direct"),
    TileConfig((192, 16, 256), store="direct"),
    TileConfig((256, 8, 256), stages=3, store="direct"),
    TileConfig((256, 16, 256), stages=3, store="direct"),
    TileConfig((128, 32, 256), sharing=(1, 2), store="direct"),
    TileConfig((128, 64, 256), sharing=(1, 2, 3, 4, "buffers")),
    TileConfig((256, 64, 128)),
    TileConfig((128, 128, 128), sharing=(1, 2)),
    TileConfig((128, 128, 128), (2, 1)),
    TileConfig((128, 192, 128), (2, 1)),
    TileConfig((128, 256, 128), (2, 1)),
    TileConfig((256, 128, 128)),  # The two products of a gate halve a tile, and this one still has two warpgroups.
)

GROUPED_FP8_TABLE = tuple(row._replace(sharing=(1,)) for row in FP8_TABLE)

GROUPED_MIXED_INPUT_TABLE = (
    TileConfig((64, 16, 256), stages=6, store="direct"),
    TileConfig((128, 16, 256), stages=3, store="direct"),
    TileConfig((128, 16, 256), stages=4, store="direct"),
    TileConfig((192, 16, 256), store="direct"),
    TileConfig((256, 8, 256), store="direct"),
    TileConfig((256, 16, 256), store="direct"),
    *(row._replace(sharing=(1,)) for row in MIXED_INPUT_TABLE if row.tile[1] > 16),
    TileConfig((128, 192, 128)),  # Gathered rows cannot be multicast.
)

_TABLES = {
    "plain": (TABLE, GROUPED_TABLE),
    "fp8": (FP8_TABLE, GROUPED_FP8_TABLE),
    "mixed_input": (MIXED_INPUT_TABLE, GROUPED_MIXED_INPUT_TABLE),
}


def table_for(both_traits: tuple[GemmTraits, GemmTraits]) -> tuple[TileConfig, ...]:
    main_loop = both_traits[0].main_loop or both_traits[1].main_loop
    assert main_loop
    return _TABLES[main_loop][bool(both_traits[0].grouping)]
