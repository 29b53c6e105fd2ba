"""The results of docs/xfedalign.md: python benchmarks/xfedalign.py [planted] [claim] [minilm] [mnist] [sites]

`claim`, `minilm` and `mnist` need FEDSIM_DATA. Nothing is tuned, and seeds 100 to 109 serve only here.
"""

import os
import re
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas

import fedsim
from fedsim.comparison.intervals import mean_and_margin
from fedsim.engine.build import build_federation
from fedsim.report.sections import conclusion
from fedsim.scenario.document import read_document

MEASURES = ["drift_before", "drift", "drift_held", "deletion_auc", "insertion_auc", "deletion_auc_own"]
MEASURES += ["insertion_auc_own", "agreement", "accuracy", "trigger_mass", "poison_damage", "poison_drift"]
MEASURES += ["membership_advantage", "membership_margin", "sites_disagreeing"]
SEEDS = range(100, 110)
AREAS = {"deletion_auc": -1, "insertion_auc": 1}
"""With the sign of a change for the better."""
LOG_ODDS = {
    "U": lambda u, a, b: 2 * (u**2 - 1) + 1.5 * a - 1.2 * b,
    "product": lambda u, a, b: 3 * u * a - 1.2 * b,
    "noise": lambda u, a, b: 0 * u,
}


def interval(values: Any) -> str:
    return "{:+.3f} ± {:.3f}".format(*mean_and_margin(values))


def planted_table(seed: int, shape: str) -> tuple[pandas.DataFrame, set[str]]:
    """2,000 rows at four sites, and the three of its ten normal columns that the label follows."""
    rng = np.random.default_rng(seed)
    table = pandas.DataFrame(rng.normal(size=(2000, 10))).add_prefix("c")
    chosen = rng.permutation(table.columns)[:3]
    is_yes = LOG_ODDS[shape](*table[chosen].to_numpy().T) + rng.logistic(size=len(table)) > 0
    table = table.assign(site=np.arange(len(table)) % 4, label=np.where(is_yes, "yes", "no"))
    return table, set() if shape == "noise" else set(chosen)


def planted_run(folder: Path, seed: int, shape: str, overrides: dict[str, Any]) -> dict[str, bool]:
    table, columns = planted_table(seed, shape)
    scenario = {"data": {"source": table}, "partition": {"name": "site", "column": "site"}, "strategy": "xfedalign"}
    run = fedsim.run(scenario | {"seed": seed}, folder, overrides=overrides, report=False)
    top, headline = pandas.read_csv(run.path / "attributions.csv")["feature"][:3], conclusion(run)
    named = set(re.findall(r"\bc\d\b", headline))
    return {
        "the top three are planted": set(top) == columns,
        "the headline names all three": bool(columns) and columns <= named,
        "it names noise": bool(named - columns),
        "it says not faithful": "not faithful" in headline,
    }


def planted(folder: Path) -> None:
    """For each arm, count the seeds, of ten, at which each statement holds."""
    arms: dict[str, tuple[str, dict[str, Any]]] = {
        "U": ("U", {}),
        "U, the paper's surrogate": ("U", {"strategy.surrogate": "linear"}),
        "U, DP-SGD at epsilon 4": ("U", {"privacy": {"level": "example", "epsilon": 4, "accountant": "rdp"}}),
        "product": ("product", {}),
        "noise": ("noise", {}),
    }
    for arm, (shape, overrides) in arms.items():
        runs = [planted_run(folder / f"{arm} {seed}", seed, shape, overrides) for seed in SEEDS]
        print(arm, pandas.DataFrame(runs).sum().to_dict(), flush=True)


def claim(folder: Path) -> None:
    """The paper's method against its baselines, in the setting of papers/xfedalign, paired over five seeds.

    On each data set five differences count: drift against local-xai, and both AUCs against it and fedattr-agg. The
    claim is shown if every 95% interval favours xFedAlign, and refuted if one favours a baseline. fedattr-agg has
    no drift by construction, and fed-xai's metrics are of another model.
    """
    ours = {"name": "xfedalign", "every": 5, "local_steps": 0}
    arms = {"paper": {"strategy": ours | {"surrogate": "linear"}}, "local-xai": {"strategy": "local-xai"}}
    arms |= {"fedattr-agg": {"strategy": "fedattr-agg"}, "fed-xai": {"strategy": "fed-xai", "model": "linear"}}
    sets: dict[str, dict[str, Any]] = {
        "mnist": {"data.source": small_mnist(folder)},
        "adult": {"data.source": "adult"},
        "ag_news": {"data.source": "ag_news", "data.text_features": 2048},
    }
    counted = [("local-xai", "drift", -1)]
    counted += [(arm, name, better) for arm in ("local-xai", "fedattr-agg") for name, better in AREAS.items()]
    outcomes = []
    for name, data in sets.items():
        default = {"default": {"strategy": ours}} if name == "adult" else {}  # without columns it is the paper's
        scenario = read_document("papers/xfedalign", data).values
        scenario["compare"] |= {"seeds": list(SEEDS[:5]), "arms": arms | default}
        cells = fedsim.compare(scenario, folder / f"claim {name}", report=False).cells
        shown = ["accuracy", "drift", "drift_held", *AREAS, "agreement", "table_gain", "reasons_gain"]
        print(name, cells.groupby("arm", sort=False)[shown].mean().round(3).to_string(na_rep=""), sep="\n")
        wide = cells.pivot(index="seed", columns="arm")
        for arm, measure, better in counted:
            mean, margin = mean_and_margin(differences := wide[measure]["paper"] - wide[measure][arm])
            outcomes.append("tie" if abs(mean) <= margin else "win" if mean * better > 0 else "loss")
            print(f"  {measure}, paper - {arm}: {interval(differences)} {outcomes[-1]}")
        for measure in AREAS if default else ():
            print(f"  {measure}, default - paper: {interval(wide[measure]['default'] - wide[measure]['paper'])}")
        for measure in ("table_gain", "reasons_gain"):
            print(f"  {measure}: {interval(wide[measure]['default' if default else 'paper'])}", flush=True)
    print("refuted at this size" if "loss" in outcomes else "not settled" if "tie" in outcomes else "shown")


def minilm(folder: Path) -> None:
    """The gains over a random ranking for a head on MiniLM, on 1,000 AG News titles at two sites and three seeds."""
    table = pandas.read_csv(Path(os.environ["FEDSIM_DATA"], "ag_news/test.csv.gz"))[["title", "label"]]
    scenario = {"partition": {"clients": 2}, "rounds": 3, "evaluate": {"every": 0}}
    scenario["model"] = {"name": "pretrained", "path": "sentence-transformers/all-MiniLM-L6-v2"}
    scenario["strategy"] = {"name": "xfedalign", "every": 3, "local_steps": 0}
    runs = []
    for seed in SEEDS[:3]:
        data = {"source": table.sample(1000, random_state=seed), "label": "label", "text": ["title"]}
        runs.append(fedsim.run(scenario | {"data": data, "seed": seed}, folder / f"minilm {seed}", report=False))
        print(conclusion(runs[-1]), flush=True)
    for name in ("accuracy", "agreement", *AREAS, "table_gain", "reasons_gain"):
        print(name, interval([run.metrics[name] for run in runs]))


def small_mnist(folder: Path) -> Path:
    rows = build_federation(read_document({"data": "mnist"})).partition.dataset.train
    np.savez(folder / "mnist.npz", x=rows.x[:5000, 0], y=rows.y[:5000])
    return folder / "mnist.npz"


def on_mnist(folder: Path) -> pandas.DataFrame:
    """A row for each run of papers/xfedalign, and of FedAvg, on MNIST's first 5,000 images at five seeds."""
    overrides = {"data.source": small_mnist(folder), "compare.seeds": [0, 1, 2, 3, 4]}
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
    parts = {"planted": planted, "claim": claim, "minilm": minilm, "mnist": mnist, "sites": sites}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))
