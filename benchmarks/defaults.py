"""A default run beside a tuned linear model on the pooled rows.

FEDSIM_DATA=FOLDER python benchmarks/defaults.py

The linear model gets the run's training and validation rows, with the same preprocessing, and its ridge penalty comes
from five-fold cross-validation on them. Both are scored on the run's test rows.
"""

import logging
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss, r2_score, roc_auc_score

import fedsim
from fedsim.engine.build import build_federation
from fedsim.scenario.document import read_document

SEEDS = range(5)


def scenarios(folder: Path) -> dict[str, dict[str, Any]]:
    """Each says how to read its table, and nothing about the model or its training."""
    heart = read_document(Path(__file__).parents[1] / "examples/data/heart_disease.yaml").values["data"]
    wine = {"source": str(folder / "wine_quality/winequality-red.csv"), "label": "quality"}
    return {
        "adult": {"data": "adult"},
        "german_credit": {"data": {"source": str(folder / "german_credit/german.csv"), "label": "credit_risk"}},
        "heart_disease": {"data": heart | {"source": str(folder / "heart_disease")}, "partition": "site"},
        "wine_quality, as classes": {"data": wine},
        "wine_quality, as a number": {"data": wine | {"task": "regression"}},
        "breast cancer": {"data": {"source": load_breast_cancer(as_frame=True).frame, "label": "target"}},
        "diabetes": {"data": "diabetes"},
    }


def pooled_linear(scenario: dict[str, Any]) -> dict[str, float]:
    data = build_federation(read_document(scenario)).partition.dataset
    x, y = (torch.cat([getattr(rows, part) for rows in (data.train, data.validation)]).numpy() for part in "xy")
    test_x, test_y = data.test.x.numpy(), data.test.y.numpy()
    if not data.classes:
        return {"r2": r2_score(test_y, RidgeCV(np.logspace(-3, 4, 15), cv=5).fit(x, y).predict(test_x))}
    model = LogisticRegressionCV(Cs=np.logspace(-3, 2, 11), scoring="neg_log_loss", max_iter=1000).fit(x, y)
    chances = model.predict_proba(test_x)
    aucs = [roc_auc_score(test_y == label, chances[:, label]) for label in np.unique(test_y)]
    return {"auc": float(np.mean(aucs)), "loss": log_loss(test_y, chances, labels=model.classes_)}


def table_line(name: str, scenario: dict[str, Any]) -> str:
    ours, theirs = [], []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            ours.append(fedsim.run(scenario | {"seed": seed}, out=Path(folder, "run"), report=False).metrics)
        theirs.append(pooled_linear(scenario | {"seed": seed}))
    means = {metric: [np.mean([run[metric] for run in runs]) for runs in (ours, theirs)] for metric in theirs[0]}
    cells = [f"{metric} {own:.4f} against {linear:.4f}" for metric, (own, linear) in means.items()]
    cells += [f"{means['loss'][0] / means['loss'][1] - 1:+.1%}"] if "loss" in means else []
    return f"{name:<28}{'   '.join(cells)}"


if __name__ == "__main__":
    logging.getLogger("fedsim").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    for name, scenario in scenarios(Path(os.environ["FEDSIM_DATA"])).items():
        print(table_line(name, scenario), flush=True)
