"""Tables for the statistics, each with a column `site`, and running an analysis on one."""

import os
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd

import fedsim

NO_FLOOR = {"min_count": 1}
_RUNS = count()


def heart():
    """Four hospitals, with their gaps."""
    names = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak", "slope", "ca"]
    folder = Path(os.environ["FEDSIM_DATA"], "heart_disease")
    table = pd.concat(
        pd.read_csv(folder / f"processed.{site}.data", names=[*names, "thal", "num"], na_values="?").assign(site=site)
        for site in ("cleveland", "hungarian", "switzerland", "va")
    )
    table["cp"] = table["cp"].map({1: "typical", 2: "atypical", 3: "other pain", 4: "none felt"})
    table["disease"] = (table["num"] > 0).astype(int)
    columns = ["site", "age", "sex", "cp", "trestbps", "thalach", "exang", "oldpeak", "disease"]
    return table[columns].reset_index(drop=True)


def lung():
    table = pd.read_csv(Path(os.environ["FEDSIM_DATA"], "lung", "lung.csv")).dropna(subset="inst")
    table["site"] = [f"inst{number:02.0f}" for number in table["inst"]]
    return table[["site", "time", "status", "age", "sex", "ph.ecog", "wt.loss"]].reset_index(drop=True)


def patients(rows=240, seed=0):
    """Three sites, with an outcome of each kind: `sick`, `visits` over `years`, `cost`, and `died` at `day`."""
    rng = np.random.default_rng(seed)
    site, arm = rng.choice(3, rows, p=[0.5, 0.3, 0.2]), rng.choice(["control", "high", "low"], rows)
    age, years = rng.integers(30, 85, rows), rng.uniform(0.5, 3, rows).round(2)
    dose = (rng.gamma(4, 50, rows) + 30 * site).round(1)
    linear = 0.03 * (age - 55) - 0.004 * (dose - 200) - 0.7 * (arm == "high") + 0.4 * site
    death, lost = rng.exponential(300 * np.exp(-linear)), rng.uniform(20, 700, rows)
    return pd.DataFrame(
        {
            "site": np.array(["east", "north", "west"])[site],
            "age": age,
            "arm": arm,
            "dose": np.where(rng.random(rows) < 0.06, np.nan, dose),
            "years": years,
            "sick": (rng.logistic(linear) > 0).astype(int),
            "visits": rng.poisson(years * np.exp(linear)),
            "cost": (4000 + 900 * (linear + rng.normal(size=rows))).round(2),
            "day": np.ceil(np.minimum(death, lost) / 7) * 7,
            "died": (death < lost).astype(int),
        }
    )


def with_only(table, *columns):
    return table[["site", "age", "arm", "dose", *columns]].copy()


def redealt(table, sites, seed=0):
    """The same rows at other sites, of very unequal sizes."""
    rng = np.random.default_rng(seed)
    return table.assign(site=[f"s{each}" for each in rng.choice(sites, len(table), p=rng.dirichlet([1] * sites))])


def scenario_of(table, strategy, privacy=NO_FLOOR, **data):
    table.to_csv(source := f"table-{next(_RUNS)}.csv", index=False)
    return {
        "data": {"source": source, "sites_differ": True} | data,
        "partition": {"name": "site", "column": "site"},
        "strategy": strategy,
        "privacy": privacy,
    }


def analyse(table, strategy, privacy=NO_FLOOR, **data):
    return fedsim.run(scenario_of(table, strategy, privacy, **data), f"run-{next(_RUNS)}")


def written(run, name):
    return pd.read_csv(run.path / name)


def said(run):
    return " ".join(exhibit["text"] for exhibit in run.details["exhibits"] if exhibit["form"] == "note")
