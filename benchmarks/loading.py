"""How the time to load and partition grows with the rows, beside pandas. Exits 1 if a limit is passed.

python benchmarks/loading.py     (the last line needs MNIST)
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from fedsim.data.loader import load_partition
from fedsim.scenario.document import read_document
from fedsim.scenario.schema import validate


def seconds(*works: Callable[[], object]) -> list[float]:
    """Each one's median time. They take turns, so that a slow spell of the machine falls on all of them."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(9):
        for own, work in zip(times, works, strict=True):
            started = time.perf_counter()
            work()
            own.append(time.perf_counter() - started)
    return list(map(statistics.median, times))


def loading(source: object, **partition: object) -> Callable[[], object]:
    """From the file to each client's prepared tensors."""
    document = read_document({"data": source, "partition": partition})
    return lambda: load_partition(validate(document.values), document)


def write_table(path: Path, rows: int) -> None:
    """Six numeric columns, one of them with gaps, two categorical ones, a site and a label."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, 5)).round(5), columns=list("abcde"))
    table.loc[rng.random(rows) < 0.05, "e"] = np.nan
    table["age"] = rng.integers(18, 90, rows)
    for name, count in {"ward": 8, "sex": 2, "site": 20, "label": 2}.items():
        table[name] = rng.choice([f"{name} {number}" for number in range(count)], rows)
    table.to_csv(path, index=False)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, "small.csv"), Path(folder, "large.csv")]
        for path, rows in zip(paths, (100_000, 1_000_000), strict=True):
            write_table(path, rows)
        works = [loading(path, name="site", column="site") for path in paths]
        small, large, pandas = seconds(*works, lambda: pd.read_csv(paths[1]))
    (skewed,) = seconds(loading("mnist", name="dirichlet", clients=1000, alpha=0.01))
    results = [
        (f"1,000,000 rows ({large:.2f} s) over 100,000 rows", large / small, 12),
        (f"1,000,000 rows over `pandas.read_csv` ({pandas:.2f} s)", large / pandas, 5),
        ("MNIST read and dealt to 1,000 clients at alpha 0.01, seconds", skewed, 2),
    ]
    print("| Measure | Result | Limit |\n|---|---|---|")
    for name, value, limit in results:
        print(f"| {name} | {value:.3g} | {limit} |")
    sys.exit(any(value > limit for _, value, limit in results))


if __name__ == "__main__":
    main()
