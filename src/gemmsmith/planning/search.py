"""The one search for a plan: each kernel that a back end offers, on each grid worth an estimate.

A back end subclasses `Search` with its kernels and its cost model.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from gemmsmith.planning.extent import Extent, Tiling
from gemmsmith.planning.gpus import MIB
from gemmsmith.planning.grid import Footprint, Grid, Raster, workspace_bytes
from gemmsmith.planning.plan import Choice, Launch, Plan, Request
from gemmsmith.planning.schedule import ScheduleError, unchecked_schedule

WORKSPACE_LIMIT = 64 * MIB
_HOPELESS = 2  # Times the best estimate.
_SAME_KERNEL = 1.15  # What each better rival with the same kernel multiplies an estimate by.


class Option(NamedTuple):
    """A kernel config, with what the search needs of it at any size."""

    config: Any
    footprint: Footprint
    cost: Any = None  # For the back end's cost model.


class Candidate(NamedTuple):
    estimated_us: float
    option: Option
    grid: Grid

    @property
    def is_lean(self) -> bool:
        return bool(workspace_bytes(self.option.footprint, self.grid) < WORKSPACE_LIMIT)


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
    """The search for one request."""

    def __init__(self, request: Request) -> None:
        self.request, self.extent = request, Extent.of(request.gemm)

    @abstractmethod
    def options(self, count: int) -> Sequence[Option]:
        """Lists the plainest kernel, and then at least the `count` that are most promising at this very size."""

    @abstractmethod
    def shortlisted(self) -> Sequence[Option]:
        """Lists the kernels that the call chooses among, unless none of them can run."""

    @abstractmethod
    def shortlisted_up_to(self, most_tokens: int) -> Iterable[Option]:
        """Lists all that `shortlisted` gives at up to this many tokens, those for the nearest counts first."""

    @abstractmethod
    def grids(self, footprint: Footprint, tiling: Tiling) -> Iterator[Grid]:
        """Yields the grids worth an estimate, and raises at one that cannot run."""

    @abstractmethod
    def estimate_us(self, option: Option, grid: Grid) -> float: ...

    @abstractmethod
    def details(self, config: Any, grid: Grid) -> Details: ...

    def best_plan(self) -> Plan:
        """Returns the cheapest plan whose workspace is under the limit, or else the cheapest."""
        ranked, _ = self._ranked(self.shortlisted())
        if not ranked:
            ranked, refusals = self._ranked(self.options(1))
            if not ranked:
                raise ScheduleError(refusals[0])  # That of the plainest kernel, so it speaks of what the user set.
        return self._plan_of(next((found for found in ranked if found.is_lean), ranked[0]))

    def rivals(self, best: Plan, count: int) -> list[Plan]:
        """Returns the next best plans after `best`, with a preference for different kernels."""
        ranked, _ = self._ranked(self.options(count + 1))
        ranked = [rival for rival in ranked if rival.is_lean and rival.estimated_us < _HOPELESS * best.estimated_us]
        configs = [rival.option.config for rival in ranked]
        repeats = [configs[:place].count(config) for place, config in enumerate(configs)]
        costs = [rival.estimated_us * _SAME_KERNEL**earlier for rival, earlier in zip(ranked, repeats, strict=True)]
        plans = (self._plan_of(ranked[place]) for place in sorted(range(len(ranked)), key=costs.__getitem__))
        return list(islice((plan for plan in plans if plan.schedule != best.schedule), count))

    def shortlist(self, most_tokens: int) -> list[Plan]:
        """Returns a plan for each kernel that may be chosen at up to this many tokens. They serve only to compile."""
        options = {option.config: option for option in self.shortlisted_up_to(most_tokens)}.values()
        return [
            self._plan_of(Candidate(0.0, option, Grid(*self._tiling(option.footprint), 1, True))) for option in options
        ]

    def _tiling(self, footprint: Footprint) -> Tiling:
        return (self.extent.transposed if footprint.transposed else self.extent).tiling(*footprint.tile)

    def _ranked(self, options: Iterable[Option]) -> tuple[list[Candidate], list[str]]:
        """Returns the candidates, cheapest first, and why any option cannot run."""
        candidates, refusals = [], []
        for option in options:
            try:
                for grid in self.grids(option.footprint, self._tiling(option.footprint)):
                    candidates.append(Candidate(self.estimate_us(option, grid), option, grid))
            except ScheduleError as error:
                refusals.append(str(error))  # Its frames would keep the caller's tensors alive.
        return sorted(candidates, key=lambda candidate: candidate.estimated_us), refusals

    def _plan_of(self, candidate: Candidate) -> Plan:
        (gemm, gpu, asked, mode), (estimate, (config, footprint, _), grid) = self.request, candidate
        details = self.details(config, grid)
        launches = [*details.copies, *[Launch("zeroing of the workspace")] * (footprint.reduction == "atomic")]
        launches.append(details.main)
        if footprint.finish_blocks:
            launches.append(details.finish._replace(blocks=grid.tiles * footprint.finish_blocks))
        whole_waves = -(-grid.whole_tiles // grid.workers) if grid.streams else None
        schedule = unchecked_schedule(
            distribution=grid.distribution,
            blocks=grid.workers * footprint.cluster_blocks or None,
            raster="column" if details.raster.bands_of_columns != footprint.transposed else "row",
            split_k=grid.splits,
            reduction=footprint.reduction,
            whole_waves=whole_waves if asked.whole_waves is None else asked.whole_waves,
            precision=gemm.precision,
            **details.fields,
        )
        nbytes = workspace_bytes(footprint, grid) + details.further_bytes
        if gemm.is_empty:
            launches, nbytes = [], 0
        choice = Choice(config, footprint, grid, details.raster)
        return Plan(gemm, gpu, schedule, tuple(launches), estimate, mode, asked, nbytes, tuple(details.notes), choice)
