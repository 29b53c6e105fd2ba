"""Large populations, states, data and cohorts, each beside its limit. Exits 1 if one is over.

python benchmarks/scale.py [PART ...] [--cpu] [--folder DIR]     (Linux or macOS)

Every run has a process of its own, because peak memory never falls. `scaffold`, `mapped` and `median` each need about
6 GB in DIR, which must be on a disk, and delete them afterwards.
"""

import argparse
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from overheads import peak_mb

ROWS, FEATURES, CLASSES = 10, 8, 4
MILLION, COHORT, LIMIT_MB = 1_000_000, 1_000, 2_000
REPEATS = 3
MEDIAN = Path(__file__).resolve().parent.parent / "examples/median/median.py"
FLEET = {"speed": {"low": 10, "high": 1000}, "availability": 0.3, "dropout": 0.1}

Facts = dict[str, Any]
Line = tuple[str, float, float | None]
"""A measure, its result and its limit."""
Runner = Callable[..., Facts]


def generated(clients: int, with_sites: bool = False) -> dict[str, Any]:
    """Ten rows of eight numbers for each client. The label says which of the first four is the largest."""
    x = np.random.default_rng(0).standard_normal((clients * ROWS, FEATURES), np.float32)
    return {"x": x, "y": x[:, :CLASSES].argmax(axis=1)} | ({"user": np.arange(len(x)) // ROWS} if with_sites else {})


def run_here(scenario: dict[str, Any], out: str, launched: float, cpu: bool, stop_after: int | None) -> Facts:
    if cpu:
        time.perf_counter = time.process_time  # which is what times the rounds
    import fedsim
    from fedsim.strategies import Scaffold

    class InTurn(Scaffold):
        """Reaches every client as soon as it can, which sampling would not."""

        def select(self, round: Any) -> Any:
            return round.clients[(round.number - 1) * COHORT : round.number * COHORT]

    times, seconds, peaks = [], [], []

    def now() -> float:
        return time.process_time() if cpu else time.time() - launched

    class Watch(fedsim.Callback):
        def started(self, *facts: Any) -> None:
            times.append(now())

        def round_ended(self, record: Any) -> None:
            times.append(now())
            seconds.append(record["seconds"])
            peaks.append(peak_mb())
            if record["round"] == stop_after:
                raise KeyboardInterrupt

    if scenario.get("strategy") == "scaffold":
        scenario["strategy"] = InTurn
    with suppress(KeyboardInterrupt):
        fedsim.run(scenario, out, callbacks=[Watch()])
    with closing(sqlite3.connect(Path(out, "checkpoint/state.sqlite"))) as checkpoint:
        query = "SELECT total(length(content)) FROM snapshots WHERE name GLOB 'client/*'"
        (state_bytes,) = checkpoint.execute(query).fetchone()
    return {
        "start": times[0],
        "round": median(seconds[1:] or seconds),
        "with_evaluation": median([later - earlier for earlier, later in pairwise(times)][-len(seconds) + 1 :]),
        "end": now() - times[-1],
        "peaks": peaks,
        "peak": peak_mb(),
        "state_gb": state_bytes / 1e9,
    }


def population(clients: int, with_sites: bool = False, **more: Any) -> dict[str, Any]:
    return {
        "data": {"source": f"{__file__}:generated", "options": {"clients": clients, "with_sites": with_sites}},
        "partition": {"name": "site", "column": "user"} if with_sites else {"clients": clients},
        "clients_per_round": COHORT,
    } | more


def timing(run: Runner, folder: Path) -> Iterator[Line]:
    """On default settings. Each run is stopped after 5 rounds, and the first of those is not counted."""
    pairs = [[run(population(clients), stop_after=5) for clients in (10_000, MILLION)] for _ in range(REPEATS)]
    few, many = (
        {key: median(facts[key] for facts in runs) for key in ("start", "round", "with_evaluation")}
        for runs in zip(*pairs, strict=True)
    )
    yield "1,000,000 clients: from launch to round 1, seconds", many["start"], 30
    yield f"Their round ({many['round']:.3f} s) over that of 10,000 clients", many["round"] / few["round"], 1.5
    yield "Their evaluation on 2,000,000 test rows, seconds", many["with_evaluation"] - many["round"], None


def memory(run: Runner, folder: Path) -> Iterator[Line]:
    whole = run(population(MILLION, rounds=3))
    yield "1,000,000 clients: peak of a whole run with its report, MB", whole["peak"], LIMIT_MB
    yield "From the last round to the end, seconds", whole["end"], None


def fleet(run: Runner, folder: Path) -> Iterator[Line]:
    """Clients named by a column, whose devices differ and come and go."""
    settings = {"devices": FLEET, "rounds": 21, "evaluate": {"every": 0}}
    few, many = (run(population(clients, with_sites=True, **settings)) for clients in (10_000, MILLION))
    yield "1,000,000 named clients with devices: from launch to round 1, seconds", many["start"], 30
    yield f"Their round ({many['round']:.3f} s) over that of 10,000 clients", many["round"] / few["round"], 1.5
    yield "Peak of their whole run, MB", many["peak"], LIMIT_MB


def scaffold(run: Runner, folder: Path) -> Iterator[Line]:
    """Each client trains once, and keeps 12,588 numbers."""
    facts = run(population(100_000, strategy="scaffold", model={"hidden": [968]}, rounds=100, evaluate={"every": 0}))
    if facts["state_gb"] < 5:
        sys.exit(f"The checkpoint holds only {facts['state_gb']:.2f} GB of state.")
    yield f"SCAFFOLD, 100,000 clients, {facts['state_gb']:.2f} GB of state on disk: peak, MB", facts["peak"], LIMIT_MB


def flat(run: Runner, folder: Path) -> Iterator[Line]:
    peaks = run(population(1_000, clients_per_round=10, rounds=5_000))["peaks"]
    yield f"Growth of peak memory ({peaks[99]:.0f} MB) from round 100 to 5,000, %", 100 * (peaks[-1] / peaks[99] - 1), 2


def mapped(run: Runner, folder: Path) -> Iterator[Line]:
    rng, labels = np.random.default_rng(0), []
    with (folder / "x.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (MILLION, 1_000)})
        for _ in range(MILLION // 10_000):
            (x := rng.random((10_000, 1_000), np.float32)).tofile(file)
            labels.append(x[:, :CLASSES].argmax(axis=1))
    np.save(folder / "y.npy", np.concatenate(labels))
    scenario = {"data": str(folder / "x.npy"), "partition": {"clients": 10_000}, "clients_per_round": 100}
    facts = run(scenario | {"rounds": 10, "evaluate": {"every": 0}})
    yield "4 GB of rows in x.npy, 10,000 clients: peak, MB", facts["peak"], LIMIT_MB
    yield "From launch to round 1, seconds", facts["start"], None
    yield "A round of 8,000 rows, seconds", facts["round"], None


def cohort_median(run: Runner, folder: Path) -> Iterator[Line]:
    """The three-line subclass, over updates of 0.65 million numbers."""
    facts = run(population(COHORT, strategy=f"{MEDIAN}:Median", model={"hidden": [800, 800]}, rounds=1))
    yield "A median over 1,000 updates, 2.6 GB in all: peak, MB", facts["peak"], LIMIT_MB
    yield "Its round, seconds", facts["round"], None


PARTS = {
    "timing": timing,
    "memory": memory,
    "fleet": fleet,
    "scaffold": scaffold,
    "flat": flat,
    "mapped": mapped,
    "median": cohort_median,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}. Default: all.")
    parser.add_argument("--cpu", action="store_true", help="Count CPU seconds, on a machine that is busy.")
    parser.add_argument("--folder", type=Path, default=Path.cwd(), metavar="DIR", help="Default: this one.")
    given = parser.parse_args()
    if unknown := set(given.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")

    def run(scenario: dict[str, Any], stop_after: int | None = None) -> Facts:
        with tempfile.TemporaryDirectory(dir=given.folder) as out:
            command = [
                sys.executable,
                __file__,
                "--here",
                json.dumps([scenario, out, time.time(), given.cpu, stop_after]),
            ]
            return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))

    print("| Measure | Result | Limit |\n|---|---|---|")
    is_over = False
    for part in given.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=given.folder) as folder:
            for name, value, limit in PARTS[part](run, Path(folder)):
                shown = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
                print(f"| {name} | {shown} | {f'{limit:,}' if limit else ''} |", flush=True)
                is_over |= limit is not None and value > limit
    sys.exit(is_over)


if __name__ == "__main__":
    print(json.dumps(run_here(*json.loads(sys.argv[2])))) if sys.argv[1:2] == ["--here"] else main()
