"""Deployments on loopback: python benchmarks/deployment.py [rounds] [large]

`rounds` times a round with evaluation, beside stock Flower. `large` sends a 200 MB model over a slow link that breaks.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from pathlib import Path

import numpy as np
import psutil
from sklearn.datasets import load_digits

import fedsim
from fedsim.deployment.address import Address

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from deploying import SITES, Machines, Relay, free_port, log_of, make_kits, simulate  # noqa: E402

SCENARIO = {
    "data": "rows/*.npz",
    "partition": "site",
    "model": {"name": "mlp", "hidden": [200]},
    "train": {"lr": 0.1, "batch_size": 32},
    "runtime": {"threads": 1},
}


def write_digits(rows: int) -> None:
    digits = load_digits()
    Path("rows").mkdir()
    for first, site in enumerate(SITES):
        x, y = digits.data[first:rows:3].astype(np.float32) / 16, digits.target[first:rows:3]
        np.savez(f"rows/{site}.npz", x=x, y=y)


def deploy(sites: list[str], *options: str) -> list[tuple[float, int]]:
    """The time at which each round ended, and the bytes in the server's kit and run folder then."""
    running, ends, history = Machines(), [], Path("deployed/rounds.jsonl")
    running.server("--no-report", *options)
    for site in sites:
        running.start(site, "site", f"kits/sites/{site}", "--data", f"rows/{site}.npz")
    while running.running["server"].poll() is None:
        if history.exists() and history.read_text().count("\n") > len(ends):
            files = [path for folder in ("deployed", "kits/server") for path in Path(folder).rglob("*")]
            ends.append((time.time(), sum(path.stat().st_size for path in files if "journal" not in path.name)))
        time.sleep(0.01)
    assert set(running.codes().values()) == {0}, log_of("server")
    return ends


def stock_seconds(rounds: int) -> float:
    """Without TLS or keys, which can only help it."""
    port, home = free_port(), Path("home").resolve()
    home.mkdir()
    (home / "config.toml").write_text(f'[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
    shutil.copytree(HERE / "stock_flower", "app")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"FLWR_HOME": str(home), "PATH": path, "OMP_NUM_THREADS": "1"}

    def stop(process: psutil.Popen) -> None:
        for each in [*process.children(recursive=True), process]:
            each.kill()

    with ExitStack() as stack:

        def start(*words: str) -> None:
            stack.callback(stop, psutil.Popen(words, env=environment, stdout=log, stderr=log))

        log, local = stack.enter_context(open("stock.log", "w")), ("--insecure", "--host", "127.0.0.1", "--port")
        start("flower-superlink", *local, str(port), "--disable-runtime-dependency-installation")
        for site in SITES:
            rows = f"rows='{Path(f'rows/{site}.npz').resolve()}'"
            start(
                "flower-supernode", *local, str(free_port()), "--superlink", f"127.0.0.1:{port}", "--node-config", rows
            )
        submit = ["flwr", "run", "app", "own", "-c", f"folder='{Path.cwd()}' rounds={rounds}"]
        deadline, times = time.time() + 60, Path("times")
        while subprocess.run(submit, env=environment, stdout=log, stderr=log, check=False).returncode:
            assert time.time() < deadline, log_of("stock")
        deadline += 600
        while not times.exists() or times.read_text().count("\n") <= rounds:
            assert time.time() < deadline, log_of("stock")
            time.sleep(0.5)
    return float(np.median(np.diff(np.loadtxt(times)[1:])))


def rounds() -> None:
    write_digits(1797)
    make_kits(SCENARIO | {"rounds": 30})
    ours = float(np.median(np.diff([end for end, _ in deploy(SITES)])))
    theirs = stock_seconds(3)
    print(
        f"A round with evaluation: fedsim {ours:.2f} s, stock Flower {theirs:.1f} s, {theirs / ours:.0f} times as long."
    )


def large() -> None:
    write_digits(60)
    Path("rows/c.npz").unlink()
    scenario, real = SCENARIO | {"model": {"name": "mlp", "hidden": [7040, 7040]}, "rounds": 4}, free_port()
    with Relay(("127.0.0.1", real), breaks_after=600e6, bytes_per_second=25e6) as relay:
        make_kits(scenario, address=relay.address, sites=SITES[:2])
        ends = deploy(SITES[:2], "--listen", str(Address("127.0.0.1", real)))
    deployed = fedsim.load("deployed")
    size = sum(tensor.nbytes for tensor in deployed.weights.values())
    print(f"A model of {size / 1e6:.0f} MB, 2 sites, 4 rounds, 200 Mbit/s. The link broke: {relay.has_broken}.")
    print(f"It carried {relay.carried / size:.2f} copies; without a break it needs {2 * (2 * 4 + 1)}.")
    print(f"Seconds a round: {np.diff([end for end, _ in ends]).round()}")
    print(f"The server's disk after each round, in MB: {[round(used / 1e6) for _, used in ends]}")
    print(f"The simulation's model: {deployed.model_sha256 == simulate(scenario).model_sha256}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("rounds", "large"):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            {"rounds": rounds, "large": large}[name]()
