"""How often the 95% intervals hold the truth, and how far a deployment's calibration is from the exact one."""

import numpy as np
import torch

from fedsim.common.floor import Floor
from fedsim.tasks.classification import Classification
from fedsim.tasks.regression import Regression

REPEATS = 1000
rng = np.random.default_rng(0)


def outcomes(rows):
    odds = rng.normal(0, 2, rows)
    return np.column_stack([np.zeros(rows), odds]), (rng.logistic(size=rows) < 0.8 * odds - 0.3).astype(int)


def amounts(rows):
    predicted = rng.normal(size=rows)
    return predicted, 0.8 * predicted + 0.1 + rng.normal(0, 0.5, rows)


def sums(task, outputs, y):
    task.count(torch.from_numpy(outputs), torch.from_numpy(y), statistics := task.no_statistics())
    return task.detailed(statistics)


def coverage(task, draw):
    truth = task.estimates(sums(task, *draw(2_000_000)))
    for rows in (50, 200):
        found = [task.estimates(sums(task, *draw(rows))) for _ in range(REPEATS)]
        held = {
            name: np.mean([own[name].low <= true.value <= own[name].high for own in found if own[name].low is not None])
            for name, true in truth.items()
        }
        print(f"{rows} rows:", ", ".join(f"{name} {share:.1%}" for name, share in held.items()))


def error_of_bins(task, rows):
    errors = []
    for _ in range(REPEATS // 5):
        sites = [outcomes(rows) for _ in range(3)]
        told = [task.disclosable(sums(task, *own), Floor(5)) for own in sites]
        binned = task.estimates({name: sum(own[name] for own in told) for name in told[0]})
        exact = task.estimates(sums(task, *map(np.concatenate, zip(*sites, strict=True))))
        errors.append([abs(binned[name].value - exact[name].value) for name in exact if "calibration" in name])
    slope, intercept = np.quantile(errors, 0.95, axis=0)
    print(f"3 sites of {rows} test rows: 95% of slopes are within {slope:.3f}, and of intercepts {intercept:.3f}")


if __name__ == "__main__":
    binary = Classification([0, 1], 1, None)
    coverage(binary, outcomes)
    coverage(Regression(0, 1), amounts)
    for rows in (30, 100):
        error_of_bins(binary, rows)
