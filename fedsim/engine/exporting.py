"""The files that a method adds to its run folder."""

import os
import shutil
from pathlib import Path

from fedsim.engine.federation import Federation
from fedsim.errors import CODE_FAILURES, InputError, RunError, describe
from fedsim.exchange.round import Round
from fedsim.files import safe_name
from fedsim.parts import copy_parts
from fedsim.runtimes.conduct import outside_training
from fedsim.runtimes.sites import Sites
from fedsim.store.folder import OWN_NAMES

_STAGING = "checkpoint/export"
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
    for name in federation.outputs:
        if os.path.lexists(folder / name):  # from before the run was extended
            (folder / name).rename(staging / f"old {name}")
        if (made / name).exists():
            (made / name).rename(folder / name)
    shutil.rmtree(staging)
