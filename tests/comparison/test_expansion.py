"""What a `compare` block means, and how a bad one is refused."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import fedsim
from fedsim.cli.main import app
from fedsim.comparison.design import Cell
from fedsim.comparison.expansion import expand
from fedsim.scenario.document import read_document

from support import ROOT, TINY, compare, write


def test_arms_times_grid_times_seeds():
    block = {
        "seeds": [3, 4],
        "grid": {"train.lr": [0.1, 0.2]},
        "arms": {"a": {}, "b": {"strategy": "fedprox", "grid": {"strategy.mu": [1, 2, 3]}}, "c": {"train": {"lr": 9}}},
    }
    expansion = expand(read_document(TINY | {"compare": block}))
    cells = expansion.design.cells
    assert [sum(cell.arm == arm for cell in cells) for arm in "abc"] == [2 * 2, 2 * 3 * 2, 2]
    values = expansion.documents[cells[15].folder].values
    assert (values["seed"], values["strategy"]) == (4, {"name": "fedprox", "mu": 3})
    assert values["train"] == {"batch_size": 100, "lr": 0.2}
    assert expansion.documents[cells[-1].folder].values["train"]["lr"] == 9


@given(st.lists(st.text(max_size=300), min_size=2, max_size=2, unique=True), st.text())
def test_any_names_give_different_plain_folders(arms, value):
    for point in ({}, {"strategy.x": value}):
        first, second = (Cell(arm, {}, point, 0, 1).folder.removeprefix("cells/") for arm in arms)
        assert first != second
        assert set(first) <= set("abcdefghijklmnopqrstuvwxyz0123456789-")
        assert len(first) < 60


def test_paths_start_at_the_file_and_the_stored_scenario_repeats_from_anywhere(monkeypatch):
    text = """
        rounds: 2
        data: {source: [north.csv, south.csv]}
        strategy: {name: fedprox, mu: 0.5}
        compare:
          seeds: [0]
          arms: {base: {}, median: {strategy: ./median.py:Median}}
    """
    scenario = write("study/mine.yaml", text)
    for site in ("north", "south"):
        write(f"study/{site}.csv", "x,label\n" + "".join(f"{row * 7 % 11},{'ab'[row % 2]}\n" for row in range(30)))
    shutil.copy(ROOT / "examples/median/median.py", "study")
    first = fedsim.compare(scenario, overrides=["strategy=scaffold", "model=linear"])
    assert first.path == Path("runs/mine").absolute()
    monkeypatch.chdir("runs")
    again = fedsim.compare(first.path / "scenario.yaml", "again")
    assert again.cells.drop(columns="seconds").equals(first.cells.drop(columns="seconds"))
    assert first.cells["model_sha256"].nunique() == 2


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("", "c.yaml, line 2: compare: missing. Add"),
        ("arm: {}", "line 3: compare.arm: unknown key. Did you mean 'arms'?"),
        ("seeds: [1, 1]", "line 3: compare.seeds: it is [1, 1]. List different seeds"),
        ("seeds: 3", "line 3: compare.seeds: it is 3. Make it a"),
        ("arms: [fedavg]", "line 3: compare.arms: it is ['fedavg']. Make it a"),
        ("arms: {a: fedprox}", "compare.arms.a: it is 'fedprox'. Make it a block of settings"),
        ("arms: {a: {seed: 1}}", "compare.arms.a.seed: it cannot vary here"),
        ("arms:\n    a: {}\n    b: {strategy: fedprx}", "line 5: strategy.name: there is no strategy 'fedprx'. Did"),
        (
            "arms:\n    b: {train: {lr: fast}}",
            "line 4: train.lr: it is 'fast'. Make it a number. This is in the arm 'b'",
        ),
        ("arms: {a: {rounds.x: 1, grid: 3}}", "compare.arms.a.grid: it is 3. Make it a block of lists"),
        ("arms: {a: {grid: {partition.clients: [2]}}}", "partition.clients must take the same values in every arm"),
        ("grid: {train.lr: 0.1}", "compare.grid.train.lr: it is 0.1. Make it a list"),
        ("grid: {train.lr: [1, 1]}", "it lists a value twice"),
        ("grid: {strategy.mu: [1]}", "line 3: strategy.mu: fedavg has no such option"),
        (f"grid: {{train.lr: {list(range(99))}, rounds: {list(range(99))}}}", "over 10,000 runs"),
    ],
    ids=range(15),
)
def test_a_bad_block_is_refused_before_anything_is_written(block, message):
    with pytest.raises(fedsim.InputError) as caught:
        fedsim.compare(write("c.yaml", f"data: digits\ncompare:\n  {block}\n"))
    assert message in str(caught.value)
    assert list(Path().iterdir()) == [Path("c.yaml")]


def test_check_builds_every_arm_and_writes_nothing():
    done = CliRunner().invoke(app, ["check", "compare"])
    assert "Every arm is valid: fedavg, fedprox, scaffold, local, centralized." in done.stdout
    refused = CliRunner().invoke(app, ["check", "compare", "train.optimizer=adam"])
    assert "This is in the arm 'scaffold'" in str(refused.exception)
    assert not list(Path().iterdir())


def test_overrides_that_would_do_nothing_are_named():
    with pytest.raises(fedsim.InputError, match=r"Write compare\.seeds="):
        compare({"a": {}}, overrides={"seed": 1})
    comparison = compare({"a": {"train.lr": 0.2}}, seeds=[0], overrides={"train.lr": 0.3})
    assert "The override of train.lr has no effect" in str(comparison)


def test_a_mistyped_metric_keeps_the_runs():
    with pytest.raises(fedsim.InputError, match=r"no run has 'acuracy'\. Did you mean 'accuracy'"):
        compare({"a": {}}, metric="acuracy")
    assert len(compare({"a": {}}, resume=True).runs) == 2


def test_runs_that_end_before_their_first_metric_are_said_to():
    early = {"rounds": 1, "data.options": {"count": 10}, "compare.seeds": [0], "compare.workers": 1}
    with pytest.raises(fedsim.InputError, match="They ended with no metrics, so check `rounds`"):
        fedsim.compare("papers/audio-watermark", "out", overrides=early)
