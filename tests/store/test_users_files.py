"""A run keeps its user's names as they are, and leaves its user's files alone."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import fedsim
from fedsim import InputError
from fedsim.deployment.site_store import SiteStore
from fedsim.store.checkpoint import EMPTY

from support import TINY, by_hospital, compare, run, visits, write

NAMES = {"gaps": ["N/A", "NA", "None", "nan", "null"], "numbers": ["007", "1.10"], "truths": ["False", "True"]}


@pytest.mark.parametrize("kind", NAMES)
def test_clients_keep_their_names(kind):
    finished = run()
    write(finished.path / "clients.csv", "client,loss\n" + "".join(f"{name},\n" for name in NAMES[kind]))
    clients = fedsim.load(finished.path).clients
    assert clients["client"].tolist() == NAMES[kind]
    assert clients["loss"].isna().all()


def test_a_comparison_reports_on_a_site_called_na(with_reports):
    scenario = by_hospital(visits().assign(hospital=np.resize(["NA", "EU"], 100)))
    comparison = fedsim.compare(scenario | {"compare": {"arms": {"fedavg": {}}, "seeds": [0]}}, "out")
    assert comparison.sites["client"].tolist() == ["EU", "NA"]
    assert ">NA<" in Path("out/report.html").read_text("utf-8")


@pytest.mark.parametrize("name", ["reserve", "lock", "export/notes.txt", "kits/notes.txt", "privacy.sqlite"])
def test_a_checkpoint_folder_of_the_users_is_refused(name):
    write(f"out/checkpoint/{name}", "mine")
    with pytest.raises(InputError, match=f"already holds checkpoint/{name.partition('/')[0]}"):
        run("out")
    assert Path("out/checkpoint", name).read_text() == "mine"


def test_the_lock_of_a_start_that_was_cut_short_is_not_in_the_way():
    write("out/checkpoint/lock", "")
    assert run("out").status == "finished"


def test_a_database_of_the_users_is_not_taken_for_a_new_checkpoint():
    Path("out/checkpoint").mkdir(parents=True)
    with closing(sqlite3.connect("out/checkpoint/state.sqlite")) as database:
        database.execute("CREATE TABLE mine (a)")
    with pytest.raises(InputError, match="not a checkpoint of fedsim's"):
        run("out")


@pytest.mark.parametrize("name", ["compare.json", "cells/lock"])
def test_resuming_a_comparison_does_not_overwrite_a_file_of_the_users(name):
    write(f"out/{name}", "mine")
    with pytest.raises(InputError, match=f"it holds {name}, and no comparison"):
        compare({"fedavg": {}}, resume=True)


def test_resuming_a_refused_rehearsal_is_refused_again():
    write("out/sites/notes.txt", "mine")
    for resume in (False, True):
        with pytest.raises(InputError, match="already holds sites"):
            run("out", resume, runtime="deployment")


def test_extending_a_run_replaces_only_what_the_method_wrote():
    method = """
        from fedsim.strategies.fedavg import FedAvg

        class Noting(FedAvg):
            outputs = ("notes",)

            def export(self, round, folder):
                (folder / "notes" / str(round.number)).mkdir(parents=True)
                (folder / "notes" / str(round.number) / "note.txt").touch()
        """
    write("method.py", method)
    scenario = TINY | {"strategy": "./method.py:Noting"}
    fedsim.run(scenario | {"rounds": 1}, "out")
    write("out/notes/mine.txt", "mine")
    fedsim.run(scenario | {"rounds": 2}, "out", resume=True)
    assert sorted(path.name for path in Path("out/notes").rglob("*")) == ["2", "mine.txt", "note.txt"]


def test_a_site_removes_only_its_own_states():
    store = SiteStore(Path("site"), "digest", takes_new_rows=False)
    for name in ("0a", "0b"):
        store.put(name, EMPTY)
    write("site/state/notes.txt", "mine")
    store.keep_only("0b")
    assert sorted(path.name for path in Path("site/state").iterdir()) == ["0b", "notes.txt"]
