"""No cell under the floor is stored or published, and without a secure sum none is sent."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import fedsim
from fedsim import Floor
from fedsim.cli.results import describe_federation
from fedsim.clients.statistics import suppression
from fedsim.clients.statistics.base import SummingClient, in_groups
from fedsim.store.checkpoint import Checkpoint, ServerState
from fedsim.store.folder import CHECKPOINT
from fedsim.strategies.statistics.life_table import Counts, in_lumps

from cohorts import analyse, heart, lung, patients, redealt, said, scenario_of, with_only, written
from support import federation_of, needs_data

FLOOR, IN_THE_CLEAR = Floor(5), {"secure_sum": False}
DIED = {"label": "died", "time": "day"}


def assert_none_rare(counts):
    counts = np.asarray(counts, np.float64)
    assert counts.size and not FLOOR.are_rare(counts).any(), counts


def stored_by(run):
    """The strategy's state in the checkpoint."""
    checkpoint = Checkpoint(run.path / CHECKPOINT)
    state = {name: value.restore() for name, value in ServerState.read(checkpoint).strategy.items()}
    checkpoint.close()
    return state


@pytest.fixture
def sent(monkeypatch):
    """The step and the sums of each reply."""
    replies, work = [], SummingClient.work

    def watched(self, instruction, state, data):
        reply = work(self, instruction, state, data)
        sums = {
            name: own.sum(0) if "in limbs" in instruction else own.clone() for name, own in reply.parts["sums"].items()
        }
        replies.append((instruction["step"], {name: own.numpy() for name, own in sums.items()}))
        return reply

    monkeypatch.setattr(SummingClient, "work", watched)
    return replies


def follows_from_totals(is_hidden, cell):
    """Whether some sum of the rows' and the columns' totals is this hidden cell alone."""
    cells = np.argwhere(is_hidden)
    totals = np.array([cells[:, axis] == line for axis in (0, 1) for line in range(is_hidden.shape[axis])], float)
    alone = (cells == cell).all(axis=1)
    return np.linalg.matrix_rank(np.vstack([totals, alone])) == np.linalg.matrix_rank(totals)


@settings(max_examples=150)
@given(arrays(np.int64, array_shapes(min_dims=2, max_dims=2, min_side=2, max_side=7), elements=st.integers(0, 14)))
def test_no_rare_cell_follows_from_a_tables_totals(counts):
    is_hidden = suppression.in_table(FLOOR.are_rare(counts), np.where(counts >= 5, counts, 0.0))
    for cell in np.argwhere(FLOOR.are_rare(counts)):
        assert is_hidden[tuple(cell)] and not follows_from_totals(is_hidden, cell)


def test_a_rare_cell_between_two_hidden_blocks_does_not_follow():
    counts = np.full((4, 4), 9.0)
    counts[[0, 1, 2, 3, 1], [0, 1, 2, 3, 2]] = 2
    is_hidden = np.kron(np.eye(2), np.ones((2, 2))).astype(bool) | FLOOR.are_rare(counts)
    assert follows_from_totals(is_hidden, (1, 2))
    assert not follows_from_totals(suppression.in_table(is_hidden, np.where(counts > 4, counts, 0)), (1, 2))


def test_one_rare_cell_costs_only_three_others():
    counts = np.array([[2.0, 30, 8], [20, 40, 9], [25, 50, 60]])
    assert suppression.in_table(counts < 5, np.where(counts < 5, 0, counts)).sum() == 4


@given(st.lists(st.integers(0, 30), max_size=40))
def test_values_in_groups_keep_their_sum_and_have_no_rare_value(values):
    grouped = in_groups(np.array(values, np.float64), Floor(5), "")
    assert not FLOOR.are_rare(np.unique(grouped, return_counts=True)[1]).any()
    assert grouped.sum() == pytest.approx(sum(values) if len(values) >= 5 else 0)


@given(arrays(np.float64, (2, 8, 2), elements=st.sampled_from([0, 0, 0, 1, 2, 6])), st.integers(0, 7))
def test_a_life_table_in_lumps_has_no_rare_cell(cells, outlasting):
    if lumps := in_lumps(Counts(*cells, cells.sum() + outlasting), 5):
        assert_none_rare([*lumps.events.flat, *lumps.censored.flat, lumps.rows - np.sum(lumps[:2])])


@needs_data("heart_disease")
@pytest.mark.parametrize("privacy", [{}, IN_THE_CLEAR])
def test_table_one_shows_no_rare_cell_and_none_by_subtraction(privacy):
    run = analyse(table := heart(), "describe", privacy, label="disease", categorical=["exang"])
    exact = written(analyse(table, "describe", label="disease", categorical=["exang"]), "table1.csv")
    ours = written(run, "table1.csv").merge(exact[["variable", "level", "statistic"]])
    counts = ours[ours["statistic"].isin(["count", "missing"])].drop(columns=["smd_outcome", "smd_sites"])
    truth = exact.loc[counts.index, counts.columns]
    assert_none_rare(counts.iloc[:, 3:])
    assert ((counts == truth) | counts.isna()).iloc[:, 3:].all(axis=None)
    assert FLOOR.are_rare(truth.iloc[:, 3:].to_numpy()).any() and counts.iloc[:, 3:].notna().mean(axis=None) > 0.5
    for _, own in counts.groupby("variable"):
        is_hidden = own.filter(like="site ").isna().to_numpy()
        for cell in np.argwhere(FLOOR.are_rare(truth.loc[own.index].filter(like="site ").to_numpy())):
            assert not follows_from_totals(is_hidden, cell)
    assert_none_rare(written(run, "histograms.csv")["rows"])
    for stored_counts, *_ in stored_by(run)["result"]["summaries"]:
        assert_none_rare(stored_counts)
    assert "A cell is withheld" in said(run)


def test_the_mean_of_a_column_with_a_few_ones_is_withheld():
    table = with_only(patients(), "sick").assign(rare=0, local=0)
    table.loc[:2, "rare"] = 1
    table.loc[table.index[table["site"] == "west"][:2], "local"] = 1
    table.loc[table.index[table["site"] != "west"][:40], "local"] = 1
    means = written(analyse(table, "describe", {}, label="sick"), "table1.csv").query("statistic == 'mean'")
    means = means.set_index("variable").drop(columns=["level", "statistic"])
    assert means.loc["rare"].isna().all()
    assert means.loc["local"].filter(like="site ").isna().tolist() == [False, True, True]


def test_a_rare_outcome_has_no_column_of_numbers():
    table = with_only(patients()).assign(sick=lambda own: 1 * (own.index < 3))
    ours = written(analyse(table, "describe", {}, label="sick", classes=[0, 1]), "table1.csv")
    assert ours[["sick=0", "sick=1"]].isna().all(axis=None)


@pytest.mark.parametrize("privacy", [{}, IN_THE_CLEAR])
def test_a_site_sends_no_rare_cell_of_its_own_for_table_one(sent, privacy):
    table = with_only(patients(90), "sick")
    analyse(table, "describe", privacy, label="sick")
    assert FLOOR.are_rare(pd.crosstab(table["site"], table["dose"].isna()).to_numpy()).any()
    for step, sums in sent:
        for name, values in sums.items():
            if step == "own":
                assert_none_rare(values[:, :-6])
            elif privacy and (step == "edges" or name.endswith(("/counts", "/codes"))):
                assert_none_rare(values)
            elif privacy and name.endswith("/moments"):
                assert_none_rare(values[:, 0])


@needs_data("lung")
@pytest.mark.parametrize("by", ["sex", "ph.ecog"])
def test_survival_curves_have_no_rare_step(by):
    run = analyse(redealt(lung(), 3), {"name": "kaplan-meier", "by": by}, {}, label="status", time="time")
    ours = written(run, "survival.csv")
    assert_none_rare(ours[["at_risk", "events", "censored"]])
    assert_none_rare(ours.eval("at_risk - events - censored"))
    for curve in stored_by(run)["curves"].values():
        assert_none_rare([curve["events"], curve["censored"]])


def test_in_the_clear_a_site_coarsens_its_times(sent):
    run = analyse(patients(), "kaplan-meier", IN_THE_CLEAR, **DIED)
    assert_none_rare(np.concatenate([own.ravel() for step, sums in sent if step == "edges" for own in sums.values()]))
    assert run.metrics["events"] == patients()["died"].sum()


@pytest.mark.parametrize(
    ("strategy", "rows", "words"),
    [
        ("cox", 18, "more terms than a third of its rows"),
        ("cox", 100, "fewer rows than privacy.min_count"),
        ({"name": "kaplan-meier", "by": "arm"}, 100, "fewer rows than privacy.min_count"),
    ],
)
def test_in_the_clear_a_site_refuses_before_it_sends_a_sum(sent, strategy, rows, words):
    with pytest.raises(fedsim.InputError, match=f"privacy.secure_sum: without it, site .*{words}"):
        analyse(with_only(patients(rows), "day", "died"), strategy, IN_THE_CLEAR, **DIED)
    assert {step for step, _ in sent} == {"consent"}


def test_two_sites_are_simulated_as_under_a_secure_sum_and_check_says_that_real_ones_need_it():
    scenario = scenario_of(
        with_only(patients(100), "sick").replace({"site": {"north": "east"}}), "glm", {}, label="sick"
    )
    assert fedsim.run(scenario, "out").status == "finished"
    assert "or refuse, unless privacy.secure_sum is true" in describe_federation("", federation_of(scenario))


def test_sites_with_no_rare_cell_give_the_exact_fit_in_the_clear():
    table = with_only(patients(600), "sick")
    clear, exact = (analyse(table, "glm", privacy, label="sick") for privacy in (IN_THE_CLEAR, {"min_count": 1}))
    pd.testing.assert_frame_equal(written(clear, "coefficients.csv"), written(exact, "coefficients.csv"), rtol=1e-8)


def test_a_regression_has_no_term_for_a_few_rows():
    table = with_only(patients(), "cost").dropna().assign(rare=0).reset_index(drop=True)
    table.loc[:1, "rare"] = 1
    table.loc[table.index[table["site"] == "east"][-6:], "arm"] = "pilot"
    table.loc[table.index[table["arm"] == "pilot"][:3], "dose"] = np.nan
    run = analyse(table, "glm", {}, label="cost")
    assert written(run, "coefficients.csv")["term"].tolist() == ["intercept", "age", "arm=high", "arm=low", "dose"]
    assert run.metrics["rows_left_out"] == 6
    assert "A category in 'arm' has too few rows" in said(run) and "differ from the rest in 'rare'" in said(run)


def test_a_few_rows_with_gaps_are_not_counted():
    table = with_only(patients(), "cost").dropna().reset_index(drop=True)
    table.loc[0, "dose"] = np.nan
    run = analyse(table, "glm", {}, label="cost")
    assert "rows" not in run.metrics and "Fewer than 5 rows have a missing value" in said(run)
