"""A Gemm's sizes in the kernel's coordinates, and the tiles that they make."""

import math
from typing import NamedTuple

from gemmsmith.ir.gemm import Gemm, likely_groups


class Tiling(NamedTuple):
    """Where groups differ, `rows`, `columns` and `k_steps` are those of a typical one."""

    rows: int
    columns: int
    k_steps: int
    tiles: int  # With ragged rows or columns, the most that any offsets give,
    likely_tiles: int  # and what random ones give.


class Extent(NamedTuple):
    batches: int
    m: int
    n: int
    k: int
    grouping: str | None = None
    members: tuple[tuple[int, int, int], ...] = ()

    @staticmethod
    def of(gemm: Gemm) -> "Extent":
        members = tuple((member.m, member.n, member.k) for member in gemm.members)
        return Extent(gemm.batches, gemm.m, gemm.n, gemm.k, gemm.grouping, members)

    @property
    def transposed(self) -> "Extent":
        grouping = {"m": "n", "n": "m"}.get(self.grouping or "", self.grouping)
        return Extent(self.batches, self.n, self.m, self.k, grouping, tuple((n, m, k) for m, n, k in self.members))

    def tiling(self, tile_m: int, tile_n: int, tile_k: int) -> Tiling:
        rows, columns, k_steps = -(-self.m // tile_m), -(-self.n // tile_n), -(-self.k // tile_k)
        tiles = likely = self.batches * rows * columns
        if self.grouping == "m":
            rows, most, likely = self._ragged_tiles(self.m, tile_m)
            tiles, likely = most * columns, likely * columns
        elif self.grouping == "n":
            columns, most, likely = self._ragged_tiles(self.n, tile_n)
            tiles, likely = most * rows, likely * rows
        elif self.grouping == "k":
            k_steps = -(-self._ragged_tiles(self.k, tile_k)[2] // self.batches)
        elif self.members:
            counts = [-(-m // tile_m) * -(-n // tile_n) for m, n, _ in self.members]
            steps = sum(count * -(-k // tile_k) for count, (_, _, k) in zip(counts, self.members, strict=True))
            tiles = likely = sum(counts)
            rows = columns = math.ceil(math.sqrt(tiles / len(counts)))
            k_steps = round(steps / max(1, tiles))
        return Tiling(rows, columns, k_steps, tiles, likely)

    def uneven_groups(self, size: int) -> tuple[float, float]:
        """Returns how many groups share `size` rows, and the widest. They are taken to have none to twice the mean."""
        groups = max(1.0, likely_groups(self.batches, size))
        return groups, 2 * size / groups - 1

    def _ragged_tiles(self, size: int, side: int) -> tuple[int, int, int]:
        """Counts tiles along the ragged axis: those of a large group, the most in all, and the likely ones in all."""
        most, (groups, widest) = (size + min(self.batches + 1, size) * (side - 1)) // side, self.uneven_groups(size)
        full = math.floor(max(0, widest) / side)
        mean = (full + 1) * (1 - full * side / (2 * max(1, widest)))
        return full + 1, most, min(most, round(groups * mean))
