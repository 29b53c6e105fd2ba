"""A table for boosted trees, and two ways to predict from a run."""

import json

import numpy as np
import pandas as pd
import torch
import xgboost

import fedsim

LABELS = {"binary": "sick", "classes": "grade", "regression": "cost", "survival": "died"}
INPUTS = "age", "dose", "blood", "seen"


def patients(rows=400, seed=0):
    """Numbers with gaps that tell, a date, and categories of which one is only at the hospital "north"."""
    rng = np.random.default_rng(seed)
    age, dose = rng.integers(20, 80, rows), rng.normal(0, 1, rows).round(1)
    hospital = rng.choice(["north", "south", "east"], rows, p=[0.5, 0.3, 0.2])
    blood = np.where((hospital == "north") & (rng.random(rows) < 0.3), "früh", rng.choice(["a", "b", "ab", "o"], rows))
    is_gap = rng.random(rows) < 0.2
    score = (age - 50) / 15 + np.where(is_gap, 1.5, dose) + 2 * np.isin(blood, ["b", "früh"]) - 1
    noisy = score + rng.normal(0, 0.7, rows)
    death, lost = rng.exponential(300 * np.exp(-score / 2)), rng.uniform(20, 700, rows)
    columns = {
        "hospital": hospital,
        "age": age,
        "dose": np.where(is_gap, np.nan, dose),
        "blood": np.where(rng.random(rows) < 0.1, None, blood),
        "seen": (np.datetime64("2021-01-13") + rng.integers(0, 200, rows)).astype(str),
        "sick": np.where(noisy > 0, "yes", "no"),
        "grade": np.array(["high", "low", "mid"])[np.digitize(noisy, [-1, 1])],
        "cost": (1000 + 300 * noisy).round(2),
        "days": np.minimum(death, lost),
        "died": (death < lost).astype(int),
    }
    return pd.DataFrame(columns)


def scenario(task="binary", table=None, inputs=INPUTS, **options):
    table = patients() if table is None else table
    outcome = {"label": LABELS[task]} | ({"time": "days"} if task == "survival" else {})
    return {
        "data": {"source": table[["hospital", *inputs, *outcome.values()]], "test": 0} | outcome,
        "partition": {"name": "site", "column": "hospital"},
        "strategy": {"name": "boosted-trees", "depth": 3, "min_leaf": 10} | options,
        "rounds": 4,
    }


def predicted(run, table):
    """The numbers that `fedsim predict` gives, in the form that XGBoost gives them."""
    columns, preparation = fedsim.predict(run, table), run.preparation
    if len(preparation.classes) > 2:
        return columns[[f"p_{label}" for label in preparation.classes]].to_numpy()
    if preparation.classes:
        return columns[f"p_{preparation.positive_label}"].to_numpy()
    return np.exp(columns["risk"].to_numpy()) if preparation.follow_up else columns["prediction"].to_numpy()


def by_xgboost(run, table, unknown=np.nan):
    """From nothing but the file."""
    booster = xgboost.Booster(model_file=run.path / "model.json")
    inputs = table[booster.feature_names].copy()
    for name, categories in json.loads(booster.attr("categories")).items():
        codes = inputs[name].map({category: code for code, category in enumerate(categories)})
        inputs[name] = codes.astype(float).mask(codes.isna() & inputs[name].notna(), unknown)
    if "seen" in inputs:
        inputs["seen"] = (pd.to_datetime(inputs["seen"]) - pd.Timestamp(0)).dt.days
    return booster.inplace_predict(inputs.to_numpy(float))


def leaves_of(run):
    weights = run.weights
    return weights["rows"][weights["left"] == torch.arange(len(weights["left"]))]
