"""On a Hopper GPU, times the planner's best few designs for each case of the suites, for fit_costs.py.

python tools/race_designs.py times.json medium decode deep
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.backends.hopper import compiler, launcher
from gemmsmith.bench import measure, timing
from gemmsmith.bench.cases import SUITES
from gemmsmith.planning.planner import Mode, plan_of, ranked_designs
from gemmsmith.planning.schedule import to_text

DESIGNS = 12


def race(case):
    sets = measure.input_sets(case, "cuda")
    problem, gpu = gs.explain(gs.matmul, *sets[0]).plans[0].problem, backends.gpu_of(sets[0][0].device)
    terms = problem, gpu, gs.Schedule(), Mode()
    plans = [plan_of(*terms, *design) for design in ranked_designs(*terms)[:DESIGNS]]
    with ThreadPoolExecutor() as pool:
        list(pool.map(compiler.cubin_of, map(launcher.source_of, plans)))
    products = {to_text(plan.schedule): partial(gs.matmul, schedule=plan.schedule) for plan in plans}
    measure.errors(case, products, *sets[0])
    times = timing.race(measure.calls_over({"rival": torch.matmul} | products, sets), seconds=0.2, rounds=5)
    rival, chosen = times.pop("rival"), next(iter(times.values()))
    print(f"{case}: ratio {rival / chosen:.3f}, best {rival / min(times.values()):.3f}", flush=True)
    sizes = [case.m, case.n, case.k, case.layout, case.batches]
    return {"gpu": gpu.name.lower(), "case": sizes, "rival": rival, "times": times}


if __name__ == "__main__":
    path, *suites = sys.argv[1:]
    Path(path).write_text(json.dumps([race(case) for suite in suites for case in SUITES[suite]]))
