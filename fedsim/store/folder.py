"""The run folder: claiming it for one writer, and writing its files."""

import itertools
import json
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout

from fedsim.common.csv_text import Columns, csv_parts, csv_text
from fedsim.common.errors import InputError
from fedsim.common.files import write_atomically
from fedsim.common.parts import map_tensors, own, tensors_sha256
from fedsim.common.version import __version__
from fedsim.scenario import yaml_text
from fedsim.store import FORMAT
from fedsim.store.checkpoint import Checkpoint, ServerState
from fedsim.store.codec import Snapshot
from fedsim.store.identity import Identity

SCENARIO, ROUNDS, CLIENTS, SUMMARY = "scenario.yaml", "rounds.jsonl", "clients.csv", "summary.json"
MODEL, CHECKPOINT = "model.safetensors", "checkpoint/state.sqlite"
PREPARATION, CURVES, UNSEEN = "preparation.json", "curves.csv", "unseen.csv"
DETAILS, REPORT, FIGURES = "details.json", "report.html", "figures"
INTERVALS, CALIBRATION, SUBGROUPS, JOINING = "intervals.csv", "calibration.csv", "subgroups.csv", "joining.csv"
_OF_THE_FINAL_MODEL = CLIENTS, CURVES, INTERVALS, CALIBRATION, SUBGROUPS, JOINING
_WRITTEN = (SCENARIO, ROUNDS, SUMMARY, MODEL, PREPARATION, *_OF_THE_FINAL_MODEL, UNSEEN, DETAILS, REPORT, FIGURES)
OWN_NAMES = (*_WRITTEN, "checkpoint")
_RUNS = Path("runs")
LOCK = "checkpoint/lock"
_RESERVE = "checkpoint/reserve"


def latest_folder(name: str) -> Path:
    """The last of runs/NAME, runs/NAME-2, ... that exists, or else the first."""
    return _numbered(name, max(_numbers_taken(name), default=1))


def new_folder(name: str) -> Path:
    """Create the next of runs/NAME, runs/NAME-2, ... Runs that start together get one each."""
    while True:
        path = _numbered(name, max(_numbers_taken(name), default=0) + 1)
        try:
            path.mkdir(parents=True)
        except OSError as error:
            if not os.path.lexists(path):
                raise _cannot_hold(path, error) from None
        else:
            return path


def _numbered(name: str, number: int) -> Path:
    return _RUNS / (name if number == 1 else f"{name}-{number}")


def _numbers_taken(name: str) -> Iterator[int]:
    """Only an unbroken series counts, because runs/NAME-10 may belong to another scenario."""
    return itertools.takewhile(lambda number: os.path.lexists(_numbered(name, number)), itertools.count(1))


class RunFolder:
    """A folder that this process alone may write."""

    def __init__(self, path: Path, checkpoint: Checkpoint) -> None:
        self.path = path
        self.checkpoint = checkpoint

    def stored_identity(self) -> Identity | None:
        return None if self.checkpoint.is_new else Identity.read(self.checkpoint)

    def summary(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / SUMMARY).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def begin(self, identity: Identity, state: ServerState) -> None:
        """Record what is about to run, and bring the files back to the checkpoint."""
        # Freed when the run ends, so that a full disk still has room for the summary that says so.
        (self.path / _RESERVE).write_bytes(os.urandom(32 * 1024))
        if self.checkpoint.is_new:
            self.checkpoint.create()
            state.write(self.checkpoint)
        self.checkpoint.write("identity", Snapshot.of(vars(identity)))
        self.checkpoint.stamp_format()
        self.checkpoint.commit()
        for stale in (SUMMARY, *_OF_THE_FINAL_MODEL, REPORT):
            (self.path / stale).unlink(missing_ok=True)
        self.write_scenario(identity)
        self.write_preparation(identity)
        self.rewind_history()

    def write_scenario(self, identity: Identity) -> None:
        write_atomically(self.path / SCENARIO, yaml_text.dump(identity.scenario()).encode())

    def write_preparation(self, identity: Identity) -> None:
        write_atomically(self.path / PREPARATION, json.dumps(identity.preparation).encode())

    def rewind_history(self) -> None:
        write_atomically(self.path / ROUNDS, "".join(self.checkpoint.history()).encode())

    def write_table(self, name: str, rows: list[dict[str, Any]]) -> None:
        if rows:
            write_csv(self.path / name, rows)

    def write_columns(self, name: str, columns: Columns) -> None:
        write_atomically(self.path / name, map(str.encode, csv_parts(columns)))

    def write_details(self, details: dict[str, Any]) -> None:
        write_atomically(self.path / DETAILS, json.dumps(details, allow_nan=False).encode())

    def write_model(self, state: ServerState) -> None:
        if state.weights:
            write_atomically(self.path / MODEL, safetensors.torch.save(map_tensors(own, state.weights)))

    def write_summary(self, summary: dict[str, Any]) -> None:
        (self.path / _RESERVE).unlink(missing_ok=True)
        (self.path / REPORT).unlink(missing_ok=True)  # one that was built during the run is out of date now
        write_atomically(self.path / SUMMARY, (json.dumps(summary, indent=2, allow_nan=False) + "\n").encode())


_version = cache(metadata.version)


def summarise(
    status: str, identity: Identity, state: ServerState, metrics: dict[str, Any], with_own_models: str | None = None
) -> dict[str, Any]:
    """`with_own_models` is a digest that also covers the clients' own models."""
    of_global = tensors_sha256(state.weights) if state.weights else None
    libraries = {name: _version(name) for name in ("torch", "flwr", "numpy")}
    positive = identity.preparation.get("positive")
    return {
        "format": FORMAT,
        "status": status,
        "rounds": state.round,
        "metrics": metrics,
        "positive": None if positive is None else identity.preparation["classes"][positive],
        "model_sha256": with_own_models or of_global,
        "global_sha256": of_global,
        "personalised": identity.personalised,
        "data": identity.data,
        "code": {path: digest for path, digest in identity.code.items() if path.endswith(".py")},
        "versions": {"fedsim": __version__, "python": platform.python_version()} | libraries,
    }


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    write_atomically(path, csv_text(columns, (map(row.get, columns) for row in rows)).encode())


def holds_checkpoint(path: Path) -> bool:
    return os.path.isfile(path / CHECKPOINT)


@contextmanager
def claim(path: Path, resume: bool) -> Iterator[RunFolder]:
    """Lock a folder for one run. Nothing that it holds is changed before `RunFolder.begin`."""
    if not holds_checkpoint(path):
        refuse_taken(path)
    with ExitStack() as stack:
        try:
            (path / CHECKPOINT).parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path / LOCK, timeout=0))
        except Timeout:
            raise InputError(
                f"{path}: another run is writing this folder. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise _cannot_hold(path, error) from None
        checkpoint = stack.enter_context(closing(Checkpoint(path / CHECKPOINT)))
        if checkpoint.is_new:
            refuse_taken(path)
        elif not resume:
            raise InputError(f"{path}: it already holds a run. Add --resume to continue it, or choose another --out.")
        yield RunFolder(path, checkpoint)


def _cannot_hold(path: Path, error: OSError) -> InputError:
    return InputError(f"{path}: cannot hold a run: {error.strerror}. Choose another --out.")


def refuse_taken(path: Path) -> None:
    """For a folder with no checkpoint to resume. A run takes the whole of `checkpoint/` for its own."""
    names = [name for name in _WRITTEN if os.path.lexists(path / name)]
    inside = sorted(path.glob("checkpoint/*"))
    # A start that is under way, or was cut short, has made the lock and then the database, before anything else.
    if path / CHECKPOINT not in inside:
        names += [f"checkpoint/{file.name}" for file in inside if file != path / LOCK or holds_bytes(file)]
    if names:
        raise InputError(
            f"{path}: it already holds {names[0]}, which a run would overwrite, and no checkpoint to resume. "
            "Choose another --out."
        )


def holds_bytes(path: Path) -> bool:
    """A lock of ours is always empty, and taking a lock may empty or remove its file."""
    try:
        return path.stat().st_size > 0
    except OSError:
        return False
