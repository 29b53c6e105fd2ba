"""The numbers of the table, against the runs that they come from."""

import json

import numpy as np
import pytest
from scipy import stats

import fedsim
from fedsim.strategies import FedAvg

from support import compare, read_csv, run

SKEWED = {"partition": {"name": "dirichlet", "alpha": 0.3}}


def test_the_table_matches_single_runs_and_scipy():
    arms = {"a": {}, "twin": None, "slow": {"train.lr": 0.01}}
    table = compare(arms, seeds=[0, 1, 2], overrides={"clients_per_round": 2}).table.set_index("arm")
    alone = {lr: [run(seed=seed, clients_per_round=2, train={"lr": lr}) for seed in range(3)] for lr in (0.1, 0.01)}
    fast, slow = ([each.metrics["accuracy"] for each in runs] for runs in alone.values())

    rows = read_csv("out/compare.csv")
    assert [(row["arm"], row["seed"]) for row in rows] == [(arm, seed) for arm in arms for seed in "012"]
    assert [row["model_sha256"] for row in rows] == [each.model_sha256 for each in alone[0.1] * 2 + alone[0.01]]
    assert table.loc["twin", ["difference", "difference_low", "difference_high"]].tolist() == [0, 0, 0]
    interval = stats.ttest_1samp(slow, 0).confidence_interval()
    assert table.loc["slow", ["mean_low", "mean_high"]].tolist() == pytest.approx(np.clip(interval, 0, 1), abs=1e-12)
    paired = stats.ttest_rel(slow, fast).confidence_interval()
    assert table.loc["slow", ["difference_low", "difference_high"]].tolist() == pytest.approx(paired, abs=1e-12)
    worst = [min(float(row["accuracy"]) for row in read_csv(each.path / "clients.csv")) for each in alone[0.1]]
    assert table.loc["a", "worst_client"] == pytest.approx(np.mean(worst))
    assert [float(row["mean"]) for row in read_csv("out/table.csv")] == table["mean"].tolist()


class Scripted(FedAvg):
    """Its figure `score` rises by `pace` a round, and by half of that at seed 1."""

    def __init__(self, pace: float = 1.0):
        self.pace = pace

    def aggregate(self, updates):
        round = updates.round
        round.record(score=self.pace * round.number / (1 + round.seed))
        return super().aggregate(updates)


def test_rounds_and_bytes_to_the_target_by_hand():
    arms = {name: {"strategy": {"name": Scripted, "pace": pace}} for name, pace in (("a", 2), ("b", 1), ("c", 0.1))}
    comparison = compare(arms, metric="score", target=3)
    table = comparison.table.set_index("arm")
    # a reaches 3 in rounds 2 and 3. Each round, 4 clients receive and send 650 weights of 4 bytes.
    assert table.loc["a", ["rounds_to_target", "bytes_to_target"]].tolist() == [2.5, 2.5 * 2 * 4 * 650 * 4]
    assert table["seeds_at_target"].tolist() == [2, 1, 0]
    assert table["rounds_to_target"].isna().tolist() == [False, True, True]
    a, b, c = str(comparison).splitlines()[3:6]
    assert ("52 kB" in a, "1 of 2 seeds" in b, "not reached" in c) == (True, True, True)
    # By default the target is 5% short of the first arm's (6 + 3) / 2.
    lower = compare(arms, metric="score", better="lower", resume=True)
    assert lower.table["target"][0] == pytest.approx(4.5 * 1.05, abs=0.01)
    assert str(lower).startswith("c has the best score")


def test_the_time_names_each_path_only_where_the_paths_differ():
    arms = {"a": {}, "b": {"train.lr": 0.2}}
    assert "batched" not in str(compare(arms, seeds=[0]))
    comparison = compare(arms | {"c": {"train.keep_optimizer": True}}, seeds=[0], resume=True)
    assert comparison.table["path"].tolist() == ["batched", "batched", "one by one"]
    assert all(words in str(comparison) for words in ("s (batched)", "s (one by one)", "different trainers or devices"))


@pytest.mark.slow
def test_an_arm_that_takes_rows_for_the_server_by_default_is_named():
    arms = {"a": {}, "trusting": {"strategy": "fltrust"}}
    assert "The clients of trusting gave rows to the server" in str(compare(arms, seeds=[0]))
    assert "gave rows" not in str(compare(arms, "equal", seeds=[0], overrides={"data.server": 0.1}))


def test_the_grid_is_chosen_on_validation_rows_even_when_the_test_rows_disagree():
    comparison = compare({"a": {}, "b": {"train.lr": 0.05}}, grid={"train.lr": [0.001, 0.5]})
    assert "every arm has data.validation=0.1" in str(comparison)
    assert "not tuned equally. Grid points tried: a 2, b 1" in str(comparison)
    assert {each.settings["data"]["validation"] for each in comparison.runs.values()} == {0.1}
    assert comparison.table["chosen"].tolist() == ["train.lr=0.5", ""]

    for folder in comparison.cells.query("`train.lr` == 0.001")["folder"]:
        path = comparison.path / folder / "summary.json"
        summary = json.loads(path.read_text())
        summary["metrics"] |= {"accuracy": 1.0, "loss": 0.0}
        path.write_text(json.dumps(summary))
    again = fedsim.load("out")
    assert again.table.equals(comparison.table)
    assert again.cells["chosen"].tolist() == [False, False, True, True, True, True]


def test_a_grid_over_the_problem_gives_lines_and_is_not_tuned():
    comparison = compare({"a": {}, "b": {}}, seeds=[0], grid={"partition": {"clients": [2, 5]}})
    table = comparison.table
    assert table[["arm", "partition.clients"]].values.tolist() == [["a", 2], ["b", 2], ["a", 5], ["b", 5]]
    assert table["difference"].fillna(-1).tolist() == [-1, 0, -1, 0]
    assert "validation" not in str(comparison)


def test_a_personalised_arm_is_measured_as_the_others_are_and_gives_each_sites_gain():
    comparison = compare({"fedavg": {}, "alone": {"strategy": "local"}}, overrides=SKEWED)
    shared, own = ([comparison.runs[f"cells/{arm}-seed{seed}"] for seed in (0, 1)] for arm in ("fedavg", "alone"))
    by_rows = [np.average(each.clients["accuracy"], weights=each.clients["test_rows"]) for each in shared + own]
    assert comparison.cells["accuracy"].tolist() == pytest.approx(by_rows)
    assert own[0].metrics["accuracy"] != pytest.approx(by_rows[2])

    sites = comparison.sites.query("arm == 'fedavg'")
    gains = [ours.clients["accuracy"] - theirs.clients["accuracy"] for ours, theirs in zip(shared, own, strict=True)]
    assert sites["gain"].tolist() == pytest.approx(np.mean(gains, axis=0))
    assert set(sites["reference"]) == {"alone"}


def test_runs_with_no_test_rows_say_so():
    assert "No accuracy: 2 of 2 runs. Check data.test" in str(compare({"a": {}}, overrides={"data.test": 0}))


def test_a_lower_figure_is_better_for_a_loss():
    comparison = compare({"slow": {"train.lr": 0.001}, "fast": {}}, seeds=[0, 1, 2], metric="loss")
    assert str(comparison).startswith("fast has the best loss")
    assert "; fast is better than slow." in str(comparison)
    assert (comparison.sites.query("arm == 'fast'")["gain"] > 0).all()
    assert (comparison.table["worst_client"] > comparison.table["mean"]).all()
