"""Clients that never train, and their metrics."""

from statistics import fmean

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import fedsim
from fedsim.strategies import FineTune

from support import build, by_hospital, federation_of, read_csv, refusal, run, run_of, visits

UNSEEN = {"partition": {"name": "dirichlet", "clients": 6}, "evaluate": {"unseen": 0.34}, "rounds": 2}
WHOLE = {"partition": UNSEEN["partition"]}


def unseen_in(finished):
    return [row["client"] for row in read_csv(finished.path / "unseen.csv")]


def test_the_metrics_are_those_of_each_groups_test_rows():
    finished, whole = run(**UNSEEN), build(**WHOLE).data
    unseen = unseen_in(finished)
    assert len(unseen) == 2
    for prefix, clients in {"unseen_": unseen, "": [name for name in whole.clients if name not in unseen]}.items():
        rows = [whole.data_of(name, 0).test for name in clients]
        outputs, y = finished.model(torch.cat([own.x for own in rows])), torch.cat([own.y for own in rows])
        assert finished.metrics[f"{prefix}loss"] == pytest.approx(cross_entropy(outputs, y).item())
        assert finished.history[f"{prefix}accuracy"].iloc[-1] == (outputs.argmax(1) == y).double().mean()


def test_every_client_keeps_the_rows_that_it_would_have_had():
    shifts = {"partition": UNSEEN["partition"] | {"rotate": 90.0, "noise": 0.5, "concepts": 3}}
    federation, whole = build(**UNSEEN | shifts), build(**shifts).data
    for part in (federation.data, federation.unseen.partition):
        for ours, theirs in ((part.data_of(name, 0), whole.data_of(name, 0)) for name in part.clients):
            assert torch.equal(ours.test.x, theirs.test.x) and torch.equal(ours.train.y, theirs.train.y)


@pytest.mark.slow
def test_the_table_of_clients_keeps_their_concepts():
    clients = run(**UNSEEN, **{"partition.concepts": 4}).clients
    assert clients["concept"].tolist() == [int(name) % 4 for name in clients["client"]]


@pytest.mark.parametrize(
    "overrides",
    [
        {"selection": "power-of-choice", "clients_per_round": 0.5},
        pytest.param({"strategy": {"name": "fedbuff", "buffer": 2}, "devices.speed": [1, 3]}, marks=pytest.mark.slow),
        pytest.param({"strategy": "centralized"}, marks=pytest.mark.slow),
        pytest.param({"strategy": "dsgd"}, marks=pytest.mark.slow),
        pytest.param({"strategy": "flwr.serverapp.strategy:FedMedian"}, marks=pytest.mark.slow),
        pytest.param({"privacy": {"level": "client", "noise": 0.1}, "seed": 1}, marks=pytest.mark.slow),
        pytest.param(
            {
                "privacy": {"level": "example", "noise": 1.0},
                "strategy": "fedper",
                "model": {"name": "mlp", "zero_head": False},
            },
            marks=pytest.mark.slow,
        ),
        pytest.param({"data.server": 0.2, "strategy": "finetune", "runtime": "flower"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_an_unseen_sites_rows_reach_neither_the_preprocessing_nor_the_model(overrides):
    scenario = by_hospital(table := visits(160)) | {"evaluate": {"unseen": 0.25}, "seed": 0}
    first = run_of(scenario, **overrides)
    table.loc[table["hospital"].isin(unseen_in(first)), "age"] += 15
    second = run_of(scenario, **overrides)
    assert (first.preparation, first.model_sha256) == (second.preparation, second.model_sha256)
    assert first.metrics["loss"] == second.metrics["loss"]
    assert first.metrics["unseen_loss"] != second.metrics["unseen_loss"]


def test_a_personalised_method_tunes_the_final_model_at_each_unseen_client():
    finished, whole = run(**UNSEEN, strategy="finetune", train={"batch_size": "full"}), build(**WHOLE).data
    losses, sizes = [], []
    for data in (whole.data_of(name, 0) for name in unseen_in(finished)):
        network = fedsim.load(finished.path).model
        cross_entropy(network(data.train.x), data.train.y).backward()
        torch.optim.SGD(network.parameters(), 0.1).step()
        losses.append(cross_entropy(network(data.test.x), data.test.y).item())
        sizes.append(len(data.test))
    assert finished.metrics["unseen_loss"] == pytest.approx(fmean(losses))
    assert finished.metrics["row_unseen_loss"] == pytest.approx(np.average(losses, weights=sizes))


@pytest.mark.slow
def test_a_run_does_not_resume_once_an_unseen_sites_rows_have_changed():
    scenario = by_hospital(table := visits(160)) | {"evaluate": {"unseen": 0.25}}
    table.loc[table["hospital"].isin(unseen_in(run_of(scenario, "out"))), "age"] += 1
    with pytest.raises(fedsim.InputError, match="has changed"):
        run_of(scenario, "out", resume=True, rounds=3)


def test_an_unseen_site_gives_the_server_no_rows():
    scenario = by_hospital(visits(160), test=0.25, server=0.2) | {"evaluate": {"unseen": 0.25}}
    federation = federation_of(scenario)
    # Each site has 30 rows beside its test rows, and a fifth of them is 6.
    assert (len(federation.start.data), federation.unseen.partition.sizes["train"].tolist()) == (3 * 6, [30])


class ByIndex(FineTune):
    def instruct_evaluation(self, round, client):
        return super().instruct_evaluation(round, client) | {"index": round.index_of(client)}


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ({"evaluate.unseen": 0.1}, "0.1 of 4 clients is none of them"),
        ({"evaluate.unseen": 0.9}, "0.9 of 4 clients is all of them"),
        ({"data.test": 0}, "those clients have no test rows"),
        ({"runtime": "deployment"}, "only a simulation does"),
        ({"strategy": ByIndex}, "has no model for a client that is new to it"),
        (
            {"strategy": "fisher", "data": {"source": "wine", "test": 0.2}, "model": "none"},
            "trains no model to evaluate",
        ),
        ({"clients_per_round": 4}, "Those of evaluate.unseen do not count"),
    ],
)
def test_refusals(overrides, problem):
    assert problem in refusal(**{"evaluate.unseen": 0.5} | overrides)
