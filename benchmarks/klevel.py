"""The results of docs/klevel.md and docs/topologies.md. Exits 1 if `speed` is over its limit.

python benchmarks/klevel.py [speed] [chain] [credit] [wine] [maml] [portfolio] [graphs]

`portfolio` needs FEDSIM_DATA to hold returns/industry10_daily.csv.gz and returns/sp500_20_daily.csv.gz, and `credit`
and `wine` the files in TABLES. benchmarks/klevel_variance.py compares the variants under noise.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize

import fedsim
from fedsim.engine.build import build_federation
from fedsim.scenario.document import read_document

CHAIN = "papers/klevel-quadratic"
DATA = Path(os.environ.get("FEDSIM_DATA", ".")).resolve()
TABLES = {
    "credit": ("german_credit/german.csv", "credit_risk"),
    "wine": ("wine_quality/winequality-red.csv", "alcohol"),
}
SECONDS_AT_MOST = 20


def run(scenario: str, overrides: dict[str, Any]) -> tuple[dict[str, Any], pd.DataFrame]:
    with tempfile.TemporaryDirectory() as folder:
        finished = fedsim.run(scenario, folder, overrides=overrides, report=False)
        return finished.metrics, finished.history


def row(*cells: Any) -> None:
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def speed() -> None:
    """A whole run with its folder, once the libraries are loaded."""
    run(CHAIN, {"rounds": 2})
    row("rounds", "batched", "seconds", "of CPU", "error")
    spent = {}
    for rounds, is_batched in ((2000, True), (200, False)):
        started, used = time.perf_counter(), time.process_time()
        metrics, _ = run(CHAIN, {"rounds": rounds, "runtime.vectorize": is_batched})
        spent[is_batched] = time.perf_counter() - started
        row(rounds, is_batched, spent[is_batched], time.process_time() - used, metrics["relative_error"])
    if spent[True] > SECONDS_AT_MOST:
        sys.exit(f"2,000 rounds took over {SECONDS_AT_MOST} s.")


def chain_error(levels: int, scope: str, lower_lr: float, variant: str) -> float:
    options = {"problem.levels": levels, "scope": scope, "lr_y": lower_lr, "lr_z": lower_lr, "variant": variant}
    return run(CHAIN, {f"strategy.{name}": value for name, value in options.items()})[0]["relative_error"]


def chain() -> None:
    row("K", "scope", "lr_y and lr_z", "variant", "error")
    cases = [(levels, "global", 0.1, variant) for levels in (2, 3) for variant in ("vr", "dsgd")]
    cases += [(levels, scope, lr, "vr") for levels, scope in ((3, "local"), (5, "global")) for lr in (0.1, 0.3)]
    for case in cases:
        row(*case, chain_error(*case))


def six_sites(table: str, seed: int, is_flipped: bool) -> pd.DataFrame:
    """clients.csv for a file whose rows are split at random over six sites. A flipped site 0 has mirrored labels."""
    source, label = TABLES[table]
    rows = pd.read_csv(DATA / source, sep=None, engine="python")
    rows["site"] = np.random.default_rng(seed).permutation(len(rows)) % 6
    middle = 1.5 if table == "credit" else rows[label].mean()
    rows[label] = rows[label].mask(is_flipped & (rows["site"] == 0), (2 * middle - rows[label]).round(1))
    with tempfile.TemporaryDirectory() as folder:
        rows.to_csv(file := Path(folder, "rows.csv"), index=False)
        scenario = {"data": {"source": file, "label": label}, "partition": {"name": "site", "column": "site"}}
        scenario |= {"strategy": "klevel", "seed": seed, "evaluate": {"every": 0}}  # evaluations change no weight
        return fedsim.run(scenario, Path(folder, "out"), report=False).clients.set_index("client")


def naming(table: str, seeds: range) -> None:
    """At the defaults, with all sites sound and with one flipped. No seed from 1000 on was used in development."""
    row("sites", "runs", "name a sound site", "name site 0", "least sound weight / median", "covered", "weight of 0")
    for is_flipped in (False, True):
        runs = [six_sites(table, seed, is_flipped) for seed in seeds]
        first, sound = pd.DataFrame([run.loc["0"] for run in runs]), [run[int(is_flipped) :] for run in runs]
        least = min(run["weight"].min() / run["weight"].median() for run in sound)
        # Sound sites are alike, so each one's interval should hold their mean weight.
        covered = np.mean([run.eval("weight_low <= weight.mean() <= weight_high") for run in sound])
        named = sum(run["named"].any() for run in sound), int(first["named"].sum())
        weights = "{:.2f} ({:.2f} to {:.2f})".format(*first["weight"].agg(["median", "min", "max"]))
        row("one flipped" if is_flipped else "all sound", len(runs), *named, least, covered, weights)


def credit() -> None:
    naming("credit", range(1000, 1020))


def wine() -> None:
    naming("wine", range(1000, 1005))


def maml() -> None:
    row("variant", "query loss", "test rmse", "evaluations")
    for variant in ("vr", "plugin", "frozen"):
        metrics, _ = run("papers/klevel-maml", {"strategy.variant": variant, "evaluate.every": 0})
        row(variant, metrics["objective"], metrics["rmse"], int(metrics["gradient_evaluations"]))


def pooled_objectives(source: Path) -> tuple[float, float]:
    """The objective of equal shares and of the best shares, on all the nodes' training rows."""
    data = build_federation(read_document("papers/klevel-portfolio", {"data.source": source})).partition.dataset
    returns = data.train.x[:, [feature.kind == "numeric" for feature in data.preparation.features]].double().numpy()
    count, unit = returns.shape[1], returns.std()

    def trade_off(shares: np.ndarray) -> float:
        earned = returns @ shares / unit
        return earned.std() - earned.mean()

    equal, whole = np.full(count, 1 / count), {"type": "eq", "fun": lambda shares: shares.sum() - 1}
    return unit * trade_off(equal), unit * minimize(trade_off, equal, bounds=[(0, 1)] * count, constraints=whole).fun


def portfolio() -> None:
    row("returns, in percent", "equal shares", "pooled optimum", "vr", "plugin")
    for name, to_percent in (("industry10", 1), ("sp500_20", 100)):
        source = DATA / f"returns/{name}_daily.csv.gz"
        arms = ({"data.source": source, "strategy.variant": variant} for variant in ("vr", "plugin"))
        found = [run("papers/klevel-portfolio", arm | {"evaluate.every": 0})[0]["objective"] for arm in arms]
        row(name, *(f"{to_percent * value:.4f}" for value in (*pooled_objectives(source), *found)))


def graphs() -> None:
    shared = {"rounds": 50, "clients_per_round": 50, "evaluate.every": 0}
    row("strategy", "topology", "spectral gap", "consensus error", "accuracy", "own models", "MB a round")
    arms = [(strategy, shape) for shape in ("ring", "torus") for strategy in ("dsgd", "gradient-tracking")]
    for strategy, shape in [*arms, ("fedavg", None)]:
        metrics, history = run("noniid", shared | {"strategy": strategy, "topology": shape})
        values = (metrics.get(name, "") for name in ("spectral_gap", "consensus_error", "accuracy", "row_accuracy"))
        traffic = history["bytes_up"] if shape else history["bytes_up"] + history["bytes_down"]
        row(strategy, shape or "", *values, traffic.mean() / 1e6)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (chain, credit, wine, maml, portfolio, graphs, speed)}
    files = {"portfolio": "returns"} | {name: source for name, (source, _) in TABLES.items()}
    for name in sys.argv[1:] or [name for name in parts if (DATA / files.get(name, "")).exists()]:
        print(f"\n{name}")
        parts[name]()
