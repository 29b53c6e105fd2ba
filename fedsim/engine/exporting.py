"""The files that a method adds to its run folder."""

import json
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fedsim.engine.federation import Federation
from fedsim.errors import CODE_FAILURES, InputError, RunError, describe
from fedsim.exchange.round import Round
from fedsim.files import safe_name, write_atomically
from fedsim.parts import copy_parts
from fedsim.runtimes.conduct import outside_training
from fedsim.runtimes.sites import Sites
from fedsim.store.folder import OWN_NAMES

_STAGING, _EXPORTED = "checkpoint/export", "checkpoint/exported.json"
GLOBAL = "global"


def refuse_to_replace(federation: Federation, folder: Path) -> None:
    for name in federation.outputs:
        if name in OWN_NAMES or name != Path(name).name or name.startswith("."):
            raise InputError(f"the method lists {name!r} under `outputs`. List plain names that no run folder has.")
        if os.path.lexists(folder / name):
            raise InputError(f"{folder}: it already holds {name}, which a run would overwrite. Choose another --out.")


def export(federation: Federation, sites: Sites, round: Round, folder: Path) -> None:
    """The method writes into an empty folder, so a failure leaves no half-written file among the results."""
    if not federation.outputs:
        return
    staging, strategy, client = folder / _STAGING, federation.strategy, federation.client
    packaged = None if client.unsavable else client.model.packaged
    shutil.rmtree(staging, ignore_errors=True)
    (made := staging / "new").mkdir(parents=True)
    try:
        with round.seeding("export"):
            strategy.export(round, made)
            if packaged and not federation.is_personalised:
                packaged.save(round.weights, made / packaged.output / GLOBAL)
                packaged = None
            are_clients_here = not federation.partition.is_remote
            for name in round.clients if are_clients_here and (client.outputs or packaged) else ():
                instruction, state = copy_parts(strategy.instruct_evaluation(round, name)), sites.states.get(name)
                data = outside_training(client, sites.partition.data_of(name, round.number))
                client.export(instruction, state.restore(), data, made)
                if packaged:
                    packaged.save(client.begin(instruction, state.restore()), made / packaged.output / safe_name(name))
    except OSError:
        raise
    except CODE_FAILURES as error:
        raise RunError(f"writing {', '.join(federation.outputs)} failed: {describe(error)}") from error
    _move_in(made, federation.outputs, folder)
    shutil.rmtree(staging)


def missing_exports(federation: Federation, folder: Path) -> list[str]:
    listed = _exported(folder)
    return [name for name in (federation.outputs if listed is None else listed) if not (folder / name).exists()]


def _exported(folder: Path) -> list[str] | None:
    """What the last export wrote, if the folder has the list."""
    try:
        return list(json.loads((folder / _EXPORTED).read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def _move_in(made: Path, outputs: Collection[str], folder: Path) -> None:
    """Replace the export from before the run was extended, file by file, so that what a user has put in it stays."""
    paths = [path for name in outputs for path in (made / name, *(made / name).rglob("*")) if path.exists()]
    names = sorted(path.relative_to(made).as_posix() for path in paths)
    earlier = set(_exported(folder) or ())
    for name in sorted(earlier.difference(names), reverse=True):  # a folder comes after what it holds
        if Path(name).parts[0] in outputs and ".." not in Path(name).parts:
            with suppress(OSError):  # it is gone, or holds a user's file
                (Path.rmdir if (folder / name).is_dir() else Path.unlink)(folder / name)
    write_atomically(folder / _EXPORTED, json.dumps(names).encode())
    for name in names:
        if (made / name).is_dir():
            (folder / name).mkdir(exist_ok=True)
        else:
            (made / name).replace(folder / name)
