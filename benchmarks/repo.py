"""RePO against DPO at the same divergence from the reference: python benchmarks/repo.py FOLDER

A small model, trained on imdb/ under $FEDSIM_DATA, writes the pairs of papers/repo anew at each seed. Each loss trains
for one epoch, and is scored every four steps. The measure is the held-out score where its divergence first reaches 10
nats a sample, by linear interpolation. Each loss takes the best of three scales on the development seeds, among
those that go on to 20 nats there: one that levels off near 10 would fall short of it at other seeds.

    shown                   the 95% interval of RePO minus DPO lies above 0
    refuted at this size    it lies below a tenth of what DPO gains over the untrained model
    not settled             otherwise, or if either loss falls short of 10 nats at some seed

RePO_det and the other divergences do not enter the verdict. All responses have 16 tokens, so normalised DPO is DPO with
another beta, and has no arm. Runs that FOLDER holds are not repeated.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from seed_interval import Interval
from small_language_model import small_language_model

import fedsim

DEVELOPMENT_SEEDS, SEEDS = (101, 102), range(11, 19)
LOSSES, SCALES, TOKENS = ("dpo", "repo", "repo-det"), (0.5, 2.0, 8.0), 16
MATCHED, DIVERGENCES = 10, (5, 10, 20)
SETTINGS = {
    "rounds": 8,
    "train": {"lr": 1e-3, "steps": 4, "micro_batch": 256},
    "model.lora.targets": "all",
    "client.samples": 256,
    "evaluate.every": 1,
    "runtime.threads": 1,
}


def history(folder: Path, name: str, seed: int, changes: dict[str, Any]) -> pd.DataFrame:
    model = small_language_model(folder / "model")
    own = {"seed": seed, "model.path": model, "data.options": {"writer": model, "tokens": TOKENS, "draw": seed}}
    out = folder / "repo" / f"{name}-seed{seed}"
    return fedsim.run("papers/repo", out, resume=True, overrides=SETTINGS | own | changes, report=False).history


def score_at(divergence: float, divergences: list[float], scores: list[float]) -> float:
    """Where a curve first reaches the divergence. NaN if it never does."""
    after = next((index for index, value in enumerate(divergences) if value >= divergence), None)
    if after is None:
        return np.nan
    return float(np.interp(divergence, divergences[after - 1 : after + 1], scores[after - 1 : after + 1]))


def matched(folder: Path, loss: str, scale: float, seed: int) -> dict[int, float]:
    """The score at each divergence. At 0 it is the untrained model's."""
    start = history(folder, "untrained", seed, {"rounds": 1, "train": {"lr": 0, "steps": 1, "micro_batch": 256}})
    # DPO sums over the tokens where RePO averages.
    changes = {"client.loss": loss, "client.scale": scale / TOKENS if loss == "dpo" else scale}
    rounds = history(folder, f"{loss}-{scale}", seed, changes)
    curve = [0.0, *rounds["kl"]], [*start["reward"], *rounds["reward"]]
    return {0: curve[1][0]} | {divergence: score_at(divergence, *curve) for divergence in DIVERGENCES}


def tuned_scale(folder: Path, loss: str) -> float:
    found = {}
    for scale in SCALES:
        table = pd.DataFrame(matched(folder, loss, scale, seed) for seed in DEVELOPMENT_SEEDS)
        found[scale] = table[MATCHED].mean() if table.notna().all(axis=None) else np.nan
    print(f"{loss} on the development seeds:", *(f"{score:.3f} at scale {scale}" for scale, score in found.items()))
    return float(pd.Series(found).idxmax())


def main(folder: Path) -> None:
    scales = {loss: tuned_scale(folder, loss) for loss in LOSSES}
    scores = {loss: pd.DataFrame(matched(folder, loss, scales[loss], seed) for seed in SEEDS) for loss in LOSSES}
    print("Untrained:", Interval.of(scores["dpo"][0]))
    for divergence in DIVERGENCES:
        for loss, table in scores.items():
            own, gaps = table[divergence], table[divergence] - scores["dpo"][divergence]
            print(f"{divergence} nats, {loss}, {own.count()} seeds: {Interval.of(own)}, minus DPO {Interval.of(gaps)}")
    gaps = scores["repo"][MATCHED] - scores["dpo"][MATCHED]
    gap, worth_having = Interval.of(gaps), (scores["dpo"][MATCHED] - scores["dpo"][0]).mean() / 10
    verdict = "shown" if gap.low > 0 else "refuted at this size" if gap.high < worth_having else "not settled"
    print(f"A tenth of DPO's gain is {worth_having:.3f}. Verdict:", "not settled" if gaps.isna().any() else verdict)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
