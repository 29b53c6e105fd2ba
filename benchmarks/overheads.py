"""Start-up time, idle time and memory growth, each beside its limit. Exits 1 if one is over.

python benchmarks/overheads.py     (Linux or macOS)
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def run_here(scenario: dict[str, Any]) -> dict[str, Any]:
    import torch

    from fedsim import Client
    from fedsim.engine.observer import Observer
    from fedsim.engine.run import run_document
    from fedsim.scenario.document import read_document

    class Hoarder(Client):
        """Keeps 4 MB, and lets them steer its training so that losing them would change the model."""

        def begin(self, instruction: Any, state: Any) -> Any:
            state["hoard"] = state.get("hoard", torch.zeros(1_000_000)) + 1e-4
            return {name: tensor + state["hoard"][0] for name, tensor in instruction["weights"].items()}

    peaks: list[float] = []

    class Peaks(Observer):
        def started(self, *facts: Any) -> None:
            peaks.append(peak_mb())

        def round_ended(self, record: Any) -> None:
            peaks.append(peak_mb())

    if scenario.get("client") == "hoarder":
        scenario["client"] = Hoarder
    with tempfile.TemporaryDirectory() as folder:
        run = run_document(read_document({"data": "digits"} | scenario), Path(folder), False, Peaks())
        return {"peaks": peaks, "seconds": list(run.history["seconds"]), "hash": run.model_sha256}


def run_afresh(**scenario: Any) -> dict[str, Any]:
    """In a new process, because peak memory never falls."""
    done = subprocess.run([sys.executable, __file__, json.dumps(scenario)], stdout=subprocess.PIPE, check=True)
    return dict(json.loads(done.stdout))


def python_seconds(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, check=True)
        return time.perf_counter() - started


def command_seconds(*arguments: str) -> float:
    return statistics.median(python_seconds("-m", "fedsim", *arguments) for _ in range(3))


def measurements() -> Iterator[tuple[str, float, float]]:
    yield "`fedsim --help`, seconds", command_seconds("--help"), 0.5
    turns = [(python_seconds("-m", "fedsim", "run", "noniid"), python_seconds("-c", "import torch")) for _ in range(5)]
    run, torch_alone = map(statistics.median, zip(*turns, strict=True))
    yield "`fedsim run noniid`, seconds", run, 15
    yield "`fedsim run noniid` over `import torch`", run / torch_alone, 2.5
    skewed = "partition={clients: 500, alpha: 0.01}"
    yield "`fedsim check` with 500 clients and alpha 0.01, seconds", command_seconds("check", "noniid", skewed), 10

    idle = run_afresh(model="linear", partition={"clients": 2}, rounds=100, evaluate={"every": 0})
    yield "A round of 2 linear clients, median seconds", statistics.median(idle["seconds"]), 0.05

    peaks = run_afresh(partition={"clients": 50}, model={"hidden": [2048]}, rounds=200)["peaks"]
    yield "Growth of peak memory from round 20 to round 200, %", 100 * (peaks[200] / peaks[20] - 1), 10

    stateful = {"partition": {"clients": 500}, "clients_per_round": 10, "rounds": 200, "client": "hoarder"}
    spilled, held = (run_afresh(**stateful, runtime={"state_memory_mb": budget}) for budget in (100, 10_000))
    if spilled["hash"] != held["hash"]:
        sys.exit("Spilling client state to disk changed the model.")
    yield "Growth with 2 GB of client state and a budget of 100 MB, MB", spilled["peaks"][-1] - spilled["peaks"][0], 300


def main() -> None:
    print("| Measure | Result | Limit |\n|---|---|---|")
    is_over = False
    for name, value, limit in measurements():
        print(f"| {name} | {value:.3g} | {limit} |", flush=True)
        is_over |= value > limit
    sys.exit(is_over)


if __name__ == "__main__":
    print(json.dumps(run_here(json.loads(sys.argv[1])))) if sys.argv[1:] else main()
