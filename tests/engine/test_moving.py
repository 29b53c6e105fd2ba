"""A project's folder may move. Its data and code count by their content."""

import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import fedsim
from fedsim import InputError

from support import ROOT, run_of, visits, write

NET = """
    from torch import nn

    def Net(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 3), nn.ReLU(), nn.Linear(3, outputs))
"""
STUDY = """
    data: {source: data/visits.csv, label: outcome, drop: [row_id]}
    partition: {name: site, column: hospital}
    model: ./net.py:Net
    train: {lr: 0.1}
    rounds: 2
"""
NEW = visits(5, seed=1)


@pytest.fixture
def trained():
    """The predictions of a run in the project `old`."""
    write("old/net.py", NET), write("old/study.yaml", STUDY), write("old/data/visits.csv", visits().to_csv(index=False))
    return fedsim.predict(fedsim.run("old/study.yaml", "old/runs/a"), NEW)


def edit(path, old, new):
    write(path, Path(path).read_text("utf-8").replace(old, new))


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("scenario", ["new/study.yaml", "new/runs/a/scenario.yaml"])
def test_a_moved_run_resumes_to_the_model_of_an_unbroken_one(trained, carry, scenario):
    carry("old", "new")
    resumed = run_of(scenario, "new/runs/a", resume=True, rounds=3)
    assert resumed.model_sha256 == run_of("new/study.yaml", rounds=3).model_sha256


def test_a_moved_run_predicts_as_before(trained):
    shutil.move("old", "new")
    assert fedsim.predict("new/runs/a", NEW).equals(trained)


def test_a_copy_predicts_with_its_own_code_once_the_original_is_edited(trained):
    shutil.copytree("old", "new")
    edit("old/net.py", "ReLU", "Tanh")
    assert fedsim.predict("new/runs/a", NEW).equals(trained)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("net.py", "ReLU", "Tanh", r"because the code in \S*new/net.py has changed\. Only"),
        ("data/visits.csv", ",no,", ",yes,", r"because the data in \S*new/data/visits.csv has changed\. Only"),
    ],
)
def test_a_moved_file_that_has_changed_is_named(trained, file, old, new, message):
    shutil.move("old", "new")
    edit(f"new/{file}", old, new)
    with pytest.raises(InputError, match=message):
        run_of("new/study.yaml", "new/runs/a", resume=True, rounds=3)


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_predict_refuses_edited_code(trained, has_checkpoint):
    edit("old/net.py", "ReLU", "Tanh")
    if not has_checkpoint:
        shutil.rmtree("old/runs/a/checkpoint")
    with pytest.raises(InputError, match=r"the code in \S*net.py has changed since the run was trained"):
        fedsim.predict("old/runs/a", NEW)


def test_predict_refuses_an_edit_to_a_file_that_the_model_imports():
    write("net.py", "from moving_layers import Net\n"), write("moving_layers.py", NET)
    finished = fedsim.run({"data": "wine", "model": "./net.py:Net", "rounds": 1})
    edit("moving_layers.py", "ReLU", "Tanh")
    with pytest.raises(InputError, match=r"moving_layers\.py has changed"):
        fedsim.predict(finished.path, "wine")


READER = """
    from pathlib import Path
    from typing import Annotated

    import fedsim

    class Reader(fedsim.Client):
        as_written, default_model = fedsim.AsWritten(files=(".wav",)), "none"

        def __init__(self, words: Annotated[Path, fedsim.INPUT], key: Path):
            pass

        def work(self, instruction, state, data):
            return fedsim.Reply({}, len(data.train))
"""
LISTING = """
    data: sounds
    partition: {clients: 2}
    client: {name: ./reader.py:Reader, words: words, key: key.txt}
    rounds: 1
"""


@pytest.fixture
def listing():
    """A copied project, whose rows are files, and whose method names a folder and a file."""
    write("old/reader.py", READER), write("old/study.yaml", LISTING)
    for name in ["words/a/1.txt", "words/b/1.txt", "key.txt", *(f"sounds/{number}.wav" for number in range(10))]:
        write(f"old/{name}", name)
    fedsim.run("old/study.yaml", "old/out")
    shutil.copytree("old", "new")


def test_listed_files_and_a_methods_inputs_may_move(listing):
    assert run_of("new/study.yaml", "new/out", resume=True, rounds=2).rounds == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sounds/3.wav": "other"}, r"the data in \S*new/sounds has changed"),
        ({"words/a/1.txt": "words/b/1.txt", "words/b/1.txt": "words/a/1.txt"}, r"new/words/a/1.txt has changed"),
        ({"key.txt": "other"}, "client.key was"),
    ],
)
def test_a_copied_input_that_has_changed_is_refused(listing, changes, message):
    for name, text in changes.items():
        write(f"new/{name}", text)
    with pytest.raises(InputError, match=message):
        run_of("new/study.yaml", "new/out", resume=True, rounds=2)


@pytest.fixture
def released():
    """A project like `trained`, as release 0.1.0 left it in a folder that no longer exists."""
    zipfile.ZipFile(ROOT / "tests/engine/project-of-format-1.zip").extractall("new")


@pytest.mark.parametrize("scenario", ["new/study.yaml", "new/runs/a/scenario.yaml"])
def test_a_moved_run_of_format_1_resumes(released, scenario):
    assert run_of(scenario, "new/runs/a", resume=True, rounds=3).rounds == 3


def test_a_moved_run_of_format_1_predicts_as_it_did(released):
    stored = torch.tensor([float(line) for line in Path("new/p_sick.txt").read_text().split()], dtype=torch.float64)
    torch.testing.assert_close(torch.tensor(fedsim.predict("new/runs/a", NEW)["p_sick"]), stored, rtol=1e-4, atol=0)


def test_a_run_of_format_1_refuses_edited_code(released):
    edit("new/net.py", "ReLU", "Tanh")
    with pytest.raises(InputError, match="has changed since the run was trained"):
        fedsim.predict("new/runs/a", NEW)
