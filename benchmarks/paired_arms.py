"""What the benchmarks of COCA, SPARD and MoE routes share: running arms over seeds, and paired intervals."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from seed_interval import Interval

import fedsim


def run_arms(scenario: Any, arms: dict[str, dict[str, Any]], seed: int, folder: Path) -> list[dict[str, Any]]:
    """Each arm's final metrics. An arm is a dict of overrides, and a run that `folder` holds is not repeated."""
    cells = []
    for arm, changes in arms.items():
        start, overrides = time.process_time(), changes | {"seed": seed, "runtime.threads": 1}
        run = fedsim.run(scenario, folder / f"{arm}-{seed}", resume=True, overrides=overrides, report=False)
        cells.append({"arm": arm, "seed": seed} | run.metrics)
        print(f"{arm}, seed {seed}: {time.process_time() - start:.0f} CPU seconds", flush=True)
    return cells


def print_means(cells: pd.DataFrame, metrics: Sequence[str]) -> None:
    """In percent, with the first metric also by seed."""
    means = 100 * cells.groupby("arm", sort=False)[list(metrics)].mean()
    by_seed = 100 * cells.pivot(index="arm", columns="seed", values=metrics[0]).add_prefix("seed ")
    print(means.join(by_seed).round(1).to_string())


def print_differences(cells: pd.DataFrame, metric: str, pairs: Iterable[tuple[str, str]]) -> None:
    """In points, paired by seed."""
    values = 100 * cells.pivot(index="seed", columns="arm", values=metric)
    for arm, baseline in pairs:
        print_interval(f"{metric}, {arm} minus {baseline}", values[arm] - values[baseline])


def print_interval(name: str, samples: Any) -> None:
    mean, low, high = Interval.of(samples)
    print(f"{name}: {mean:+.1f} (95% interval {low:+.1f} to {high:+.1f})")
