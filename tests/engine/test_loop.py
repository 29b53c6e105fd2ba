import json
import math
from pathlib import Path

import pytest
import torch

import fedsim
from fedsim import Client, Part, Reply, RunError, Strategy
from fedsim.strategies import FedAvg

from support import build, clients_csv, run, sites


def test_the_run_folder_keeps_the_contract():
    finished = run("out", rounds=5, evaluate={"every": 2}, clients_per_round=3)
    files = {path.name for path in Path("out").iterdir()}
    assert files == {
        *("intervals.csv", "calibration.csv"),
        "scenario.yaml",
        "rounds.jsonl",
        "clients.csv",
        "details.json",
        "summary.json",
        "model.safetensors",
        "checkpoint",
        "preparation.json",
    }
    lines = [json.loads(line) for line in Path("out/rounds.jsonl").read_text().splitlines()]
    assert list(lines[0]) == ["round", "seconds", "clock", "clients", "bytes_up", "bytes_down", "train_loss"]
    assert [line["round"] for line in lines if "accuracy" in line and "loss" in line] == [2, 4, 5]
    summary = json.loads(Path("out/summary.json").read_text())
    assert (summary["format"], summary["status"], summary["rounds"]) == (2, "finished", 5)
    assert summary["metrics"]["accuracy"] == lines[-1]["accuracy"]
    assert fedsim.run("out/scenario.yaml").model_sha256 == summary["model_sha256"] == finished.model_sha256


def test_the_three_accuracies():
    partition = {"name": "dirichlet", "clients": 300}
    finished, federation = run(partition=partition), build(partition=partition)
    rows = clients_csv(finished)
    tested = [row for row in rows if row["test_rows"] != "0"]
    assert 0 < len(tested) < len(rows)
    assert all(row["accuracy"] == "" for row in rows if row not in tested)
    for row in tested[:20]:
        own = federation.partition.data_of(row["client"], 0).test
        assert float(row["accuracy"]) == (finished.model(own.x).argmax(1) == own.y).double().mean()
    mean = sum(float(row["accuracy"]) for row in tested) / len(tested)
    assert finished.metrics["client_accuracy"] == pytest.approx(mean)
    assert finished.metrics["row_accuracy"] == pytest.approx(finished.metrics["accuracy"])
    assert [sum(int(row[column]) for row in rows) for column in ("train_rows", "test_rows")] == [1438, 359]


class Faulty(Client):
    def __init__(self, broken: list[str], since: int = 1):
        self.broken, self.since = broken, since

    def reply(self, trained, instruction, state):
        if trained.data.client in self.broken and trained.data.round >= self.since and not Path("mended").exists():
            raise OSError("sensor offline")
        return super().reply(trained, instruction, state)


@pytest.mark.parametrize("runtime", ["local", "flower"])
def test_a_client_that_raises_is_left_out_and_named(runtime, caplog):
    class Without(FedAvg):
        def select(self, round):
            return ["0", "2", "3"]

    finished = run(client={"name": Faulty, "broken": ["1"]}, runtime=runtime)
    torch.testing.assert_close(finished.weights, run(strategy=Without).weights)
    assert list(finished.history["clients"]) == [3, 3, 3]
    assert len(caplog.messages) == 3
    assert caplog.messages[0].startswith("Round 1: client 1 is left out of training: OSError: sensor offline (")
    assert "test_loop.py, line" in finished.history["dropped"][0]["1"]


def test_a_client_whose_rows_give_nan_does_not_touch_its_batch_mates():
    class Overflowing(Client):
        def loss(self, weights, batch, instruction, state):
            return super().loss(weights, batch, instruction, state) * instruction["scale"]

    class Scaling(FedAvg):
        def instruct(self, round, client):
            return super().instruct(round, client) | {"scale": torch.tensor(math.inf if client == "1" else 1)}

    scenario = {"client": Overflowing, "strategy": Scaling, "train.batch_size": 50}
    finished = run(**scenario)
    assert list(finished.history["clients"]) == [3, 3, 3]
    torch.testing.assert_close(finished.weights, run(**scenario, runtime={"vectorize": False}).weights)


@pytest.mark.parametrize(
    ("broken", "quorum", "message"),
    [("0123", 1, "every reply is bad"), ("01", 3, "only 2 of 4 replies are good, under the quorum of 3")],
)
def test_too_few_good_replies_fail_the_run_and_keep_the_checkpoint(broken, quorum, message):
    scenario = {"client": {"name": Faulty, "broken": list(broken), "since": 4}, "quorum": quorum, "rounds": 6}
    with pytest.raises(RunError, match=f"round 4, training: {message}. Client 0: OSError: sensor offline"):
        run("out", **scenario)
    failed = fedsim.load("out")
    assert (failed.status, failed.rounds, len(failed.history)) == ("failed", 3, 3)
    assert message in failed.summary["error"]
    Path("mended").touch()
    assert failed.model_sha256 == run(**scenario | {"rounds": 3}).model_sha256
    assert run("out", resume=True, **scenario).model_sha256 == run(**scenario).model_sha256


def test_an_empty_round_is_recorded_and_the_run_goes_on():
    class Resting(FedAvg):
        def select(self, round):
            return [] if round.number == 2 else super().select(round)

    history = run(strategy=Resting).history
    assert list(history["clients"]) == [4, 0, 4]
    assert math.isnan(history["train_loss"][1])
    assert history["loss"][0] == history["loss"][1] > history["loss"][2]


def test_a_strategy_can_end_the_run():
    class Brief(FedAvg):
        def aggregate(self, updates):
            updates.round.record(seen=updates.round.number)
            if updates.round.number == 2:
                updates.round.stop()
            return updates.mean()

    finished = run("out", strategy=Brief, rounds=50, evaluate={"every": 0})
    assert (finished.status, finished.rounds, finished.metrics["seen"]) == ("finished", 2, 2)
    assert finished.model_sha256 == run(rounds=2).model_sha256
    assert run("out", resume=True, strategy=Brief, rounds=60, evaluate={"every": 0}).rounds == 2


@pytest.mark.parametrize(
    ("hook", "value", "message"),
    [
        ("select", [0], "select returned 0. Return names from round.clients"),
        ("select", ["1", "1"], "select returned a client twice"),
        ("instruct", None, "instruct must return a dict of named parts"),
        ("instruct", {"x": object()}, "part 'x' is not a tensor"),
        ("expects", {"x": 1}, "must return a dict of fedsim.Part"),
        ("aggregate", [], "aggregate returned a list"),
        ("aggregate", {"nose": torch.zeros(1)}, "'nose', which is not one of the model's weights"),
        ("aggregate", {"head.bias": torch.zeros(1)}, "Return a tensor of shape (10,)"),
        ("aggregate", {"head.bias": torch.full([10], math.nan)}, "would put NaN or infinity into 'head.bias'"),
    ],
)
def test_a_strategy_that_misuses_a_hook(hook, value, message):
    with pytest.raises(RunError) as caught:
        run(strategy=type("Odd", (FedAvg,), {hook: lambda *given: value}))
    assert str(caught.value).startswith("round 1: Odd.")
    assert message in str(caught.value)


def test_only_a_strategy_that_may_need_single_updates_keeps_them():
    class Mixin:
        def aggregate(self, updates): ...

    class Selecting(FedAvg):
        def select(self, round): ...

    class Summing(Mixin, FedAvg):
        reads = "sum"

    mixed = type("Mixed", (Mixin, FedAvg), {})
    assert [kind.reads for kind in (FedAvg, Selecting, mixed, Summing)] == ["sum", "sum", "each", "sum"]


@pytest.mark.parametrize("runtime", ["local", "flower"])
def test_a_method_with_no_model(runtime):
    class Summarising(Client):
        default_model = "none"

        def work(self, instruction, state, data):
            return Reply({"moments": torch.tensor([len(data.train), data.train.y.sum()])}, len(data.train))

    class MeanLabel(Strategy):
        client = Summarising

        def expects(self, round):
            return {"moments": Part(torch.zeros(2), "sum", weighted=False)}

        def aggregate(self, updates):
            rows, total = updates.part("moments").sum()
            updates.round.record(mean_label=total / rows)
            updates.round.stop()

    finished = run(**sites(2, 7), strategy=MeanLabel, model=None, runtime=runtime)
    assert (finished.metrics, finished.model, finished.model_sha256) == ({"mean_label": 1}, None, None)
    assert not (finished.path / "model.safetensors").exists()


@pytest.mark.parametrize("runtime", ["local", "flower"])
def test_peers_on_a_ring_need_no_special_case(runtime):
    class Peer(Client):
        default_model = "none"

        def work(self, instruction, state, data):
            own = state.get("value", 3.0 * int(data.client))
            state["value"] = (own + sum(instruction["heard"])) / (1 + len(instruction["heard"]))
            return Reply({"value": state["value"]}, 1)

        def evaluate(self, instruction, state, data):
            return state

    class Ring(Strategy):
        client = Peer

        def setup(self, round):
            self.said = {}

        def instruct(self, round, client):
            return {"heard": [self.said[str((int(client) + step) % 4)] for step in (-1, 1) if self.said]}

        def expects(self, round):
            return {"value": Part()}

        def aggregate(self, updates):
            self.said = updates.part("value").each()

    finished = run(strategy=Ring, model=None, rounds=2, runtime=runtime)
    assert [float(row["value"]) for row in clients_csv(finished)] == [4, 3, 6, 5]
    assert finished.metrics["client_value"] == 4.5
