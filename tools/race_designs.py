"""On a Hopper GPU, times the planner's best few designs for each case of the suites, for fit_costs.py.

python tools/race_designs.py times.json medium decode deep grouped
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gemmsmith as gs
from gemmsmith.backends.hopper import compiler, launcher
from gemmsmith.bench import measure, timing
from gemmsmith.bench.command import SUITES
from gemmsmith.planning.planner import Mode, plan_of, ranked_designs
from gemmsmith.planning.schedule import to_text

DESIGNS = 12


def race(case):
    sets = measure.input_sets(case, "cuda")
    (plan,) = case.explained(sets[0], None).plans
    terms = plan.problem, plan.gpu, gs.Schedule(), Mode()
    plans = [plan_of(*terms, *design) for design in ranked_designs(*terms)[:DESIGNS]]
    with ThreadPoolExecutor() as pool:
        list(pool.map(compiler.cubin_of, map(launcher.source_of, plans)))
    products = {to_text(own.schedule): case.contenders("cuda", own.schedule)["gemmsmith"] for own in plans}
    measure.errors(case, products, *sets[0])
    products["rival"] = case.contenders("cuda", None)["rival"]
    times = timing.race(measure.calls_over(products, sets), seconds=0.2, rounds=5)
    rival, chosen = times.pop("rival"), next(iter(times.values()))
    print(f"{case}: ratio {rival / chosen:.3f}, best {rival / min(times.values()):.3f}", flush=True)
    return {"gpu": plan.gpu.name.lower(), "case": str(case), "rival": rival, "times": times}


if __name__ == "__main__":
    path, *suites = sys.argv[1:]
    Path(path).write_text(json.dumps([race(case) for suite in suites for case in SUITES[suite]]))
