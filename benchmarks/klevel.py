"""The figures of docs/klevel.md and docs/topologies.md. Exits 1 if `speed` is over its limit.

python benchmarks/klevel.py [speed] [chain] [noise] [maml] [portfolio] [graphs]

`portfolio` needs FEDSIM_DATA to hold returns/industry10_daily.csv.gz and returns/sp500_20_daily.csv.gz.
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
RETURNS = Path(os.environ.get("FEDSIM_DATA", "."), "returns").resolve()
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


def noise() -> None:
    row("variant", "a", "error over the last 500 rounds", "evaluations")
    for variant, a in (("dsgd", 1.0), ("gt", 1.0), ("vr", 0.1), ("vr", 0.003)):
        overrides = {"strategy.problem.noise": 0.5, "strategy.variant": variant, "strategy.a": a, "evaluate.every": 0}
        metrics, history = run(CHAIN, overrides)
        row(variant, a, history["relative_error"][-500:].mean(), int(metrics["gradient_evaluations"]))


def maml() -> None:
    row("variant", "query loss", "test rmse", "evaluations")
    for variant in ("vr", "plugin", "frozen"):
        metrics, _ = run("papers/klevel-maml", {"strategy.variant": variant, "evaluate.every": 0})
        row(variant, metrics["objective"], metrics["rmse"], int(metrics["gradient_evaluations"]))


def pooled_objectives(source: Path) -> tuple[float, float]:
    """Of equal shares and of the best shares, on all the nodes' training rows."""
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
        source = RETURNS / f"{name}_daily.csv.gz"
        arms = ({"data.source": source, "strategy.variant": variant} for variant in ("vr", "plugin"))
        found = [run("papers/klevel-portfolio", arm | {"evaluate.every": 0})[0]["objective"] for arm in arms]
        row(name, *(f"{to_percent * value:.4f}" for value in (*pooled_objectives(source), *found)))


def graphs() -> None:
    shared = {"rounds": 50, "clients_per_round": 50, "evaluate.every": 0}
    row("strategy", "topology", "spectral gap", "consensus error", "accuracy", "own models", "MB a round")
    arms = [(strategy, shape) for shape in ("ring", "torus") for strategy in ("dsgd", "gradient-tracking")]
    for strategy, shape in [*arms, ("fedavg", None)]:
        metrics, history = run("noniid", shared | {"strategy": strategy, "topology": shape})
        figures = (metrics.get(name, "") for name in ("spectral_gap", "consensus_error", "accuracy", "row_accuracy"))
        traffic = history["bytes_up"] if shape else history["bytes_up"] + history["bytes_down"]
        row(strategy, shape or "", *figures, traffic.mean() / 1e6)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (chain, noise, maml, portfolio, graphs, speed)}
    for name in sys.argv[1:] or [name for name in parts if name != "portfolio" or RETURNS.is_dir()]:
        print(f"\n{name}")
        parts[name]()
