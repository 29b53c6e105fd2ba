from collections import Counter

import numpy as np
import pytest

from fedsim import Reply, Round, Wrapper
from fedsim.strategies import FedAvg
from fedsim.strategies.selection.by_size import BySize
from fedsim.strategies.selection.oort import Oort
from fedsim.testing import check_strategy

from quadratics import solve
from support import refusal, run, tensor, updates_of


def cohorts(finished):
    return [[client for client, *_ in visits] for visits in finished.history["timeline"]]


def test_clients_are_drawn_by_size_and_then_count_once():
    def draw(number):
        round = Round(number, {}, list("abc"), 1)
        round.rows = np.array([1, 2, 7])
        return BySize(FedAvg()).select(round)[0]

    drawn = Counter(map(draw, range(2000)))
    assert [drawn[client] / 2000 for client in "abc"] == pytest.approx([0.1, 0.2, 0.7], abs=0.03)
    # The plain mean of the optima is 6. FedBuff weights the replies itself.
    for strategy in ("fedavg", {"name": "fedbuff", "buffer": 2}):
        assert solve(strategy, selection="size").metrics["value"] == pytest.approx(3 + 1.5)


def test_power_of_choice_takes_the_highest_loss_and_pays_for_asking():
    problem = {"optima": (8, -5, 1), "rows": (3, 3, 3), "clients_per_round": 1, "devices": {"speed": 1}}
    finished = solve(**problem, selection={"name": "power-of-choice", "candidates": 3})
    # From 0 the farthest optimum is 8, and from 4 it is -5. Asking takes 1 s, and training 3 s.
    assert (cohorts(finished), finished.metrics["value"]) == ([["0"], ["1"]], -0.5)
    assert finished.history[["clock", "bytes_up"]].values.tolist() == [[4, 3 * 8 + 8], [8, 3 * 8 + 8]]
    assert finished.history["bytes_down"][0] == 3 * (8 + len('"current loss"')) + 8


def test_oorts_scores_and_pacer_by_hand():
    oort, clients = Oort(FedAvg(), exploration=0, quantile=0.5, window=1), list("abc")
    oort.setup(Round(0, {}, clients, 3))

    def play(number, losses):
        round = Round(number, {"w": tensor(0)}, clients, 3)
        assert oort.select(round) == clients
        round.durations = dict(zip(clients, (1, 2, 4), strict=True))
        replies = {c: Reply({"weights": round.weights}, 10, loss) for c, loss in zip(clients, losses, strict=True)}
        oort.aggregate(updates_of(round, oort.expects(round), replies))

    # The utilities are 10, 20 and 40, and T = 2. So c loses a factor (2 / 4)^2, and b is the best.
    play(1, (1, 2, 4))
    bonus = (0.1 * np.log(2)) ** 0.5
    assert oort.scores(np.arange(3), 2) == pytest.approx([0.25 + bonus, 0.5 + bonus, (1 + bonus) / 4])
    assert oort.select(Round(2, {}, clients, 1)) == ["b"]
    play(2, (1, 1, 1))
    assert oort.quantile == 0.55  # utility fell, so it waits for slower clients


def test_oort_tries_everyone_and_then_prefers_the_fast():
    scenario = {"data": "wine", "partition": {"clients": 12}, "clients_per_round": 3, "evaluate": {"every": 0}}
    finished = run(**scenario, rounds=15, selection="oort", devices={"speed": [1, 10]})
    assert finished.clients["times_asked"].min() == 1
    assert all(int(client) % 2 for cohort in cohorts(finished)[-5:] for client in cohort)


def test_uniform_is_the_default_and_the_users_own_is_a_wrapper():
    class Last(Wrapper):
        def select(self, round):
            return round.named(round.available[-round.clients_per_round :])

    scenario = {"data": "wine", "clients_per_round": 2}
    assert run(**scenario, selection="uniform").model_sha256 == run(**scenario).model_sha256
    assert cohorts(run(**scenario, selection=Last)) == [["2", "3"]] * 3


HARSH = {"speed": {"low": 5, "high": 50}, "dropout": 0.2, "availability": 0.8, "period": 20}


@pytest.mark.parametrize(
    "overrides",
    [
        {"selection": "oort", "server": "adam", "devices": HARSH | {"deadline": 1, "partial_work": True}},
        pytest.param(
            {"selection": "power-of-choice", "clients_per_round": 3, "devices": HARSH | {"over_select": 0.3}},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["oort", "power-of-choice"],
)
def test_the_options_conform_together(overrides):
    check_strategy("fedavg", overrides=overrides)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"selection": "ort"}, "Did you mean 'oort'?"),
        ({"selection": "oort", "strategy": "centralized"}, "Centralized chooses its own clients"),
        ({"selection": "power-of-choice", "strategy": "local"}, "the loss of a global model"),
        ({"selection": {"name": "power-of-choice", "candidates": 2}}, "under the 4 clients a round"),
    ],
    ids=range(4),
)
def test_refusals(change, message):
    assert message in refusal(data="wine", **change)
