"""FFA-LoRA and FLoRA, on a tiny random BERT."""

from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

import fedsim
from fedsim import Reply, Trained
from fedsim.common.parts import tensors_sha256
from fedsim.core.round import Op, Request
from fedsim.engine.scheduler import in_slices

from deploying import SITES, Threads, make_kits, simulate
from support import federation_of, refusal, refusal_of, run_of
from tiny_models import lora_scenario, texts, tiny_model

QUERY = "bert.encoder.layer.0.attention.self.query"
PRIVATE = {"noise": 0.5, "accountant": "rdp"}


def unequal(**changes):
    """Two clients of 4 and 12 rows, which take one full step of SGD a round, in float64."""
    table = texts(2, 12)[8:]
    scenario = lora_scenario(table=table, rounds=2, runtime={"precision": "float64"}, seed=0)
    scenario["data"]["test"] = 0
    return scenario | {"train": {"optimizer": "sgd", "lr": 0.05, "batch_size": "full"}} | changes


class PlainBert:
    """transformers' own model with each change added to its matrix, which shares no code with our adapters."""

    def __init__(self, federation):
        from transformers import AutoModelForSequenceClassification

        self.federation = federation
        self.network = AutoModelForSequenceClassification.from_pretrained(tiny_model()).double().eval()
        own = federation.client.model.module.state_dict()
        self.head = {name: tensor for name, tensor in own.items() if name.startswith("classifier")}
        self.matrices = [name.removesuffix(".lora_A") for name in own if name.endswith(".lora_A")]

    def logits(self, changes, x):
        weights = {f"{m}.weight": self.network.get_parameter(f"{m}.weight") + changes[m] for m in self.matrices}
        ids = x[:, 0].long()
        inputs = {"input_ids": ids.clamp(min=0), "attention_mask": ids >= 0}
        return torch.func.functional_call(self.network, weights | self.head, (), inputs).logits

    def gradients(self, changes, client):
        """Of the client's mean loss, by each whole matrix."""
        rows = self.federation.partition.data_of(client, 0).train
        leaves = {name: change.clone().requires_grad_() for name, change in changes.items()}
        cross_entropy(self.logits(leaves, rows.x), rows.y).backward()
        return {name: leaf.grad for name, leaf in leaves.items()}


def test_ffa_lora_over_two_rounds_by_hand():
    plain = PlainBert(federation := federation_of(scenario := unequal(strategy="ffa-lora")))
    start = federation.initial_weights()
    a, b = ({m: start[f"{m}.lora_{factor}"] for m in plain.matrices} for factor in "AB")
    for _ in range(2):
        # W = W_0 + (16 / 2) B A, so a step moves B by -lr 8 G A^T. The clients have 4 and 12 of the 16 rows.
        small, large = (plain.gradients({m: 8 * b[m] @ a[m] for m in b}, client) for client in ("s0", "s1"))
        b = {m: b[m] - 0.05 * 8 * (small[m] / 4 + 3 * large[m] / 4) @ a[m].T for m in b}
    weights = run_of(scenario).weights
    torch.testing.assert_close({m: weights[f"{m}.lora_B"] for m in b}, b, rtol=0, atol=1e-10)
    assert b[QUERY].abs().max() > 1e-4
    assert all(torch.equal(weights[f"{m}.lora_A"], a[m]) for m in a)


def test_ffa_lora_sends_only_b():
    federation = federation_of(unequal(strategy="ffa-lora"))
    round = federation.round(1, federation.initial_weights())
    down, up = federation.strategy.instruct(round, "s0")["weights"], federation.strategy.expects(round)["weights"].like
    assert down.keys() == up.keys() == {name for name in round.weights if name.endswith(".lora_B")}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ffa-lora", "flora"])
def test_one_clients_first_step_is_that_of_fedavg_lora(name, monkeypatch):
    """While B is zero, A has no gradient."""
    monkeypatch.setattr("fedsim.strategies.lora.flora._fresh", lambda *_: {})
    scenario = unequal(rounds=1, partition={"name": "iid", "clients": 1})
    ours, averaged = (run_of(scenario, strategy=strategy).weights for strategy in (name, "fedavg-lora"))
    change = ours.get(f"{QUERY}.merged", 0) + ours[f"{QUERY}.lora_B"] @ ours[f"{QUERY}.lora_A"]
    torch.testing.assert_close(change, averaged[f"{QUERY}.lora_B"] @ averaged[f"{QUERY}.lora_A"], rtol=0, atol=1e-14)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["client", "example"])
def test_noise_moves_b_and_never_a(level):
    scenario = unequal(strategy="ffa-lora", privacy=PRIVATE | {"level": level, "secure_sum": True})
    start, finished = federation_of(scenario).initial_weights(), run_of(scenario)
    assert finished.metrics["epsilon"] > 0
    moved = {name for name, tensor in finished.weights.items() if not torch.equal(tensor, start[name])}
    assert moved == {name for name in start if name.endswith(".lora_B")}


@pytest.mark.slow
def test_ffa_lora_is_the_same_under_the_secure_sum():
    scenario = unequal(strategy="ffa-lora")
    secure = run_of(scenario, privacy={"secure_sum": True})
    torch.testing.assert_close(secure.weights, run_of(scenario).weights, rtol=0, atol=1e-12)


MIXED = {"name": "flora", "ranks": {"s0": 1, "s1": 2}}


def test_flora_over_two_rounds_by_hand():
    plain = PlainBert(federation := federation_of(scenario := unequal(strategy=MIXED)))
    change = dict.fromkeys(plain.matrices, torch.zeros(16, 16, dtype=torch.float64))
    for number in (1, 2):
        round, before = federation.round(number, federation.initial_weights()), change
        for client, share in {"s0": 4 / 16, "s1": 12 / 16}.items():
            # From B = 0, one step gives B = -lr 8 G A^T and leaves A alone. The product counts at the scale 8.
            sent, gradients = federation.strategy.instruct(round, client)["weights"], plain.gradients(before, client)
            a = {m: sent[f"{m}.lora_A"] for m in change}
            assert len(a[QUERY]) == MIXED["ranks"][client]
            change = {m: change[m] + share * 8 * (-0.05 * 8 * gradients[m] @ a[m].T) @ a[m] for m in change}
    weights = run_of(scenario).weights
    torch.testing.assert_close({m: 8 * weights[f"{m}.merged"] for m in change}, change, rtol=0, atol=1e-10)
    # Each of the 2 x (1 + 2) ranks was drawn afresh.
    assert torch.linalg.matrix_rank(change[QUERY]) == 6


class Played:
    """FLoRA's two halves, where a client's training sets every A to one number and every B to another."""

    def __init__(self, **changes):
        self.federation = federation_of(unequal(strategy=MIXED, **changes))
        self.weights, self.states, self.number = self.federation.initial_weights(), {"s0": {}, "s1": {}}, 0

    def instruction(self, client):
        return self.federation.strategy.instruct(self.federation.round(self.number + 1, self.weights), client)

    def start_of(self, client):
        return self.federation.client.begin(self.instruction(client), self.states[client])

    def train(self, client, a, b):
        ends = {name: torch.full_like(t, a if "_A" in name else b) for name, t in self.start_of(client).items()}
        weights = self.start_of(client) | {name: tensor for name, tensor in ends.items() if ".lora_" in name}
        trained = Trained(weights, 1, 0.1, 0.0, None)
        parts = self.federation.client.reply(trained, self.instruction(client), self.states[client])
        return Reply(parts, examples={"s0": 1, "s1": 3}[client])

    def round(self, **factors):
        strategy, round = self.federation.strategy, self.federation.round(self.number + 1, self.weights)
        request = Request(Op.TRAIN, round, {name: self.instruction(name) for name in factors}, strategy.expects(round))

        def send(own):
            return [own.aggregate({name: self.train(name, *factors[name]) for name in own.instructions})]

        replies = request.collect(in_slices(request, send), 1)
        change = strategy.aggregate(fedsim.Updates(request, replies))
        self.weights = self.weights | {name: self.weights[name] + step for name, step in change.items()}
        self.number += 1
        return self.weights[f"{QUERY}.merged"]


def test_flora_adds_the_mean_of_the_products_and_not_the_product_of_the_means():
    played = Played()
    # (1/4) (1 rank x 2 x 4) + (3/4) (2 ranks x 1 x -2) = -1
    torch.testing.assert_close(played.round(s0=(2, 4), s1=(1, -2)), torch.full((16, 16), -1.0).double())
    # -1 + (1/4) (1 x 4 x 5) + (3/4) (2 x 2 x 1) = 7
    torch.testing.assert_close(played.round(s0=(4, 5), s1=(2, 1)), torch.full((16, 16), 7.0).double())


@pytest.mark.parametrize(("missed", "part"), [(3, "stack"), (4, "whole")])
def test_a_client_that_missed_rounds_catches_up_by_the_smaller_message(missed, part):
    # A stack of 8 ranks is as large as a 16 x 16 matrix. s0 lacks its own round's rank, and 2 from each later one.
    played = Played()
    played.round(s0=(2, 4))
    for number in range(missed):
        merged = played.round(s1=(1, number + 1))
    assert played.instruction("s0").keys() == {"weights", "ranks", part}
    for client in ("s0", "s1"):
        torch.testing.assert_close(played.start_of(client)[f"{QUERY}.merged"], merged)


def test_a_stack_that_is_sent_twice_is_merged_once():
    played = Played()
    merged = played.round(s0=(2, 4), s1=(1, -2))
    played.train("s0", 1, 1)  # in a round that the server gives up
    torch.testing.assert_close(played.start_of("s0")[f"{QUERY}.merged"], merged)


def test_a_client_that_has_lost_its_copy_does_not_train_on_another_model():
    played = Played()
    for _ in range(2):
        played.round(s0=(2, 4), s1=(1, -2))
    played.states["s0"].clear()
    with pytest.raises(ValueError, match="not the one that the server expects"):
        played.start_of("s0")


@pytest.mark.slow
def test_flora_sends_its_own_adapter_up_and_the_last_stack_down():
    history = run_of(unequal(strategy=MIXED, rounds=3)).history
    rank = 6 * (16 + 16) * 8  # six matrices, in float64
    assert history["bytes_up"].tolist() == [3 * rank] * 3
    # Fresh adapters of 1 + 2 ranks, a stack of 3 for each client, and a digit of JSON for each.
    assert history["bytes_down"].tolist() == [3 * rank + 2, *[(3 + 2 * 3) * rank + 2] * 2]


@pytest.mark.slow
def test_flora_leaves_the_shared_backbone_as_it_was():
    scenario = unequal(strategy="flora")
    network = federation_of(scenario).client.model.module.frozen_network()
    before = tensors_sha256(network.state_dict())
    assert run_of(scenario).model.frozen_network() is network
    assert tensors_sha256(network.state_dict()) == before


@pytest.mark.slow
@pytest.mark.parametrize(("rounds", "precision", "rank"), [(2, "float32", 6), (7, "float64", 16)])
def test_the_saved_adapter_and_the_predictions_are_those_of_the_merged_model(rounds, precision, rank):
    from peft import PeftModel

    plain = PlainBert(federation_of(scenario := unequal(strategy=MIXED, rounds=rounds)))
    finished = run_of(scenario | {"runtime": {"precision": precision}}, **{"train.lr": 0.5})
    x = torch.cat([plain.federation.partition.data_of(client, 0).train.x for client in ("s0", "s1")])
    with torch.no_grad():
        wanted = plain.logits({m: 8 * finished.weights[f"{m}.merged"] for m in plain.matrices}, x)
        assert (wanted - plain.logits(dict.fromkeys(plain.matrices, 0), x)).abs().max() > 1e-3
        saved = PeftModel.from_pretrained(plain.network, finished.path / "adapters/global").double().eval()
        found = saved(input_ids=x[:, 0].long().clamp(min=0), attention_mask=x[:, 0] >= 0).logits
        torch.testing.assert_close([found, finished.model(x).double()], [wanted] * 2, rtol=0, atol=1e-5)
    assert saved.peft_config["default"].r == rank
    for client in (None, "s0"):
        predicted = fedsim.predict(finished, "texts.csv", client=client)
        assert sorted(predicted.filter(like="yes").iloc[:, 0]) == pytest.approx(
            sorted(wanted.softmax(dim=1)[:, 1].tolist()), abs=1e-5
        )


@pytest.mark.slow
def test_flora_goes_on_from_a_saved_adapter():
    first = run_of(scenario := unequal(strategy="fedavg-lora"))
    again = run_of(scenario, strategy="flora", **{"model.init": str(first.path / "adapters/global"), "train.lr": 0})
    product = first.weights[f"{QUERY}.lora_B"] @ first.weights[f"{QUERY}.lora_A"]
    torch.testing.assert_close(again.weights[f"{QUERY}.merged"], product, rtol=1e-5, atol=1e-9)
    assert not again.weights[f"{QUERY}.lora_B"].any()


@pytest.mark.slow
def test_flora_runs_under_dp_sgd():
    finished = run_of(unequal(strategy=MIXED, privacy=PRIVATE | {"level": "example"}))
    assert finished.metrics["epsilon"] > 0
    assert torch.linalg.matrix_rank(finished.weights[f"{QUERY}.merged"]) == 6


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ffa-lora", {"name": "flora", "ranks": [2, 1]}], ids=str)
def test_real_sites_train_the_simulated_model(strategy):
    table = texts(3).replace({"site": dict(zip(["s0", "s1", "s2"], SITES, strict=True))})
    scenario = lora_scenario(table=table, strategy=strategy, privacy={"min_count": 1})
    Path("rows").mkdir()
    for site, rows in table.groupby("site"):
        rows.drop(columns="site").to_csv(f"rows/{site}.csv", index=False)
    scenario |= {"data": scenario["data"] | {"source": "rows/*.csv", "label": "label"}, "partition": "site"}
    make_kits(scenario)
    assert Threads().everyone().model_sha256 == simulate(scenario).model_sha256


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"server": "adam"}, "has a server step of its own"),
        ({"train.keep_optimizer": True}, "each round trains a fresh adapter"),
        ({"privacy.secure_sum": True}, "which secure aggregation hides"),
        ({"privacy": PRIVATE | {"level": "client"}}, "noise on their sum does not hide them"),
        ({"model.lora.merged": False}, "model.lora.merged: this method merges adapters"),
        ({"strategy.ranks": [3]}, "the highest rank is 3, but the model's is 2"),
    ],
    ids=str,
)
def test_flora_refuses(changes, message):
    assert message in refusal_of(unequal(strategy={"name": "flora"}), **changes)


@pytest.mark.parametrize("name", ["ffa-lora", "flora"])
def test_a_model_without_adapters_is_refused(name):
    assert "this method trains LoRA adapters" in refusal(strategy=name)
