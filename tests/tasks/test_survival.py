import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index

import fedsim
from fedsim.common.floor import Floor
from fedsim.tasks.survival import Cox, DiscreteTime
from fedsim.toolkit.survival import concordant_pairs

from deploying import SITES, Threads, make_kits, simulate
from reader import SHORT, follow
from support import federation_of, refusal_of, run_of, write


def cohort(rows=300, seed=0):
    """Three sites. The hazard doubles with 10 years of age, and halves under the drug."""
    rng = np.random.default_rng(seed)
    age, arm = rng.normal(60, 10, rows).round(), rng.choice(["drug", "placebo"], rows)
    until = rng.exponential(400 / 2 ** ((age - 60) / 10 - (arm == "drug")))
    left = rng.uniform(0, 1500, rows)
    columns = {"site": rng.choice(list("abc"), rows, p=[0.5, 0.3, 0.2]), "age": age, "arm": arm}
    return pd.DataFrame(columns | {"days": np.minimum(until, left).round(), "status": (until <= left).astype(int)})


def study(table, **data):
    data = {"source": table, "time": "days", "label": "status"} | data
    return {"data": data, "partition": {"name": "site", "column": "site"}, "model": "linear", "rounds": 3}


def targets(table, **data):
    return federation_of(study(table, test=0, **data)).partition.dataset.train.y.numpy()


def test_pairs_by_hand():
    # The first event is ranked above 2 of its 3 later rows. The second meets a censoring at its own time, with an
    # equal risk, and a later event with a higher one.
    assert concordant_pairs(np.array([1, 2, 2, 3]), np.array([1, 1, 0, 1]), np.array([5, 4, 4, 6])) == (2.5, 5)
    assert concordant_pairs(np.array([1, 2]), np.array([0, 0]), np.array([1, 2])) == (0, 0)
    assert concordant_pairs(*np.empty((3, 0))) == (0, 0)


@pytest.mark.parametrize("seed", range(8))
def test_the_c_index_equals_that_of_lifelines(seed):
    rng = np.random.default_rng(seed)
    time, risk = rng.integers(0, rng.choice([4, 1000], (2, 1)), (2, 150))
    event = rng.random(150) < rng.choice([0.1, 0.6, 1])
    concordant, comparable = concordant_pairs(time, event, risk)
    assert concordant / comparable == pytest.approx(concordance_index(time, -risk, event), abs=1e-12)


def test_the_interval_has_the_width_that_leaving_each_row_out_gives():
    time, event, age = cohort(200)[["days", "status", "age"]].to_numpy().T
    task = Cox()
    task.count(torch.tensor(age), torch.tensor(np.column_stack([time, event])), statistics := task.no_statistics())
    whole = task.metrics_from(statistics)["c_index"]
    _, low, high = task.estimates(task.detailed(statistics))["c_index"]
    without = [np.divide(*concordant_pairs(*np.delete([time, event, age], row, axis=1))) for row in range(200)]
    assert low < whole < high and (high - low) / 2 == pytest.approx(1.96 * np.std(without) * 199**0.5, rel=0.02)


def test_the_cox_loss_by_hand():
    y = torch.tensor([[2.0, 1], [1, 1], [2, 0], [0, 0]], dtype=torch.float64)
    losses = Cox().criterion(torch.tensor([[1.0], [2], [3], [4]]).log(), y)
    assert losses.tolist() == pytest.approx([math.log((1 + 3) / 1), math.log((1 + 2 + 3) / 2), 0, 0])


def test_the_discrete_loss_and_its_predictions_by_hand():
    task, logits = DiscreteTime([10, 30]), torch.tensor([[0.2, 0.5]] * 6).logit()
    y = torch.tensor([[0.0, 1], [10, 1], [11, 1], [31, 1], [19, 0], [4, 0]], dtype=torch.float64)
    assert task.criterion(logits, y).neg().exp().tolist() == pytest.approx([0.2, 0.2, 0.8 * 0.5, 0.8 * 0.5, 0.8, 1])
    first = {name: column[0] for name, column in task.predictions(logits).items()}
    assert first == pytest.approx({"risk": (10 * 0.2 + 20 * 0.6) / 30, "survival_10": 0.8, "survival_30": 0.4})


@pytest.mark.filterwarnings("ignore:Starting with pandas")
def test_a_linear_model_on_whole_sites_reaches_the_stratified_cox_fit():
    table = cohort().assign(days=lambda rows: rows["days"] + np.arange(300) / 1000)
    scenario = study(table, test=0) | {"rounds": 60, "train": {"batch_size": "full", "lr": 1}}
    new = pd.DataFrame({"age": [60, 61, 60], "arm": ["drug", "drug", "placebo"]})
    base, *others = fedsim.predict(run_of(scenario), new)["risk"]
    fit = CoxPHFitter().fit(table.assign(arm=table["arm"] == "placebo"), "days", "status", strata="site")
    assert np.array(others) - base == pytest.approx(fit.params_[["age", "arm"]].to_numpy(), abs=1e-4)


@pytest.mark.parametrize("intervals", [None, 4])
def test_the_defaults_learn_and_the_metrics_are_those_of_the_predictions(intervals):
    test = cohort(1200, seed=1)  # more rows than are scored at once
    test["age"] += np.arange(1200) / 1200  # equal rows can differ in the last digit of their risks
    finished = run_of(study(cohort(), test=test, intervals=intervals) | {"model": "mlp", "rounds": 8})
    test["risk"] = fedsim.predict(finished, test)["risk"]
    assert finished.metrics["c_index"] == pytest.approx(concordance_index(test["days"], -test["risk"], test["status"]))
    assert finished.metrics["c_index"] > 0.66
    within = np.sum([concordant_pairs(own["days"], own["status"], own["risk"]) for _, own in test.groupby("site")], 0)
    assert finished.metrics["row_c_index"] == pytest.approx(within[0] / within[1])


class Unrecorded(torch.nn.Module):
    """Its `forward` cannot be recorded."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.head = torch.nn.Linear(inputs, outputs)

    def forward(self, x):
        return self.head(x.erf().cumsum(1))


class Halved(fedsim.Client):
    def loss(self, weights, batch, instruction, state):
        return super().loss(weights, batch, instruction, state) / 2


@pytest.mark.parametrize("intervals", [None, [200, 600]])
@pytest.mark.parametrize(
    "more", [{"model": "mlp"}, {"model": Unrecorded}, {"client": Halved}], ids=["mlp", "own", "loss"]
)
def test_padded_batches_train_as_sequential_ones_do(intervals, more):
    scenario = study(cohort(90), intervals=intervals) | {"rounds": 2, "train": {"batch_size": 16, "lr": 0.2}} | more
    batched, alone = (run_of(scenario, runtime={"vectorize": on, "precision": "float64"}) for on in (True, False))
    torch.testing.assert_close(batched.weights, alone.weights, rtol=1e-9, atol=1e-12)


def test_dp_sgd_gets_a_loss_of_single_rows():
    private = federation_of(study(cohort()), privacy={"level": "example", "noise": 1.0})
    assert isinstance(private.client.model.task, DiscreteTime)


def test_the_targets_are_the_times_as_written_and_the_time_is_no_input():
    table = cohort(60).assign(days=lambda rows: rows["days"] + 0.1)
    table.loc[3, "days"], table.loc[4, "days"], table.loc[5, "status"] = 0, None, None
    data = federation_of(study(table, test=0, keep=["age", "days"])).partition.dataset
    assert data.train.y.tolist() == table.dropna()[["days", "status"]].to_numpy().tolist()
    assert [feature.name for feature in data.preparation.features] == ["age"]


@pytest.mark.parametrize(
    ("no", "yes", "data"),
    [
        (False, True, {}),
        ("No", "YES", {}),
        ("alive", "dead", {}),
        ("censored", "relapse", {}),
        (1, 2, {"positive": 2}),
        (1, 0, {"positive": 0}),
        ("lost", "died", {"labels": {0: ["lost"], 1: ["died"]}}),
    ],
)
def test_the_ways_to_write_an_event(no, yes, data):
    table = cohort(40)
    assert targets(table.assign(status=table["status"].map({0: no, 1: yes})), **data)[:, 1].tolist() == [
        *table["status"]
    ]


def test_everybody_may_have_the_event_and_a_site_may_have_none():
    assert targets(cohort(40).assign(status=1))[:, 1].all()
    table = cohort().assign(status=lambda rows: rows["site"].map({"b": 0, "c": 1}).fillna(rows["status"]))
    clients = run_of(study(table)).clients.set_index("client")
    assert clients["c_index"].isna().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("rows", "data", "message"),
    [
        ("1,5,1\n2,-3,0", {}, "rows.csv, line 3, column 'days': -3 is a negative time"),
        ("1,5,1\n2,inf,0\n3,4,1", {}, "rows.csv, line 3, column 'days': 'inf' is not a finite number"),
        ("1,2020-01-05,1\n2,2021-03-01,0", {}, "line 2, column 'days': '2020-01-05' is not a duration"),
        ("1,5,1\n2,3,2", {}, "data.positive: it is not clear which value of 'status'"),
        ("1,5,1\n2,3,2", {"positive": 3}, "data.positive: 'status' has no value '3'. It has '1', '2'."),
        ("1,5,1\n2,3,2\n3,3,0", {}, "has 3 values ('0', '1', '2'), and can have two. Merge them with data.labels"),
        ("1,5,0\n2,3,0", {}, "no row of 'status' has the event"),
        ("1,5,0\n0,3,1", {"label": "censored"}, "it is not clear which value of 'censored'"),
        ("1,5,1", {"time": "status"}, "data.time: 'status' is also data.label"),
        ("1,5,1", {"time": None, "task": "survival"}, "data.time: missing"),
        ("1,5,1", {"task": "regression"}, "it makes the task survival, but data.task is regression"),
        ("1,50,1\n2,1,0", {"intervals": [1, 2], "test": 0}, "the last ends at 2, before the first event at 50"),
        ("1,5,1", {"intervals": [5, 3]}, "a list of rising times above 0"),
    ],
)
def test_bad_columns_are_refused(rows, data, message):
    write("rows.csv", f"censored,days,status\n{rows}\n")
    assert message in refusal_of(study("rows.csv", **data) | {"partition": {"clients": 1}})


def test_a_cox_loss_needs_batches_of_several_rows():
    assert "train.batch_size: the loss compares the rows" in refusal_of(study(cohort()), train={"batch_size": 1})


class CountsEvents(fedsim.Client):
    default_model = "none"

    def work(self, instruction, state, data):
        return fedsim.Reply({}, len(data.train))

    def measure(self, instruction, state, data):
        return {"events": float(data.train.y[:, 1].sum())}


class Asks(fedsim.Strategy):
    client = CountsEvents

    def expects(self, round):
        return {}

    def aggregate(self, updates):
        return None


def test_a_table_without_inputs_needs_no_model():
    table = cohort(60)[["site", "days", "status"]]
    assert "linear needs inputs" in refusal_of(study(table))
    finished = run_of(study(table, test=0) | {"model": None, "strategy": Asks, "rounds": 1})
    assert finished.clients["events"].sum() == table["status"].sum()


@pytest.mark.parametrize(("events", "is_sent"), [(4, False), (5, True), (16, False), (20, True)])
def test_a_site_sends_no_pairs_of_a_few_rows(events, is_sent):
    task, y = Cox(), torch.stack([torch.arange(20.0), torch.arange(20) < events], dim=1).double()
    task.count(torch.arange(20.0), y, statistics := task.no_statistics())
    assert task.metrics_from(statistics)["c_index"] == 0
    sent = task.disclosable(task.detailed(statistics), Floor(5))
    assert sent["products"].any() == is_sent
    assert ("c_index" in task.metrics_from(sent), sent["totals"][1]) == (is_sent, 0)
    assert task.metrics_to_withhold(y, statistics, Floor(5)) == (() if is_sent else ("c_index",))


@pytest.mark.slow
@pytest.mark.parametrize("intervals", [None, 3])
def test_a_deployment_keeps_its_simulations_model_and_compares_pairs_within_sites(intervals):
    table = cohort(600)
    table["status"] = np.where(table["status"] & (table["site"] != "c"), "dead", "alive")
    Path("rows").mkdir()
    for site in SITES:
        table[table["site"] == site].drop(columns="site").to_csv(f"rows/{site}.csv", index=False)
    scenario = study("rows", intervals=intervals) | {"partition": "site", "evaluate": {"keep": "best"}, "rounds": 5}
    make_kits(scenario)
    deployed, simulated = (threads := Threads()).everyone(), simulate(scenario)
    assert not threads.errors and deployed.model_sha256 == simulated.model_sha256
    assert deployed.metrics["validation_loss"] == pytest.approx(simulated.metrics["validation_loss"])
    assert deployed.metrics["c_index"] == pytest.approx(simulated.metrics["row_c_index"])
    (interval,) = pd.read_csv("deployed/intervals.csv").itertuples()
    assert interval.low < deployed.metrics["c_index"] < interval.high


def test_the_manuals_page():
    cohort().to_csv("cohort.csv", index=False)
    follow("survival", *SHORT)
    assert [*fedsim.predict("runs/block-2", cohort(9))][:4] == ["risk", "survival_180", "survival_365", "survival_730"]
