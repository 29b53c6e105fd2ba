"""FedIT and its baselines through the round loop."""

import html
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fedsim
from fedsim.api import write_report
from fedsim.cli.results import describe_run
from fedsim.clients.independence.baselines import Spearman
from fedsim.clients.independence.client import IndependenceClient
from fedsim.strategies import FedIT
from fedsim.strategies.fedit import independence_test, pooling

from support import HOSTILE, clients_csv, federation_of, needs_data, read_csv, write

SCENARIO = """
    data: {source: survey.csv}
    partition: {name: site, column: clinic}
    strategy: {name: fedit, x: [age], y: [blood_pressure], permutations: 199}
"""
SCREENING = {"strategy.x": [], "strategy.y": []}


@pytest.fixture(autouse=True)
def survey(_in_an_empty_folder):
    """Pressure follows age a little, with a sign that differs by clinic. Sex sets both height and shoe."""
    rng, sizes = np.random.default_rng(0), {"North": 130, "South": 150, "Zürich": 170}
    clinic, n = rng.permutation(np.repeat(list(sizes), list(sizes.values()))), sum(sizes.values())
    age, is_male = rng.integers(20, 80, n), rng.random(n) < 0.5
    table = pd.DataFrame({"clinic": clinic, "age": age, "sex": np.where(is_male, "m", "f")})
    table["blood_pressure"] = (120 + np.where(clinic == "North", -0.3, 0.15) * (age - 50) + rng.normal(0, 9, n)).round()
    table["height"], table["shoe"] = (2 * is_male + rng.normal(size=(2, n))).round(2)
    table["region"] = rng.choice(["hill", "town", "coast", "plain"], n)
    table.to_csv("survey.csv", index=False)
    write("survey.yaml", SCENARIO)
    return table


def run(out=None, resume=False, **overrides):
    return fedsim.run("survey.yaml", out, resume=resume, overrides=overrides)


def direct(table, *columns, **options):
    sites = {name: [rows[side] for side in columns] for name, rows in table.groupby("clinic")}
    return independence_test(sites, nan_policy="omit", **{"permutations": 199} | options)


def said(finished):
    return " ".join(exhibit.get("text", "") for exhibit in finished.details["exhibits"])


@pytest.mark.parametrize("runtime", ["local", "flower"])
@pytest.mark.parametrize("variant", ["combined", "S", "M", "ML"])
def test_a_run_equals_the_plain_function(survey, variant, runtime):
    finished = run(seed=4, runtime=runtime, strategy={"variant": variant, "y": "shoe"})
    result = direct(survey, "age", "shoe", variant=variant, seed=4)
    assert finished.metrics["p_value"] == result.pvalue > 0.02
    assert finished.metrics["statistic"] == pytest.approx(result.statistic, abs=1e-12)
    assert {row["client"]: float(row["weight"]) for row in clients_csv(finished)} == pytest.approx(result.weights)
    assert finished.metrics.get("effect") == pytest.approx(result.effect)
    assert (finished.rounds, finished.model_sha256) == (1, None)


def test_vectors_categories_strata_and_gaps_equal_the_plain_function(survey):
    survey.loc[:6, "region"], survey.loc[5:9, "sex"] = None, None
    survey.to_csv("survey.csv", index=False)
    finished = run(strategy={"x": ["Height", "region"], "y": "shoe", "given": ["sex"], "basis": "cosine"})
    result = direct(survey, ["height", "region"], "shoe", "sex", basis="cosine")
    assert finished.metrics["p_value"] == result.pvalue > 0.05
    assert (finished.metrics["rows"], finished.metrics["missing_rows"]) == (440, 10)
    assert "no evidence that (height, region) and shoe are dependent, given sex" in said(finished)
    assert "fedsim's own, not the paper's" in said(finished)


def test_an_untidy_survey_runs_as_written(survey, caplog):
    untidy = pd.concat(
        [
            survey,
            survey[:1].assign(clinic="Tiny"),
            survey[:30].assign(clinic="School", age=12),
            survey[:2].assign(clinic=""),
        ],
        ignore_index=True,
    ).astype(object)
    untidy.loc[:2, "age"], untidy.loc[2:3, "blood_pressure"] = "n/a", ""
    junk = {
        "weight": ["70", "71.5", "refused", "inf", "1e999"],
        "income": ["1,234", "2,500"],
        "seen": ["01/02/2024", "03/04/2024", "soon"],
        "remark": ['said "no, thanks"\nand left', "a private matter", *HOSTILE],
        "blank": [""],
    }
    untidy.assign(**{name: np.resize(cells, len(untidy)) for name, cells in junk.items()}).to_csv("survey.csv")
    finished = run()
    assert finished.metrics["p_value"] == direct(survey[4:], "age", "blood_pressure").pvalue < 0.05
    # Four rows have a gap, and the floor withholds Tiny's one.
    assert [finished.metrics[name] for name in ("sites", "rows", "missing_rows")] == [3, 446, 5]
    reasons = {row["client"]: row["left_out"] for row in clients_csv(finished) if row["left_out"]}
    assert reasons == {"School": "age is constant", "Tiny": "it has under 2 complete rows"}
    assert "School, because age is constant" in said(finished)
    assert "446 rows at 3 of 5 sites" in describe_run(finished)
    assert "Rows without one are left out: 2" in caplog.messages[0]
    assert [message[:9] for message in caplog.messages[1:]] == ["Site Scho", "Site Tiny"]
    assert not any(b"private" in path.read_bytes() for path in finished.path.rglob("*") if path.is_file())
    assert fedsim.run(finished.path / "scenario.yaml").metrics == finished.metrics


@pytest.mark.parametrize(
    ("strategy", "reads"),
    [
        ("fedit", {"sum"}),
        ("fuit", {"sum"}),
        ("fisher", {"sum"}),
        ({"variant": "M"}, {"each"}),
        ({"variant": "ML"}, {"each"}),
    ],
    ids=str,
)
def test_only_the_selection_reads_single_sites(strategy, reads):
    federation = federation_of("survey.yaml", strategy=strategy)
    assert {part.read for part in federation.strategy.expects(federation.round(1, {})).values()} == reads


def test_what_a_site_sends_does_not_grow_with_its_rows():
    # 5 + 200 moments, 2 counts of rows and 3 standings, of 8 bytes, from each of 3 sites
    assert run(strategy={"variant": "S"}).history["bytes_up"].tolist() == [3 * 210 * 8]
    # and 3 + 200 for the one trend, and as many for the squares
    assert run().history["bytes_up"].tolist() == [3 * (210 + 2 * 203) * 8]


def test_the_result_needs_no_pooled_rows():
    class Deployed(FedIT):
        report_pooled = fedsim.Strategy.report_pooled

    simulated, deployed = run(), run(strategy=Deployed)
    assert simulated.metrics == deployed.metrics
    assert simulated.details["exhibits"][:-2] == deployed.details["exhibits"]


@pytest.mark.parametrize(("variant", "is_testing"), [("combined", True), ("ML", False), ("ML", True)])
def test_a_site_that_fails_is_left_out_of_every_shuffle(survey, variant, is_testing):
    class Failing(IndependenceClient):
        def work(self, instruction, state, data):
            assert (data.client, "shares" in instruction) != ("South", is_testing)
            return super().work(instruction, state, data)

    finished = run(client=Failing, strategy={"variant": variant, "y": "shoe"})
    assert finished.metrics["sites"] == 2
    assert "South, because it was not asked, or its reply did not count" in said(finished)
    if variant == "combined" or not is_testing:
        others = survey[survey["clinic"] != "South"]
        assert finished.metrics["p_value"] == direct(others, "age", "shoe", variant=variant).pvalue


def test_a_site_that_forgets_all_between_the_steps_still_tests_only_its_other_rows(survey):
    class Forgetful(IndependenceClient):
        def work(self, instruction, state, data):
            return super().work(instruction, {}, data)

    finished = run(client=Forgetful, strategy={"variant": "ML", "y": "shoe"})
    assert finished.metrics["statistic"] == pytest.approx(direct(survey, "age", "shoe", variant="ML").statistic)


def test_a_run_that_is_killed_after_its_round_reports_the_same():
    unbroken = run("out", strategy={"variant": "ML"})
    Path("out/summary.json").unlink()  # as if killed after the last checkpoint
    assert run("out", resume=True, strategy={"variant": "ML"}).details == unbroken.details


def test_a_run_of_the_earlier_defaults_resumes_without_stating_them():
    stored = run("out", strategy={"variant": "S"})
    write("survey.yaml", SCENARIO.replace(", permutations: 199", ""))
    assert run("out", resume=True).metrics == stored.metrics != run().metrics


def test_the_effect_follows_a_category_by_its_name(survey):
    finished = run(strategy={"x": "sex", "y": "height"})
    result = direct(survey, "sex", "height")
    figures = [finished.metrics[name] for name in ("effect", "effect_low", "effect_high")]
    assert figures == pytest.approx([result.effect, *result.effect_interval])
    assert 0.6 < figures[1] < figures[0] < figures[2] < 0.85
    assert (read_csv(finished.path / "pairs.csv")[0]["effect_of"], result.effect_of) == (
        "sex = m and height",
        "x = m and y",
    )
    assert f"within sites is {result.effect:.3f} (95% interval" in said(finished)
    assert "they go together" in said(finished)


def test_opposite_trends_are_given_no_direction(survey):
    survey[survey["clinic"] == "North"].pipe(
        lambda north: pd.concat([north, north.assign(clinic="Mirror", age=100 - north["age"])])
    ).to_csv("survey.csv", index=False)
    finished = run()
    assert (finished.metrics["p_value"], finished.metrics["effect"]) == (0.005, pytest.approx(0))
    assert "no one direction is shown" in said(finished)


def test_too_many_trends_leave_the_papers_statistic(survey):
    survey.assign(a=(survey["age"] % 11).map("a{}".format), b=(survey["age"] % 13).map("b{}".format)).to_csv(
        "survey.csv"
    )
    finished, papers = (run(strategy={"x": "a", "y": "b", "variant": variant}) for variant in ("combined", "S"))
    assert finished.metrics["p_value"] == papers.metrics["p_value"]
    assert "only the paper's statistic and no effect size: a and b" in said(finished)


def test_a_verdict_that_other_shuffles_could_turn_is_called_close():
    p_value = (clear := run(strategy={"y": "shoe"})).metrics["p_value"]
    assert "could turn" not in said(clear)
    assert "could turn" in said(run(strategy={"y": "shoe", "alpha": p_value + 0.01}))


def test_screening_finds_the_dependent_pairs(survey):
    survey.assign(name=[f"person {n}" for n in range(len(survey))]).to_csv("survey.csv", index=False)
    finished = run(**SCREENING, **{"data.categorical": "name"})
    pairs = pd.read_csv(finished.path / "pairs.csv").set_index(["x", "y"])
    found = set(pairs.index[pairs["dependent"] == "yes"])
    assert found == {("age", "blood_pressure"), ("height", "sex"), ("height", "shoe"), ("sex", "shoe")}
    assert (len(pairs), finished.metrics["dependent_pairs"]) == (15, 4)
    assert pairs["p_value"].min() == pytest.approx(1 / 301)  # 15 pairs / 0.05
    np.testing.assert_allclose(pairs["q_value"], stats.false_discovery_control(pairs["p_value"]))
    assert finished.metrics["p_value"] == pytest.approx(pairs["q_value"].min())
    assert pairs["p_value"]["age", "region"] == pytest.approx(direct(survey, "age", "region", permutations=300).pvalue)
    assert pairs["effect"]["age", "region"] == pytest.approx(direct(survey, "age", "region").effect)
    (graph,) = (exhibit for exhibit in finished.details["exhibits"] if exhibit["form"] == "graph")
    assert ({tuple(edge[:2]) for edge in graph["edges"]}, len(graph["nodes"])) == (found, 6)
    assert "free text have: name." in said(finished)


@pytest.mark.parametrize("strategy", ["fedit", {"variant": "ML"}, "fuit", "fisher"], ids=str)
def test_screening_within_strata_and_with_columns_that_sites_cannot_test(survey, strategy):
    survey.loc[survey["clinic"] == "North", "age"] = None
    survey.assign(year=2024, copy=survey["height"]).to_csv("survey.csv", index=False)
    columns = ["height", "shoe", "copy", "age", "year"]
    finished = run(strategy=strategy, **SCREENING, **{"strategy.given": "sex", "strategy.columns": columns})
    pairs = {(row["x"], row["y"]): row for row in read_csv(finished.path / "pairs.csv")}
    assert [pair for pair, row in pairs.items() if row["dependent"] == "yes"] == [("height", "copy")]
    assert [pairs["shoe", "year"][key] for key in ("p_value", "dependent")] == ["", "untested"]
    assert [pairs["shoe", "age"][key] for key in ("sites", "missing_rows", "left_out")] == ["2", "130", "North"]
    assert finished.metrics["pairs"] == 6
    assert "If the rows were pooled" in str(finished.details)


def test_the_baselines_are_arms_of_a_comparison(survey, with_reports):
    arms = {name: {"strategy": name} for name in ("fedit", "fuit", "fisher", "pooled-spearman")}
    arms["fisher"] = {"strategy": {"name": "fisher", "permutations": 199}}
    arms["ML"] = {"strategy.variant": "ML"}
    comparison = fedsim.compare("survey.yaml", overrides={"compare": {"arms": arms, "seeds": [0], "workers": 1}})
    p = comparison.table.set_index("arm")["mean"]
    own = [direct(rows, "age", "blood_pressure", variant="S").pvalue for _, rows in survey.groupby("clinic")]
    assert p["fisher"] == pytest.approx(stats.combine_pvalues(own).pvalue)
    assert p["pooled-spearman"] == pytest.approx(stats.spearmanr(survey["age"], survey["blood_pressure"]).pvalue)
    assert p["fedit"] == direct(survey, "age", "blood_pressure").pvalue
    assert p.between(0, 1).all()
    assert str(comparison).startswith("p_value is 0.0050 for fedit, ")
    assert "best" not in str(comparison)
    assert "rounds to" not in (comparison.path / "report.html").read_text()


def test_the_shipped_scenario_shows_both_findings():
    finished = fedsim.run("papers/fedit")
    hidden, made = describe_run(finished).split("Hidden by pooling: ")[1].split("Mostly made by pooling: ")
    assert "color_intensity and flavanoids (pooled Spearman -0.04, p = 0.57; FedIT p = 0.001)" in hidden
    assert "alcohol and proline (pooled Spearman 0.63, p < 0.0001; FedIT p = 0." in made
    by_site = finished.details["exhibits"][-1]["columns"]["by site"]
    assert {"0.75, 0.18, 0.45", "0.35, -0.03, -0.04"} < set(by_site)


@pytest.mark.parametrize(
    ("within", "pooled_rejects", "rejects", "verdict"),
    [
        ((0.4, 0.001), False, True, pooling.HIDDEN),
        ((0.0, 0.9), False, True, pooling.NO_TREND),
        ((0.0, 0.9), False, False, pooling.AGREES),
        ((0.1, 0.3), True, False, pooling.MADE),
        ((0.1, 0.01), True, False, pooling.MISSED),
        ((0.5, 0.06), True, False, pooling.MISSED),
        ((-0.1, 0.3), True, True, pooling.AGREES),
        ((-0.2, 0.01), True, True, pooling.REVERSED),
    ],
)
def test_pooling_is_blamed_only_for_its_own_faults(within, pooled_rejects, rejects, verdict):
    trends = pooling.Trends(Spearman(0.6, 0.0), Spearman(*within), [Spearman(*within), None])
    assert pooling.verdict(trends, pooled_rejects, rejects, 0.05) == verdict


def test_pooling_hides_opposite_trends_and_is_not_blamed_for_a_parabola():
    x, sign = np.tile(np.linspace(-1, 1, 41).round(2), 2), np.repeat([1, -1], 41)
    pd.DataFrame({"clinic": sign, "age": x, "opposite": sign * x, "bowl": x**2}).to_csv("survey.csv", index=False)
    assert "Hidden by pooling: age and opposite" in said(run(strategy={"y": "opposite"}))
    assert "No clear trend for Spearman to see: age and bowl" in said(run(strategy={"y": "bowl"}))


def test_the_report_concludes_and_keeps_names_as_text(survey):
    survey.rename(columns={"age": HOSTILE[0], "blood_pressure": HOSTILE[1]}).to_csv("survey.csv", index=False)
    finished = run(strategy={"x": HOSTILE[0], "y": HOSTILE[1]})
    page = write_report(finished.path).read_text()
    assert f'<p class="lead">At the level 0.05, {html.escape(HOSTILE[0])} and =1+1 are dependent: p = 0.005' in page
    assert "<script" not in page
    assert all(text in page for text in ("exchangeable", "The permutation null", "Only a simulation"))
    assert "Learning curves" not in page
    (null,) = (exhibit for exhibit in finished.details["exhibits"] if exhibit.get("kind") == "histogram")
    assert (null["mark"], *map(len, null["columns"].values())) == (finished.metrics["statistic"], 199)
    assert read_csv(finished.path / "pairs.csv")[0]["y"] == "'=1+1"


def test_a_fault_in_the_pooled_exhibits_costs_only_them(caplog):
    class Faulty(FedIT):
        def report_pooled(self, round, clients):
            raise ValueError(f"{sum(len(data.train) for data in clients)} rows")

    assert "are dependent" in said(run(strategy=Faulty))
    assert "Faulty.report_pooled failed" in caplog.text
    assert "450 rows" in caplog.text


def test_an_arrays_columns_are_numbered():
    x = np.random.default_rng(0).normal(size=(90, 3))
    np.savez("rows.npz", x=np.c_[x, x[:, 0] ** 2])
    scenario = {"data": "rows.npz", "partition": {"clients": 2}, "strategy": {"name": "fedit", "x": 0, "y": 3}}
    assert fedsim.run(scenario).metrics["p_value"] == 0.001


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"strategy.x": "agee"}, r"survey\.csv: there is no column 'agee'.*Did you mean 'age'"),
        ({"strategy.y": []}, r"strategy\.y: missing\. Name both"),
        ({"strategy.y": "Age"}, r"strategy\.y: 'Age' is already in strategy\.x"),
        ({"strategy.given": "clinic"}, r"strategy\.given: 'clinic' is not among the columns read"),
        ({"strategy.permutations": 18}, r"smallest p-value is 1/19.*Raise it to 19 or more"),
        ({"strategy.permutations": 10**8}, "over the limit of 20,000,000"),
        ({"strategy.alpha": 1e-320} | SCREENING, r"strategy\.alpha"),
        ({"strategy.variant": "M", "partition": {"name": "iid", "clients": 13}}, "at most 12, not 13"),
        ({"model": "mlp"}, "model: a test of independence trains no model"),
        ({"strategy.columns": "age"} | SCREENING, "there are 0 pairs"),
        ({"data": {"task": "classification", "label": "sex"}}, r"data\.task: a test of independence has no label"),
        ({"strategy": {"variant": "M", "selection": 0.05}}, "no site remains.*20 rows to select on.*Use variant S"),
        ({"strategy.given": ["height", "shoe"]}, "no site remains.*group their values"),
        (
            {"partition.column": "age", "strategy.x": "shoe", "strategy.variant": "S"},
            r"no site remains.*under 20 complete rows\. So are 55 more",
        ),
    ],
    ids=str,
)
def test_refusals(overrides, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(**overrides)


def test_a_word_among_the_tested_numbers_is_refused_with_its_line(survey):
    survey.astype(object).assign(age=["old", *survey["age"][1:]]).to_csv("survey.csv", index=False)
    with pytest.raises(fedsim.InputError, match="line 2, column 'age': 'old' is not a finite number"):
        run()


@needs_data("sachs")
@pytest.mark.slow
def test_screening_sachs():
    finished = run(
        data=f"{os.environ['FEDSIM_DATA']}/sachs/sachs.csv", **SCREENING, **{"partition.column": "condition"}
    )
    assert (finished.metrics["pairs"], finished.metrics["sites"]) == (55, 9)
    found = {(row["x"], row["y"]) for row in read_csv(finished.path / "pairs.csv") if row["dependent"] == "yes"}
    assert {("mek", "raf"), ("akt", "erk"), ("p38", "pkc"), ("pip2", "pip3")} < found
    assert len(found) < 30
