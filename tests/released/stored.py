"""What a release stores. `python tests/released/stored.py` writes the archive of a new format, and replaces none."""

import os
import shutil
import sys
import tempfile
import zipfile
from contextlib import chdir
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import fedsim
from fedsim.store import FORMAT
from fedsim.strategies import REGISTRY

from deploying import SITES, Threads, make_kits, write_rows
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


def _write_archive(archive):
    os.environ["FEDSIM_REPORT"] = "0"
    _write_runs()
    arms = {"fedavg": {}, "local": {"strategy": "local"}}
    fedsim.compare(_SMALL | {"compare": {"seeds": [0, 1], "workers": 1, "arms": arms}}, "comparison")
    write_rows(), make_kits(rounds=2, sites=SITES), Threads().everyone()
    for folder in ("runs", "strategies", "comparison", "rows", "kits", "deployed"):
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file() and path.suffix not in (".key", ".crt", ".pub"):  # a test makes its own
                archive.write(path)


if __name__ == "__main__":
    with (
        zipfile.ZipFile(HERE / f"format-{FORMAT}.zip", "x", zipfile.ZIP_LZMA) as archive,
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
    ):
        _write_archive(archive)
