import numpy as np
import pytest
import torch
from conformance_checks import conformance_checks

import fedsim
from fedsim import Client, Reply
from fedsim.common.parts import as_vector
from fedsim.testing import check_strategy
from fedsim.transforms.attacks import little_enough

from support import build, clients_csv, refusal, run, sites


class Stepping(Client):
    """Client k moves every weight by k + 1."""

    def work(self, instruction, state, data):
        return Reply({"weights": {n: t + int(data.client) + 1 for n, t in instruction["weights"].items()}}, examples=1)


def change_under(attack):
    scenario = sites(1, 1, 1, 1, shape=(1000,)) | {"client": Stepping, "rounds": 1, "runtime.chunk": 3}
    finished = run(**scenario, attack={"share": 0.25} | attack)
    (bad,) = [int(row["client"]) + 1 for row in clients_csv(finished) if row["bad"] == "1"]
    honest = 1 + 2 + 3 + 4 - bad
    return 4 * (as_vector(finished.weights) - as_vector(build(**scenario).initial_weights())) - honest, bad


def test_what_a_bad_client_sends_by_hand():
    sent, own = change_under({"name": "sign-flip", "scale": 10})
    assert sent.tolist() == pytest.approx([-10 * own] * 3003, abs=1e-4)
    sent, own = change_under({"name": "label-flip", "scale": 3})
    assert sent.tolist() == pytest.approx([3 * own] * 3003, abs=1e-4)
    # 1, 2, 3 and 4 have the mean 2.5 and the variance 1.25.
    sent, _ = change_under({"name": "little-is-enough", "scale": 2})
    assert sent.tolist() == pytest.approx([2.5 - 2 * 1.25**0.5] * 3003, abs=1e-4)
    sent, _ = change_under({"name": "noise", "scale": 7})
    assert (sent.mean().item(), sent.std().item()) == pytest.approx((0, 7), abs=0.4)


def test_z_by_hand():
    # 24 of 50 need 2 of the 26 others: the normal quantile of 24 / 26. With 10 of 50 it is that of 24 / 40.
    assert (little_enough(50, 24), little_enough(50, 10)) == pytest.approx((1.426, 0.253), abs=1e-3)
    assert little_enough(1, 1) == little_enough(5, 0) == 0


def test_only_the_bad_clients_rows_are_altered():
    clean, flipped, marked = (
        build(attack=attack and attack | {"share": 0.25}).partition
        for attack in (None, {"name": "label-flip"}, {"name": "backdoor", "target": 7})
    )
    rows = clean.dataset.train
    is_bad = (flipped.dataset.train.y != rows.y).numpy()
    assert np.flatnonzero(is_bad).tolist() in [clean.train.of(number).tolist() for number in range(4)]
    assert torch.equal(flipped.dataset.train.y[is_bad], 9 - rows.y[is_bad])
    is_stamped = (marked.dataset.train.x != rows.x).flatten(1).any(dim=1).numpy()
    assert not is_stamped[~is_bad].any()
    assert is_stamped[is_bad].mean() == pytest.approx(0.5, abs=0.1)
    assert set(marked.dataset.train.y[is_stamped].tolist()) == {7}
    assert torch.equal(marked.dataset.test.x, clean.dataset.test.x)


def test_a_backdoor_succeeds_only_where_it_was_planted():
    scenario = {"rounds": 15, "train": {"lr": 0.5, "batch_size": 40}, "evaluate.every": 0}
    clean, planted = (run(**scenario, attack={"name": "backdoor", "share": share}).metrics for share in (0, 0.5))
    assert clean["backdoor_success"] < 0.05
    assert planted["backdoor_success"] > 0.9
    assert planted["accuracy"] > clean["accuracy"] - 0.05


def test_no_bad_clients_are_no_attack():
    assert run(attack={"share": 0}).model_sha256 == run().model_sha256


@pytest.mark.slow
def test_sign_flips_ruin_fedavg_and_spare_the_median_and_the_trimmed_mean():
    def accuracy(**overrides):
        return fedsim.run("robustness", overrides=overrides | {"evaluate.every": 0}).metrics["accuracy"]

    clean = accuracy(attack=None)
    assert clean > 0.9
    assert accuracy() < 0.2
    assert min(accuracy(strategy="median"), accuracy(strategy="trimmed-mean")) > clean - 0.05


def test_bad_input_is_refused():
    assert "only a simulation does" in refusal(runtime="deployment", attack="sign-flip")
    assert "0.1 of 4 clients is none of them" in refusal(attack={"share": 0.1})
    assert "backdoor stamps images" in refusal(data="wine", attack="backdoor")
    assert "attack.target" in refusal(attack={"name": "backdoor", "target": "cat"})
    assert "the clients of dsgd send none" in refusal(strategy="dsgd", attack="noise")


@pytest.mark.parametrize("check", conformance_checks("survives_a_bad_client"))
def test_it_conforms(check):
    check_strategy("median", check, overrides={"attack": {"name": "little-is-enough", "share": 0.3, "scale": 1}})
