"""Resuming a comparison after one arm has changed, or the project has moved."""

from pathlib import Path

import pytest

import fedsim
from fedsim.comparison.design import Cell, Design
from fedsim.comparison.expansion import expand
from fedsim.comparison.resuming import with_stored_names
from fedsim.scenario.document import read_document

from support import compare, contents, visits, write

MINE = "from fedsim.strategies import FedAvg\nclass Mine(FedAvg): pass\n"
ARMS = {"plain": {}, "mine": {"strategy": "./mine.py:Mine"}}


@pytest.fixture
def edited():
    write("mine.py", MINE)
    compare(ARMS)
    write("mine.py", MINE + "# a comment\n")


def redo():
    return fedsim.compare("out/scenario.yaml", "out", redo=True)


def test_an_edited_arm_is_offered_to_be_redone(edited):
    before = contents("out")
    with pytest.raises(
        fedsim.InputError, match=r"the arm 'mine' cannot resume.*mine\.py has changed.*--redo.*2 in all"
    ):
        compare(ARMS, resume=True)
    assert contents("out") == before


def test_redoing_it_leaves_the_other_arms_alone(edited):
    before = contents("out/cells/plain-seed0"), contents("out/cells/mine-seed0")
    assert len(redo().runs) == 4
    assert (contents("out/cells/plain-seed0") == before[0], contents("out/cells/mine-seed0") == before[1]) == (
        True,
        False,
    )


@pytest.mark.slow
def test_redoing_it_keeps_its_earlier_results(edited):
    before = fedsim.load("out/cells/mine-seed1").history
    redo(), redo()
    assert sorted(path.name for path in Path("out/cells/replaced").iterdir()) == ["mine-seed0-1", "mine-seed1-1"]
    assert fedsim.load("out/cells/replaced/mine-seed1-1").history.equals(before)


@pytest.mark.parametrize(
    ("stored", "now", "is_kept"),
    [
        ("/before/data/a.csv", "/after/data/a.csv", True),
        ("data/a.csv", "/after/data/a.csv", True),
        ("data/a.csv", "/after/other/a.csv", False),
        ("/before/data/a.csv", "/before/data/b.csv", False),
    ],
)
def test_a_cell_keeps_its_folder_when_a_file_in_the_grid_moves(stored, now, is_kept):
    cell = Cell("base", {"data.source": stored}, {}, 0, 1)
    Design([cell], None, "auto", None, []).write(Path())
    expansion = expand(read_document({"data": "wine", "compare": {"seeds": [0], "grid": {"data.source": [now]}}}))
    for _ in range(2):  # the second time, compare.json has the new path
        matched = with_stored_names(expansion, Path())
        assert (list(matched.documents) == [cell.folder]) == is_kept
        matched.design.write(Path())


@pytest.mark.parametrize("scenario", ["study.yaml", "out/scenario.yaml"])
def test_a_comparison_resumes_after_its_project_has_moved(scenario):
    write("before/mine.py", MINE)
    visits().drop(columns="row_id").to_csv("before/rows.csv", index=False)
    text = """
        {data: {label: outcome}, model: linear, rounds: 1, partition: {clients: 2},
         compare: {seeds: [0], workers: 1, grid: {data.source: [rows.csv]}, arms: {a: {strategy: "./mine.py:Mine"}}}}
    """
    before = {
        cell: run.history for cell, run in fedsim.compare(write("before/study.yaml", text), "before/out").runs.items()
    }
    Path("before").rename("after")
    resumed = fedsim.compare(f"after/{scenario}", "after/out", resume=True)
    assert [resumed.runs[cell].history.equals(history) for cell, history in before.items()] == [True]
