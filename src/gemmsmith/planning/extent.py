"""A Gemm's sizes, and the tiles that they make."""

from typing import Any, NamedTuple

from gemmsmith.ir.gemm import Gemm, likely_groups
from gemmsmith.planning.elementwise import Numbers, ceil_div, floor_div, larger, nearest, smaller

_OTHER_AXIS: dict[Any, Any] = {"m": "n", "n": "m"}


class Tiling(NamedTuple):
    """Where groups differ, `rows`, `columns` and `k_steps` are those of a typical one."""

    rows: Numbers
    columns: Numbers
    k_steps: Numbers
    tiles: Numbers  # With ragged rows or columns, the most that any offsets give,
    likely_tiles: Numbers  # and what random ones give.


class Extent(NamedTuple):
    batches: int
    m: Numbers
    n: Numbers
    k: Numbers
    grouping: str | None = None
    members: tuple[tuple[int, int, int], ...] = ()
    segment_axis: str = ""  # Its size is the sum of the segments', each of which starts a tile.
    segments: tuple[int, ...] = ()

    @staticmethod
    def of(gemm: Gemm) -> "Extent":
        if axis := gemm.segment_axis:
            sizes = tuple([getattr(segment, axis) for segment in gemm.segments])
            return Extent(gemm.batches, gemm.m, gemm.n, gemm.k, None, (), axis, sizes).resized(axis, sum(sizes))
        members = tuple([(member.m, member.n, member.k) for member in gemm.members])
        return Extent(gemm.batches, gemm.m, gemm.n, gemm.k, gemm.grouping, members)

    @property
    def transposed(self) -> "Extent":
        grouping, axis = _OTHER_AXIS.get(self.grouping, self.grouping), _OTHER_AXIS.get(self.segment_axis, "k")
        members = tuple([(n, m, k) for m, n, k in self.members])
        return Extent(
            self.batches, self.n, self.m, self.k, grouping, members, self.segment_axis and axis, self.segments
        )

    def resized(self, axis: str, size: Numbers) -> "Extent":
        return self._replace(**{axis: size})

    def as_ragged(self, axis: str) -> "Extent":
        """Returns ragged groups that are about like a list whose members differ along `axis`."""
        total = sum(member["mnk".index(axis)] for member in self.members)
        return self.resized(axis, total)._replace(grouping=axis, members=())

    def tiling(self, tile_m: Numbers, tile_n: Numbers, tile_k: Numbers) -> Tiling:
        rows, columns, k_steps = self._count("m", tile_m), self._count("n", tile_n), self._count("k", tile_k)
        tiles = likely = self.batches * rows * columns
        if self.grouping == "m":
            rows, most, likely = self._ragged_tiles(self.m, tile_m)
            tiles, likely = most * columns, likely * columns
        elif self.grouping == "n":
            columns, most, likely = self._ragged_tiles(self.n, tile_n)
            tiles, likely = most * rows, likely * rows
        elif self.grouping == "k":
            k_steps = ceil_div(self._ragged_tiles(self.k, tile_k)[2], self.batches)
        elif self.members:
            counts = [ceil_div(m, tile_m) * ceil_div(n, tile_n) for m, n, _ in self.members]
            steps = sum(count * ceil_div(k, tile_k) for count, (_, _, k) in zip(counts, self.members, strict=True))
            tiles = likely = sum(counts)
            rows = columns = ceil_div((tiles / len(counts)) ** 0.5, 1)
            k_steps = nearest(steps / larger(1, tiles))
        return Tiling(rows, columns, k_steps, tiles, likely)

    def _count(self, axis: str, side: Numbers) -> Numbers:
        if axis == self.segment_axis:
            return sum(ceil_div(size, side) for size in self.segments)
        return ceil_div(getattr(self, axis), side)

    def _ragged_tiles(self, size: Numbers, side: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """Counts tiles along the ragged axis: those of a large group, the most in all, and the likely ones in all.

        Groups are taken to have from none to twice the mean.
        """
        most = floor_div(size + smaller(self.batches + 1, size) * (side - 1), side)
        groups = larger(1.0, likely_groups(self.batches, size))
        widest = 2 * size / groups - 1
        full = floor_div(larger(0, widest), side)
        mean = (full + 1) * (1 - full * side / (2 * larger(1, widest)))
        return full + 1, most, smaller(most, nearest(groups * mean))
