"""Boosted trees over 10 sites beside scikit-learn's on the pooled rows, on adult. Exits 1 if a limit is missed.

FEDSIM_DATA=FOLDER python benchmarks/trees.py     (the folder holds adult/train.csv.gz and adult/test.csv.gz)

Both get the published training and test rows as data frames, and grow 100 trees of depth 6 with no early stopping.
The other options are fedsim's defaults, which scikit-learn is given too. Nothing is tuned.

scikit-learn's time is that of `fit` and of the test rows' AUC, on one thread or on every core, whichever is
quicker. fedsim's is that of `fedsim.run`, which also examines the table, deals the rows, checkpoints, scores every
site and writes its files, but here draws no report.
After one run to warm up, they take turns, and each time is the median of five.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

import fedsim

SITES, TREES, DEPTH, REPEATS = 10, 100, 6, 5
LABEL = "income"


def read(name: str) -> pd.DataFrame:
    table = pd.read_csv(Path(os.environ["FEDSIM_DATA"], "adult", name), skipinitialspace=True, na_values="?")
    table[LABEL] = table[LABEL].str.removesuffix(".")
    return table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))


def pooled(train: pd.DataFrame, test: pd.DataFrame, threads: int | None) -> float:
    options = {"learning_rate": 0.1, "min_samples_leaf": 20, "l2_regularization": 1.0, "max_bins": 255}
    model = HistGradientBoostingClassifier(
        max_iter=TREES, max_depth=DEPTH, max_leaf_nodes=None, early_stopping=False, random_state=0, **options
    )
    with threadpool_limits(threads):
        model.fit(train.drop(columns=LABEL), train[LABEL])
        return float(roc_auc_score(test[LABEL], model.predict_proba(test.drop(columns=LABEL))[:, 1]))


def federated(train: pd.DataFrame, test: pd.DataFrame) -> float:
    scenario = {
        "data": {"source": train, "test": test, "label": LABEL},
        "partition": {"name": "iid", "clients": SITES},
        "strategy": {"name": "boosted-trees", "depth": DEPTH},
        "rounds": TREES,
        "evaluate": {"every": 0},
    }
    with tempfile.TemporaryDirectory() as folder:
        return float(fedsim.run(scenario, folder, report=False).metrics["auc"])


def measure(works: dict[str, Callable[[], float]]) -> tuple[list[float], list[float]]:
    """Each one's AUC and median seconds."""
    aucs, times = [work() for work in works.values()], {name: list[float]() for name in works}
    for _ in range(REPEATS):
        for name, work in works.items():
            started = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - started)
    for auc, (name, own) in zip(aucs, times.items(), strict=True):
        print(f"{name:<32} AUC {auc:.4f}  {statistics.median(own):6.2f} s ({min(own):.2f} to {max(own):.2f})")
    return aucs, [statistics.median(own) for own in times.values()]


def main() -> int:
    train, test = read("train.csv.gz"), read("test.csv.gz")
    larger = [table.sample(frac=10, replace=True, random_state=0, ignore_index=True) for table in (train, test)]
    works: dict[str, Callable[[], float]] = {
        "scikit-learn, one thread": partial(pooled, train, test, 1),
        "scikit-learn, every core": partial(pooled, train, test, None),
        f"fedsim, {SITES} sites": partial(federated, train, test),
        "fedsim, ten times the rows": partial(federated, *larger),
    }
    (pooled_auc, _, auc, _), (*pooled_times, own_time, larger_time) = measure(works)
    results = [
        ("difference in AUC", abs(auc - pooled_auc), 0.003),
        ("time over scikit-learn's", own_time / min(pooled_times), 5),
        ("time with ten times the rows", larger_time / own_time, 12),
    ]
    for name, value, limit in results:
        print(f"{name:<32} {value:.3g}, limit {limit}{'' if value <= limit else '  MISSED'}")
    return any(value > limit for _, value, limit in results)


if __name__ == "__main__":
    sys.exit(main())
