import pytest
import torch

from support import refusal, run, sites

CLIENT, EXAMPLE = ({"level": level, "noise": 1.0, "accountant": "rdp"} for level in ("client", "example"))


def test_a_round_in_which_everyone_drops_out_is_noised_and_charged():
    scenario = sites(2, 2) | {"privacy": CLIENT, "server": "momentum"}
    lost, kept = run(**scenario, devices={"dropout": 1.0}), run(**scenario, **{"train.lr": 0})
    assert (lost.history["clients"] == 0).all()
    assert (lost.model_sha256, lost.metrics["epsilon"]) == (kept.model_sha256, kept.metrics["epsilon"])


def test_a_secure_sum_equals_the_plain_one_under_dropouts():
    scenario = sites(*[4] * 20) | {"devices": {"dropout": 0.3}}
    secure = run(**scenario, privacy={"secure_sum": True})
    assert secure.history["clients"].max() < 20
    torch.testing.assert_close(secure.weights, run(**scenario).weights)


def test_the_clock_counts_compressed_bytes():
    first = run(**sites(2), compression="top-k", devices={"upload": 1}).history.iloc[0]
    assert first["clock"] == first["bytes_up"] == 2 + 4 + 8


@pytest.mark.parametrize(
    ("privacy", "others", "reason"),
    [
        (CLIENT, {"devices": {"over_select": 0.5}}, "devices.over_select"),
        (CLIENT, {"devices": {"availability": 0.5}}, "devices.availability"),
        (CLIENT, {"strategy": "fedasync"}, "its own `buffer`"),
        (EXAMPLE, {"selection": "oort"}, "chooses its own clients"),
        (EXAMPLE, {"strategy": "finetune"}, "privacy.level"),
    ],
    ids=str,
)
def test_what_lets_one_client_decide_anothers_fate_is_refused(privacy, others, reason):
    assert reason in refusal(data="wine", privacy=privacy, **others)
