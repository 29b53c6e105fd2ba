"""The coordinator's commands, which need no running server."""

import json
from pathlib import Path

import pytest
import yaml
from standing import FEDAVG, SERVER, at_server, deploy, enrol, submit

from fedsim import InputError
from fedsim.deployment.kit import Kit
from fedsim.deployment.standing import study as studies
from fedsim.deployment.standing.study import Study
from fedsim.deployment.standing.vetting import code_named
from fedsim.scenario.document import read_document

from deploying import make_kits
from support import contents, write


@pytest.fixture(autouse=True)
def _kits():
    enrol()


def test_standing_kits_have_no_scenario_and_say_how_to_use_them():
    assert not list(Path("kits").rglob("scenario.yaml"))
    assert "deploy submit" in Path(SERVER, "README.md").read_text()
    assert "deploy approve" in Path("kits/sites/a/README.md").read_text()
    assert b"<<" not in b"".join(contents(Path("kits")).values())
    (service,) = yaml.safe_load(Path(SERVER, "compose.yaml").read_text())["services"].values()
    assert "--out" not in service["command"] and service["volumes"] == [".:/kit"]


def test_a_second_study_of_a_name_replaces_nothing():
    submit("my study")
    first = at_server("my-study")["digest"]
    assert "Study my-study-2 is submitted" in submit("my study", FEDAVG | {"rounds": 3})
    assert at_server("my-study")["digest"] == first != at_server("my-study-2")["digest"]
    with pytest.raises(InputError, match="already has a study 'MY-study'"):
        submit("other", FEDAVG, "--name", "MY-study")


def test_studies_are_listed_in_the_order_of_their_submission():
    for name in "cab":
        submit(name)
    status = json.loads(deploy("status", SERVER, "--json"))
    assert [(each["name"], each["state"]) for each in status["studies"]] == [(name, "waiting") for name in "cab"]
    assert not status["running"] and not any(site["connected"] for site in status["sites"].values())


def test_the_coordinator_need_name_no_rows():
    submit("study", FEDAVG | {"data": {"label": "outcome"}})
    assert at_server("study")["state"] == "waiting"


@pytest.mark.parametrize("name", ["describe", "glm", "cox", "boosted-trees", "fedit", "median", "xfedalign"])
def test_a_built_in_method_names_no_code(name):
    submit("study", {"data": {"label": "outcome", "time": "day" if name == "cox" else None}, "strategy": name})
    assert code_named(read_document(Path(SERVER, "submitted/study/content/scenario.yaml"))) == []


def test_the_digest_covers_the_code_that_a_study_imports():
    write("own.py", "import helper\nfrom fedsim.strategies import FedAvg\nclass Own(FedAvg): pass")
    write("helper.py", "A = 1")
    submit("study", FEDAVG | {"strategy": "./own.py:Own"})
    before = (study := Study(Kit.open(Path(SERVER)), "study")).digest
    write(study.content / "files/helper.py", "A = 2")
    assert study.digest != before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sites", "a,d"], "admits no site 'd'"),
        (["--name", "../up"], "cannot name a study"),
        (["--data", "a b"], "cannot name the sites' data"),
        (["quorum=4"], "quorum: it is 4"),
        (["strategy=centralized"], "only a simulation"),
        (["strategy=dsgd", "topology=/absent/edges.csv"], r"topology\."),
    ],
)
def test_a_study_that_is_refused_leaves_nothing(words, message):
    with pytest.raises(InputError, match=message):
        submit("study", FEDAVG, *words)
    assert not list(Path(SERVER).glob("submitted/*"))


def test_a_study_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(studies, "MOST_BYTES", 100)
    with pytest.raises(InputError, match="the limit is"):
        submit("study")


def test_only_a_failed_study_is_tried_again():
    submit("study")
    with pytest.raises(InputError, match="still in the queue"):
        deploy("retry", SERVER, "study")
    with pytest.raises(InputError, match="override rounds"):
        deploy("retry", SERVER, "study", "rounds=9")
    deploy("cancel", SERVER, "study.yaml")
    with pytest.raises(InputError, match="is cancelled, and only a failed one"):
        deploy("retry", SERVER, "study")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["submit", "once/server", "study.yaml"], "runs its own scenario.yaml"),
        (["submit", "kits/sites/a", "study.yaml"], "this kit is for `fedsim deploy site`"),
        (["approve", SERVER, "study"], "this kit is for `fedsim deploy server`"),
        (["approve", "kits/sites/a", "study"], "has no study 'study'"),
        (["cancel", SERVER, "stady"], "Did you mean 'study'"),
        (["status", "kits"], "there is no kit here"),
        (["server", SERVER, "--out", "run"], "a standing server writes each study"),
        (["site", "kits/sites/a", "--check"], "--data: missing"),
        (["site", "kits/sites/a", "--check", "--data", "absent.csv"], "there is no file"),
        (["site", "kits/sites/a", "--check", "--data", "study.yaml", "--data", "study.yaml"], "two have no name"),
        (["site", "kits/sites/a", "--check", "--data", "study.yaml", "--test", "x=study.yaml"], "no `--data x=FILE`"),
        (["site", "kits/sites/a", "--check", "--data", "study.yaml", "rounds=1"], "override rounds"),
    ],
)
def test_a_wrong_command_says_why(words, message):
    submit("study")
    if "once/server" in words:
        make_kits(out="once")
    with pytest.raises(InputError, match=message):
        deploy(*words)


def test_a_mistyped_method_in_the_limits_is_named():
    write("kits/sites/a/limits.yaml", "min_count: 5\napprove: [describe, fedagv]")
    with pytest.raises(InputError, match=r"limits\.yaml, line 2: approve: .*perhaps fedavg"):
        deploy("site", "kits/sites/a", "--data", "kits/sites/a/limits.yaml", "--check")
    assert "No study can run until" in deploy("status", "kits/sites/a")
