"""The table of docs/baselines.md: the shipped comparison, on a Fashion-MNIST that is cut down to fit a small machine.

    python benchmarks/baselines.py OUT [KEY=VALUE ...]

It keeps the first 12,000 training images and the first 5,000 test images, each averaged down to 14 x 14. It resumes.
"""

import logging
import sys
from pathlib import Path

import numpy as np
import pandas

import fedsim
from fedsim.engine.build import build_federation
from fedsim.scenario.document import read_document

ROWS = {"train": 12_000, "test": 5_000}


def write_subsample(folder: Path) -> None:
    scenario = {"data": {"source": "fashion_mnist", "validation": 0}, "partition": {"clients": 1}, "model": "linear"}
    data = build_federation(read_document(scenario)).partition.dataset
    folder.mkdir(parents=True)
    for split, count in ROWS.items():
        rows = getattr(data, split)
        x = rows.x[:count].reshape(count, 1, 14, 2, 14, 2).mean(dim=(3, 5))
        np.savez(folder / f"{split}.npz", x=x.numpy(), y=rows.y[:count].numpy())


def markdown(table: pandas.DataFrame) -> str:
    """A line for each arm: under each skew its accuracy and its difference from FedAvg, then the points chosen."""
    lines = []
    for arm, rows in table[table["seeds"] > 0].groupby("arm", sort=False):
        cells = []
        for row in rows.itertuples():
            gain = f"{100 * row.difference:+.1f} ± {100 * (row.difference_high - row.difference):.1f}"
            cells += [f"{100 * row.mean:.1f}", "" if pandas.isna(row.difference) else gain]
        points = [dict(pair.split("=") for pair in chosen.split(", ")) for chosen in rows["chosen"]]
        names = {key: key if key == "strategy.lr" else key.rpartition(".")[2] for key in points[0]}
        chosen = [f"`{name}` {', '.join(point[key] for point in points)}" for key, name in names.items()]
        lines.append(f"| {arm} | {' | '.join(cells)} | {'; '.join(chosen)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fedsim").setLevel(logging.INFO)
    out, overrides = Path(sys.argv[1]), sys.argv[2:]
    if not (small := out / "fashion-small").is_dir():
        write_subsample(small)
    overrides = [f"data.source={small}", *overrides]
    comparison = fedsim.compare("baselines", out / "runs", resume=True, overrides=overrides)
    print(comparison, markdown(comparison.table), sep="\n\n")
