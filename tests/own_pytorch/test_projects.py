"""Three ordinary projects, each with a few lines added."""

import contextlib
import subprocess
import sys

import pytest

import fedsim

from crossing import in_this_process
from support import ROOT, run_of

FOLDERS = {name: ROOT / "examples" / name for name in ("unet", "text-lstm", "flower-quickstart")}
SCENARIOS = {name: folder / "scenario.yaml" for name, folder in FOLDERS.items()}
METRICS = {"unet": "dice", "text-lstm": "accuracy", "flower-quickstart": "eval_acc"}
ALIKE = {"rounds": 2, "runtime.chunk": 3, "runtime.threads": 1, "runtime.workers": 1}


@pytest.mark.parametrize("name", FOLDERS)
def test_each_adds_at_most_15_lines_of_code_to_a_project_that_knows_nothing_of_fedsim(name):
    added = [path for path in FOLDERS[name].rglob("*.py") if "import fedsim" in path.read_text()]
    lines = [line for path in (*added, SCENARIOS[name]) for line in path.read_text().splitlines()]
    assert len(added) <= 1
    assert len([line for line in lines if line.strip()]) <= 15


@pytest.mark.parametrize("name", FOLDERS)
def test_each_resumes_exactly(name):
    run_of(SCENARIOS[name], "out", rounds=1)
    assert (
        run_of("out/scenario.yaml", "out", resume=True, rounds=2).model_sha256
        == run_of(SCENARIOS[name], rounds=2).model_sha256
    )


@pytest.mark.slow
@pytest.mark.parametrize("script", ["unet/project.py", "text-lstm/reviews.py"])
def test_each_project_runs_alone(script):
    output = subprocess.run([sys.executable, ROOT / "examples" / script], capture_output=True, text=True, check=True)
    assert float(output.stdout.split()[-1]) > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLDERS)
def test_each_learns(name):
    assert run_of(SCENARIOS[name]).metrics[METRICS[name]] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedprox", "scaffold", "ditto"])
def test_the_unet_needs_no_more_code_for_other_strategies(strategy):
    assert run_of(SCENARIOS["unet"], strategy=strategy).metrics["dice"] > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLDERS)
def test_each_appears_in_a_comparison(name):
    arms = {"together": {}, "adam": {"strategy": "fedadam"}, "alone": {"strategy": "local"}}
    block = {"arms": arms, "seeds": [0], "workers": 1, "metric": METRICS[name]}
    table = fedsim.compare(SCENARIOS[name], overrides={"rounds": 2, "compare": block}).table
    assert table["arm"].tolist() == list(arms)
    assert set(table["metric"]) == {METRICS[name]} and table["mean"].between(0, 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["flower", "ray", "deployment"])
@pytest.mark.parametrize("name", FOLDERS)
def test_each_runs_on_every_runtime(name, runtime):
    local = run_of(SCENARIOS[name], **ALIKE)
    with in_this_process() if runtime != "deployment" else contextlib.nullcontext():
        run_of(SCENARIOS[name], "out", **ALIKE | {"rounds": 1}, runtime=runtime)
        other = run_of(SCENARIOS[name], "out", resume=True, **ALIKE, runtime=runtime)
    assert "dropped" not in other.history
    if (name, runtime) == ("flower-quickstart", "deployment"):  # at a site, what the app draws follows a secret
        assert other.metrics["eval_acc"] == pytest.approx(local.metrics["eval_acc"], abs=0.1)
    else:
        assert other.model_sha256 == local.model_sha256
        assert other.metrics[METRICS[name]] == pytest.approx(local.metrics[METRICS[name]])
