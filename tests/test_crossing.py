"""docs/support.json against the product. That the page follows from it is tested with the other generated files."""

import pytest

import fedsim
from fedsim.cli.results import check_federation
from fedsim.scenario.document import read_document
from fedsim.scenario.schema import Settings
from fedsim.strategies import REGISTRY
from fedsim.transforms.attacks import Attack

from crossing import FEATURES, Subject, cross_feature, cross_strategy, in_this_process, recorded, refusals
from support import TINY, refusal

STALE = "the record is stale. Run: python tests/crossing.py {!r} && python docs/generate.py"


@pytest.fixture(autouse=True)
def _in_this_process():
    with in_this_process():
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", REGISTRY)
def test_a_strategy_works_with_each_feature_or_is_refused(name):
    row, errors = cross_strategy(name)
    assert not errors
    assert row == recorded()["strategies"].get(name), STALE.format(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", FEATURES)
def test_two_features_work_together_or_are_refused(name):
    row, errors = cross_feature(name)
    assert not errors
    assert row == recorded()["features"].get(name), STALE.format(name)


def test_the_record_has_every_feature_and_strategy():
    assert (list(recorded()["features"]), list(recorded()["strategies"])) == (list(FEATURES), list(REGISTRY))


def test_every_runtime_privacy_level_compression_and_attack_is_crossed():
    blocks = Settings.model_json_schema()["$defs"]
    names = [blocks[f"{kind}Settings"]["properties"]["name"]["enum"] for kind in ("Runtime", "Compression", "Attack")]
    levels = [f"{level} DP" for level in blocks["PrivacySettings"]["properties"]["level"]["anyOf"][0]["enum"]]
    assert set(levels).union(*names) - FEATURES.keys() == {"local"}


@pytest.mark.parametrize("name", ["median", "centralized"])
def test_check_refuses_what_the_record_says(name):
    found = {feature: reason for feature, reason in refusals(Subject(name)).items() if reason}
    assert found == recorded()["strategies"][name], STALE.format(name)


def test_an_option_that_is_ignored_is_singled_out(monkeypatch):
    monkeypatch.setattr(Attack, "around", lambda self, exchange, dispatch: dispatch(exchange))
    subject = Subject("fedavg")
    subject.try_together(["resume", "top-k", "sign-flip"])
    assert subject.errors == {"sign-flip": "sign-flip has no effect"}


def test_check_refuses_more_sites_than_a_rehearsal_takes():
    with pytest.raises(fedsim.InputError, match="at most 200 sites, not 201"):
        check_federation(read_document(TINY, {"runtime": "deployment", "partition.clients": 201}))


def test_dp_sgd_refuses_a_loss_on_rows_as_written():
    class Reading(fedsim.Client):
        as_written = fedsim.AsWritten(prepared=True)

        def loss(self, weights, batch, instruction, state):
            return super().loss(weights, batch, instruction, state) * len(batch.cells)

    privacy = {"level": "example", "noise": 1.0, "accountant": "rdp"}
    assert "Reading learns from its rows as written" in refusal(data="wine", client=Reading, privacy=privacy)


@pytest.mark.parametrize(
    ("strategy", "features", "reason"),
    [
        ("fedavg", ["ClientApp", "label-flip"], "a Flower app loads its own"),
        ("fedavg", ["ClientApp", "backdoor"], "a Flower app loads its own"),
        ("inverse-optimization", ["own augmentation"], "so your code would not be used"),
        ("glm", ["gradient clipping"], "train.clip_norm"),
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(strategy, features, reason):
    assert reason in Subject(strategy).refusal(*features)
