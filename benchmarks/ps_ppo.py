"""PS-PPO on a reward that only the last tokens earn: python benchmarks/ps_ppo.py FOLDER

A small model, trained on imdb/ under $FEDSIM_DATA, is paid for a comma in the last 8 of 64 tokens. Each arm takes 40
steps of 4 prompts and 8 rollouts, at the best of three learning rates on a development seed. The budget is 16
tokens. The measure is the final reward of 256 samples on held-out prompts.

    shown                   the 95% interval of PS-PPO minus full length lies above -0.05,
                            and that of PS-PPO minus the fixed prefix above 0
    refuted at this size    either interval lies wholly on the other side
    not settled             otherwise

The mean reward during training shows how fast an arm learns, and does not enter the verdict. Runs that FOLDER holds are
not repeated.
"""

import sys
from pathlib import Path
from typing import Any

import pandas as pd
from seed_interval import Interval, verdict
from small_language_model import small_language_model

import fedsim

DEVELOPMENT_SEED, SEEDS = 101, range(1, 7)
LAWS, RATES = {"full": "full", "ps-ppo": "optimal", "fixed": "fixed"}, (3e-3, 1e-2, 3e-2)
TOLERATED = 0.05
SETTINGS = {
    "rounds": 1,
    "data.options.train": 128,
    "train.steps": 40,
    "train.batch_size": 4,
    "train.micro_batch": 256,
    "client.reward": f"{Path(__file__).resolve()}:late_comma",
    "client.refresh": 2,
    "client.sample_tokens": 64,
    "client.measure_saving": False,
    "runtime.threads": 1,
}


def late_comma(completions: list[str]) -> list[bool]:
    """The demo's reward of this name, in the tokens of the small model, which are set apart by spaces."""
    return ["," in text.split()[-8:] for text in completions]


def measured(folder: Path, name: str, seed: int, changes: dict[str, Any]) -> dict[str, float]:
    own = {"seed": seed, "model.path": small_language_model(folder / "model")}
    out = folder / "ps-ppo" / f"{name}-seed{seed}"
    run = fedsim.run("papers/ps-ppo", out, resume=True, overrides=SETTINGS | own | changes, report=False)
    found = {"reward": run.metrics["reward"], "in_training": -run.history["train_loss"].mean()}
    costs = ("token_share", "seconds_per_group", "activation_mb")
    return found | {"distinct_words": run.metrics["distinct_words"]} | dict(run.clients[list(costs)].iloc[0])


def trained(folder: Path, arm: str, rate: float, seed: int) -> dict[str, float]:
    return measured(folder, f"{arm}-{rate}", seed, {"client.law": LAWS[arm], "train.lr": rate})


def tuned_rate(folder: Path, arm: str) -> float:
    """Of rates that end level, the one that learns fastest."""
    table = pd.DataFrame([trained(folder, arm, rate, DEVELOPMENT_SEED) for rate in RATES], RATES)
    print(f"{arm} on the development seed", table.round(3).to_string(), sep="\n")
    return float(table.sort_values(["reward", "in_training"]).index[-1])


def main(folder: Path) -> None:
    print("Untrained:", measured(folder, "untrained", 0, {"train.lr": 0, "train.steps": 1}))
    rates = {arm: tuned_rate(folder, arm) for arm in LAWS}
    tables = {arm: pd.DataFrame([trained(folder, arm, rates[arm], seed) for seed in SEEDS], SEEDS) for arm in LAWS}
    for arm, table in tables.items():
        print(f"{arm} at the rate {rates[arm]}", table.round(3).to_string(), sep="\n")
        print(*(f"{name} {Interval.of(values)}" for name, values in table.items()), sep="\n")
    gaps = {other: tables["ps-ppo"] - tables[other] for other in ("full", "fixed")}
    for other, gap in gaps.items():
        print(f"ps-ppo minus {other}: {Interval.of(gap['reward'])}, and in training {Interval.of(gap['in_training'])}")
    leads = [Interval.of(gaps["full"]["reward"] + TOLERATED), Interval.of(gaps["fixed"]["reward"])]
    print("Verdict:", verdict(*leads))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
