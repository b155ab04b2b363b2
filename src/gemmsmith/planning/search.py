"""The one search for a plan: each kernel config of a back end, on each grid worth an estimate.

A back end subclasses `Search` with its configs and its cost model. Configs are taken in the order of a lower bound,
until that passes the best estimate.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from gemmsmith.planning.extent import Extent, Tiling
from gemmsmith.planning.gpus import MIB
from gemmsmith.planning.grid import Footprint, Grid, Raster, asked_workers, split_grids, stream_grids, workspace_bytes
from gemmsmith.planning.plan import Choice, Launch, Plan, Request
from gemmsmith.planning.schedule import STREAM_REDUCTIONS, ScheduleError, unchecked_schedule

WORKSPACE_LIMIT = 64 * MIB
_HOPELESS = 2  # Times the best estimate.


class Candidate(NamedTuple):
    estimated_us: float
    number: int  # Of its config.
    grid: Grid


class Details(NamedTuple):
    """What a back end adds to a candidate to make a plan."""

    raster: Raster
    fields: dict[str, Any]  # Those of the schedule that neither the grid nor the footprint gives.
    main: Launch
    finish: Launch  # With any count of blocks.
    copies: Sequence[Launch] = ()
    further_bytes: int = 0
    notes: Sequence[str] = ()


class Search(ABC):
    """The search for one request. If no config can run, it raises the error of the first, which is the plainest."""

    prefers_later = False  # Which of two configs wins a tie.
    configs: Sequence[Any]
    footprints: Sequence[Footprint]

    def __init__(self, request: Request) -> None:
        self.request, self.extent = request, Extent.of(request.gemm)

    def lower_bounds_us(self) -> Sequence[float]:
        """Returns a time for each config that no estimate of it is below."""
        return [0.0] * len(self.configs)

    @abstractmethod
    def split_counts(self, footprint: Footprint, tiling: Tiling) -> Iterable[int]:
        """Lists the counts worth an estimate, for a config that splits K where the schedule names no count."""

    @abstractmethod
    def stream_workers(self, footprint: Footprint, tiling: Tiling) -> Iterable[int]:
        """Lists the counts of workers worth an estimate under Stream-K, where the schedule names none."""

    @abstractmethod
    def estimate_us(self, number: int, grid: Grid) -> float: ...

    @abstractmethod
    def details(self, number: int, grid: Grid) -> Details: ...

    def ranked(self, margin: float = math.inf) -> list[Candidate]:
        """Lists candidates, cheapest first: at least all whose estimate is within `margin` times the best."""
        least, extents = self.lower_bounds_us(), (self.extent, self.extent.transposed)
        candidates, errors, best = [], {}, math.inf
        for number in sorted(range(len(least)), key=least.__getitem__):
            if least[number] > margin * best:
                break
            footprint = self.footprints[number]
            try:
                for grid in self._grids(footprint, extents[footprint.transposed].tiling(*footprint.tile)):
                    estimate = self.estimate_us(number, grid)
                    candidates.append(Candidate(estimate, number, grid))
                    if estimate < best and workspace_bytes(footprint, grid) < WORKSPACE_LIMIT:
                        best = estimate
            except ScheduleError as error:
                errors[number] = error.with_traceback(None)  # Its frames would keep the caller's tensors alive.
        if not candidates:
            raise errors[0]
        order = -1 if self.prefers_later else 1
        return sorted(candidates, key=lambda candidate: (candidate.estimated_us, order * candidate.number))

    def best_plan(self) -> Plan:
        """Returns the cheapest plan whose workspace is under the limit, or else the cheapest."""
        ranked = self.ranked(margin=1)
        lean = (one for one in ranked if workspace_bytes(self.footprints[one.number], one.grid) < WORKSPACE_LIMIT)
        return self.plan_of(next(lean, ranked[0]))

    def rivals(self, best: Plan, count: int) -> list[Plan]:
        """Returns the next best plans after `best`, with a preference for different kernels."""
        ranked = [one for one in self.ranked() if one.estimated_us < _HOPELESS * best.estimated_us]
        numbers = [one.number for one in ranked]
        costs = [one.estimated_us * 1.15 ** numbers[:place].count(one.number) for place, one in enumerate(ranked)]
        plans = (self.plan_of(ranked[place]) for place in sorted(range(len(ranked)), key=costs.__getitem__))
        lean = (plan for plan in plans if plan.schedule != best.schedule and plan.workspace_bytes < WORKSPACE_LIMIT)
        return list(islice(lean, count))

    def shortlist(self, most_tokens: int) -> list[Plan]:
        """Returns a plan for each kernel that may be chosen at up to this many tokens, nearest first."""
        firsts = {candidate.number: candidate for candidate in reversed(self.ranked())}
        return [self.plan_of(candidate) for candidate in sorted(firsts.values(), key=lambda one: one.estimated_us)[:32]]

    def plan_of(self, candidate: Candidate) -> Plan:
        (gemm, gpu, asked, mode), (estimate, number, grid) = self.request, candidate
        footprint, details = self.footprints[number], self.details(number, grid)
        launches = [*details.copies, *[Launch("zeroing of the workspace")] * (footprint.reduction == "atomic")]
        launches.append(details.main)
        if footprint.finish_blocks:
            launches.append(details.finish._replace(blocks=grid.tiles * footprint.finish_blocks))
        whole_waves = -(-grid.whole_tiles // grid.workers) if grid.distribution == "stream_k" else None
        schedule = unchecked_schedule(
            distribution=grid.distribution,
            blocks=grid.workers * footprint.cluster_blocks or None,
            raster="column" if details.raster.bands_of_columns != footprint.transposed else "row",
            split_k=grid.splits,
            reduction=footprint.reduction,
            whole_waves=whole_waves if asked.whole_waves is None else asked.whole_waves,
            **details.fields,
        )
        nbytes = workspace_bytes(footprint, grid) + details.further_bytes
        if gemm.is_empty:
            launches, nbytes = [], 0
        choice = Choice(self.configs[number], footprint, grid, details.raster)
        return Plan(gemm, gpu, schedule, tuple(launches), estimate, mode, asked, nbytes, tuple(details.notes), choice)

    def _grids(self, footprint: Footprint, tiling: Tiling) -> Iterator[Grid]:
        asked, reserved = self.request.asked, self.request.mode.reserved_sms
        workers = asked_workers(footprint, asked, reserved)
        if footprint.reduction in STREAM_REDUCTIONS:
            return stream_grids(tiling, (workers,) if workers else self.stream_workers(footprint, tiling), asked)
        fixed = asked.split_k or footprint.reduction is None
        counts = (asked.split_k or 1,) if fixed else self.split_counts(footprint, tiling)
        return split_grids(tiling, footprint, counts, workers, asked, reserved)
