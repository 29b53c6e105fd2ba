"""The examples of a transform, a model and a round of two steps, on every runtime."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.datasets import load_wine

import fedsim

from crossing import in_this_process
from support import ROOT, federation_of, run_of, unbinned

EXAMPLES = {name: ROOT / "examples" / name / "scenario.yaml" for name in ("adaptive-clip", "k-means", "two-steps")}
ALIKE = {"runtime.vectorize": False, "runtime.chunk": 2, "runtime.threads": 1, "runtime.workers": 1}
ALIKE["privacy.min_count"] = 1  # a deployment would otherwise withhold the metrics of small sites


def check_runtime(name, runtime):
    unbroken = run_of(EXAMPLES[name], rounds=3, **ALIKE)
    run_of(EXAMPLES[name], "out", rounds=2, **ALIKE, runtime=runtime)
    resumed = run_of(EXAMPLES[name], "out", resume=True, rounds=3, **ALIKE, runtime=runtime)
    assert "dropped" not in resumed.history
    assert resumed.model_sha256 == unbroken.model_sha256
    assert unbinned(resumed.metrics) == pytest.approx(unbinned(unbroken.metrics), rel=1e-6)
    own = [column for column in ("train_loss", "bound", "mean", "spread") if column in unbroken.history]
    pd.testing.assert_frame_equal(resumed.history[own], unbroken.history[own])


@pytest.mark.parametrize("runtime", ["local", "flower", "ray", pytest.param("deployment", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_gives_one_result_on_every_runtime_and_resumes(name, runtime):
    if runtime == "deployment":  # with processes of its own
        check_runtime(name, runtime)
        return
    with in_this_process():
        check_runtime(name, runtime)


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_is_short(name):
    (path,) = EXAMPLES[name].parent.glob("*.py")
    assert len(path.read_text().splitlines()) < 40
    assert "from fedsim" not in path.read_text()


def test_k_means_finds_scikit_learns_centres_and_predicts_its_clusters():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.normal(centre, 1, (40, 2)) for centre in ([4, 0], [-3, 3], [-2, -4])])
    np.savez("blobs.npz", x=x)
    changes = {"data": {"source": "blobs.npz", "test": 0, "normalize": False}, "model.clusters": 3, "rounds": 4}
    changes["runtime.precision"] = "float64"
    start = federation_of(EXAMPLES["k-means"], **changes).initial_weights()["centres"].numpy()
    reference = KMeans(3, init=start, n_init=1, max_iter=4, tol=0).fit(x)
    stored = fedsim.load(run_of(EXAMPLES["k-means"], **changes).path)
    np.testing.assert_allclose(stored.weights["centres"], reference.cluster_centers_, atol=1e-9)
    assert fedsim.predict(stored, "blobs.npz")["cluster"].tolist() == reference.predict(x).tolist()
    assert stored.model(torch.from_numpy(x)).argmin(dim=1).tolist() == reference.predict(x).tolist()


def test_k_means_leaves_no_cluster_empty_far_from_its_start():
    x = np.random.default_rng(0).normal(np.repeat([50, 150, 250], 30), 5)
    np.savez("far.npz", x=np.stack([x, x], axis=1))
    changes = {"data": {"source": "far.npz", "test": 0, "normalize": False}, "model.clusters": 3}
    centres = run_of(EXAMPLES["k-means"], **changes).weights["centres"][:, 0]
    assert sorted(centres.tolist()) == pytest.approx(x.reshape(3, 30).mean(axis=1), rel=1e-5)


def test_the_two_steps_clip_as_numpy_does_on_all_the_rows():
    values, low, high = load_wine().data[:, 1], -np.inf, np.inf
    for _ in range(5):
        kept = values[(values >= low) & (values <= high)]
        low, high = kept.mean() - 2 * kept.std(), kept.mean() + 2 * kept.std()
    metrics = run_of(EXAMPLES["two-steps"]).metrics
    assert metrics == pytest.approx({"mean": kept.mean(), "spread": kept.std(), "rows": len(kept)}, rel=1e-6)


def test_a_moved_project_resumes_with_its_transform_and_an_edited_one_does_not():
    shutil.copytree(EXAMPLES["adaptive-clip"].parent, "here")
    unbroken = run_of("here/scenario.yaml", rounds=3)
    run_of("here/scenario.yaml", "here/out", rounds=2)
    Path("here").rename("there")
    assert run_of("there/scenario.yaml", "there/out", resume=True, rounds=3).model_sha256 == unbroken.model_sha256
    with Path("there/clip.py").open("a") as file:
        file.write("# edited\n")
    with pytest.raises(fedsim.InputError, match=r"clip\.py has changed"):
        run_of("there/scenario.yaml", "there/out", resume=True, rounds=4)
