"""Fits the cost model's rates to the times from race_designs.py, and prints them for planning/cost.py.

python tools/fit_costs.py times.json
"""

import json
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from gemmsmith.bench.command import SUITES
from gemmsmith.planning.cost import RATES, Load, Rates, estimate_us, pace_of
from gemmsmith.planning.grid import resident_workers
from gemmsmith.planning.schedule import from_text

# Races of plain products say little of the epilogue, and those long enough to reach the power limit are noisy.
STIFF = ("launch", "sm_instructions", "unhidden_share", "sustained_flops", "sustained_l2_bytes")
STIFFNESS = np.array([1.0 if name in STIFF else 0.01 for name in Rates._fields])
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


def residuals(logarithms, races):
    """Above all, a case's fastest designs must be in the right order. Rates stay near the old ones unless it pays."""
    rates, parts = Rates(*np.exp(logarithms)), [STIFFNESS * (logarithms - np.log(RATES))]
    for plans, load, times in races:
        errors, weights = np.log(estimates(plans, load, rates) / times), (times.min() / times) ** 4
        parts.append((errors - 0.75 * np.average(errors, weights=weights)) * weights / np.linalg.norm(weights))
    return np.concatenate(parts)


def regrets(races, rates):
    return [times[estimates(plans, load, rates).argmin()] / times.min() for plans, load, times in races]


def polished(races, rates):
    """Least squares is blind to which of two near-equal designs wins, so each rate is then nudged if that pays."""
    best = np.mean(np.square(np.log(regrets(races, rates)) + 0.03))
    for name in [name for name in Rates._fields if name not in STIFF] * 2:
        for factor in (0.97, 1.03, 0.85, 1.15, 0.5, 2):
            trial = rates._replace(**{name: getattr(rates, name) * factor})
            if (loss := np.mean(np.square(np.log(regrets(races, trial)) + 0.03))) < 0.97 * best:
                rates, best = trial, loss
    return rates


def fit(races):
    found = least_squares(residuals, np.log(RATES), args=(races,), loss="soft_l1", f_scale=0.02, max_nfev=30)
    return polished(races, Rates(*np.exp(found.x).tolist()))


if __name__ == "__main__":
    races = [read_race(race) for path in sys.argv[1:] for race in json.loads(Path(path).read_text())]
    rates = fit(races)
    for name, value in rates._asdict().items():
        print(f"    {name}: float = {value:.3g}")
    over = regrets(races, rates)
    print(f"the choice over the best, on the cases fitted: mean {np.mean(over):.3f}, worst {max(over):.3f}")
