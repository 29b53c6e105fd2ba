"""Seconds per round of the LoRA methods beside a plain peft loop of FedAvg over the same clients.

    python benchmarks/lora_speed.py [--repeats 3]

MiniLM with rank 4 on trec: 8 clients of 64 questions, AdamW, one epoch. The loop has its batches tokenised and padded
beforehand, and holds one peft model. The contestants take turns. Exits 1 on a missed target.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification

from fedsim.data.tokens import PADDING
from fedsim.engine.build import build_federation
from fedsim.engine.observer import Observer
from fedsim.engine.run import run_document
from fedsim.scenario.document import read_document

MODEL, CLIENTS, ROWS, ROUNDS, LR = "sentence-transformers/all-MiniLM-L6-v2", 8, 64, 3, 3e-3
# These clients are alike. Without the test they are split anyway, so the rounds mix two experts.
SPLIT = {"name": "fedtreelora", "warmup": 1, "distance": "centred", "alpha": 1}
METHODS = {"fedavg-lora": "fedavg-lora", "fedtreelora": SPLIT}
TARGETS = {("fedavg-lora", 4): 1.3, ("fedtreelora", 4): 1.0, ("fedtreelora", 16): 1.0}


def questions() -> Any:
    import pandas as pd

    dataset = build_federation(read_document({"data": "trec"})).partition.dataset
    texts, labels = next(iter(dataset.texts.values())), dataset.train.y.tolist()
    return pd.DataFrame({"text": texts, "label": [f"kind {label}" for label in labels]}).head(CLIENTS * ROWS)


def scenario(table: Any, strategy: Any, batch: int) -> dict[str, Any]:
    return {
        "rounds": ROUNDS + 1,
        "data": {"source": table, "text": ["text"], "label": "label", "test": 0},
        "partition": {"name": "iid", "clients": CLIENTS},
        "model": {"name": "pretrained", "path": MODEL, "lora": {"rank": 4}, "head": "frozen"},
        "train": {"optimizer": "adamw", "lr": LR, "batch_size": batch},
        "strategy": strategy,
        "evaluate": {"every": 0},
    }


def time_fedsim(table: Any, strategy: Any, batch: int) -> float:
    """The first round, which is FedTreeLoRA's warm-up, is left out."""
    seconds = []

    class Timer(Observer):
        def round_ended(self, record: dict[str, Any]) -> None:
            seconds.append(record["seconds"])

    with tempfile.TemporaryDirectory() as folder:
        run_document(read_document(scenario(table, strategy, batch)), Path(folder), False, Timer())
    return float(statistics.median(seconds[1:]))


def time_peft(table: Any, batch: int) -> float:
    partition = build_federation(read_document(scenario(table, "fedavg-lora", batch))).partition
    clients = []
    for name in partition.clients:
        rows = partition.data_of(name, 1).train
        clients.append([])
        for x, labels in zip(rows.x.split(batch), rows.y.split(batch), strict=True):
            ids = x[:, 0, : (x[:, 0] != PADDING).sum(dim=1).max()].long()
            clients[-1].append({"input_ids": ids.clamp(min=0), "attention_mask": ids != PADDING, "labels": labels})
    base = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(partition.dataset.classes))
    config = LoraConfig(r=4, lora_alpha=16, lora_dropout=0.05, target_modules=["query", "value"])
    model = get_peft_model(base, config).train()
    adapter = [tensor for tensor in model.parameters() if tensor.requires_grad]
    shared, ticks = [tensor.detach().clone() for tensor in adapter], []
    for _ in range(ROUNDS + 1):
        total = [torch.zeros_like(tensor) for tensor in shared]
        for batches in clients:
            for tensor, start in zip(adapter, shared, strict=True):
                tensor.data.copy_(start)
            optimizer = torch.optim.AdamW(adapter, LR)
            for inputs in batches:
                optimizer.zero_grad()
                model(**inputs).loss.backward()
                optimizer.step()
            for summed, tensor in zip(total, adapter, strict=True):
                summed += tensor.data
        shared = [summed / len(clients) for summed in total]
        ticks.append(time.perf_counter())
    return float(statistics.median(np.diff(ticks)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, table, is_met = parser.parse_args().repeats, questions(), True
    print("| Batch | Method | Seconds per round | The peft loop's | Speed-up |\n|---|---|---|---|---|")
    for batch in (4, 16):
        turns = [
            {"peft": time_peft(table, batch)} | {name: time_fedsim(table, own, batch) for name, own in METHODS.items()}
            for _ in range(repeats)
        ]
        seconds = {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}
        for name in METHODS:
            ratio = seconds["peft"] / seconds[name]
            is_met &= ratio >= TARGETS.get((name, batch), 0)
            print(f"| {batch} | {name} | {seconds[name]:.2f} | {seconds['peft']:.2f} | {ratio:.2f} |", flush=True)
    sys.exit(None if is_met else "A target was missed.")


if __name__ == "__main__":
    main()
