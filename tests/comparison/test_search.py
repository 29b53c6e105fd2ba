"""Tuning by Optuna, on a strategy whose validation metric is a known function of its option."""

import sys
from pathlib import Path

import pytest

import fedsim
from fedsim.comparison.design import Design
from fedsim.strategies import FedAvg

from support import TINY, compare, read_csv, run

ROUNDS = {"rounds": 4, "data": "wine", "partition.clients": 2}
SLOW = pytest.mark.slow


class Hill(FedAvg):
    """Its validation score peaks at x = 0.7, and its test score at x = 0."""

    def __init__(self, x: float = 0.5, steps: int = 1):
        self.x = x

    def aggregate(self, updates):
        if self.x < -0.5:
            raise ValueError("too far out")
        updates.round.record(validation_score=-abs(self.x - 0.7), score=-abs(self.x))
        return super().aggregate(updates)


def climb(out="out", budget=5, space=None, overrides=None, seeds=(0,), resume=False, **search):
    block = {"budget": budget, "space": space or {"strategy.x": {"low": 0, "high": 1}}} | search
    arms, overrides = {"hill": {"strategy": Hill}}, ROUNDS | (overrides or {})
    return compare(arms, out, seeds=seeds, resume=resume, overrides=overrides, metric="score", search=block)


def test_it_chooses_on_validation_rows_prunes_laggards_and_keeps_to_its_budget():
    comparison = climb()
    trials = comparison.search
    assert sorted(trials["strategy.x"][:4]) == [0.125, 0.375, 0.625, 0.875]
    assert trials["value"].tolist() == pytest.approx((-abs(trials["strategy.x"] - 0.7)).tolist())
    # Optuna's rule: a trial goes on only if it is at least at the median of those that have finished.
    for number, trial in trials[3:].iterrows():
        median = trials[:number].query("status == 'finished'")["value"].median()
        assert (trial["status"], trial["rounds_done"]) == (
            ("pruned", 1) if trial["value"] < median else ("finished", 4)
        )
        assert fedsim.load(comparison.path / trial["folder"]).rounds == trial["rounds_done"]
    assert "pruned" in set(trials["status"]) and 4 * 4 < trials["rounds_done"].sum() <= 5 * 4
    best = trials.loc[trials["value"].idxmax()]
    assert trials["chosen"].tolist() == (trials.index == best.name).tolist()
    line = comparison.table.iloc[0]
    assert (line["chosen"], line["mean"]) == (f"strategy.x={best['strategy.x']}", -best["strategy.x"])
    assert line["points_tried"] == len(trials) == len(read_csv("out/search.csv"))
    assert "a search with the budget of 5 runs for each arm, judged by validation_score" in str(fedsim.load("out"))


@SLOW
def test_a_resumed_search_trains_only_what_is_new_and_equals_an_unbroken_one():
    class Counter(fedsim.Callback):
        rounds = 0

        def round_ended(self, record):
            Counter.rounds += 1

    whole, short = climb("whole", budget=7).search, climb(budget=5).search
    block = {"arms": {"hill": {"strategy": Hill}}, "seeds": [0], "metric": "score"}
    scenario = TINY | {"compare": block | {"search": {"budget": 7, "space": {"strategy.x": {"low": 0, "high": 1}}}}}
    resumed = fedsim.compare(scenario, "out", resume=True, overrides=ROUNDS, callbacks=[Counter()]).search
    assert resumed.equals(whole)
    assert Counter.rounds == whole["rounds_done"].sum() - short["rounds_done"].sum() > 0


@SLOW
def test_a_run_that_paused_for_the_pruner_equals_one_that_did_not():
    search = {"budget": 6, "space": {"train.lr": {"low": 0.001, "high": 0.1, "log": True}}}
    schedule = {"rounds": 8, "train.schedule": "cosine"}
    comparison = compare({"a": {}, "b": {"strategy": "scaffold"}}, overrides=schedule, search=search)
    paused = comparison.search.groupby("arm").nth[3:].query("status == 'finished'")
    assert set(paused["arm"]) == {"a", "b"}
    for _, trial in paused.iterrows():
        settings = {"train.lr": trial["train.lr"], "data.validation": 0.1}
        alone = run(**schedule | settings, strategy={"a": "fedavg", "b": "scaffold"}[trial["arm"]])
        assert fedsim.load(comparison.path / trial["folder"]).model_sha256 == alone.model_sha256
    spent = comparison.search.groupby("arm")["rounds_done"].sum()
    assert spent.between(5 * 8 + 1, 6 * 8).all()


@SLOW
def test_the_stored_scenario_repeats_it_in_one_process_as_in_two():
    search = {
        "budget": 5,
        "space": {"train.lr": {"low": 0.01, "high": 1.0, "log": True}, "train.optimizer": ["sgd", "adam"]},
    }
    arms = {"a": {}, "b": {"strategy": "fedprox", "search": {"strategy.mu": [0.1, 1]}}}
    first = compare(arms, search=search, grid={"partition.clients": [2, 3]}, workers=2, overrides={"rounds": 4})
    again = fedsim.compare("out/scenario.yaml", "again", overrides={"compare.workers": 1})
    assert again.search.equals(first.search) and again.cells["model_sha256"].equals(first.cells["model_sha256"])
    assert first.search.groupby(["arm", "partition.clients"])["chosen"].sum().tolist() == [1] * 4


@SLOW
def test_without_pruning_every_trial_is_whole_and_a_count_stays_whole():
    trials = climb(
        space={"strategy": {"x": {"low": 0, "high": 1}, "steps": {"low": 1, "high": 9}}}, pruning=False
    ).search
    assert trials["rounds_done"].tolist() == [4] * 5
    assert sorted(trials["strategy.steps"][:4]) == [2, 4, 6, 8] and trials["strategy.steps"].dtype == int


@SLOW
def test_a_failed_trial_costs_a_whole_run_and_is_never_chosen():
    comparison = climb(budget=3, space={"strategy.x": [-1.0, 0.0]})
    failed = comparison.search.query("status == 'failed'")
    assert failed["strategy.x"].tolist() == [-1] and "too far out" in failed["error"].item()
    assert comparison.table["chosen"].item() == "strategy.x=0.0" and not comparison.failures


@SLOW
def test_changed_settings_are_refused_before_a_stored_trial_counts():
    scenario = TINY | {"compare": {"seeds": [0], "search": {"budget": 2, "space": {"train.lr": [0.1, 0.2]}}}}
    fedsim.compare(scenario, "out")
    with pytest.raises(fedsim.InputError, match=r"cannot resume, because train\.batch_size"):
        fedsim.compare(scenario, "out", resume=True, overrides={"train.batch_size": 7})
    assert [cell.point for cell in Design.read(Path("out")).cells] == [{"train.lr": 0.2}]
    redone = fedsim.compare(scenario, "out", redo=True, overrides={"train.batch_size": 7})
    sizes = {fedsim.load(redone.path / folder).settings["train"]["batch_size"] for folder in redone.search["folder"]}
    assert sizes == {7} and len(list(Path("out/cells/replaced").iterdir())) == 2


@SLOW
def test_beside_a_personalised_arm_a_trial_is_judged_as_the_table_judges_it():
    arms = {"graph": {"strategy": "dsgd"}, "alone": {"strategy": "local"}}
    overrides = {"partition": {"name": "dirichlet", "alpha": 0.1}}
    comparison = compare(arms, seeds=[0], overrides=overrides, search={"budget": 2, "space": {"train.lr": [0.1, 0.3]}})
    trial = comparison.search.iloc[0]
    metrics = fedsim.load(comparison.path / trial["folder"]).metrics
    assert trial["value"] == metrics["row_validation_accuracy"] != metrics["validation_accuracy"]


RATE = {"train.lr": {"low": 0.1, "high": 1}}


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"search": {"space": {"train.lr": 0.1}}}, "train.lr: it is 0.1. A key takes a list of values, or a range"),
        ({"search": {"space": {"train.lr": {"min": 0, "max": 1}}}}, "train.lr.min: it is 0. A key takes"),
        ({"search": {"space": {"train.lr": {"low": 1, "high": 1}}}}, "a number `low` and a larger one `high`"),
        ({"search": {"space": {"train.lr": {"low": 0, "high": 1, "log": True}}}}, "must start above 0"),
        ({"search": {"space": {"train.lr": {"low": -1, "high": 1}}}}, "This is in the arm 'base' with train.lr=-1"),
        ({"search": {"space": {"train.epochs": {"low": 1, "high": 2.5}}}}, "with train.epochs=2.5"),
        ({"search": {"space": {"partition.clients": [2, 3]}}}, "it must be the same in every trial"),
        ({"search": {"budget": 5}}, "no arm has a key to search"),
        ({"search": {"space": RATE}, "grid": {"train.momentum": [0, 0.9]}}, "train.momentum although there is"),
        ({"search": {"space": RATE}, "folds": 3}, "the others' test rows"),
    ],
)
def test_a_bad_search_is_refused_before_any_folder_is_made(block, message):
    with pytest.raises(fedsim.InputError) as caught:
        fedsim.compare(TINY | {"compare": block}, "out")
    assert message in str(caught.value) and not Path("out").exists()


def test_it_needs_optuna_and_one_job(monkeypatch):
    with pytest.raises(fedsim.InputError, match="Run the search as one job"):
        compare({}, shard="1/2", search={"space": RATE})
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(fedsim.InputError, match=r"compare\.search: this needs the package optuna"):
        compare({}, search={"space": RATE})
