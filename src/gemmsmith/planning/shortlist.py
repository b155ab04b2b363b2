"""Keeps a product's kernels few: a handful for each band of token counts, chosen to serve all of the band well.

A shortlist follows from the product's other sizes, and so never from what was compiled before.
"""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import chain, count, pairwise, takewhile
from typing import NamedTuple

import numpy as np

from gemmsmith.planning.elementwise import Numbers
from gemmsmith.planning.extent import Extent

_EDGES = (0, 128, 2048, 16384)  # Decoding, short prompts, and long ones or training.
_LATER_GROWTH = 16  # Of each band past those.
_SIGNIFICANT_BITS, _LEAST_STEP = 7, 8

_GOOD_ENOUGH = 0.01  # No kernel is added for less than this share of the time.
_POWER_OF_TWO = 0.2  # Its further weight, where an octave has 0.69. Batches and chunks of prompts mostly are one.
_HOPELESS = 10.0


def rounded(size: int, least_step: int = _LEAST_STEP) -> int:
    """Rounds a size up so little that no model's weights change, and sizes that nearly agree share a shortlist."""
    step = max(least_step, 1 << max(0, size.bit_length() - _SIGNIFICANT_BITS))
    return max(1, -(-size // step)) * step


class Band(NamedTuple):
    """The token counts over `after` and up to `last`."""

    number: int
    after: int
    last: int

    @property
    def points(self) -> list[int]:
        """The rounded token counts. Each stands for those that round up to it."""
        return _points(self.after, self.last)


@cache
def _points(after: int, last: int) -> list[int]:
    points = [rounded(after + 1)]
    while points[-1] < last:
        points.append(rounded(points[-1] + 1))
    return points


def _bands() -> Iterator[Band]:
    edges = chain(_EDGES, (_EDGES[-1] * _LATER_GROWTH**power for power in count(1)))
    return (Band(number, *pair) for number, pair in enumerate(pairwise(edges)))


@lru_cache(maxsize=1024)
def band_of(tokens: int) -> Band:
    return next(band for band in _bands() if tokens <= band.last)


def bands_up_to(tokens: int) -> list[Band]:
    return list(takewhile(lambda band: band.after < tokens, _bands()))


def without_tokens(extent: Extent, axis: str) -> Extent:
    """Returns what a shortlist may know of a product's sizes."""
    m, n, k = (0 if name == axis else rounded(size) for name, size in zip("mnk", extent[1:4], strict=True))
    segments = (extent.segment_axis, tuple(map(rounded, extent.segments))) if extent.segment_axis != axis else ("", ())
    return Extent(rounded(extent.batches, 1), m, n, k, extent.grouping, (), *segments)


def cover(times: Numbers, band: Band, most: int, can_run: Callable[[int], bool]) -> list[int]:
    """Chooses up to `most` rows of `times`, so that at each of the band's points one of them is near the best.

    `can_run` is slow, and is asked only about a row that would be chosen.
    """
    weights = np.diff(np.log([band.after or 1, *band.points]))  # Each octave counts alike.
    weights += _POWER_OF_TWO * np.array([point.bit_count() == 1 for point in band.points])
    times, regrets = times.copy(), _regrets(times)

    def extended(chosen: list[int]) -> list[int]:
        nonlocal regrets
        while (present := regrets[chosen].min(0, initial=_HOPELESS)).max() > _GOOD_ENOUGH:
            row = int((np.minimum(regrets, present) ** 2 * weights).sum(1).argmin())
            if (regrets[row] >= present).all():
                break
            if can_run(row):
                return [*chosen, row]
            times[row] = np.inf
            regrets = _regrets(times)
        return chosen

    chosen: list[int] = []
    for _ in range(most):
        chosen = extended(chosen)
    # The first rows were chosen as all-rounders, which the later ones may have made needless.
    for row in list(chosen):
        chosen = extended([other for other in chosen if other != row])
    return chosen


def _regrets(times: Numbers) -> Numbers:
    """Returns by what share each time passes its column's best."""
    best = times.min(0)
    return np.minimum(times / np.where(np.isfinite(best), best, 1) - 1, _HOPELESS)
