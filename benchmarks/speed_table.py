"""The README's table of speed: fedsim beside a hand-written loop, the floor and the fastest peer.

    python benchmarks/speed_table.py [ROW ...] [--repeats 3]

The rows are the recipes of recipes.py, and the workloads of peers.py, which are fedsim's best case. Every tool gets
those with 50 random rows a client, as FedJAX does. A figure is the median, over the repeats, of a run's median seconds
per round. ROUNDS in the environment sets the number of rounds, except FedJAX's. `make bench` installs the peers.
Exits 1 if a row is below its least multiple of the loop's speed, or behind FedJAX.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import peers
import recipes
import speed
from turns import Seconds, is_installed, medians_in_turns, run_afresh

LEAST_TIMES_LOOP = {
    "momentum": 5.5,
    "fedprox": 5.5,
    "scaffold": 4,
    "adam": 5,
    "dropout": 2.5,
    "dp-sgd": 2.5,
    "batchnorm": 2.2,
    "resnet8": 1.5,
    "lstm": 2,
    "transformer": 2.7,
    "four-sites": 5,
}
ROWS = [*recipes.RECIPES, *peers.WORKLOADS]
PEERS = {"loop": "the loop", "pfl": "pfl-research", "fedjax": "FedJAX"}
FEDJAX_ROWS = ("tiny", "mlp", "cnn", "momentum", "adam", "four-sites")
"""Those of fedjax_peer.py, which cannot be imported without FedJAX."""
ROWS_A_CLIENT = 50


def write_rows(path: Path, clients: int) -> None:
    x, y = recipes.rows((None, recipes.IMAGE, clients, ROWS_A_CLIENT))
    np.savez(path, x=x, y=y)


def time_workload(tool: str, name: str, data: Path) -> Seconds:
    return {name: speed.measure(tool, name, data, recipes.ROUNDS)["seconds_per_round"]}


def plan_turns(names: list[str], absent: list[str], folder: Path) -> Iterator[tuple[str, Callable[[], Seconds]]]:
    """The recipes share a process for each tool, because starting one takes longer than most of them."""
    if chosen := [name for name in names if name in recipes.RECIPES]:
        for tool in recipes.TOOLS:
            yield tool, partial(run_afresh, tool, [recipes.__file__, "--tool", tool, *chosen], recipes.ROUNDS)
    if "fedjax" not in absent and (chosen := [name for name in names if name in FEDJAX_ROWS]):
        script = Path(__file__).with_name("fedjax_peer.py")
        yield "fedjax", partial(run_afresh, "fedjax", [script, *chosen], recipes.ROUNDS)
    for name in (name for name in names if name in peers.WORKLOADS):
        clients = peers.WORKLOADS[name][0]
        if not (data := folder / f"{clients}.npz").exists():
            write_rows(data, clients)
        for tool in ("fedsim", "loop", "floor", "pfl"):
            if tool not in absent:
                yield tool, partial(time_workload, tool, name, data)


def table_line(name: str, seconds: Seconds) -> str:
    ours = seconds["fedsim"]
    fastest = min((peer for peer in PEERS if peer in seconds), key=seconds.__getitem__)
    label = "Opacus" if (name, fastest) == ("dp-sgd", "loop") else PEERS[fastest]
    return (
        f"| {name} | {ours:.3f} | {seconds['loop']:.3f} | {seconds['floor']:.3f} | {seconds['loop'] / ours:.1f} "
        f"| {label}, {seconds[fastest]:.3f} | {seconds[fastest] / ours:.1f} |"
    )


def misses_of(name: str, seconds: Seconds) -> Iterator[str]:
    for peer, least in (("loop", LEAST_TIMES_LOOP.get(name, 0)), ("fedjax", 1)):
        if peer in seconds and (multiple := seconds[peer] / seconds["fedsim"]) < least:
            yield f"{name} is {multiple:.2f} times as fast as {PEERS[peer]}, not {least}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="ROW", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    names = list(dict.fromkeys(options.names or ROWS))
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}. Choose from {', '.join(ROWS)}")
    if options.repeats < 1 or recipes.ROUNDS < 2:
        parser.error("--repeats must be at least 1, and ROUNDS at least 2")
    absent = [peer for peer in ("pfl", "fedjax") if not is_installed(peer)]
    for peer in absent:
        print(f"{PEERS[peer]} is not installed, so it is left out. `make .peers/for-{peer}` installs it.\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        seconds = medians_in_turns(list(plan_turns(names, absent, Path(folder))), options.repeats)
    print("| Workload | fedsim | A plain loop | No federation | Times the loop | Fastest peer | Times that peer |")
    print("|---|---|---|---|---|---|---|")
    print(*(table_line(name, seconds[name]) for name in names), sep="\n")
    misses = [miss for name in names for miss in misses_of(name, seconds[name])]
    print("\nMissed: " + "; ".join(misses) if misses else "\nEvery target that was measured is met.")
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
