"""Chooses kernels from the space: a few for each band of token counts, or the favourites at one size."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from gemmsmith.backends.hopper.planning.axes import Axes
from gemmsmith.backends.hopper.planning.cost.traffic import Traffic
from gemmsmith.backends.hopper.planning.space import Space
from gemmsmith.planning.elementwise import Numbers
from gemmsmith.planning.extent import Extent
from gemmsmith.planning.search import Option
from gemmsmith.planning.shortlist import Band, cover

# The most kernels for each band; the last count holds for all later bands. They add up to 30 at 16,384 tokens,
# which for groups are several times as many rows. That leaves room for a single token, whose layouts may differ.
_KERNELS = {"plain": (5, 18, 7, 6), "fp8": (8, 14, 8, 6), "int8": (8, 14, 8, 6), "mixed_input": (11, 14, 5, 6)}
# fp32 may cut the first band in two, and like an unaligned weight it may take four kernels of `simt.cu`.
_FEWER_KERNELS = (4, 12, 7, 6)
_GROUPED_KERNELS = (6, 9, 9, 6)
_WIDENING_KERNELS = (11, 6, 7, 6)  # Widening cuts the second band in two, and each part has as many.

_SAMPLES = 12  # The token counts of a band at which the whole space is weighed.
_KEPT, _PROMISING = 64, 1.25  # At each of them: about how many rows go on, if within this much of the best.
_SAME_TILE, _SAME_SHARING = 1.04, 1.01  # What each earlier favourite of the kind adds to an estimate.


class Weight(NamedTuple):
    """All that a shortlist depends on. `extent` has no tokens."""

    axes: Axes
    traffic: Traffic
    extent: Extent
    token_axis: str
    can_widen: bool

    def most_kernels(self, band: Band) -> int:
        traits, main_loop = self.axes.both_traits[0], self.traffic.main_loop
        is_unaligned = main_loop == "plain" and any(operand.access == "threads" for operand in traits.operands)
        counts = _FEWER_KERNELS if traits.precision or is_unaligned else _KERNELS[main_loop]
        counts = _GROUPED_KERNELS if self.traffic.grouping else counts
        counts = _WIDENING_KERNELS if self.can_widen else counts
        return counts[min(band.number, len(counts) - 1)]


@lru_cache(maxsize=1024)
def winners_of(weight: Weight, band: Band) -> dict[int, Option]:
    """Returns the kernel for each of the band's points at which one can run."""
    axes, traffic, extent, axis, _ = weight
    space = Space(axes, traffic, extent.resized(axis, band.points[0]), extent.resized(axis, band.last))
    points, rows = np.array(band.points, float), np.arange(len(space))
    if len(points) > 2 * _SAMPLES and len(rows) > _SAMPLES:
        samples = points[np.searchsorted(points, np.geomspace(points[0], points[-1] - 1, _SAMPLES))]
        rows = _promising(space.times(rows, extent.resized(axis, samples)), space.tiles(rows)[:, "mnk".index(axis)])
    times, option = space.times(rows, extent.resized(axis, points)), cache(lambda place: space.option(int(rows[place])))
    chosen = cover(times, band, weight.most_kernels(band), lambda place: option(place) is not None)
    if not chosen:
        return {}
    places = np.array(chosen)[times[chosen].argmin(0)].tolist()
    return {point: winner for point, place in zip(band.points, places, strict=True) if (winner := option(place))}


def _promising(times: Numbers, sides: Numbers) -> Numbers:
    """Returns the rows that may win between the samples: for each side along the tokens, the best at each sample."""
    kept, bound, distinct = [0], _PROMISING * times.min(0), np.unique(sides)
    for side in distinct:
        (alike,) = (sides == side).nonzero()
        best = times[alike].argsort(0, kind="stable")[: -(-_KEPT // len(distinct))]
        kept += alike[best][np.take_along_axis(times[alike], best, 0) < bound].tolist()
    return np.unique(kept)


def favourites(axes: Axes, traffic: Traffic, extent: Extent, count: int) -> list[Option]:
    """Returns the plainest kernel and the `count` best at this size, with a preference for unlike ones."""
    space = Space(axes, traffic, extent, extent)
    rows = np.arange(len(space))
    times, tiles, sharings = space.times(rows, extent)[:, 0], space.tiles(rows), space.sharings(rows)
    options = [space.option(0)]
    while len(options) <= count and np.isfinite(times[row := int(times.argmin())]):
        times[row] = np.inf
        if option := space.option(row):
            options.append(option)
            times[(tiles[:, :2] == tiles[row, :2]).all(1)] *= _SAME_TILE
            times[sharings == sharings[row]] *= _SAME_SHARING
    return list({option.config: option for option in options if option}.values())
