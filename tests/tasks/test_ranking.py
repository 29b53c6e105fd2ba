"""AUC, average precision and the curve against scikit-learn's, pooled and within sites."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp
from sklearn import metrics

import fedsim
from fedsim.api import write_report
from fedsim.cli.results import describe_run
from fedsim.common.floor import Floor
from fedsim.tasks.classification import Classification

from deploying import SCENARIO, SITES, Threads, make_kits, write_rows
from support import visits, write


def counted(task, outputs, y):
    statistics = task.no_statistics()
    for part in zip(torch.as_tensor(outputs).chunk(3), torch.as_tensor(y).chunk(3), strict=True):
        task.count(*part, statistics)
    return statistics


def confident(seed, rows=300):
    """Two outputs, whose difference is far below -16 in most rows."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 2, rows)
    return np.column_stack([np.zeros(rows), 15 * (rng.normal(size=rows) + y) - 60]), y


@settings(max_examples=40)
@given(st.integers(0, 99), st.sampled_from([1e-6, 1, 40, 1e4]), st.integers(0, 1))
def test_two_labels_with_ties_at_any_scale(seed, scale, positive):
    rng = np.random.default_rng(seed)
    y = np.resize([0, 1, 1], 60)
    odds = (rng.integers(-4, 5, 60) + y) * scale
    task = Classification([0, 1], positive, None)
    statistics = counted(task, np.column_stack([0 * odds, odds]), y)
    is_event, scores = y == positive, odds if positive else -odds
    found, curve = task.metrics_from(statistics), pd.DataFrame(task.curve(statistics))
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(is_event, scores))
    assert found["pr_auc"] == pytest.approx(metrics.average_precision_score(is_event, scores))
    false, true, _ = metrics.roc_curve(is_event, scores, drop_intermediate=False)
    np.testing.assert_allclose([1 - curve["specificity"], curve["sensitivity"]], [false[1:], true[1:]], atol=1e-12)


@pytest.mark.parametrize("scale", [1e-3, 30, 3000])
def test_several_labels_at_any_scale(scale):
    rng, y = np.random.default_rng(0), np.arange(200) % 5
    outputs = scale * (rng.normal(size=(40, 5)) + np.eye(5)[y[:40]])[rng.integers(0, 40, 200)]  # rows repeat
    odds = [outputs[:, label] - logsumexp(np.delete(outputs, label, axis=1), axis=1) for label in range(5)]
    task = Classification(list(range(5)), None, None)
    expected = np.mean([metrics.roc_auc_score(y == label, own) for label, own in enumerate(odds)])
    assert task.metrics_from(counted(task, outputs, y))["auc"] == pytest.approx(expected)


def test_many_clients_at_once_each_get_the_exact_auc():
    outputs, y = confident(0)
    found = Classification([0, 1], 1, None).metrics_of_each(torch.tensor(outputs), torch.tensor(y), np.array([99, 201]))
    expected = [metrics.roc_auc_score(y[own], outputs[own, 1]) for own in (slice(99), slice(99, None))]
    assert found["auc"] == pytest.approx(expected)


def test_a_sites_bins_tell_confident_scores_apart():
    task, (outputs, y) = Classification([0, 1], 1, None), confident(1)
    sent = task.disclosable(counted(task, outputs, y), Floor(5))
    assert task.metrics_from(sent)["auc"] == pytest.approx(metrics.roc_auc_score(y, outputs[:, 1]), abs=0.003)


def test_past_the_limit_on_memory_the_bins_give_the_auc(monkeypatch):
    monkeypatch.setattr("fedsim.tasks.ranking.MOST_KEPT", 300)
    task, (outputs, y) = Classification([0, 1], 1, None), confident(2)
    statistics = counted(task, outputs, y)
    assert statistics.rows == 0
    assert task.metrics_from(statistics)["auc"] == pytest.approx(metrics.roc_auc_score(y, outputs[:, 1]), abs=0.001)


def test_a_long_curve_is_thinned():
    task, (outputs, y) = Classification([0, 1], 1, None), confident(3, 30_000)
    curve = task.curve(counted(task, outputs, y))
    assert (len(curve), curve[-1]["sensitivity"], curve[-1]["specificity"]) == (10_000, 1, 0)


@pytest.mark.parametrize("runtime", ["local", "flower"])
def test_a_confident_models_run_has_the_auc_of_its_predictions(runtime):
    for seed, name in enumerate(("train", "test")):
        outputs, y = confident(seed)
        np.savez(f"{name}.npz", x=outputs, y=y)
    write(
        "net.py",
        "import torch\ndef Net():\n    net = torch.nn.Linear(2, 2)\n    torch.nn.init.eye_(net.weight)\n    return net",
    )
    scenario = {"data": {"source": "train.npz", "test": "test.npz"}, "model": "./net.py:Net", "rounds": 1}
    finished = fedsim.run(scenario | {"train": {"lr": 1e-9}, "partition": {"clients": 2}, "runtime": runtime})
    expected = metrics.roc_auc_score(y, fedsim.predict(finished, "test.npz")["p_1"])
    assert (finished.metrics["auc"], finished.metrics["row_auc"]) == pytest.approx((expected, expected), abs=1e-12)


def only_sites_differ(is_amount=False, shares=(0.1, 0.5, 0.9), **changes):
    """The outcome and an assay's offset differ by site, and nothing within a site predicts the outcome."""
    rng = np.random.default_rng(0)
    for name, sizes in {"train": [100, 100, 100], "test": [100, 200, 300]}.items():
        site = np.repeat([0, 1, 2], sizes)
        noise = rng.random(len(site))
        outcome = 10 * site + 5 * noise if is_amount else (noise < np.array(shares)[site]).astype(int)
        table = pd.DataFrame({"hospital": site, "assay": 3 * site + rng.normal(size=len(site)), "outcome": outcome})
        table.to_csv(f"{name}.csv", index=False)
    data = {"source": "train.csv", "test": "test.csv", "label": "outcome", "sites_differ": True}
    scenario = {"data": data, "partition": {"name": "site", "column": "hospital"}, "model": "linear"}
    return fedsim.run(scenario | {"rounds": 6, "train": {"lr": 0.1, "batch_size": 25}} | changes), table


def test_the_within_site_auc_stands_beside_the_pooled_one():
    finished, table = only_sites_differ()
    table["p"] = fedsim.predict(finished, "test.csv")["p_1"]
    each = [metrics.roc_auc_score(own["outcome"], own["p"]) for _, own in table.groupby("hospital")]
    pooled, within = metrics.roc_auc_score(table["outcome"], table["p"]), np.average(each, weights=[1, 2, 3])
    assert pooled > 0.8 > 0.6 > within == pytest.approx(finished.metrics["within_site_auc"])
    low, high = finished.intervals["auc"]
    assert f" {pooled:.4f} (95% interval {low:.4f} to {high:.4f}), within sites {within:.4f}\n" in describe_run(
        finished
    )


def test_the_within_site_r2_is_about_each_sites_own_mean():
    finished, table = only_sites_differ(is_amount=True)
    errors = table["outcome"] - fedsim.predict(finished, "test.csv")["prediction"]
    variation = table["outcome"] - table.groupby("hospital")["outcome"].transform("mean")
    expected = 1 - (errors**2).sum() / (variation**2).sum()
    assert finished.metrics["r2"] > 0.7 > 0 > expected == pytest.approx(finished.metrics["within_site_r2"], rel=1e-4)


def test_the_report_says_what_the_gap_means():
    page = write_report(only_sites_differ()[0].path).read_text("utf-8")
    assert "within sites. The gap comes from differences between the sites" in page


def test_sites_with_one_label_each_have_no_within_site_auc():
    assert ", within sites undefined\n" in describe_run(only_sites_differ(shares=(0, 1, 1))[0])


def test_a_random_partition_has_no_within_site_metrics():
    finished, _ = only_sites_differ(partition={"clients": 3})
    assert not [name for name in finished.metrics if name.startswith("within")]


def test_no_auc_ranks_the_scores_of_different_models():
    finished, _ = only_sites_differ(strategy="local")
    assert finished.metrics["row_auc"] == pytest.approx(np.average(finished.clients["auc"], weights=[1, 2, 3]))


@pytest.mark.slow
def test_a_deployment_gives_the_within_site_auc_of_its_simulation():
    write_rows()
    for seed, site in enumerate(SITES):
        visits(100 + 20 * seed, seed).to_csv(f"rows/{site}.csv", index=False)
    make_kits(scenario := SCENARIO | {"rounds": 1, "train": {"lr": 0.03}})
    deployed, simulated = Threads().everyone(), fedsim.run(scenario)
    assert deployed.metrics["within_site_auc"] == pytest.approx(simulated.metrics["within_site_auc"])
