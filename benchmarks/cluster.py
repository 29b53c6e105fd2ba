"""One Ray worker against two, on a cluster of two nodes on this machine, and where the coordinator becomes the limit.

    python benchmarks/cluster.py [--repeats 3] [--rounds 12] [--chunk N]

The workload is the cnn of benchmarks/peers.py. Every worker has one thread. The cluster runs in a network namespace
with only loopback. Exits 1 if the hashes differ, or the target is missed.
"""

import argparse
import itertools
import logging
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import peers
from two_nodes import ISOLATED, two_nodes, why_not_isolated

TARGET = 1.6
WARM_UP = 4
"""Rounds that are not timed, in which the last worker joins and the bytes are counted."""
LINKS = {"1 Gbit/s": 1e9 / 8, "10 Gbit/s": 1e10 / 8}


@dataclass
class Measured:
    """Times and bytes are for one round."""

    sha256: str
    chunks: int
    seconds: float
    cpu: dict[str, float]
    sent: Counter[str]


def cpu_so_far() -> Counter[str]:
    import psutil

    spent = Counter[str]()
    for child in psutil.Process().children(recursive=True):
        try:
            spent["workers" if "Actor" in " ".join(child.cmdline()[:1]) else "Ray"] += sum(child.cpu_times()[:2])
        except psutil.Error:
            continue
    return spent


def counting_bytes(sent: Counter[str]) -> Any:
    """What passes through the coordinator, in the form that Ray gives it."""
    import ray
    from ray.cloudpickle import dumps

    from fedsim.runtimes.ray.cluster import Cluster

    put, call, fetch = Cluster.put, Cluster.call, Cluster.fetch

    def counted(kind: str, value: Any) -> Any:
        sent[kind] += len(dumps(value))
        return value

    def counted_call(cluster: Cluster, actor: Any, method: str, *arguments: Any) -> Any:
        counted("down", [argument for argument in arguments if not isinstance(argument, ray.ObjectRef)])
        return call(cluster, actor, method, *arguments)

    return patch.multiple(
        Cluster,
        put=lambda cluster, value: put(cluster, counted("common", value)),
        call=counted_call,
        fetch=staticmethod(lambda ref: counted("up", fetch(ref))),
    )


def measure(scenario: dict[str, Any], runtime: dict[str, Any]) -> Measured:
    from fedsim.engine.observer import Observer
    from fedsim.engine.run import run_document
    from fedsim.scenario.document import read_document

    sent, ticks, marks = Counter[str](), [], []
    counting = counting_bytes(sent)

    class Watch(Observer):
        def started(self, federation: Any, path: Path, rounds_done: int) -> None:
            self.chunks = math.ceil(scenario["clients_per_round"] / federation.plan.chunk)

        def round_ended(self, record: dict[str, Any]) -> None:
            if record["round"] == WARM_UP - 1:
                counting.start()
            if record["round"] == WARM_UP:
                counting.stop()
                marks.append(cpu_so_far())
            if WARM_UP <= record["round"] < scenario["rounds"]:  # the last round is also evaluated
                ticks.append((time.perf_counter(), time.process_time()))
            if record["round"] == scenario["rounds"] - 1:
                marks.append(cpu_so_far())

    with tempfile.TemporaryDirectory() as folder:
        run = run_document(read_document(scenario, {"runtime": runtime}), Path(folder), False, watch := Watch())
    cpu = {name: (marks[1][name] - marks[0][name]) / (len(ticks) - 1) for name in ("workers", "Ray")}
    cpu["coordinator"] = (ticks[-1][1] - ticks[0][1]) / (len(ticks) - 1)
    seconds = statistics.median(after[0] - before[0] for before, after in itertools.pairwise(ticks))
    return Measured(run.model_sha256, watch.chunks, seconds, cpu, sent)


def compare(repeats: int, rounds: int, chunk: int | None) -> bool:
    from fedsim.data.sources import sharing_sources

    logging.getLogger("fedsim").setLevel(logging.ERROR)
    clients, cohort = peers.WORKLOADS["cnn"]
    scenario = {
        "rounds": WARM_UP + rounds + 1,
        "clients_per_round": cohort,
        "data": "mnist",
        "partition": {"name": "iid", "clients": clients},
        "model": peers.MODELS["cnn"],
        "train": {"lr": peers.LR, "batch_size": peers.BATCH},
        "evaluate": {"every": 0},
        "runtime": {"threads": 1, "chunk": chunk or "auto"},
    }
    with sharing_sources():
        runs = {"local, 1 worker": [measure(scenario, {"workers": 1})], "Ray, 1 worker": [], "Ray, 2 workers": []}
        with two_nodes(store_bytes=1024**3) as cluster:
            for _, (workers, label) in itertools.product(range(repeats), enumerate(list(runs)[1:], start=1)):
                runs[label].append(measure(scenario, {"name": "ray", "address": cluster.address, "workers": workers}))
    return report(runs)


def report(runs: dict[str, list[Measured]]) -> bool:
    print("| Runtime | Seconds per round | Range | CPU seconds: coordinator | workers | Ray's own | Hash |")
    print("|---|---|---|---|---|---|---|")
    medians = []
    for label, repeats in runs.items():
        times = [run.seconds for run in repeats]
        cpu = {name: statistics.median(run.cpu[name] for run in repeats) for name in ("coordinator", "workers", "Ray")}
        medians.append(statistics.median(times))
        cells = [
            f"{medians[-1]:.3f}",
            f"{min(times):.3f}-{max(times):.3f}",
            *(f"{spent:.4f}" for spent in cpu.values()),
        ]
        print(f"| {label} | {' | '.join(cells)} | {repeats[0].sha256[:12]} |")

    last = repeats[-1]
    work, handling = cpu["workers"] / last.chunks, cpu["coordinator"] / last.chunks
    down, up = last.sent["down"] / last.chunks, last.sent["up"] / last.chunks
    print(f"\nA round has {last.chunks} chunks, and sends {last.sent['common']:,} bytes once to each node.")
    print(
        f"A chunk: {down:,.0f} bytes down, {up:,.0f} up; {work:.4f} s at a worker, {handling:.4f} s at the coordinator."
    )
    print(f"With enough chunks, the coordinator's core is full at about {work / handling:,.0f} workers.")
    for link, bytes_per_second in LINKS.items():
        print(f"Its link of {link} is full at about {work * bytes_per_second / max(down, up):,.0f} workers.")

    speed_up = medians[1] / medians[2]
    is_equal = len({run.sha256 for repeats in runs.values() for run in repeats}) == 1
    print(f"\nTwo workers are {speed_up:.2f} times as fast as one; the target is {TARGET}.")
    print("Every run has the local hash." if is_equal else "The hashes differ.")
    return is_equal and speed_up >= TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=12, help="that are timed")
    parser.add_argument("--chunk", type=int, help="default: fedsim's own choice")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.repeats, options.rounds) < 1:
        parser.error("--repeats and --rounds must be at least 1")
    if not options.isolated:
        sys.exit(why_not_isolated() or subprocess.run([*ISOLATED, sys.executable, *sys.argv, "--isolated"]).returncode)
    if not compare(options.repeats, options.rounds, options.chunk):
        sys.exit(1)


if __name__ == "__main__":
    main()
