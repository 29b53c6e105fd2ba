"""What keeps a large population cheap gives the results of the plain way."""

import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsim
from fedsim.common.randomness import stream
from fedsim.core import candidates
from fedsim.core.candidates import Candidates
from fedsim.engine import evaluation
from fedsim.runtimes import joint_scoring
from fedsim.store.checkpoint import Checkpoint
from fedsim.store.codec import Snapshot
from fedsim.strategies import FedAvg
from fedsim.tasks import SummedTask
from fedsim.tasks.classification import Classification
from fedsim.tasks.regression import Regression

from support import build, run


@pytest.fixture
def asked(monkeypatch):
    """Any population counts as large. It lists the evaluations that went client by client."""
    calls, ask = [], evaluation._ask_clients
    monkeypatch.setattr(joint_scoring, "FEWEST_CLIENTS", 2)
    monkeypatch.setattr(joint_scoring, "_VALUES_AT_ONCE", 24)
    monkeypatch.setattr(evaluation, "_ASKED_AT_ONCE", 7)
    monkeypatch.setattr(evaluation, "_ask_clients", lambda *given: calls.append(1) or ask(*given))
    return calls


@settings(max_examples=60)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=6).filter(sum), st.integers(0, 4), st.integers(0, 99))
def test_figures_of_each_are_the_figures_of_its_own_rows(sizes, classes, seed):
    rng, sizes = np.random.default_rng(seed), np.array(sizes)
    is_regression = classes < 2
    task = Regression(3, 2) if is_regression else Classification(list(range(classes)), seed % 2, None)
    outputs = torch.from_numpy(rng.integers(-2, 3, (sizes.sum(), task.outputs)).astype(np.float32))  # with many ties
    targets = torch.from_numpy(rng.integers(0, max(classes, 2), sizes.sum()))
    found, expected = (
        task.metrics_of_each(outputs, targets, sizes),
        SummedTask.metrics_of_each(task, outputs, targets, sizes),
    )
    assert expected.keys() <= found.keys()
    for name, values in found.items():
        np.testing.assert_allclose(values, expected.get(name, np.full(len(sizes), np.nan)), atol=1e-12, err_msg=name)


@pytest.mark.parametrize(
    "scenario",
    [
        {"data": {"source": "wine", "validation": 0.2}, "strategy": "scaffold"},
        {"data": {"source": "wine", "labels": {"2": 1}}, "devices": {"tiers": ["phone"]}},
        {"data": "diabetes", "attack": {"name": "noise", "share": 0.2, "scale": 0.01}},
    ],
    ids=range(3),
)
def test_one_pass_gives_what_asking_each_client_does(scenario, asked, monkeypatch):
    scenario |= {"partition": {"clients": 20, "size_skew": 1.5}, "clients_per_round": 4, "rounds": 1}
    together = run(**scenario)
    assert not asked
    monkeypatch.setattr(joint_scoring, "FEWEST_CLIENTS", 100)
    apart = run(**scenario)
    assert asked and together.metrics == pytest.approx(apart.metrics, rel=1e-5)
    pd.testing.assert_frame_equal(together.clients, apart.clients, rtol=1e-5, check_like=True)
    assert (together.path / "curves.csv").exists() == (apart.path / "curves.csv").exists()


class Shifted(fedsim.Client):
    def begin(self, instruction, state):
        return {name: tensor + 1 for name, tensor in instruction["weights"].items()}


class Centred(fedsim.Client):
    def predict(self, weights, x):
        return self.model(weights, x - x.mean(dim=0))


class Favouring(FedAvg):
    def instruct_evaluation(self, round, client):
        return {"weights": {name: -tensor if client == "3" else tensor for name, tensor in round.weights.items()}}


@pytest.mark.parametrize("scenario", [{"client": Shifted}, {"client": Centred}, {"strategy": Favouring}], ids=range(3))
def test_clients_that_could_score_otherwise_are_asked(scenario, asked):
    run(**scenario, data="wine", rounds=1, clients_per_round=1)
    assert asked


def test_a_sample_is_the_one_that_a_list_of_all_would_give():
    round = build(data="wine", partition={"clients": 50}).round(3, {})
    assert round.sample(5) == round.named(round.rng("select").choice(round.available, 5, replace=False))


def test_candidates_are_drawn_evenly_after_a_look_at_few(monkeypatch):
    monkeypatch.setattr(candidates, "LISTED_AT_MOST", 100)
    looked = []
    free = Candidates(10**9, lambda places: looked.append(len(places)) or places % 50 < 5)
    draws = np.array([free.draw(stream(seed, "test"), 20) for seed in range(200)])
    assert (free.count(20), max(looked) < 2000, {len(set(draw)) for draw in draws}) == (20, True, {20})
    assert np.bincount(draws.ravel() % 50) == pytest.approx([800] * 5, rel=0.1)
    assert np.bincount(draws.ravel() // 10**8) == pytest.approx([400] * 10, rel=0.15)
    rare = Candidates(5000, lambda places: places % 2000 == 1)
    assert (rare.count(5), sorted(rare.draw(stream(0, "test"), 3))) == (3, [1, 2001, 4001])


@pytest.mark.parametrize("strategy", ["fedavg", "fedbuff"])
def test_a_large_fleet_resumes_and_counts_its_turns(strategy, monkeypatch):
    monkeypatch.setattr(candidates, "LISTED_AT_MOST", 100)
    monkeypatch.setattr("fedsim.runtimes.devices.visits._ROUNDS_APART", 2)
    rng = np.random.default_rng(0)
    scenario = {
        "data": {"source": (rng.normal(size=(1500, 2)), rng.integers(2, size=1500))},
        "partition": {"clients": 1000},
        "clients_per_round": 10,
        "strategy": strategy,
        "devices": {"speed": {"low": 1, "high": 9}, "availability": 0.5, "dropout": 0.2},
    }
    whole = run(**scenario, rounds=5)
    run("out", **scenario, rounds=3)
    resumed = run("out", True, **scenario, rounds=5)
    assert resumed.model_sha256 == whole.model_sha256 and resumed.clients.equals(whole.clients)
    visits = itertools.chain(*whole.history["timeline"])
    counted = whole.clients.set_index("client")["times_counted"]
    assert counted[counted > 0].to_dict() == Counter(client for client, *_, outcome in visits if outcome == "replied")


def test_a_checkpoint_writes_only_what_has_changed():
    checkpoint, large = Checkpoint(Path("state.sqlite")), torch.rand(2_000_000)
    checkpoint.create()
    checkpoint.write("server", Snapshot.of({"round": 9, "large": large, "more": large[:1000]}))
    checkpoint.commit()
    large[5] = 7
    checkpoint.write("server", Snapshot.of({"round": 10, "large": large}))
    # SQLite's journal holds the earlier content of every page that is written.
    assert Path("state.sqlite-journal").stat().st_size < large.nbytes / 5
    checkpoint.commit()
    torch.testing.assert_close(checkpoint.read("server").restore(), {"round": 10, "large": large}, rtol=0, atol=0)
    checkpoint.close()
