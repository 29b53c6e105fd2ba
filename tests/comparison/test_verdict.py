"""What a comparison concludes about sites, and the range of its intervals."""

import numpy as np
import pandas as pd
import pytest

import fedsim

from support import compare


def hospitals(arms, metric="auc", **changes):
    """Sites of very different prevalence that no column shows, and one weak signal that all of them share."""
    rng, site = np.random.default_rng(0), np.repeat(np.arange(4), [160, 120, 80, 80])
    x = rng.normal(size=(len(site), 12))
    log_odds = np.array([-1.5, 1.5, -1.5, 1.5])[site] + x.sum(axis=1) / 3
    outcome = (rng.logistic(size=len(site)) < log_odds).astype(int)
    table = pd.DataFrame(x).add_prefix("m").assign(hospital=site, outcome=outcome)
    scenario = {
        "data": {"source": table, "label": "outcome", "test": 0.6},
        "partition": {"name": "site", "column": "hospital"},
        "model": "linear",
        "rounds": 5,
        "train": {"lr": 1.0, "batch_size": "full"},
        "compare": {"arms": arms, "metric": metric, "seeds": [0, 1, 2]},
    }
    return fedsim.compare(scenario | changes, "out")


def within_sites(comparison, arm):
    tables = [comparison.runs[f"cells/{arm}-seed{seed}"].clients.dropna(subset="auc") for seed in range(3)]
    return np.mean([np.average(own["auc"], weights=own["test_rows"]) for own in tables])


ALONE_AND_TOGETHER = {"alone": {"strategy": "local"}, "together": {}}


def test_knowing_its_own_prevalence_does_not_put_a_site_ahead():
    comparison = hospitals(ALONE_AND_TOGETHER)
    assert comparison.table["mean"].tolist() == pytest.approx([within_sites(comparison, a) for a in ALONE_AND_TOGETHER])
    verdict = str(comparison).splitlines()[0]
    assert verdict.startswith("together has the best within_site_auc")
    gains = comparison.sites.query("arm == 'together'")["gain"]
    assert f"together is ahead at {(gains > 0).sum()} of 4 sites" in verdict


@pytest.mark.slow
def test_the_pooled_auc_stands_beside_it():
    comparison = hospitals({"a": {}})
    pooled = np.mean([run.metrics["auc"] for run in comparison.runs.values()])
    assert comparison.table.loc[0, ["mean", "pooled"]].tolist() == pytest.approx(
        [within_sites(comparison, "a"), pooled]
    )


@pytest.mark.slow
def test_beside_a_personalised_arm_the_auc_is_within_clients_under_any_partition():
    comparison = hospitals(ALONE_AND_TOGETHER, partition={"name": "dirichlet", "clients": 3, "alpha": 2})
    assert comparison.table["mean"].tolist() == pytest.approx([within_sites(comparison, a) for a in ALONE_AND_TOGETHER])


@pytest.mark.slow
def test_a_comparison_names_its_positive_label():
    assert "The positive label is 1." in str(hospitals({"a": {}}, "sensitivity", rounds=1))


def test_the_intervals_of_sites_stay_in_range():
    sites = hospitals({"a": {}}, "sensitivity", rounds=1).sites
    assert sites["mean_low"].min() >= 0 and sites["mean_high"].max() == 1


def test_the_clients_of_a_random_partition_get_no_interval():
    sites = compare({"a": {}, "b": {"train.lr": 0.01}}).sites
    assert sites["mean"].notna().all()
    assert sites[["mean_low", "mean_high", "gain_low", "gain_high"]].isna().all(axis=None)


def test_each_condition_gets_a_verdict_and_a_choice_at_the_grids_edge_is_named():
    grid = {"train.lr": [1e-5, 0.1], "partition.clients": [2, 3]}
    block = {"arms": {"a": {}}, "seeds": [0], "grid": grid, "workers": 1}
    said = str(fedsim.compare({"data": "wine", "partition": "iid", "rounds": 2, "compare": block}, report=False))
    assert "With partition.clients=2, a has" in said and "With partition.clients=3, a has" in said
    assert "a wider grid may do better: train.lr=0.1 for a." in said
