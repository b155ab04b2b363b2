"""On a GPU, times the planner's best few plans for each case, for fit_costs.py.

python tools/race_plans.py times.jsonl medium decode deep grouped [--backend triton]
python tools/race_plans.py times.jsonl medium decode deep fp8 mxfp4 fp32 tf32 tiny survey --seed 1
python tools/race_plans.py times.jsonl large --seed 1 --sustained --plans 6 --seconds 0.3
python tools/race_plans.py times.jsonl edges --shapes shapes.csv --random 200
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.backends import candidate_plans
from gemmsmith.cli.bench import measure
from gemmsmith.cli.bench.cases import Case, random_cases
from gemmsmith.cli.bench.command import SUITES
from gemmsmith.cli.bench.draws import drawn
from gemmsmith.cli.bench.shapes import read_shapes
from gemmsmith.planning.schedule import to_text
from gemmsmith.runtime import timing

MOST_BYTES = 2 * 10**9
SEED = 2  # Not that of the `random` suite, which is then never fitted.


def candidates(case, asked, count, gpu):
    (plan,) = case.explained(case.operands("meta"), asked, gpu).plans
    return candidate_plans(plan, asked, plan.mode, count)


def race(case, plans, seconds, method):
    sets = measure.input_sets(case, "cuda")
    products = {to_text(plan.schedule): case.contenders("cuda", plan.schedule)["gemmsmith"] for plan in plans}
    with case.precision():
        measure.errors(case, products, *sets[0])
        products["rival"] = case.contenders("cuda", None)["rival"]
        return method(measure.calls_over(products, sets), seconds, rounds=3)


def record(case, gpu, times, seed=None):
    """A case of a suite is known by its name and seed, and any dense one by its fields."""
    rival, fields = times.pop("rival"), asdict(case) | {"dtype": str(case.dtype)} if type(case) is Case else None
    print(f"{case}: ratio {rival / next(iter(times.values())):.3f}, best {rival / min(times.values()):.3f}", flush=True)
    return {"gpu": gpu.name.lower(), "case": str(case), "seed": seed, "fields": fields, "rival": rival, "times": times}


def main(path, cases, seed, backend, count, seconds, method):
    plans = [candidates(case, gs.Schedule(backend=backend), count, "cuda") for case in cases]
    backends.compile_all(plan for rivals in plans for plan in rivals)
    with path.open("w") as file:  # A line for each case, so that a run that is cut short is still of use.
        for case, rivals in zip(cases, plans, strict=True):
            times = race(case, rivals, seconds, method)
            print(json.dumps(record(case, rivals[0].gpu, times, seed)), file=file, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("file", type=Path)
    parser.add_argument("suites", nargs="*", help=", ".join(SUITES))
    parser.add_argument("--shapes", type=Path, help="a file as for gemmsmith bench; rows over 2 GB are skipped")
    parser.add_argument("--random", type=int, default=0, metavar="COUNT")
    parser.add_argument("--seed", type=int, help="draw the suites' shapes; a seed that is fitted must not be reported")
    parser.add_argument("--sustained", action="store_true", help="time each plan alone, for --seconds at a turn")
    parser.add_argument("--backend")
    parser.add_argument("--plans", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=0.15, help="for each case; 0 gives each plan three samples")
    given = parser.parse_args()
    suites = [SUITES[name] if given.seed is None else drawn(name, given.seed) for name in given.suites]
    cases = [case for suite in suites for case in suite] + random_cases(given.random, SEED)
    cases += [case for case in (read_shapes(given.shapes) if given.shapes else ()) if case.bytes <= MOST_BYTES]
    method = timing.sustained if given.sustained else timing.race
    main(given.file, cases, given.seed, given.backend, given.plans, given.seconds, method)
