"""The intervals of K-level's site weights, and the test that names a site."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import ttest_ind_from_stats

import fedsim
from fedsim.clients.klevel import Level, Problem
from fedsim.clients.klevel.problems import chance
from fedsim.clients.klevel.problems.chance import Sums
from fedsim.clients.klevel.problems.findings import HELD_OUT, NOISE, OWN, Findings
from fedsim.toolkit.data import Roster

from support import by_hospital, federation_of, visits


def test_the_standard_error_of_a_mean_help():
    # 1 and 3 have variance 1 and mean 2, so (1 + 2^2 / 2) / 12 rows = 1/4. One row alone is as unsure as it is large.
    assert chance.standard_error(np.array([1.0, 3.0]), 12) == pytest.approx(0.5)
    assert chance.standard_error(np.array([-0.3]), 1) == pytest.approx(0.3)


@pytest.mark.parametrize(("weights", "penalty"), [([0.35, 0.65], 0.003), ([0.1, 0.9], 0.01725), ([0.7, 0.7], 0)])
def test_the_tether_is_quadratic_and_then_linear(weights, penalty):
    # The stiffness is 0.008 + 0.002. A gap of 0.3 costs 0.3^2 / 2 / 0.15, and one of 0.8 costs 3 (0.8 - 0.45 / 2).
    assert chance.tether(torch.tensor(weights), 0, 0.008).item() == pytest.approx(penalty)


def test_a_margin_is_the_spread_of_the_weights_that_chance_helps_would_give():
    """The reference minimises the tethers less the helps' gains, under the constraint that the gaps add up to zero."""
    noises = np.array([0.001, 0.01, 0.05, 0.2])
    system = np.block([[np.diag((noises + 0.002) / 0.15), np.ones((4, 1))], [np.ones(4), 0]])
    helps = np.random.default_rng(0).normal(0, [*noises, 0], (20_000, 5))
    gaps = np.linalg.solve(system, helps.T)[:4]
    np.testing.assert_allclose(chance.margins(noises), np.quantile(np.abs(gaps), 0.95, axis=1), rtol=0.03)


@pytest.mark.parametrize(("shift", "reference"), [(0, 0.2), (-0.5, 0)], ids=["the others' mean", "at least zero"])
def test_a_site_is_tested_against_the_others_held_out_rows(shift, reference):
    own, held_out = np.array([0.2, 0.9, 1.0, 1.3, 1.6]), {"a": [9.0, 9.5], "b": [0.1, 0.2], "c": [0.2, 0.3]}
    found = chance.p_values(
        {"a": Sums.of(own), "b": Sums.of(own), "c": Sums.of(own[:1])},
        {site: Sums.of(np.add(rows, shift)) for site, rows in held_out.items()},
    )
    spread = own.std(ddof=1)  # the larger of the two
    expected = ttest_ind_from_stats(1.0, spread, 5, reference, spread, 4, alternative="greater").pvalue
    assert found == {"a": pytest.approx(2 * expected), "b": 1}


@pytest.mark.parametrize("sizes", [[100] * 6, [25] * 40, [10, 10, 2000]], ids=["six", "forty", "unequal"])
@pytest.mark.parametrize("shape", [0.1, 1])
def test_alike_sites_with_skewed_misfits_are_seldom_named(sizes, shape):
    rng = np.random.default_rng(0)

    def sums(share):
        return {str(site): Sums.of(rng.gamma(shape, size=round(share * rows))) for site, rows in enumerate(sizes)}

    assert sum(min(chance.p_values(sums(0.8), sums(0.2)).values()) < 0.01 for _ in range(200)) <= 6


FITS = {NOISE: 0.018, OWN: [100, 0, 9], HELD_OUT: [25, 0, 2]}
MISFITS = FITS | {OWN: [100, 50, 34]}


@pytest.mark.parametrize(
    ("summaries", "named", "words"),
    [
        ([FITS] * 3, [], "(the least p is 1, and naming takes under 0.01)"),
        ([FITS, MISFITS, FITS], ["b"], "the rows of site b (weight 0.50, 95% interval 0.39 to 0.61; p < 0.0001) worse"),
        ([FITS, MISFITS], [], "neither is named, and a low weight proves nothing. Their rows do disagree"),
        ([FITS, FITS, {}], [], "too few rows, or no answer, to test site c."),
        ([{}] * 3, [], "none could be tested"),
    ],
    ids=["alike", "one misfit", "two sites", "one silent", "all silent"],
)
def test_what_the_report_concludes(summaries, named, words):
    # Of three sites, the margin is 0.5 * 1.96 * 0.15 * sqrt(2/3) * 0.018 / 0.020 = 0.108.
    sites, logits = Roster("abc"[: len(summaries)]), torch.zeros(len(summaries))
    findings = Findings(sites, dict(zip(sites, summaries, strict=True)))
    assert words in findings.report(logits)[-1].text
    assert [site for site in sites if findings.describe(logits, site)["named"]] == named


def test_a_sites_summary_against_a_line_worked_out_in_numpy():
    scenario = {"data": "diabetes", "partition": {"clients": 2}, "model": "linear", "strategy": "klevel"}
    federation = federation_of(scenario, runtime={"precision": "float64"})
    hierarchy, data = federation.client._hierarchy, federation.partition.data_of("1", 1)
    point = np.random.default_rng(0).normal(size=len(hierarchy.start))
    pretrained, tuned, z, _ = point[2:].reshape(4, -1)

    def rows(level):
        batch = hierarchy.problem.sample(hierarchy.levels[level], data, None, None)
        return np.pad(batch["x"], ((0, 0), (0, 1)), constant_values=1), batch["y"].numpy()

    summary, (x, y) = federation.client.summarize(torch.from_numpy(point), data), rows(1)
    helps = (x @ pretrained - y) * (x @ z) * np.mean(1 / (1 + np.exp(-point[:2])))
    assert summary[NOISE] == pytest.approx(chance.standard_error(helps, len(y)))
    for name, (x, y) in {OWN: rows(1), HELD_OUT: rows(0)}.items():
        errors = np.abs(x @ tuned - y)
        assert summary[name] == pytest.approx([len(y), errors.sum(), np.square(errors).sum()])


class Surveying(Problem):
    """The gradient of x is the round of the last survey."""

    def levels(self):
        return [Level("x", torch.zeros(()), lambda v, batch: batch.surveyed * v.x, rows=None)]

    def survey(self, v, z, data):
        return {"surveyed": data.round}

    def figures(self, v, measured):
        return {"x": v.x.item()}


def test_a_survey_holds_for_twenty_rounds_and_through_a_resume():
    scenario = {"data": "wine", "partition": {"clients": 1}, "train": {"lr": 1.0}}
    scenario["strategy"] = {"name": "klevel", "variant": "dsgd", "problem": Surveying}
    fedsim.run(scenario | {"rounds": 10}, "out")
    assert fedsim.run(scenario | {"rounds": 30}, "out", resume=True).metrics["x"] == -(20 * 1 + 10 * 21)


def weighed(table, **settings):
    table.to_csv("visits.csv", index=False)
    scenario = by_hospital("visits.csv") | {"strategy": "klevel", "rounds": 1000, "evaluate": {"every": 0}}
    return fedsim.run(scenario | settings).clients.set_index("client")


@pytest.mark.slow
def test_six_sound_sites_keep_their_weights_and_none_is_named():
    """Twenty columns of noise give chance room to tell the sites apart."""
    rng = np.random.default_rng(0)
    table = visits(600).assign(hospital=rng.permutation(600) % 6)
    clients = weighed(table.join(pd.DataFrame(rng.normal(size=(600, 20))).add_prefix("noise")))
    assert clients["weight"].min() > 0.4 * clients["weight"].median()
    assert not clients["named"].any()


@pytest.mark.slow
def test_a_site_with_harder_cases_is_not_named():
    table = visits(3000)
    is_hard = (table["age"] + 20 * (table["smoker"] == "yes") - 55).abs() < 5
    assert not weighed(table.assign(hospital=table["hospital"].mask(is_hard, "Hard")), rounds=200)["named"].any()
