"""The maintainers' scripts."""

import json
import re

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends.hopper.planning.cost.rates import RATES
from gemmsmith.cli.bench.cases import SUITES
from gemmsmith.cli.bench.command import SUITES as ALL_SUITES
from gemmsmith.cli.bench.draws import drawn
from gemmsmith.planning.schedule import to_text
from tools import fit_costs, plot_headlines, race_plans


def estimates(plans, rates=None):
    races = fit_costs.Races([fit_costs.Race(plans, np.ones(len(plans)), 1)])
    return races.estimates(rates or races.rates)[:, 0].tolist()


def test_a_fit_finds_the_rate_that_made_the_times():
    true_rates, races = RATES._replace(second_kernel=2.5 * RATES.second_kernel), []
    for case in (*SUITES["deep"][::3], *SUITES["edges"][::5], ALL_SUITES["grouped"][0]):
        plans = race_plans.candidates(case, gs.Schedule(), 12, "h100")
        times = estimates(plans, true_rates)
        named = {to_text(plan.schedule): time for plan, time in zip(plans, times, strict=True)}
        races.append(fit_costs.read_race(json.dumps(race_plans.record(case, plans[0].gpu, named | {"rival": 1}))))
    best, races = [race.times.min() for race in races], fit_costs.Races(races)
    assert (races.chosen_times(RATES) / best).max() > 1.05
    rates = fit_costs.fit(races, ["second_kernel"])
    assert rates.second_kernel == pytest.approx(true_rates.second_kernel, rel=0.01)
    assert races.chosen_times(rates).tolist() == best
    assert "mean 1.000" in races.verdict(rates)


@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_the_fit_estimates_as_the_planner_does(backend):
    cases = [case for name in ("deep", "edges", "grouped", "fused", "fp8", "mxfp4") for case in ALL_SUITES[name][::4]]
    plans = [plan for case in cases for plan in race_plans.candidates(case, gs.Schedule(backend=backend), 3, "h100")]
    assert estimates(plans) == pytest.approx([plan.estimated_us for plan in plans], rel=1e-9)


def test_a_drawn_case_is_found_again_by_its_seed():
    case = drawn("mxfp4", 5)[0]
    plans = race_plans.candidates(case, gs.Schedule(), 3, "h100")
    times = {to_text(plan.schedule): 1.0 for plan in plans} | {"rival": 1}
    race = fit_costs.read_race(json.dumps(race_plans.record(case, plans[0].gpu, times, 5)))
    assert [plan.config for plan in race.plans] == [plan.config for plan in plans]


def test_the_readmes_figures_are_those_of_the_tables():
    readme = (plot_headlines.DOCS.parent / "README.md").read_text()
    quoted = re.findall(r"([\d.]+)×", readme.split("## Speed")[1].split("##")[0])
    means = [plot_headlines.figures(start)[0] for start in plot_headlines.HEADLINES]
    assert quoted and all(float(figure) in means for figure in quoted)
    of_models = re.findall(r"([\d.]+)×", readme.split("### Whole models")[1].split("##")[0])
    assert all(figure in (plot_headlines.DOCS / "performance.md").read_text() for figure in of_models)
    assert set(plot_headlines.model_ratios().values()) & set(map(float, of_models))
