"""Rounds of several steps."""

import pytest
import torch

import fedsim
from fedsim import Part, Reply, Step

from support import refusal, run, sites

NUMBER = {"number": Part(torch.tensor(0.0), "sum", weighted=False)}


class Adding(fedsim.Client):
    """Adds what it is sent to what it remembers, and sends that."""

    default_model = "none"

    def __init__(self, fails_at: float = -1.0):
        self.fails_at = fails_at

    def work(self, instruction, state, data):
        assert (data.client, instruction["add"]) != ("0", self.fails_at)
        state["total"] = state.get("total", 0) + instruction["add"]
        return Reply({"number": torch.tensor(float(state["total"]))}, len(data.train))


class TwoSteps(fedsim.SteppedStrategy):
    client = Adding

    def steps(self, round):
        first = yield Step({"add": 1}, NUMBER)
        second = yield Step(lambda client: {"add": int(first.part("number").sum())}, NUMBER)
        round.record(total=second.part("number").sum(), second=len(second))


def two_steps(**overrides):
    return run(**sites(2, 2) | {"strategy": TwoSteps, "model": None, "rounds": 2} | overrides)


def test_a_step_uses_the_one_before_and_the_clients_remember_both():
    # Round 1: each has 1, and then 1 + 2. Round 2: each has 4, and then 4 + 8.
    assert two_steps().history["total"].tolist() == [6, 24]


def test_both_steps_count_as_traffic():
    # Two clients and two steps: a digit goes down, and four bytes come up.
    assert two_steps(rounds=1).history[["bytes_down", "bytes_up"]].to_numpy().tolist() == [[4, 16]]


def test_both_steps_take_simulated_time():
    assert two_steps(rounds=1, devices={"speed": 2}).history["clock"].tolist() == [2]


def test_a_client_that_fails_in_a_later_step_keeps_nothing_of_the_round():
    # Round 1: client 0 fails, and 1 has 3. Round 2: they have 1 and 4, and then 6 and 9.
    history = two_steps(client={"name": Adding, "fails_at": 2.0}).history
    assert history[["second", "total"]].to_numpy().tolist() == [[1, 3], [2, 15]]


def test_a_later_step_is_held_to_the_quorum():
    with pytest.raises(fedsim.RunError, match=r"^round 1, training: only 1 of 2 replies are good"):
        two_steps(client={"name": Adding, "fails_at": 2.0}, quorum=2)


class Twice(fedsim.SteppedStrategy):
    def steps(self, round):
        expects = {"weights": Part(round.weights, "sum")}
        first = (yield Step({"weights": round.weights}, expects)).mean()
        halfway = {name: tensor + first[name] for name, tensor in round.weights.items()}
        second = (yield Step({"weights": halfway}, expects)).mean()
        return {name: first[name] + second[name] for name in first}


def test_two_steps_of_training_equal_two_rounds_of_fedavg():
    full = {"train.batch_size": "full", "runtime.precision": "float64"}
    torch.testing.assert_close(run(strategy=Twice, rounds=1, **full).weights, run(rounds=2, **full).weights)


@pytest.mark.parametrize("level", ["client", "example"])
def test_differential_privacy_refuses_it(level):
    assert "several times in a round" in refusal(strategy=Twice, privacy={"level": level, "noise": 1})
