"""The results of a finished run, and bringing back those that have been deleted."""

import logging

from fedsim.engine.exporting import missing_exports
from fedsim.engine.federation import Federation
from fedsim.store.folder import CLIENTS, CURVES, DETAILS, MODEL, PREPARATION, ROUNDS, SCENARIO, RunFolder
from fedsim.store.identity import Identity
from fedsim.store.server_state import ServerState

logger = logging.getLogger("fedsim")


def has_finished(federation: Federation, folder: RunFolder, state: ServerState) -> bool:
    is_complete = state.stopped or state.round == federation.settings.rounds
    return is_complete and folder.summary().get("status") == "finished"


def missing_copies(folder: RunFolder, state: ServerState) -> list[str]:
    """Of the files that only repeat what the checkpoint holds."""
    names = [SCENARIO, PREPARATION, ROUNDS, *([MODEL] if state.weights else [])]
    return [name for name in names if not (folder.path / name).exists()]


def missing_results(federation: Federation, folder: RunFolder) -> list[str]:
    """Of the files that take a last evaluation or an export, and so the clients."""
    names = [CLIENTS, DETAILS]
    has_positive = federation.client.model.preparation.positive is not None
    if has_positive and folder.summary().get("metrics", {}).get("row_auc") is not None:
        names.append(CURVES)
    return [name for name in names if not (folder.path / name).exists()] + missing_exports(federation, folder.path)


def restore_copies(identity: Identity, folder: RunFolder, state: ServerState) -> None:
    for name in missing_copies(folder, state):
        if name == MODEL:
            folder.write_model(state)
        elif name == ROUNDS:
            folder.rewind_history()
        elif name == SCENARIO:
            folder.write_scenario(identity)
        else:
            folder.write_preparation(identity)
        logger.info("%s is restored from the checkpoint.", folder.path / name)
