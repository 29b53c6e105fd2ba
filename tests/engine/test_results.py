"""A finished run's files can be brought back, and its digest tells its results apart."""

import shutil
from pathlib import Path

import pytest

import fedsim
from fedsim.strategies import FedAvg

from support import by_hospital, compare, contents, run, run_of, visits


class Exporting(FedAvg):
    outputs = ("notes",)

    def export(self, round, folder):
        (folder / "notes").mkdir()
        for name in "ab":
            (folder / "notes" / name).write_text(name)


def results(folder):
    return {path: content for path, content in contents(folder).items() if "checkpoint" not in path.parts}


@pytest.mark.parametrize(
    "name",
    [
        *("model.safetensors", "preparation.json", "scenario.yaml", "rounds.jsonl"),
        *("clients.csv", "curves.csv", "details.json", "notes", "notes/b"),
    ],
)
def test_resume_restores_a_deleted_result(name):
    scenario = by_hospital(visits()) | {"strategy": Exporting}
    run_of(scenario, "out")
    before, path = results("out"), Path("out", name)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    run_of(scenario, "out", resume=True)
    assert results("out") == before


def test_a_missing_model_points_to_resume():
    (run("out").path / "model.safetensors").unlink()
    with pytest.raises(fedsim.InputError, match="--resume, which restores it"):
        fedsim.predict("out", "digits")


def test_a_comparison_restores_the_model_of_a_cell():
    compare({"a": {}}, seeds=(0,), workers=1)
    (model,) = Path("out").rglob("model.safetensors")
    before = model.read_bytes()
    model.unlink()
    compare({"a": {}}, seeds=(0,), workers=1, resume=True)
    assert model.read_bytes() == before


WINE = {"data": "wine", "rounds": 2, "train.lr": 0.1}


def test_personalised_runs_with_one_global_model_have_different_digests():
    near, far = (run(**WINE, strategy={"name": "ditto", "pull": pull}) for pull in (1.0, 0.1))
    assert near.global_sha256 == far.global_sha256
    assert near.model_sha256 != far.model_sha256


def test_clients_that_train_alone_have_a_digest():
    assert len({run(**WINE, strategy="local", seed=seed).model_sha256 for seed in (0, 1)} - {None}) == 2


@pytest.mark.parametrize("strategy", ["ditto", "finetune"])
def test_a_personalised_digest_is_the_same_on_flower_and_with_states_on_disk(strategy):
    runtimes = {"vectorize": False}, {"name": "flower", "state_memory_mb": 0}
    assert len({run(**WINE, strategy=strategy, runtime=runtime).model_sha256 for runtime in runtimes}) == 1
