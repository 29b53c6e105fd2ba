"""The papers' methods under examples/ that fit in 30 lines, against plain torch."""

import ast

import pytest
import torch
from torch.nn.functional import mse_loss
from torch.nn.utils import parameters_to_vector

import fedsim
from fedsim import Floor

from by_hand import ByHand
from released.interface import listed_names
from support import ROOT, build, refusal, run_of

EXAMPLES, NAMES = ROOT / "examples", ["fedsam", "fedproto", "feddf"]
FEDSAM = {"client": {"name": f"{EXAMPLES}/fedsam/fedsam.py:FedSam", "rho": 0.3}}
FEDPROTO = {"strategy": f"{EXAMPLES}/fedproto/fedproto.py:FedProto", "client": {"pull": 2.0}}
FEDDF = {"strategy": {"name": f"{EXAMPLES}/feddf/feddf.py:FedDF", "batches": 3, "lr": 0.05}}


@pytest.mark.parametrize("name", NAMES)
def test_it_is_one_file_of_at_most_30_lines(name):
    (path,) = (EXAMPLES / name).glob("*.py")
    assert len(path.read_text().splitlines()) <= 30


@pytest.mark.parametrize("name", NAMES)
def test_it_uses_only_public_names(name):
    used = set()
    for node in ast.walk(ast.parse((EXAMPLES / name / f"{name}.py").read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fedsim"):
            used |= {f"{node.module}.{each.name}" for each in node.names}
        elif isinstance(node, ast.Attribute) and (ast.unparse(node.value) == "fedsim" or node.attr.startswith("_")):
            used.add(ast.unparse(node))
    assert used and used <= set(listed_names())


@pytest.mark.parametrize("micro_batch", [None, 3])
def test_fedsam_against_torch(micro_batch):
    hand = ByHand(**FEDSAM)

    def sharpness_aware(network, batch):
        gradient = parameters_to_vector(torch.autograd.grad(hand.loss(network, batch), list(network.parameters())))
        uphill = hand.network(parameters_to_vector(network.parameters()) + 0.3 * gradient / gradient.norm())
        hand.loss(uphill, batch).backward()
        for parameter, there in zip(network.parameters(), uphill.parameters(), strict=True):
            parameter.grad = there.grad

    x = hand.start
    for round in (1, 2):
        x = hand.mean(hand.descend(x, client, round, backward=sharpness_aware)[0] for client in hand.clients)
    hand.assert_model(x, train={"micro_batch": micro_batch})


@pytest.mark.slow
def test_a_second_gradient_leaves_batchnorms_statistics_alone():
    scenario = {"data": "wine", "model": {"name": "mlp", "hidden": [4], "norm": "batch"}, "rounds": 1}
    scenario["runtime"] = {"vectorize": False}  # as FedSAM trains
    assert run_of(scenario, **FEDSAM, **{"client.rho": 0.0}).model_sha256 == run_of(scenario).model_sha256


def features(network, x):
    seen = []
    with network.head.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        network(x)
    return seen[0]


def test_fedproto_against_torch():
    hand = ByHand(sizes=(2, 9, 18), **FEDPROTO)
    own, prototypes = dict.fromkeys(hand.clients, hand.start), None

    def regularised(network, batch):
        pull = 0 if prototypes is None else 2.0 * mse_loss(features(network, batch.x), prototypes[batch.y])
        (hand.loss(network, batch) + pull).backward()

    for round in (1, 2):
        own = {client: hand.descend(x, client, round, backward=regularised)[0] for client, x in own.items()}
        found = torch.cat([features(hand.network(x), hand.rows(client).x) for client, x in own.items()]).detach()
        labels = torch.cat([hand.rows(client).y for client in own])
        prototypes = torch.stack([found[labels == label].mean(0) for label in range(3)])
    finished, rows = hand.run(), hand.rows("2")
    for client, x in own.items():
        predicted = fedsim.predict(finished, rows.x, client=client)[["p_0", "p_1", "p_2"]].to_numpy(copy=True)
        torch.testing.assert_close(torch.from_numpy(predicted), hand.network(x)(rows.x).softmax(1), rtol=0, atol=1e-10)


def test_a_site_withholds_a_rare_classs_features_and_the_next_smallest():
    source = torch.arange(40.0).view(20, 2), [0] * 2 + [1] * 6 + [2] * 12
    federation = build(data={"source": source, "test": 0}, partition={"clients": 1})
    data = federation.data.data_of("0", 1).under_floor(Floor(5))
    totals = fedsim.class_sums(federation.client, federation.initial_weights(), data)
    assert totals["counts"].tolist() == [0, 0, 12]
    torch.testing.assert_close(totals["sums"], torch.stack([*torch.zeros(2, 2), data.train.x[8:].sum(0)]))


def test_fedproto_refuses_a_regression():
    assert "the task has no classes" in refusal(data="diabetes", **FEDPROTO)


def test_feddf_against_torch():
    public = torch.arange(35, dtype=torch.float64).view(7, 5).sin()
    hand = ByHand(**FEDDF, data={"server": public})
    x = hand.start
    for round in (1, 2):
        trained = [hand.descend(x, client, round)[0] for client in hand.clients]
        target = (sum(hand.network(y)(public) for y in trained) / 3).softmax(1).detach()
        student = hand.network(hand.mean(trained))
        optimizer = torch.optim.Adam(student.parameters())
        for rate in (0.05, 0.0375, 0.0125):  # 0.05 (1 + cos(k pi / 3)) / 2
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            (target * (target.log() - student(public).log_softmax(1))).sum(1).mean().backward()
            optimizer.step()
        x = parameters_to_vector(student.parameters()).detach()
    hand.assert_model(x)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_it_resumes_exactly(name):
    scenario, small = EXAMPLES / name / "scenario.yaml", {"data": "wine", "partition.clients": 5, "train.epochs": 1}
    small |= {"strategy.batches": 3, "strategy.batch_size": 4} if name == "feddf" else {}
    run_of(scenario, "out", rounds=1, **small)
    resumed = run_of(scenario, "out", resume=True, rounds=3, **small)
    assert resumed.model_sha256 == run_of(scenario, rounds=3, **small).model_sha256


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_learns(name):
    assert run_of(EXAMPLES / name / "scenario.yaml").metrics["accuracy"] > 0.85
