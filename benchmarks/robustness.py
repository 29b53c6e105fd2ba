"""The table of attacks against defences in docs/robustness.md, from `scenarios/robustness.yaml`.

python benchmarks/robustness.py [--out FOLDER] [KEY=VALUE ...]
"""

import argparse

import numpy as np

import fedsim


def cell(runs: list[fedsim.Run], seeds: int) -> str:
    runs = [run for run in runs if run.rounds == run.settings["rounds"]]  # the others diverged
    if not runs:
        return "diverged"
    means = {
        name: np.mean([run.metrics[name] for run in runs])
        for name in {"accuracy", "backdoor_success"} & runs[0].metrics.keys()
    }
    text = f"{100 * means['accuracy']:.1f}"
    text += f" ({100 * means['backdoor_success']:.0f})" if "backdoor_success" in means else ""
    return text + f", {seeds - len(runs)} diverged" * (len(runs) < seeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", default="runs/robustness")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    done = fedsim.compare("robustness", options.out, resume=True, overrides=options.overrides, report=False)
    cells = done.cells.assign(attack=done.cells["attack"].astype(str))
    attacks = cells["attack"].unique()
    print("| Strategy | " + " | ".join(attacks) + " |\n|---" + "|---" * len(attacks) + "|")
    for arm, own in cells.groupby("arm", sort=False):
        folders = [own["folder"][own["attack"] == attack] for attack in attacks]
        texts = [cell([done.runs[name] for name in names if name in done.runs], len(names)) for names in folders]
        print(f"| `{arm}` | " + " | ".join(texts) + " |")
    for label, error in done.failures.items():
        print(f"{label}: {error}")


if __name__ == "__main__":
    main()
