"""Kits, and a server and sites as processes of their own, all on loopback."""

import json
import math
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

import fedsim
from fedsim.deployment import issuing
from fedsim.deployment.address import Address
from fedsim.deployment.connection import Connection
from fedsim.deployment.kit import Kit
from fedsim.deployment.own_rows import OwnRows
from fedsim.deployment.packing import pack_for_kits
from fedsim.deployment.server import KitServer
from fedsim.deployment.site import Site
from fedsim.engine.observer import Observer
from fedsim.engine.run import run_document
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


def run_through_kills():
    """The kits' code must make the file `held SITE` and wait, at its point N, while there is a file `hold SITE N`."""
    Path("hold b 2").touch(), Path("hold c 3").touch()
    with machines() as running:
        running.everyone()
        running.until(Path("held b").exists)
        running.kill("a")  # it may have sent its keys for this sum already
        running.kill("b")
        Path("hold b 2").unlink()
        running.site("a"), running.site("b")
        running.until(Path("held c").exists)
        running.kill("server")
        Path("hold c 3").unlink()
        running.server("--resume")
        assert set(running.codes().values()) == {0}
    assert "Traceback" not in log_of("server")


class Threads:
    """A server and sites in this process, which spares each its imports. `errors` has what each one raised."""

    def __init__(self):
        self.errors, self._threads = {}, []

    def site(self, name, data=None, kit=None, **options):
        def play():
            try:
                own = Kit.open(Path(kit or f"kits/sites/{name}"), "site")
                rows = OwnRows(own, f"rows/{name}.csv" if data is None else data or None, **options)
                Site(own, rows, own.path / "runs").serve(Connection(own, patience=20))
            except Exception as error:
                self.errors[name] = error

        return self.start(play)

    def start(self, work):
        self._threads.append(thread := threading.Thread(target=work, daemon=True))
        thread.start()
        return thread

    def server(self, observer=None, resume=False, **overrides):
        own = Kit.open(Path("kits/server"), "server")
        document = own.document(overrides, tuple(overrides))
        with own.address.listen() as listener:
            serving = KitServer(own, listener)
            return run_document(document, Path("deployed"), resume, observer or Observer(), None, serving)

    def everyone(self, *options, **overrides):
        for name in SITES:
            self.site(name)
        try:
            return self.server(*options, **overrides)
        finally:
            self.join()

    def join(self):
        for thread in self._threads:
            thread.join(60)


def log_of(name):
    return Path(f"{name}.log").read_text()


def sent_by(site):
    return [json.loads(line) for line in Path(f"kits/sites/{site}/runs/sent.jsonl").read_text().splitlines()]


class Relay:
    """A link to our own server that can be slow, break once, or act as an HTTP proxy."""

    def __init__(self, target, breaks_after=math.inf, bytes_per_second=math.inf, is_proxy=False):
        self.carried, self.has_broken, self.requests = 0, False, []
        self._target, self._breaks_after, self._rate, self._is_proxy = target, breaks_after, bytes_per_second, is_proxy
        self._listener = Address("127.0.0.1", 0).listen()
        self.address = Address(*self._listener.getsockname())
        self._open, self._lock = [], threading.Lock()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._cut([self._listener, *self._open])

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                if self._is_proxy:
                    self.requests.append(near.recv(4096))
                    near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._open += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError):
            while piece := source.recv(256 * 1024):
                with self._lock:
                    self.carried += len(piece)
                    time.sleep(len(piece) / self._rate)
                    if self.carried > self._breaks_after and not self.has_broken:
                        self.has_broken = True
                        self._cut(list(self._open))
                sink.sendall(piece)
        self._cut([source, sink])

    def _cut(self, ends):
        for end in ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
