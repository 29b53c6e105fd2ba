"""Real sites, of which one has other names, units and codes."""

from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from mapped import MAPPING, checkups, suggested, write_checkups

import fedsim
from fedsim import InputError
from fedsim.deployment.kit import Kit
from fedsim.deployment.own_rows import OwnRows
from fedsim.deployment.trial import describe_site

from deploying import Threads, make_kits, sent_by, simulate
from support import write

slow = pytest.mark.slow
FEDAVG = {"model": "linear", "rounds": 2}


def study(method=FEDAVG, **data):
    data = {"source": write_checkups(), "label": "outcome", "mappings": {"b": MAPPING}} | data
    return {"data": data, "partition": "site"} | method


def on_clean_files(scenario):
    data = scenario["data"] | {"source": write_checkups("clean", odd=""), "mappings": {}}
    return fedsim.run(scenario | {"data": data}, "on-clean", overrides={"runtime.vectorize": False})


def check(site="b", **options):
    own = Kit.open(Path(f"kits/sites/{site}"), "site")
    return describe_site(own, OwnRows(own, f"rows/{site}.csv", **options))


def assert_predicts_its_own_file(folder, simulated):
    expected = fedsim.predict(simulated, checkups("b"), mapping="none")
    pd.testing.assert_frame_equal(fedsim.predict(folder, pd.read_csv("rows/b.csv")), expected)


def test_a_mapping_goes_into_its_sites_kit_alone():
    kits = make_kits(study())
    assert [path for path in kits.rglob("*.*") if b"STATUS" in path.read_bytes()] == [kits / "sites/b/mapping.yaml"]
    assert yaml.safe_load((kits / "sites/a/mapping.yaml").read_text()) is None
    assert len({Kit.open(kits / "sites" / site, "site").fingerprint for site in "ab"}) == 1
    assert "Mapped: 'glucose' is the file's 'GLU', times 18." in check()


def test_kits_need_a_site_for_each_mapping():
    with pytest.raises(InputError, match=r"data\.mappings\.b: there is no site 'b'"):
        make_kits(study(), sites=["a", "c"])


def test_a_site_ignores_the_scenarios_mappings():
    path = make_kits(study()) / "sites/a/scenario.yaml"
    scenario = yaml.safe_load(path.read_text())
    scenario["data"]["mappings"] = {"a": {"columns": {"years": "age"}}}
    path.write_text(yaml.safe_dump(scenario))
    assert "Columns read: 'age', 'glucose'" in check("a")


@pytest.mark.parametrize("names", ["GLU, STATUS", "glucose, outcome"])
def test_limits_list_a_column_by_either_name(names):
    make_kits(study(source="elsewhere.csv"))
    write("kits/sites/b/limits.yaml", f"columns: [age, {names}]")
    assert "Columns read: 'age', 'glucose'.\n" in check()


def test_a_site_that_lacks_the_label_gets_the_lines_for_every_column():
    make_kits(study())
    with pytest.raises(InputError, match=r"Add these lines to other\.yaml:") as caught:
        check(mapping=write("other.yaml", ""))
    assert suggested(caught.value) == {"columns": {"glucose": {"from": "GLU"}, "outcome": {"from": "STATUS"}}}


@slow
@pytest.mark.parametrize("method", [FEDAVG, {"strategy": "glm"}, {"strategy": "describe"}], ids=str)
def test_a_deployment_equals_the_simulation_and_the_clean_run(method):
    make_kits(scenario := study(method))
    deployed, simulated, clean = Threads().everyone(), simulate(scenario), on_clean_files(scenario)
    assert deployed.model_sha256 == simulated.model_sha256
    torch.testing.assert_close(deployed.weights, clean.weights)
    for name in {path.name for path in deployed.path.glob("*.csv")} & {
        "coefficients.csv",
        "histograms.csv",
        "table1.csv",
    }:
        pd.testing.assert_frame_equal(deployed.table(name), simulated.table(name))
        pd.testing.assert_frame_equal(deployed.table(name), clean.table(name))
    assert "GLU" not in str(sent_by("b")) and not deployed.settings["data"]["mappings"]
    if deployed.weights:
        assert_predicts_its_own_file(next(Path("kits/sites/b/runs").glob("*/summary.json")).parent, simulated)


@slow
@pytest.mark.parametrize("data", [{}, {"test_site": "b"}], ids=["training", "only testing"])
def test_a_site_pastes_the_lines_and_comes_back(data):
    scenario = study(mappings={}, **data)
    write_checkups(change=lambda own: own.assign(glucose=own["glucose"] / 18, sex=own["sex"].str[0]))
    make_kits(scenario)
    threads, finished = Threads(), []
    threads.start(lambda: finished.append(threads.server()))
    threads.site("a"), threads.site("c"), threads.site("b").join(60)
    with open("kits/sites/b/mapping.yaml", "a") as file:
        file.write(str(threads.errors.pop("b")).partition("mapping.yaml:\n")[2])
    threads.site("b")
    threads.join()
    clean = on_clean_files(scenario)
    assert not threads.errors and finished[0].model_sha256 == clean.model_sha256
    assert finished[0].metrics["loss"] == pytest.approx(clean.metrics["loss"])


@slow
@pytest.mark.parametrize("data", [{}, {"source": {site: f"rows/{site}.csv" for site in "abc"}}], ids=["read", "dealt"])
def test_a_rehearsal_gives_each_site_its_mapping(data):
    scenario = study(**data)
    rehearsed, simulated = fedsim.run(scenario, overrides={"runtime.name": "deployment"}), simulate(scenario)
    assert rehearsed.model_sha256 == simulated.model_sha256
    assert_predicts_its_own_file(rehearsed.path / "sites/b", simulated)
