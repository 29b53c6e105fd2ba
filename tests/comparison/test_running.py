"""Processes, resuming, shards and failures."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from filelock import FileLock

import fedsim

from support import COMMAND, ROOT, command, compare, contents, read_csv, run, write

ARMS = {"a": {}, "b": {"strategy": "scaffold"}}
STRATEGIES = {"fedprox": "{name: fedprox, mu: 0.1}"}
FAULTY = """
    import os, pathlib, time
    from fedsim.strategies import FedAvg

    class Dies(FedAvg):
        def aggregate(self, updates):
            print("last words")
            os._exit(7)

    class Waits(FedAvg):
        def aggregate(self, updates):
            while updates.round.number == 3 and os.path.exists("hold"):
                pathlib.Path(f"waiting-{updates.round.seed}").touch()
                time.sleep(0.05)
            return updates.mean()
"""


def without_times(folder):
    return [row | {"seconds": None} for row in read_csv(f"{folder}/compare.csv")]


@pytest.mark.slow
def test_the_shipped_comparison_in_two_processes_equals_single_runs():
    scenario = ROOT / "scenarios/compare.yaml"
    done = command("compare", scenario, "rounds=2", "compare.workers=2", "--out", "out")
    assert done.returncode == 0, done.stderr
    rows = read_csv("out/compare.csv")
    assert [row["arm"] for row in read_csv("out/table.csv")] == [
        "fedavg",
        "fedprox",
        "scaffold",
        "local",
        "centralized",
    ]
    assert {row["seed"] for row in rows} == set("012")
    for row in {row["arm"]: row for row in rows}.values():
        grid = [f"{key}={value}" for key, value in row.items() if "." in key and value]
        alone = fedsim.run(
            scenario,
            overrides=["rounds=2", f"strategy={STRATEGIES.get(row['arm'], row['arm'])}", f"seed={row['seed']}", *grid],
        )
        assert (alone.model_sha256 or "", alone.metrics["row_loss"]) == (row["model_sha256"], float(row["row_loss"]))
        assert f"\n{row['arm']} " in done.stdout


@pytest.mark.skipif(os.name != "posix", reason="it sends signals")
@pytest.mark.parametrize("stop", ["SIGKILL", "SIGINT"])
@pytest.mark.slow
def test_a_killed_comparison_resumes_to_the_same_table(stop):
    write("faulty.py", FAULTY)
    text = """
        {rounds: 5, data: wine, model: linear,
         compare: {seeds: [0, 1], arms: {a: {}, b: {strategy: "faulty.py:Waits"}, c: {strategy: local}}}}
    """
    scenario = write("c.yaml", text)
    fedsim.compare(scenario, "unbroken")
    Path("hold").touch()
    arguments = [*COMMAND, "compare", scenario, "compare.workers=2", "--out", "out"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        while len(list(Path().glob("waiting-*"))) < 2:
            assert process.poll() is None
            time.sleep(0.05)
        # Ctrl-C reaches every process. A kill reaches only the parent, whose workers must then stop by themselves.
        (os.killpg if stop == "SIGINT" else os.kill)(process.pid, getattr(signal, stop))
        said = process.communicate(timeout=120)[1]
    assert "Traceback" not in said
    if stop == "SIGINT":
        assert (process.returncode, said.splitlines()[-1][:22]) == (130, "Interrupted. out keeps")
    assert fedsim.load("out").cells["status"].tolist() == ["finished"] * 2 + ["interrupted"] * 2 + ["unfinished"] * 2
    assert "Not finished: 4 of 6 runs" in str(fedsim.load("out"))

    Path("hold").unlink()
    fedsim.compare(scenario, "out", resume=True)
    assert without_times("out") == without_times("unbroken")


@pytest.mark.slow
def test_a_cell_that_fails_or_dies_does_not_lose_the_others():
    write("faulty.py", FAULTY)
    arms = "{dies: {strategy: 'faulty.py:Dies'}, diverges: {train.lr: 1e38}, a: {}, b: {}}"
    done = command("compare", "noniid", "rounds=3", f"compare={{seeds: [0], workers: 2, arms: {arms}}}", "--out", "out")
    assert done.returncode == 1
    assert "dies, seed 0 failed: its process ended with code 7" in done.stderr
    assert done.stderr.splitlines()[-1].startswith("Error: 2 of the runs failed")
    assert [row["status"] for row in read_csv("out/compare.csv")] == ["unfinished", "failed", "finished", "finished"]
    assert done.stdout.startswith("a has the best accuracy")
    assert list(fedsim.load("out").failures) == ["diverges, seed 0"]


def test_new_arms_and_seeds_leave_finished_cells_untouched():
    compare({"a": {}})
    before = {path: (content, path.stat().st_mtime_ns) for path, content in contents("out/cells").items()}
    compare({"first": {"strategy": "local"}, "a": {}}, seeds=[2, 1, 0], resume=True)
    assert before == {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in before}
    compare({"first": {"strategy": "local"}, "a": {}}, "fresh", seeds=[2, 1, 0])
    assert without_times("out") == without_times("fresh")


def test_shards_fill_one_folder_and_more_rounds_extend_it():
    first = compare(ARMS, shard="2/3")
    assert (list(first.runs), first.failures) == (["cells/a-seed1"], {})
    with pytest.raises(fedsim.InputError, match="Give every shard the same one"):
        compare(ARMS, shard="1/3", overrides={"train.lr": 0.2})
    with FileLock("out/cells/a-seed1/checkpoint/lock"):  # another shard's run is not this one's business
        compare(ARMS, shard="1/3")
    compare(ARMS, shard="3/3")
    compare(ARMS, "whole")
    assert without_times("out") == without_times("whole")
    longer = compare(ARMS, shard="1/2", resume=True, overrides={"rounds": 4})
    assert {name: each.rounds for name, each in longer.runs.items()} == {"cells/a-seed0": 4, "cells/b-seed0": 4}


@pytest.mark.parametrize("shard", ["0/2", "3/2", "2", "a/b"])
def test_a_bad_shard(shard):
    with pytest.raises(fedsim.InputError, match="where I counts from 1 to N"):
        compare(ARMS, shard=shard)


def test_nothing_is_overwritten():
    compare(ARMS)
    run("single")
    write("paper/table.tex", "precious")
    before = contents(".")
    refusals = {
        "already holds a comparison. Add --resume": lambda: compare(ARMS),
        "train.lr was 0.1 and is now 0.2": lambda: compare(ARMS, resume=True, overrides={"train.lr": 0.2}),
        "holds scenario.yaml, and no comparison": lambda: compare(ARMS, "single", resume=True),
        "holds table.tex": lambda: compare(ARMS, "paper"),
        "cannot hold a comparison": lambda: compare(ARMS, "paper/table.tex"),
        "it holds a comparison": lambda: run("out", resume=True),
        "Give each the same --out": lambda: compare(ARMS, None, shard="1/2"),
    }
    for message, attempt in refusals.items():
        with pytest.raises(fedsim.InputError, match=message):
            attempt()
    assert contents(".") == before


@pytest.mark.slow
def test_the_data_is_read_once_for_all_cells_and_processes():
    reader = """
        import numpy as np

        def rows():
            with open("reads", "a") as file:
                file.write("x")
            return np.random.default_rng(0).normal(size=(60, 3)), np.arange(60) % 2
    """
    write("reader.py", reader)
    assert len(compare(ARMS, workers=2, overrides={"data": "reader.py:rows"}).runs) == 4
    assert Path("reads").read_text() == "x"


def test_every_line_of_progress_has_the_chosen_metric(caplog):
    caplog.set_level("INFO", "fedsim")
    runs = compare({"a": {}}, metric="loss", workers=1).runs.values()
    expected = [f"{seed + 1}/2  a, seed {seed}: loss {run.metrics['loss']:.4f}" for seed, run in enumerate(runs)]
    assert [line for line in caplog.messages if "a, seed" in line] == expected
