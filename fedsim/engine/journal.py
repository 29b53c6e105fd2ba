"""Keeping a run resumable: what the last whole round left, and when that reaches the disk."""

import logging
import time
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from fedsim.base.strategy import Strategy
from fedsim.engine.signals import uninterrupted
from fedsim.store.client_states import ClientStates
from fedsim.store.codec import Snapshot
from fedsim.store.folder import RunFolder
from fedsim.store.server_state import ServerState

logger = logging.getLogger("fedsim")

_WORK_PER_CHECKPOINT = 100
"""Rounds run for this many times the cost of the last checkpoint before the next one is written."""

# Settings, not state: the constructor makes them again.
_REBUILT = (FunctionType, BuiltinFunctionType, MethodType, type, PurePath, logging.Logger)


class StrategyRecorder:
    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._warned: set[str] = set()

    def snapshot(self) -> dict[str, Snapshot]:
        """A copy of the strategy's state, which the next round cannot spoil if it ends half-way."""
        snapshots = {}
        for name, value in self._strategy.state_dict().items():
            try:
                snapshots[name] = Snapshot.of(value)
            except TypeError as error:
                if name not in self._warned and not isinstance(value, _REBUILT):
                    self._warned.add(name)
                    logger.warning(
                        "The strategy's %r is not checkpointed, so --resume would start it afresh: %s. "
                        "Or override state_dict and load_state_dict.",
                        name,
                        error,
                    )
        return snapshots


class Journal:
    """`state`, the clients' accepted states and the history always describe the same whole round."""

    def __init__(
        self, folder: RunFolder, state: ServerState, states: ClientStates, saves_every_round: bool = False
    ) -> None:
        self._saves_every_round = saves_every_round
        self.state = state
        self.states = states
        self.scratch_folder = folder.checkpoint.path.parent
        """For files that pass memory. The system's own temporary folder may itself be in memory."""
        self._folder = folder
        self._saved_round = state.round
        self._due = 0.0
        self._is_whole = True

    def close_round(self, state: ServerState, record: dict[str, Any]) -> None:
        with uninterrupted():
            self._is_whole = False
            self.states.accept()
            self._folder.append_round(record)
            self.state = state
            self._is_whole = True
        if self._saves_every_round or time.monotonic() >= self._due:
            self.save()

    def revise(self, state: ServerState) -> None:
        """Replace the state of the round that has been closed, also on the disk."""
        self.state, self._saved_round = state, -1
        self.save()

    def save(self) -> None:
        if self._saved_round == self.state.round:
            return
        started = time.monotonic()
        with uninterrupted():
            self._is_whole = False
            self.states.save()
            self.state.write(self._folder.checkpoint)
            self._folder.checkpoint.commit()
            self._saved_round = self.state.round
            self._is_whole = True
        self._due = time.monotonic() + _WORK_PER_CHECKPOINT * (time.monotonic() - started)

    def salvage(self) -> None:
        """After a failure, save the last whole round. Where writing is what failed, go back to the checkpoint."""
        self._is_whole &= self.states.is_intact
        try:
            if self._is_whole:
                self.save()
        finally:
            if not self._is_whole:
                self._folder.checkpoint.rollback()
                self.state = ServerState.read(self._folder.checkpoint)
