"""What a release stores. `python tests/released/stored.py` writes a new format's archives, and replaces none."""

import os
import shutil
import sys
import tempfile
import zipfile
from contextlib import chdir
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from standing import PRIVATE, approve, at_server, deploy, enrol, standing, submit, until

import fedsim
from fedsim.store import FORMAT
from fedsim.strategies import REGISTRY

from deploying import SCENARIO, SITES, Threads, make_kits, write_rows
from tiny_models import conformance_overrides

HERE = Path(__file__).resolve().parent
_SMALL = {
    "rounds": 2,
    "data": "wine",
    "partition": {"name": "dirichlet", "clients": 7, "alpha": 1.0},
    "model": {"name": "mlp", "hidden": [4]},
    "train": {"lr": 0.05, "batch_size": 8},
    "runtime": {"threads": 1, "workers": 1, "chunk": 2},
}
_RUNS = {
    "finished": {"strategy": "scaffold", "clients_per_round": 5, "server": "adam", "compression": "top-k"},
    "killed": {"strategy": "fedbuff", "strategy.buffer": 2, "devices.speed": [10, 100], "rounds": 4},
    "private": {"seed": 0, "privacy": {"level": "example", "noise": 1.0, "accountant": "rdp", "secure_sum": True}},
    "secret": {"privacy": {"level": "client", "noise": 1.0, "accountant": "rdp"}},
}


class Killing(fedsim.Callback):
    """A copy of the folder is what a kill would leave."""

    def round_ended(self, record):
        if record["round"] == 1:
            shutil.copytree("unbroken", "runs/killed")


def _write_runs():
    for name, overrides in _RUNS.items():
        out, callbacks = ("unbroken", [Killing()]) if name == "killed" else (f"runs/{name}", [])
        fedsim.run(_SMALL, out, overrides=overrides, callbacks=callbacks)
    for name in REGISTRY:
        own = conformance_overrides(name)
        strategy, out = {"name": name} | own.pop("strategy", {}), Path("strategies", name)
        scenario = {key: value for key, value in _SMALL.items() if key != "model"}
        fedsim.run(scenario, out, overrides=own | {"strategy": strategy, "rounds": 2})
        if tempfile.gettempdir() in (out / "scenario.yaml").read_text():  # it reads files, which would not be there
            shutil.rmtree(out)


def _write_runs_and_kits():
    os.environ["FEDSIM_REPORT"] = "0"
    _write_runs()
    arms = {"fedavg": {}, "local": {"strategy": "local"}}
    fedsim.compare(_SMALL | {"compare": {"seeds": [0, 1], "workers": 1, "arms": arms}}, "comparison")
    write_rows(), make_kits(rounds=2, sites=SITES), Threads().everyone()
    return "runs", "strategies", "comparison", "rows", "kits", "deployed"


def _write_standing_kits():
    """One study is stopped in the middle, one is approved at two sites, and one is rejected at one."""
    write_rows(), enrol()
    with standing("") as federation:
        stops = [federation.site(site) for site in SITES]
        submit("long", SCENARIO | {"rounds": 30}), submit("private", PRIVATE), submit("rejected")
        approve("private", "ab"), deploy("reject", "kits/sites/a", "rejected", "--reason", "no"), approve("long")
        until(lambda: at_server("long")["round"] >= 2)
        stops[0]()
    return "rows", "kits"


def _write_archive(target, write):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        paths = sorted(path for folder in write() for path in Path(folder).rglob("*") if path.is_file())
        with zipfile.ZipFile(target, "x", zipfile.ZIP_LZMA) as archive:
            for path in paths:
                if path.suffix not in (".key", ".crt", ".pub"):  # a test makes its own
                    archive.write(path)


if __name__ == "__main__":
    for ending, write in {"": _write_runs_and_kits, "-standing": _write_standing_kits}.items():
        if not (target := HERE / f"format-{FORMAT}{ending}.zip").exists():
            _write_archive(target, write)
