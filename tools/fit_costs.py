"""Fits the cost model's rates to the times from race_designs.py, and prints them for its cost.py.

python tools/fit_costs.py times.json
python tools/fit_costs.py quantized.json --only e2m1_expansion promotion
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from gemmsmith.bench.command import SUITES
from gemmsmith.planning.hopper import cost as hopper
from gemmsmith.planning.hopper.grid import resident_workers
from gemmsmith.planning.schedule import from_text
from gemmsmith.planning.triton import cost as triton

# Races of plain products say little of Hopper's epilogue, and those long enough to reach the power limit are noisy.
STIFF = ("launch", "memory_share", "sm_instructions", "unhidden_share", "sustained_flops", "sustained_l2_bytes")
CASES = {str(case): case for suite in SUITES.values() for case in suite}


def read_race(race):
    case = CASES[race["case"]]
    operands = case.operands("meta")
    plans = [case.explained(operands, from_text(text), race["gpu"]).plans[0] for text in race["times"]]
    return plans, hopper.Load.of(plans[0].problem), np.array(list(race["times"].values()))


def estimate(plan, load, rates):
    if plan.triton:
        return triton.estimate_us(plan.triton.design, plan.triton.grid, load.bytes, plan.gpu, rates)
    block, grid, gpu = plan.hopper.block, plan.hopper.grid, plan.gpu
    return hopper.estimate_us(
        load, block, hopper.pace_of(block, rates), grid, resident_workers(block, gpu, 0), gpu, rates
    )


def estimates(plans, load, rates):
    return np.array([estimate(plan, load, rates) for plan in plans])


def present_rates(races):
    return triton.RATES if races[0][0][0].triton else hopper.RATES


def changed(rates, names, logarithms):
    return rates._replace(
        **{name: getattr(rates, name) * float(np.exp(own)) for name, own in zip(names, logarithms, strict=True)}
    )


def residuals(logarithms, names, races):
    """Above all, a case's fastest designs must be in the right order. Rates stay near the old ones unless it pays."""
    rates, parts = (
        changed(present_rates(races), names, logarithms),
        [logarithms * [1.0 if name in STIFF else 0.01 for name in names]],
    )
    for plans, load, times in races:
        errors, weights = np.log(estimates(plans, load, rates) / times), (times.min() / times) ** 4
        parts.append((errors - 0.75 * np.average(errors, weights=weights)) * weights / np.linalg.norm(weights))
    return np.concatenate(parts)


def regrets(races, rates):
    return [times[estimates(plans, load, rates).argmin()] / times.min() for plans, load, times in races]


def polished(races, names, rates):
    """Least squares is blind to which of two near-equal designs wins, so each rate is then nudged if that pays."""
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
    given = parser.parse_args()
    races = [read_race(race) for path in given.files for race in json.loads(path.read_text())]
    names = given.only or present_rates(races)._fields
    rates = fit(races, names)
    for name in names:
        print(f"    {name}: float = {getattr(rates, name):.3g}")
    for label, over in (("before", regrets(races, present_rates(races))), ("after", regrets(races, rates))):
        print(f"the choice over the best {label}, on the cases fitted: mean {np.mean(over):.3f}, worst {max(over):.3f}")
