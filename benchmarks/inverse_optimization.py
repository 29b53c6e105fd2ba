"""Mistakes of the inverse-optimization learners against an adversary, and on logs with false choices.

python benchmarks/inverse_optimization.py
"""

from typing import Any

import numpy as np

from fedsim.clients.optimization.inverse import Learner, Subsets, mistake_bound
from fedsim.clients.optimization.inverse.demos import choices, worst_case
from fedsim.comparison.intervals import mean_and_margin

LEARNERS = {
    "centroid": {},
    "topological": {"rule": "topological"},
    "centroid, skipping": {"on_cycle": "skip"},
    "gradient": {"rule": "gradient"},
}


def replay(log: list[dict[str, Any]], **options: Any) -> tuple[np.ndarray, Learner]:
    """The regret of each round, and the learner after the last."""
    learner, regrets = Learner(sorted({item for row in log for item in row["offered"]}), **options), []
    for row in log:
        chosen = dict.fromkeys(np.atleast_1d(row["chosen"]).tolist(), 1)
        offer, worth = Subsets(row["offered"], len(chosen)), row["worth"]
        found = sorted(map(worth.get, learner.recommend(offer)))
        regrets.append(sum(sorted(worth.values())[-len(chosen) :]) - sum(found))
        learner.observe(offer, chosen)
    return np.array(regrets), learner


def main() -> None:
    print("| Items | Topological | Centroid | Bound |\n|---|---|---|---|")
    for items in (4, 8, 12, 16, 24):
        counts = [(replay(worst_case(items, rule), rule=rule)[0] > 0).sum() for rule in ("topological", "centroid")]
        print(f"| {items} | {counts[0]} | {counts[1]} | {mistake_bound(items)} |", flush=True)
    print("\n| False | Learner | Mistakes | Regret | Cycles | Last mistake | Bound |\n" + "|---" * 7 + "|")
    for false, within in ((0, 1000), (2, 1000), (8, 1000), (2, 10)):
        for name, options in LEARNERS.items():
            runs = [replay(choices(corruptions=false, within=within, run_seed=seed), **options) for seed in range(5)]
            mistakes, cycles = [int((regrets > 0).sum()) for regrets, _ in runs], [each.cycles for _, each in runs]
            regret = np.mean([regrets.sum() for regrets, _ in runs])
            counted = "{} ({:.1f} ± {:.1f})".format(mistakes, *mean_and_margin(mistakes))
            last = max(np.flatnonzero(regrets)[-1] + 1 for regrets, _ in runs)
            bound = mistake_bound(10, options.get("rule", "centroid"), false) if "on_cycle" not in options else ""
            print(
                f"| {false} of {within} | {name} | {counted} | {regret:.1f} | {cycles} | {last} | {bound} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
