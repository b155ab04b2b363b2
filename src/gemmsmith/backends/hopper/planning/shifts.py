"""Deals the tiles of a scatter to two shifts of workers, so that none waits while another rank's tiles lack one."""

from typing import NamedTuple

from gemmsmith.ir.gemm import Gemm
from gemmsmith.planning.grid import Grid


class Shifts(NamedTuple):
    early_tiles: int
    early_workers: int
    late_workers: int


def shifts_of(gemm: Gemm, grid: Grid) -> Shifts:
    """Gives the other ranks' tiles to early workers and this rank's to late ones. Only a scatter has late ones."""
    if not (gemm.exchange and gemm.exchange.scatters):
        return Shifts(grid.tiles, grid.workers, 0)
    late_tiles = grid.tiles // gemm.exchange.ranks
    return Shifts(grid.tiles - late_tiles, min(grid.workers, grid.tiles - late_tiles), min(grid.workers, late_tiles))
