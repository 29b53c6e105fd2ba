"""FedTreeLoRA's claim, that sharing by layer beats flat clustering, and how well it finds groups.

    python benchmarks/lora_claim.py hierarchy|sst2|groups [FOLDER]

It needs wordnet/ and sst2/ under $FEDSIM_DATA. Runs that FOLDER already holds are not repeated.

The method's defaults come from seeds 100 and up, and SST-2's head and learning rate from seeds 10 to 12, which are not
reported. The partition of the alike clients is chosen with results at the reported seeds in view.
- Arms: `ARMS`, with the same rows, start and steps. No arm is tuned.
- Measure: the mean over clients of the accuracy on their test rows, after the last round. The AUC is a check.
- The claim is shown if the tree beats every flat arm with a paired 95% interval above 0, and refuted at this size if
  against some flat arm the interval lies under 1.2 points, the paper's margin over `fedlease`.
- The default distance is the one with the highest mean adjusted Rand index against the planted groups.
"""

import copy
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, get_args

import numpy as np
import pandas as pd
from lora_methods import MINILM, majority_rate, row, run
from sklearn.metrics import adjusted_rand_score

import fedsim
from fedsim import ClientData, Parts, Reply
from fedsim.clients.adapters import TASK, AdapterClient, RoutedClient
from fedsim.comparison.intervals import mean_and_margin
from fedsim.store.checkpoint import Checkpoint, ServerState
from fedsim.store.folder import CHECKPOINT
from fedsim.strategies.lora import tree

DATA = Path(os.environ["FEDSIM_DATA"])
SEEDS = 10, 11, 12, 13, 14, 15
WARMUP = 5
TREE = {"name": "fedtreelora", "warmup": WARMUP}
ARMS: dict[str, Any] = {
    "tree": TREE,
    "paper": TREE | {"distance": "frobenius", "alpha": 1},
    "fixed_c-1": TREE | {"fixed_c": 1, "distance": "cosine"},  # one group needs no gradients
    **{f"fixed_c-{count}": TREE | {"fixed_c": count} for count in (2, 4)},
    "fedlease": {"name": "fedlease", "warmup": WARMUP},
    "local": "local",
}
# Short texts in small batches, so that 100 steps of warm-up and 100 more take about two minutes on one core.
SHARED = {
    "model": MINILM | {"max_tokens": 12},
    "train": {"optimizer": "adamw", "lr": 3e-3, "batch_size": 4, "steps": 20},
}
# The two halves disagree about four of the eight categories, and the two pairs in a half about two others.
POSITIVE = (
    {"animal", "plant", "food", "person"},
    {"animal", "artifact", "food", "person"},
    {"animal", "plant", "act", "location"},
    {"communication", "plant", "act", "location"},
)
PLANTED = {"alike": [0] * 8, "halves": [0] * 4 + [2] * 4, "hierarchy": [0, 0, 1, 1, 2, 2, 3, 3]}


class WarmedOnce(AdapterClient):
    """The arms have the same warm-up, so the first to run trains it and the others replay it."""

    done: ClassVar[dict[tuple[str, int], tuple[Reply, Parts]]] = {}

    def work_together(
        self, instructions: Sequence[Parts], states: Sequence[Parts], data: Sequence[ClientData]
    ) -> Sequence[Reply]:
        if "warm_to" not in instructions[0][TASK]:
            return super().work_together(instructions, states, data)
        keys = [(own.client, own.round) for own in data]
        if not all(key in self.done for key in keys):
            replies = super().work_together(instructions, states, data)
            self.done.update(zip(keys, copy.deepcopy(list(zip(replies, map(dict, states), strict=True))), strict=True))
        for key, state in zip(keys, states, strict=True):
            state.update(copy.deepcopy(self.done[key][1]))
        return [copy.deepcopy(self.done[key][0]) for key in keys]


class RoutedWarmedOnce(WarmedOnce, RoutedClient):
    pass


def glosses(planted: str, folder: Path, seed: int) -> dict[str, Any]:
    """8 clients of 256 different glosses of at most 9 words, half of them for testing."""
    table = pd.read_csv(DATA / "wordnet/glosses.csv.gz")
    table = table[table["text"].str.split().str.len() <= 9].groupby("category").sample(256, random_state=seed)
    if planted == "alike":  # equally many of each category would make them more alike than chance does
        table = table.sample(frac=1, random_state=seed)
    table["client"] = np.arange(len(table)) % 8
    rules = [POSITIVE[PLANTED[planted][client]] for client in table["client"]]
    table["label"] = [int(category in rule) for category, rule in zip(table["category"], rules, strict=True)]
    table[["client", "text", "label"]].to_csv(path := folder / f"{planted}-{seed}.csv", index=False)
    data = {"source": str(path), "text": ["text"], "test": 0.5}
    return SHARED | {"rounds": 10, "data": data, "partition": {"name": "site", "column": "client"}}


def sst2(folder: Path, seed: int) -> dict[str, Any]:
    """5,000 phrases of at most 8 words over 8 clients at Dirichlet 0.5, a fifth of them for testing.

    With a frozen head every arm learns little but each client's most common label, so here the head trains.
    """
    table = pd.read_csv(DATA / "sst2/train.tsv.gz", sep="\t", quoting=3)
    table = table[table["sentence"].str.split().str.len() <= 8].sample(5000, random_state=seed)
    table.to_csv(path := folder / f"sst2-{seed}.csv", index=False)
    data = {"source": str(path), "text": ["sentence"], "label": "label", "test": 0.2}
    own = {"model": SHARED["model"] | {"head": "shared"}, "train": SHARED["train"] | {"lr": 1e-3}}
    return SHARED | own | {"rounds": 13, "data": data, "partition": {"name": "dirichlet", "clients": 8, "alpha": 0.5}}


def plan(finished: fedsim.Run) -> str:
    path = finished.path / "sharing.csv"
    return "".join(map(str, pd.read_csv(path).iloc[:, 1:].nunique())) if path.exists() else ""


def compare(name: str, scenario_of: Callable[[Path, int], dict[str, Any]], seeds: Sequence[int], folder: Path) -> None:
    runs: dict[str, list[fedsim.Run]] = {arm: [] for arm in ARMS}
    for seed in seeds:
        WarmedOnce.done.clear()
        scenario = scenario_of(folder, seed)
        for arm, strategy in ARMS.items():
            client = {"local": {}, "fedlease": {"client": RoutedWarmedOnce}}.get(arm, {"client": WarmedOnce})
            runs[arm].append(run(folder, f"{name}-{arm}", scenario | client, seed, strategy=strategy))
    for metric in ("accuracy", "auc"):
        show(metric, runs)
    row("each client's most common label", *(majority_rate(scenario_of(folder, seed), seed) for seed in seeds))


def show(metric: str, runs: dict[str, list[fedsim.Run]]) -> None:
    scores = {arm: np.array([one.clients[metric].mean() for one in own]) for arm, own in runs.items()}
    row(metric, "mean", "the tree's lead", "the paper's lead", "groups by block", "by seed")
    for arm, own in scores.items():
        leads = [lead(scores[first] - own) if first != arm else "" for first in ("tree", "paper")]
        row(arm, own.mean(), *leads, " ".join(map(plan, runs[arm])), *own)


def lead(differences: Any) -> str:
    mean, margin = mean_and_margin(100 * differences)
    return f"{mean:+.1f} ± {margin:.1f}"


def groups(folder: Path) -> None:
    """The default plan, and each distance's cut into as many groups as were planted."""
    kinds = get_args(tree.Distance)
    row("planted", "seed", "p", "groups by block", "finest groups", *(f"ARI, {kind}" for kind in kinds))
    for planted, truth in PLANTED.items():
        for seed in SEEDS:
            # Gradients are taken at the start, so only the distances on B need the warm-up.
            short = {} if planted == "hierarchy" else {"strategy.warmup": 1, "train.steps": 1, "rounds": 1}
            overrides = {"seed": seed, "rounds": WARMUP, "evaluate.every": 0, "runtime.threads": 1} | short
            scenario, out = glosses(planted, folder, seed) | {"strategy": TREE}, folder / f"groups-{planted}-{seed}"
            done = fedsim.run(scenario, out, overrides=overrides, resume=True, report=False)
            found = [] if short else [adjusted_rand_score(truth, cut) for cut in four_way_cuts(done)]
            finest = "".join(map(str, done.clients["group"]))
            row(planted, seed, f"{done.metrics['alike_p_value']:.3f}", plan(done), finest, *map("{:.2f}".format, found))


def four_way_cuts(warmed: fedsim.Run) -> list[tree.Partition]:
    with closing(Checkpoint(warmed.path / CHECKPOINT)) as checkpoint:
        state = ServerState.read(checkpoint).strategy
        uploads, trees = state["uploads"].restore(), [state["merges"].restore()]
    blocks = []
    for block in range(6):
        names = [name for name in uploads["0"] if name.endswith("lora_B") and f"layer.{block}." in name]
        rows = [np.concatenate([uploads[str(client)][name].flatten() for name in names]) for client in range(8)]
        blocks.append(np.array(rows, float))
    for kind in get_args(tree.Distance)[1:]:
        trees.append(tree.build_tree(np.mean([tree.distances(rows, kind) for rows in blocks], axis=0)))
    return [tree.cut_tree(merges, 4) for merges in trees]


if __name__ == "__main__":
    experiment = {
        "hierarchy": partial(compare, "hierarchy", partial(glosses, "hierarchy"), SEEDS[:4]),
        "sst2": partial(compare, "sst2", sst2, SEEDS[3:]),
        "groups": groups,
    }[sys.argv[1]]
    out = Path(sys.argv[2] if len(sys.argv) > 2 else "runs/lora-claim").resolve()
    out.mkdir(parents=True, exist_ok=True)
    experiment(out)
