"""A problem's sizes in the kernel's coordinates, and the tiles that they make."""

import math
from typing import NamedTuple

from gemmsmith.ir.gemm import Problem, likely_groups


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
    def of(problem: Problem) -> "Extent":
        members = tuple((member.m, member.n, member.k) for member in problem.members)
        return Extent(problem.batches, problem.m, problem.n, problem.k, problem.grouping, members)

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

    def _ragged_tiles(self, size: int, side: int) -> tuple[int, int, int]:
        """Along the ragged axis: of a large group, the most in all, and the likely count in all."""
        most = (size + min(self.batches + 1, size) * (side - 1)) // side
        groups = max(1.0, likely_groups(self.batches, size))
        # Groups are taken to be uneven: from none to twice the mean, in equal parts.
        widest = 2 * size / groups - 1
        full = math.floor(max(0, widest) / side)
        mean = (full + 1) * (1 - full * side / (2 * max(1, widest)))
        return full + 1, most, min(most, round(groups * mean))
