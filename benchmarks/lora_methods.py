"""FedTreeLoRA and its baselines on real text: python benchmarks/lora_methods.py trec|flan [FOLDER]

It needs trec/ and flan/ under $FEDSIM_DATA. Runs that FOLDER already holds are not repeated.
"""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fedsim

DATA = Path(os.environ["FEDSIM_DATA"])
SEEDS = 0, 1, 2
MINILM = {
    "name": "pretrained",
    "path": "sentence-transformers/all-MiniLM-L6-v2",
    "max_tokens": 24,
    "lora": {"rank": 4},
    "head": "frozen",
}


def run(folder: Path, name: str, scenario: dict[str, Any], seed: int, **changes: Any) -> fedsim.Run:
    fixed = {"seed": seed, "evaluate": {"every": 0}, "runtime": {"threads": 1}}
    return fedsim.run(scenario | fixed | changes, folder / f"{name}-{seed}", resume=True, report=False)


def methods(warmup: int) -> dict[str, Any]:
    warming = {name: {"name": name, "warmup": warmup} for name in ("fedlease", "fedtreelora")}
    warming["centred"] = warming["fedtreelora"] | {"distance": "centred", "alpha": 1}
    return {name: name for name in ("fedavg-lora", "local", "fedsa", "feddpa", "fedalt")} | warming


def row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{100 * cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )


def table(folder: Path, scenario: dict[str, Any], warmup: int, seeds: tuple[int, ...], metric: str) -> list[fedsim.Run]:
    row("method", *(f"seed {seed}" for seed in seeds), "mean", "worst client", "MB sent")
    for name, strategy in methods(warmup).items():
        runs = [run(folder, name, scenario, seed, strategy=strategy) for seed in seeds]
        sent = np.mean([one.history[["bytes_up", "bytes_down"]].to_numpy().sum() for one in runs]) / 1e6
        for label, column in {name: metric, "fine-tuned": f"finetuned_{metric}"}.items():
            if column in runs[0].clients:
                means = [one.clients[column].mean() for one in runs]
                row(label, *means, np.mean(means), np.mean([one.clients[column].min() for one in runs]), f"{sent:.1f}")
    return runs


def trec(folder: Path) -> None:
    """400 of the training questions over 8 clients at Dirichlet 0.5. The 500 test questions are split alike."""
    pd.read_csv(DATA / "trec/train.csv").sample(400, random_state=0).to_csv(folder / "trec.csv", index=False)
    scenario = {
        "data": {"source": str(folder / "trec.csv"), "test": str(DATA / "trec/test.csv"), "drop": ["fine_label"]},
        "partition": {"name": "dirichlet", "clients": 8, "alpha": 0.5},
        "model": MINILM,
        "train": {"optimizer": "adamw", "lr": 3e-3, "batch_size": 8},
        "rounds": 8,
    }
    table(folder, scenario, 3, SEEDS, "accuracy")
    rates = [majority_rate(scenario, seed) for seed in SEEDS]
    row("each client's most common label", *rates, np.mean(rates), "", "")


def majority_rate(scenario: dict[str, Any], seed: int) -> float:
    from fedsim.engine.build import build_federation
    from fedsim.scenario.document import read_document

    partition = build_federation(read_document(scenario | {"seed": seed})).partition
    views = [partition.data_of(client, 0) for client in partition.clients]
    return float(np.mean([(data.test.y == data.train.y.mode().values).double().mean() for data in views if data.test]))


def flan(folder: Path) -> None:
    """Four clients, two for each of two of FLAN's tasks, with 16 training and 16 test rows each."""
    rows = pd.read_json(DATA / "flan/dataset1_train.jsonl.gz", lines=True)
    rows = rows[
        rows["task"].isin(["trec", "fix_punct"]) & (rows["instruction"].str.len() + rows["output"].str.len() < 220)
    ]
    rows = rows.groupby("task").sample(64, random_state=0)
    rows["client"] = rows["task"] + np.resize(["-a", "-b"], len(rows))
    rows[["client", "instruction", "output"]].to_json(folder / "flan.jsonl", orient="records", lines=True)
    scenario = {
        "data": {"source": str(folder / "flan.jsonl"), "test": 0.5},
        "partition": {"name": "site", "column": "client"},
        "model": {"name": "pretrained", "path": "HuggingFaceTB/SmolLM2-135M", "max_tokens": 96},
        "train": {"optimizer": "adamw", "lr": 3e-3, "batch_size": 4},
        "rounds": 3,
    }
    table(folder, scenario, 1, (0,), "rouge1")
    untrained = run(folder, "untrained", scenario, 0, rounds=1, train={"lr": 0, "steps": 1, "batch_size": 4})
    row("no training", *[untrained.clients["rouge1"].mean()] * 2, untrained.clients["rouge1"].min(), "")


if __name__ == "__main__":
    experiment = {"trec": trec, "flan": flan}[sys.argv[1]]
    out = Path(sys.argv[2] if len(sys.argv) > 2 else f"runs/lora-{sys.argv[1]}").resolve()
    out.mkdir(parents=True, exist_ok=True)
    experiment(out)
