"""On a GPU, times the planner's best few designs for each case of the suites, for fit_costs.py.

python tools/race_designs.py times.json medium decode deep grouped [--backend triton]
"""

import argparse
import json
import multiprocessing
from pathlib import Path

import gemmsmith as gs
from gemmsmith import backends, timing
from gemmsmith.bench import measure
from gemmsmith.bench.command import SUITES
from gemmsmith.planning.plan import Mode
from gemmsmith.planning.planner import candidate_plans
from gemmsmith.planning.schedule import to_text


def candidates(case, asked, count):
    (plan,) = case.explained(case.operands("meta"), asked, "cuda").plans
    return candidate_plans(plan, asked, Mode(), count)


def compile_all(plans):
    kernels = {(plan.problem.epilogue, (plan.hopper or plan.triton)[0]): plan for plan in plans}
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.map(backends.compile_ahead, kernels.values(), chunksize=1)


def race(case, plans):
    sets = measure.input_sets(case, "cuda")
    products = {to_text(own.schedule): case.contenders("cuda", own.schedule)["gemmsmith"] for own in plans}
    measure.errors(case, products, *sets[0])
    products["rival"] = case.contenders("cuda", None)["rival"]
    times = timing.race(measure.calls_over(products, sets), seconds=0.15, rounds=3)
    rival, chosen = times.pop("rival"), next(iter(times.values()))
    print(f"{case}: ratio {rival / chosen:.3f}, best {rival / min(times.values()):.3f}", flush=True)
    return {"gpu": plans[0].gpu.name.lower(), "case": str(case), "rival": rival, "times": times}


def main(path, cases, backend, count):
    plans = [candidates(case, gs.Schedule(backend=backend), count) for case in cases]
    compile_all([plan for own in plans for plan in own])
    races = []
    for case, own in zip(cases, plans, strict=True):
        races.append(race(case, own))
        path.write_text(json.dumps(races))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("file", type=Path)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--backend")
    parser.add_argument("--designs", type=int, default=12)
    given = parser.parse_args()
    main(given.file, [case for suite in given.suites for case in SUITES[suite]], given.backend, given.designs)
