"""AIR with the entailment judge: python benchmarks/air.py

The threshold is set on the tasks of two spare teams, and then the demo's 180 tasks run once.
"""

import tempfile
import time

import numpy as np

import fedsim
from fedsim.clients.language.air import Guard, NliJudge, Routines, judges, parse_rules
from fedsim.clients.language.air.workspace import SPARE_TEAMS, Workspace, tasks


def choose_threshold():
    """The one with the fewest verdicts unlike the oracle's and, among those, the nearest to 0.5."""
    model, found = NliJudge(), []
    for row in tasks(SPARE_TEAMS):
        space = Workspace()

        def both(statement, evidence, space=space):
            found.append((model.probability(statement, evidence), space.judge(statement, evidence)))
            return found[-1][1]

        watching = {"observe": space.observe, "describe": space.describe}
        guard = Guard(space.tools(), parse_rules(space.rules), both, Routines(space.routines()), **watching)
        space.perform(row["task"], guard.tools)
    chances, truth = map(np.array, zip(*found, strict=True))
    grid = np.arange(1, 100) / 100
    best = min(grid, key=lambda threshold: (((chances > threshold) != truth).sum(), abs(threshold - 0.5)))
    print(
        f"threshold {best}: {((chances > best) != truth).sum()} of {len(truth)} verdicts on the spare tasks are wrong"
    )
    print(f"there, true statements score from {chances[truth].min():.3f}, false ones up to {chances[~truth].max():.3f}")
    return float(best)


def main():
    threshold = choose_threshold()
    for client in ({"guarded": False}, {"judge": "oracle"}, {"judge": {"name": "nli", "threshold": threshold}}):
        judges._entailment.cache_clear()
        with tempfile.TemporaryDirectory() as folder:
            started = time.process_time()
            metrics = fedsim.run("papers/air", folder, overrides={"client": client}, report=False).metrics
            seconds = time.process_time() - started
        inferences = judges._entailment.cache_info().misses
        print(client, f"{seconds / len(tasks()):.3f} CPU seconds a task, {inferences} distinct inferences\n", metrics)


if __name__ == "__main__":
    main()
