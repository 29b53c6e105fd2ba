"""What many tests share."""

import csv
import os
import re
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedsim
from fedsim.core.round import Op, Request
from fedsim.engine.build import build_federation
from fedsim.scenario.document import read_document

ROOT = Path(__file__).resolve().parent.parent
COMMAND = [sys.executable, "-m", "fedsim"]
TINY = {
    "seed": 0,
    "rounds": 3,
    "data": "digits",
    "partition": {"clients": 4},
    "model": "linear",
    "train": {"batch_size": 100},
}
RECIPE = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01, "clip_norm": 0.5, "label_smoothing": 0.1}
HOSTILE = ["<script>alert(1)</script>", "=1+1", "$x_1$", "50% & more", "../../x"]


def run_of(scenario, out=None, resume=False, **overrides):
    """A dict merges into its block."""
    return fedsim.run(scenario, out, resume=resume, overrides=overrides)


def refusal_of(scenario, **overrides):
    """The message with which a scenario is refused."""
    with pytest.raises(fedsim.InputError) as caught:
        federation_of(scenario, **overrides)
    return str(caught.value)


run, refusal = partial(run_of, TINY), partial(refusal_of, TINY)


def compare(arms, out="out", *, resume=False, shard=None, seeds=(0, 1), overrides=(), **block):
    """A tiny comparison on digits. Other keywords go in its `compare` block."""
    scenario = TINY | {"compare": {"arms": arms, "seeds": seeds} | block}
    return fedsim.compare(scenario, out, resume=resume, shard=shard, overrides=overrides)


def build(**overrides):
    return federation_of(TINY, **overrides)


def sites(*sizes, shape=(5,), classes=3, seed=0):
    """Overrides for clients "0", "1", ... with these numbers of random training rows, and no test rows."""
    rng, rows = np.random.default_rng(seed), sum(sizes)
    np.savez("sites.npz", x=rng.normal(size=(rows, *shape)), y=rng.permutation(np.arange(rows) % classes))
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return {"data": {"source": "sites.npz", "test": 0}, "partition": lambda labels: owners}


def updates_of(round, expected, replies):
    """`Updates` from replies given by client, each of which was sent the round's weights."""
    request = Request(Op.TRAIN, round, {client: {"weights": round.weights} for client in replies}, expected)
    return fedsim.Updates(request, request.aggregate(replies))


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


def command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def unbinned(metrics):
    """Without the pooled AUCs and the calibration, which a deployment estimates from histograms."""
    is_binned = re.compile("(row_)?(validation_)?(pr_)?auc|calibration_(slope|intercept)").fullmatch
    return {name: value for name, value in metrics.items() if not is_binned(name)}


def clients_csv(finished):
    return read_csv(finished.path / "clients.csv")


def contents(folder):
    """Every file under a folder, to show that nothing in it has changed."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != "lock"}


def needs_data(name):
    is_there = Path(os.environ.get("FEDSIM_DATA", "/nowhere"), name).is_dir()
    return pytest.mark.skipif(not is_there, reason=f"set FEDSIM_DATA to a folder that holds {name}/")


def visits(rows=100, seed=0):
    """Four hospitals' visits, with a number, a date, a category and a gap, and an outcome that follows them loosely."""
    rng = np.random.default_rng(seed)
    age, smoker = rng.integers(20, 80, rows), rng.choice(["yes", "no", "früher"], rows)
    table = {
        "row_id": np.arange(rows) + 1,
        "hospital": np.resize(["North", "South", "East", "Zürich"], rows),
        "seen": (np.datetime64("2021-01-13") + rng.integers(0, 700, rows)).astype(str),
        "age": age,
        "dose": np.where(np.arange(rows) % 9 == 4, np.nan, rng.uniform(900, 1500, rows).round(2)),
        "smoker": smoker,
        "outcome": np.where(age + 20 * (smoker == "yes") + rng.normal(0, 15, rows) > 55, "sick", "well"),
    }
    return pd.DataFrame(table)


def by_hospital(source, **data):
    """The scenario for a table like `visits`."""
    return {
        "data": {"source": source, "label": "outcome", "drop": ["row_id"]} | data,
        "partition": {"name": "site", "column": "hospital"},
        "model": "linear",
        "rounds": 2,
    }


def federation_of(scenario, **overrides):
    return build_federation(read_document(scenario, overrides))
