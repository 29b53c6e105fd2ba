import json
from pathlib import Path

import pytest
from conformance_checks import conformance_checks

import fedsim
from fedsim import Client
from fedsim.common.randomness import keyed_globals
from fedsim.core.round import Header, Op
from fedsim.store.checkpoint import EMPTY
from fedsim.testing import check_strategy
from fedsim.transforms.privacy.accounting import Accountant, Ledger, Releases

from support import build, by_hospital, clients_csv, refusal, run, sites, visits

DP = {"level": "example", "noise": 1.0}
QUICK = DP | {"accountant": "rdp"}


def test_each_client_has_the_epsilon_of_its_own_rate_and_steps():
    finished = run(**sites(3, 50), train={"batch_size": 5}, rounds=2, privacy=DP)
    # 3 rows are one full batch a round; 50 rows are 10 steps at 5 / 50.
    expected = [Accountant(1e-5).epsilon([case], 1.0) for case in (Releases(1.0, 2), Releases(0.1, 20))]
    assert [float(row["epsilon"]) for row in clients_csv(finished)] == expected
    assert finished.metrics["epsilon"] == finished.history["epsilon"].iloc[-1] == max(expected)
    assert finished.history["train_loss"].isna().all()


def test_a_client_sits_out_once_its_budget_is_spent_and_the_run_ends_with_the_last():
    finished = run(**sites(4, 4, 4), clients_per_round=1, rounds=60, privacy=QUICK | {"noise": 5.0, "epsilon": 1.2})
    # Two full batches spend 1.16, and three would spend 1.45.
    assert finished.history["clients"].sum() == 6 <= finished.rounds < 60
    assert [round(float(row["epsilon"]), 2) for row in clients_csv(finished)] == [1.16] * 3


def test_the_report_says_what_is_covered_and_what_was_released(caplog):
    visits().assign(patient=lambda table: table["row_id"] // 8 * 4 + table["row_id"] % 4).to_csv("v.csv", index=False)
    finished = fedsim.run(by_hospital("v.csv", group="patient") | {"privacy": QUICK, "train": {"batch_size": "full"}})
    text = json.dumps(finished.details["exhibits"])
    for words in ("single rows, not people", "scaling statistics", "categories in 'smoker'", "evaluation", "a secret"):
        assert words in text
    assert "single rows, not people" in caplog.text


def test_a_deployed_site_draws_in_secret_and_keeps_its_own_books(deployed):
    def site():
        federation = build(**sites(4), **deployed, privacy=QUICK | {"noise": 5.0, "epsilon": 1.2})
        federation.transforms[0].site_ledger = Ledger(Path("ledger"))
        data, weights = federation.partition.data_of("0", 1), {"weights": federation.initial_weights()}
        return lambda orders={}: federation.worker().answer(
            Header(Op.TRAIN, orders=orders), weights, EMPTY, data, keyed_globals
        )[0]

    assert "other privacy settings" in site()().reason
    assert "other rows or steps" in site()(orders={"dp-sgd": [5.0, 0.5, 2]}).reason
    # Asking for no noise gets the site's own. Each call is a restarted site, given the same round again.
    first, second, third = (site()(orders={"dp-sgd": [0.0, 1.0, 1]}) for _ in range(3))
    assert (first.parts["weights"]["head.weight"] - second.parts["weights"]["head.weight"]).std() > 0.05
    assert "budget is spent" in third.reason


class OwnWork(Client):
    def work(self, instruction, state, data):
        return super().work(instruction, state, data)


def test_a_client_with_its_own_work_is_refused():
    assert "OwnWork has its own `work`" in refusal(client=OwnWork, privacy=QUICK)


@pytest.mark.parametrize("check", conformance_checks("flower_equals_local"))
def test_it_conforms_with_scaffold_under_a_secure_sum(check):
    check_strategy("scaffold", check, overrides={"privacy": QUICK | {"secure_sum": True}, "train.batch_size": "full"})
