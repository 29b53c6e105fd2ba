"""Seconds per round of fedsim beside its peers, on the same rows, networks and starting weights.

    python benchmarks/speed.py [--repeats 3] [--rounds 20] [--workloads tiny mlp] [--without flower]

peers.py is the yardstick: it defines the three main workloads and runs them on the other tools. Every measurement is a
fresh process, and the tools take turns so that a slow spell of the machine falls on all of them. Flower starts Ray, so
it runs in a network namespace with loopback only, which needs root. Exits 1 on a missed target.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import peers
import torch
from torch import Tensor, nn
from turns import run_afresh

ACCURACY_MARGIN = 0.01
"""fedsim shuffles each client's rows and the plain loop does not, so the two cannot agree exactly."""
LOOPBACK_ONLY = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
FLOWER_ROUNDS = 4
"""It has no target and takes minutes, so it gets one short run."""


@dataclass(frozen=True)
class Workload:
    network: str
    speed_ups: dict[str, float] = field(default_factory=dict)
    """The tools to measure, and how many times as fast as each fedsim must be."""
    sizes: tuple[int, int] | None = None
    """Clients, and clients a round, where they are not the yardstick's."""
    rounds: int = 20


def _main(network: str, against_pfl: float) -> Workload:
    return Workload(network, {"floor": 1 / 1.5, "dirichlet": 0, "pfl": against_pfl, "loop": 0, "flower": 0})


WORKLOADS = {
    "tiny": _main("tiny", 12),
    "mlp": _main("mlp", 4),
    "cnn": _main("cnn", 2.5),
    "own module": Workload("own module", {"loop": 1}, (1000, 100), 10),
    **{f"{name}, 600 rows": Workload(name, {"loop": 1}, (100, 10), 6) for name in ("tiny", "mlp", "cnn")},
    "resnet18": Workload("resnet18", {"loop": 1}, (1000, 4), 3),
}
RAGGED_LIMIT = 1.5
"""`dirichlet` is fedsim with clients of unequal size. Its time is scaled to the same number of rows."""


class OwnModule(nn.Module):
    """The `mlp` network as a user might write it."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.head = nn.Linear(784, 200), nn.Linear(200, 200), nn.Linear(200, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(torch.relu(self.second(self.first(x.view(len(x), -1)).relu())))


def add_to_yardstick(workload: Workload) -> None:
    from fedsim.models.networks import resnet18

    peers.MODELS.update({"own module": OwnModule, "resnet18": lambda: resnet18((1, 28, 28), 10)})
    if workload.sizes:
        peers.WORKLOADS[workload.network] = workload.sizes


def time_fedsim(name: str, data: Path, is_ragged: bool) -> dict[str, Any]:
    """Default runtime settings. The time runs from one round's end to the next, so it includes the run folder."""
    from fedsim import Round
    from fedsim.engine.observer import Observer
    from fedsim.engine.run import run_document
    from fedsim.scenario.document import read_document
    from fedsim.strategies import FedAvg

    clients, cohort = peers.WORKLOADS[name]
    ticks, shares = [], []

    def network() -> Any:
        torch.manual_seed(0)
        return peers.MODELS[name]()

    network()
    draws = torch.Generator().set_state(torch.get_rng_state())

    class Ticks(Observer):
        def round_ended(self, record: dict[str, Any]) -> None:
            ticks.append(time.perf_counter())

    class PlainLoopsCohorts(FedAvg):
        """Draws as the yardstick's plain loop does, so that the two see the same rows in every round."""

        def select(self, round: Round) -> list[str]:
            numbers = torch.randperm(clients, generator=draws)[:cohort].numpy()
            shares.append(round.rows[numbers].mean() / round.rows.mean())
            return [round.clients[number] for number in numbers.tolist()]

    partition = {"name": "dirichlet", "alpha": 0.3} if is_ragged else {"name": "iid", "shuffle": False}
    scenario = {
        "rounds": peers.ROUNDS,
        "clients_per_round": cohort,
        "data": {"source": str(data), "test": 0},
        "partition": partition | {"clients": clients},
        "model": network,
        "strategy": PlainLoopsCohorts,
        "train": {"lr": peers.LR, "batch_size": peers.BATCH},
        "evaluate": {"every": 0},
    }
    with tempfile.TemporaryDirectory() as folder:
        run = run_document(read_document(scenario), Path(folder), False, Ticks())
        model = network()
        model.load_state_dict(run.weights)
    seconds = statistics.median(np.diff(ticks) / shares[1:])
    if is_ragged or name not in ("tiny", "mlp", "cnn"):
        return {"seconds_per_round": seconds}
    x, y = peers.load(data, 10)
    return {"seconds_per_round": seconds, "accuracy": (model(x[0]).argmax(1) == y[0]).float().mean().item()}


def time_loop(name: str, data: Path) -> dict[str, Any]:
    """The yardstick's own plain loop, on a workload that it does not list."""
    torch.manual_seed(0)
    ticks: list[float] = []
    peers.run_loop(peers.MODELS[name](), name, data, lambda: ticks.append(time.perf_counter()))
    return {"seconds_per_round": statistics.median(np.diff(ticks))}


def measure(tool: str, name: str, data: Path, rounds: int) -> dict[str, Any]:
    is_ours = tool in ("fedsim", "dirichlet") or WORKLOADS[name].sizes
    arguments = [__file__, "--one", tool, name, data] if is_ours else [peers.__file__, tool, name, data]
    if tool == "flower":
        found = run_afresh(tool, arguments, FLOWER_ROUNDS, LOOPBACK_ONLY)
        return found | {"accuracy": found["accuracy"] if rounds == FLOWER_ROUNDS else None}
    return {"accuracy": None} | run_afresh(tool, arguments, rounds)


def compare(name: str, data: Path, without: list[str], repeats: int) -> list[str]:
    """Print a workload's lines of the table, and return its missed targets."""
    targets = {tool: least for tool, least in WORKLOADS[name].speed_ups.items() if tool not in without}
    tools, rounds = ["fedsim", *targets], WORKLOADS[name].rounds
    turns = [
        {tool: measure(tool, name, data, rounds) for tool in tools if tool != "flower" or not repeat}
        for repeat in range(repeats)
    ]
    times = {tool: [turn[tool]["seconds_per_round"] for turn in turns if tool in turn] for tool in tools}
    ratios = {tool: statistics.median(times[tool]) / statistics.median(times["fedsim"]) for tool in tools}
    accuracy = {tool: turns[0][tool]["accuracy"] for tool in tools}
    for tool in tools:
        print(
            f"| {name} | {tool} | {statistics.median(times[tool]):.3f} "
            f"| {min(times[tool]):.3f}-{max(times[tool]):.3f} | {ratios[tool]:.2f} "
            f"| {'' if accuracy[tool] is None else format(accuracy[tool], '.3f')} |",
            flush=True,
        )
    misses = [
        f"{name} is {ratios[tool]:.2f} times as fast as {tool}, not {least:.2f}"
        for tool, least in targets.items()
        if ratios[tool] < least
    ]
    if ratios.get("dirichlet", 0) > RAGGED_LIMIT:
        misses.append(f"{name} costs {ratios['dirichlet']:.2f} times as much with unequal clients")
    if accuracy.get("loop") and accuracy["fedsim"] < accuracy["loop"] - ACCURACY_MARGIN:
        misses.append(f"{name} learns less than the plain loop")
    return misses


def write_mnist(path: Path) -> None:
    from fedsim.engine.build import build_federation
    from fedsim.scenario.document import read_document

    rows = build_federation(read_document({"data": "mnist"})).partition.dataset.train
    np.savez(path, x=rows.x.numpy(), y=rows.y.numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=20, help="at most, in a run")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--without", nargs="+", default=[], metavar="TOOL")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        tool, workload, data = options.one[0], WORKLOADS[options.one[1]], Path(options.one[2])
        add_to_yardstick(workload)
        given = workload.network, data
        print(json.dumps(time_loop(*given) if tool == "loop" else time_fedsim(*given, tool == "dirichlet")))
        return
    WORKLOADS.update({name: replace(one, rounds=min(one.rounds, options.rounds)) for name, one in WORKLOADS.items()})
    print("| Workload | Tool | Seconds per round | Range | Over fedsim's | Accuracy |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_mnist(data := Path(folder, "mnist.npz"))
        misses = [miss for name in options.workloads for miss in compare(name, data, options.without, options.repeats)]
    print("\nMissed: " + "; ".join(misses) if misses else "\nEvery target that was measured is met.")
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
