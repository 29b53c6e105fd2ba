"""SARL against DDPG behind the same shield, trained at 8 aircraft and tested at 16: python benchmarks/sarl.py FOLDER

Every arm takes 6,000 updates at the default settings, and is judged by its last round's policy on 100 rings that
training never drew. The measures are success and operating cost at 16 aircraft, as SARL minus shielded DDPG at each
seed.

    shown                   the 95% interval of success lies above 0, and that of cost below 0
    refuted at this size    either interval lies wholly on the other side
    not settled             otherwise

`no-graph` and the scripted pilots are reported, and do not enter the verdict. Runs that FOLDER holds are not repeated.
"""

import sys
from pathlib import Path

import pandas as pd
from seed_interval import Interval, verdict

import fedsim
from fedsim.clients.optimization.sarl import SavedPolicy, fly, ring, scripted
from fedsim.common.randomness import stream
from fedsim.scenario.document import read_document

SEEDS = [10, 11, 12, 13, 14]
LEARNED = ("sarl", "ddpg-shielded", "no-graph")
TRAINED_AT, TESTED_AT, EPISODES = 8, 16, 100
METRICS = ["success", "collision", "operating_cost"]


def flown(folder: Path) -> pd.DataFrame:
    """A row for each arm, seed and number of aircraft."""
    client = {"aircraft": TRAINED_AT, "test_aircraft": [], "episodes": 10}
    scenario = read_document("papers/sarl", {"client": client}).values
    arms = {name: scenario["compare"]["arms"][name] for name in LEARNED}
    scenario["compare"] |= {"arms": arms, "seeds": SEEDS, "workers": 1}
    cells = fedsim.compare(scenario, folder, resume=True, overrides={"evaluate.every": 20}).cells
    pilots = {(cell.arm, cell.seed): (SavedPolicy(folder / cell.folder), "standard") for cell in cells.itertuples()}
    for seed in SEEDS:
        pilots |= {("scripted", seed): (scripted, "none"), ("scripted-shielded", seed): (scripted, "standard")}
    rows = [
        {"aircraft": aircraft, "arm": arm, "seed": seed}
        | fly(policy, ring(stream(seed, "benchmark traffic"), aircraft, EPISODES), shield).figures()
        for (arm, seed), (policy, shield) in pilots.items()
        for aircraft in (TRAINED_AT, TESTED_AT)
    ]
    return pd.DataFrame(rows).set_index(["aircraft", "arm", "seed"])[METRICS].sort_index()


def main(folder: Path) -> None:
    table = flown(folder)
    print(table.round(3).to_string(), table.groupby(["aircraft", "arm"]).mean().round(3).to_string(), sep="\n\n")
    tested = table.loc[TESTED_AT]
    for other in ("ddpg-shielded", "no-graph", "scripted-shielded"):
        for metric, gaps in (tested.loc["sarl"] - tested.loc[other]).items():
            print(f"At {TESTED_AT}, sarl minus {other}, {metric}:", Interval.of(gaps))
    gaps = tested.loc["sarl"] - tested.loc["ddpg-shielded"]
    gains = [Interval.of(gaps["success"]), Interval.of(-gaps["operating_cost"])]
    print("Verdict:", verdict(*gains))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
