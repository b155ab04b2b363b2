"""The maintainers' scripts."""

import json
import re

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends.hopper.planning.rates import RATES
from gemmsmith.cli.bench.cases import SUITES
from gemmsmith.cli.bench.command import SUITES as ALL_SUITES
from gemmsmith.planning.schedule import to_text
from tools import fit_costs, plot_headlines, race_plans


def test_a_fit_finds_the_rate_that_made_the_times():
    true_rates, races = RATES._replace(second_kernel=2.5 * RATES.second_kernel), []
    for case in (*SUITES["deep"][::3], *SUITES["edges"][::5], ALL_SUITES["grouped"][0]):
        plans = race_plans.candidates(case, gs.Schedule(), 12, "h100")
        times = fit_costs.estimates(plans, true_rates)
        named = {to_text(plan.schedule): time for plan, time in zip(plans, times, strict=True)}
        races.append(fit_costs.read_race(json.dumps(race_plans.record(case, plans[0].gpu, named | {"rival": 1}))))
    assert fit_costs.regrets(races, RATES).max() > 1.05
    rates = fit_costs.fit(races, ["second_kernel"])
    assert rates.second_kernel == pytest.approx(true_rates.second_kernel, rel=0.01)
    assert np.all(fit_costs.regrets(races, rates) == 1)
    assert "mean 1.000" in fit_costs.verdict(races, rates)


def test_the_readmes_figures_are_those_of_the_tables():
    readme = (plot_headlines.DOCS.parent / "README.md").read_text()
    quoted = re.findall(r"([\d.]+)×", readme.split("## Speed")[1].split("##")[0])
    means = [plot_headlines.figures(start)[0] for start in plot_headlines.HEADLINES]
    assert quoted and all(float(figure) in means for figure in quoted)
