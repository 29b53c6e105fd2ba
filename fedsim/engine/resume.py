"""Taking up a stored run: whether it is the same one, where its files have moved to, and what it has lost."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedsim.common.errors import ChangedRun, InputError, blaming
from fedsim.data.written import Written
from fedsim.engine.build import build_federation
from fedsim.engine.results import missing_exports
from fedsim.runtimes.federation import Federation
from fedsim.scenario.document import Document, dotted
from fedsim.store.checkpoint import ServerState
from fedsim.store.folder import CLIENTS, CURVES, DETAILS, MODEL, PREPARATION, ROUNDS, SCENARIO, RunFolder, claim
from fedsim.store.identity import DATA_KEYS, Identity
from fedsim.store.moving import followed, moved_folders, paired_paths, relocated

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


def where_it_is_now(document: Document, path: Path | None, stored: Identity | None) -> Document:
    """The folder's own scenario.yaml has the paths from before any move. Any other scenario means those that it has."""
    is_stored = path is not None and document.folder == path.resolve()
    return relocated(document, document.folder, stored.code) if stored and is_stored else document


def with_files_moved(stored: Identity, federation: Federation) -> Identity:
    """The digest of rows that list files covers their paths, so it is compared as it would be at the old place."""
    as_written, present = federation.spec.as_written, federation.identity
    before, after = dotted(stored.settings), dotted(present.settings)
    pairs = [pair for key in DATA_KEYS for pair in paired_paths(after.get(key), before.get(key)).items()]
    back = dict(moved_folders(new, old) for new, old in pairs if new != old)
    if not (as_written and federation.data.splits):
        return stored
    digest = present.data.get("written", "")
    if back and as_written.files:
        splits = [rows.cells for rows in federation.data.splits]
        rows = Written(splits[0].table, np.concatenate([cells.rows for cells in splits]))
        digest = rows.fingerprint(as_written, partial(followed, moves=back))
    # A stored run, of format 1 or 2, may hold only the digest's first part.
    if stored.data.get("written") not in (digest, digest.partition("+")[0]):
        return stored
    return replace(stored, data=stored.data | {"written": present.data["written"]})


def resumed_state(federation: Federation, folder: RunFolder) -> ServerState:
    stored = folder.stored_identity()
    assert stored is not None
    if changes := federation.identity.changes_since(with_files_moved(stored, federation), federation.stated):
        raise ChangedRun(
            f"{folder.path}: cannot resume, because {'; '.join(changes)}. Only `rounds`, the workers and the "
            "memory budgets may change: undo the rest, or choose another --out.",
            changes,
        )
    state = ServerState.read(folder.checkpoint)
    # A stopped run takes no more rounds, so it does not matter if the default has fallen since.
    if federation.settings.rounds < state.round and ("rounds" in federation.stated or not state.stopped):
        raise InputError(
            f"{folder.path}: rounds is {federation.settings.rounds}, but the run has already done {state.round}. "
            f"Give rounds={state.round} or more, or choose another --out."
        )
    with blaming("strategy", "loading the checkpoint"):
        federation.strategy.load_state_dict({name: value.restore() for name, value in state.strategy.items()})
    for transform in federation.transforms:
        prefix = f"{transform.name}/"
        own = {key.removeprefix(prefix): value for key, value in state.transforms.items() if key.startswith(prefix)}
        with blaming("transforms", "loading the checkpoint"):
            transform.load_state_dict({name: value.restore() for name, value in own.items()})
    return state


def check_resume(document: Document, path: Path, resume: bool) -> tuple[Federation, bool]:
    """Refuse what `run_document` would, and change nothing. Also gives whether the run is finished and whole."""
    with claim(path, resume) as folder:
        stored = folder.stored_identity()
        federation = build_federation(where_it_is_now(document, path, stored), stored)
        if stored is None or not has_finished(federation, folder, state := resumed_state(federation, folder)):
            return federation, False
        return federation, not (missing_copies(folder, state) or missing_results(federation, folder))
