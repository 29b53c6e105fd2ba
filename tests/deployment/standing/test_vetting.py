"""What a site finds in a study before it loads any of it, also in one that `submit` did not make."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from standing import enrol

from fedsim import InputError
from fedsim.common import trust
from fedsim.data.sources import AT_THE_SITES
from fedsim.deployment import kit
from fedsim.deployment.kit import Kit
from fedsim.deployment.standing import vetting
from fedsim.deployment.standing.confinement import landlock_version
from fedsim.deployment.standing.consent import Review, record_of
from fedsim.deployment.standing.inbox import Inbox
from fedsim.deployment.standing.notices import Entry, Notice, Stance
from fedsim.deployment.standing.reviewing import covers
from fedsim.deployment.standing.study import Study, check_content
from fedsim.scenario.document import read_document

from support import build, contents, write

CONTENT = {"scenario.yaml": "rounds: 1", "study.json": "{}"}
PACKED = {"data": {"source": AT_THE_SITES, "label": "y"}, "partition": "site", "runtime": "deployment"}


@pytest.mark.parametrize(
    "overrides",
    [
        {"data.source": "../other.csv"},
        {"data.source": "digits"},
        {"data.test": "other.csv"},
        {"data.server": "other.csv"},
        {"data.options": {"a": 1}},
        {"data.mappings": {"a": {"columns": {"age": "name"}}}},
        {"runtime.name": "local"},
        {"model": {"name": "pretrained", "path": "/models/private"}},
        {"client": {"name": "spard", "pool": "~/notes.csv"}},
        {"client": {"name": "spard", "pool": "files/../../other.csv"}},
        {"client": {"name": "air", "rules": "C:\\rules"}},
        {"client": {"name": "gcpa", "encoders": ["a", "..\\b"]}},
        {"topology": {"edges": "/edges.csv"}},
        {"transforms": ["/own.py:Own"]},
        {"data.transform": "../own.py:own"},
    ],
)
def test_what_lies_outside_the_study_is_refused(overrides):
    with pytest.raises(InputError, match=r"outside the study|each site decides this"):
        vetting.refuse_outside(read_document(PACKED, overrides))


def test_a_scenario_with_no_data_block_is_refused():
    with pytest.raises(InputError, match="each site decides this"):
        vetting.refuse_outside(read_document({"client": "supervised"}))


def test_the_words_of_a_table_are_taken_for_neither_paths_nor_code():
    words = {"data.missing": ["..", "/"], "data.drop": ["ward:3"], "evaluate.subgroups": ["/min"]}
    vetting.refuse_outside(document := read_document(PACKED, words | {"runtime.device": "cuda:0"}))
    assert vetting.code_named(document) == []


def test_code_is_found_wherever_it_is_named():
    named = {"strategy.base": "a.b:C", "transforms": ["./files/t.py:T"], "data.task": "./files/k.py:K"}
    assert sorted(vetting.code_named(read_document(PACKED, named))) == ["./files/k.py:K", "./files/t.py:T", "a.b:C"]


@pytest.mark.parametrize(
    "overrides",
    [
        {"strategy": "./own.py:Own"},
        {"model": "own:net"},
        {"train.optimizer": "own:Optimizer"},
        {"data.transform": "./own.py:change"},
        {"transforms": ["./own.py:Own"]},
        {"model": {"name": "pretrained", "path": "owner/name"}},
    ],
)
def test_a_process_without_trust_loads_only_fedsims_own(overrides, monkeypatch):
    write("own.py", "open('imported', 'w').close()")
    monkeypatch.setattr(trust, "_only_trusted", frozenset())
    with pytest.raises(trust.Untrusted):
        build(**overrides)
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("allowed", "methods", "deeds", "expected"),
    [
        (["built-in"], ["glm"], [], True),
        (["fedavg", "median"], ["median", "fedavg"], [], True),
        (["fedavg"], ["fedavg", "sparse"], [], False),
        (["built-in"], ["fedavg"], ["carries files/a.csv"], False),
        (["built-in"], [], [], False),
        ([], ["fedavg"], [], False),
    ],
)
def test_what_an_approval_in_advance_covers(allowed, methods, deeds, expected):
    assert covers(allowed, Review(digest="", revision="", methods=methods, deeds=deeds)) is expected


@given(st.lists(st.sampled_from(["files", "..", ".", "", "a.py", "__pycache__", "C:", "a\\b", "nul"]), max_size=4))
def test_a_name_that_passes_stays_among_the_files_and_counts_in_the_digest(parts):
    try:
        check_content(dict.fromkeys([*CONTENT, "/".join(parts)], 1))
    except InputError:
        return
    assert parts[0] == "files" and set(parts[1:]) <= {"files", "a.py"} and parts[1:]


def offered(files, name="study", state="waiting"):
    """A notice that encloses these files."""
    shutil.rmtree("made", ignore_errors=True)
    for file, text in files.items():
        write(Path("made/content", file), text)
    entry = Entry(name=name, state=state, digest=kit.fingerprint_of(Path("made/content")))
    blocks = {f"file/{file}": Path("made/content", file).read_bytes() for file in files}
    return Notice(studies=[entry], enclosed=name), blocks


@pytest.mark.parametrize("name", ["../decision.json", "files/__pycache__/own.cpython-311.pyc", "files/.DS_Store"])
def test_a_site_writes_no_file_that_the_digest_would_miss(name):
    enrol()
    own = Kit.open(Path("kits/sites/a"))
    stances, _ = Inbox(own).take(*offered(CONTENT | {name: "x"}))
    assert stances["study"].answer == "outside"
    assert [path.name for path in contents(own.path / "submitted")] == ["record.json"]


@pytest.mark.parametrize("blocks", [{}, {f"file/{name}": b"" for name in (*CONTENT, "files" + f"/{'a' * 200}" * 25)}])
def test_content_that_cannot_be_written_is_refused(blocks):
    enrol()
    assert Inbox(Kit.open(Path("kits/sites/a"))).take(offered({})[0], blocks)[0]["study"].answer == "outside"


@pytest.mark.parametrize("endings", [["finished"], ["failed", "cancelled"]])
def test_a_study_that_has_ended_is_never_opened_again(endings):
    enrol()
    inbox = Inbox(own := Kit.open(Path("kits/sites/a")))
    for state in ("waiting", *endings):
        inbox.take(*offered(CONTENT, state=state))
    notice, blocks = offered(CONTENT | {"scenario.yaml": "rounds: 2"})
    assert Inbox(own).take(notice, blocks)[0] == {"study": Stance(answer="ended", digest=notice.studies[0].digest)}
    assert (Study(own, "study").content / "scenario.yaml").read_text() == "rounds: 1"
    assert record_of(Study(own, "study")).state == endings[-1]


@pytest.mark.parametrize("name", ["../a", "a/b", "", ".hidden"])
def test_a_server_cannot_name_a_study_as_a_path(name):
    with pytest.raises(ValueError, match="cannot name a study"):
        Entry(name=name, state="waiting")


def test_a_sites_reason_cannot_act_on_the_coordinators_terminal():
    assert Stance(answer="rejected", reason="no\x1b[2J\nyes").reason == "no [2J yes"


CONFINED = """
    import socket, sys
    from pathlib import Path
    from fedsim.deployment.standing.confinement import Confinement

    listener, here = socket.create_server(("127.0.0.1", 0)), Path.cwd()
    readable = here / "home", here / "home/kit/content"
    Confinement(here / "home/kit", readable, (), (here / "home/kit/results",), False).enter()
    for deed in sys.argv[1:]:
        try:
            eval(deed)
            print(deed)
        except PermissionError:
            pass
"""


@pytest.mark.skipif(landlock_version() < 4, reason="the kernel has no Landlock for files and TCP")
def test_a_confined_process_reaches_only_what_it_is_given():
    for name in ("home/rows.csv", "home/kit/site.key", "home/kit/content/a", "home/kit/results/a", "other.csv"):
        write(name, "x")
    allowed = ["open('home/rows.csv')", "open('home/kit/content/a')", "open('home/kit/results/b', 'w')"]
    allowed += ["__import__('sqlite3')"]
    refused = ["open('other.csv')", "open('home/kit/site.key')", "open('home/rows.csv', 'a')", "open('new', 'w')"]
    refused += ["Path('home/kit/content/a').unlink()", "socket.create_connection(listener.getsockname())"]
    command = [sys.executable, "-P", write("confined.py", CONFINED).name, *allowed, *refused]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines() == allowed
