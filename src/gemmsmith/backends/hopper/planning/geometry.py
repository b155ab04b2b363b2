"""The fixed sizes of Hopper's threads and instructions, and the two ways round that a kernel may hold a tile."""

from collections.abc import Sequence

WARP, WARPGROUP = 32, 128
WGMMA_M, WGMMA_K = 64, 16
MOST_CONSUMERS, MOST_CLUSTER_BLOCKS = 4, 8
LONGEST_SIDE = 256  # Of a TMA box, and of wgmma's n.


def oriented(pair: Sequence[int], swap: bool | None) -> tuple[int, int]:
    """Converts between the caller's (m, n) and the kernel's, either way."""
    return (pair[1], pair[0]) if swap else (pair[0], pair[1])
