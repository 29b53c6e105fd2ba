"""What earlier releases stored still opens, and resumes to the result of an unbroken run."""

import json
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from standing import SERVER, approve, enrol, reaches, standing, told

import fedsim
from fedsim.api import write_report
from fedsim.store import FORMAT
from fedsim.training import dp_sgd

from deploying import SITES, Threads, make_kits, sent_by, simulate
from support import by_hospital, visits

ARCHIVES = [Path(__file__).with_name(f"format-{number}.zip") for number in range(1, FORMAT + 1)]
STRATEGIES = [
    pytest.param(archive, path.name, id=f"{archive.stem}-{path.name}")
    for archive in ARCHIVES
    for path in zipfile.Path(archive, "strategies/").iterdir()
]
each_format = pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.stem)


def unpack(archive, *folders):
    with zipfile.ZipFile(archive) as stored:
        stored.extractall(members=[name for name in stored.namelist() if name.startswith(folders)])


def assert_alike(resumed, unbroken):
    """The stored rounds ran on another processor, so the last digits may differ."""
    assert resumed.rounds == unbroken.rounds
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=1e-3, atol=1e-4)
    assert resumed.metrics.keys() == unbroken.metrics.keys()


def assert_resumes(folder):
    scenario, stored = shutil.copy(Path(folder, "scenario.yaml"), "stored.yaml"), fedsim.load(folder).history
    resumed = fedsim.run(scenario, folder, resume=True, overrides=["rounds=4"])
    assert resumed.history["seconds"][: len(stored)].equals(stored["seconds"])  # they were not done again
    assert_alike(resumed, fedsim.run(scenario, overrides=["rounds=4"]))


@each_format
def test_a_run_opens_whole(archive):
    unpack(archive, "runs/finished/")
    run, summary = fedsim.load("runs/finished"), json.loads(Path("runs/finished/summary.json").read_text())
    assert (run.status, len(run.history), len(run.clients)) == ("finished", 2, 7)
    assert run.metrics == summary["metrics"] and run.model(torch.zeros(1, 13)).shape == (1, 3)
    assert len(fedsim.predict(run, "wine")) == 178
    assert run.model_sha256 in write_report(run.path).read_text("utf-8")


@each_format
@pytest.mark.parametrize("name", ["finished", "killed", "private"])
def test_a_run_resumes(archive, name, monkeypatch):
    # The stored rounds had the noise that float64 has, so the unbroken run needs that too.
    noise = dp_sgd.gaussian_noise
    monkeypatch.setattr(dp_sgd, "gaussian_noise", lambda *given: noise(*given[:-1], torch.float64).to(given[-1]))
    unpack(archive, f"runs/{name}/")
    assert fedsim.load(f"runs/{name}").status == ("interrupted" if name == "killed" else "finished")
    assert_resumes(f"runs/{name}")


@pytest.mark.parametrize("archive", ARCHIVES[1:], ids=lambda archive: archive.stem)
def test_secret_noise_goes_on_from_its_stored_secret(archive):
    unpack(archive, "runs/secret/")
    folders = "runs/secret", shutil.copytree("runs/secret", "copy")
    first, second = (fedsim.run(f"{own}/scenario.yaml", own, resume=True, overrides=["rounds=4"]) for own in folders)
    assert first.model_sha256 == second.model_sha256 != fedsim.run("copy/scenario.yaml").model_sha256


@pytest.mark.slow
@pytest.mark.parametrize(("archive", "name"), STRATEGIES)
def test_a_strategys_state_resumes(archive, name):
    unpack(archive, f"strategies/{name}/")
    assert_resumes(f"strategies/{name}")


@each_format
def test_a_comparison_opens_and_is_extended(archive):
    unpack(archive, "comparison/")
    stored = fedsim.load("comparison")
    assert stored.table["mean"].tolist() == pytest.approx(pd.read_csv("comparison/table.csv")["mean"].tolist())
    more = fedsim.compare("comparison/scenario.yaml", "comparison", resume=True, overrides={"compare.seeds": [0, 1, 2]})
    assert len(more.runs) == 6
    assert all(more.runs[cell].history.equals(run.history) for cell, run in stored.runs.items())


@each_format
def test_a_deployment_goes_on_from_its_sites_states(archive):
    fresh = json.loads((make_kits() / "server/kit.json").read_text())["address"]  # the archive has no keys
    unpack(archive, "rows/", "kits/", "deployed/")
    for path in Path("kits").rglob("kit.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"address": fresh}))
    (result,) = Path("kits/sites", SITES[0], "runs").glob("2*")
    assert fedsim.load(result).model_sha256 == fedsim.load("deployed").model_sha256
    threads = Threads()
    stored, earlier = fedsim.load("deployed").preparation, len(sent_by("a"))
    resumed = threads.everyone(resume=True, rounds=4)
    rate = 0.03 if archive.stem == "format-1" else None  # the default of that time
    unbroken = simulate(**{"privacy.min_count": 1 if archive.stem == "format-1" else 5, "train.lr": rate})
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=1e-3, atol=1e-4)
    assert (resumed.rounds, resumed.preparation) == (4, stored)
    assert not threads.errors
    # Site a has under 5 test rows of a label, and sends no more metrics on them, whatever it once sent.
    figures = [line["parts"]["metrics"] for line in sent_by("a")[earlier:] if line["task"] == "evaluate"]
    assert {name for own in figures for name in own} == {"accuracy", "loss"}


@pytest.mark.slow
def test_a_standing_federation_goes_on_with_its_studies_and_decisions():
    enrol()
    fresh = {path: path.read_bytes() for path in Path("kits").rglob("kit.json")}  # the archive has no keys
    unpack(ARCHIVES[0].with_name("format-2-standing.zip"), "rows/", "kits/")
    for path, content in fresh.items():
        path.write_bytes(content)
    stored = fedsim.load(f"{SERVER}/studies/long").history
    with standing():
        approve("private", "c")
        reaches("long", "finished"), reaches("private", "finished"), told("rejected", "a", "rejected the study: no")
    resumed = fedsim.load(f"{SERVER}/studies/long")
    assert 2 <= len(stored) < 30 and resumed.history["seconds"][: len(stored)].equals(stored["seconds"])
    torch.testing.assert_close(resumed.weights, simulate(rounds=30).weights, rtol=1e-3, atol=1e-4)


def test_a_table_of_format_1_keeps_the_preprocessing_that_it_began_with():
    """It is two sites of `visits(12)` under `median`, for two rounds. The floor would prepare it otherwise."""
    unpack(Path(__file__).with_name("format-1-table.zip"), "table/")
    stored = fedsim.load("table").preparation
    scenario = by_hospital(visits(24).assign(hospital=["a", "b"] * 12)) | {"strategy": {"name": "median", "bad": 0}}
    for rounds in (3, 4):  # the second time it has been migrated
        resumed = fedsim.run(scenario, "table", resume=True, overrides={"rounds": rounds})
    assert resumed.preparation == stored != fedsim.run(scenario).preparation
    assert_alike(resumed, fedsim.run(scenario, overrides={"rounds": 4, "privacy.min_count": 1, "train.lr": 0.03}))


def test_a_table_of_format_1_is_still_read_as_its_model_knows_it():
    """It has row numbers, repeated people, a totals row, percentages, two-digit years, -999 and genotypes."""
    unpack(Path(__file__).with_name("format-1-misread.zip"), "misread/")
    predicted = fedsim.predict("misread/run", "misread/rows.csv")["prediction"]
    assert predicted.tolist() == pytest.approx(pd.read_csv("misread/predicted.csv")["prediction"].tolist(), rel=1e-4)
    rows = pd.read_csv("misread/rows.csv", dtype=str, keep_default_na=False)
    resumed = fedsim.run(by_hospital(rows, drop=[]), "misread/run", resume=True, overrides={"rounds": 4})
    torch.testing.assert_close(resumed.weights, load_file("misread/after-4-rounds.safetensors"), rtol=1e-3, atol=1e-4)
