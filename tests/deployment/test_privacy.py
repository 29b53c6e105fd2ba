"""The privacy options at real sites."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedsim
from fedsim.deployment.kit import Kit
from fedsim.deployment.own_rows import OwnRows
from fedsim.deployment.trial import Trial

from deploying import SCENARIO, SITES, Threads, make_kits, sent_by, simulate, write_rows
from support import write

PRIVATE = SCENARIO | {"strategy": "fedavg", "model": "linear", "rounds": 2}


@pytest.fixture(autouse=True)
def _rows():
    write_rows()


def again():
    shutil.rmtree("deployed")
    return Threads().everyone()


def test_a_secure_sum_hides_summaries_and_updates_under_keys_that_owe_nothing_to_the_seed():
    make_kits(scenario := PRIVATE | {"privacy": {"secure_sum": True}, "rounds": 1})
    first, simulated = Threads().everyone(), simulate(scenario)
    torch.testing.assert_close(first.weights, simulated.weights, rtol=0, atol=1e-6)
    assert first.preparation.features[0].mean == pytest.approx(simulated.preparation.features[0].mean, rel=1e-14)
    shares = [line["parts"]["summarise"]["shares"] for line in sent_by("a") if line["task"] == "summarise"]
    assert "früher" in json.dumps(shares, ensure_ascii=False)
    assert not any(
        number for own in shares for part in (own["sums"], *own["counts"].values()) for number in part.values()
    )

    model = first.model_sha256
    assert again().model_sha256 == model
    keys = [line["parts"] for line in sent_by("a") if line["task"] == "train"]
    assert [list(parts) for parts in keys] == [["secure-sum"]] * 2 and keys[0] != keys[1]


@pytest.mark.slow
@pytest.mark.parametrize("level", ["client", "example"])
def test_the_noise_owes_nothing_to_the_seed(level):
    make_kits(scenario := PRIVATE | {"privacy": {"level": level, "epsilon": 5, "accountant": "rdp"}})
    first, simulated = Threads().everyone(), simulate(scenario)
    assert first.metrics["epsilon"] == simulated.metrics["epsilon"] <= 5
    assert len({first.model_sha256, simulated.model_sha256, again().model_sha256}) == 3


def test_a_sites_ceiling_holds_across_runs():
    scenario = PRIVATE | {"privacy": {"level": "example", "noise": 2, "accountant": "rdp"}}
    make_kits(scenario)
    after_three = simulate(scenario, rounds=3).clients.set_index("client")["epsilon"]["a"]
    write("kits/sites/a/limits.yaml", f"max_epsilon: {after_three * 1.001}")
    assert Threads().everyone().history["clients"].tolist() == [3, 3]
    history = again().history
    assert history["clients"].tolist() == [3, 2]
    assert history["dropped"][1] == {"a": "its privacy budget is spent"}


def test_a_ceiling_refuses_a_scenario_without_privacy():
    make_kits(PRIVATE)
    write("kits/sites/a/limits.yaml", "max_epsilon: 8")
    threads = Threads()
    threads.site("a").join()
    assert "limits.yaml: max_epsilon is set, and the scenario has no" in str(threads.errors["a"])


@pytest.mark.parametrize("block", [{"attack": "noise"}, {"devices": {"dropout": 0.1}}, {"strategy": "fedbuff"}])
def test_what_is_only_simulated_is_refused_before_any_kit_is_made(block):
    with pytest.raises(fedsim.InputError, match="which only a simulation does"):
        make_kits(PRIVATE | block)
    assert not Path("kits").exists()


@pytest.mark.slow
def test_options_give_the_simulated_model():
    options = {"compression": "top-k", "server": "adam", "selection": "power-of-choice", "clients_per_round": 2}
    make_kits(scenario := PRIVATE | options | {"privacy": {"min_count": 1}})
    deployed, simulated = Threads().everyone(), simulate(scenario)
    assert deployed.model_sha256 == simulated.model_sha256
    pd.testing.assert_frame_equal(deployed.clients, simulated.clients)
    assert deployed.clients["client"].tolist() == SITES


def test_a_sites_ceiling_is_counted_at_its_own_delta():
    scenario = PRIVATE | {"privacy": {"level": "example", "noise": 0.7, "delta": 0.9, "accountant": "rdp"}}
    make_kits(scenario, rounds=1)
    true = simulate(scenario, rounds=1, **{"privacy.delta": 1e-5}).clients.set_index("client")["epsilon"]
    write("kits/sites/a/limits.yaml", f"max_epsilon: {true['a'] * 0.99}")
    write("kits/sites/b/limits.yaml", f"max_epsilon: {true['b'] * 1.01}")
    assert Threads().everyone().history["dropped"][0] == {"a": "its privacy budget is spent"}
    write("kits/sites/a/limits.yaml", f"max_epsilon: {true['a'] * 0.99}\ndelta: 0.01")
    write("kits/sites/b/limits.yaml", "")
    assert again().history["clients"].tolist() == [3]


def rows_at(site, data, **options):
    own = Kit.open(Path(f"kits/sites/{site}"), "site")
    return Trial(own, OwnRows(own, data, **options)).federation.data.preparation


def test_a_scenario_cannot_rename_a_column_past_the_sites_limits():
    pd.DataFrame({"salary": range(1000, 5000, 100), "age": [30, 50] * 20, "outcome": [0, 0, 1, 1] * 10}).to_csv(
        "a.csv", index=False, header=False
    )
    make_kits(PRIVATE | {"data": {"source": "none.csv", "label": "outcome", "columns": ["age", "x", "outcome"]}})
    write("kits/sites/a/limits.yaml", "columns: [age, outcome]")
    with pytest.raises(fedsim.InputError, match=r"limits.yaml: columns is set, and the scenario's data.columns"):
        rows_at("a", "a.csv")
    (age,) = rows_at("a", "a.csv", overrides={"data.columns": ["salary", "age", "outcome"]}).features
    assert age.name == "age" and 30 < age.mean < 50


def test_an_array_that_the_limits_leave_out_is_no_target():
    rng = np.random.default_rng(0)
    np.savez("a.npz", x=rng.random((40, 3)), y=np.arange(40) % 2, doses=rng.random((40, 2)))
    make_kits(PRIVATE | {"data": {"source": "none.npz", "label": "doses"}})
    assert rows_at("a", "a.npz").targets.shape == [2]
    write("kits/sites/a/limits.yaml", "columns: [y]")
    with pytest.raises(fedsim.InputError, match="there is no column 'doses'"):
        rows_at("a", "a.npz")
