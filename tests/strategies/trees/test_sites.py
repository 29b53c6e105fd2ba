"""The disclosure floor, and real sites."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import xgboost

import fedsim
from fedsim.clients.trees.client import TreeClient
from fedsim.common.floor import Floor
from fedsim.store.checkpoint import Checkpoint, ServerState
from fedsim.strategies.trees.survey import Survey

from boosting import LABELS, patients, scenario
from cohorts import NO_FLOOR, said
from deploying import SITES, Threads, make_kits, run_through_kills, sent_by
from support import federation_of, refusal_of, run_of, write

slow = pytest.mark.slow
NUMBERS = "age", "dose"


def smallest_leaf(run, table):
    """Counted from the published file and the rows themselves."""
    booster = xgboost.Booster(model_file=run.path / "model.json")
    rows = table[booster.feature_names].copy()
    rows["blood"] = rows["blood"].map(
        {name: code for code, name in enumerate(json.loads(booster.attr("categories"))["blood"])}
    )
    leaves = booster.predict(xgboost.DMatrix(rows.astype(float)), pred_leaf=True)
    assert sum(len(set(tree)) for tree in leaves.T) == sum(tree.count("leaf") for tree in booster.get_dump())
    return min(np.unique(tree, return_counts=True)[1].min() for tree in leaves.T)


def stored_survey(run):
    checkpoint = Checkpoint(next((run.path / "checkpoint").glob("*.sqlite")))
    state = {name: value.restore() for name, value in ServerState.read(checkpoint).strategy.items()}
    checkpoint.close()
    assert state.keys() == {"depth", "learning_rate", "min_leaf", "l2", "bins", "surveyed", "untold"}
    assert state["untold"].keys() == {"splits", "leaves"}  # which are in the model, and no histogram is
    return Survey(*state["surveyed"])


@pytest.mark.parametrize("task", LABELS)
def test_no_leaf_or_bin_under_the_floor_is_stored_or_published(task):
    table = patients()
    run = run_of(scenario(task, inputs=[*NUMBERS, "blood"], depth=6, min_leaf=1), privacy={"min_count": 8}, rounds=3)
    assert smallest_leaf(run, table) == run.weights["rows"].min() == 8
    survey = stored_survey(run)
    age, _, dose, _ = np.split(survey.bins[3:].numpy(), survey.bins[:3].long().cumsum(0))
    groups = [(table["age"], age), (table["dose"].dropna().astype(np.float32), dose)]
    groups += [(table["days"][table["died"] == 1], survey.times[1:].numpy())] if task == "survival" else []
    assert all(np.bincount(cuts.searchsorted(values, "right")).min() >= 8 for values, cuts in groups)
    assert "privacy.min_count is 8, which changed the trees. It raised the fewest rows of a leaf from 1 to 8." in said(
        run
    )


def test_without_the_floor_a_leaf_may_hold_one_row():
    run = run_of(scenario("regression", inputs=[*NUMBERS, "blood"], depth=6, min_leaf=1), privacy=NO_FLOOR)
    assert smallest_leaf(run, patients()) == 1 and "min_count" not in said(run)


def test_a_floor_that_changes_no_tree_is_not_mentioned():
    table = patients().assign(age=lambda rows: rows["age"] // 10)
    with_floor, without = (
        run_of(scenario(table=table, inputs=["age", "blood"]), privacy=own) for own in (None, NO_FLOOR)
    )
    assert with_floor.model_sha256 == without.model_sha256 and "min_count" not in said(with_floor)


def test_the_starting_margins_do_not_count_a_rare_class():
    def margins(rare):
        table = patients()
        table = table[table["grade"] != "mid"]
        table = table.iloc[[*range(len(table)), *range(rare)]].reset_index(drop=True)
        table.loc[len(table) - rare :, "grade"] = "mid"
        run = run_of(scenario("classes", table), data={"classes": ["high", "low", "mid"]}, rounds=1)
        assert "as if every class had at least 5 rows" in said(run)
        return stored_survey(run).margins

    assert torch.equal(margins(1), margins(4))


def test_too_few_events_are_refused():
    table = patients().assign(died=lambda rows: (rows.index < 4).astype(int))
    with pytest.raises(fedsim.InputError, match="under 5 events"):
        run_of(scenario("survival", table))


def test_without_a_secure_sum_the_run_is_refused_before_any_request():
    two_sites = patients().query("hospital != 'east'")
    for values in (
        scenario() | {"privacy": {"secure_sum": False}},
        scenario(table=two_sites) | {"runtime": "deployment"},
    ):
        assert "Set privacy.secure_sum: true" in refusal_of(values)
    secure, simulated = (run_of(scenario(table=two_sites), privacy=own, rounds=1) for own in ({"secure_sum": True}, {}))
    assert secure.model_sha256 == simulated.model_sha256


@pytest.mark.parametrize("step", ["counts", "edges", "histograms"])
def test_a_site_with_a_floor_of_its_own_sends_nothing_in_the_clear(step):
    federation = federation_of(scenario(), privacy=NO_FLOOR | {"secure_sum": False})
    data = federation.data.data_of("north", 1).under_floor(Floor(5, "north"))
    with pytest.raises(fedsim.InputError, match="need secure aggregation"):
        federation.client.work({"step": step}, {}, data)


@pytest.mark.parametrize("task", ["classes", "survival"])
def test_a_request_that_is_sent_again_changes_no_tree(task, monkeypatch):
    unbroken, work, asked = run_of(scenario(task), rounds=3), TreeClient.work, set()

    def failing_at_first(self, instruction, state, data):
        if data.client == "south" and (turn := str(instruction.get("turn"))) not in asked:
            asked.add(turn)
            raise ConnectionError("it has restarted")
        return work(self, instruction, state, data)

    monkeypatch.setattr(TreeClient, "work", failing_at_first)
    assert run_of(scenario(task), rounds=3, runtime={"vectorize": False}).model_sha256 == unbroken.model_sha256
    assert len(asked) > 9


HOLDING = """
    import time
    from pathlib import Path
    from fedsim.clients.trees.client import TreeClient

    class Holding(TreeClient):
        # A site waits in the middle of a tree, for as long as the test says.
        def work(self, instruction, state, data):
            reply = super().work(instruction, state, data)
            if instruction.get("turn", [0])[-1] == 1 and (hold := Path(f"hold {data.client} {data.round}")).exists():
                Path(f"held {data.client}").touch()
                while hold.exists():
                    time.sleep(0.05)
            return reply
"""


def study(task):
    values = scenario(task)
    Path("rows").mkdir()
    for site, (_, rows) in zip(SITES, values["data"]["source"].groupby("hospital"), strict=True):
        rows.drop(columns="hospital").to_csv(f"rows/{site}.csv", index=False)
    return values | {"data": values["data"] | {"source": "rows/*.csv", "test": 0.2}, "partition": "site"}


def assert_as_simulated(values):
    simulated, deployed = fedsim.run(values, "simulated"), fedsim.load("deployed")
    assert (deployed.path / "model.json").read_bytes() == (simulated.path / "model.json").read_bytes()
    assert deployed.metrics["row_loss"] == pytest.approx(simulated.metrics["row_loss"])
    for site in SITES:
        assert {part for line in sent_by(site) if line["task"] == "train" for part in line["parts"]} == {"secure-sum"}


@slow
def test_real_sites_stop_early_where_the_simulation_does():
    values = study("regression") | {"evaluate": {"patience": 1}}
    del values["rounds"]
    values["strategy"]["learning_rate"] = 0.8
    make_kits(values)
    (threads := Threads()).everyone()
    assert not threads.errors and fedsim.load("deployed").metrics["best_round"] < fedsim.load("deployed").rounds
    assert_as_simulated(values)


@slow
@pytest.mark.parametrize("task", ["binary", "survival"])
def test_separate_processes_survive_the_kill_of_a_site_and_of_the_server(task):
    write("holding.py", HOLDING)
    make_kits((values := study(task)) | {"client": "./holding.py:Holding"})
    run_through_kills()
    assert_as_simulated(values)
