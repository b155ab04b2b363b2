"""Fits the cost model's rates to the times from race_designs.py, and prints them for planning/hopper/cost.py.

python tools/fit_costs.py times.json
python tools/fit_costs.py quantized.json --only e2m1_expansion promotion
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from gemmsmith.bench.command import SUITES
from gemmsmith.planning.hopper.cost import RATES, Load, Rates, estimate_us, pace_of
from gemmsmith.planning.hopper.grid import resident_workers
from gemmsmith.planning.schedule import from_text

# Races of plain products say little of the epilogue, and those long enough to reach the power limit are noisy.
STIFF = ("launch", "sm_instructions", "unhidden_share", "sustained_flops", "sustained_l2_bytes")
CASES = {str(case): case for suite in SUITES.values() for case in suite}


def read_race(race):
    case = CASES[race["case"]]
    operands = case.operands("meta")
    plans = [case.explained(operands, from_text(text), race["gpu"]).plans[0] for text in race["times"]]
    return plans, Load.of(plans[0].problem), np.array(list(race["times"].values()))


def estimates(plans, load, rates):
    designs = ((plan.hopper.block, plan.hopper.grid, plan.gpu) for plan in plans)
    return np.array(
        [
            estimate_us(load, b, pace_of(b, rates), grid, resident_workers(b, gpu, 0), gpu, rates)
            for b, grid, gpu in designs
        ]
    )


def changed(names, logarithms):
    return RATES._replace(
        **{name: getattr(RATES, name) * float(np.exp(own)) for name, own in zip(names, logarithms, strict=True)}
    )


def residuals(logarithms, names, races):
    """Above all, a case's fastest designs must be in the right order. Rates stay near the old ones unless it pays."""
    rates, parts = changed(names, logarithms), [logarithms * [1.0 if name in STIFF else 0.01 for name in names]]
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
    return polished(races, names, changed(names, found.x))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", choices=Rates._fields, default=Rates._fields, metavar="RATE")
    given = parser.parse_args()
    races = [read_race(race) for path in given.files for race in json.loads(path.read_text())]
    rates = fit(races, given.only)
    for name in given.only:
        print(f"    {name}: float = {getattr(rates, name):.3g}")
    for label, over in (("before", regrets(races, RATES)), ("after", regrets(races, rates))):
        print(f"the choice over the best {label}, on the cases fitted: mean {np.mean(over):.3f}, worst {max(over):.3f}")
