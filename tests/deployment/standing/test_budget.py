"""A site's ledger over studies that differ."""

from pathlib import Path

import pytest
from opacus.accountants import RDPAccountant

from fedsim.deployment.budget import Budget, cost_of
from fedsim.deployment.limits import Cost, Limits
from fedsim.scenario.schema import validate

LONG, SHORT = Cost(noise=10, rate=0.05, steps=500, accountant="rdp"), Cost(noise=1, rate=0.1, steps=5, accountant="rdp")


def by_opacus(*history):
    accountant = RDPAccountant()
    accountant.history = list(history)
    return accountant.get_epsilon(1e-5)


def test_studies_with_different_noise_add_up_as_opacus_has_it():
    budget = Budget(Path(), Limits())
    assert budget.charge(LONG) and budget.charge(LONG)
    assert budget.epsilon(SHORT, 3) == pytest.approx(by_opacus((10, 0.05, 1000), (1, 0.1, 15)), rel=1e-9)


def test_a_ceiling_counts_what_was_spent_before_it_was_set():
    Budget(Path(), Limits()).charge(SHORT)
    budget = Budget(Path(), Limits(max_epsilon=by_opacus((1, 0.1, 10)) * 1.001))
    assert budget.allows(SHORT, 1) and not budget.allows(SHORT, 2)
    assert budget.charge(SHORT) and not budget.charge(SHORT)
    assert budget.epsilon(SHORT) == pytest.approx(by_opacus((1, 0.1, 10)))


def test_no_noise_that_a_server_orders_spoils_the_ledger():
    settings = validate({"data": {"source": "digits"}, "privacy": {"level": "example", "noise": 1}})
    Budget(Path(), Limits()).charge(cost_of(settings, 100, 1e200))
    assert Budget(Path(), Limits()).epsilon() < 0.2


def test_a_round_without_noise_passes_any_ceiling():
    Budget(Path(), Limits()).charge(SHORT)
    assert not Budget(Path(), Limits(max_epsilon=1e9)).charge(SHORT.model_copy(update={"noise": 0}))
