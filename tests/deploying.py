"""Kits, and a server and sites as processes of their own, all on loopback."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import yaml

import fedsim
from fedsim.deployment import issuing
from fedsim.deployment.address import Address
from fedsim.deployment.packing import pack_for_kits
from fedsim.scenario.document import read_document

from support import COMMAND, visits

SITES = ["a", "b", "c"]
SCENARIO = {
    "data": {"source": "rows/*.csv", "label": "outcome", "drop": ["row_id", "hospital"]},
    "partition": "site",
    "model": {"name": "mlp", "hidden": [8]},
    "strategy": "scaffold",
    "rounds": 4,
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def write_rows(folder="rows"):
    """Three files of unequal size. Only one has gaps in `smoker`, and one lacks a category."""
    Path(folder).mkdir(exist_ok=True)
    for seed, site in enumerate(SITES):
        table = visits(40 + 15 * seed, seed)
        if site == "b":
            table.loc[::7, "smoker"] = None
        table[(table["smoker"] != "früher") | (site != "c")].to_csv(f"{folder}/{site}.csv", index=False)


def make_kits(scenario=SCENARIO, out="kits", address=None, sites=SITES, **overrides):
    Path("scenario.yaml").write_text(yaml.safe_dump(scenario))
    packed = pack_for_kits(read_document("scenario.yaml", overrides), sites)
    issuing.make_kits(Path(out), packed, address or Address("127.0.0.1", free_port()), sites)
    return Path(out)


def simulate(scenario=SCENARIO, **overrides):
    return fedsim.run(scenario, "simulated", overrides={"runtime.vectorize": False} | overrides)


class Machines:
    """Each process's output goes to NAME.log."""

    def __init__(self, prefix=lambda name: []):
        self.running = {}
        self._prefix = prefix

    def start(self, name, *arguments, **options):
        with open(f"{name}.log", "a") as log:
            command = [*self._prefix(name), *COMMAND, "deploy", *map(str, arguments)]
            self.running[name] = subprocess.Popen(command, stdout=log, stderr=log, **options)

    def server(self, *more):
        self.start("server", "server", "kits/server", "--out", "deployed", *more)

    def site(self, name, *more, **options):
        self.start(name, "site", f"kits/sites/{name}", "--data", f"rows/{name}.csv", *more, **options)

    def everyone(self, *more):
        self.server(*more)
        for name in SITES:
            self.site(name)

    def kill(self, name):
        self.running[name].kill()
        self.running.pop(name).wait()

    def codes(self):
        return {name: process.wait(280) for name, process in self.running.items()}

    def until(self, condition):
        deadline = time.monotonic() + 280
        while not condition():
            assert time.monotonic() < deadline and any(process.poll() is None for process in self.running.values())
            time.sleep(0.05)


@contextmanager
def machines(*options):
    started = Machines(*options)
    try:
        yield started
    finally:
        for name in list(started.running):
            started.kill(name)
        for path in Path().glob("*.log"):
            print(f"{path}:\n{path.read_text()}")


def log_of(name):
    return Path(f"{name}.log").read_text()


def sent_by(site):
    return [json.loads(line) for line in Path(f"kits/sites/{site}/runs/sent.jsonl").read_text().splitlines()]
