"""Fits the cost model's rates to the times from race_plans.py, and prints them for its `Rates`.

python tools/fit_costs.py h100.jsonl h200.jsonl --hold-out
python tools/fit_costs.py quantized.jsonl --only e2m1_decoding promotion
python tools/fit_costs.py tiny.jsonl survey.jsonl --simt
"""

import argparse
import json
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares

from gemmsmith.backends.hopper.planning.cost import rates as hopper
from gemmsmith.backends.hopper.planning.cost import simt as simt_cost
from gemmsmith.backends.hopper.planning.cost.block import block_cost_of
from gemmsmith.backends.hopper.planning.cost.model import CostModel
from gemmsmith.backends.hopper.planning.cost.tile import Worker, tile_cost_of
from gemmsmith.backends.hopper.planning.cost.traffic import Traffic
from gemmsmith.backends.hopper.planning.geometry import oriented
from gemmsmith.backends.hopper.planning.traits import traits_of
from gemmsmith.backends.triton.planning import cost as triton
from gemmsmith.cli.bench.cases import Case
from gemmsmith.cli.bench.command import SUITES
from gemmsmith.cli.bench.draws import RANGES, drawn
from gemmsmith.planning.extent import Extent
from gemmsmith.planning.schedule import from_text

# The races say little of these, or only in plans that lose by far, so they move only when --only names them.
STIFF = (
    "memory_share",
    "staging_turn",
    "further_chunk",
    "sm_instructions",
    "lone_instructions",
    "sm_store_bytes",
    "promotion",
    "promotion_latency",
    "group_tile",
    "split_pairing",
    "sustained_l2_bytes",
)

_NUDGE = 1e-4  # Of a rate's logarithm, for the derivative.
_PULL = 0.04  # Towards the present rates, so that one which the races say little of stays sensible.
_SHARPNESS = 8  # A plan that takes 9% longer than the best counts half.
_COMMON_ERROR = 0.85  # How much is forgiven of an error that all of a case's plans share.


class Race(NamedTuple):
    plans: list
    times: np.ndarray
    rival: float


@lru_cache
def cases_of(seed):
    suites = SUITES.values() if seed is None else (drawn(name, seed) for name in RANGES)
    return {str(case): case for suite in suites for case in suite}


def read_race(line):
    race = json.loads(line)
    if fields := race["fields"]:
        case = Case(**fields | {"dtype": getattr(torch, fields["dtype"].removeprefix("torch."))})
    else:
        case = cases_of(race.get("seed"))[race["case"]]
    operands = case.operands("meta")
    plans = [case.explained(operands, from_text(text), race["gpu"]).plans[0] for text in race["times"]]
    return Race(plans, np.array(list(race["times"].values())), race["rival"])


def stacked(items):
    """Turns alike records into one whose numbers are arrays, with a row for each. What they agree on stays."""
    first = items[0]
    if isinstance(first, tuple):
        return tuple.__new__(type(first), map(stacked, zip(*items, strict=True)))
    width = max(item.size if isinstance(item, np.ndarray) else 0 for item in items)
    if not width and all(item == first for item in items):
        return first
    result = np.empty((len(items), max(1, width)))
    for row, item in enumerate(items):
        result[row] = item
    return result


def rows_of(record, rows):
    if isinstance(record, tuple):
        return tuple.__new__(type(record), (rows_of(field, rows) for field in record))
    return record[rows] if isinstance(record, np.ndarray) else record


class HopperEstimates:
    """Estimates all plans at once. Each rate is an array, and the result has a column for each of its values."""

    rates = hopper.RATES

    def __init__(self, plans):
        self._count, self._blocks, alike = len(plans), {}, defaultdict(list)
        for place, plan in enumerate(plans):
            gemm, (config, footprint, grid, _) = plan.gemm, plan.choice
            traffic = Traffic.of(gemm, traits_of(gemm), gemm.token_axis)
            model = CostModel.of(traffic, Extent.of(gemm), plan.gpu, None)
            model = model._replace(extent=model.extent._replace(members=()))
            block = self._blocks.setdefault((config, traffic.lines), len(self._blocks))
            worker = Worker(None, oriented(config.cluster, config.swap), config.reduction, config.on_chip_splits)
            kind = plan.gpu, traffic.main_loop, traffic.grouping, traffic.has_bundles, config.reduction, config.swap
            alike[kind].append((place, block, (model, worker, footprint, grid)))
        self._groups = [
            (list(places), list(blocks), stacked(rest))
            for places, blocks, rest in (zip(*rows, strict=True) for rows in alike.values())
        ]

    def __call__(self, rates):
        costs = stacked([block_cost_of(config, lines, rates) for config, lines in self._blocks])
        result = np.empty((self._count, len(rates[0])))
        for places, blocks, (model, worker, footprint, grid) in self._groups:
            cost = tile_cost_of(worker._replace(block=rows_of(costs, blocks)), model.traffic, rates)
            result[places] = model._replace(rates=rates).estimate_us(cost, footprint, grid)
        return result


class EstimatesInTurn:
    """For a cost model that takes one plan and one set of rates at a time."""

    def __init__(self, model, plans):
        self.rates, self._estimate = model.RATES, model.estimate_us
        self._plans = [
            (one.config, one.choice.grid, one.gemm.bytes if model is triton else one.gemm, one.gpu) for one in plans
        ]

    def __call__(self, rates):
        columns = [type(rates)(*values) for values in np.array(rates).T.tolist()]
        return np.array([[self._estimate(*plan, column) for column in columns] for plan in self._plans])


class Races:
    """The plans of all races, end to end. Those of the kernel that is not being fitted keep their estimates."""

    def __init__(self, races, simt=False):
        plans = [plan for race in races for plan in race.plans]
        self._fixed = np.array([plan.estimated_us for plan in plans])[:, None]
        self._fitted = [place for place, plan in enumerate(plans) if (plan.schedule.pipeline == "simt") == simt]
        fitted = [plans[place] for place in self._fitted]
        model = simt_cost if simt else triton if plans[0].schedule.backend == "triton" else None
        self._estimates = EstimatesInTurn(model, fitted) if model else HopperEstimates(fitted)
        self.rates, self._races, counts = self._estimates.rates, races, [len(race.plans) for race in races]
        self._starts, self._race = np.cumsum([0, *counts[:-1]]), np.repeat(np.arange(len(races)), counts)
        self._times = np.concatenate([race.times for race in races])[:, None]

    def estimates(self, *all_rates):
        estimates = self._fixed.repeat(len(all_rates), 1)
        estimates[self._fitted] = self._estimates(type(self.rates)(*np.array(all_rates).T))
        return estimates

    def _over_races(self, combine, values):
        return combine.reduceat(values, self._starts)[self._race]

    def weights(self, rates):
        """The plans that matter are those that are fast, and those that the model takes to be."""
        nearness = [self._over_races(np.minimum, times) / times for times in (self._times, self.estimates(rates))]
        weights = np.maximum(*nearness) ** _SHARPNESS
        return weights / self._over_races(np.add, weights)

    def errors(self, weights, *all_rates):
        errors = np.log(self.estimates(*all_rates) / self._times)
        return (errors - _COMMON_ERROR * self._over_races(np.add, errors * weights)) * weights**0.5

    def chosen_times(self, rates):
        estimates = np.split(self.estimates(rates)[:, 0], self._starts[1:])
        return np.array([race.times[times.argmin()] for race, times in zip(self._races, estimates, strict=True)])

    def verdict(self, rates):
        chosen = self.chosen_times(rates)
        over, ratios = (
            chosen / [race.times.min() for race in self._races],
            [race.rival for race in self._races] / chosen,
        )
        return (
            f"the choice over the best: mean {over.mean():.3f}, 95th percentile {np.percentile(over, 95):.3f}; against "
            f"the rival: geometric mean {np.exp(np.log(ratios).mean()):.3f}, "
            f"5th percentile {np.percentile(ratios, 5):.3f}"
        )


def fit(races, names, rounds=2):
    """Returns the rates that rank the plans best. They stay near the present ones unless it pays."""
    logarithms, pull = np.zeros(len(names)), _PULL * np.eye(len(names))

    def rates_at(point):
        factors = zip(names, np.exp(point).tolist(), strict=True)
        return races.rates._replace(**{name: getattr(races.rates, name) * factor for name, factor in factors})

    def residuals(point, weights):
        return np.concatenate([races.errors(weights, rates_at(point))[:, 0], pull @ point])

    def derivatives(point, weights):
        errors = races.errors(weights, rates_at(point), *map(rates_at, point + _NUDGE * np.eye(len(names))))
        return np.concatenate([(errors[:, 1:] - errors[:, :1]) / _NUDGE, pull])

    for _ in range(rounds):
        given = (races.weights(rates_at(logarithms)),)
        logarithms = least_squares(
            residuals, logarithms, derivatives, args=given, loss="soft_l1", f_scale=0.02, max_nfev=8
        ).x
    return rates_at(logarithms)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", metavar="RATE")
    parser.add_argument("--hold-out", action="store_true", help="fit every other case, and judge on the rest too")
    parser.add_argument("--simt", action="store_true", help="fit the rates of pipeline='simt'")
    given = parser.parse_args()
    read = [read_race(line) for path in given.files for line in path.read_text().splitlines()]
    shares = {"fitted": read[::2], "not fitted": read[1::2]} if given.hold_out else {"fitted": read}
    parts = {label: Races(races, given.simt) for label, races in shares.items()}
    names = given.only or [name for name in parts["fitted"].rates._fields if name not in STIFF]
    rates = fit(parts["fitted"], names)
    for name in names:
        print(f"    {name}: float = {getattr(rates, name):.3g}")
    for label, part in parts.items():
        print(f"{label}, before: {part.verdict(part.rates)}\n{label}, after: {part.verdict(rates)}")
