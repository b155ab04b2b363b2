"""Fits the cost model's rates to the times from race_plans.py, and prints them for its `Rates`.

python tools/fit_costs.py times.jsonl --hold-out
python tools/fit_costs.py quantized.jsonl --only e2m1_decoding promotion
"""

import argparse
import json
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares

from gemmsmith.backends.hopper.planning import rates as hopper
from gemmsmith.backends.hopper.planning.cost import CostModel
from gemmsmith.backends.hopper.planning.space import option_of
from gemmsmith.backends.hopper.planning.traffic import Traffic
from gemmsmith.backends.hopper.planning.traits import traits_of
from gemmsmith.backends.triton.planning import cost as triton
from gemmsmith.cli.bench.cases import Case
from gemmsmith.cli.bench.command import SUITES
from gemmsmith.planning.extent import Extent
from gemmsmith.planning.schedule import from_text

# Races of plain products say little of Hopper's epilogue, and those long enough to reach the power limit are noisy.
STIFF = ("memory_share", "sm_instructions", "sustained_flops", "sustained_l2_bytes")
CASES = {str(case): case for suite in SUITES.values() for case in suite}

option_with = lru_cache(maxsize=1 << 16)(option_of)


class Race(NamedTuple):
    plans: list
    times: np.ndarray
    rival: float


def read_race(line):
    race = json.loads(line)
    if fields := race["fields"]:
        case = Case(**fields | {"dtype": getattr(torch, fields["dtype"].removeprefix("torch."))})
    else:
        case = CASES[race["case"]]
    operands = case.operands("meta")
    plans = [case.explained(operands, from_text(text), race["gpu"]).plans[0] for text in race["times"]]
    return Race(plans, np.array(list(race["times"].values())), race["rival"])


def estimates(plans, rates):
    """The plans are for one Gemm."""
    gemm, gpu = plans[0].gemm, plans[0].gpu
    if plans[0].schedule.backend == "triton":
        return np.array([triton.estimate_us(plan.config, plan.choice.grid, gemm.bytes, gpu, rates) for plan in plans])
    model = CostModel.of(Traffic.of(gemm, traits_of(gemm), gemm.token_axis), Extent.of(gemm), gpu, rates)
    costs = [option_with(plan.config, model.traffic, gpu, 0, rates).cost for plan in plans]
    return np.array([model.estimate_us(cost, *plan.choice[1:3]) for cost, plan in zip(costs, plans, strict=True)])


def present_rates(races):
    return triton.RATES if races[0].plans[0].schedule.backend == "triton" else hopper.RATES


def changed(rates, names, logarithms):
    return rates._replace(
        **{
            name: getattr(rates, name) * float(np.exp(logarithm))
            for name, logarithm in zip(names, logarithms, strict=True)
        }
    )


def residuals(logarithms, names, races):
    """Above all, a case's fastest plans must be in the right order. Rates stay near the old ones unless it pays."""
    rates, parts = (
        changed(present_rates(races), names, logarithms),
        [logarithms * [1.0 if name in STIFF else 0.01 for name in names]],
    )
    for plans, times, _ in races:
        errors, weights = np.log(estimates(plans, rates) / times), (times.min() / times) ** 4
        parts.append((errors - 0.75 * np.average(errors, weights=weights)) * weights / np.linalg.norm(weights))
    return np.concatenate(parts)


def chosen_times(races, rates):
    return np.array([race.times[estimates(race.plans, rates).argmin()] for race in races])


def regrets(races, rates):
    return chosen_times(races, rates) / [race.times.min() for race in races]


def verdict(races, rates):
    over, ratios = regrets(races, rates), [race.rival for race in races] / chosen_times(races, rates)
    return (
        f"the choice over the best: mean {over.mean():.3f}, 95th percentile {np.percentile(over, 95):.3f}; against the "
        f"rival: geometric mean {np.exp(np.log(ratios).mean()):.3f}, 5th percentile {np.percentile(ratios, 5):.3f}"
    )


def polished(races, names, rates):
    """Least squares is blind to which of two near-equal plans wins, so each rate is then nudged if that pays."""
    best = np.mean(np.square(np.log(regrets(races, rates)) + 0.03))
    for name in [name for name in names if name not in STIFF] * 2:
        for factor in (0.97, 1.03, 0.85, 1.15, 0.5, 2):
            trial = rates._replace(**{name: getattr(rates, name) * factor})
            if (loss := np.mean(np.square(np.log(regrets(races, trial)) + 0.03))) < 0.97 * best:
                rates, best = trial, loss
    return rates


def fit(races, names):
    start = np.zeros(len(names))
    found = least_squares(residuals, start, args=(names, races), loss="soft_l1", f_scale=0.02, max_nfev=30)
    return polished(races, names, changed(present_rates(races), names, found.x))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", metavar="RATE")
    parser.add_argument("--hold-out", action="store_true", help="fit every other case, and judge on the rest too")
    given = parser.parse_args()
    races = [read_race(line) for path in given.files for line in path.read_text().splitlines()]
    parts = {"fitted": races[::2], "not fitted": races[1::2]} if given.hold_out else {"fitted": races}
    names = given.only or present_rates(races)._fields
    rates = fit(parts["fitted"], names)
    for name in names:
        print(f"    {name}: float = {getattr(rates, name):.3g}")
    for label, part in parts.items():
        print(f"{label}, before: {verdict(part, present_rates(races))}\n{label}, after: {verdict(part, rates)}")
