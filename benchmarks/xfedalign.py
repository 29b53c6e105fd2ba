"""The figures of docs/xfedalign.md: python benchmarks/xfedalign.py [time] [mnist] [sites]"""

import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas

import fedsim
from fedsim.engine.build import build_federation
from fedsim.scenario.document import read_document

MEASURES = ["drift_before", "drift", "drift_held", "deletion_auc", "insertion_auc", "deletion_auc_own"]
MEASURES += ["insertion_auc_own", "agreement", "accuracy", "trigger_mass", "poison_damage", "poison_drift"]
MEASURES += ["membership_advantage", "membership_margin", "sites_disagreeing"]


def timings(folder: Path) -> None:
    for command in ("compare papers/xfedalign", "run noniid", "run noniid strategy=xfedalign"):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "fedsim", *command.split()], cwd=folder, check=True, capture_output=True)
        print(f"{time.perf_counter() - started:6.1f} s  fedsim {command}", flush=True)


def on_mnist(folder: Path) -> pandas.DataFrame:
    """A row for each run of papers/xfedalign, and of FedAvg, on MNIST's first 5,000 images at five seeds."""
    rows = build_federation(read_document({"data": "mnist"})).partition.dataset.train
    np.savez(folder / "mnist.npz", x=rows.x[:5000, 0], y=rows.y[:5000])
    overrides = {"data.source": folder / "mnist.npz", "compare.seeds": [0, 1, 2, 3, 4]}
    overrides["compare.arms.fedavg"] = {"strategy": "fedavg"}
    return fedsim.compare("papers/xfedalign", folder / "mnist", overrides=overrides, report=False).cells


def claims(cells: pandas.DataFrame) -> pandas.DataFrame:
    """Whether each claim holds at each seed."""
    wide = cells.pivot(index="seed", columns="arm")
    drift, deletion, insertion, trigger = (
        wide[name] for name in ("drift", "deletion_auc", "insertion_auc", "trigger_mass")
    )
    held = {
        "FedAvg's model": wide["model_sha256"]["xfedalign"] == wide["model_sha256"]["fedavg"],
        "drift under beta 0's": drift["xfedalign"] < drift["beta 0"],
        "beta 0's drift under local-xai's": drift["beta 0"] < drift["local-xai"],
        "the median resists": trigger["poisoned median"] < trigger["poisoned mean"],
    }
    for ours, other in product(("xfedalign", "xfedalign table"), ("random", "local-xai table")):
        held[f"{ours} beats {other}"] = (deletion[ours] < deletion[other]) & (insertion[ours] > insertion[other])
    return pandas.DataFrame(held)


def mnist(folder: Path) -> None:
    cells = on_mnist(folder)
    by_arm = cells.groupby("arm", sort=False)[MEASURES]
    print("Seeds at which each claim holds", claims(cells).sum().to_string(), sep="\n")
    print("Means over seeds", by_arm.mean().round(3).to_string(na_rep=""), sep="\n")
    print("Standard deviations", by_arm.std().round(3).to_string(na_rep=""), sep="\n")


def sites(folder: Path, seeds: int = 10) -> None:
    """How often the odd site of five is named, and how often another is. 3 of 20 columns decide the label."""
    for size, is_odd in product((60, 300), (True, False)):
        named = []
        for seed in range(seeds):
            x, site = np.random.default_rng(seed).normal(size=(5 * size, 20)), np.arange(5 * size) // size
            score = np.where(is_odd & (site == 4), x[:, 11], x[:, :3].sum(axis=1))
            table = pandas.DataFrame(x).add_prefix("c").assign(site=site, label=score > 0)
            scenario = {"data": {"source": table}, "partition": {"name": "site", "column": "site"}, "rounds": 30}
            out = folder / f"{size} {is_odd} {seed}"
            run = fedsim.run(
                scenario | {"strategy": {"name": "xfedalign", "every": 30}, "seed": seed}, out, report=False
            )
            named.append(run.clients["disagrees"] == "yes")
        counts = np.sum(named, axis=0)
        right, others = (counts[4], 4) if is_odd else (0, 5)
        found = f"the odd site is named in {right} of {seeds} runs" if is_odd else "no site is odd"
        print(f"{size} rows a site: {found}; {counts.sum() - right} of {others * seeds} ordinary sites are named")


if __name__ == "__main__":
    parts = {"time": timings, "mnist": mnist, "sites": sites}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))
