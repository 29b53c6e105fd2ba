"""A run from start to end: starting or resuming a folder, and leaving it in order however the run ends."""

import logging
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from fedsim.addons.addon import carried
from fedsim.base import hooks
from fedsim.data.pooling import pooled
from fedsim.engine.details import collect_details, collect_exhibits, note_withheld
from fedsim.engine.exporting import export, refuse_to_replace
from fedsim.engine.federation import Federation, build_federation
from fedsim.engine.finishing import has_finished, missing_copies, missing_results, restore_copies
from fedsim.engine.journal import Journal, StrategyRecorder
from fedsim.engine.loop import RoundLoop
from fedsim.engine.moved import where_it_is_now, with_files_moved
from fedsim.engine.own_models import personalised_sha256
from fedsim.engine.pacing import Record
from fedsim.engine.remote import Coordinator
from fedsim.engine.signals import uninterrupted
from fedsim.errors import ChangedRun, Diverged, InputError, RunError, Untrained, blaming, describe
from fedsim.runtimes import DEPLOYMENT, RUNTIMES
from fedsim.runtimes.ray.connection import require_answer
from fedsim.runtimes.sites import Dispatch, Sites
from fedsim.scenario.document import Document
from fedsim.store.client_states import ClientStates
from fedsim.store.folder import (
    CLIENTS,
    CURVES,
    SUMMARY,
    RunFolder,
    claim,
    holds_checkpoint,
    latest_folder,
    new_folder,
    refuse_taken,
    summarise,
)
from fedsim.store.result import Run
from fedsim.store.server_state import ServerState

logger = logging.getLogger("fedsim")

_WRITE_ERRORS = (OSError, sqlite3.Error)
Coordinating = Callable[[], AbstractContextManager[Coordinator]]


class Observer:
    """Is told how a run is going. This one does nothing with it."""

    def started(self, federation: Federation, path: Path, rounds_done: int) -> None:
        """The folder is ready, and from here on can be resumed."""

    def round_ended(self, record: Record) -> None:
        """A round has been recorded."""


def run_document(
    document: Document,
    out: Path | None,
    resume: bool,
    observer: Observer,
    autos: dict[str, Any] | None = None,
    coordinating: Coordinating | None = None,
) -> Run:
    """`autos` gives a new run values for those of the runtime's settings that are `auto`."""
    path = out or (latest_folder(document.name) if resume else None)
    runtime = document.values.get("runtime")
    if not coordinating and isinstance(runtime, dict) and runtime.get("name") == DEPLOYMENT:
        coordinating = resolve_name(RUNTIMES[DEPLOYMENT].target)
    with ExitStack() as stack:
        # Bad input should leave no folder behind, so a new one is made only after the federation.
        folder = stack.enter_context(claim(path, resume)) if path and holds_checkpoint(path) else None
        stored = folder.stored_identity() if folder else None
        if path and not folder:
            refuse_taken(path)
        document = where_it_is_now(document, path, stored)
        if coordinator := coordinating and stack.enter_context(coordinating()):
            federation = coordinator.federation(document, stored, autos)
        else:
            federation = with_backbone(build_federation(document, stored, autos), document)
            with document.locating():
                require_answer(federation.settings.runtime.address)
        folder = folder or stack.enter_context(claim(path or new_folder(document.name), resume))
        run_federation(federation, folder, observer, coordinator)
        model = (document.values.get("model") or {}).get("name")
        return Run(folder.path, None if isinstance(model, str) else model)


def with_backbone(federation: Federation, document: Document) -> Federation:
    with document.locating():
        federation.client.model.load()
    return federation


def run_federation(
    federation: Federation,
    folder: RunFolder,
    observer: Observer,
    coordinator: Coordinator | None = None,
    runtime: str | None = None,
) -> None:
    """`runtime` hosts the run in place of the scenario's, as when a cluster's worker has the whole of it."""
    settings, recorder = federation.settings, StrategyRecorder(federation.strategy)
    if folder.checkpoint.is_new:
        refuse_to_replace(federation, folder.path)
        state = ServerState(
            0, federation.initial_weights(), recorder.snapshot(), awaits_update=federation.trains_global_model
        )
    else:
        state = _resume(federation, folder)
        if has_finished(federation, folder, state) and _restore(federation, folder, state, coordinator):
            return
    for addon in federation.addons:
        addon.open(folder.path, is_resumed=not folder.checkpoint.is_new)
    details = collect_details(federation)
    try:
        folder.begin(federation.identity, state)
        folder.write_details(details)
    except _WRITE_ERRORS as error:
        raise _cannot_write(folder, error) from error
    states = ClientStates(folder.checkpoint, settings.runtime.state_memory_mb * 1e6)
    spends_budget = bool(settings.privacy_level)  # a round that is done again is paid for again
    journal = Journal(folder, state, states, saves_every_round=coordinator is not None or spends_budget)
    loop = RoundLoop(federation, journal, recorder, observer.round_ended)
    partition = pooled(federation.partition) if federation.strategy.pools_rows else federation.partition
    sites = Sites(federation.client, partition, journal.states, federation.plan, settings)

    def run_loop(dispatch: Dispatch) -> None:
        loop.run(carried(federation.addons, dispatch))

    with _recording_failure(federation, folder, journal), _torch_threads(federation.plan.threads):
        observer.started(federation, folder.path, state.round)
        if coordinator:
            coordinator.host(federation, sites, run_loop, folder.path)
        else:
            resolve_name(RUNTIMES[runtime or settings.runtime.name].target)(sites, run_loop)
        metrics = journal.state.figures | loop.final.headline | loop.final.over_clients
        last = federation.round(journal.state.round, journal.state.weights)
        if coordinator:
            last.reports = coordinator.hand_over(sites, hooks.plan_evaluation(federation.strategy, last))
        if exhibits := collect_exhibits(federation, sites, last) + note_withheld(federation, loop.final.clients):
            folder.write_details(details | {"exhibits": exhibits})
        export(federation, sites, last, folder.path)
        folder.write_model(journal.state)
        folder.write_columns(CLIENTS, loop.final.clients)
        folder.write_table(CURVES, loop.final.curve)
        with_own_models = personalised_sha256(federation, journal.states, last)
        folder.write_summary(summarise("finished", federation.identity, journal.state, metrics, with_own_models))


def check_resume(document: Document, path: Path, resume: bool) -> tuple[Federation, bool]:
    """Refuse what `run_document` would, and change nothing. Also gives whether the run is finished and whole."""
    with claim(path, resume) as folder:
        stored = folder.stored_identity()
        federation = build_federation(where_it_is_now(document, path, stored), stored)
        if stored is None or not has_finished(federation, folder, state := _resume(federation, folder)):
            return federation, False
        return federation, not (missing_copies(folder, state) or missing_results(federation, folder))


def _restore(federation: Federation, folder: RunFolder, state: ServerState, coordinator: Coordinator | None) -> bool:
    """Bring back what a finished run's folder lacks. False if that takes the run's last steps again."""
    try:
        restore_copies(federation.identity, folder, state)
    except _WRITE_ERRORS as error:
        raise _cannot_write(folder, error) from error
    missing = missing_results(federation, folder)
    if coordinator is None:
        return not missing
    if missing:  # the sites have most likely gone home, and to wait for them would undo a finished run
        message = "%s is missing, and only the sites can give it. Start them, delete %s, and use --resume again."
        logger.warning(message, folder.path / missing[0], SUMMARY)
    coordinator.release()
    return True


def _resume(federation: Federation, folder: RunFolder) -> ServerState:
    stored = folder.stored_identity()
    assert stored is not None
    if changes := federation.identity.changes_since(with_files_moved(stored, federation), federation.stated):
        raise ChangedRun(
            f"{folder.path}: cannot resume, because {'; '.join(changes)}. Only `rounds`, the workers and the "
            "memory budgets may change: undo the rest, or choose another --out.",
            changes,
        )
    state = ServerState.read(folder.checkpoint)
    if federation.settings.rounds < state.round:
        raise InputError(
            f"{folder.path}: rounds is {federation.settings.rounds}, but the run has already done {state.round}. "
            f"Give rounds={state.round} or more, or choose another --out."
        )
    with blaming("strategy", "loading the checkpoint"):
        federation.strategy.load_state_dict({name: value.restore() for name, value in state.strategy.items()})
    return state


@contextmanager
def _recording_failure(federation: Federation, folder: RunFolder, journal: Journal) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, Exception) as error:
        is_stop = isinstance(error, KeyboardInterrupt)
        failure = error if is_stop or isinstance(error, RunError | InputError) else _as_run_error(folder, error)
        with uninterrupted():
            # Each step is worth trying even if the disk had no room for the one before.
            with suppress(*_WRITE_ERRORS, InputError):
                journal.salvage()
            summary = summarise("interrupted" if is_stop else "failed", federation.identity, journal.state, {})
            with suppress(*_WRITE_ERRORS):
                folder.write_summary(summary if is_stop else summary | {"error": str(failure)})
            with suppress(*_WRITE_ERRORS, InputError):
                folder.rewind_history()
            with suppress(*_WRITE_ERRORS):
                folder.write_model(journal.state)
        if not isinstance(failure, Diverged | Untrained):  # resuming would only repeat these
            failure.add_note(
                f"{folder.path} is checkpointed at round {journal.state.round}; --resume continues from there."
            )
        if failure is error:
            raise
        raise failure from error


def _as_run_error(folder: RunFolder, error: BaseException) -> RunError:
    return _cannot_write(folder, error) if isinstance(error, _WRITE_ERRORS) else RunError(describe(error))


def _cannot_write(folder: RunFolder, error: BaseException) -> RunError:
    cause = getattr(error, "strerror", None) or error
    return RunError(f"{folder.path}: cannot write the run: {cause}. Check that the disk has room.")


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
