"""`clients_per_round` as a fraction of the clients."""

import pytest

import fedsim

from support import build, compare, refusal, run


@pytest.mark.parametrize(("written", "cohort"), [(0.1, 10), (0.29, 29), (0.159, 15), (0.001, 1), (1, 1), (1.0, 100)])
def test_the_cohort_of_a_hundred_clients(written, cohort):
    assert build(clients_per_round=written, partition={"clients": 100}).start.clients_per_round == cohort


@pytest.mark.parametrize("written", [0.0, 2.0, True])
def test_a_value_that_is_neither_a_count_nor_a_fraction_is_refused(written):
    assert f"clients_per_round: it is {written}" in refusal(clients_per_round=written)


@pytest.mark.slow
def test_a_fraction_resumes_as_its_count():
    run("out", clients_per_round=0.5, rounds=1)
    assert run("out", True, clients_per_round=2).model_sha256 == run(clients_per_round=0.5).model_sha256


def test_a_grid_refuses_1_beside_fractions():
    with pytest.raises(fedsim.InputError, match=r"1 would mean one client\. Write 1\.0"):
        compare({}, grid={"clients_per_round": [0.5, 1]})


@pytest.mark.slow
def test_a_grid_of_fractions_is_stored_as_fractions():
    compare({}, seeds=[0], grid={"clients_per_round": [0.5, 1.0]}, workers=1)
    again = fedsim.compare("out/scenario.yaml", "out", resume=True)
    assert sorted(each.settings["clients_per_round"] for each in again.runs.values()) == [2, 4]
